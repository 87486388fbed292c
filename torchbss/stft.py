"""A short-time Fourier transform whose round trip is exact at every length.

Both ends are padded until each sample lies under as many Hann windows as those in the middle. Edges are then never
amplified, and zeros appended to a signal change none of its frames.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused

HOPS_PER_FRAME = 4
LONGEST_FRAME = 2**20


def hop_length(n_fft: int, hop: int | None = None) -> int:
    """A quarter of the frame, unless ``hop`` is given."""
    if not 0 < n_fft <= LONGEST_FRAME or n_fft % HOPS_PER_FRAME:
        raise ValueError(f"n_fft must be a multiple of {HOPS_PER_FRAME} up to {LONGEST_FRAME}, not {n_fft}")
    if hop is not None and not 1 <= hop <= n_fft // 2:
        raise ValueError(f"hop must be from 1 to half of n_fft ({n_fft // 2}), not {hop}")
    return hop or n_fft // HOPS_PER_FRAME


def frame_size(seconds: float, sample_rate: float) -> int:
    """The ``n_fft`` nearest to this duration among those with a fast transform: 4, 5, 6 or 7 times a power of two."""
    samples = max(seconds * sample_rate, 16)
    unit = 2 ** (math.floor(math.log2(samples)) - 2)
    return round(samples / unit) * unit


def trimmed(x: Tensor, lengths: Tensor | None) -> Tensor:
    """``(B, channel, sample)`` with zeros past each item's length."""
    return x if lengths is None else torch.where(arange(x.shape[-1], x) < lengths[:, None, None], x, 0)


def frame_count[Count: (int, Tensor)](samples: Count, n_fft: int, hop: int | None = None) -> Count:
    """How many frames :func:`stft` makes of so many samples."""
    return (samples + n_fft - 1) // hop_length(n_fft, hop)


def frequencies(n_fft: int, sample_rate: float, like: Tensor) -> Tensor:
    """Each bin's frequency in hertz, on the device and in the precision of ``like``."""
    return torch.fft.rfftfreq(n_fft, 1 / sample_rate, dtype=like.dtype.to_real(), device=like.device)


def stft(x: Tensor, n_fft: int, hop: int | None = None) -> Tensor:
    """Real ``(..., sample)`` to complex ``(..., freq, frame)``, with a Hann window and by default 75% overlap.

    >>> x = torch.randn(2, 1001)
    >>> torch.allclose(istft(stft(x, 256), 1001), x, atol=1e-5)
    True
    """
    return _dense(frame_major_stft(x, n_fft, hop))


def _dense(X: Tensor) -> Tensor:
    """A contiguous copy. Torch's own is the faster way to transpose on a CPU, and the slower on a GPU."""
    if X.is_cpu:
        return X.clone(memory_format=torch.contiguous_format)
    return _copied(X.reshape(X.shape[:-2].numel(), *X.shape[-2:])).view(X.shape)


@fused
def _copied(X: Tensor) -> Tensor:
    return X.clone(memory_format=torch.contiguous_format)


def frame_major_stft(x: Tensor, n_fft: int, hop: int | None = None) -> Tensor:
    """:func:`stft` as a view of the transform's own output, in which a frame's bins are consecutive."""
    hop, samples = hop_length(n_fft, hop), x.shape[-1]
    window, count = torch.hann_window(n_fft, dtype=x.dtype, device=x.device), frame_count(samples, n_fft, hop)
    frames = ops.cut_frames(x.reshape(x.shape[:-1].numel(), samples), window, hop, count)
    return torch.fft.rfft(frames.view(*x.shape[:-1], count, n_fft)).mT


def istft(X: Tensor, length: int, hop: int | None = None) -> Tensor:
    """Complex ``(..., freq, frame)`` to real ``(..., length)``: the least-squares inverse of :func:`stft`."""
    spectra = _dense(X.mT)
    spectra.imag[..., :: X.shape[-2] - 1].zero_()
    return frame_major_istft(spectra, length, hop)


def frame_major_istft(spectra: Tensor, length: int, hop: int | None = None) -> Tensor:
    """The same from ``(..., frame, freq)`` that is real at DC and Nyquist, as cuFFT needs it to be."""
    X, n_fft = spectra.mT, 2 * (spectra.shape[-1] - 1)
    hop = hop_length(n_fft, hop)
    window = _synthesis_window(torch.hann_window(n_fft, dtype=X.dtype.to_real(), device=X.device)[None], hop)[0]
    frames = torch.fft.irfft(spectra, norm="forward").reshape(-1, X.shape[-1], n_fft)
    length = min(length, X.shape[-1] * hop)
    return ops.overlap_add(frames, window, hop, length).view(*X.shape[:-2], length)


@fused
def _synthesis_window(window: Tensor, hop: int) -> Tensor:
    """It holds the inverse transform's ``1 / n_fft`` too, which would be a pass of its own on a GPU."""
    spare = -window.shape[1] % hop
    hops = pad(window, (spare, 0)).unflatten(1, (-1, hop))
    return (hops / (window.shape[1] * hops.square().sum(1, keepdim=True))).flatten(1)[:, spare:]
