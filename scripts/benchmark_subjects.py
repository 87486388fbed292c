"""What the CPU benchmark times: each public separator, its peers, and inputs with a known answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pyroomacoustics as pra
import torch
import torchaudio
import torchiva
from benchmark_live import stream
from nara_wpe import torch_wpe, wpe
from picard import picard
from sklearn.decomposition import FastICA
from ssspy.bss.fdica import NaturalGradLaplaceFDICA
from torch import Tensor

import torchbss
from torchbss.data import SPEECH_RATE, demo_speech

ITERATIONS = 20
Separate = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Subject:
    module: Callable[[int, int], Separate]  # from the channels and n_fft
    takes: str = "spectra"  # or "samples" of an instantaneous mixture, or a "waveform" with delays
    method: str | None = None  # its name in torchbss.separate
    options: dict[str, int] = field(default_factory=lambda: {"n_iter": ITERATIONS})
    peers: dict[str, Separate] = field(default_factory=dict)  # those named torchiva or torchaudio are differentiable
    operations: Callable[[int], int] | None = None  # for each bin and frame in one iteration, from the channels
    longest_frame: int = 2048
    iterated: Callable[[int], Separate] | None = None  # the module for a count of iterations
    separates: bool = True


def covariance_operations(channels: int, components: int = 0) -> int:
    """The power, the outer product, its weighted sums and the passes of an NMF."""
    return 12 * channels**2 + 2 * channels**3 + 14 * channels * components


def line(channels: int) -> list[list[float]]:
    return [[0.04 * m, 0] for m in range(channels)]


def one_by_one(separate: Callable[[np.ndarray], np.ndarray]) -> Separate:
    return lambda X: torch.stack([torch.as_tensor(separate(item.numpy())) for item in X])


def from_pra(function: Callable, **options: int) -> Separate:
    return one_by_one(lambda X: function(X.T.copy(), n_iter=ITERATIONS, **options).T)


def ssspy_fdica(X: np.ndarray) -> np.ndarray:
    return NaturalGradLaplaceFDICA(record_loss=False, permutation_alignment=False)(X.copy(), n_iter=ITERATIONS)


def if_installed(package: str, **peers: Callable[[np.ndarray], np.ndarray]) -> dict[str, Separate]:
    """Peers that are built from their repositories: fakufaku/piva and fgnt/pb_bss."""
    return {f"{package} {name}": one_by_one(peer) for name, peer in peers.items() if find_spec(package)}


def from_piva(name: str, X: np.ndarray) -> np.ndarray:
    return import_module("piva").algorithms[name](np.ascontiguousarray(X.T, complex), n_iter=ITERATIONS).T


def pb_bss_cacgmm(X: np.ndarray) -> np.ndarray:
    trainer = import_module("pb_bss.distribution").CACGMMTrainer()
    return trainer.fit_predict(X.transpose(1, 2, 0), num_classes=len(X), iterations=ITERATIONS).swapaxes(0, 1) * X[0]


@cache
def _masks(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).softmax(-3)


def shares(X: Tensor) -> Tensor:
    """Masks that cost neither side any time. They take a gradient if the mixture does."""
    return _masks(X.shape, X.dtype.to_real()).detach().requires_grad_(X.requires_grad)


def pb_bss_mvdr(X: np.ndarray) -> np.ndarray:
    peer, x = import_module("pb_bss.extraction.beamformer"), X.swapaxes(0, 1)
    masks = shares(torch.from_numpy(X)).numpy()
    pairs = ([peer.get_power_spectral_density_matrix(x, own) for own in (mask, 1 - mask)] for mask in masks)
    return np.stack([peer.apply_beamforming_vector(peer.get_mvdr_vector_souden(*pair, 0), x) for pair in pairs])


def torchaudio_mvdr(X: Tensor) -> Tensor:
    peer, outputs = torchaudio.functional, []
    for mask in shares(X).unbind(1):
        weights = peer.mvdr_weights_souden(peer.psd(X, mask), peer.psd(X, 1 - mask), 0)
        outputs.append(peer.apply_beamforming(weights, X))
    return torch.stack(outputs, 1)


def always(module: Separate) -> Callable[[int, int], Separate]:
    return lambda channels, n_fft: module


SUBJECTS = {
    "auto": Subject(always(torchbss.Separator(SPEECH_RATE)), "waveform", "auto", {}),
    "FDICA": Subject(
        always(torchbss.FDICA(ITERATIONS, permutation=None)),
        method="fdica",
        iterated=partial(torchbss.FDICA, permutation=None, update="iss"),
        peers={"ssspy": one_by_one(ssspy_fdica)},
        operations=lambda channels: 16 * channels**2 + 4 * channels,
    ),
    "MAPICA": Subject(
        lambda channels, n_fft: torchbss.MAPICA(
            torchbss.BeamformerPrior(line(channels), SPEECH_RATE, n_fft), ITERATIONS
        ),
        method="map_ica",
    ),
    "AuxIVA": Subject(
        always(torchbss.AuxIVA(ITERATIONS)),
        method="auxiva",
        iterated=torchbss.AuxIVA,
        peers={
            "pyroomacoustics": from_pra(pra.bss.auxiva),
            "torchiva ISS": torchiva.T_ISS(n_iter=ITERATIONS),
            "torchiva IP": lambda X: torchiva.AuxIVA_IP(n_iter=ITERATIONS, n_src=X.shape[1])(X),
            **if_installed("piva", IP=partial(from_piva, "auxiva"), ISS=partial(from_piva, "auxiva_iss")),
        },
        operations=covariance_operations,
    ),
    "ILRMA": Subject(
        always(torchbss.ILRMA(ITERATIONS)),
        method="ilrma",
        iterated=torchbss.ILRMA,
        peers={
            "pyroomacoustics": from_pra(pra.bss.ilrma, n_components=2),
            "torchiva": lambda X: torchiva.T_ISS(ITERATIONS, model=torchiva.models.NMFModel(2))(X),
        },
        operations=partial(covariance_operations, components=2),
    ),
    "FastMNMF2": Subject(
        always(torchbss.FastMNMF2(ITERATIONS)),
        method="fastmnmf2",
        iterated=torchbss.FastMNMF2,
        peers={"pyroomacoustics": from_pra(pra.bss.fastmnmf2, n_components=8)},
        operations=partial(covariance_operations, components=8),
    ),
    "CACGMM": Subject(
        always(torchbss.CACGMM(ITERATIONS, permutation=None)),
        peers=if_installed("pb_bss", cACGMM=pb_bss_cacgmm),
        separates=False,
    ),
    "Beamformer": Subject(
        always(lambda X: torchbss.Beamformer("mvdr")(X, shares(X))),
        peers={"torchaudio": torchaudio_mvdr, **if_installed("pb_bss", MVDR=pb_bss_mvdr)},
        separates=False,
    ),
    "ICA": Subject(
        always(torchbss.ICA(ITERATIONS, update="ip2")),
        "samples",
        peers={
            "scikit-learn": one_by_one(lambda x: FastICA(max_iter=ITERATIONS, tol=0).fit_transform(x.T).T),
            "Picard": one_by_one(lambda x: picard(x, max_iter=ITERATIONS, tol=0)[2]),
        },
    ),
    "TISS": Subject(
        always(torchbss.TISS(ITERATIONS)), peers={"torchiva": torchiva.T_ISS(n_iter=ITERATIONS, n_taps=5, n_delay=1)}
    ),
    "WPE": Subject(
        always(torchbss.WPE()),
        peers={
            "nara_wpe": one_by_one(lambda X: wpe.wpe_v8(X.swapaxes(0, 1).copy()).swapaxes(0, 1)),
            "nara_wpe torch": lambda X: torch_wpe.wpe_v6(X.transpose(1, 2).flatten(0, 1).contiguous()),
            "torchiva": torchiva.WPE(n_iter=3, n_delay=2, n_taps=10),
        },
        longest_frame=512,
        separates=False,
    ),
    "TimeDomainNG": Subject(always(torchbss.TimeDomainNG(n_iter=ITERATIONS)), "waveform", "time_domain_ng"),
    "SpatioTemporalFastICA": Subject(
        always(torchbss.SpatioTemporalFastICA(n_iter=ITERATIONS)), "waveform", "st_fastica"
    ),
    "Parra": Subject(always(torchbss.Parra(n_iter=ITERATIONS)), "waveform", "parra"),
    "OnlineSeparator": Subject(always(lambda x: stream(x, block=x.shape[-1])), "waveform"),
}


def talkers(channels: int, seconds: int, batch: int) -> Tensor:
    """The demo voices, each repeated and shifted at random: ``(batch, channel, sample)``."""
    voices, rng = demo_speech(5, 13), np.random.default_rng(0)
    rows = [np.roll(voices[i % channels % 5], rng.integers(voices.shape[1])) for i in range(batch * channels)]
    return torch.tensor(np.array([np.resize(row, seconds * SPEECH_RATE) for row in rows])).unflatten(0, (batch, -1))


def with_delays(speech: Tensor) -> Tensor:
    torch.manual_seed(0)
    return speech + 0.6 * speech.roll((1, 3), (1, 2)) + 1e-4 * torch.randn_like(speech)


def mixed(sources: Tensor) -> tuple[Tensor, Tensor]:
    """The mixture, with noise 40 dB down, and the sources at unit power. Each bin has its own random matrix."""
    torch.manual_seed(0)
    sources = sources / sources.abs().square().mean(-1, keepdim=True).sqrt()
    by_bin = sources.movedim(1, -2)
    channels, noise = sources.shape[1], partial(torch.randn, dtype=sources.dtype)
    mixing = torch.eye(channels) + noise(*by_bin.shape[:-1], channels) / (3 * channels) ** 0.5
    return ((mixing @ by_bin).movedim(-2, 1) + 0.01 * noise(sources.shape)).contiguous(), sources


def sir(Y: Tensor, sources: Tensor) -> float:
    """The median over bins and outputs, in dB."""
    power = (Y.to(sources).movedim(1, -2) @ torch.linalg.pinv(sources.movedim(1, -2))).abs().square()
    return float(-10 * (power.sum(-1) / power.amax(-1) - 1).log10().nanmedian())
