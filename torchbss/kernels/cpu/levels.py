"""The primitives of :mod:`torchbss.kernels.levels` that have consecutive frames in the lanes."""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import helper, inlined, launch
from torchbss.kernels.cpu.lanes import abs2, if_negative, log, real_zero, rsqrt, width
from torchbss.kernels.cpu.memory import load, store, total
from torchbss.kernels.cpu.passes import BINS_PER_TASK, next_task, task_count
from torchbss.kernels.cpu.threads import claim, share
from torchbss.kernels.levels import ACTIVITY_FLOOR, LEAST_POWER, SILENT_FRAME
from torchbss.kernels.reference import FLOOR
from torchbss.kernels.rules import TINY
from torchbss.kernels.spatial import SILENCE

VALUES_PER_TASK, BANDS_PER_TASK = 2**14, 8


@helper
def row_sum(row: Any) -> Any:
    lanes = real_zero(row)
    for t in range(0, len(row), width(row)):
        lanes += load(row, (t,))
    return total(lanes)


def _squared(team: Any, z: Any, out: Any) -> None:
    share(team)
    while True:
        first = claim(team) * VALUES_PER_TASK
        if first >= len(z):
            return
        for i in range(first, min(first + VALUES_PER_TASK, len(z)), width(z)):
            store(out, (i,), abs2(load(z, (i,))))


def squared(z: Tensor) -> Tensor:
    out = z.new_empty(z.shape, dtype=z.dtype.to_real())
    launch(_squared, 2 * z.numel(), z.flatten(), out.view(-1))
    return out


def _guide_shares(team: Any, guide: Any, heard: Any, gains: Any, floors: Any, mask: Any, shares: Any, out: Any) -> None:
    share(team)
    N, T = guide.shape[1], guide.shape[3]
    while True:
        b, first, stop = next_task(team, guide, BINS_PER_TASK)
        if b >= len(guide):
            return
        frames = row_sum(mask[b])
        for f in range(first, stop):
            for t in range(0, T, width(guide)):
                rest, whole = load(heard, (b, 0, f, t)), real_zero(guide) + SILENCE
                for n in range(N):
                    y = load(guide, (b, n, f, t)) * gains[b, f]
                    rest, whole = rest - y, whole + abs2(y)
                    store(out, (b, n, f, t), abs2(y))
                noise = abs2(rest) + floors[b, f] * load(mask, (b, t))
                store(out, (b, N, f, t), noise)
                scale = 1.0 / (whole + noise)
                for n in range(N + 1):
                    part = load(out, (b, n, f, t)) * scale
                    store(shares, (b, n, f, t), part * part)
            for n in range(N + 1):
                gain = 1 / (row_sum(out[b, n, f]) / frames + SILENCE)
                for t in range(0, T, width(guide)):
                    store(out, (b, n, f, t), load(out, (b, n, f, t)) * gain)


