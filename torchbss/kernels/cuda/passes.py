"""Passes over the signal, on tiles with the axes ``(row, bin, lane)``. A thread has one frame and every row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.pairs import (
    Pair,
    abs2,
    conj,
    load,
    load_real,
    plus_product,
    plus_scaled,
    store,
    store_real,
    total,
    zeros,
)

BINS_PER_RUN = 32  # sums over runs are finished outside: atomics would make them vary
HELD_ROWS = 8


@triton.jit
def own_run(
    F: tl.tensor, T: tl.tensor, RUN: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's item, run of bins and first frame. Programs that run together read neighbouring frames."""
    rest, tile = tl.program_id(0) // tl.cdiv(T, LANES), tl.program_id(0) % tl.cdiv(T, LANES)
    return (rest // tl.cdiv(F, RUN)).to(tl.int64), rest % tl.cdiv(F, RUN), tile * LANES


@triton.jit
def own_tile(size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, among rows of ``size`` elements, and its places in that row."""
    row, tile = tl.program_id(0) // tl.cdiv(size, TILE), tl.program_id(0) % tl.cdiv(size, TILE)
    return row.to(tl.int64), tile * TILE + tl.arange(0, TILE)


@triton.jit
def _filtered(
    matrices: tl.tensor,
    rows: tl.tensor,
    used: tl.tensor,
    X: tl.tensor,
    frames: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    M: tl.constexpr,
) -> Pair:
    """The ``used`` ones of the rows that start at ``rows``, each times the signal."""
    y = zeros(rows.shape, X)
    for m in tl.range(M, loop_unroll_factor=M if M <= 4 else 2):
        y = plus_product(y, load(matrices, rows + m, used), load(X, frames + m * stride, live))
    return y


@kernel
def _pass(
    X: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    weights: tl.tensor,
    F: int,
    T: int,
    weight_bins: int,
    KIND: tl.constexpr,
    POOLED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    OUTPUTS: tl.constexpr,
    P: tl.constexpr,
    RUN: tl.constexpr,
    BINS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    b, run, first = own_run(F, T, RUN, LANES)
    row, lane = tl.arange(0, P)[:, None, None], tl.arange(0, LANES)[None, None, :]
    stride, used = tl.cast(F, tl.int64) * T, row < OUTPUTS
    pooled = tl.zeros((P, BINS, LANES), X.dtype.element_ty)
    bins = tl.minimum(F - run * RUN, RUN)
    for start in range(0, bins if POOLED else tl.minimum(tl.cdiv(bins * T - first * RUN, LANES), RUN), BINS):
        f, t = tl.broadcast(start + tl.arange(0, BINS)[None, :, None], first + lane)
        if not POOLED:  # the run's points are taken as they lie in memory, so that no lane idles at the end of a bin
            point = first * RUN + f * LANES + lane
            f, t = point // T, point % T
        live, f = (f < bins) & (t < T), run * RUN + f
        frames = (b * M * F + f) * T + t
        own, target = (b * F + tl.minimum(f, F - 1)) * N, ((b * OUTPUTS + row) * F + f) * T + t
        if KIND == "demix":
            store(out, target, _filtered(matrices, (own + row) * M, used, X, frames, stride, live, M), used & live)
        elif KIND == "weighted_demix":
            y = zeros(pooled.shape, X)
            for n in range(N):
                weight = load_real(weights, ((b * N + n) * weight_bins + tl.minimum(f, weight_bins - 1)) * T + t, live)
                y = plus_scaled(
                    y, _filtered(matrices, ((own + n) * M + row) * M, used, X, frames, stride, live, M), weight
                )
            store(out, target, y, used & live)
        else:
            if KIND == "power":
                value = abs2(_filtered(matrices, (own + row) * M, used, X, frames, stride, live, M))
            else:
                value = tl.zeros_like(pooled)
                for i in range(M):
                    y = _filtered(matrices, ((own + row) * M + i) * M, used, X, frames, stride, live, M)
                    x = load(X, frames + i * stride, live)
                    value += x[0] * y[0] + x[1] * y[1]
            if POOLED:
                pooled += value
            else:
                store_real(out, target, value, used & live)
    if POOLED:
        partial = ((b * N + row) * tl.cdiv(F, RUN) + run) * T + first + lane
        store_real(out, partial, tl.sum(pooled, 1, keep_dims=True), used & (first + lane < T))


def _run(
    kind: str, matrices: Tensor, X: Tensor, dtype: torch.dtype, pooled: bool, weights: Tensor | None = None
) -> Tensor:
    (batch, channels, bins, frames), sources = X.shape, matrices.shape[2]
    outputs, runs = sources if weights is None else channels, tiles(bins, BINS_PER_RUN)
    out = X.new_empty(batch, outputs, runs if pooled else bins, frames, dtype=dtype)
    sizes = (bins, frames, 1 if weights is None else weights.shape[2])
    # Several bins at a time keep enough loads in flight when there are few channels.
    shape = {
        "P": padded(outputs),
        "BINS": max(HELD_ROWS // padded(max(outputs, channels)), 1),
        "RUN": BINS_PER_RUN,
        "LANES": WARP,
    }
    constants: dict = {"KIND": kind, "POOLED": pooled, "M": channels, "N": sources, "OUTPUTS": outputs, **shape}
    launch(_pass, batch * runs * tiles(frames, WARP), X, out, matrices, weights, *sizes, **constants)
    return out.sum(2, keepdim=True) if pooled else out


def demix(W: Tensor, X: Tensor) -> Tensor:
    return _run("demix", W, X, X.dtype, False)


def power(W: Tensor, X: Tensor, pooled: bool) -> Tensor:
    return _run("power", W, X, X.dtype.to_real(), pooled)


def quadratic(V: Tensor, X: Tensor, pooled: bool) -> Tensor:
    return _run("quadratic", V, X, X.dtype.to_real(), pooled)


def weighted_demix(V: Tensor, weights: Tensor, X: Tensor) -> Tensor:
    return _run("weighted_demix", V, X, X.dtype, False, weights)


@kernel
def _correlate(
    X: tl.tensor,
    out: tl.tensor,
    Y: tl.tensor,
    F: int,
    T: int,
    M: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program has one bin and ``ROWS`` rows of its result."""
    groups: tl.constexpr = (N + ROWS - 1) // ROWS
    place = (tl.program_id(0) // groups).to(tl.int64)
    n = tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)[:, None, None]
    b, f, m, lane = place // F, place % F, tl.arange(0, P)[None, :, None], tl.arange(0, LANES)[None, None, :]
    sums = zeros((ROWS, P, LANES), X)
    for start in tl.range(0, T, LANES, loop_unroll_factor=2 if P <= 4 else 1):
        t = start + lane
        y = load(Y, ((b * N + n) * F + f) * T + t, (n < N) & (t < T))
        sums = plus_product(sums, y, conj(load(X, ((b * M + m) * F + f) * T + t, (m < M) & (t < T))))
    store(out, (place * N + n) * M + m, total(sums, 2), (n < N) & (m < M))


def correlate(Y: Tensor, X: Tensor) -> Tensor:
    (batch, channels, bins, frames), sources = X.shape, Y.shape[1]
    C, P = X.new_empty(batch, bins, sources, channels), padded(channels)
    rows, warps = min(padded(sources), 256 // (P * X.element_size())), 1 if frames <= 4096 else 8
    shape = {"M": channels, "N": sources, "P": P, "ROWS": rows, "LANES": warps * WARP}
    launch(_correlate, batch * bins * tiles(sources, rows), X, C, Y, bins, frames, num_warps=warps, **shape)
    return C
