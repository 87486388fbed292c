"""The primitives of :mod:`torchbss.kernels.spatial`, with one bin in each lane. A task is one vector of bins."""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.bins import gather, next_bins, scatter
from torchbss.kernels.cpu.compiler import helper, inlined, launch, per_bin
from torchbss.kernels.cpu.hermitian import TILE, add_weighted, invert, pack, pack_outer, traces, unpack
from torchbss.kernels.cpu.lanes import conj, if_negative, log, real, real_zero, sqrt, zero_like
from torchbss.kernels.cpu.matrices import dot, solve
from torchbss.kernels.cpu.memory import flat, load, registers, stack, store
from torchbss.kernels.cpu.threads import share
from torchbss.kernels.spatial import ANGULAR_LOADING, GAUSSIAN_LOADING, LEAST_COUNT, LEAST_ODDS, SILENCE

HELD = 4096  # vectors of the signal that are copied together: in place, each frame lies on another page

# A constant that ``launch`` replaces.
M = 0


@helper
def clear(values: Any) -> None:
    for i in range(len(values)):
        values[i] = zero_like(values)


@inlined
def load_frame(x: Any, X: Any, b: int, t: int, f: int, count: int, end: int) -> None:
    for m in range(count):
        x[m] = load(X, (b, m, t, f)) if t < end else zero_like(X)


@inlined
def invert_loaded(A: Any, pivots: Any, V: Any, n: int, loading: float, floor: float) -> None:
    trace = real_zero(V) + floor
    for i in range(M):
        trace += real(V[n, i, i])
    for i in range(M):
        for j in range(i + 1):
            A[i, j] = V[n, i, j] * (M / trace) + (loading if i == j else 0.0)
    invert(A, pivots)


def _loaded_inverse(team: Any, matrices: Any, out: Any, volumes: Any, loading: float, floor: float) -> None:
    share(team)
    V, A, pivots = stack(zero_like(out), (1, M, M)), stack(zero_like(out), (M, M)), stack(real_zero(out), (M,))
    while True:
        b, first, stop = next_bins(team, out)
        if b >= len(out):
            return
        gather(flat(V), matrices[b], first, stop)
        invert_loaded(A, pivots, V, 0, loading, floor)
        volume = real_zero(out)
        for i in range(M):
            volume += log(pivots[i])
            A[i, i] = zero_like(out) + real(A[i, i])
            for j in range(i):
                A[j, i] = conj(A[i, j])
        scatter(flat(A), out[b], first, stop)
        store(volumes, (b, first), volume)


def loaded_inverse(V: Tensor, loading: float, floor: float) -> tuple[Tensor, Tensor]:
    out, volumes = V.new_empty(V.shape), V.new_empty(V.shape[:3], dtype=V.dtype.to_real())
    matrices = (per_bin(each.flatten(1, 2)) for each in (V, out))
    launch(_loaded_inverse, 4 * V.shape[-1] * V.numel(), *matrices, volumes.flatten(1), loading, floor, M=V.shape[-1])
    return out, volumes


@inlined
def unit_precision(P: Any, n: int, V: Any, A: Any, pivots: Any) -> None:
    invert_loaded(A, pivots, V, n, ANGULAR_LOADING, SILENCE)
    root = real_zero(V) + 1.0
    for i in range(M):
        root *= sqrt(sqrt(pivots[i]))  # the determinant itself would underflow
    pack(P, n, A, root ** (4 / M), 2.0)


@inlined
def posteriors(odds: Any, q: Any, v: int, priors: Any) -> None:
    """Turns each class's activity in ``odds`` into its mask, and its ``q`` into the weight ``mask / q``."""
    least, total = real_zero(q) + 1e30, real_zero(q) + LEAST_ODDS * LEAST_COUNT
    for n in range(len(odds)):
        size = abs(q[v, n]) + SILENCE
        q[v, n], least = 1.0 / size, if_negative(size - least, size, least)
    for n in range(len(odds)):
        power = ratio = least * q[v, n]
        for _ in range(1, M):
            power *= ratio
        odds[n] *= (power + LEAST_ODDS) * priors[n]
        total += odds[n]
    scale = if_negative(2 * SILENCE - least, 1.0 / total, real_zero(q))
    for n in range(len(odds)):
        odds[n] *= scale
        q[v, n] *= odds[n]


