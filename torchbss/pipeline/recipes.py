"""Builds a method's module from its name and what is known about the recording."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch import Tensor, nn

from torchbss import geometry, stft
from torchbss.algorithms.auto import Auto
from torchbss.algorithms.baselines import Parra, SpatioTemporalFastICA
from torchbss.algorithms.fastmnmf import FastMNMF2
from torchbss.algorithms.presets import FDICA, ILRMA, MAPICA, AuxIVA
from torchbss.algorithms.time_domain import TimeDomainNG
from torchbss.core.options import choose
from torchbss.parts.directions import HIGHEST_SPEECH
from torchbss.parts.models import Bands
from torchbss.parts.permutation import DirectionRepair
from torchbss.parts.priors import BeamformerPrior

FRAME_SECONDS = 0.256
PRIOR_OPTIONS = {
    name for name, option in signature(BeamformerPrior).parameters.items() if option.kind == option.KEYWORD_ONLY
}

# name: (module, its options where they differ from the module's own)
METHODS: dict[str, tuple[Callable[..., nn.Module], dict[str, Any]]] = {
    "auto": (Auto, {}),
    "fdica": (FDICA, {}),
    "map_ica": (
        MAPICA,
        {
            "prior": "beamformers",
            "nulls": True,
            "n_iter": 30,
            "update": "iss",
            "model": Bands(8, 0.02),
            "floor": 0.2,
            "reorder_every": 10,
        },
    ),
    "map_ica_paper": (MAPICA, {"prior": "beamformers", "n_iter": 2000, "update": "ng", "step_size": 0.03}),
    "auxiva": (AuxIVA, {}),
    "ilrma": (ILRMA, {"start": "fdica"}),
    "fastmnmf2": (FastMNMF2, {"start": "fdica"}),
    "time_domain_ng": (TimeDomainNG, {}),
    "st_fastica": (SpatioTemporalFastICA, {}),
    "parra": (Parra, {}),
}


@dataclass(frozen=True)
class Recording:
    sample_rate: float
    n_fft: int | None
    mic_positions: Tensor | None
    azimuths: Tensor | None

    @property
    def frame(self) -> int:
        return self.n_fft or stft.frame_size(FRAME_SECONDS, self.sample_rate)

    def positions(self, purpose: str) -> Tensor:
        if self.mic_positions is None:
            raise ValueError(f"{purpose} needs the microphone positions (mic_positions)")
        return self.mic_positions


def build(
    method: str, recording: Recording, n_sources: int | None, reference: int, options: dict[str, Any]
) -> nn.Module:
    """Options that name something built from the array (a prior, a start, a repair) are resolved here."""
    module, preset = choose("method", method, METHODS)
    if "prior" in options:  # which brings a start of its own
        preset = {name: value for name, value in preset.items() if name != "start"}
    options = {**preset, **options, "n_sources": n_sources, "reference": reference}
    if module is AuxIVA:
        options.setdefault("pooled_bins", int(HIGHEST_SPEECH / recording.sample_rate * recording.frame) + 1)
    if module is Auto:
        options.update(sample_rate=recording.sample_rate, n_fft=recording.n_fft, mic_positions=recording.mic_positions)
    if _names(options, "prior", "beamformers"):
        settings = {name: options.pop(name) for name in PRIOR_OPTIONS & options.keys()}
        positions = recording.positions("the beamformer prior")
        options["prior"] = BeamformerPrior(
            positions, recording.sample_rate, recording.frame, recording.azimuths, **settings
        )
    elif isinstance(options.get("prior"), BeamformerPrior):
        options = {name: value for name, value in options.items() if name not in PRIOR_OPTIONS & preset.keys()}
    if _names(options, "start", "beamformers"):
        positions = recording.positions("start='beamformers'")
        if recording.azimuths is None or len(recording.azimuths) != n_sources:
            raise ValueError("start='beamformers' needs an azimuth for every source")
        hertz = stft.frequencies(recording.frame, recording.sample_rate, positions)
        options["start"] = geometry.null_beamformers(positions, recording.azimuths, hertz)
    if _names(options, "permutation", "direction", "both"):
        positions = recording.positions("repair by direction")
        options["permutation"] = DirectionRepair(positions, recording.sample_rate, options["permutation"] == "both")
    try:
        return module(**options)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise ValueError(f"method {method!r} has no option {str(error).split('argument ', 1)[1]}") from None


def _names(options: dict[str, Any], option: str, *names: str) -> bool:
    return isinstance(options.get(option), str) and options[option] in names
