"""Specifies the steps on either side of a short-time transform's FFT. Each is the other's adjoint.

Frame t holds the samples from ``(t + 1) hop - n_fft`` on, so the first ends one hop into the signal.
"""

from torch import Tensor
from torch.nn.functional import pad


def cut_frames(x: Tensor, window: Tensor, hop: int, count: int) -> Tensor:
    """``count`` windowed frames ``(B, T, n_fft)`` of signals ``(B, sample)``, which are zero beyond both ends."""
    return pad(x, (len(window) - hop, count * hop - x.shape[-1])).unfold(-1, len(window), hop) * window


def overlap_add(frames: Tensor, window: Tensor, hop: int, length: int) -> Tensor:
    """The sum ``(B, length)`` of windowed frames ``(B, T, n_fft)``, each at its place."""
    hops = pad(frames * window, (-len(window) % hop, 0)).unflatten(-1, (-1, hop))
    summed = hops[:, :, -1].clone()
    for shift in range(1, hops.shape[2]):
        summed[:, :-shift] += hops[:, shift:, -1 - shift]
    return pad(summed.flatten(1), (0, length - frames.shape[1] * hop))
