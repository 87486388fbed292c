"""Schur's recursion a lag at a time, with the later lags in the lanes. A task is one system."""

import math
from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import helper, launch
from torchbss.kernels.cpu.lanes import width, zero_like
from torchbss.kernels.cpu.memory import load, stack, store
from torchbss.kernels.cpu.threads import claim, share
from torchbss.kernels.toeplitz import LOADING


@helper
def factorise(A: Any) -> None:
    """Overwrites the lower triangle with its Cholesky factor."""
    for i in range(len(A)):
        for j in range(i + 1):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] = math.sqrt(A[i, j]) if i == j else A[i, j] / A[j, j]


@helper
def whiten_rows(columns: Any, factor: Any, first: int, stop: int) -> None:
    for j in range(len(factor)):
        scale = 1 / factor[j, j]
        for row in range(first, stop, width(columns)):
            value = load(columns, (j, row))
            for k in range(j):
                value -= load(columns, (k, row)) * factor[j, k]
            store(columns, (j, row), value * scale)


@helper
def solve_top(found: Any, backward: Any, columns: Any, first: int) -> None:
    """``found[k]`` solves the triangle at the top of ``backward`` for the top of ``columns[k]``."""
    for k in range(len(columns)):
        for i in range(len(backward)):
            found[k, i] = columns[k, first + i]
            for j in range(i):
                found[k, i] -= backward[j, i] * found[k, j]
            found[k, i] /= backward[i, i]


def _explained_power(team: Any, backwards: Any, forwards: Any, rests: Any, scratch: Any, out: Any) -> None:
    """All are ``[system, column, row]``. Each step takes a lag from the end of ``backward``, and the others' top."""
    share(team)
    n, rows = backwards.shape[1:]
    old = stack(zero_like(out), (2, n))
    while True:
        b = claim(team)
        if b >= len(out):
            return
        backward, forward, rest = backwards[b], forwards[b], rests[b]
        reflection, left, right, fit = (
            scratch[b, :n],
            scratch[b, n : 2 * n],
            scratch[b, 2 * n : 3 * n],
            scratch[b, 3 * n :],
        )
        for i in range(n):
            backward[i, i] += LOADING
            for j in range(n):
                left[j, i] = backward[i, j]
        factorise(left)
        whiten_rows(backward, left, 0, rows)
        for j in range(n):
            for row in range(rows):
                forward[j, row] = backward[j, row]
        for first in range(0, rows, n):
            solve_top(fit, backward, rest, first)
            for k in range(len(rest)):
                for i in range(n):
                    out[b, k] += fit[k, i] * fit[k, i]
                for row in range(0, rows - first, width(out)):
                    value = load(rest, (k, first + row))
                    for j in range(n):
                        value -= load(backward, (j, row)) * fit[k, j]
                    store(rest, (k, first + row), value)
            if first + n == rows:
                break
            solve_top(reflection, backward, forward, first + n)
            for row in range(0, rows - first - n, width(out)):
                for j in range(n):
                    old[0, j], old[1, j] = load(forward, (j, first + n + row)), load(backward, (j, row))
                for j in range(n):
                    ahead, behind = old[0, j], old[1, j]
                    for k in range(n):
                        ahead, behind = ahead - old[1, k] * reflection[j, k], behind - old[0, k] * reflection[k, j]
                    store(forward, (j, first + n + row), ahead)
                    store(backward, (j, row), behind)
            for i in range(n):
                for j in range(n):
                    left[i, j] = right[i, j] = i == j
                    for k in range(n):
                        left[i, j] -= reflection[i, k] * reflection[j, k]
                        right[i, j] -= reflection[k, i] * reflection[k, j]
            factorise(left)
            factorise(right)
            whiten_rows(forward, left, first + n, rows)
            whiten_rows(backward, right, 0, rows - first - n)


def explained_power(among: Tensor, against: Tensor) -> Tensor:
    n, outputs = against.shape[-2:]
    backward, rest = (own.reshape(-1, n * own.shape[-3], own.shape[-1]).mT for own in (among, against))
    backward, forward, rest = (own.new_empty(own.shape).copy_(own) for own in (backward, backward, rest))
    scratch, out = rest.new_empty(len(rest), 3 * n + outputs, n), rest.new_zeros(len(rest), outputs)
    launch(_explained_power, rest.numel() * rest.shape[2], backward, forward, rest, scratch, out)
    return out.view(*against.shape[:-3], outputs)
