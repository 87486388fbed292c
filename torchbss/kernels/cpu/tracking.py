"""The primitives of :mod:`torchbss.kernels.tracking`, with one bin in each lane. A task is one vector of bins."""

import math
from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import inlined
from torchbss.kernels.cpu.delays import row_sum
from torchbss.kernels.cpu.floors import nonzero, smaller
from torchbss.kernels.cpu.hermitian import invert
from torchbss.kernels.cpu.lanes import abs2, conj, if_negative, real, real_zero, sqrt, width, zero_like
from torchbss.kernels.cpu.memory import load, registers, stack, store, total
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.results import complexes, filled, reals
from torchbss.kernels.cpu.threads import claim, share
from torchbss.kernels.spatial import SILENCE
from torchbss.kernels.tracking import PAST_FLOOR

# A constant that ``launch`` replaces.
M = 0


@inlined
def load_covariance(R: Any, V: Any, live: Any, b: int, f: int, loading: float) -> None:
    """Fills the lower triangle of ``R`` from one matrix ``(M, M, F)``."""
    trace = real_zero(V) + SILENCE
    for i in range(M):
        trace += load(V, (i, i, f)) * live[b, i]
    scale = 0.5 / trace
    for i in range(M):
        for j in range(i + 1):
            lower, upper = load(V, (i, j, f)), load(V, (j, i, f))
            R[i, j] = (lower + upper + 1j * (lower - upper)) * (scale * (live[b, i] * live[b, j]))
        R[i, i] += loading


@inlined
def quadratic_form(z: Any, P: Any, x: Any) -> Any:
    """``x^H P x`` from the lower triangle of ``P``. It leaves ``P x`` in ``z``."""
    form = real_zero(P)
    for i in range(M):
        value = zero_like(P)
        for j in range(M):
            value += (P[i, j] if i >= j else conj(P[j, i])) * x[j]
        z[i] = value
        form += real(value * conj(x[i]))
    return form


def _steered_match(team: Any, U: Any, A: Any, C: Any, live: Any, loading: float, out: Any) -> None:
    share(team)
    zero, none, K = zero_like(U), real_zero(U), A.shape[1]
    P, rows, sizes = stack(zero, (M, M)), stack(zero, (K, M)), stack(none, (K,))
    x, z, pivots = registers(zero, (M,)), registers(zero, (M,)), registers(none, (M,))
    while True:
        b, f, _ = next_task(team, out[:, 0], width(U))
        if b >= len(U):
            return
        load_covariance(P, C[b], live, b, f, loading)
        invert(P, pivots)
        for k in range(K):
            for m in range(M):
                x[m] = load(A, (b, k, m, f)) * live[b, m]
            sizes[k] = quadratic_form(rows[k], P, x)
        for t in range(U.shape[2]):
            for m in range(M):
                x[m] = load(U, (b, m, t, f))
            size = quadratic_form(z, P, x)
            for k in range(K):
                y = zero
                for m in range(M):
                    y += conj(rows[k, m]) * x[m]
                store(out, (b, k, t, f), abs2(y) / (size * sizes[k] + SILENCE))


def steered_match(U: Tensor, A: Tensor, C: Tensor, live: Tensor, loading: float) -> Tensor:
    (batch, channels, frames, bins), places = U.shape, A.shape[1]
    out = reals(U, batch, places, frames, bins)
    return filled(_steered_match, C.numel() * places, (U, A, C, live, loading), out, M=channels)


def _angular_masks(team: Any, u: Any, V: Any, priors: Any, live: Any, loading: float, out: Any) -> None:
    share(team)
    zero, none, N = zero_like(u), real_zero(u), V.shape[1]
    P, x, z, pivots = stack(zero, (M, M)), registers(zero, (M,)), registers(zero, (M,)), registers(none, (M,))
    distances = stack(none, (N,))
    while True:
        b, f, _ = next_task(team, u, width(u))
        if b >= len(u):
            return
        for m in range(M):
            x[m] = load(u, (b, m, f))
        nearest, whole = none + math.inf, none
        for n in range(N):
            load_covariance(P, V[b, n], live, b, f, loading)
            invert(P, pivots)
            root = none + 1.0
            for m in range(M):
                root *= sqrt(sqrt(pivots[m]))  # the determinant itself would underflow
            distances[n] = quadratic_form(z, P, x) * root ** (4 / M) + 1e-9
            nearest = smaller(nearest, distances[n])
        for n in range(N):
            ratio, distances[n] = nearest / distances[n], load(priors, (b, n, f))
            for _ in range(M):
                distances[n] *= ratio
            whole += distances[n]
        for n in range(N):
            store(out, (b, n, f), distances[n] / whole)


def angular_masks(u: Tensor, V: Tensor, priors: Tensor, live: Tensor, loading: float) -> Tensor:
    return filled(_angular_masks, V.numel(), (u, V, priors, live, loading), reals(u, *priors.shape), M=u.shape[1])


@inlined
def stayed(A: Any, before: Any) -> float:
    """Of two steering vectors ``(M, F)``."""
    likeness = real_zero(A)
    for f in range(0, A.shape[1], width(A)):
        product = zero_like(A)
        for m in range(M):
            product += load(A, (m, f)) * conj(load(before, (m, f)))
        likeness += abs2(product)
    return min(total(likeness) / (M * M * A.shape[1]), 1.0) ** 2


