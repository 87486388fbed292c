"""Specifies the primitives of mask beamformers, on the given ``parts`` as in :mod:`torchbss.kernels.spatial`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import reference
from torchbss.kernels.spatial import identity_like, trace

LOADING = 1e-6  # of a bin's power; it also covers the rounding of total less target
SMALL, SILENT = 1e-10, 1e-18


def covariance_and_total(X: Tensor, weights: Tensor) -> Tensor:
    """``covariance`` with one more matrix, whose weights are all one."""
    return covariance_and_total_on(reference, X, weights)


def covariance_and_total_on(parts: Any, X: Tensor, weights: Tensor) -> Tensor:
    return parts.covariance(X, pad(weights, (0, 0, 0, 0, 0, 1), value=1))


def target_and_rest(sums: Tensor) -> tuple[Tensor, Tensor]:
    """``S`` and loaded ``N = total - S``, from :func:`covariance_and_total`, at a total power of one in each bin."""
    size = trace(sums[:, :, -1:])
    sums = sums * torch.where(size > SILENT, size, 1).reciprocal()
    return sums[:, :, :-1], sums[:, :, -1:] - sums[:, :, :-1] + LOADING * identity_like(sums)


def solved(parts: Any, matrices: Tensor, right: Tensor) -> Tensor:
    return parts.inverse(matrices.flatten(1, 2)).view(matrices.shape) @ right


def souden(sums: Tensor, pick: Tensor) -> Tensor:
    """Rows ``w^H``, ``(B, F, N, M)``, with ``w = N^-1 S u / tr(N^-1 S)``. ``pick``, ``(B, M)``, is the real ``u``."""
    return souden_on(reference, sums, pick)


def souden_on(parts: Any, sums: Tensor, pick: Tensor) -> Tensor:
    target, rest = target_and_rest(sums)
    ratio = solved(parts, rest, target)
    return (ratio * pick[:, None, None, None]).sum(-1).conj() / (trace(ratio)[..., 0].abs() + SMALL)


def souden_backward_on(parts: Any, grad: Tensor, sums: Tensor, pick: Tensor) -> Tensor:
    """The gradient in ``sums``, in a third of the operators that autograd takes."""
    target, rest = target_and_rest(sums)
    inverse = parts.inverse(rest.flatten(1, 2)).view(rest.shape)
    ratio, identity = inverse @ target, identity_like(sums)
    total = trace(ratio)
    gain = (total.abs() + SMALL).reciprocal()
    of_ratio = grad.conj()[..., None] * (pick[:, None, None, None] * gain)
    of_ratio = of_ratio - (of_ratio.conj() * ratio).real.sum((-2, -1), keepdim=True) * gain * total.sgn() * identity
    direct = inverse.mH @ of_ratio
    through_rest = direct @ ratio.mH
    # Only the loading is not free of scale, so only it pulls on the total's trace.
    of_total = -through_rest.sum(2, keepdim=True) - LOADING * trace(through_rest).sum(2, keepdim=True) * identity
    size = trace(sums[:, :, -1:])
    return torch.cat([direct + through_rest, of_total], 2) * torch.where(size > SILENT, size, 1).reciprocal()
