"""Means over neighbours along the last axis, and blocks of frames."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def smoothed(values: Tensor, reach: int = 1) -> Tensor:
    """The mean over ``2 reach`` steps, by the trapezoid rule. The ends are repeated."""
    size, ends = values.shape[-1], (*values.shape[:-1], reach)
    padded = torch.cat([values[..., :1].expand(ends), values, values[..., -1:].expand(ends)], -1)
    total = padded[..., :size].lerp(padded[..., -size:], 0.5)
    for shift in range(1, 2 * reach):
        total += padded[..., shift : shift + size]
    return total.div_(2 * reach)


def band_means(values: Tensor, width: int) -> Tensor:
    """The means of runs of ``width``, each smoothed with its neighbours. The last run is filled with its end."""
    filler = values[..., -1:].expand(*values.shape[:-1], -values.shape[-1] % width)
    return smoothed(torch.cat([values, filler], -1).unflatten(-1, (-1, width)).mean(-1))


def spread(bands: Tensor, width: int, size: int) -> Tensor:
    """The reverse of :func:`band_means`: each value ``width`` times."""
    return bands[..., None].expand(*bands.shape, width).flatten(-2)[..., :size]


def to_blocks(values: Tensor, length: int, axis: int) -> Tensor:
    """``(B, ...)`` as ``(B * block, ...)``, with the frames along negative ``axis`` cut into blocks of ``length``."""
    values = pad(values, (0, 0) * (-axis - 1) + (0, -values.shape[axis] % length))
    return values.unflatten(axis, (-1, length)).movedim(axis - 1, 1).flatten(0, 1).contiguous()


def from_blocks(blocks: Tensor, batch: int, frames: int, axis: int) -> Tensor:
    """The reverse of :func:`to_blocks`."""
    return blocks.unflatten(0, (batch, -1)).movedim(1, axis - 1).flatten(axis - 1, axis).narrow(axis, 0, frames)


def with_neighbours(sums: Tensor, batch: int, weight: float) -> Tensor:
    """Each block's sums, ``(B * block, ...)``, plus ``weight`` times those of the blocks on both sides."""
    sums = sums.unflatten(0, (batch, -1))
    none = torch.zeros_like(sums[:, :1])
    beside = torch.cat([none, sums[:, :-1]], 1) + torch.cat([sums[:, 1:], none], 1)
    return sums.add(beside, alpha=weight).flatten(0, 1)