def _cluster(team: Any, X: Any, old: Any, old_counts: Any, activity: Any, results: tuple, n_iter: int) -> None:
    share(team)
    (masks, new, new_counts), zero, none, N = results, zero_like(X), real_zero(X), old_counts.shape[2]
    V, A, x, pivots = stack(zero, (N, M, M)), stack(zero, (M, M)), registers(zero, (M,)), registers(none, (M,))
    P, sums, products = stack(none, (N, M * M)), stack(none, (N, M * M)), stack(none, (TILE, M * M))
    q, priors, counts, odds = stack(none, (TILE, N)), stack(none, (N,)), stack(none, (N,)), stack(none, (N,))
    held = stack(zero, (min(X.shape[2], HELD // M) if n_iter > 1 else 0, M))
    while True:
        b, f, stop = next_bins(team, old)
        if b >= len(X):
            return
        for t in range(len(held)):
            load_frame(held[t], X, b, t, f, M, X.shape[2])
        gather(flat(V), old[b], f, stop)
        gather(counts, old_counts[b], f, stop)
        for iteration in range(n_iter):
            for n in range(N):
                unit_precision(P, n, V, A, pivots)
                priors[n], counts[n] = counts[n] + LEAST_COUNT, none
            clear(flat(sums))
            for start in range(0, X.shape[2], TILE):
                for v in range(TILE):
                    if start + v < len(held):
                        pack_outer(products, v, held[start + v])
                    else:
                        load_frame(x, X, b, start + v, f, M, X.shape[2])
                        pack_outer(products, v, x)
                traces(q, P, products)
                for v in range(min(TILE, X.shape[2] - start)):
                    t = start + v
                    for n in range(N):
                        odds[n] = load(activity, (b, n, t, f)) if activity.shape[3] > 1 else none + activity[b, n, t, 0]
                    posteriors(odds, q, v, priors)
                    for n in range(N):
                        counts[n] += odds[n]
                        if iteration == n_iter - 1:
                            store(masks, (b, n, t, f), odds[n])
                add_weighted(sums, q, products)
            unpack(V, sums)
        scatter(flat(V), new[b], f, stop)
        scatter(counts, new_counts[b], f, stop)


def cluster(X: Tensor, V: Tensor, counts: Tensor, activity: Tensor, n_iter: int) -> tuple[Tensor, Tensor, Tensor]:
    masks = counts.new_empty(len(X), V.shape[2], *X.shape[2:])
    new, new_counts = V.new_empty(V.shape), counts.new_empty(counts.shape)
    results, work = (masks.numpy(), per_bin(new), new_counts.numpy()), n_iter * V.numel() * X.shape[2]
    launch(_cluster, work, X, per_bin(V), counts, activity, results, n_iter, M=X.shape[1])
    return masks, new, new_counts


@inlined
def solve_frame(z: Any, C: Any, x: Any, R: Any, variances: Any, pivots: Any) -> None:
    """``z = C^-1 x``, which leaves that inverse in the lower triangle of ``C``."""
    for i in range(M):
        for j in range(i + 1):
            C[i, j] = variances[0] * R[0, i, j]
    for n in range(1, len(R)):
        for i in range(M):
            for j in range(i + 1):
                C[i, j] += variances[n] * R[n, i, j]
    trace = real_zero(C)
    for i in range(M):
        trace += real(C[i, i])
    for i in range(M):
        C[i, i] += GAUSSIAN_LOADING * trace + SILENCE
    invert(C, pivots)
    for i in range(M):
        z[i] = zero_like(z)
        for j in range(M):
            z[i] += (C[i, j] if i >= j else conj(C[j, i])) * x[j]


def _gaussian(team: Any, X: Any, covariances: Any, variances: Any, rows: Any, results: tuple, block: int) -> None:
    """Filters if there are ``rows``, and else finds the statistics."""
    share(team)
    (Y, stepped, seen, expected), zero, none, N = results, zero_like(X), real_zero(X), variances.shape[1]
    R, C, W = stack(zero, (N, M, M)), stack(zero, (M, M)), stack(zero, (N, M))
    x, z, pivots = stack(zero, (TILE, M)), registers(zero, (M,)), registers(none, (M,))
    doubled, A, B = stack(none, (N, M * M)), stack(none, (N, M * M)), stack(none, (N, M * M))
    outers, inverses = stack(none, (TILE, M * M)), stack(none, (TILE, M * M))
    weights, fits, sizes = stack(none, (TILE, N)), stack(none, (TILE, N)), stack(none, (TILE, N))
    while True:
        own, f, stop = next_bins(team, covariances)
        if own >= len(covariances):
            return
        b, k = divmod(own, len(covariances) // len(X))
        end = min((k + 1) * block, X.shape[2])
        gather(flat(R), covariances[own], f, stop)
        gather(flat(W), rows[own], f, stop)
        for n in range(N):
            pack(doubled, n, R[n], none + 1.0, 2.0)
        clear(flat(A))
        clear(flat(B))
        for start in range(k * block, end, TILE):
            count = min(TILE, end - start)
            for v in range(TILE):  # each of these misses the cache, so they are asked for together
                load_frame(x[v], X, b, start + v, f, M, end)
                load_frame(weights[v], variances, b, start + v, f, N, end)
            for v in range(TILE):
                solve_frame(z, C, x[v], R, weights[v], pivots)
                for n in range(Y.shape[1] if v < count else 0):
                    y = zero
                    for m in range(M):
                        y += W[n, m] * z[m]
                    store(Y, (b, n, start + v, f), y * weights[v, n])
                if len(stepped):
                    pack(inverses, v, C, none + 1.0, 1.0)
                    pack_outer(outers, v, z)
            if len(stepped):
                traces(fits, doubled, outers)
                traces(sizes, doubled, inverses)
                add_weighted(A, weights, outers)
                add_weighted(B, weights, inverses)
                for v in range(count):
                    for n in range(N):
                        ratio = abs(fits[v, n]) / (abs(sizes[v, n]) + SILENCE)
                        store(stepped, (b, n, start + v, f), weights[v, n] * sqrt(ratio + SILENCE))
        if len(stepped):
            unpack(R, A)
            scatter(flat(R), seen[own], f, stop)
            unpack(R, B)
            scatter(flat(R), expected[own], f, stop)


def _gaussian_pass(X: Tensor, R: Tensor, variances: Tensor, rows: Tensor, block: int) -> tuple[Tensor, ...]:
    """One compiled kernel serves both primitives, and the results that are not wanted are empty."""
    Y = X.new_empty(len(X), rows.shape[2], *X.shape[2:])
    stepped, A, B = (like.new_empty(0 if rows.shape[2] else len(like), *like.shape[1:]) for like in (variances, R, R))
    results, work = (Y.numpy(), stepped.numpy(), A.flatten(2).numpy(), B.flatten(2).numpy()), R.numel() * block
    launch(_gaussian, work, X, per_bin(R), variances, rows.flatten(2), results, block, M=X.shape[1])
    return Y, stepped, A, B


def gaussian_statistics(X: Tensor, R: Tensor, variances: Tensor, block: int) -> tuple[Tensor, ...]:
    return _gaussian_pass(X, R, variances, R[:, :, :0, 0], block)[1:]


def gaussian_filter(X: Tensor, R: Tensor, variances: Tensor, rows: Tensor, block: int) -> Tensor:
    return _gaussian_pass(X, R, variances, rows, block)[0]


def _covariance_step(team: Any, old: Any, seen: Any, expected: Any, new: Any, size: int, loading: float) -> None:
    share(team)
    zero = zero_like(old)
    R, A, B, K = (
        stack(zero, (size, size)),
        stack(zero, (size, size)),
        stack(zero, (size, size)),
        stack(zero, (size, size)),
    )
    while True:
        b, f, stop = next_bins(team, old)
        if b >= len(old):
            return
        gather(flat(R), old[b], f, stop)
        gather(flat(A), seen[b], f, stop)
        gather(flat(B), expected[b], f, stop)
        trace = real_zero(old)
        for i in range(size):
            trace += real(B[i, i])
        for i in range(size):
            B[i, i] += GAUSSIAN_LOADING * trace + SILENCE
            for j in range(size):
                K[j, i] = A[i, j]
        solve(B, K)
        for i in range(size):
            for j in range(size):
                A[i, j] = 0.5 * K[j, i] + (0.5 if i == j else 0.0)
        for i in range(size):
            for j in range(size):
                B[i, j] = dot(A, i, R, j)
        for i in range(size):
            for j in range(size):
                R[i, j] = dot(B, i, A, j) + (loading if i == j else 0.0)
        scatter(flat(R), new[b], f, stop)


def covariance_step(R: Tensor, A: Tensor, B: Tensor, loading: float) -> Tensor:
    new = R.new_empty(R.shape)
    matrices = (per_bin(each.flatten(1, 2)) for each in (R, A, B, new))
    launch(_covariance_step, 16 * R.shape[-1] * R.numel(), *matrices, R.shape[-1], loading)
    return new
