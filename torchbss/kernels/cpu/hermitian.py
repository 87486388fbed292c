"""Hermitian matrices with one bin in each lane, for the kernels of spatial mixture models.

One is packed into as many reals: real parts on and below the diagonal, imaginary parts above it. The trace of a
product is then a dot product, once either factor counts twice off its diagonal.
"""

from typing import Any

from torchbss.kernels.cpu.compiler import inlined
from torchbss.kernels.cpu.lanes import abs2, conj, real, real_zero, zero_like
from torchbss.kernels.cpu.memory import registers
from torchbss.kernels.rules import TINY

TILE = 8  # frames whose matrices are held at a time

# A constant that ``launch`` replaces.
M = 0


@inlined
def invert(A: Any, pivots: Any) -> None:
    """Replaces a positive definite matrix's lower triangle by its inverse's, by Goodnight's sweeps."""
    for k in range(M):
        pivots[k] = abs(real(A[k, k])) + TINY
        reciprocal = 1.0 / pivots[k]
        for i in range(M):
            if i != k:
                factor = (A[i, k] if i > k else conj(A[k, i])) * reciprocal
                for j in range(i + 1):
                    if j != k:
                        A[i, j] -= factor * (A[k, j] if k > j else conj(A[j, k]))
        for i in range(M):
            A[max(i, k), min(i, k)] *= reciprocal
        A[k, k] = zero_like(A) - reciprocal
    for i in range(M):
        for j in range(i + 1):
            A[i, j] = -A[i, j]


@inlined
def pack(packed: Any, v: int, A: Any, scale: Any, off_diagonal: float) -> None:
    for i in range(M):
        packed[v, i * M + i] = real(A[i, i]) * scale
        for j in range(i):
            value = A[i, j] * (scale * off_diagonal)
            packed[v, i * M + j], packed[v, j * M + i] = real(value), real(value * -1j)


@inlined
def pack_outer(packed: Any, v: int, x: Any) -> None:
    for i in range(M):
        packed[v, i * M + i] = abs2(x[i])
        for j in range(i):
            value = x[i] * conj(x[j])
            packed[v, i * M + j], packed[v, j * M + i] = real(value), real(value * -1j)


@inlined
def unpack(out: Any, packed: Any) -> None:
    for n in range(len(out)):
        for i in range(M):
            out[n, i, i] = zero_like(out) + packed[n, i * M + i]
            for j in range(i):
                out[n, i, j] = packed[n, i * M + j] + 1j * packed[n, j * M + i]
                out[n, j, i] = conj(out[n, i, j])


@inlined
def traces(out: Any, doubled: Any, packed: Any) -> None:
    """``out[v, n] = tr(doubled_n packed_v)``."""
    sums = registers(real_zero(out), (TILE,))
    for n in range(len(doubled)):
        for v in range(TILE):
            sums[v] = real_zero(out)
        for k in range(M * M):
            for v in range(TILE):
                sums[v] += doubled[n, k] * packed[v, k]
        for v in range(TILE):
            out[v, n] = sums[v]


@inlined
def add_weighted(sums: Any, weights: Any, packed: Any) -> None:
    """``sums_n += sum_v weights[v, n] packed_v``."""
    held = registers(real_zero(sums), (TILE,))
    for n in range(len(sums)):
        for v in range(TILE):
            held[v] = weights[v, n]
        for k in range(M * M):
            total = sums[n, k]
            for v in range(TILE):
                total += held[v] * packed[v, k]
            sums[n, k] = total
