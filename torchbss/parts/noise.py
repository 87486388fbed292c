"""Tells steady noise from what rises above it, by level alone."""

from torch import Tensor

from torchbss.kernels import ops
from torchbss.kernels.floors import noise_share as noise_share
from torchbss.parts.smoothing import smoothed


def noise_floor(power: Tensor, mask: Tensor) -> Tensor:
    """Each bin's level in its quiet frames, ``(B, 1, F, 1)``, from ``(B, 1, F, T)`` and the frame mask."""
    return smoothed(ops.quiet_level(power, mask), 2)[:, None, :, None]
