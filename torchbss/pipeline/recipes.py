"""The named recipes: the only home of what a ``method`` does by default."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchbss import geometry, stft
from torchbss.algorithms.base import SpectralSeparator
from torchbss.algorithms.baselines import Parra, SpatioTemporalFastICA
from torchbss.algorithms.beamformer import KINDS, Beamformer
from torchbss.algorithms.fastmnmf import FastMNMF2
from torchbss.algorithms.presets import FDICA, ILRMA, MAPICA, AuxIVA
from torchbss.algorithms.time_domain import TimeDomainNG
from torchbss.core.options import check_keywords, choose, keywords, takes_any_keyword, whole_number
from torchbss.parts.directions import HIGHEST_SPEECH
from torchbss.parts.models import Bands
from torchbss.parts.permutation import DirectionRepair
from torchbss.parts.priors import BeamformerPrior
from torchbss.parts.refiner import Refiner
from torchbss.pipeline import spatial_stages, stages, turn_stages
from torchbss.pipeline.diarisation import Diarise
from torchbss.pipeline.inspection import Inspect
from torchbss.pipeline.network_stages import ListeningCluster, Refine
from torchbss.pipeline.recipe import Recipe
from torchbss.pipeline.state import Context

FRAME_SECONDS, SHORT_FRAME_SECONDS, CLUSTER_FRAME_SECONDS, GUIDED_FRAME_SECONDS = 0.256, 0.064, 0.032, 0.128
CANDIDATES = 3  # sources that are separated to extract one
PRIOR_OPTIONS = keywords(BeamformerPrior) - {"mic_positions", "sample_rate", "n_fft", "azimuths"}
Stages = dict[str, nn.Module]


@dataclass(frozen=True)
class Setting:
    """What is known when a recipe is built, before any signal."""

    sample_rate: float
    n_sources: int | None = None
    n_fft: int | None = None
    hop: int | None = None
    reference: int = 0
    mic_positions: Tensor | None = None
    azimuths: Tensor | None = None
    dereverberate: bool = False

    @property
    def frame(self) -> int:
        return self.n_fft or stft.frame_size(FRAME_SECONDS, self.sample_rate)

    @property
    def short_frame(self) -> int:
        return stft.frame_size(SHORT_FRAME_SECONDS, self.sample_rate)

    @property
    def candidates(self) -> int | None:
        """How many sources to separate. One is told from others, and then picked."""
        channels = 2 if self.mic_positions is None else self.mic_positions.shape[-2]
        return min(CANDIDATES, channels) if self.n_sources == 1 else self.n_sources

    def positions(self, purpose: str, of_each_item: bool = False) -> Tensor:
        if self.mic_positions is None:
            raise ValueError(f"{purpose} needs the microphone positions (mic_positions)")
        if not of_each_item and (self.mic_positions.ndim > 2 or getattr(self.azimuths, "ndim", 1) > 1):
            raise geometry.NeedsOneArray(f"{purpose} takes one array and one set of azimuths for the whole batch")
        return self.mic_positions


def _method(kind: Callable[..., Any], setting: Setting, defaults: dict[str, Any], options: dict[str, Any]) -> Any:
    """A method's module. Options that name something built from the array are resolved here."""
    if "prior" in options:  # which brings a start of its own
        defaults = {name: value for name, value in defaults.items() if name != "start"}
    n_sources = setting.n_sources if {"prior", "start"} & options.keys() else setting.candidates
    given, options = options, {**defaults, **options, "n_sources": n_sources, "reference": setting.reference}
    named = {name: value for name, value in options.items() if isinstance(value, str)}
    builds_prior = named.get("prior") == "beamformers"
    check_keywords(f"method {kind.__name__}", given, keywords(kind) | (PRIOR_OPTIONS if builds_prior else set()))
    of_prior = {name: options.pop(name) for name in PRIOR_OPTIONS & options.keys()}
    if builds_prior:
        array = setting.positions("the beamformer prior"), setting.sample_rate, setting.frame, setting.azimuths
        options["prior"] = BeamformerPrior(*array, **of_prior)
    if named.get("start") == "beamformers":
        positions = setting.positions("start='beamformers'")
        if setting.azimuths is None or len(setting.azimuths) != n_sources:
            raise ValueError("start='beamformers' needs an azimuth for every source")
        hertz = stft.frequencies(setting.frame, setting.sample_rate, positions)
        options["start"] = geometry.null_beamformers(positions, setting.azimuths, hertz)
    if named.get("permutation") in ("direction", "both"):
        positions = setting.positions("alignment by direction")
        options["permutation"] = DirectionRepair(positions, setting.sample_rate, named["permutation"] == "both")
    return kind(**options)


