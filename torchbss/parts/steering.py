"""Steering vectors as delays and gains, and how well they match a mixture."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbss.kernels import ops
from torchbss.kernels.fused import arange, fused

SMALL = 1e-12


def bin_hertz(bins: int, spacing: float, like: Tensor) -> Tensor:
    return arange(bins, like).to(like.dtype.to_real()) * spacing


def _waves(delays: Tensor, gains: Tensor, hertz: Tensor) -> Tensor:
    phase = (-2 * math.pi * hertz)[:, None, None] * delays[:, None]
    return torch.complex(phase.cos() * gains[:, None], phase.sin() * gains[:, None])


@fused
def _picked(delays: Tensor, gains: Tensor, talkers: Tensor) -> tuple[Tensor, Tensor]:
    return delays.take_along_dim(talkers[..., None], 1), gains.take_along_dim(talkers[..., None], 1)


@dataclass(frozen=True)
class Steering:
    """``a_m(f) = gains_m exp(-2j pi f delays_m)`` for each of some talkers. Both fields are ``(B, talker, M)``."""

    delays: Tensor  # seconds
    gains: Tensor

    def __call__(self, hertz: Tensor) -> Tensor:
        """``(B, F, talker, M)``."""
        return _waves(self.delays, self.gains, hertz)

    def picked(self, talkers: Tensor) -> "Steering":
        return Steering(*_picked(self.delays, self.gains, talkers))


@fused
def _rows(delays: Tensor, gains: Tensor, precision: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    vectors = _waves(delays, gains, bin_hertz(precision.shape[1], spacing, delays)).contiguous()
    rows = vectors.conj() @ precision
    return rows * ((rows * vectors).real.sum(-1, keepdim=True).abs() + SMALL).rsqrt(), vectors


class Matcher:
    """``|a^H P x|^2 / (a^H P a  x^H P x)``: the squared cosine between ``a`` and ``x``, once both are whitened.

    Until then, all directions look alike to a small array at low frequencies. ``loading`` allows for unequal channels.
    """

    def __init__(self, X: Tensor, weights: Tensor, loading: float) -> None:
        precision = ops.loaded_inverse(ops.covariance(X, weights), loading, SMALL)[0]
        self.precision, self.sizes = precision[:, :, 0], ops.quadratic(precision, X, False)

    def rows(self, steering: Steering, spacing: float) -> tuple[Tensor, Tensor]:
        """Rows whose output power, over ``sizes``, is that match, and the vectors. Both are ``(B, F, talker, M)``."""
        return _rows(steering.delays, steering.gains, self.precision, spacing)
