"""Many updates in one call, for models whose weights tie the bins together.

The signal is stored as lanes once. A block of bins is
updated and then heard again while it is in the cache, so an iteration reads the signal once. Each thread keeps its
own bins throughout.
"""

from typing import Any

import torch
from torch import Tensor

from torchbss.core.memory import fresh
from torchbss.kernels.cpu import storage
from torchbss.kernels.cpu.bins import gather, scatter
from torchbss.kernels.cpu.compiler import array, inlined, launch, per_bin
from torchbss.kernels.cpu.factors import ACTIVATIONS, BASIS, GAINS, WEIGHTS, clear, factor_constants, tile_pass
from torchbss.kernels.cpu.factors import TILE as FACTOR_TILE
from torchbss.kernels.cpu.lanes import VECTOR_BITS, real_zero, sqrt, width, zero_like
from torchbss.kernels.cpu.matrices import SWEEPS
from torchbss.kernels.cpu.memory import (
    as_lanes,
    flat,
    get_lane,
    load,
    set_lane,
    stack,
    store,
    total,
)
from torchbss.kernels.cpu.passes import task_count
from torchbss.kernels.cpu.threads import NEXT_TASK, barrier, claim, runs_natively, share
from torchbss.kernels.cpu.updates import TILE, accumulate, mirror, prepare, update_settings, weight_of
from torchbss.kernels.reference import FLOOR, SMALLEST

BINS_PER_TASK = 64  # fixed, so that sums over bins do not depend on the thread count
MOST_MULTIPLIED = 3  # channels whose products are stored
CHANNELS = {"SPLIT": storage.split_channels, "HEAR": storage.hear_channels, "ACCUMULATE": accumulate}
PRODUCTS = {"SPLIT": storage.split_products, "HEAR": storage.hear_products, "ACCUMULATE": storage.accumulate_products}

# Constants that ``launch`` replaces.
M = N = K = 0
MIXED = False
ENTRIES = 0
SWEEP: Any = None
SPLIT: Any = None
HEAR: Any = None
ACCUMULATE: Any = None


@inlined
def join(team: Any) -> tuple[int, int]:
    """This thread's number, and how many there are."""
    member = claim(team)
    barrier(team)
    return member, team[NEXT_TASK]


