""":func:`torchbss.kernels.beamforming.souden`, with one bin in each lane."""

from typing import Any

from torch import Tensor

from torchbss.kernels.beamforming import LOADING, SILENT, SMALL
from torchbss.kernels.cpu.bins import gather, next_bins, scatter
from torchbss.kernels.cpu.compiler import launch, per_bin
from torchbss.kernels.cpu.lanes import conj, if_negative, real, real_zero, zero_like
from torchbss.kernels.cpu.matrices import solve
from torchbss.kernels.cpu.memory import flat, stack
from torchbss.kernels.cpu.threads import share


def _souden(team: Any, sums: Any, picks: Any, out: Any, N: int, M: int) -> None:
    share(team)
    zero = zero_like(out)
    V, rest, columns, rows = stack(zero, (N + 1, M, M)), stack(zero, (M, M)), stack(zero, (M, M)), stack(zero, (N, M))
    while True:
        b, f, stop = next_bins(team, out)
        if b >= len(out):
            return
        gather(flat(V), sums[b], f, stop)
        size = real_zero(out)
        for i in range(M):
            size += real(V[N, i, i])
        scale = 1.0 / if_negative(SILENT - size, size, real_zero(out) + 1.0)
        for n in range(N):
            for i in range(M):
                for j in range(M):
                    columns[j, i] = V[n, i, j] * scale
                    rest[i, j] = V[N, i, j] * scale - columns[j, i] + (LOADING if i == j else 0.0)
            solve(rest, columns)
            trace = real_zero(out)
            for i in range(M):
                trace += real(columns[i, i])
            for i in range(M):
                w = zero
                for j in range(M):
                    w += columns[j, i] * picks[b, j]
                rows[n, i] = conj(w) / (abs(trace) + SMALL)
        scatter(flat(rows), out[b], f, stop)


def souden(sums: Tensor, pick: Tensor) -> Tensor:
    batch, bins, matrices, channels, _ = sums.shape
    out = sums.new_empty(batch, bins, matrices - 1, channels)
    launch(_souden, 16 * channels * sums.numel(), per_bin(sums), pick, per_bin(out), matrices - 1, channels)
    return out
