"""Principal components of any number of channels, of unit variance: where instantaneous ICA starts."""

from typing import NamedTuple

import torch
from torch import Tensor

RESOLUTION = 1e-13  # the least eigenvalue, over the greatest, that a covariance in double precision resolves


class Components(NamedTuple):
    """``whitener @ centred`` has identity covariance. All is in double precision."""

    centred: Tensor  # (channel, sample)
    mean: Tensor  # (channel, 1)
    covariance: Tensor  # (channel, channel), zero for a channel that is dead
    whitener: Tensor  # (component, channel)


def principal_components(x: Tensor, count: int | None = None, centre: bool = True) -> Components:
    """The ``count`` strongest of ``(channel, sample)``, or all. There are fewer if the rank is lower."""
    rounding = torch.finfo(x.dtype).eps ** 2
    x = x.to(torch.promote_types(x.dtype, torch.float64))
    mean = x.mean(1, keepdim=True) if centre else x.new_zeros(len(x), 1)
    centred = x - mean
    covariance = centred @ centred.mH / x.shape[1]
    with torch.no_grad():
        power = covariance.diagonal().real
        if not power.isfinite().all():
            raise ValueError(f"the input has a NaN or infinite value in channel {power.isfinite().byte().argmin()}")
        noise = rounding * (power + mean[:, 0].abs().square())  # what the input's own precision leaves in doubt
        is_live = power > 100 * noise
        # Channels may differ in unit by any factor. Only a choice of the strongest components depends on that.
        reduces = count is not None and count < len(x)
        gains = torch.where(is_live, (power.max() if reduces else power).rsqrt(), 0)
    scaled = gains[:, None] * covariance * gains
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(scaled.detach()))
    floor = torch.maximum(RESOLUTION * values[0], (gains.square() * noise) @ vectors.abs().square())
    kept = (values > floor).nonzero()[:count, 0]
    whitener = vectors[:, kept].mH * values[kept, None].rsqrt()
    if scaled.requires_grad:
        whitener = _to_first_order(whitener, scaled, values, vectors, kept)
    return Components(centred, mean, covariance * is_live * is_live[:, None], whitener * gains)


def _to_first_order(whitener: Tensor, covariance: Tensor, values: Tensor, vectors: Tensor, kept: Tensor) -> Tensor:
    """The same whitener, with its derivative up to a rotation. That of ``eigh`` is infinite for a white input."""
    change = vectors[:, kept].mH @ (covariance - covariance.detach()) @ vectors
    scales = values[kept].rsqrt()
    is_kept = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, kept, True)
    gaps = (values[kept, None] - values).clamp_min(RESOLUTION * values[0])
    return whitener + (scales[:, None] * change * torch.where(is_kept, -0.5 / values, 1 / gaps)) @ vectors.mH


def strongest_first(W: Tensor, whitener: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The filters ``(source, channel)`` and mixing vectors ``(channel, source)`` of a demixing matrix on components."""
    mixing = covariance @ whitener.mH @ torch.linalg.inv_ex(W).inverse
    sizes = torch.linalg.vector_norm(mixing, dim=0) * torch.linalg.vector_norm(W, dim=1)
    order = sizes.argsort(descending=True, stable=True)
    return W[order] @ whitener, mixing[:, order]
