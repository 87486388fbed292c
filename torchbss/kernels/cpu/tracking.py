""":func:`torchbss.kernels.tracking.track` as a Numba kernel. A task is one vector of bins."""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import array, launch
from torchbss.kernels.cpu.lanes import conj, real, real_zero, width, zero_like
from torchbss.kernels.cpu.matrices import solve, steering_step, unit_rows
from torchbss.kernels.cpu.memory import load, stack, store
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.threads import share
from torchbss.kernels.rules import LOADING

# A constant that ``launch`` replaces.
M = 0


def _track(team: Any, X: Any, arrays: tuple) -> None:
    share(team)
    scale, weights, old_W, old_V, penalty, amounts, reference, Y, new_W, new_V = arrays
    zero = zero_like(X)
    x, gains, V = stack(zero, (M,)), stack(zero, (1, M)), stack(zero, (M, M, M))
    W, transposed, no_pull = stack(zero, (M, M)), stack(zero, (M, M)), stack(zero, (M, M))
    while True:
        b, f, _ = next_task(team, X, width(X))
        if b >= len(X):
            return
        rate, loading, price = amounts[b, 0, 0], amounts[b, 1, 0], amounts[b, 2, 0]
        for m in range(M):
            x[m] = load(X, (b, m, f))
        for n in range(M):
            weight, size = weights[b, n, 0] * load(scale, (b, 0, f)), real_zero(X)
            for i in range(M):
                W[n, i], no_pull[n, i] = load(old_W, (b, n, i, f)), zero
                for j in range(M):
                    old = load(old_V, (b, n, i, j, f))
                    V[n, i, j] = old + rate * (weight * x[i] * conj(x[j]) - old)
                    store(new_V, (b, n, i, j, f), V[n, i, j])
                size += real(V[n, i, i]) * (1 / M)
            for i in range(M):
                V[n, i, i] += size * loading + LOADING
                for j in range(M if price > 0 else 0):
                    V[n, i, j] += size * price * load(penalty, (n, i, j, f))
        for k in range(M if rate > 0 else 0):
            steering_step(W, V, no_pull, k)
        for n in range(M):
            for m in range(M):
                transposed[m, n] = W[n, m]
                store(new_W, (b, n, m, f), W[n, m])
        unit_rows(gains, reference[b, 0, 0])
        solve(transposed, gains)
        for n in range(M):
            y = zero
            for m in range(M):
                y += W[n, m] * x[m]
            store(Y, (b, n, f), gains[0, n] * y)


def track(
    x: Tensor, scale: Tensor, weights: Tensor, W: Tensor, V: Tensor, penalty: Tensor, amounts: Tensor, reference: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    results = x.new_empty(x.shape), W.new_empty(W.shape), V.new_empty(V.shape)
    arrays = tuple(map(array, (scale, weights, W, V, penalty, amounts, reference, *results)))
    launch(_track, 4 * V.numel(), x, arrays, M=x.shape[1])
    return results
