"""Specifies the primitives on power: its means over bands of bins, its floor, and the weights that follow from it.

Axes are as in :mod:`~torchbss.kernels.reference`. A ``mask`` is ``(B, 1, 1, T)``: one on each item's frames.
"""

import torch
from torch import Tensor

from torchbss.kernels.fused import traceable
from torchbss.kernels.reference import FLOOR
from torchbss.kernels.rules import TINY, abs2
from torchbss.kernels.spatial import SILENCE

SOURCE_REACH, NOISE_BINS = 2, 32  # bins over which a full-rank model's variances are smoothed
SILENT_FRAME = 1e-5  # of the mean frame's power: digital silence and padding say nothing about the noise
ACTIVITY_FLOOR = 0.01  # of an output's mean power
LEAST_POWER = 1e-9  # of the mean power


@traceable
def squared(z: Tensor) -> Tensor:
    """``|z|^2``, for a tensor as large as the signal."""
    return abs2(z)


def _with_ends(values: Tensor, before: int, after: int, axis: int) -> Tensor:
    first, last = (
        values.narrow(axis, end, 1).expand(*[-1] * (values.ndim + axis), count, *[-1] * (-axis - 1))
        for end, count in ((0, before), (-1, after))
    )
    return torch.cat([first, values, last], axis)


def _run_means(values: Tensor, width: int, axis: int = -1) -> Tensor:
    if width == 1:
        return values
    return _with_ends(values, 0, -values.shape[axis] % width, axis).unflatten(axis, (-1, width)).mean(axis)


def _smoothed(values: Tensor, reach: int, axis: int = -1) -> Tensor:
    padded = _with_ends(values.contiguous(), reach, reach, axis)
    first, *inner, last = (padded.narrow(axis, shift, values.shape[axis]) for shift in range(2 * reach + 1))
    return sum(inner, first.lerp(last, 0.5)) / (2 * reach)


def spread(bands: Tensor, width: int, size: int, axis: int = -1) -> Tensor:
    """The reverse of :func:`band_means`: each value ``width`` times, along a negative ``axis``."""
    repeated = bands.unsqueeze(axis).expand(*bands.shape[: bands.ndim + axis + 1], width, *[-1] * (-axis - 1))
    return repeated.flatten(axis - 1, axis).narrow(axis, 0, size)


def band_means(values: Tensor, width: int, reach: int) -> Tensor:
    """The means of runs of ``width`` along the last axis, and then of ``2 reach`` runs by the trapezoid rule.

    The last run is filled with its end, and the first and last runs are repeated.
    """
    return _smoothed(_run_means(values, width), reach)


def bands_along(values: Tensor, width: int, axis: int) -> Tensor:
    """:func:`band_means` with a reach of one along a negative ``axis``, for fused functions."""
    return _smoothed(_run_means(values, width, axis), 1, axis).contiguous()


def pooled_variances(variances: Tensor, mask: Tensor, least: float) -> Tensor:
    """Frame-major ``(B, N, T, F)`` smoothed over bins, plus ``least``.

    The last class is the noise, whose bands are wide.
    """
    noise = spread(band_means(variances[:, -1:], NOISE_BINS, 1), NOISE_BINS, variances.shape[-1])
    return torch.cat([band_means(variances[:, :-1], 1, SOURCE_REACH), noise], 1).add_(mask.mT, alpha=least)


@traceable
def guide_shares(guide: Tensor, heard: Tensor, gains: Tensor, floors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's squared share of a point's power, and its power at a mean of one. They are ``(B, N + 1, F, T)``
    and frame-major.

        power_n = |gains guide_n|^2,   power_N = |heard - gains sum_n guide_n|^2 + floors

    ``heard`` is ``(B, 1, F, T)``, and the real ``gains`` and ``floors`` are ``(B, 1, F, 1)``.
    """
    guide = guide * gains
    power = torch.cat([abs2(guide), abs2(heard - guide.sum(1, keepdim=True)) + floors * mask], 1).contiguous()
    means = power.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
    return (power / (power.sum(1, keepdim=True) + SILENCE)).square(), (power / (means + SILENCE)).mT


@traceable
def quiet_level(power: Tensor, mask: Tensor) -> Tensor:
    """Each bin's level in its quiet frames, ``(B, F)``, from ``(B, 1, F, T)``.

    It is the power mean of order -1/2, which loud frames hardly move, taken again as a harmonic mean of what is not
    far under it. Unlike a quantile, this needs no sort and is smooth.
    """
    loudness = power.mean(2, keepdim=True)
    level = loudness.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True) + TINY**0.5
    heard = (loudness > SILENT_FRAME * level).to(power.dtype).mT.contiguous()
    count, power = heard.sum(2, keepdim=True) + 1e-6, power / level + LEAST_POWER
    rough = (count / (power.rsqrt() @ heard + 1e-6)).square()
    return (level * count / ((power + 0.1 * rough).reciprocal() @ heard + 1e-6))[:, 0, :, 0]


@traceable
def band_levels(power: Tensor, mask: Tensor, pool: int, leakage: float) -> Tensor:
    """``leakage`` plus the means over runs of ``pool`` bins, each bin at a mean power of one: ``(B, N, band, T)``."""
    means = power.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
    return _run_means(power * (means + FLOOR).reciprocal(), pool, -2) + leakage


@traceable
def band_weights(levels: Tensor, pool: int, bins: int) -> Tensor:
    """``(B, N, bins, T)``: the sum of ``S(1 / 2 S(levels))`` over :func:`band_levels` and runs of ``pool`` of those.

    ``S`` smooths each band with its neighbours.
    """
    narrow, wide = (_smoothed(0.5 / _smoothed(_run_means(levels, width, -2), 1, -2), 1, -2) for width in (1, pool))
    return spread((narrow + spread(wide.contiguous(), pool, levels.shape[2], -2)).contiguous(), pool, bins, -2)


def contrast(values: Tensor) -> Tensor:
    """What sets each of a bin's rows apart from the others, at a mean length of one. ``(B, N, F, D)``."""
    values = values - values.mean(1, keepdim=True)
    return values / (torch.linalg.vector_norm(values, dim=-1, keepdim=True).mean(1, keepdim=True) + 1e-6)


def _standardised(values: Tensor, mask: Tensor) -> Tensor:
    values = values.contiguous()
    values = (values - (values * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)) * mask
    return values / (torch.linalg.vector_norm(values, dim=-1, keepdim=True) + 1e-6)


@traceable
def activity(power: Tensor, mask: Tensor) -> Tensor:
    """The :func:`contrast` of ``z(P_n / sum_k P_k) + z(log(P_n + 0.01))``, ``(B, N, F, T)``.

    ``P_n`` is an output's power at a mean of one, and ``z`` gives zero mean and unit length over frames.
    """
    power = power / (power.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True) + TINY)
    share = power / (power.sum(1, keepdim=True) + TINY)
    return contrast((_standardised(share, mask) + _standardised((power + ACTIVITY_FLOOR).log(), mask)).contiguous())
