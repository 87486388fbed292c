"""The beamformer prior's scores and terms, on tiles with the axes ``(i, j, bin)``. A program has one source."""

import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.pairs import (
    TINY,
    Pair,
    abs2,
    conj,
    dot,
    load,
    load_real,
    pick,
    plus_product,
    plus_scaled,
    product,
    scaled,
    store,
    store_real,
    total,
    zeros,
)


@kernel
def _prior(
    filters: tl.tensor,
    out: tl.tensor,
    whiteners: tl.tensor,
    gaussians: tl.tensor,
    shares: tl.tensor,
    F: int,
    N: int,
    S: int,
    filter_rows: int,
    table_items: int,
    M: tl.constexpr,
    P: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """The scores or, given ``shares``, the terms."""
    rest, tile = (tl.program_id(0) // tl.cdiv(F, BINS)).to(tl.int64), tl.program_id(0) % tl.cdiv(F, BINS)
    b, n = rest // N, rest % N
    i, j = tl.arange(0, P)[:, None, None], tl.arange(0, P)[None, :, None]
    f = tile * BINS + tl.arange(0, BINS)[None, None, :]
    column, row = (i < M) & (f < F), (j < M) & (f < F)
    Q = (b * F + f) * M * M
    w = load(filters, ((b * F + f) * filter_rows + n) * M + i + 0 * j, column)
    u = dot(w, load(whiteners, Q + i * M + j, column & row), 0)
    upright = (tl.permute(u[0], (1, 0, 2)), tl.permute(u[1], (1, 0, 2)))
    precision, pull = zeros((P, P, BINS), filters), zeros((1, P, BINS), filters)
    for s in range(S):
        share = 1.0 if shares is None else tl.load(shares + rest * S + s)
        if share != 0:  # the posterior is sharp, so most sectors are skipped
            table = ((tl.minimum(b, table_items - 1) * N + n) * S + s) * (M + 1) * M
            L = load(gaussians, (table + i * M + j) * F + f, column & row)
            mean = load(gaussians, (table + M * M + j) * F + f, row)
            size, overlap = dot(dot(upright, L, 0), conj(u), 1)[0] + TINY, dot(mean, conj(u), 1)
            if shares is None:
                store_real(out, (rest * S + s) * F + f, abs2(overlap) / size, f < F)
            else:
                c = scaled(overlap, 1 / size)
                precision = plus_scaled(precision, L, share * abs2(c))
                pull = plus_product(pull, scaled(conj(c), share), mean)
    if shares is not None:
        half, terms, last = zeros((P, P, BINS), filters), zeros((P, P, BINS), filters), zeros((1, P, BINS), filters)
        for k in range(M):
            right = conj(load(whiteners, Q + j * M + k, row))
            half = plus_product(half, pick(precision, j == k, 1), right)
            last = plus_product(last, pick(pull, j == k, 1), right)
        for k in range(M):
            terms = plus_product(terms, load(whiteners, Q + i * M + k + 0 * j, column), pick(half, i == k, 0))
        own = ((b * F + f) * N + n) * (M + 1) * M
        store(out, own + i * M + j, terms, column & row)
        store(out, own + M * M + j, last, row)


def _launch(W: Tensor, out: Tensor, whitener: Tensor, gaussians: Tensor, shares: Tensor | None) -> Tensor:
    (batch, bins, rows, channels), (items, sources, sectors) = W.shape, gaussians.shape[:3]
    P = padded(channels)
    group = WARP if P * P * W.element_size() <= 128 else WARP // P  # a thread holds a matrix, or a column
    arguments = (W, out, whitener, gaussians, shares, bins, sources, sectors, rows, items)
    launch(_prior, batch * sources * tiles(bins, group), *arguments, M=channels, P=P, BINS=group)
    return out


def prior_scores(W: Tensor, whitener: Tensor, gaussians: Tensor) -> Tensor:
    scores = W.new_empty(len(W), *gaussians.shape[1:3], W.shape[1], dtype=W.dtype.to_real())
    return _launch(W, scores, whitener, gaussians, None)


def prior_terms(W: Tensor, whitener: Tensor, gaussians: Tensor, shares: Tensor) -> Tensor:
    return _launch(W, W.new_empty(*W.shape[:2], gaussians.shape[1], *gaussians.shape[3:5]), whitener, gaussians, shares)


@triton.jit
def _flipped(z: Pair) -> Pair:
    return tl.permute(z[0], (1, 0, 2)), tl.permute(z[1], (1, 0, 2))


@kernel
def _sector_backward(
    filters: tl.tensor,
    grad_rows: tl.tensor,
    grad_tables: tl.tensor,
    grad_shares: tl.tensor,
    gaussians: tl.tensor,
    shares: tl.tensor,
    grads: tl.tensor,
    F: int,
    N: int,
    S: int,
    table_items: int,
    M: tl.constexpr,
    P: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    rest, tile = (tl.program_id(0) // tl.cdiv(F, BINS)).to(tl.int64), tl.program_id(0) % tl.cdiv(F, BINS)
    b, n = rest // N, rest % N
    i, j = tl.arange(0, P)[:, None, None], tl.arange(0, P)[None, :, None]
    f = tile * BINS + tl.arange(0, BINS)[None, None, :]
    row, square, own = (j < M) & (f < F), (i < M) & (j < M) & (f < F), (b * F + f) * N + n
    u, terms = load(filters, own * M + j, row), own * (M + 1) * M
    grad_u = zeros((1, P, BINS), filters)
    if shares is not None:
        grad_precision, grad_pull = load(grads, terms + i * M + j, square), load(grads, terms + M * M + j, row)
    for s in range(S):
        table, sector = ((tl.minimum(b, table_items - 1) * N + n) * S + s) * (M + 1) * M, rest * S + s
        L = load(gaussians, (table + i * M + j) * F + f, square)
        mean = load(gaussians, (table + M * M + j) * F + f, row)
        uL, Lu = dot(_flipped(u), L, 0), _flipped(dot(L, conj(u), 1))
        size = dot(uL, conj(u), 1)[0] + TINY
        c = scaled(dot(mean, conj(u), 1), 1 / size)
        if shares is None:
            grad = load_real(grads, sector * F + f, f < F)
            grad_overlap, grad_size = scaled(c, 2 * grad), -grad * abs2(c)
            grad_L, grad_mean = zeros((P, P, BINS), filters), zeros((1, P, BINS), filters)
        else:
            share = tl.load(shares + sector)
            of_L, of_mean = total(dot(conj(grad_precision), L, 0), 1)[0], dot(conj(grad_pull), mean, 1)
            store_real(grad_shares, sector * F + f, abs2(c) * of_L + product(conj(c), of_mean)[0], f < F)
            grad_overlap = scaled(plus_scaled(of_mean, c, 2 * of_L), share / size)
            grad_size = -product(conj(grad_overlap), c)[0]
            grad_L, grad_mean = scaled(grad_precision, share * abs2(c)), scaled(product(c, grad_pull), share)
        grad_u = plus_scaled(plus_product(grad_u, conj(grad_overlap), mean), plus_scaled(uL, conj(Lu), 1.0), grad_size)
        place = sector * (M + 1) * M
        grad_L = plus_scaled(grad_L, product(conj(_flipped(u)), u), grad_size)
        store(grad_tables, (place + i * M + j) * F + f, grad_L, square)
        store(grad_tables, (place + M * M + j) * F + f, plus_product(grad_mean, grad_overlap, u), row)
    store(grad_rows, own * M + j, grad_u, row)


def sector_backward(rows: Tensor, gaussians: Tensor, shares: Tensor | None, grad: Tensor) -> tuple[Tensor, ...]:
    (batch, bins, sources, channels), (items, _, sectors), P = rows.shape, gaussians.shape[:3], padded(rows.shape[3])
    grad_rows, grad_tables = rows.new_empty(rows.shape), rows.new_empty(batch, *gaussians.shape[1:])
    grad_shares = rows.new_zeros(batch, sources, sectors, bins, dtype=rows.dtype.to_real())
    group = WARP if P * P * rows.element_size() <= 32 else WARP // P
    arguments = rows, grad_rows, grad_tables, grad_shares, gaussians, shares, grad, bins, sources, sectors, items
    launch(_sector_backward, batch * sources * tiles(bins, group), *arguments, M=channels, P=P, BINS=group)
    return grad_rows, grad_tables.sum_to_size(gaussians.shape), grad_shares.sum(-1)
