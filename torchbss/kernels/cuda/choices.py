"""The primitives that choose: an order of each bin's sources, and a talker's path. Ties go to the first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels import paths
from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles

LEAST_GAIN, INFINITY = tl.constexpr(paths.LEAST_GAIN), tl.constexpr(float("inf"))
PATH_TILE, PATH_WARPS = 1024, 4


@triton.jit
def _first(is_best: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The least index along axis 0 where this holds. It stays in range even if NaN makes it hold nowhere."""
    return tl.min(tl.where(is_best, index, count - 1), 0, keep_dims=True)


@triton.jit
def _at(values: tl.tensor, where: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(where, values, 0), 0, keep_dims=True)


@kernel
def _assign(
    scores: tl.tensor, out: tl.tensor, count: int, N: tl.constexpr, P: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Shortest augmenting paths on tiles ``(column, problem)``. A problem whose path is found idles."""
    j, problem = tl.arange(0, P)[:, None], tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[None, :]
    rows = scores + tl.minimum(problem, count - 1) * N * N + tl.minimum(j, N - 1)
    prices, owners = tl.zeros((P, LANES), scores.dtype.element_ty), tl.full((P, LANES), -1, tl.int32)
    for row in range(N):
        distances, previous = -tl.load(rows + row * N) - prices, tl.full((P, LANES), -1, tl.int32)
        is_open, nearest, column = (j < N) & (previous < 0), tl.zeros((1, LANES), prices.dtype), _at(owners, j == 0)
        for _ in range(row + 1):
            nearest = tl.min(tl.where(is_open, distances, INFINITY), 0, keep_dims=True)
            column = _first(is_open & (distances == nearest), j, N)
            owner = _at(owners, j == column)
            is_open &= (j != column) | (owner < 0)
            reduced = -tl.load(rows + tl.maximum(owner, 0) * N) - prices
            onward = nearest + reduced - _at(reduced, j == column)
            shorter = (onward < distances) & is_open & (owner >= 0)
            distances, previous = tl.where(shorter, onward, distances), tl.where(shorter, column, previous)
        prices = tl.where(is_open, prices, prices + distances - nearest)
        for _ in range(row + 1):
            before = _at(previous, j == column)
            owners = tl.where(j == column, tl.where(before < 0, row, _at(owners, j == before)), owners)
            column = tl.where(column < 0, column, before)
    tl.store(out + problem * N + owners, j.to(tl.int64), (j < N) & (owners >= 0) & (problem < count))


def assign(scores: Tensor) -> Tensor:
    size, count = scores.shape[-1], scores.shape[:-2].numel()
    orders, shape = scores.new_zeros(scores.shape[:-1], dtype=torch.long), {"P": padded(size), "LANES": WARP}
    launch(_assign, tiles(count, WARP), scores.nan_to_num(0, 0, 0), orders, count, N=size, **shape)
    return orders


@kernel
def _best_path(
    values: tl.tensor,
    tracks: tl.tensor,
    weights: tl.tensor,
    costs: tl.tensor,
    earlier: tl.tensor,
    origins: tl.tensor,
    places: int,
    blocks: int,
    T: int,
    N: int,
    talker: int,
    P: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program has one item, on tiles ``(run of frames or of earlier places, place)``."""
    b, run, p = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)[:, None], tl.arange(0, P)[None, :]
    totals = tl.where(p < places, tl.zeros((1, P), values.dtype.element_ty), -INFINITY)
    for k in range(blocks):
        gains = tl.zeros((RUN, P), values.dtype.element_ty)
        for start in range(0, T, RUN):
            t, covered = start + run, tl.zeros((RUN, 1), values.dtype.element_ty)
            for n in range(N):
                other = tl.load(tracks + (b * N + n) * blocks + k)
                counts = tl.where((other >= 0) & (n != talker), t < T, False)
                covered = tl.maximum(
                    covered, tl.load(values + ((b * places + other) * blocks + k) * T + t, counts, 0.0)
                )
            own = tl.load(values + ((b * places + p) * blocks + k) * T + t, (p < places) & (t < T), 0.0)
            gains += tl.maximum(own - covered, 0.0)
        gain = tl.sum(gains, 0, keep_dims=True) + LEAST_GAIN
        if weights is not None:
            gain *= tl.load(weights + b * places + p, p < places, 0.0)
        if costs is not None:
            # Tiles cannot be indexed, so the totals go through memory.
            before = earlier + (b * blocks + k) * places
            tl.store(before + p, totals, p < places)
            tl.debug_barrier()
            best, origin = tl.where(k > 0, -INFINITY, totals), 0 * p
            for start in range(0, places * (k > 0), RUN):
                q = start + run
                step = tl.load(costs + (b * places + p) * places + q, (p < places) & (q < places), INFINITY)
                ways = tl.load(before + q, q < places, 0.0) - step
                most = tl.max(ways, 0, keep_dims=True)
                best, origin = tl.maximum(best, most), tl.where(most > best, _first(ways == most, q, places), origin)
            tl.store(origins + (b * blocks + k) * places + p, origin, p < places)
            totals = best
        totals += gain
    tl.debug_barrier()
    place = tl.min(tl.where(totals == tl.max(totals), p, places - 1))
    for k in range(blocks - 1, -1, -1):
        tl.store(tracks + (b * N + talker) * blocks + k, place.to(tl.int64))
        if costs is not None:
            place = tl.load(origins + (b * blocks + k) * places + place)


def best_path(values: Tensor, tracks: Tensor, weights: Tensor | None, costs: Tensor | None, talker: int) -> Tensor:
    (batch, places, blocks, _), tracks = values.shape, tracks.clone(memory_format=torch.contiguous_format)
    scratch = (values.new_empty(batch, blocks, places, dtype=dtype) for dtype in (values.dtype, torch.int32))
    sizes, P = (*values.shape[1:], tracks.shape[1], talker), padded(places)
    shape = {"P": P, "RUN": max(PATH_TILE // P, 1), "num_warps": PATH_WARPS}
    launch(_best_path, batch, values, tracks, weights, costs, *scratch, *sizes, **shape)
    return tracks
