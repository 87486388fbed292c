"""Means over neighbours along the last axis, and blocks of frames."""

from torch import Tensor

from torchbss.kernels import ops
from torchbss.kernels.levels import bands_along, spread
from torchbss.kernels.spatial import from_blocks, to_blocks

__all__ = ["band_means", "bands_along", "from_blocks", "smoothed", "spread", "to_blocks", "with_neighbours"]


def smoothed(values: Tensor, reach: int = 1) -> Tensor:
    """The mean over ``2 reach`` steps, by the trapezoid rule. The ends are repeated."""
    return ops.band_means(values.contiguous(), 1, reach)


def band_means(values: Tensor, width: int) -> Tensor:
    """The means of runs of ``width``, each smoothed with its neighbours. The last run is filled with its end."""
    return ops.band_means(values.contiguous(), width, 1)


def with_neighbours(sums: Tensor, batch: int, weight: float) -> Tensor:
    """Each block's sums, ``(B * block, ...)``, plus ``weight`` times those of the blocks on both sides."""
    sums = sums.unflatten(0, (batch, -1))
    pooled = sums.clone()
    pooled[:, 1:].add_(sums[:, :-1], alpha=weight)
    pooled[:, :-1].add_(sums[:, 1:], alpha=weight)
    return pooled.flatten(0, 1)
