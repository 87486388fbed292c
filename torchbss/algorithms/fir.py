"""Multichannel FIR filters by FFT, and least-squares prewhitening.

Signals are ``(..., channel, sample)``, filters ``(..., output, input, tap)`` and their frequency responses
``(..., freq, output, input)``.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.core.options import whole_number

PREDICTION_LOADING = 1e-6  # whitening lifts no band by more than 60 dB
SAMPLES_PER_COEFFICIENT = 8  # with fewer, a predictor learns the recording and not the room


class Convolver:
    """A signal in overlap-save blocks, transformed once for any number of filters whose tap ``centre`` is lag 0.

    >>> x, delay = torch.arange(1.0, 6.0)[None], torch.tensor([[[0.0, 0.0, 1.0]]])
    >>> Convolver(x, taps=3, centre=1).filter(delay).round().int()
    tensor([[0, 1, 2, 3, 4]], dtype=torch.int32)
    """

    def __init__(self, x: Tensor, taps: int, centre: int = 0) -> None:
        self.taps, self.centre, self.length = taps, centre, x.shape[-1]
        # Three filter lengths hold every lag of equation 20 without wrapping round.
        self.n_fft = 2 ** math.ceil(math.log2(3 * taps))
        self.hop = self.n_fft - taps + 1
        self.tail = -self.length % self.hop
        self.blocks = torch.fft.rfft(pad(x, (taps - 1 - centre, self.tail + centre)).unfold(-1, self.n_fft, self.hop))

    def filter(self, w: Tensor) -> Tensor:
        """``y(l) = sum_p W_p x(l - p + centre)``."""
        responses = torch.fft.rfft(w, self.n_fft)[..., None, :]
        Y = (responses * self.blocks[..., None, :, :, :]).sum(-3)
        return torch.fft.irfft(Y)[..., self.taps - 1 :].flatten(-2)[..., : self.length]

    def correlate(self, s: Tensor) -> Tensor:
        """``F_p = mean_l s(l) x(l - p + centre)^T``, the adjoint of :meth:`filter` over the length."""
        S = torch.fft.rfft(pad(pad(s, (0, self.tail)).unflatten(-1, (-1, self.hop)), (self.taps - 1, 0)))
        F = torch.linalg.vecdot(self.blocks[..., None, :, :, :], S[..., None, :, :], dim=-2)
        return torch.fft.irfft(F)[..., : self.taps] / self.length

    def identity(self) -> Tensor:
        """Filters that pass every channel unchanged."""
        ones = torch.ones_like(self.blocks[..., 0, 0].real)
        return pad(torch.diag_embed(ones)[..., None], (self.centre, self.taps - 1 - self.centre))


def response(w: Tensor, n_fft: int) -> Tensor:
    """The frequency response of filters."""
    return torch.fft.rfft(w, n_fft).movedim(-1, -3).contiguous()


def truncate(W: Tensor, taps: int) -> Tensor:
    """The first taps of the filters with response ``W``."""
    return torch.fft.irfft(W.movedim(-3, -1))[..., :taps]


def apply_response(W: Tensor, x: Tensor) -> Tensor:
    """Filter ``x`` by a response on any rfft grid, half of whose taps lie before lag 0."""
    taps = 2 * (W.shape[-3] - 1)
    return Convolver(x, taps, taps // 2).filter(truncate(W, taps).roll(taps // 2, -1))


def unit_rows(A: Tensor) -> Tensor:
    """Rows scaled to length 1. A row of zeros stays as it is."""
    return A * (torch.linalg.vecdot(A, A).real[..., None] + 1e-20).rsqrt()


def orthonormal_rows(A: Tensor, n_iter: int = 30) -> Tensor:
    """The nearest matrix with orthonormal rows, by Newton-Schulz: unlike an SVD's, its gradient is always finite."""
    A = A * ((A @ A.mH).abs().sum(-1, keepdim=True).amax(-2, keepdim=True) + 1e-20).rsqrt()
    for _ in range(n_iter):
        A = 1.5 * A - 0.5 * A @ A.mH @ A
    return A


def prediction_filter(lags: Tensor) -> tuple[Tensor, Tensor]:
    """The multichannel prediction-error filter and the error's covariance, by Whittle's recursion.

    ``lags[..., p]`` is ``mean x(l) x(l - p)^T``. The work grows with the square of the order, not with its cube.
    """
    channels, order = lags.shape[-2], lags.shape[-1] - 1
    newest_first = lags.flip(-1).movedim(-1, -3).flatten(-3, -2)
    errors = torch.stack([lags[..., 0], lags[..., 0]])
    forward = backward = torch.eye(channels, dtype=lags.dtype, device=lags.device).expand_as(errors[0])
    for known in range(1, order + 1):
        missed = forward @ newest_first[..., (order - known) * channels : order * channels, :]
        missed = torch.stack([missed, missed.mT])
        gains = missed @ torch.linalg.inv_ex(errors.flip(0)).inverse
        forward, backward = pad(forward, (0, channels)), pad(backward, (channels, 0))
        forward, backward = forward - gains[0] @ backward, backward - gains[1] @ forward
        errors = errors - gains @ missed.mT
    return forward.unflatten(-1, (order + 1, channels)).mT, errors[0]


class Prewhitener(nn.Module):
    """Removes correlation across channels and over ``order`` lags from a signal whose power is about 1.

    Prediction also undoes much of the room's echo. Every second stage runs backwards in time.

    >>> x = torch.randn(2, 4001, generator=torch.Generator().manual_seed(0))
    >>> v = Prewhitener(order=20)(x[:, 1:] + 0.8 * x[:, :-1].flip(0))
    >>> bool((v[:, 1:] @ v[:, :-1].T / 4000).abs().max() < 0.01)
    True
    """

    def __init__(self, order: int, stages: int = 1) -> None:
        super().__init__()
        self.order, self.stages = whole_number("whitening_order", order, 0), whole_number("whitening_stages", stages, 0)

    def forward(self, x: Tensor) -> Tensor:
        order = min(self.order, x.shape[-1] // (SAMPLES_PER_COEFFICIENT * x.shape[-2]))
        v = x.double()
        for _ in range(self.stages):
            convolver = Convolver(v, order + 1)
            predictor, error = prediction_filter(convolver.correlate(v) + PREDICTION_LOADING * convolver.identity())
            root = torch.linalg.cholesky_ex(error).L
            # The symmetric root treats all microphones alike, and starts several dB ahead of the triangular one.
            inverse_root = orthonormal_rows(root) @ torch.linalg.inv_ex(root).inverse
            v = convolver.filter(torch.einsum("...ij,...jkp->...ikp", inverse_root, predictor)).flip(-1)
        return (v.flip(-1) if self.stages % 2 else v).to(x.dtype)