def _on_spectra(kind: type[SpectralSeparator], defaults: dict[str, Any], setting: Setting, **options: Any) -> Stages:
    return {"fit": stages.Fit(_method(kind, setting, defaults, options), setting.frame, setting.hop)}


def _on_waveforms(kind: type[nn.Module], setting: Setting, **options: Any) -> Stages:
    return {"fit": stages.FitWaveforms(_method(kind, setting, {}, options))}


def auxiva(setting: Setting, **options: Any) -> Stages:
    pooled_bins = int(HIGHEST_SPEECH / setting.sample_rate * setting.frame) + 1
    return _on_spectra(AuxIVA, {"pooled_bins": pooled_bins}, setting, **options)


def map_ica(setting: Setting, n_iter: int = 30, **options: Any) -> Stages:
    """Half of the iterations come before the permutation alignment, and half after."""
    defaults = {"prior": "beamformers", "nulls": True, "floor": 0.2, "update": "iss", "model": Bands(8, 0.02)}
    method = _method(MAPICA, setting, defaults | {"n_iter": -(-n_iter // 2)}, options)
    frame = setting.frame, setting.hop
    align, refit = stages.AlignPermutations(*frame), stages.Resume(method, *frame)
    return {"fit": stages.Fit(method, *frame), "align": align, "refit": refit}


LONG_FRAMES = (0.064, 0.128, 0.256, 0.384, 0.512, 0.768, 1.024)  # seconds


def _long_frame(n_fft: int | None, context: Context) -> int:
    """A longer frame holds more of the echo. Longer recordings and fewer unknowns afford one."""
    affordable = 0.51 * math.sqrt(context.seconds / max(context.n_sources, 2, context.n_channels / 2))
    seconds = max(s for s in LONG_FRAMES if s <= max(affordable, LONG_FRAMES[0]))
    return n_fft or stft.frame_size(seconds, context.sample_rate)


def _middle_frame(n_fft: int | None, context: Context) -> int:
    return min(stft.frame_size(FRAME_SECONDS, context.sample_rate), _long_frame(n_fft, context))


def _hop(frame: Callable[[Context], int], hop: int | None, context: Context) -> int | None:
    """With turns to guide by, frames that overlap by half do nearly as well in half the time."""
    return frame(context) // 2 if hop is None and context.activity is not None else hop


def _cluster(setting: Setting, n_iter: int = 6) -> Stages:
    n_fft = stft.frame_size(CLUSTER_FRAME_SECONDS, setting.sample_rate)
    return {"cluster": spatial_stages.Cluster(n_fft, n_fft // 2, whole_number("n_iter", n_iter, 1))}


def _guiding(setting: Setting) -> dict[str, Any]:
    n_fft = stft.frame_size(GUIDED_FRAME_SECONDS, setting.sample_rate)
    return {"n_fft": n_fft, "hop": n_fft // 2, "n_iter": 3}


def blind(setting: Setting, n_iter: int = 15, backward_iterations: int | None = None) -> Stages:
    middle, long = partial(_middle_frame, setting.n_fft), partial(_long_frame, setting.n_fft)
    iterations = whole_number("n_iter", n_iter, 0), -(-n_iter // 3)
    return _cluster(setting) | {
        "guided_cluster": turn_stages.GuidedCluster(**_guiding(setting)),
        "demix": spatial_stages.DemixAndAlign(middle, None, iterations, "laplace", backward_iterations),
        "refit": spatial_stages.Demix(long, partial(_hop, long, setting.hop), (8, 4), "bands", backward_iterations),
        "mute_guide": turn_stages.Mute(),
        "wiener": spatial_stages.Wiener(middle, partial(_hop, middle, None), n_iter=(4, 2), block_seconds=2.0),
        "mute": turn_stages.Mute(),
    }


def auto(
    setting: Setting,
    n_iter: int = 15,
    backward_iterations: int | None = None,
    model: str | Path | None = None,
    fine_tune: bool = False,
) -> Stages:
    if not isinstance(model, str | Path | None):
        raise ValueError(f"model must be a file that torchbss train wrote, not {type(model).__name__}")
    network = Refiner.load(model, trainable=fine_tune)
    # Only meetings use it, so a batch would leave it without gradients.
    presence = network.presence.requires_grad_(False)
    trained = {"guided_cluster": ListeningCluster(**_guiding(setting), presence=presence), "network": Refine(network)}
    return {"diarise": Diarise(presence), **blind(setting, n_iter, backward_iterations), **trained}


def cacgmm(setting: Setting, n_iter: int = 9) -> Stages:
    n_fft = setting.n_fft or setting.short_frame
    return {"cluster": spatial_stages.Cluster(n_fft, setting.hop or n_fft // 2, whole_number("n_iter", n_iter, 1))}


def full_rank(setting: Setting, n_iter: int = 5) -> Stages:
    frame = setting.n_fft or partial(_middle_frame, None)
    wiener = spatial_stages.Wiener(frame, setting.hop, (whole_number("n_iter", n_iter, 0),) * 2, block_seconds=2.0)
    return _cluster(setting) | {"wiener": wiener}


def _beamformed(kind: str, setting: Setting, n_iter: int = 6, **options: Any) -> Stages:
    check_keywords(f"method {kind!r}", options, keywords(Beamformer) - {"kind"} | {"n_iter"})
    frame = setting.n_fft or (setting.short_frame if kind == "wpd" else partial(_middle_frame, None))
    method = Beamformer(kind, reference=setting.reference, **options)
    return _cluster(setting, n_iter) | {"beamform": spatial_stages.Beamform(method, frame, setting.hop)}


METHODS: dict[str, Callable[..., Stages]] = {
    "auto": auto,
    "blind": blind,
    "cacgmm": cacgmm,
    "full_rank": full_rank,
    **{kind: partial(_beamformed, kind) for kind in KINDS},
    "fdica": partial(_on_spectra, FDICA, {}),
    "map_ica": map_ica,
    "map_ica_paper": partial(
        _on_spectra, MAPICA, {"prior": "beamformers", "n_iter": 2000, "update": "ng", "step_size": 0.03}
    ),
    "auxiva": auxiva,
    "ilrma": partial(_on_spectra, ILRMA, {"start": "fdica"}),
    "fastmnmf2": partial(_on_spectra, FastMNMF2, {"start": "fdica"}),
    "time_domain_ng": partial(_on_waveforms, TimeDomainNG),
    "st_fastica": partial(_on_waveforms, SpatioTemporalFastICA),
    "parra": partial(_on_waveforms, Parra),
}
INSPECTED = ("auto", "blind")  # the others are their papers' methods alone, and never wait for a device


def _recipe(setting: Setting, middle: Stages) -> Recipe:
    first = {"dereverberate": stages.Dereverberate(setting.short_frame, taps=20, delay=2)}
    order = spatial_stages.CheckOrder() if "cluster" in middle else stages.Order()
    return Recipe({**(first if setting.dereverberate else {}), **middle, "order": order})


def _holds_its_own(*given: Any) -> None:
    if any(given):
        raise ValueError("a module or a recipe given as the method holds its own options")


@singledispatch
def build(method: Any, setting: Setting, options: dict[str, Any]) -> Recipe:
    """The recipe of whatever may be given as a ``method``: a name, a separator's module, or a recipe."""
    make = choose("method", method, METHODS)
    if not takes_any_keyword(make):
        check_keywords(f"method {method!r}", options, keywords(make) - {"setting"})
    recipe = _recipe(setting, make(setting, **options))
    if method in INSPECTED:
        recipe.insert("inspect", Inspect(), after=None)
    return recipe


@build.register
def _(method: nn.Module, setting: Setting, options: dict[str, Any]) -> Recipe:
    _holds_its_own(options, setting.reference)
    return _recipe(setting, {"fit": stages.FitWaveforms(method)})


@build.register
def _(method: SpectralSeparator, setting: Setting, options: dict[str, Any]) -> Recipe:
    _holds_its_own(options, setting.reference)
    return _recipe(setting, {"fit": stages.Fit(method, setting.frame, setting.hop)})


@build.register
def _(method: Recipe, setting: Setting, options: dict[str, Any]) -> Recipe:
    _holds_its_own(options, setting.n_fft, setting.hop, setting.dereverberate)
    return method
