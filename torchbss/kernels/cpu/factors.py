"""Passes of a non-negative matrix factorisation, with consecutive frames in the lanes.

They work on a block of bins and a tile of frames at a time. Powers are ``[bin, vector, channel]``, and activations
``[vector, source, component]``.
"""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import absent, inlined, launch
from torchbss.kernels.cpu.lanes import VECTOR_BITS, keep_rolled, real_zero, width, zero_like
from torchbss.kernels.cpu.memory import flat, load, registers, stack, store, total
from torchbss.kernels.cpu.passes import next_task, task_count
from torchbss.kernels.cpu.threads import share
from torchbss.kernels.reference import FLOOR, ratio

BINS_PER_TASK = 128
TILE = 2048 // VECTOR_BITS  # vectors of frames, whose activations stay in the first cache for a block of bins
WEIGHTS, BASIS, ACTIVATIONS, GAINS = range(4)

# Constants that ``launch`` replaces.
M = N = K = GROUP = 0
MIXED = HEAVY_TAILED = False


def factor_constants(channels: int, activations: Tensor, gains: Tensor | None, tail: float) -> dict[str, Any]:
    """A group of components has its sums in registers together."""
    sources, components = activations.shape[1:3]
    group = max(size for size in range(1, 6) if components % size == 0)
    return {
        "M": channels,
        "N": sources,
        "K": components,
        "GROUP": group,
        "MIXED": gains is not None,
        "HEAVY_TAILED": tail > 0,
    }


@inlined
def clear(lanes: Any) -> None:
    for i in range(len(lanes)):
        lanes[i] = zero_like(lanes)


@inlined
def variances(S: Any, basis: Any, f: int, H: Any, count: int) -> None:
    row = registers(real_zero(S), (K,))
    for n in range(N):
        for k in range(K):
            row[k] = real_zero(S) + basis[n, f, k]
        for v in range(count):
            keep_rolled()
            value = row[0] * H[v, n, 0]
            for k in range(1, K):
                value += row[k] * H[v, n, k]
            S[v, n] = value


@inlined
def reciprocals(power: Any, S: Any, v: int, m: int, gains: Any, tail: float) -> tuple[Any, Any]:
    """A channel's weight, and one over its variance."""
    R = real_zero(S) + FLOOR
    if MIXED:
        for n in range(N):
            R += S[v, n] * gains[n, m]
    else:
        R += S[v, m]
    lower = 1.0 / R
    return 1.0 / (R + tail * (power - R)) if HEAVY_TAILED else lower, lower


@inlined
def find_terms(terms: Any, P: Any, S: Any, gains: Any, tail: float, count: int, to_sources: bool) -> None:
    """What a numerator and a denominator sum, ``[vector, 2, channel]`` or mixed back to the sources."""
    upper, lower = registers(real_zero(S), (M,)), registers(real_zero(S), (M,))
    for v in range(count):
        keep_rolled()
        for m in range(M):
            weight, lower[m] = reciprocals(P[v, m], S, v, m, gains, tail)
            upper[m] = P[v, m] * weight * lower[m]
        if MIXED and to_sources:
            for n in range(N):
                above, below = upper[0] * gains[n, 0], lower[0] * gains[n, 0]
                for m in range(1, M):
                    above, below = above + upper[m] * gains[n, m], below + lower[m] * gains[n, m]
                terms[v, 0, n], terms[v, 1, n] = above, below
        else:
            for m in range(M):
                terms[v, 0, m], terms[v, 1, m] = upper[m], lower[m]


@inlined
def add_basis_sums(sums: Any, terms: Any, H: Any, count: int) -> None:
    upper, lower = registers(real_zero(H), (GROUP,)), registers(real_zero(H), (GROUP,))
    for n in range(N):
        for first in range(0, K, GROUP):
            for k in range(GROUP):
                upper[k], lower[k] = sums[0, n, first + k], sums[1, n, first + k]
            for v in range(count):
                keep_rolled()
                for k in range(GROUP):
                    upper[k] += terms[v, 0, n] * H[v, n, first + k]
                    lower[k] += terms[v, 1, n] * H[v, n, first + k]
            for k in range(GROUP):
                sums[0, n, first + k], sums[1, n, first + k] = upper[k], lower[k]


@inlined
def add_activation_sums(sums: Any, terms: Any, basis: Any, first_bin: int, bins: int, count: int) -> None:
    upper, lower = registers(real_zero(sums), (GROUP,)), registers(real_zero(sums), (GROUP,))
    for v in range(count):
        keep_rolled()
        for n in range(N):
            for first in range(0, K, GROUP):
                for k in range(GROUP):
                    upper[k], lower[k] = sums[v, 0, n, first + k], sums[v, 1, n, first + k]
                for i in range(bins):
                    keep_rolled()
                    for k in range(GROUP):
                        upper[k] += terms[i, v, 0, n] * basis[n, first_bin + i, first + k]
                        lower[k] += terms[i, v, 1, n] * basis[n, first_bin + i, first + k]
                for k in range(GROUP):
                    sums[v, 0, n, first + k], sums[v, 1, n, first + k] = upper[k], lower[k]


