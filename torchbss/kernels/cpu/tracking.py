"""The primitives of :mod:`torchbss.kernels.tracking`, with one bin in each lane. A task is one vector of bins."""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import inlined, launch
from torchbss.kernels.cpu.hermitian import invert
from torchbss.kernels.cpu.lanes import abs2, conj, real, real_zero, sqrt, width, zero_like
from torchbss.kernels.cpu.memory import load, registers, stack, store
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.threads import claim, share
from torchbss.kernels.spatial import SILENCE

# A constant that ``launch`` replaces.
M = 0


@inlined
def load_covariance(R: Any, V: Any, live: Any, b: int, f: int, loading: float) -> None:
    """Fills the lower triangle of ``R`` from one matrix ``(M, M, F)``."""
    trace = real_zero(V) + SILENCE
    for i in range(M):
        trace += real(load(V, (i, i, f))) * live[b, i]
    scale = 0.5 / trace
    for i in range(M):
        for j in range(i + 1):
            R[i, j] = (load(V, (i, j, f)) + conj(load(V, (j, i, f)))) * (scale * (live[b, i] * live[b, j]))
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
    out = live.new_empty(*A.shape[:2], *U.shape[2:])
    launch(_steered_match, C.numel() * A.shape[1], U, A, C, live, loading, out, M=U.shape[1])
    return out


def _angular_distance(team: Any, u: Any, V: Any, live: Any, loading: float, out: Any) -> None:
    share(team)
    zero, none = zero_like(u), real_zero(u)
    P, x, z, pivots = stack(zero, (M, M)), registers(zero, (M,)), registers(zero, (M,)), registers(none, (M,))
    while True:
        b, f, _ = next_task(team, u, width(u))
        if b >= len(u):
            return
        for m in range(M):
            x[m] = load(u, (b, m, f))
        for n in range(V.shape[1]):
            load_covariance(P, V[b, n], live, b, f, loading)
            invert(P, pivots)
            root = none + 1.0
            for m in range(M):
                root *= sqrt(sqrt(pivots[m]))  # the determinant itself would underflow
            store(out, (b, n, f), quadratic_form(z, P, x) * root ** (4 / M))


def angular_distance(u: Tensor, V: Tensor, live: Tensor, loading: float) -> Tensor:
    out = live.new_empty(*V.shape[:2], u.shape[2])
    launch(_angular_distance, V.numel(), u, V, live, loading, out, M=u.shape[1])
    return out


def _track(team: Any, u: Any, A: Any, V: Any, weights: Any, amounts: Any, out: Any) -> None:
    share(team)
    while True:
        b, n = divmod(claim(team), V.shape[1])
        if b >= len(u):
            return
        kept, drawn, spread = amounts[b, n, 0], amounts[b, n, 1], amounts[b, n, 2]
        for i in range(M):
            for j in range(M):
                for f in range(0, u.shape[2], width(u)):
                    seen = load(weights, (b, n, f)) * load(u, (b, i, f)) * conj(load(u, (b, j, f)))
                    expected = drawn * load(A, (b, n, i, f)) * conj(load(A, (b, n, j, f))) + (spread if i == j else 0)
                    store(out, (b, n, i, j, f), kept * load(V, (b, n, i, j, f)) + seen + expected)


def track(u: Tensor, A: Tensor, V: Tensor, weights: Tensor, amounts: Tensor) -> Tensor:
    out = V.new_empty(V.shape)
    launch(_track, V.numel(), u, A, V, weights, amounts, out, M=u.shape[1])
    return out


def _wiener_rows(team: Any, V: Any, variances: Any, live: Any, reference: Any, loading: float, out: Any) -> None:
    share(team)
    zero, N = zero_like(V), V.shape[1]
    R, P, columns = stack(zero, (M, M)), stack(zero, (M, M)), stack(zero, (N, M))
    z, pivots = registers(zero, (M,)), registers(real_zero(V), (M,))
    while True:
        b, f, _ = next_task(team, variances, width(V))
        if b >= len(V):
            return
        r = reference[b]
        for n in range(N):
            load_covariance(R, V[b, n], live, b, f, loading)
            variance = load(variances, (b, n, f))
            for i in range(M):
                columns[n, i] = variance * (R[i, r] if i >= r else conj(R[r, i]))
                for j in range(i + 1):
                    P[i, j] = variance * R[i, j] + (P[i, j] if n else zero)
        invert(P, pivots)
        for n in range(N - 1):
            quadratic_form(z, P, columns[n])
            for m in range(M):
                store(out, (b, n, m, f), conj(z[m]))


def wiener_rows(V: Tensor, variances: Tensor, live: Tensor, reference: Tensor, loading: float) -> Tensor:
    out = V.new_empty(len(V), V.shape[1] - 1, *V.shape[3:])
    launch(_wiener_rows, V.numel(), V, variances, live, reference, loading, out, M=V.shape[2])
    return out
