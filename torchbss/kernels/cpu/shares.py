"""The primitives of :mod:`torchbss.kernels.shares`. One frame is too little work to share between threads."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from torchbss.kernels.cpu.compiler import inlined
from torchbss.kernels.cpu.delays import row_sum
from torchbss.kernels.cpu.floors import larger
from torchbss.kernels.cpu.lanes import real_zero, width
from torchbss.kernels.cpu.memory import load, store, total
from torchbss.kernels.cpu.results import filled, reals
from torchbss.kernels.shares import (
    BAND_WEIGHT,
    ENTRY,
    FRAME_WEIGHT,
    LEAST_MERIT,
    POINT_WEIGHT,
    PRESENT,
    SHARPNESS,
    TENURE,
    TRIAL,
    USUAL_SALIENCE,
)


@inlined
def exp(x: Any) -> Any:
    """Of lanes within 40 of zero, as ``exp(x / 64)^64``. LLVM would call the C library for each lane."""
    found = real_zero(x) + 1.0
    for order in range(12, 0, -1):
        found = 1.0 + found * x * (1 / (64 * order))
    for _ in range(6):
        found *= found
    return found


@inlined
def pool(sums: Any, matches: Any, taken: Any, above: Any, emphasis: Any, chance: float, bins: Any) -> None:
    """A row of ``sums`` for each seat and one for the weights: each band's mean from 1 on, and last the frame."""
    (band, low, high), seats = bins, len(taken)
    for n in range(seats + 1):
        row, gain, offset = (matches[n, 0], 1.0 * taken[n], -chance) if n < seats else (above, 0.0, 1.0)
        frame = 0.0
        for k in range(sums.shape[1] - 3):
            own, stop = 0.0, min(k * band + band, len(above))
            for f in range(k * band, stop):
                term = (row[f] * gain + offset) * (above[f] * emphasis[f])
                own += term
                frame += term if low <= f < high else 0.0
            sums[n, k + 1] = own / (stop - k * band)
        sums[n, -1] = frame