@inlined
def own_part(place: tuple, count: int) -> range:
    return range(place[0] * count // place[1], (place[0] + 1) * count // place[1])


@inlined
def sweep(filters: Any, x: Any, weights: Any, first: int, stop: int, matrices: tuple, settings: tuple) -> None:
    """Updates a block of bins, from ``weights`` of each bin or of all."""
    (W, V, h), (frames, step, exponent, scaled, is_gradient) = matrices, settings
    clear(flat(V))
    clear(flat(h))
    for f in range(first, stop):
        own = weights[min(f, len(weights) - 1)]
        for start in range(0, x.shape[1], TILE):
            ACCUMULATE(V, f - first, x[f, start:], own[start:], min(TILE, x.shape[1] - start))
    mirror(V)
    gather(flat(W), filters, first, stop)
    prepare(V, h, W, V, frames, False, step * is_gradient, False)
    SWEEP(W, V, h, step, exponent, scaled)
    scatter(flat(W), filters, first, stop)


def _pooled_update(
    team: Any, X: Any, filters: Any, frames: Any, steps: Any, scratch: tuple, heard: int, settings: tuple
) -> None:
    if share(team):
        return
    place, (contrast, exponent, n_iter, scaled, is_gradient) = join(team), settings
    zero, batch, bins = zero_like(X), len(X), X.shape[2]
    vectors, runs = -(-X.shape[3] // width(X)), -(-bins // BINS_PER_TASK)
    x, sums = as_lanes(scratch[0], (batch, bins, vectors, ENTRIES)), as_lanes(scratch[1], (batch, runs, vectors, M))
    weights = as_lanes(scratch[2], (batch, 1, vectors, M))
    matrices = stack(zero, (M, M)), stack(zero, (M, M, M)), stack(zero, (M, M))
    for iteration in range(n_iter + 1):
        for task in own_part(place, batch * runs):
            b, run = divmod(task, runs)
            clear(flat(sums[b, run]))
            for first in range(run * BINS_PER_TASK, min((run + 1) * BINS_PER_TASK, bins), width(X)):
                stop, own = min(first + width(X), bins), (frames[b], steps[b], exponent, scaled, is_gradient)
                if iteration:
                    sweep(filters[b], x[b], weights[b], first, stop, matrices, own)
                else:
                    SPLIT(x[b], X[b], first, stop)
                for f in range(first, min(stop, heard) if iteration < n_iter else first):
                    HEAR(sums[b, run], filters[b, f], x[b, f], True)
        barrier(team)
        for task in own_part(place, batch * vectors):
            b, v = divmod(task, vectors)
            for n in range(M):
                power = real_zero(X)
                for run in range(runs):
                    power += sums[b, run, v, n]
                weights[b, 0, v, n] = weight_of(abs(power) / heard, contrast)
        barrier(team)


def _scratch(X: Tensor, dtype: torch.dtype, rows: int) -> Any:
    """So many rows of whole vectors of frames, for each item."""
    lanes = VECTOR_BITS // (8 * dtype.to_real().itemsize)
    return fresh(len(X) * rows * -(-X.shape[3] // lanes) * lanes, dtype=dtype).numpy()


def _work(X: Tensor, n_iter: int) -> int:
    """Threads that Python starts have no barrier, so one then does it all."""
    return runs_natively() * n_iter * X.numel() * (X.shape[1] ** 2 + 8)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def pooled_update(X: Tensor, W: Tensor, frames: Tensor, step: Tensor, bins: int, *settings: Any) -> Tensor:
    W, channels, real, (_, rule, _, n_iter) = _copy(W), X.shape[1], frames.dtype, settings
    steps, dtype, entries = (
        (PRODUCTS, real, channels**2) if channels <= MOST_MULTIPLIED else (CHANNELS, X.dtype, channels)
    )
    rows = (dtype, X.shape[2] * entries), (real, task_count(X, BINS_PER_TASK) * channels), (real, channels)
    scratch = tuple(_scratch(X, *own) for own in rows)
    arguments = X, per_bin(W), frames, step, scratch, bins, update_settings(*settings)
    launch(
        _pooled_update,
        _work(X, n_iter),
        *arguments,
        M=channels,
        ROWS=channels,
        ENTRIES=entries,
        SWEEP=SWEEPS[rule],
        **steps,
    )
    return W


@inlined
def growth(upper: Any, lower: Any) -> Any:
    return sqrt((upper + FLOOR**2) / (lower + FLOOR**2))


@inlined
def block_pass(
    wanted: int, P: Any, factors: tuple, tail: float, first: int, stop: int, scratch: tuple, sums: Any
) -> None:
    basis, H, gains = factors
    for start in range(0, len(H), FACTOR_TILE):
        place = first, stop - first, start, min(FACTOR_TILE, len(H) - start)
        own = sums[start * (wanted == ACTIVATIONS) :]
        tile_pass(wanted, P[first:], (basis, H[start:], gains), tail, place, scratch, own)


@inlined
def grow_basis(basis: Any, sums: Any, totals: Any, first: int, stop: int) -> None:
    for f in range(first, stop):
        for n in range(N):
            for k in range(K):
                set_lane(totals, (0, n, k), f - first, total(sums[f - first, 0, n, k]))
                set_lane(totals, (1, n, k), f - first, total(sums[f - first, 1, n, k]))
    for n in range(N):
        for k in range(K):
            totals[0, n, k] = growth(totals[0, n, k], totals[1, n, k])
            for f in range(first, stop):
                basis[n, f, k] = basis[n, f, k] * get_lane(totals, (0, n, k), f - first) + SMALLEST


def _factored_update(
    team: Any, X: Any, filters: Any, factors: tuple, mask: Any, frames: Any, steps: Any, scratch: tuple, settings: tuple
) -> None:
    if share(team):
        return
    place, (basis, activations, gains), (tail, exponent, n_iter, scaled, is_gradient) = join(team), factors, settings
    zero, naught, batch, bins, block = zero_like(X), real_zero(X), len(X), X.shape[2], width(X)
    vectors, runs = -(-X.shape[3] // block), -(-bins // BINS_PER_TASK)
    x, P = as_lanes(scratch[0], (batch, bins, vectors, M)), as_lanes(scratch[1], (batch, bins, vectors, M))
    H, sums = as_lanes(scratch[2], (batch, vectors, N, K)), as_lanes(scratch[3], (batch, runs, vectors, 2, N, K))
    gain_sums, basis_sums = as_lanes(scratch[4], (batch, runs, 1, 2, N, M)), stack(naught, (block, 2, N, K))
    matrices = stack(zero, (M, M)), stack(zero, (M, M, M)), stack(zero, (M, M))
    tiles = stack(naught, (FACTOR_TILE, N)), stack(naught, (block, FACTOR_TILE, 2, max(N, M)))
    totals = stack(naught, (2, N, K))
    clear(flat(totals))
    for task in own_part(place, batch * vectors):
        b, v = divmod(task, vectors)
        for i in range(N * K):
            H[b, v, i // K, i % K] = load(activations, (b, i // K, i % K, v * block))
    barrier(team)
    for iteration in range(n_iter + 1):
        for task in own_part(place, batch * runs):
            b, run = divmod(task, runs)
            clear(flat(sums[b, run]))
            model, own = (basis[b], H[b], gains[b]), (frames[b], steps[b], exponent, scaled, is_gradient)
            for first in range(run * BINS_PER_TASK, min((run + 1) * BINS_PER_TASK, bins), block):
                stop = min(first + block, bins)
                if iteration:
                    block_pass(WEIGHTS, P[b], model, tail, first, stop, tiles, basis_sums)
                    sweep(filters[b], x[b], P[b], first, stop, matrices, own)
                else:
                    SPLIT(x[b], X[b], first, stop)
                if iteration < n_iter:
                    for f in range(first, stop):
                        HEAR(P[b, f], filters[b, f], x[b, f], False)
                    clear(flat(basis_sums))
                    block_pass(BASIS, P[b], model, tail, first, stop, tiles, basis_sums)
                    grow_basis(basis[b], basis_sums, totals, first, stop)
                    block_pass(ACTIVATIONS, P[b], model, tail, first, stop, tiles, sums[b, run])
        if iteration == n_iter:
            return
        barrier(team)
        for task in own_part(place, batch * vectors):
            b, v = divmod(task, vectors)
            for i in range(N * K):
                n, k, upper, lower = i // K, i % K, naught, naught
                for run in range(runs):
                    upper, lower = upper + sums[b, run, v, 0, n, k], lower + sums[b, run, v, 1, n, k]
                H[b, v, n, k] = H[b, v, n, k] * growth(upper, lower) + load(mask, (b, 0, 0, v * block)) * SMALLEST
                store(activations, (b, n, k, v * block), H[b, v, n, k])
        barrier(team)
        if MIXED:
            for task in own_part(place, batch * runs):
                b, run = divmod(task, runs)
                clear(flat(gain_sums[b, run]))
                first, stop = run * BINS_PER_TASK, min((run + 1) * BINS_PER_TASK, bins)
                block_pass(GAINS, P[b], (basis[b], H[b], gains[b]), tail, first, stop, tiles, gain_sums[b, run])
            barrier(team)
            for task in own_part(place, batch * N * M):
                b, n, m, upper, lower = task // (N * M), task // M % N, task % M, naught, naught
                for run in range(runs):
                    upper, lower = upper + gain_sums[b, run, 0, 0, n, m], lower + gain_sums[b, run, 0, 1, n, m]
                totals[0, 0, 0] = growth(naught + total(upper), naught + total(lower))
                gains[b, n, m] = gains[b, n, m] * get_lane(totals, (0, 0, 0), 0) + SMALLEST
            barrier(team)


def factored_update(
    X: Tensor, W: Tensor, basis: Tensor, activations: Tensor, gains: Tensor | None, mask: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    (frames, step, tail, rule, exponent, n_iter), (channels, bins) = rest, X.shape[1:3]
    constants, real = factor_constants(channels, activations, gains, tail), mask.dtype
    W, basis, activations = map(_copy, (W, basis, activations))
    gains = mask.new_empty(len(X), 0, 0) if gains is None else _copy(gains)
    runs, factors = task_count(X, BINS_PER_TASK), activations.shape[1:3].numel()
    rows = channels * bins, factors, 2 * runs * factors
    scratch = _scratch(X, X.dtype, channels * bins), *(_scratch(X, real, count) for count in rows)
    scratch += (_scratch(X[..., :1], real, 2 * runs * gains[0].numel()),)
    settings = float(tail), *update_settings("", rule, exponent, n_iter)[1:]
    arguments = X, per_bin(W), tuple(map(array, (basis, activations, gains))), mask, frames, step, scratch, settings
    launch(_factored_update, _work(X, n_iter), *arguments, ROWS=channels, SWEEP=SWEEPS[rule], **CHANNELS, **constants)
    return W, basis, activations, gains
