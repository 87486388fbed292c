"""Specifies how a live stream's points are shared among S seats, by their matches with each seat's steering vector.

A match is one for a perfect fit, and ``1 / channels`` by chance. ``taken``, ``(B, S)``, is one or zero.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

POINT_WEIGHT, BAND_WEIGHT, FRAME_WEIGHT = 4.0, 20.0, 1.0  # of the matches, in the classes' priors
PRESENT = 0.1  # the evidence at which a talker is as likely to speak as not
SHARPNESS = 10.0  # with which an onset goes to the seat that matches it
USUAL_SALIENCE = 0.1  # the share of salient points that counts as full speech
TRIAL, TENURE = 0.7, 3.0  # a newcomer's merit fades in seconds, and a talker's in merit earned by anyone
ENTRY, LEAST_MERIT = 0.1, 0.002  # what a newcomer must add: a share of all that is explained, and in seconds


def activity(evidence: Tensor) -> Tensor:
    """How likely a talker is to be speaking."""
    odds = (evidence / PRESENT) ** 3
    return odds / (1 + odds)


def class_priors(
    matches: Tensor,
    taken: Tensor,
    above: Tensor,
    emphasis: Tensor,
    evidence: Tensor,
    channels: int,
    band: int,
    low: int,
    high: int,
    fade: float,
) -> tuple[Tensor, Tensor]:
    """Each class's share ``(B, S + 1, F)``, the noise's last, by how the point, its band and its frame match.

    ``matches`` are ``(B, S, 1, F)``. They count by ``above``, the chance of more than noise, times ``emphasis``, both
    ``(B, 1, F)``. The frame is the bins from ``low`` to ``high``. Its ``evidence``, ``(B, S, 1)``, which is returned
    too, rises at once and falls by the share ``fade``.
    """
    matches, weights, bins = matches[:, :, 0] * taken[..., None], above * emphasis, matches.shape[-1]
    both = torch.cat([(matches - 1 / channels) * weights, weights], 1)
    bands = avg_pool1d(avg_pool1d(both, band, ceil_mode=True), 3, 1, 1)
    nearby = (bands[:, :-1] / (bands[:, -1:] + 0.02)).repeat_interleave(band, 2)[..., :bins]
    totals = both[..., low:high].sum(2, keepdim=True)
    now = (totals[:, :-1] / (totals[:, -1:] + 0.05 * bins)).relu()
    evidence = now.maximum(evidence.lerp(now, fade))
    active = activity(evidence)
    scores = POINT_WEIGHT * matches + BAND_WEIGHT * nearby + FRAME_WEIGHT * (active + 1e-4).log()
    speech = above * active.amax(1, keepdim=True)
    return torch.cat([scores.softmax(1) * taken[..., None] * speech, 1 - speech], 1) + 1e-6, evidence


def onset_shares(matches: Tensor, salience: Tensor, taken: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """The weight of each onset for each seat, ``(B, S + 1, T, F)`` as ``matches``, and how much of each frame it
    explains, ``(B, S + 1, T)``. The last seat is a newcomer's, and gathers what the others explain badly.
    """
    matches, totals = matches * pad(taken, (0, 1), value=1)[..., None, None], salience.sum(3)
    fits = ((matches * salience).sum(3) / (totals + 2) - 1 / channels).relu() / (1 - 1 / channels)
    seated, best = matches[:, :-1], matches[:, :-1].amax(1, keepdim=True)
    shares = (SHARPNESS * (seated + fits[:, :-1, :, None])).softmax(1) * seated
    weights = torch.cat([shares * fits[:, :-1, :, None], (1 - best).square()], 1) * salience
    return weights, fits**3 * (totals / (USUAL_SALIENCE * matches.shape[3])).clamp(max=3)


def seat_merits(
    values: Tensor, merits: Tensor, explained: Tensor, known: int, seconds: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Running sums of what each seat alone explains, ``(B, S + 1)``, and of what all do, ``(B, 1)``, after so many
    ``seconds`` with :func:`onset_shares`' values. Then ``(B, S)``: a one at the seat that the newcomer has earned.
    That is the least useful, and none of the first ``known``.
    """
    values, trial = values * (seconds / values.shape[2]), math.exp(-seconds / TRIAL)
    top = pad(values[:, :-1], (0, 0, 0, 1)).topk(2, 1).values
    rivals = torch.cat([torch.where(values[:, :-1] >= top[:, :1], top[:, 1:], top[:, :1]), top[:, :1]], 1)
    added, everything = (values - rivals).relu().sum(2), values.amax(1).sum(1, keepdim=True)
    merits = added + torch.cat([(-everything / TENURE).exp() * merits[:, :-1], trial * merits[:, -1:]], 1)
    explained, numbers = everything + trial * explained, torch.arange(merits.shape[1] - 1, device=merits.device)
    least, seat = merits[:, :-1].masked_fill(numbers < known, math.inf).min(1, keepdim=True)
    earns = merits[:, -1:] > (ENTRY * explained).maximum(least).clamp(min=LEAST_MERIT)
    return merits, explained, (earns & (numbers == seat)).to(merits.dtype)
