"""The primitives of :mod:`torchbss.kernels.levels` along frames, on tiles ``(source, lane)``.

A program has one bin or band. Where it needs a sum over frames first, it reads its rows again, from the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels import levels
from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.pairs import FLOOR, SILENCE, TINY, abs2, load, plus_scaled, scaled, total
from torchbss.kernels.cuda.passes import own_tile

SILENT_FRAME, LEAST_POWER = tl.constexpr(levels.SILENT_FRAME), tl.constexpr(levels.LEAST_POWER)
ACTIVITY_FLOOR = tl.constexpr(levels.ACTIVITY_FLOOR)
LANES = tl.constexpr(WARP)


@triton.jit
def _own_row(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's item, its row among an item's ``rows``, and its lanes."""
    place = tl.program_id(0).to(tl.int64)
    return place // rows, place % rows, tl.arange(0, LANES)[None, :]


@triton.jit
def _summed(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _row_sums(rows: tl.tensor, used: tl.tensor, T: tl.tensor) -> tl.tensor:
    """Of the rows that start at these pointers."""
    lane = tl.arange(0, LANES)[None, :]
    sums = tl.load(rows + lane, used & (lane < T), 0.0)
    for start in range(LANES, T, LANES):
        sums += tl.load(rows + start + lane, used & (start + lane < T), 0.0)
    return _summed(sums)


@kernel
def _squared(z: tl.tensor, out: tl.tensor, count: int, TILE: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(out + i, abs2(load(z, i, i < count)), i < count)


def squared(z: Tensor) -> Tensor:
    out, tile = z.new_empty(z.shape, dtype=z.dtype.to_real()), 16 * WARP
    launch(_squared, tiles(z.numel(), tile), z, out, z.numel(), TILE=tile, num_warps=4)
    return out


@kernel
def _guide_shares(
    guide: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    heard: tl.tensor,
    gains: tl.tensor,
    floors: tl.tensor,
    mask: tl.tensor,
    F: int,
    T: int,
    N: tl.constexpr,
    P: tl.constexpr,
) -> None:
    b, f, lane = _own_row(F)
    n, gain, floor = tl.arange(0, P)[:, None], tl.load(gains + b * F + f), tl.load(floors + b * F + f)
    own, sums = ((b * (N + 1) + n) * F + f) * T, tl.zeros((P, LANES), out.dtype.element_ty)
    for is_second in tl.static_range(2):
        if is_second:
            scale = 1 / (_summed(sums) / _row_sums(mask + b * T, True, T) + SILENCE)
        for start in range(0, T, LANES):
            t = start + lane
            y = scaled(load(guide, ((b * N + n) * F + f) * T + t, (n < N) & (t < T)), gain)
            rest = plus_scaled(load(heard, (b * F + f) * T + t, t < T), total(y, 0), -1.0)
            power = tl.where(n == N, abs2(rest) + floor * tl.load(mask + b * T + t, t < T, 0.0), abs2(y))
            if is_second:
                share = power / (tl.sum(power, 0, keep_dims=True) + SILENCE)
                tl.store(shares + own + t, share * share, (n <= N) & (t < T))
                tl.store(out + own + t, power * scale, (n <= N) & (t < T))
            else:
                sums += power


def guide_shares(guide: Tensor, heard: Tensor, gains: Tensor, floors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    batch, sources, bins, frames = guide.shape
    shares, power = (mask.new_empty(batch, sources + 1, bins, frames) for _ in range(2))
    tensors = guide, shares, power, heard, gains, floors, mask
    launch(_guide_shares, batch * bins, *tensors, bins, frames, N=sources, P=padded(sources + 1))
    return shares, power


@kernel
def _quiet_level(power: tl.tensor, out: tl.tensor, loudness: tl.tensor, mask: tl.tensor, F: int, T: int) -> None:
    b, f, lane = _own_row(F)
    level = _row_sums(loudness + b * T, True, T) / _row_sums(mask + b * T, True, T) + TINY**0.5
    mean = level
    for is_second in tl.static_range(2):
        counts = tl.zeros((1, LANES), out.dtype.element_ty)
        sums = counts
        for start in range(0, T, LANES):
            t = start + lane
            heard = tl.load(loudness + b * T + t, t < T, 0.0) > level * SILENT_FRAME
            value = tl.load(power + (b * F + f) * T + t, t < T, 0.0) / level + LEAST_POWER
            sums += heard * (1 / (value + 0.1 * mean * mean) if is_second else tl.rsqrt(value))
            counts += heard
        mean = (_summed(counts) + 1e-6) / (_summed(sums) + 1e-6)
    tl.store(out + b * F + f + lane, level * mean, lane == 0)


def quiet_level(power: Tensor, loudness: Tensor, mask: Tensor) -> Tensor:
    out = power.new_empty(len(power), power.shape[2])
    launch(_quiet_level, out.numel(), power, out, loudness, mask, *power.shape[2:])
    return out


@kernel
def _band_levels(
    power: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    N: int,
    F: int,
    T: int,
    POOL: tl.constexpr,
    P: tl.constexpr,
    LEAKAGE: tl.constexpr,
) -> None:
    source, band, lane = _own_row(tl.cdiv(F, POOL))
    k = tl.arange(0, P)[:, None]
    rows = power + (source * F + tl.minimum(band * POOL + k, F - 1)) * T
    gains = 1 / (POOL * (_row_sums(rows, k < POOL, T) / _row_sums(mask + source // N * T, True, T) + FLOOR))
    for start in range(0, T, LANES):
        t = start + lane
        means = tl.sum(gains * tl.load(rows + t, (k < POOL) & (t < T), 0.0), 0, keep_dims=True)
        tl.store(out + (source * tl.cdiv(F, POOL) + band) * T + t, means + LEAKAGE, t < T)


def band_levels(power: Tensor, mask: Tensor, pool: int, leakage: float) -> Tensor:
    out = power.new_empty(*power.shape[:2], tiles(power.shape[2], pool), power.shape[3])
    tensors, constants = (power, out, mask.expand(len(out), -1, -1, -1)), {"POOL": pool, "P": padded(pool)}
    launch(_band_levels, out.shape[:3].numel(), *tensors, *power.shape[1:], LEAKAGE=leakage, **constants)
    return out


@triton.jit
def _band_weight(rows: tl.tensor, band: tl.tensor, bands: tl.tensor, T: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """For runs of ``SIZE`` of the ``bands`` whose first is at the pointers ``rows``."""
    last, weight = (bands - 1) // SIZE, tl.zeros(rows.shape, rows.dtype.element_ty)
    for outer in range(-1, 2):
        centre, summed = tl.minimum(tl.maximum(band + outer, 0), last), tl.zeros_like(weight)
        for inner in tl.static_range(-1, 2):
            first = tl.minimum(tl.maximum(centre + inner, 0), last) * SIZE
            for k in range(SIZE):
                summed += (2 - inner * inner) * tl.load(rows + tl.minimum(first + k, bands - 1) * T)
        weight += (2 - outer * outer) * SIZE / (2 * summed)
    return weight


@kernel
def _band_weights(narrow: tl.tensor, out: tl.tensor, F: int, T: int, POOL: tl.constexpr) -> None:
    """A program has a run of frames in one wide band."""
    bands = tl.cdiv(F, POOL)
    place, t = own_tile(T, LANES)
    source, run = place // tl.cdiv(bands, POOL), place % tl.cdiv(bands, POOL)
    rows = narrow + source * bands * T + tl.minimum(t, T - 1)
    wide = _band_weight(rows, run, bands, T, POOL)
    for band in range(run * POOL, run * POOL + POOL):
        weight = wide + _band_weight(rows, band, bands, T, 1)
        for f in range(band * POOL, tl.minimum(band * POOL + POOL, F)):
            tl.store(out + (source * F + f) * T + t, weight, t < T)


def band_weights(levels: Tensor, pool: int, bins: int) -> Tensor:
    batch, sources, bands, frames = levels.shape
    out, programs = levels.new_empty(batch, sources, bins, frames), batch * sources * tiles(bands, pool)
    launch(_band_weights, programs * tiles(frames, WARP), levels, out, bins, frames, POOL=pool)
    return out


@kernel
def _activity(
    power: tl.tensor, out: tl.tensor, mask: tl.tensor, F: int, T: int, N: tl.constexpr, P: tl.constexpr
) -> None:
    """Its passes find the two features' means, their lengths, the length of the contrast, and the result."""
    b, f, lane = _own_row(F)
    n, frames = tl.arange(0, P)[:, None], _row_sums(mask + b * T, True, T)
    own = ((b * N + n) * F + f) * T
    gain = 1 / (_row_sums(power + own, n < N, T) / frames + TINY)
    mean_share, mean_log = 0 * frames, 0 * frames
    of_shares, of_logs, scale = frames, frames, frames
    for stage in tl.static_range(4):
        first = tl.zeros((P, LANES), out.dtype.element_ty)
        second = first
        for start in range(0, T, LANES):
            t = start + lane
            value = gain * tl.load(power + own + t, (n < N) & (t < T), 0.0)
            inside = tl.load(mask + b * T + t, t < T, 0.0) * (n < N)
            shares = (value / (tl.sum(value, 0, keep_dims=True) + TINY) - mean_share) * inside
            logs = (tl.log(value + ACTIVITY_FLOOR) - mean_log) * inside
            both = of_shares * shares + of_logs * logs
            both = (both - tl.sum(both, 0, keep_dims=True) / N) * inside
            if stage == 0:
                first, second = first + shares, second + logs
            elif stage == 1:
                first, second = first + shares * shares, second + logs * logs
            elif stage == 2:
                first += both * both
            else:
                tl.store(out + own + t, both * scale, (n < N) & (t < T))
        if stage == 0:
            mean_share, mean_log = _summed(first) / frames, _summed(second) / frames
        elif stage == 1:
            of_shares, of_logs = 1 / (tl.sqrt(_summed(first)) + 1e-6), 1 / (tl.sqrt(_summed(second)) + 1e-6)
        elif stage == 2:
            scale = 1 / (tl.sum(tl.sqrt(_summed(first)), 0, keep_dims=True) / N + 1e-6)


def activity(power: Tensor, mask: Tensor) -> Tensor:
    (batch, sources, bins, frames), out = power.shape, power.new_empty(power.shape)
    launch(
        _activity, batch * bins, power, out, mask.expand(batch, -1, -1, -1), bins, frames, N=sources, P=padded(sources)
    )
    return out
