"""The measures of :mod:`~torchbss.parts.symptoms` that read levels, on ticks and short frames."""

import operator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels.fused import arange, fused, ranked
from torchbss.kernels.rules import abs2
from torchbss.kernels.spatial import identity_like

SHORT, LONG = 16, 64  # ticks
TINY = 1e-20  # of power, in a signal that peaks near one
LOUD_SHARE, LOUD_FRAMES = 0.08, 24  # a recording's loud level is held for this share of it, and at least so long


def decibels(power: Tensor) -> Tensor:
    return 10 * (power + TINY).log10()


def median(values: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis, which is kept. NaN where all is masked, so that no comparison holds."""
    count = (mask := mask & values.isfinite()).sum(-1, keepdim=True)
    return torch.where(
        count > 0, ranked(torch.where(mask, values, torch.inf), (count - 1).clamp_min(0) // 2), torch.nan
    )


def whole(present: Tensor, ticks: int) -> Tensor:
    """Whether each frame of so many ticks is present throughout."""
    return present.unflatten(-1, (-1, ticks)).all(-1)


def _over_loud_level(power: Tensor, mask: Tensor) -> Tensor:
    """Each short frame's dB over the level that the loudest ones sustain. Digital silence does not count."""
    power = (power * mask).contiguous()
    count = (power > 1e-9 * power.amax(-1, keepdim=True)).sum(-1, keepdim=True)
    rank = (LOUD_SHARE * count).clamp_min(LOUD_FRAMES).minimum(count / 3).long()
    level = decibels(ranked(power, power.shape[-1] - 1 - rank))
    excess = decibels(power) - level - 10 * (1 - count / 128).clamp_min(0)  # a short clip may hold just one syllable
    return excess.contiguous()


def _neighbours(values: Tensor) -> list[Tensor]:
    """Each value with the two on either side, which are zero past the ends."""
    return [pad(values, (2, 2)).narrow(-1, shift, values.shape[-1]) for shift in range(5)]


@fused
def presence(padded: Tensor, x: Tensor, lengths: Tensor | None, tick: int) -> Tensor:
    """``(B, 1, tick)``: whether a tick of the padded signal lies within ``x`` and its lengths."""
    ends = tick * (1 + arange(padded.shape[-1] // tick, x))[None, None]
    return ends <= (x.shape[-1] if lengths is None else lengths[:, None, None])


@fused
def tapered(frames: Tensor, taper: float) -> Tensor:
    """Under a Hann window that is cut off at the height ``taper``."""
    window = (arange(frames.shape[-1], frames) / frames.shape[-1] * torch.pi).sin().square()
    return frames * (window / taper).clamp_max(1).contiguous()


class Ticks(NamedTuple):
    """``(B, M, tick)`` each."""

    swing: Tensor
    relative_swing: Tensor  # over the channel's mean, to which no tick adds more than a few times its share
    prominence: Tensor  # a channel's relative swing over the greatest that another has nearby; 0 without another
    flat: Tensor  # constant while another channel is not
    at_limit: Tensor  # reaches the channel's lowest or highest value


@fused
def of_ticks(ticks: Tensor, present: Tensor) -> Ticks:
    low, high = ticks.amin(-1), ticks.amax(-1)
    swing = kept = (high - low) * present
    count = (swing > 0).sum(-1, keepdim=True).clamp_min(1)
    for _ in range(3):
        mean = kept.sum(-1, keepdim=True) / count
        kept = kept.minimum(3 * mean)
    relative = (swing / (mean + 1e-12)).contiguous()
    nearby = reduce(torch.maximum, _neighbours(relative)).contiguous()
    greatest = nearby.amax(1, keepdim=True)
    others = torch.where(nearby < greatest, greatest, (nearby * (nearby < greatest)).amax(1, keepdim=True))
    prominence = relative * (others > 0) / (others + 1e-12) * ((nearby == greatest).sum(1, keepdim=True) == 1)
    flat = (low == high) & present & ~(low == high).all(1, keepdim=True)
    at_limit = ((low == low.amin(-1, keepdim=True)) | (high == high.amax(-1, keepdim=True))) & present
    return Ticks(swing, relative, prominence, flat, at_limit)


class ShortFrames(NamedTuple):
    """``(B, M, short frame)`` each."""

    power: Tensor
    loudness: Tensor  # dB over the channel's loud level
    speech: Tensor  # dB, deaf to an offset
    activity: Tensor  # the same over the channel's loud level
    shortfall: Tensor  # the dB by which a channel's activity is under the greatest
    complete: Tensor  # (B, short frame): one where all channels are present, else zero


@fused
def of_short_frames(frames: Tensor, spectra: Tensor, present: Tensor) -> ShortFrames:
    power, speech, is_whole = frames.square().sum(-1), abs2(spectra[..., 4:]).sum(-1), whole(present, SHORT)
    loudness, activity = _over_loud_level(power, ~whole(~present, SHORT)), _over_loud_level(speech, is_whole)
    shortfall = (activity.amax(1, keepdim=True).clamp_max(0) - activity) * is_whole
    return ShortFrames(power, loudness, decibels(speech), activity, shortfall, is_whole.all(1).float())


@fused
def lone_ticks(speech: Tensor, prominence: Tensor, relative_swing: Tensor, present: Tensor, anchor: int) -> Tensor:
    """``(B, M, tick)``: loud, and in no other channel, even in the long waves that no head casts a shadow in."""
    usual = median(speech - speech[:, anchor, None], is_whole := whole(present, SHORT))
    levels = speech - torch.where(usual.isfinite(), usual, 0)
    rivals = torch.where(is_whole, levels, -torch.inf).contiguous()
    is_first = rivals == (first := rivals.amax(1, keepdim=True))
    second = torch.where(
        is_first.sum(1, keepdim=True) > 1, first, torch.where(is_first, -torch.inf, rivals).amax(1, True)
    )
    return (prominence > 5) & (relative_swing > 2.5) & (levels - second > 10).contiguous().repeat_interleave(SHORT, -1)


@fused
def scatter(spectra: Tensor, weights: Tensor) -> Tensor:
    """``(B, F, M, M)``: the loaded covariances of ``(B, M, frame, F)`` under weights ``(B, frame)``."""
    X = spectra.permute(0, 3, 1, 2)
    C = (X * weights[:, None, None]) @ X.mH
    power = C.diagonal(dim1=-2, dim2=-1).real.mean(-1)[..., None, None]
    return C + (1e-4 * power + 1e-4 * power.mean(1, keepdim=True) + TINY) * identity_like(C)


@fused
def whitened_excess(spectra: Tensor, precision: Tensor, complete: Tensor, loudness: Tensor) -> tuple[Tensor, Tensor]:
    """``(B, frame)`` each: the dB of ``(sum_f sqrt(x^H P x))^2`` over its loud level, and weights that spare those."""
    X = spectra.permute(0, 3, 1, 2).contiguous()
    distance = ((precision @ X) * X.conj()).real.sum(2).clamp_min(0).sqrt().sum(1).square()
    excess = _over_loud_level(distance, complete)
    lasting = reduce(operator.add, _neighbours(excess.clamp_min(-10))) / 5
    raised = torch.where(excess > 6 + loudness.amax(1).clamp_min(0), excess.maximum(lasting + 4), excess)
    return raised, complete * 10 ** (-0.2 * (excess - 3).clamp_min(0))
