"""Weighted covariances and the rules that follow them, on tiles with the axes ``(i, j, n, bin, lane)``.

Triton deals a tile out to threads from its last axis on, so the sizes in :func:`_layout` decide what a thread holds.
Lanes share out a bin's frames, and each then repeats the rule, so that an iteration has one sum across threads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.matrices import (
    axes,
    gradient,
    inverted,
    ip,
    ip2,
    load_packed,
    own_bins,
    packed_product,
    steering_step,
    trace,
    unpacked,
)
from torchbss.kernels.cuda.pairs import FLOOR, LOADING, Pair, abs2, dot, load, load_real, only, scaled, store

HELD_FRAMES = 16  # a lane, of two channels in single precision: half of its registers, with their products


def _layout(X: Tensor) -> dict[str, Any]:
    """A thread holds all of a bin's matrices if they are small, and else those of one row (``ROWS`` is then ``P``)."""
    P, frames = padded(X.shape[1]), X.shape[3]
    words = X.element_size() // 8
    rows = 1 if P**3 * words <= 64 else P
    parts = min(max(P * P * words // 64, 1), 8)  # warps that share one matrix
    lanes = min(8, WARP // rows) if frames <= 512 or parts > 1 else WARP if frames <= 4096 or rows > 1 else 8 * WARP
    bins = max(WARP // (rows * lanes), 1)
    warps, depth = parts * rows * bins * lanes // WARP, 4 if P == 2 else 1 if rows == 1 else 2
    return {"P": P, "ROWS": rows, "BINS": bins, "LANES": lanes, "DEPTH": depth, "num_warps": warps}


@triton.jit
def _frames(first: tl.tensor, DEPTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Frame numbers with one more axis in front, along which each lane has several."""
    return first + LANES * tl.arange(0, DEPTH)[:, None, None, None, None, None] + tl.arange(0, LANES)


@triton.jit
def _weighted_products(x: Pair, weights: tl.tensor) -> tl.tensor:
    """``weights_n x x^H``, packed, and summed over each lane's frames."""
    i, j, _ = axes(x[0].shape[2])
    shared: tl.constexpr = x[0].shape[3] == 1  # a thread with all the rows needs the product only once
    left = x if shared else scaled(x, weights)
    column = tl.permute(left[0], (0, 2, 1, 3, 4, 5)), tl.permute(left[1], (0, 2, 1, 3, 4, 5))
    products = packed_product(column, x, i >= j)
    return tl.sum(weights * products if shared else products, 0)


@triton.jit
def _weights(W: Pair, x: Pair, CONTRAST: tl.constexpr) -> tl.tensor:
    y = dot(W, x, 2)
    return tl.rsqrt(y[0] * y[0] + FLOOR + y[1] * y[1]) if CONTRAST == "laplace" else abs2(y)


@kernel
def _update(
    X: tl.tensor,
    out: tl.tensor,
    given: tl.tensor,
    old: tl.tensor,
    counts: tl.tensor,
    prior: tl.tensor,
    steps: tl.tensor,
    B: int,
    F: int,
    T: int,
    given_bins: int,
    n_iter: int,
    M: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    BINS: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    RULE: tl.constexpr,
    CONTRAST: tl.constexpr,
    EXPONENT: tl.constexpr,
    REPEATS: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Without ``old`` filters it stores the covariances and stops. The first ``HELD`` tiles stay in registers."""
    i, j, n = axes(P)
    place, _, stores = own_bins(tl.cast(B, tl.int64) * F, BINS, LANES)
    b, f = place // F, place % F
    starts = ((b * M + j) * F + f) * T + tl.zeros((1, 1, ROWS, 1, 1), tl.int64)
    square, modelled = (j < M) & (n < M), (i < M) & (j < M) & (n < N)
    W = None
    if old is not None:
        W = load(old, (place * M + n) * M + j, square)
        share, step = 1 / load_real(counts, b, b < B), load_real(steps, b, b < B)
    if HELD:
        early = _frames(0, HELD, LANES)
        held = load(X, starts + early, early < T)

    for _iteration in range(n_iter if REPEATS else 1):
        if old is not None:
            W = only(square, W)  # told of the padding's zeros, the compiler drops their arithmetic
        H = tl.zeros((P, P, P, BINS, LANES), X.dtype.element_ty)
        if HELD:
            H = _weighted_products(held, _weights(W, held, CONTRAST))
        for start in range(HELD * LANES, T, DEPTH * LANES):
            t = _frames(start, DEPTH, LANES)
            x = only(j < M, load(X, starts + t, (j < M) & (t < T)))
            if given is None:
                weights = _weights(W, x, CONTRAST)
            else:
                own = ((b * N + n) * given_bins + tl.minimum(f, given_bins - 1)) * T
                weights = load_real(given, own + t, (n < N) & (t < T))
            H += _weighted_products(x, weights)
        H = tl.where(modelled, tl.sum(tl.where(modelled, H, 0.0), 4, keep_dims=True).broadcast_to(H.shape), 0.0)

        if old is None:
            store(out, ((place * N + n) * M + i) * M + j, unpacked(H), modelled & stores)
        else:
            H *= share
            H = tl.where(i == j, H + LOADING * (trace(H) + 1), H)
            h = None
            if prior is not None:
                table = (place * N + n) * (M + 1) * M
                precision = load_packed(prior, table, modelled, M, P)
                h = load(prior, table + M * M + j, square)
                if RULE == "scaled_ng" or RULE == "ng":
                    norm = tl.sum(tl.sum(abs2(W), 1, keep_dims=True), 2, keep_dims=True)
                    bound = 1 / (1 + step * norm * trace(precision))
                    precision, h = precision * bound, scaled(h, bound)
                H += precision
            if RULE == "iss":
                V = unpacked(H)
                for k in range(M):
                    W = steering_step(W, V, h, n == k)
            elif RULE == "ip":
                W = ip(W, inverted(H, M), h, M)
            elif RULE == "ip2":
                W = ip2(W, inverted(H, M), M)
            else:
                tl.static_assert(RULE == "scaled_ng" or RULE == "ng", "no kernel for this rule")
                W = gradient(W, unpacked(H), h, step, M, EXPONENT)
    if old is not None:
        store(out, (place * M + n) * M + j, W, square & stores)


def _launch(
    X: Tensor, out: Tensor, weights: Tensor | None, *rest: Tensor | None, n_iter: int, **constants: Any
) -> None:
    (batch, channels, bins, frames), layout = X.shape, _layout(X)
    holds = n_iter > 1 and weights is None and channels * X.element_size() == 16
    held = HELD_FRAMES if holds and frames > HELD_FRAMES // 2 * layout["LANES"] else 0
    sizes = (batch, bins, frames, 1 if weights is None else weights.shape[2], n_iter)
    constants.update(layout, M=channels, REPEATS=n_iter != 1, HELD=held)
    launch(_update, tiles(batch * bins, layout["BINS"]), X, out, weights, *rest, *sizes, **constants)


def update(
    X: Tensor,
    W: Tensor,
    weights: Tensor | None,
    frames: Tensor,
    prior: Tensor | None,
    step: Tensor,
    contrast: str,
    rule: str,
    exponent: float,
    n_iter: int,
) -> Tensor:
    new = W.new_empty(W.shape)
    settings = {"CONTRAST": contrast if weights is None else "", "EXPONENT": exponent if rule == "scaled_ng" else None}
    _launch(X, new, weights, W, frames, prior, step, n_iter=n_iter, N=X.shape[1], RULE=rule, **settings)
    return new


def covariance(X: Tensor, weights: Tensor) -> Tensor:
    (batch, channels, bins, _), sources = X.shape, weights.shape[1]
    if sources > padded(channels):  # a tile has no more rows
        return torch.cat([covariance(X, rows) for rows in weights.split(padded(channels), 1)], 2)
    V = X.new_empty(batch, bins, sources, channels, channels)
    _launch(X, V, weights, None, None, None, None, n_iter=1, N=sources, RULE="", CONTRAST="", EXPONENT=None)
    return V
