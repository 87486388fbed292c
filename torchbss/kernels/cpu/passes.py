"""Passes over the signal, with consecutive frames in the lanes. A task is a run of one item's bins."""

from typing import Any

from torch import Tensor

from torchbss.core.memory import fresh
from torchbss.kernels.cpu.compiler import inlined, launch
from torchbss.kernels.cpu.lanes import abs2, conj, real, real_zero, width, zero_like
from torchbss.kernels.cpu.memory import load, registers, stack, store, total
from torchbss.kernels.cpu.threads import claim, share

BINS_PER_TASK = 32  # fixed, so that sums over bins do not depend on the thread count

# Constants that ``launch`` replaces.
M = N = 0
POOLED = False


def task_count(X: Tensor, bins: int = BINS_PER_TASK) -> int:
    return -(-X.shape[2] // bins)


@inlined
def next_task(team: Any, X: Any, bins: int) -> tuple[int, int, int]:
    """An item, its first bin and the bin past its last. The item is ``len(X)`` or more when no task is left."""
    item, run = divmod(claim(team), -(-X.shape[2] // bins))
    return item, run * bins, min(run * bins + bins, X.shape[2])


@inlined
def load_frames(x: Any, X: Any, b: int, f: int, t: int) -> None:
    for m in range(M):
        x[m] = load(X, (b, m, f, t))


@inlined
def filtered(W: Any, b: int, f: int, n: int, x: Any) -> Any:
    y = zero_like(x)
    for m in range(M):
        y += x[m] * W[b, f, n, m]
    return y


@inlined
def put(out: Any, b: int, n: int, f: int, t: int, value: Any) -> None:
    """Stores a bin's values, or adds them to its task's sum."""
    if POOLED:
        if f % BINS_PER_TASK:
            value += load(out, (b, n, f // BINS_PER_TASK, t))
        f //= BINS_PER_TASK
    store(out, (b, n, f, t), value)


def _demix(team: Any, W: Any, X: Any, Y: Any) -> None:
    share(team)
    x = registers(zero_like(X), (M,))
    while True:
        b, first, stop = next_task(team, X, BINS_PER_TASK)
        if b >= len(X):
            return
        for f in range(first, stop):
            for t in range(0, X.shape[3], width(X)):
                load_frames(x, X, b, f, t)
                for n in range(W.shape[2]):
                    store(Y, (b, n, f, t), filtered(W, b, f, n, x))


def demix(W: Tensor, X: Tensor) -> Tensor:
    Y = fresh(len(X), W.shape[2], *X.shape[2:], dtype=X.dtype)
    launch(_demix, 4 * W.shape[2] * X.numel(), W, X, Y, M=X.shape[1])
    return Y


def _power(team: Any, W: Any, X: Any, P: Any) -> None:
    share(team)
    x, rows = registers(zero_like(X), (M,)), stack(zero_like(X), (N, M))
    while True:
        b, first, stop = next_task(team, X, BINS_PER_TASK)
        if b >= len(X):
            return
        for f in range(first, stop):
            for n in range(N):
                for m in range(M):
                    rows[n, m] = zero_like(X) + W[b, f, n, m]
            for t in range(0, X.shape[3], width(X)):
                load_frames(x, X, b, f, t)
                for n in range(N):
                    y = rows[n, 0] * x[0]
                    for m in range(1, M):
                        y += rows[n, m] * x[m]
                    put(P, b, n, f, t, abs2(y))


def _real_pass(kernel: Any, matrices: Tensor, X: Tensor, pooled: bool) -> Tensor:
    batch, channels, bins, frames = X.shape
    sources = matrices.shape[2]
    out = fresh(batch, sources, task_count(X) if pooled else bins, frames, dtype=X.dtype.to_real())
    launch(kernel, 4 * sources * X.numel(), matrices, X, out, M=channels, N=sources, POOLED=pooled)
    return out.sum(2, keepdim=True) if pooled else out


def power(W: Tensor, X: Tensor, pooled: bool) -> Tensor:
    return _real_pass(_power, W, X, pooled)


def _quadratic(team: Any, V: Any, X: Any, Q: Any) -> None:
    share(team)
    x, sums = registers(zero_like(X), (M,)), registers(real_zero(X), (N,))
    while True:
        b, first, stop = next_task(team, X, BINS_PER_TASK)
        if b >= len(X):
            return
        for f in range(first, stop):
            for t in range(0, X.shape[3], width(X)):
                load_frames(x, X, b, f, t)
                for n in range(N):
                    sums[n] = real_zero(X)
                for i in range(M):
                    for n in range(N):
                        sums[n] += abs2(x[i]) * V[b, f, n, i, i].real
                    for j in range(i):
                        product = 2.0 * conj(x[i]) * x[j]
                        for n in range(N):
                            sums[n] += real(product * V[b, f, n, i, j])
                for n in range(N):
                    put(Q, b, n, f, t, sums[n])


def quadratic(V: Tensor, X: Tensor, pooled: bool) -> Tensor:
    return _real_pass(_quadratic, V, X, pooled)


def _weighted_demix(team: Any, V: Any, weights: Any, X: Any, Y: Any) -> None:
    share(team)
    x, y, w = registers(zero_like(X), (M,)), registers(zero_like(X), (M,)), registers(real_zero(X), (N,))
    while True:
        b, first, stop = next_task(team, X, BINS_PER_TASK)
        if b >= len(X):
            return
        for f in range(first, stop):
            for t in range(0, X.shape[3], width(X)):
                load_frames(x, X, b, f, t)
                for n in range(N):
                    w[n] = load(weights, (b, n, min(f, weights.shape[2] - 1), t))
                for i in range(M):
                    diagonal = real_zero(X)
                    for n in range(N):
                        diagonal += w[n] * V[b, f, n, i, i].real
                    y[i] = diagonal * x[i]
                    for j in range(i):
                        entry = w[0] * V[b, f, 0, i, j]
                        for n in range(1, N):
                            entry += w[n] * V[b, f, n, i, j]
                        y[i] += entry * x[j]
                        y[j] += conj(entry) * x[i]
                for m in range(M):
                    store(Y, (b, m, f, t), y[m])


def weighted_demix(V: Tensor, weights: Tensor, X: Tensor) -> Tensor:
    Y = fresh(X.shape, dtype=X.dtype)
    launch(_weighted_demix, 4 * V.shape[2] * X.numel(), V, weights, X, Y, M=X.shape[1], N=V.shape[2])
    return Y


def _correlate(team: Any, Y: Any, X: Any, C: Any) -> None:
    share(team)
    sums = registers(zero_like(X), (M,))
    while True:
        b, first, stop = next_task(team, X, BINS_PER_TASK)
        if b >= len(X):
            return
        for f in range(first, stop):
            for n in range(Y.shape[1]):
                for m in range(M):
                    sums[m] = zero_like(X)
                for t in range(0, X.shape[3], width(X)):
                    y = load(Y, (b, n, f, t))
                    for m in range(M):
                        sums[m] += y * conj(load(X, (b, m, f, t)))
                for m in range(M):
                    C[b, f, n, m] = total(sums[m])


def correlate(Y: Tensor, X: Tensor) -> Tensor:
    C = X.new_empty(len(X), X.shape[2], Y.shape[1], X.shape[1])
    launch(_correlate, 4 * Y.shape[1] * X.numel(), Y, X, C, M=X.shape[1])
    return C
