"""Two ways to keep a signal for many passes, as lanes ``[bin, vector, entry]``, each with its three steps.

``split`` stores it, ``hear`` finds a bin's output power, and ``accumulate`` adds a tile to its weighted covariances.
"""

from typing import Any

from torchbss.kernels.cpu.compiler import inlined
from torchbss.kernels.cpu.lanes import abs2, conj, imaginary, keep_rolled, real, real_zero, width, zero_like
from torchbss.kernels.cpu.memory import get_lane, load, prefetch, registers, set_lane, total

M = 0  # ``launch`` replaces it


@inlined
def split_channels(x: Any, X: Any, first: int, stop: int) -> None:
    """An entry is a channel, with its real and imaginary parts apart."""
    for f in range(first, stop):
        for v in range(x.shape[1]):
            for m in range(M):
                x[f, v, m] = load(X, (m, f, v * width(X)))


@inlined
def hear_channels(power: Any, W: Any, x: Any, adds: bool) -> None:
    row = registers(zero_like(x), (M,))
    for n in range(M):
        for m in range(M):
            row[m] = zero_like(x) + W[n * M + m]
        for v in range(len(x)):
            keep_rolled()
            prefetch(x, (v + width(x) * len(x), n))  # of the next block of bins
            y = row[0] * x[v, 0]
            for m in range(1, M):
                y += row[m] * x[v, m]
            power[v, n] = power[v, n] + abs2(y) if adds else abs2(y)


@inlined
def split_products(x: Any, X: Any, first: int, stop: int) -> None:
    """The entries are ``x x^H``: real parts in the lower triangle, and imaginary ones in the upper.

    Few channels then take half the arithmetic. Power loses 70 dB of range, so it serves only for sums over bins.
    """
    own = registers(zero_like(X), (M,))
    for f in range(first, stop):
        for v in range(x.shape[1]):
            for i in range(M):
                own[i] = load(X, (i, f, v * width(X)))
                x[f, v, i * M + i] = abs2(own[i])
                for j in range(i):
                    product = own[i] * conj(own[j])
                    x[f, v, i * M + j], x[f, v, j * M + i] = real(product), imaginary(product)


@inlined
def hear_products(power: Any, W: Any, x: Any, adds: bool) -> None:
    form = registers(real_zero(x), (M * M,))
    for n in range(M):
        for i in range(M):
            for j in range(i + 1):
                product = W[n * M + i] * W[n * M + j].conjugate()
                form[j * M + i] = real_zero(x) - (product.imag + product.imag)
                form[i * M + j] = real_zero(x) + (product.real + product.real if j < i else product.real)
        for v in range(len(x)):
            keep_rolled()
            for line in range((M + 1) // 2):
                prefetch(x, (v + width(x) * len(x), n * M + 2 * line))
            value = form[0] * x[v, 0]
            for i in range(1, M * M):
                value += form[i] * x[v, i]
            power[v, n] += value


@inlined
def accumulate_products(V: Any, lane: int, x: Any, weights: Any, count: int) -> None:
    rows = 2 if M == 2 else 1  # so that enough sums are under way
    sums = registers(real_zero(x), (rows, M * M))
    for first in range(0, M, rows):
        for n in range(rows):
            for i in range(M * M):
                sums[n, i] = real_zero(x)
        for v in range(count):
            keep_rolled()
            for n in range(rows):
                for i in range(M * M):
                    sums[n, i] += weights[v, first + n] * x[v, i]
        for n in range(rows):
            for i in range(M):
                for j in range(i + 1):
                    entry = complex(total(sums[n, i * M + j]), total(sums[n, j * M + i] if j < i else real_zero(x)))
                    set_lane(V, (first + n, i, j), lane, get_lane(V, (first + n, i, j), lane) + entry)
