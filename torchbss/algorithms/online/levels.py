"""What a stream's level tells: which channels are alive, and how loud the steady noise is."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbss.core.channels import live_reference
from torchbss.kernels.rules import TINY
from torchbss.parts.noise import noise_share

DYING = 1e-4  # a channel's power in one frame, over the loudest one's
SMOOTHING, STRETCH, STRETCHES = 0.1, 0.75, 4  # seconds, seconds, and how many of them hold the minimum
BIAS = 3.0  # the noise's mean over that minimum
SETTLING, FIRST_GUESS = 0.25, 0.1  # for so many seconds there is no minimum, and this share of the power stands in
LEAST_FLOOR = 1e-4  # of the present power, for a stream that has no noise


def nonzero(divisor: Tensor) -> Tensor:
    """One in place of zero. A tiny number there would overflow the gradient."""
    return torch.where(divisor > TINY, divisor, 1)


def squared(X: Tensor) -> Tensor:
    """``|X|^2``, in the way that is quickest for one frame."""
    return (X * X.conj()).real


def live_channels(powers: Tensor) -> Tensor:
    """Booleans ``(B, M)`` from one frame's powers ``(B, M, F)``."""
    loudness = powers.detach().sum(2)
    return loudness > DYING * loudness.amax(1, keepdim=True)


class Levels(NamedTuple):
    smooth: Tensor  # (B, 1, F): the recent power
    minima: Tensor  # (B, stretch, F): its least value in each of the last few stretches
    age: Tensor  # (B, 1, 1): seconds of sound in the newest stretch, negative while the first settles

    @staticmethod
    def start(like: Tensor, batch: int, bins: int) -> "Levels":
        return Levels(
            like.new_zeros(batch, 1, bins),
            like.new_zeros(batch, STRETCHES, bins),
            like.new_full((batch, 1, 1), -SETTLING),
        )


class Frame(NamedTuple):
    """One frame, with its direction apart from its level."""

    unit: Tensor  # (B, M, F): of length one in each bin, and zero in a dead channel
    power: Tensor  # (B, 1, F), summed over channels
    floor: Tensor  # (B, 1, F): the noise's power
    above: Tensor  # (B, 1, F): how likely each point is to hold more than noise
    live: Tensor  # (B, M): one or zero
    reference: Tensor  # (B,): a live channel


def measure(x: Tensor, levels: Levels, reference: int, seconds: float) -> tuple[Frame, Levels]:
    """Reads spectra ``(B, M, F)`` that come ``seconds`` after the last ones. Digital silence changes nothing.

    The floor is by minimum statistics (Martin, 2001), so no knock or dropout outlasts its few stretches.
    """
    powers = squared(x).contiguous()
    alive, power = live_channels(powers), powers.sum(1, keepdim=True)
    live = alive.to(power.dtype)
    heard = live.amax(1)[:, None, None]
    smooth = levels.smooth.lerp(power, heard * min(seconds / SMOOTHING, 1))
    age = levels.age.add(heard, alpha=seconds)
    is_over = age > STRETCH
    newest, older = torch.minimum(levels.minima[:, :1], smooth), levels.minima[:, 1:]
    minima = torch.where(is_over, torch.cat([smooth, newest, older[:, :-1]], 1), torch.cat([newest, older], 1))
    minima = torch.where(age < 0, FIRST_GUESS * smooth, minima)
    floor = torch.maximum(BIAS * minima.amin(1, keepdim=True), LEAST_FLOOR * smooth)
    above = 1 - noise_share(power / nonzero(floor))
    unit = x * (live[..., None] * nonzero(power).rsqrt())
    frame = Frame(unit, power, floor, above, live, live_reference(alive, reference))
    return frame, Levels(smooth, minima, age * ~is_over)
