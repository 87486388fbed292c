"""Fills a channel's short gaps from what surrounds them and from the other channels.

The missing samples of a gap are the likeliest under a local Gaussian model of the frame that is centred on it:

    min  sum_f  x_f^H C_f^-1 x_f / p_f

``C_f`` is the recording's spatial covariance and ``p_f`` the frame's power, which the next sweep takes from this one's
result. That is a Toeplitz system, as in Janssen, Veldhuis and Vries (1986), who use one channel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss import stft
from torchbss.kernels.rules import abs2

FRAME_SECONDS, SWEEPS = 0.128, 5
LONGEST_SECONDS, MOST_SAMPLES = 0.032, 1024  # a longer gap gains little; the work grows with the cube of the samples
LOADING, FLOOR = 1e-5, 1e-9  # of a bin's power, and of the mean power


class Gap(NamedTuple):
    channel: int
    start: int
    stop: int


def longest_gap(sample_rate: float) -> int:
    return min(round(LONGEST_SECONDS * sample_rate), MOST_SAMPLES)


def bridge(x: Tensor, gaps: list[Gap], rows: list[int], sample_rate: float) -> tuple[Tensor, Callable[..., Tensor]]:
    """``(channel, sample)`` with its gaps filled from the channels ``rows``, and the same as a linear filter."""
    n_fft = stft.frame_size(FRAME_SECONDS, sample_rate)
    window = torch.hann_window(n_fft, dtype=torch.float64, device=x.device)
    firsts = [(gap.start + gap.stop - n_fft) // 2 for gap in gaps]
    places = torch.cat([gap.channel * x.shape[1] + torch.arange(gap.start, gap.stop) for gap in gaps]).to(x.device)
    own = [rows.index(gap.channel) for gap in gaps]

    def spectra(x: Tensor) -> Tensor:
        """``(gap, row, freq)``."""
        padded = pad(x[rows], (n_fft, n_fft))
        return torch.fft.rfft(torch.stack([padded[:, n_fft + first :][:, :n_fft] for first in firsts]) * window)

    def swept(x: Tensor, precisions: Tensor) -> Tensor:
        slopes, lags = torch.fft.irfft((precisions * spectra(x)).sum(1)), torch.fft.irfft(precisions)
        steps = []
        for k, (gap, first) in enumerate(zip(gaps, firsts, strict=True)):
            inside = torch.arange(gap.start - first, gap.stop - first, device=x.device)
            system = lags[k, own[k], (inside[:, None] - inside).abs()]
            steps.append(torch.linalg.solve(system, slopes[k, inside]) / window[inside])
        return x.flatten().index_add(0, places, -torch.cat(steps).to(x)).view(x.shape)

    def emptied(x: Tensor) -> Tensor:
        return x.flatten().index_fill(0, places, 0).view(x.shape)

    x, weights = emptied(x), []
    for _ in range(SWEEPS):
        inverse = _inverse_covariance(stft.stft(x[rows].double(), n_fft, n_fft // 2))[:, own].permute(1, 2, 0)
        weights.append(inverse / _floored_power(spectra(x), 1))
        x = swept(x, weights[-1])

    def apply(other: Tensor) -> Tensor:
        other = emptied(other)
        for precisions in weights:
            other = swept(other, precisions)
        return other

    return x, apply


def _floored_power(X: Tensor, channel_axis: int) -> Tensor:
    power = abs2(X).mean(channel_axis, keepdim=True)
    return power + FLOOR * power.mean() + 1e-30


def _inverse_covariance(X: Tensor) -> Tensor:
    """``(F, M, M)`` from ``(M, F, T)``, in which loud and quiet points count alike."""
    U = (X * _floored_power(X, 0).rsqrt()).transpose(0, 1)
    return torch.linalg.inv(U @ U.mH / U.shape[2] + LOADING * torch.eye(len(X), device=X.device))
