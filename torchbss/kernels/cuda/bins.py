"""Primitives on each bin's small matrices alone, with the axes of :mod:`~torchbss.kernels.cuda.matrices`."""

import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.matrices import (
    axes,
    eliminate,
    load_packed,
    own_bins,
    steering_step,
    steering_terms,
    times,
    transposed,
    unpacked,
)
from torchbss.kernels.cuda.pairs import (
    conj,
    dot,
    load,
    only,
    pick,
    plus_product,
    plus_scaled,
    product,
    scaled,
    select,
    store,
    total,
    zeros,
)


@kernel
def _inverse(
    matrices: tl.tensor, out: tl.tensor, count: int, M: tl.constexpr, P: tl.constexpr, BINS: tl.constexpr
) -> None:
    _, j, n = axes(P)
    place, _, stores = own_bins(count, BINS, 1)
    square = (j < M) & (n < M)
    W = load(matrices, (place * M + n) * M + j, square)
    zero = tl.zeros_like(W[0])
    inverse, row = eliminate(W, (tl.where(j == n, 1.0, zero), zero), M)
    store(out, (place * M + row) * M + j, inverse, square & stores & (row >= 0))


def inverse(W: Tensor) -> Tensor:
    out, size, count = W.new_empty(W.shape), W.shape[-1], W.shape[:-2].numel()
    bins = WARP if size <= 4 else WARP // padded(size)
    launch(_inverse, tiles(count, bins), W, out, count, M=size, P=padded(size), BINS=bins)
    return out


@kernel
def _steer_backward(
    filters: tl.tensor,
    out: tl.tensor,
    covariances: tl.tensor,
    pulls: tl.tensor,
    grads: tl.tensor,
    count: int,
    M: tl.constexpr,
    P: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    i, j, n = axes(P)
    place, _, stores = own_bins(count, BINS, 1)
    square, entry = (j < M) & (n < M), (place * M + n) * M + j
    W, grad = load(filters, entry, square), load(grads, entry, square)
    V = unpacked(load_packed(covariances, (place * M + n) * M * M, square & (i < M), M, P))
    h = load(pulls, entry, square)
    history, grad_V, grad_h = zeros(V[0].shape, out), zeros(V[0].shape, out), zeros(W[0].shape, out)
    for k in range(M):
        history, W = select(i == k, W, history), steering_step(W, V, h, n == k)
    for k in range(M - 1, -1, -1):
        W, own = pick(history, i == k, 0), n == k
        w, Vw, d, cross = steering_terms(W, V, own)
        along, pull = dot(grad, conj(w), 1), dot(h, conj(w), 1)
        root = tl.sqrt(pull[0] * pull[0] + 4 * d)
        gain = (pull[0] + root) / (2 * d)
        factor = (tl.where(own, gain, (pull[0] - cross[0]) / d), tl.where(own, 0.0, (cross[1] - pull[1]) / d))
        grad_cross, share = only(n != k, scaled(along, -1 / d)), product(along, factor)[0]
        grad_pull = tl.where(own, share / root, -grad_cross[0]), -grad_cross[1]
        grad_d = -share * tl.where(own, gain / root, 1 / d)
        grad_Vw = plus_scaled(product(grad_cross, conj(W)), conj(w), grad_d)
        grad_w = plus_scaled(plus_product(times(conj(grad_Vw), V), factor, grad), conj(Vw), grad_d)
        grad = select(own, total(plus_product(grad_w, conj(grad_pull), h), 2), plus_product(grad, grad_cross, conj(Vw)))
        grad_V, grad_h = plus_product(grad_V, transposed(grad_Vw), w), plus_product(grad_h, grad_pull, w)
    store(out, ((place * (M + 2) + n) * M + i) * M + j, grad_V, square & (i < M) & stores)
    store(out, ((place * (M + 2) + M) * M + n) * M + j, grad, square & stores)
    store(out, ((place * (M + 2) + M + 1) * M + n) * M + j, grad_h, square & stores)


def steer_backward(W: Tensor, V: Tensor, h: Tensor | None, grad: Tensor) -> Tensor:
    size, count, h = W.shape[-1], W.shape[:2].numel(), W.new_zeros(W.shape) if h is None else h
    out, P = W.new_empty(*W.shape[:2], size + 2, size, size), padded(size)
    bins, warps = {2: (WARP, 1), 4: (8, 1), 8: (1, 1), 16: (1, 8)}[max(P, 2)]  # at most 16 entries of V a thread
    bins = 2 if P == 4 and W.element_size() > 8 else bins
    launch(_steer_backward, tiles(count, bins), W, out, V, h, grad, count, M=size, P=P, BINS=bins, num_warps=warps)
    return out
