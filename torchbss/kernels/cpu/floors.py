"""The primitives of :mod:`torchbss.kernels.floors`. One frame is too little work to share between threads."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from torchbss.kernels.cpu.compiler import inlined
from torchbss.kernels.cpu.lanes import abs2, if_negative, real_zero, sqrt, width
from torchbss.kernels.cpu.memory import load, store, total
from torchbss.kernels.cpu.results import complexes, filled, reals
from torchbss.kernels.floors import BIAS, DECAY, DYING, FIRST_GUESS, LEAST_FLOOR, ONSET, SALIENT, SMOOTHING, STRETCH
from torchbss.kernels.rules import TINY


@inlined
def nonzero(divisor: Any) -> Any:
    return if_negative(TINY - divisor, divisor, real_zero(divisor) + 1.0)


@inlined
def larger(a: Any, b: Any) -> Any:
    return if_negative(a - b, b, a)


@inlined
def smaller(a: Any, b: Any) -> Any:
    return if_negative(a - b, a, b)


@inlined
def greatest(values: Any) -> Any:
    found = values[0]
    for i in range(1, len(values)):
        found = max(found, values[i])
    return found


def _unit_frame(team: Any, x: Any, first: int, unit: Any, power: Any, emphasis: Any, live: Any, reference: Any) -> None:
    channels, bins = x.shape[1:]
    for b in range(len(x)):
        level = 0.0
        for m in range(channels):
            loudness = real_zero(x)
            for f in range(0, bins, width(x)):
                loudness += abs2(load(x, (b, m, f)))
            live[b, m] = total(loudness)
            level += live[b, m] / bins
        least, reference[b] = DYING * greatest(live[b]), first
        for step in range(channels - 1, -1, -1):
            m = (first + step) % channels
            live[b, m] = live[b, m] > least
            reference[b] = m if live[b, m] else reference[b]
        heard, level = greatest(live[b]), level if level > TINY else 1.0
        for f in range(0, bins, width(x)):
            own = real_zero(x)
            for m in range(channels):
                own += abs2(load(x, (b, m, f)))
            scale = 1.0 / sqrt(nonzero(own))
            for m in range(channels):
                store(unit, (b, m, f), load(x, (b, m, f)) * (scale * live[b, m]))
            store(power, (b, 0, f), own)
            store(emphasis, (b, 0, f), sqrt(sqrt(own / level + 1e-12)) * heard)


def unit_frame(x: Tensor, reference: int) -> tuple[Tensor, ...]:
    batch, channels, bins = x.shape
    levels = reals(x, batch, 1, bins), reals(x, batch, 1, bins), reals(x, batch, channels)
    return filled(_unit_frame, 0, (x, reference), complexes(x, *x.shape), *levels, np.empty(batch, np.int64))


def _follow_floor(
    team: Any,
    power: Any,
    live: Any,
    old_smooth: Any,
    old_minima: Any,
    old_age: Any,
    seconds: float,
    floor: Any,
    above: Any,
    smooth: Any,
    minima: Any,
    age: Any,
) -> None:
    for b in range(len(power)):
        heard = greatest(live[b])
        age[b, 0, 0] = old_age[b, 0, 0] + heard * seconds
        shift, rate = int(age[b, 0, 0] > STRETCH), heard * min(seconds / SMOOTHING, 1.0)
        for f in range(0, power.shape[2], width(power)):
            own = load(power, (b, 0, f))
            recent = load(old_smooth, (b, 0, f)) * (1 - rate) + own * rate
            least = recent + math.inf
            for k in range(minima.shape[1]):
                if age[b, 0, 0] < 0:
                    value = FIRST_GUESS * recent
                elif k < shift:
                    value = recent
                else:
                    value = load(old_minima, (b, k - shift, f))
                    value = smaller(value, recent) if k == shift else value
                least = smaller(least, value)
                store(minima, (b, k, f), value)
            noise = larger(BIAS * least, LEAST_FLOOR * recent)
            store(smooth, (b, 0, f), recent)
            store(floor, (b, 0, f), noise)
            snr = smaller(own / nonzero(noise), real_zero(power) + 1e4)
            store(above, (b, 0, f), 1.0 - 1.0 / (snr * snr + 1.0))
        age[b, 0, 0] *= 1 - shift


def follow_floor(
    power: Tensor, live: Tensor, smooth: Tensor, minima: Tensor, age: Tensor, seconds: float
) -> tuple[Tensor, ...]:
    batch, stretches, bins = minima.shape
    outs = (
        *(reals(power, batch, 1, bins) for _ in range(3)),
        reals(power, batch, stretches, bins),
        reals(power, batch, 1, 1),
    )
    return filled(_follow_floor, 0, (power, live, smooth, minima, age, seconds), *outs)


def _onsets(team: Any, X: Any, live: Any, floor: Any, old: Any, lowest: int, U: Any, salience: Any, new: Any) -> None:
    channels, frames, bins = U.shape[1:]
    for b in range(len(X)):
        for f in range(0, bins, width(X)):
            before, noise = load(old, (b, 0, f)), SALIENT * load(floor, (b, 0, f))
            for t in range(frames):
                power = real_zero(X)
                for m in range(channels):
                    power += abs2(load(X, (b, m, t, f)))
                inverse = 1.0 / nonzero(power)
                for m in range(channels):
                    store(U, (b, m, t, f), load(X, (b, m, t, f)) * (sqrt(inverse) * live[b, m]))
                store(salience, (b, 0, t, f), larger(power - larger(ONSET * before, noise), real_zero(X)) * inverse)
                before = larger(power, before + DECAY * (power - before))
            store(new, (b, 0, f), before)
        for t in range(frames):
            for f in range(min(lowest, bins)):
                salience[b, 0, t, f] = 0


def onsets(X: Tensor, live: Tensor, floor: Tensor, before: Tensor, lowest: int) -> tuple[Tensor, ...]:
    (batch, channels, frames, _), bins = X.shape, before.shape[-1]
    outs = complexes(X, batch, channels, frames, bins), reals(X, batch, 1, frames, bins), reals(X, batch, 1, bins)
    return filled(_onsets, 0, (X, live, floor, before, lowest), *outs)
