"""The primitives of :mod:`torchbss.kernels.delays`. One frame is too little work to share between threads."""

import cmath
import math
from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import array, inlined
from torchbss.kernels.cpu.floors import nonzero
from torchbss.kernels.cpu.lanes import abs2, conj, real_zero, sqrt, width, zero_like
from torchbss.kernels.cpu.memory import load, store, total
from torchbss.kernels.cpu.results import complexes, filled
from torchbss.kernels.delays import PANNED
from torchbss.kernels.rules import TINY


def _plane_waves(team: Any, delays: Any, gains: Any, turn: float, out: Any) -> None:
    """The first vector of bins is turned on by a factor in double precision, so that no rounding builds up."""
    places, channels, bins = out.shape[1:]
    for b in range(len(out)):
        for k in range(places):
            for m in range(channels):
                step, stride = cmath.rect(1.0, -turn * delays[b, k, m]), 1.0 + 0j
                for f in range(min(width(out), bins)):
                    out[b, k, m, f] = gains[b, k, m] * stride
                    stride *= step
                first, factor = load(out, (b, k, m, 0)), stride
                for f in range(width(out), bins, width(out)):
                    store(out, (b, k, m, f), first * factor)
                    factor *= stride


def plane_waves(delays: Tensor, gains: Tensor, turn: float, bins: int) -> Tensor:
    return filled(_plane_waves, 0, (delays, gains, turn), complexes(delays, *delays.shape, bins))


@inlined
def row_sum(values: Any, row: int) -> Any:
    """Of a matrix."""
    found = real_zero(values)
    for f in range(0, values.shape[1], width(values)):
        found += load(values, (row, f))
    return total(found)


def _track_cross(
    team: Any, U: Any, A: Any, weights: Any, cross: Any, live: Any, reference: Any, rates: Any, out: Any
) -> None:
    channels, frames, bins = U.shape[1:]
    for b in range(len(U)):
        r = reference[b]
        for k in range(A.shape[1]):
            amount = 0.0
            for t in range(frames):
                amount += row_sum(weights[b, k], t) / (frames * bins)
            for m in range(channels):
                kept = math.exp(-rates[b, k] * amount * live[b, m])
                for f in range(0, bins, width(U)):
                    news, a = zero_like(U), load(A, (b, k, r, f))
                    for t in range(frames):
                        news += load(U, (b, m, t, f)) * conj(load(U, (b, r, t, f))) * load(weights, (b, k, t, f))
                    store(out, (b, k, m, f), news * a / sqrt(nonzero(abs2(a))) + kept * load(cross, (b, k, m, f)))


def track_cross(
    U: Tensor, A: Tensor, weights: Tensor, cross: Tensor, live: Tensor, reference: Tensor, rates: Tensor
) -> Tensor:
    return filled(_track_cross, 0, (U, A, weights, cross, live, reference, rates), complexes(U, *cross.shape))


def _peak_delays(team: Any, curves: Any, reach: int, oversampling: int, known: int, delays: Any, gains: Any) -> None:
    places, channels = delays.shape[1:]
    for b in range(len(curves)):
        for k in range(known, places):
            earliest, latest, power = math.inf, -math.inf, 0.0
            for m in range(channels):
                curve = curves[b, k, m]
                best, peak = -reach, curve[-reach]
                for lag in range(1 - reach, reach + 1):
                    if curve[lag] > peak:
                        best, peak = lag, curve[lag]
                left, right = curve[best - 1], curve[best + 1]
                bend = 4.0 * peak - 2.0 * (left + right)
                if peak > 0:
                    offset = min(max((right - left) / (bend if bend > TINY else 1.0), -1.0), 1.0)
                    delays[b, k, m] = (best + offset) / oversampling
                gains[b, k, m], power = peak, power + 1.0 * peak * peak / channels
                earliest, latest = min(earliest, delays[b, k, m]), max(latest, delays[b, k, m])
            level = math.sqrt(power) if math.sqrt(power) > TINY else 1.0
            for m in range(channels):
                gains[b, k, m] = gains[b, k, m] / level if latest - earliest < PANNED and gains[b, k, m] > 0 else 1.0


def peak_delays(
    curves: Tensor, delays: Tensor, gains: Tensor, reach: int, oversampling: int, known: int
) -> tuple[Tensor, ...]:
    return filled(_peak_delays, 0, (curves, reach, oversampling, known), array(delays).copy(), array(gains).copy())