def _track(
    team: Any, u: Any, V: Any, weights: Any, rate: float, A: Any, before: Any, prior: float, spread: float, out: Any
) -> None:
    share(team)
    while True:
        b, n = divmod(claim(team), V.shape[1])
        if b >= len(u):
            return
        is_steered = n < A.shape[1]
        kept = math.exp(-rate * row_sum(weights[b], n) / u.shape[2]) * (
            stayed(A[b, n], before[b, n]) if is_steered else 1.0
        )
        drawn = (1 - kept) * prior
        for i in range(M):
            for j in range(i + 1):
                white = drawn * spread if i == j else 0.0
                for f in range(0, u.shape[2], width(u)):
                    news = load(weights, (b, n, f)) * rate * load(u, (b, i, f)) * conj(load(u, (b, j, f))) + white
                    if is_steered:
                        news += drawn * load(A, (b, n, i, f)) * conj(load(A, (b, n, j, f)))
                    store(out, (b, n, i, j, f), kept * load(V, (b, n, i, j, f)) + real(news) + real(news * -1j))
                    if j < i:
                        store(out, (b, n, j, i, f), kept * load(V, (b, n, j, i, f)) + real(news) + real(news * 1j))


def track(
    u: Tensor, V: Tensor, weights: Tensor, rate: float, A: Tensor, before: Tensor, prior: float, spread: float
) -> Tensor:
    inputs = u, V, weights, rate, A, before, prior, spread
    return filled(_track, V.numel(), inputs, reals(V, *V.shape), M=u.shape[1])


def _wiener_rows(
    team: Any, V: Any, variances: Any, floor: Any, live: Any, reference: Any, loading: float, out: Any
) -> None:
    share(team)
    zero, N = zero_like(out), V.shape[1]
    R, P, columns = stack(zero, (M, M)), stack(zero, (M, M)), stack(zero, (N, M))
    z, pivots = registers(zero, (M,)), registers(real_zero(V), (M,))
    while True:
        b, f, _ = next_task(team, variances, width(V))
        if b >= len(V):
            return
        r, noise = reference[b], load(floor, (b, 0, f))
        whole = noise
        for n in range(N):
            whole += load(variances, (b, n, f))
        for n in range(N):
            load_covariance(R, V[b, n], live, b, f, loading)
            variance = (load(variances, (b, n, f)) + noise * (1.0 if n == N - 1 else 0.0)) / nonzero(whole) + 1e-9
            for i in range(M):
                columns[n, i] = variance * (R[i, r] if i >= r else conj(R[r, i]))
                for j in range(i + 1):
                    P[i, j] = variance * R[i, j] + (P[i, j] if n else zero)
        invert(P, pivots)
        for n in range(N - 1):
            quadratic_form(z, P, columns[n])
            for m in range(M):
                store(out, (b, n, m, f), conj(z[m]))


def wiener_rows(V: Tensor, variances: Tensor, floor: Tensor, live: Tensor, reference: Tensor, loading: float) -> Tensor:
    batch, classes, channels, _, bins = V.shape
    out = complexes(V, batch, classes - 1, channels, bins)
    return filled(_wiener_rows, V.numel(), (V, variances, floor, live, reference, loading), out, M=channels)


def _filter_frame(team: Any, W: Any, x: Any, out: Any) -> None:
    share(team)
    while True:
        b, n = divmod(claim(team), W.shape[1])
        if b >= len(W):
            return
        for f in range(0, x.shape[2], width(x)):
            y = zero_like(x)
            for m in range(x.shape[1]):
                y += load(W, (b, n, m, f)) * load(x, (b, m, f))
            store(out, (b, n, f), y)


def filter_frame(W: Tensor, x: Tensor) -> Tensor:
    batch, rows, _, bins = W.shape
    return filled(_filter_frame, W.numel(), (W, x), complexes(x, batch, rows, bins))


@inlined
def mean_power(x: Any, f: int) -> Any:
    power = real_zero(x)
    for m in range(len(x)):
        power += abs2(load(x, (m, f)))
    return power * (1 / len(x))


def _regress_frame(
    team: Any, x: Any, y: Any, z: Any, G: Any, S: Any, growth: float, widest: float, new_G: Any, new_S: Any
) -> None:
    share(team)
    zero, none, D = zero_like(x), real_zero(x), z.shape[1]
    root, row = stack(zero, (D, D)), stack(zero, (D,))
    while True:
        b, f, _ = next_task(team, x, width(x))
        if b >= len(x):
            return
        power = mean_power(x[b], f)
        scale = if_negative(-power, 1.0 / sqrt(nonzero(power + PAST_FLOOR * mean_power(z[b], f))), none)
        for j in range(D):
            row[j] = zero
        for i in range(D):
            past = conj(load(z, (b, i, f))) * scale
            for j in range(D):
                root[i, j] = load(S, (b, i, j, f))
                row[j] += root[i, j] * past
        size, trace = none + 1.0, none
        for j in range(D):
            size += abs2(row[j])
        shrink = 1.0 / (size + sqrt(size))
        for i in range(D):
            gain = zero
            for j in range(D):
                gain += root[i, j] * conj(row[j])
            for m in range(x.shape[1]):
                store(new_G, (b, m, i, f), load(G, (b, m, i, f)) + load(y, (b, m, f)) * conj(gain) * (scale / size))
            for j in range(D):
                root[i, j] -= gain * shrink * row[j]
                trace += abs2(root[i, j])
        factor = sqrt(smaller(widest / trace, none + growth))
        for i in range(D):
            for j in range(D):
                store(new_S, (b, i, j, f), root[i, j] * factor)


def regress_frame(
    x: Tensor, y: Tensor, z: Tensor, G: Tensor, S: Tensor, growth: float, widest: float
) -> tuple[Tensor, ...]:
    outs = complexes(G, *G.shape), complexes(S, *S.shape)
    return filled(_regress_frame, 4 * S.numel(), (x, y, z, G, S, growth, widest), *outs)
