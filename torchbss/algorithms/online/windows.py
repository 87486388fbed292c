"""Pairs of windows that reconstruct a signal with less delay than their frame is long."""

import math

import torch
from torch import Tensor


def window_pair(n_fft: int, hop: int, latency: int) -> tuple[Tensor, Tensor, int]:
    """An analysis window of ``n_fft`` samples and unit energy, a synthesis window for the last samples, and their step.

    The synthesis window is at most ``latency`` long, and the step divides ``hop``. The analysis window rises slowly and
    falls over half that length (Mauler and Martin, 2007). With no limit it is a Hann window.
    """
    longest = min(latency // 2, hop)
    step = next(size for size in range(longest, 0, -1) if hop % size == 0)
    length = min(latency, n_fft) // step * step
    fall = length // 2
    rising, falling = (torch.arange(n, dtype=torch.float64) * (math.pi / (2 * n)) for n in (n_fft - fall, fall))
    # A short fall takes the root, which leaves the other root for the synthesis window.
    analysis = torch.cat([rising.sin().square(), falling.cos() ** (2 if length == n_fft else 1)])
    analysis = analysis / analysis.norm()
    product = torch.hann_window(length, dtype=torch.float64) ** (2 if length == n_fft else 1)
    synthesis = product / analysis[-length:].clamp(min=1e-9)
    sums = (analysis[-length:] * synthesis).view(-1, step).sum(0)
    return analysis.float(), (synthesis / sums.repeat(length // step)).float(), step


def spectra(frames: Tensor, window: Tensor) -> Tensor:
    """Of ``(..., sample)``, each without its own offset."""
    return torch.fft.rfft((frames - frames.mean(-1, keepdim=True)) * window.to(frames))
