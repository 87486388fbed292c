"""Tells steady noise from what rises above it, by level alone."""

from torch import Tensor

from torchbss.kernels.rules import TINY
from torchbss.parts.smoothing import smoothed

SILENT = 1e-5  # of the mean frame's power: digital silence and padding say nothing about the noise
FLOOR = 1e-9  # of the mean power


def noise_floor(power: Tensor, mask: Tensor) -> Tensor:
    """Each bin's level in its quiet frames, ``(B, 1, F, 1)``, from ``(B, 1, F, T)`` and the frame mask.

    It is the power mean of order -1/2, which loud frames hardly move, taken again as a harmonic mean of what is not
    far under it. Unlike a quantile, this needs no sort and is smooth.
    """
    frames = power.mean(2, keepdim=True)
    level = frames.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True) + TINY**0.5
    heard = (frames > SILENT * level).to(power.dtype).mT
    count, power = heard.sum(2, keepdim=True) + 1e-6, power / level + FLOOR
    rough = (count / (power.rsqrt() @ heard + 1e-6)).square()
    return smoothed((count / ((power + 0.1 * rough).reciprocal() @ heard + 1e-6)).mT, 2).mT * level


def noise_share(snr: Tensor) -> Tensor:
    """``1 / (1 + snr^2)``: how likely a point with this power over its floor is to hold only noise."""
    return (snr.clamp(max=1e4).square() + 1).reciprocal()
