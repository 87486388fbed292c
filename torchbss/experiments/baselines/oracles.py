"""Ceilings: masks made from the references, applied to microphone 0 or through a beamformer."""

import torch
from torch import Tensor

import torchbss
from torchbss import stft
from torchbss.core.options import choose
from torchbss.experiments.baselines import on_spectra

MASK_SECONDS = 0.064
# From each source's share of a bin's power, (item, source + 1, freq, frame); the last is all that is no source.
MASKS = {
    "wiener": lambda shares: shares,
    "ratio": torch.sqrt,
    "binary": lambda shares: (shares == shares.amax(1, keepdim=True)).to(shares.dtype),
}


def _masks(X: Tensor, references: Tensor, kind: str) -> Tensor:
    S = stft.stft(references, 2 * (X.shape[-2] - 1))
    power = torch.cat([S, X[:, :1] - S.sum(1, keepdim=True)], 1).abs().square()
    return choose("mask", kind, MASKS)(power / power.sum(1, keepdim=True).clamp_min(1e-30))[:, :-1]


def mask(
    mixture: Tensor,
    sample_rate: int,
    n_sources: int,
    references: Tensor,
    n_fft: int | None = None,
    kind: str = "wiener",
) -> Tensor:
    """Microphone 0 under the ideal mask |S|^2 / sum |S|^2, its root ("ratio"), or its winner ("binary")."""
    n_fft = n_fft or stft.frame_size(MASK_SECONDS, sample_rate)
    return on_spectra(lambda X: X * _masks(X, references, kind), mixture[:, :1], sample_rate, n_fft)


def beamformer(
    mixture: Tensor, sample_rate: int, n_sources: int, references: Tensor, n_fft: int | None = None, kind: str = "mvdr"
) -> Tensor:
    """:class:`~torchbss.Beamformer` under the ideal Wiener masks."""
    return on_spectra(
        lambda X: torchbss.Beamformer(kind)(X, _masks(X, references, "wiener")), mixture, sample_rate, n_fft
    )
