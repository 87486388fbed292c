"""Specifies what a live stream's level tells: which channels are alive, the noise floor, and the onsets."""

import torch
from torch import Tensor

from torchbss.core.channels import live_reference
from torchbss.kernels.rules import TINY, abs2

DYING = 1e-4  # a channel's power in one frame, over the loudest one's
SMOOTHING, STRETCH = 0.1, 0.75  # seconds: of the power, and of each stretch that holds a minimum
BIAS = 3.0  # the noise's mean over the least of them
FIRST_GUESS = 0.1  # the share of the power that stands in for a minimum while the age is negative
LEAST_FLOOR = 1e-4  # of the present power, for a stream that has no noise
SALIENT, ONSET, DECAY = 5.0, 2.0, 0.3  # times the noise floor; times the power just before; of that power, a frame


def nonzero(divisor: Tensor) -> Tensor:
    """One in place of zero. A tiny number there would overflow the gradient."""
    return torch.where(divisor > TINY, divisor, 1)


def noise_share(snr: Tensor) -> Tensor:
    """``1 / (1 + snr^2)``: how likely a point with this power over its floor is to hold only noise."""
    return (snr.clamp(max=1e4).square() + 1).reciprocal()


def unit_frame(x: Tensor, reference: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """One frame ``(B, M, F)`` with its direction apart from its level.

    Returns ``x / |x|``, which is zero in a dead channel; the power ``|x|^2`` and its fourth root over its mean, both
    ``(B, 1, F)``; ones for the live channels, ``(B, M)``; and the ``reference`` or the next live channel, ``(B,)``.
    """
    powers = abs2(x)
    loudness, power = powers.detach().sum(2), powers.sum(1, keepdim=True)
    alive = loudness > DYING * loudness.amax(1, keepdim=True)
    live = alive.to(power.dtype)
    emphasis = (power / nonzero(power.mean(2, keepdim=True)) + 1e-12) ** 0.25 * live.amax(1)[:, None, None]
    return x * (live[..., None] * nonzero(power).rsqrt()), power, emphasis, live, live_reference(alive, reference)


def follow_floor(
    power: Tensor, live: Tensor, smooth: Tensor, minima: Tensor, age: Tensor, seconds: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A step of minimum statistics (Martin, 2001), ``seconds`` after the last. Digital silence changes nothing.

    Returns the noise's power and the chance that a point holds more, ``(B, 1, F)``. The next state follows: the recent
    power, its least value in the last few stretches, ``(B, stretch, F)``, and the newest one's age, ``(B, 1, 1)``.
    """
    heard = live.detach().amax(1)[:, None, None]
    smooth, age = smooth.lerp(power, heard * min(seconds / SMOOTHING, 1)), age.detach() + heard * seconds
    is_over = age > STRETCH
    newest, older = torch.minimum(minima[:, :1], smooth), minima[:, 1:]
    minima = torch.where(is_over, torch.cat([smooth, newest, older[:, :-1]], 1), torch.cat([newest, older], 1))
    minima = torch.where(age < 0, FIRST_GUESS * smooth, minima)
    floor = torch.maximum(BIAS * minima.amin(1, keepdim=True), LEAST_FLOOR * smooth)
    return floor, 1 - noise_share(power / nonzero(floor)), smooth, minima, age * ~is_over


def onsets(X: Tensor, live: Tensor, floor: Tensor, before: Tensor, lowest: int) -> tuple[Tensor, Tensor, Tensor]:
    """How far each point of ``X``, ``(B, M, T, F or more)``, is sound that has not yet met a wall.

    ``floor`` and the power just ``before`` are ``(B, 1, F)``. Returns unit spectra ``(B, M, T, F)``, the share of each
    point's power that is new, ``(B, 1, T, F)`` and zero under the bin ``lowest``, and the next ``before``.
    """
    X = X[..., : before.shape[-1]]
    power, earlier = abs2(X).sum(1, keepdim=True), []
    for now in power.unbind(2):
        earlier.append(before)
        before = torch.maximum(now, before.lerp(now, DECAY))
    inverse, is_high = nonzero(power).reciprocal(), torch.arange(X.shape[-1], device=X.device) >= lowest
    salience = (power - torch.maximum(ONSET * torch.stack(earlier, 2), SALIENT * floor[:, None])).relu() * inverse
    return X * (inverse.sqrt() * live[..., None, None]), salience * is_high, before
