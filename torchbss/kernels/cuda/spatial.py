"""The primitives of :mod:`torchbss.kernels.spatial`, with the axes of :mod:`~torchbss.kernels.cuda.matrices`.

Here n is a class, and has a size of its own. Hermitian matrices stay packed, so a trace of a product is a sum.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels import spatial
from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.matrices import (
    axes,
    entry_sum,
    load_packed,
    own_bins,
    packed_product,
    swept,
    trace,
    transposed,
    unpacked,
)
from torchbss.kernels.cuda.pairs import (
    SILENCE,
    Pair,
    conj,
    dot,
    load,
    load_real,
    pick,
    plus_product,
    scaled,
    store,
    store_real,
)

ANGULAR_LOADING, GAUSSIAN_LOADING = tl.constexpr(spatial.ANGULAR_LOADING), tl.constexpr(spatial.GAUSSIAN_LOADING)
LEAST_ODDS, LEAST_COUNT = tl.constexpr(spatial.LEAST_ODDS), tl.constexpr(spatial.LEAST_COUNT)
HELD_ENTRIES = 16  # of each matrix, by one thread in single precision
SIDE_BY_SIDE = 8  # bins that neighbouring threads take


def _layout(like: Tensor, channels: int, classes: int) -> dict[str, Any]:
    """Threads share out frames and bins, and if need be the classes (``ROWS``) and then the columns."""
    P, C, words = padded(channels), padded(classes), like.element_size() // 8
    rows = 1 if P * P * C * words <= HELD_ENTRIES else C
    columns = P if P * P * words > HELD_ENTRIES else 1
    free = max(WARP // (rows * columns), 1)
    lanes = max(free // SIDE_BY_SIDE, 1) if classes > 1 else 1
    shape = {"M": channels, "P": P, "C": C, "ROWS": rows, "BINS": free // lanes, "LANES": lanes}
    return shape | {"num_warps": min(free * rows * columns // WARP, 16)}


@triton.jit
def _classes(C: tl.constexpr) -> tl.tensor:
    return tl.arange(0, C)[None, None, :, None, None]


@triton.jit
def _doubled(H: tl.tensor) -> tl.tensor:
    i, j, _ = axes(H.shape[0])
    return tl.where(i == j, H, 2 * H)


@triton.jit
def _outer(x: Pair) -> tl.tensor:
    i, j, _ = axes(x[0].shape[1])
    return packed_product(transposed(x), x, i >= j)


@triton.jit
def _over_lanes(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 4, keep_dims=True).broadcast_to(values.shape)


@triton.jit
def _loaded(H: tl.tensor, loading: tl.tensor, M: tl.constexpr) -> tl.tensor:
    i, j, _ = axes(H.shape[0])
    return tl.where((i == j) & (i < M), H + loading, H)


@kernel
def _loaded_inverse(
    matrices: tl.tensor,
    out: tl.tensor,
    volumes: tl.tensor,
    count: int,
    LOADING: tl.constexpr,
    FLOOR: tl.constexpr,
    M: tl.constexpr,
    P: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    i, j, _ = axes(P)
    place, _, stores = own_bins(count, BINS, 1)
    H = load_packed(matrices, place * M * M, (i < M) & (j < M), M, P)
    H, volume = swept(_loaded(H * (M / (trace(H) + FLOOR)), LOADING, M), M)
    store(out, (place * M + i) * M + j, unpacked(H), (i < M) & (j < M) & stores)
    store_real(volumes, place, volume, stores)


def _launch_on_matrices(function: Any, V: Tensor, *others: Tensor, **constants: Any) -> None:
    count, layout = V.shape[:3].numel(), _layout(V, V.shape[-1], 1)
    shape = {name: layout[name] for name in ("M", "P", "BINS", "num_warps")}
    launch(function, tiles(count, layout["BINS"]), V, *others, count, **shape, **constants)


def loaded_inverse(V: Tensor, loading: float, floor: float) -> tuple[Tensor, Tensor]:
    out, volumes = V.new_empty(V.shape), V.new_empty(V.shape[:3], dtype=V.dtype.to_real())
    _launch_on_matrices(_loaded_inverse, V, out, volumes, LOADING=loading, FLOOR=floor)
    return out, volumes


@triton.jit
def _matrix_product(A: Pair, B: Pair, M: tl.constexpr) -> Pair:
    i, j, _ = axes(A[0].shape[0])
    summed = tl.zeros_like(A[0]), tl.zeros_like(A[0])
    for k in range(M):
        summed = plus_product(summed, pick(A, j == k, 1), pick(B, i == k, 0))
    return summed


@kernel
def _covariance_step(
    old: tl.tensor,
    out: tl.tensor,
    seen: tl.tensor,
    expected: tl.tensor,
    count: int,
    LOADING: tl.constexpr,
    M: tl.constexpr,
    P: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    i, j, _ = axes(P)
    place, _, stores = own_bins(count, BINS, 1)
    square, entry = (i < M) & (j < M), (place * M + i) * M + j
    B = load_packed(expected, place * M * M, square, M, P)
    inverse = unpacked(swept(_loaded(B, GAUSSIAN_LOADING * trace(B) + SILENCE, M), M)[0])
    K = scaled(_matrix_product(inverse, load(seen, entry, square), M), 0.5)
    K = _loaded(K[0], 0.5, M), K[1]
    R = _matrix_product(_matrix_product(K, load(old, entry, square), M), conj(transposed(K)), M)
    store(out, entry, (_loaded(R[0], LOADING, M), R[1]), square & stores)


def covariance_step(R: Tensor, A: Tensor, B: Tensor, loading: float) -> Tensor:
    new = R.new_empty(R.shape)
    _launch_on_matrices(_covariance_step, R, new, A, B, LOADING=loading)
    return new


@kernel
def _cluster(
    X: tl.tensor,
    masks: tl.tensor,
    new: tl.tensor,
    new_counts: tl.tensor,
    old: tl.tensor,
    old_counts: tl.tensor,
    activity: tl.tensor,
    B: int,
    T: int,
    F: int,
    activity_bins: int,
    n_iter: int,
    M: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    BINS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    i, j, _ = axes(P)
    n = _classes(C)
    place, lane, stores = own_bins(tl.cast(B, tl.int64) * F, BINS, LANES)
    b, f, modelled = place // F, place % F, (i < M) & (j < M) & (n < N)
    starts = (b * M + j) * T * F + f + tl.zeros((1, 1, ROWS, 1, 1), tl.int64)
    H = load_packed(old, (place * N + n) * M * M, modelled, M, P)
    counts = load_real(old_counts, place * N + n, n < N)
    for iteration in range(n_iter):
        H, volume = swept(_loaded(H * (M / (trace(H) + SILENCE)), ANGULAR_LOADING, M), M)
        precisions, priors = _doubled(H) * tl.exp(volume / M), counts + LEAST_COUNT
        H, counts = tl.zeros_like(H), tl.zeros_like(counts)
        for start in range(0, T, LANES):
            t = start + lane
            products = _outer(load(X, starts + tl.cast(t, tl.int64) * F, (j < M) & (t < T)))
            q = tl.abs(entry_sum(precisions * products)) + SILENCE
            least = tl.min(tl.where(n < N, q, float("inf")), 2, keep_dims=True)
            ratio = tl.where(n < N, least / q, 0.0)
            odds = ratio
            for _power in tl.static_range(1, M):
                odds *= ratio
            point, inside = (b * N + n) * T + t, (n < N) & (t < T)
            given = load_real(activity, point * activity_bins + tl.minimum(f, activity_bins - 1), inside)
            odds = (odds + LEAST_ODDS) * priors * given
            mask = odds * (least > 2 * SILENCE) / (tl.sum(odds, 2, keep_dims=True) + LEAST_ODDS * LEAST_COUNT)
            store_real(masks, point * F + f, mask, tl.where(iteration == n_iter - 1, inside, False))
            H, counts = H + mask / q * products, counts + mask
        H, counts = _over_lanes(H), _over_lanes(counts)
    store(new, ((place * N + n) * M + i) * M + j, unpacked(H), modelled & stores)
    store_real(new_counts, place * N + n, counts, (n < N) & stores)


def cluster(X: Tensor, V: Tensor, counts: Tensor, activity: Tensor, n_iter: int) -> tuple[Tensor, Tensor, Tensor]:
    (batch, channels, frames, bins), classes = X.shape, V.shape[2]
    results = counts.new_empty(batch, classes, frames, bins), V.new_empty(V.shape), counts.new_empty(counts.shape)
    sizes, layout = (batch, frames, bins, activity.shape[3], n_iter), _layout(X, channels, classes)
    launch(_cluster, tiles(batch * bins, layout["BINS"]), X, *results, V, counts, activity, *sizes, N=classes, **layout)
    return results


@kernel
def _gaussian(
    X: tl.tensor,
    out: tl.tensor,
    seen: tl.tensor,
    expected: tl.tensor,
    covariances: tl.tensor,
    variances: tl.tensor,
    rows: tl.tensor,
    count: int,
    T: int,
    F: int,
    block: int,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    P: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    BINS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Filters if there are ``rows``, and else finds the statistics. ``out`` has K classes."""
    i, j, _ = axes(P)
    n = _classes(C)
    place, lane, stores = own_bins(tl.cast(count, tl.int64) * F, BINS, LANES)
    b, first, f = place // F // tl.cdiv(T, block), place // F % tl.cdiv(T, block) * block, place % F
    starts, modelled = (b * M + j) * T * F + f + tl.zeros((1, 1, ROWS, 1, 1), tl.int64), (i < M) & (j < M) & (n < N)
    R = load_packed(covariances, (place * N + n) * M * M, modelled, M, P)
    A, B = tl.zeros_like(R), tl.zeros_like(R)
    if rows is not None:
        W = load(rows, (place * K + n) * M + j, (n < K) & (j < M))
    for start in range(0, block, LANES):
        t = first + start + lane
        inside = (start + lane < block) & (t < T)
        weights = load_real(variances, ((b * N + n) * T + t) * F + f, (n < N) & inside)
        H = tl.sum(weights * R, 2, keep_dims=True).broadcast_to(P, P, ROWS, BINS, LANES)
        H = swept(_loaded(H, GAUSSIAN_LOADING * trace(H) + SILENCE, M), M)[0]
        z = transposed(dot(unpacked(H), load(X, starts + t * F, (j < M) & inside), 1))
        point = ((b * K + n) * T + t) * F + f
        if rows is not None:
            store(out, point, scaled(dot(W, z, 1), weights), (n < K) & inside)
        else:
            products = _outer(z)
            ratios = tl.abs(entry_sum(_doubled(R) * products)) / (tl.abs(entry_sum(_doubled(R) * H)) + SILENCE)
            store_real(out, point, weights * tl.sqrt(ratios + SILENCE), (n < K) & inside)
            A, B = A + weights * products, B + weights * H
    if rows is None:
        entry = ((place * N + n) * M + i) * M + j
        store(seen, entry, unpacked(_over_lanes(A)), modelled & stores)
        store(expected, entry, unpacked(_over_lanes(B)), modelled & stores)


def _gaussian_pass(X: Tensor, results: tuple, R: Tensor, variances: Tensor, rows: Tensor | None, block: int) -> None:
    layout, sizes = _layout(X, X.shape[1], R.shape[2]), (len(R), *X.shape[2:], block)
    programs = tiles(R.shape[:2].numel(), layout["BINS"])
    launch(_gaussian, programs, X, *results, R, variances, rows, *sizes, N=R.shape[2], K=results[0].shape[1], **layout)


def gaussian_statistics(X: Tensor, R: Tensor, variances: Tensor, block: int) -> tuple[Tensor, ...]:
    results = tuple(like.new_empty(like.shape) for like in (variances, R, R))
    _gaussian_pass(X, results, R, variances, None, block)
    return results


def gaussian_filter(X: Tensor, R: Tensor, variances: Tensor, rows: Tensor, block: int) -> Tensor:
    Y = X.new_empty(len(X), rows.shape[2], *X.shape[2:])
    _gaussian_pass(X, (Y, None, None), R, variances, rows, block)
    return Y