def _class_priors(
    team: Any,
    matches: Any,
    taken: Any,
    above: Any,
    emphasis: Any,
    old: Any,
    chance: float,
    bins: Any,
    fade: float,
    sums: Any,
    priors: Any,
    evidence: Any,
) -> None:
    seats, size, band = taken.shape[1], above.shape[2], bins[0]
    for b in range(len(matches)):
        pool(sums, matches[b], taken[b], above[b, 0], emphasis[b, 0], chance, bins)
        speaking = 0.0
        for n in range(seats):
            now = max(sums[n, -1] / (sums[seats, -1] + 0.05 * size), 0.0)
            evidence[b, n, 0] = max(now, old[b, n, 0] + fade * (now - old[b, n, 0]))
            odds = (evidence[b, n, 0] / PRESENT) ** 3
            speaking, frame = max(speaking, odds / (1 + odds)), FRAME_WEIGHT * math.log(odds / (1 + odds) + 1e-4)
            for k in range(sums.shape[1] - 3):
                weight = sums[seats, k] + sums[seats, k + 1] + sums[seats, k + 2] + 3 * 0.02
                score = frame + BAND_WEIGHT * (sums[n, k] + sums[n, k + 1] + sums[n, k + 2]) / weight
                for f in range(k * band, min(k * band + band, size)):
                    priors[b, n, f] = score
        for f in range(0, size, width(above)):
            speech, whole = load(above, (b, 0, f)) * speaking, real_zero(above)
            for n in range(seats):
                odds_of_point = exp(
                    load(priors, (b, n, f)) + load(matches, (b, n, 0, f)) * (POINT_WEIGHT * taken[b, n])
                )
                whole += odds_of_point
                store(priors, (b, n, f), odds_of_point)
            for n in range(seats):
                store(priors, (b, n, f), load(priors, (b, n, f)) / whole * speech * taken[b, n] + 1e-6)
            store(priors, (b, seats, f), 1.0 - speech + 1e-6)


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
) -> tuple[Tensor, ...]:
    batch, seats, _, bins = matches.shape
    sums = np.zeros((seats + 1, -(-bins // band) + 3))
    inputs = matches, taken, above, emphasis, evidence, 1 / channels, (band, low, high), fade, sums
    return filled(_class_priors, 0, inputs, reals(above, batch, seats + 1, bins), reals(above, batch, seats, 1))


def _onset_shares(team: Any, matches: Any, salience: Any, taken: Any, chance: float, weights: Any, values: Any) -> None:
    seats, (frames, bins) = taken.shape[1], matches.shape[2:]
    for b in range(len(matches)):
        for t in range(frames):
            salient, fits = row_sum(salience[b, 0], t), values[b, :, t]
            for n in range(seats + 1):
                matched = real_zero(matches)
                for f in range(0, bins, width(matches)):
                    matched += load(matches, (b, n, t, f)) * load(salience, (b, 0, t, f))
                mean = total(matched) * (taken[b, n] if n < seats else 1.0) / (salient + 2)
                fits[n] = max(mean - chance, 0.0) / (1 - chance)
            for f in range(0, bins, width(matches)):
                best, whole, own = real_zero(matches), real_zero(matches), load(salience, (b, 0, t, f))
                for n in range(seats):
                    match = load(matches, (b, n, t, f)) * taken[b, n]
                    odds = exp(SHARPNESS * (match + fits[n]))
                    best, whole = larger(best, match), whole + odds
                    store(weights, (b, n, t, f), odds * match * fits[n])
                for n in range(seats):
                    store(weights, (b, n, t, f), load(weights, (b, n, t, f)) * (own / whole))
                store(weights, (b, seats, t, f), (1.0 - best) * (1.0 - best) * own)
            for n in range(seats + 1):
                fits[n] = fits[n] ** 3 * min(salient / (USUAL_SALIENCE * bins), 3.0)


def onset_shares(matches: Tensor, salience: Tensor, taken: Tensor, channels: int) -> tuple[Tensor, ...]:
    outs = reals(matches, *matches.shape), reals(matches, *matches.shape[:3])
    return filled(_onset_shares, 0, (matches, salience, taken, 1 / channels), *outs)


@inlined
def best_value(values: Any, t: int, count: int, but: int) -> float:
    found = 0.0
    for n in range(count):
        found = found if n == but else max(found, values[n, t])
    return found


def _seat_merits(
    team: Any, values: Any, old: Any, before: Any, known: int, seconds: float, merits: Any, explained: Any, earned: Any
) -> None:
    seats, frames, trial = earned.shape[1], values.shape[2], math.exp(-seconds / TRIAL)
    for b in range(len(values)):
        everything, least, seat = 0.0, math.inf, -1
        for t in range(frames):
            everything += best_value(values[b], t, seats + 1, -1) * (seconds / frames)
        explained[b, 0] = everything + trial * before[b, 0]
        for n in range(seats + 1):
            merits[b, n] = old[b, n] * (math.exp(-everything / TENURE) if n < seats else trial)
            for t in range(frames):
                merits[b, n] += max(values[b, n, t] - best_value(values[b], t, seats, n), 0.0) * (seconds / frames)
            if known <= n < seats and merits[b, n] < least:
                least, seat = merits[b, n], n
        for n in range(seats):
            earned[b, n] = n == seat and merits[b, seats] > max(ENTRY * explained[b, 0], least, LEAST_MERIT)


def seat_merits(values: Tensor, merits: Tensor, explained: Tensor, known: int, seconds: float) -> tuple[Tensor, ...]:
    batch, count = merits.shape
    outs = reals(merits, batch, count), reals(merits, batch, 1), reals(merits, batch, count - 1)
    return filled(_seat_merits, 0, (values, merits, explained, known, seconds), *outs)
