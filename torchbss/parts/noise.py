"""Tells steady noise from what rises above it, by level alone."""

from torch import Tensor

from torchbss.kernels import ops
from torchbss.parts.smoothing import smoothed


def noise_floor(power: Tensor, mask: Tensor) -> Tensor:
    """Each bin's level in its quiet frames, ``(B, 1, F, 1)``, from ``(B, 1, F, T)`` and the frame mask."""
    return smoothed(ops.quiet_level(power, power.mean(2, keepdim=True), mask), 2)[:, None, :, None]


def noise_share(snr: Tensor) -> Tensor:
    """``1 / (1 + snr^2)``: how likely a point with this power over its floor is to hold only noise."""
    return (snr.clamp(max=1e4).square() + 1).reciprocal()