def guide_shares(guide: Tensor, heard: Tensor, gains: Tensor, floors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    shares, power = (mask.new_empty(len(guide), guide.shape[1] + 1, *guide.shape[2:]) for _ in range(2))
    rows = (part.flatten(1) for part in (gains, floors, mask))
    launch(_guide_shares, 8 * power.numel(), guide, heard, *rows, shares, power)
    return shares, power


def _quiet_level(team: Any, power: Any, loudness: Any, mask: Any, out: Any) -> None:
    share(team)
    none = real_zero(power)
    while True:
        b, first, stop = next_task(team, power, BINS_PER_TASK)
        if b >= len(power):
            return
        level = row_sum(loudness[b]) / row_sum(mask[b]) + TINY**0.5
        for f in range(first, stop):
            rough = 0.0
            for is_second in range(2):
                counts, sums = none, none
                for t in range(0, power.shape[3], width(power)):
                    heard = if_negative(SILENT_FRAME * level - load(loudness, (b, t)), none + 1.0, none)
                    value = load(power, (b, 0, f, t)) * (1 / level) + LEAST_POWER
                    sums += heard / (value + 0.1 * rough) if is_second else heard * rsqrt(value)
                    counts += heard
                mean = (total(counts) + 1e-6) / (total(sums) + 1e-6)
                rough, out[b, f] = mean * mean, level * mean


def quiet_level(power: Tensor, loudness: Tensor, mask: Tensor) -> Tensor:
    out = power.new_empty(len(power), power.shape[2])
    launch(_quiet_level, 8 * power.numel(), power, loudness.flatten(1), mask.flatten(1), out)
    return out


def _band_levels(team: Any, power: Any, mask: Any, out: Any, pool: int, leakage: float) -> None:
    share(team)
    while True:
        b, first, stop = next_task(team, out, BANDS_PER_TASK)
        if b >= len(out):
            return
        frames = row_sum(mask[min(b, len(mask) - 1)])
        for n in range(out.shape[1]):
            for band in range(first, stop):
                for k in range(pool):
                    row = power[b, n, min(band * pool + k, power.shape[2] - 1)]
                    gain = 1 / (pool * (row_sum(row) / frames + FLOOR))
                    for t in range(0, len(row), width(row)):
                        before = load(out, (b, n, band, t)) if k else real_zero(row) + leakage
                        store(out, (b, n, band, t), before + gain * load(row, (t,)))


def band_levels(power: Tensor, mask: Tensor, pool: int, leakage: float) -> Tensor:
    out = power.new_empty(*power.shape[:2], -(-power.shape[2] // pool), power.shape[3])
    launch(_band_levels, 2 * power.numel(), power, mask.flatten(1), out, pool, leakage)
    return out


@inlined
def run_mean(levels: Any, band: int, size: int, t: int) -> Any:
    """Of ``size`` rows of ``(band, frame)``. Bands beyond the ends repeat those."""
    first, lanes = min(max(band, 0), (len(levels) - 1) // size) * size, real_zero(levels)
    for k in range(size):
        lanes += load(levels, (min(first + k, len(levels) - 1), t))
    return lanes * (1 / size)


@helper
def band_weight(levels: Any, band: int, size: int, t: int) -> Any:
    below, own = run_mean(levels, band - 1, size, t), run_mean(levels, band, size, t)
    above = run_mean(levels, band + 1, size, t)
    lower = middle = upper = 0.5 / (below + 2.0 * own + above)
    if band:
        lower = 0.5 / (run_mean(levels, band - 2, size, t) + 2.0 * below + own)
    if (band + 1) * size < len(levels):
        upper = 0.5 / (own + 2.0 * above + run_mean(levels, band + 2, size, t))
    return lower + 2.0 * middle + upper


def _band_weights(team: Any, levels: Any, out: Any, pool: int) -> None:
    share(team)
    while True:
        b, first, stop = next_task(team, levels, pool * BANDS_PER_TASK)
        if b >= len(out):
            return
        for n in range(out.shape[1]):
            for start in range(first, stop, pool):
                for t in range(0, out.shape[3], width(out)):
                    wide = band_weight(levels[b, n], start // pool, pool, t)
                    for band in range(start, min(start + pool, stop)):
                        weight = wide + band_weight(levels[b, n], band, 1, t)
                        for f in range(band * pool, min((band + 1) * pool, out.shape[2])):
                            store(out, (b, n, f, t), weight)


def band_weights(levels: Tensor, pool: int, bins: int) -> Tensor:
    out = levels.new_empty(*levels.shape[:2], bins, levels.shape[3])
    launch(_band_weights, 4 * out.numel(), levels, out, pool)
    return out


@helper
def length(row: Any) -> Any:
    lanes = real_zero(row)
    for t in range(0, len(row), width(row)):
        lanes += abs2(load(row, (t,)))
    return total(lanes) ** 0.5


@helper
def standardise(row: Any, mask: Any, frames: Any) -> Any:
    """Centres a row that is zero outside the mask, and returns the gain to unit length."""
    mean = row_sum(row) / frames
    for t in range(0, len(row), width(row)):
        store(row, (t,), load(row, (t,)) - mean * load(mask, (t,)))
    return 1 / (length(row) + 1e-6)


def _activity(team: Any, power: Any, masks: Any, out: Any, scratch: Any) -> None:
    share(team)
    N, T = power.shape[1], power.shape[3]
    while True:
        b, first, stop = next_task(team, power, BINS_PER_TASK)
        if b >= len(power):
            return
        own, mask = scratch[b, first // BINS_PER_TASK], masks[min(b, len(masks) - 1)]
        whole, shares, summed, frames = own[0], own[1], own[2], row_sum(mask)
        for f in range(first, stop):
            for t in range(T):
                whole[t], summed[t] = TINY, 0
            for n in range(N):
                gain = 1 / (row_sum(power[b, n, f]) / frames + TINY)
                for t in range(0, T, width(power)):
                    value = gain * load(power, (b, n, f, t))
                    store(out, (b, n, f, t), value)
                    store(whole, (t,), load(whole, (t,)) + value)
            for n in range(N):
                row = out[b, n, f]
                for t in range(0, T, width(power)):
                    value, inside = load(row, (t,)), load(mask, (t,))
                    store(shares, (t,), inside * value / load(whole, (t,)))
                    store(row, (t,), inside * log(value + ACTIVITY_FLOOR))
                of_shares, of_logs = standardise(shares, mask, frames), standardise(row, mask, frames)
                for t in range(0, T, width(power)):
                    value = of_shares * load(shares, (t,)) + of_logs * load(row, (t,))
                    store(row, (t,), value)
                    store(summed, (t,), load(summed, (t,)) + value)
            size = 1e-6
            for n in range(N):
                for t in range(0, T, width(power)):
                    store(out, (b, n, f, t), load(out, (b, n, f, t)) - load(summed, (t,)) / N)
                size += length(out[b, n, f]) / N
            for n in range(N):
                for t in range(0, T, width(power)):
                    store(out, (b, n, f, t), load(out, (b, n, f, t)) * (1 / size))


def activity(power: Tensor, mask: Tensor) -> Tensor:
    out, scratch = power.new_empty(power.shape), power.new_empty(len(power), task_count(power), 3, power.shape[3])
    launch(_activity, 32 * power.numel(), power, mask.flatten(1), out, scratch)
    return out
