"""The normal equations of linear prediction, with one bin in each lane.

Inner loops index with ``uintp``: Numba's handling of negative indices would cost more than their arithmetic.
"""

from typing import Any

from numba import uintp
from torch import Tensor

from torchbss.kernels import prediction
from torchbss.kernels.cpu.bins import scatter
from torchbss.kernels.cpu.compiler import absent, helper, inlined, launch, per_bin
from torchbss.kernels.cpu.lanes import conj, if_negative, real, real_zero, sqrt, width, zero_like
from torchbss.kernels.cpu.memory import flat, registers, set_lane, stack
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.past import subtract_past
from torchbss.kernels.cpu.threads import share

TILE = 64  # frames at a time, to stay in the first cache
RUN = 5  # complex sums that fit in registers beside their operands
GROUP = 4  # the same, when both factors are complex
MOST_UNKNOWNS = 100  # larger normal equations could overflow a thread's stack

# A constant that ``launch`` replaces.
M = 0


@inlined
def packed(row: int, column: int) -> int:
    """The place of an element in a lower triangle that is stored row by row."""
    return uintp(row * (row + 1) // 2 + column)


@helper
def gather_frames(lanes: Any, signal: Any, first: int, stop: int, start: int) -> None:
    """``signal[m, first:stop, start + t]`` into ``lanes[m, t]``, one bin a lane, with zeros outside the signal."""
    begin, end = max(0, -start), min(lanes.shape[1], signal.shape[2] - start)
    for m in range(len(signal)):
        for lane in range(width(lanes)):
            row = signal[m, min(first + lane, stop - 1, signal.shape[1] - 1)]
            for t in range(begin):
                set_lane(lanes, (m, t), lane, 0.0)
            for t in range(begin, end):
                set_lane(lanes, (m, t), lane, row[uintp(start + t)])
            for t in range(end, lanes.shape[1]):
                set_lane(lanes, (m, t), lane, 0.0)


@inlined
def add_run(A: Any, x: Any, w: Any, pair: tuple, i: int, count: int, delay: int, run: int) -> None:
    """Adds ``run`` elements of one diagonal of ``A``. They share their products, and differ in the weights' lag."""
    m, n, gap, channels = pair
    sums, now = registers(zero_like(x), (run,)), x.shape[1] - TILE
    for r in range(run):
        sums[r] = zero_like(x)
    for t in range(count):
        product = x[m, uintp(now + t)] * conj(x[n, uintp(now + t - gap)])
        for r in range(run):
            sums[r] += w[0, uintp(delay + i + t + r)] * product
    for r in range(run):
        A[packed((i + r + gap) * channels + n, (i + r) * channels + m)] += sums[r]


@inlined
def add_normal_matrix(A: Any, x: Any, w: Any, count: int, taps: int, delay: int) -> None:
    channels = len(x)
    for gap in range(taps):
        for n in range(channels):
            for m in range(channels if gap else n + 1):
                pair = (m, n, gap, channels)
                for i in range(0, taps - gap, RUN):
                    left = taps - gap - i  # each branch gets a loop of constant length
                    if left == 1:
                        add_run(A, x, w, pair, i, count, delay, 1)
                    elif left == 2:
                        add_run(A, x, w, pair, i, count, delay, 2)
                    elif left == 3:
                        add_run(A, x, w, pair, i, count, delay, 3)
                    elif left == 4:
                        add_run(A, x, w, pair, i, count, delay, 4)
                    else:
                        add_run(A, x, w, pair, i, count, delay, RUN)


@inlined
def add_right_sides(G: Any, x: Any, target: Any, count: int, delay: int) -> None:
    group, now = min(M, GROUP), x.shape[1] - TILE
    sums = registers(zero_like(x), (group,))
    for first in range(0, M, group):
        for k in range(len(G)):
            i, m = divmod(k, M)
            for c in range(group):
                sums[c] = zero_like(x)
            for t in range(count):
                u = conj(x[uintp(m), uintp(now + t - delay - i)])
                for c in range(group):
                    sums[c] += u * target[uintp(min(first + c, M - 1)), uintp(t)]
            for c in range(group):
                if first + c < M:
                    G[k, first + c] += sums[c]


@helper
def cholesky_solve(A: Any, G: Any, loading: float, quiet: float) -> None:
    """Overwrites ``G`` with ``A^-1 G``, and ``A`` with its factor, whose diagonal is stored as reciprocals."""
    size, channels = G.shape
    for i in range(size):
        row = A[packed(i, 0) :]
        least = loading * real(row[i]) + quiet
        for j in range(i + 1):
            other, value = A[packed(j, 0) :], row[j]
            for k in range(j):
                value -= row[k] * conj(other[k])
            if j < i:
                row[j] = value * real(other[j])
            else:  # rounding can push a pivot under zero
                row[i] = zero_like(A) + 1.0 / sqrt(if_negative(real(value), least, real(value) + least))
        for c in range(channels):
            value = G[i, c]
            for k in range(i):
                value -= row[k] * G[k, c]
            G[i, c] = value * real(row[i])
    for i in range(size - 1, -1, -1):
        row = A[packed(i, 0) :]
        for c in range(channels):
            G[i, c] *= real(row[i])
            for k in range(i):
                G[k, c] -= conj(row[k]) * G[i, c]


def _regress_on_past(team: Any, targets: Any, X: Any, weights: Any, out: Any, settings: tuple) -> None:
    """A task is one vector of bins."""
    share(team)
    taps, delay, loading, quiet = settings
    zero, size, reach, frames = zero_like(X), M * taps, delay + taps - 1, X.shape[3]
    A, G, target = stack(zero, (size * (size + 1) // 2,)), stack(zero, (size, M)), stack(zero, (M, TILE))
    x, w = stack(zero, (M, reach + TILE)), stack(real_zero(X), (1, TILE + reach))
    while True:
        b, first, stop = next_task(team, X, width(X))
        if b >= len(X):
            return
        for k in range(len(A)):
            A[k] = zero
        for k in range(size):
            for c in range(M):
                G[k, c] = zero
        for start in range(0, frames, TILE):
            gather_frames(x, X[b], first, stop, start - reach)
            gather_frames(w, weights[b], first, stop, start)
            if len(targets):
                gather_frames(target, targets[b], first, stop, start)
            else:
                for c in range(M):
                    for t in range(TILE):
                        target[c, t] = w[0, t] * x[c, uintp(reach + t)]
            add_normal_matrix(A, x, w, min(TILE, frames - start), taps, delay)
            add_right_sides(G, x, target, min(TILE, frames - start), delay)
        cholesky_solve(A, G, loading, quiet)
        scatter(flat(G), out[b], first, stop)


def regress_on_past(target: Tensor | None, X: Tensor, weights: Tensor, taps: int, delay: int, loading: float) -> Tensor:
    batch, channels, bins, _ = X.shape
    if channels * max(taps, delay) > MOST_UNKNOWNS:
        return prediction.regress_on_past(target, X, weights, taps, delay, loading)
    G, settings = X.new_empty(batch, bins, taps, channels, channels), (taps, delay, float(loading), prediction.QUIET)
    targets = absent(X.dtype, 4) if target is None else target
    launch(_regress_on_past, X.numel() * channels * taps**2, targets, X, weights, per_bin(G), settings, M=channels)
    return G


def prediction_error(X: Tensor, weights: Tensor, taps: int, delay: int, loading: float) -> Tensor:
    return subtract_past(X, regress_on_past(None, X, weights, taps, delay, loading), X, delay)