@inlined
def add_gain_sums(sums: Any, terms: Any, S: Any, count: int) -> None:
    own = registers(real_zero(S), (M,))
    for side in range(2):
        for n in range(N):
            for m in range(M):
                own[m] = sums[side, n, m]
            for v in range(count):
                keep_rolled()
                for m in range(M):
                    own[m] += terms[v, side, m] * S[v, n]
            for m in range(M):
                sums[side, n, m] = own[m]


@inlined
def tile_pass(wanted: int, P: Any, factors: tuple, tail: float, place: tuple, scratch: tuple, sums: Any) -> None:
    """Turns a tile of ``P`` into weights, or adds to the ``sums``, ``[bin or vector, 2, source, K or M]``."""
    (basis, H, gains), (first, bins, start, count), (S, terms) = factors, place, scratch
    for i in range(bins):
        variances(S, basis, first + i, H, count)
        power = P[i, start:]
        if wanted == WEIGHTS:
            for v in range(count):
                keep_rolled()
                for m in range(M):
                    power[v, m] = reciprocals(power[v, m], S, v, m, gains, tail)[0]
            continue
        own = terms[i if wanted == ACTIVATIONS else 0]
        find_terms(own, power, S, gains, tail, count, wanted != GAINS)
        if wanted == BASIS:
            add_basis_sums(sums[i], own, H, count)
        elif MIXED and wanted == GAINS:
            add_gain_sums(sums[0], own, S, count)
    if wanted == ACTIVATIONS:
        add_activation_sums(sums, terms, basis, first, bins, count)


def _nmf(team: Any, P: Any, basis: Any, activations: Any, gains: Any, tail: float, wanted: int, out: Any) -> None:
    """``out[b]`` gets an item's weights or numerators, and ``out[len(P) + b]`` its denominators."""
    share(team)
    zero, batch, block = real_zero(P), len(P), width(P)
    power, H = stack(zero, (block, TILE, M)), stack(zero, (TILE, N, K))
    scratch = stack(zero, (TILE, N)), stack(zero, (block, TILE, 2, max(N, M)))
    sums = stack(zero, (max(block, TILE), 2, N, max(K, M)))
    while True:
        b, task_first, task_stop = next_task(team, P, BINS_PER_TASK)
        if b >= batch:
            return
        rows = task_first // BINS_PER_TASK * K
        for first in range(task_first, task_stop, block):
            bins = min(block, task_stop - first)
            clear(flat(sums))
            for start in range(0, P.shape[3], TILE * block):
                count = min(TILE, (P.shape[3] - start + block - 1) // block)
                for v in range(count):
                    keep_rolled()
                    t = start + v * block
                    for i in range(bins * M):
                        power[i // M, v, i % M] = load(P, (b, i % M, first + i // M, t))
                    for i in range(N * K):
                        H[v, i // K, i % K] = load(activations, (b, i // K, i % K, t))
                tile_pass(wanted, power, (basis[b], H, gains[b]), tail, (first, bins, 0, count), scratch, sums)
                for v in range(count):
                    keep_rolled()
                    t = start + v * block
                    if wanted == WEIGHTS:
                        for i in range(bins * M):
                            store(out, (b, i % M, first + i // M, t), power[i // M, v, i % M])
                    elif wanted == ACTIVATIONS:
                        for i in range(2 * N * K):
                            side, n, k = i // (N * K), i // K % N, i % K
                            place = side * batch + b, n, rows + k, t
                            store(out, place, load(out, place) + sums[v, side, n, k])
                            sums[v, side, n, k] = zero
            if wanted in (BASIS, GAINS):
                for i in range(bins):
                    for j in range(2 * N):
                        for k in range(out.shape[3]):
                            out[j // N * batch + b, j % N, first + i, k] = total(sums[i, j // N, j % N, k])


def nmf(P: Tensor, basis: Tensor, activations: Tensor, gains: Tensor | None, tail: float, wanted: str) -> Tensor:
    (batch, channels, bins, frames), (sources, components) = P.shape, activations.shape[1:3]
    kind = ("weights", "basis", "activations", "gains").index(wanted)
    if kind == WEIGHTS:
        out = P.new_empty(P.shape)
    elif kind == ACTIVATIONS:
        out = P.new_zeros(2 * batch, sources, task_count(P, BINS_PER_TASK) * components, frames)
    else:
        out = P.new_empty(2 * batch, sources, bins, components if kind == BASIS else channels)
    arguments = (P, basis, activations, absent(P.dtype, 3) if gains is None else gains, float(tail), kind, out)
    launch(_nmf, 4 * components * P.numel(), *arguments, **factor_constants(channels, activations, gains, tail))
    if kind == WEIGHTS:
        return out
    if kind == ACTIVATIONS:
        return ratio(out.view(2, batch, sources, -1, components, frames).sum(3))
    sums = out.view(2, batch, *out.shape[1:])
    return ratio(sums if kind == BASIS else sums.sum(3))
