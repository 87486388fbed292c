"""The update rules of :mod:`torchbss.kernels.rules` on tiles with the axes ``(i, j, n, bin, lane)``.

``V[i, j, n]`` is row n's covariance. ``W[0, j, n]`` and ``h[0, j, n]`` hold row n along j, and are zero in the padding.
A packed Hermitian matrix is one real matrix: real parts on and below the diagonal, imaginary parts above.
"""

import triton
import triton.language as tl

from torchbss.kernels import rules
from torchbss.kernels.cuda.pairs import (
    TINY,
    Pair,
    abs2,
    conj,
    dot,
    load_real,
    minus_product,
    pick,
    plus_product,
    plus_scaled,
    product,
    scaled,
    select,
)

EIGENVALUE_GAP = tl.constexpr(rules.EIGENVALUE_GAP)


@triton.jit
def axes(P: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    index = tl.arange(0, P)
    return index[:, None, None, None, None], index[None, :, None, None, None], index[None, None, :, None, None]


@triton.jit
def own_bins(count: tl.tensor, BINS: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's bins, counted through the batch; its lanes; and who stores. Spare threads repeat the last bin."""
    lane = tl.arange(0, LANES)[None, None, None, None, :]
    place = tl.program_id(0).to(tl.int64) * BINS + tl.arange(0, BINS)[None, None, None, :, None] + lane // LANES
    return tl.minimum(place, count - 1), lane, (place < count) & (lane == 0)


@triton.jit
def transposed(z: Pair) -> Pair:
    return tl.permute(z[0], (1, 0, 2, 3, 4)), tl.permute(z[1], (1, 0, 2, 3, 4))


@triton.jit
def packed_product(x: Pair, y: Pair, lower: tl.tensor) -> tl.tensor:
    """``x y^H``, for x along i and its real multiple y along j."""
    return tl.where(lower, x[0], x[1]) * y[0] + tl.where(lower, x[1], -x[0]) * y[1]


@triton.jit
def load_packed(array: tl.tensor, first: tl.tensor, mask: tl.tensor, M: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    i, j, _ = axes(P)
    return load_real(array, 2 * (first + i * M + j) + (i < j), mask)


@triton.jit
def unpacked(H: tl.tensor) -> Pair:
    i, j, _ = axes(H.shape[0])
    mirror = tl.permute(H, (1, 0, 2, 3, 4))
    return tl.where(i >= j, H, mirror), tl.where(i < j, H, tl.where(i > j, -mirror, 0.0))


@triton.jit
def times(row: Pair, V: Pair) -> Pair:
    """``row @ V_n`` for every n."""
    # A row that all n share is spelt out first, or its transpose would forget which thread holds which n.
    shape: tl.constexpr = (1, V[0].shape[1], V[0].shape[2], V[0].shape[3], V[0].shape[4])
    return dot(transposed((row[0].broadcast_to(shape), row[1].broadcast_to(shape))), V, 0)


@triton.jit
def positive(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) + TINY


@triton.jit
def eliminate(W: Pair, B: Pair, M: tl.constexpr) -> tuple[Pair, tl.tensor]:
    """Gauss-Jordan with partial pivoting. No row moves: row n of the result is row ``place[n]`` of ``W^-1 B``."""
    _, j, n = axes(W[0].shape[1])
    place = tl.full(tl.sum(W[0], 1, keep_dims=True).shape, -1, tl.int32)
    for k in range(M):
        column = pick(W, j == k, 1)
        size = tl.where((place < 0) & (n < M), tl.abs(column[0]) + tl.abs(column[1]), -1.0)
        best = n == tl.min(tl.where(size < tl.max(size, 2, keep_dims=True), M, n), 2, keep_dims=True)
        unit = scaled(conj(column), 1 / size)  # its square can neither overflow nor vanish
        reciprocal = scaled(unit, 1 / (size * abs2(unit)))
        row, right = pick(product(W, reciprocal), best, 2), pick(product(B, reciprocal), best, 2)
        W, B = select(best, row, minus_product(W, column, row)), select(best, right, minus_product(B, column, right))
        place = tl.where(best, k, place)
    return B, place


@triton.jit
def mixing_vector(W: Pair, k: tl.tensor, M: tl.constexpr) -> Pair:
    """Column k of ``W^-1``, along j."""
    _, j, n = axes(W[0].shape[1])
    zero = tl.zeros_like(tl.sum(W[0], 1, keep_dims=True))
    column, place = eliminate(W, (tl.where(n == k, 1.0, zero), zero), M)
    return pick(column, place == j, 2)


@triton.jit
def entry_sum(H: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(H, 0, keep_dims=True), 1, keep_dims=True)


@triton.jit
def trace(H: tl.tensor) -> tl.tensor:
    i, j, _ = axes(H.shape[0])
    return entry_sum(tl.where(i == j, H, 0.0))


@triton.jit
def swept(H: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Packed ``V_n^-1`` and ``log det V_n``, by the sweep operator, which keeps them Hermitian and needs no room."""
    i, j, _ = axes(H.shape[0])
    volume = tl.zeros_like(trace(H))
    for k in range(M):
        row = pick(unpacked(H), i == k, 0)
        pivot = positive(pick(row, j == k, 1)[0])
        column, volume = (tl.where(j == k, -1.0, row[0]), -row[1]), volume + tl.log(pivot)
        H = tl.where((i == k) | (j == k), 0.0, H)
        H -= packed_product(transposed(scaled(column, 1 / pivot)), column, i >= j)
    return -H, volume


@triton.jit
def inverted(H: tl.tensor, M: tl.constexpr) -> Pair:
    return unpacked(swept(H, M)[0])


@triton.jit
def gradient(W: Pair, V: Pair, h: Pair, step: tl.tensor, M: tl.constexpr, EXPONENT: tl.constexpr) -> Pair:
    _, _, n = axes(W[0].shape[1])
    rows = times(W, V)
    if h is not None:
        rows = plus_scaled(rows, h, -1.0)
    GW, size = (tl.zeros_like(W[0]), tl.zeros_like(W[0])), tl.zeros_like(tl.sum(W[0], 1, keep_dims=True))
    for k in range(M):
        w = pick(W, n == k, 2)
        g = dot(rows, conj(w), 1)
        GW, size = plus_product(GW, g, w), size + tl.sqrt(abs2(g))
    if EXPONENT is None:
        W = plus_scaled(scaled(W, 1 + step), GW, -step)
    else:
        d = tl.sum(size, 2, keep_dims=True) / M + TINY
        c = 1 / d if EXPONENT == 1 else tl.exp2(-EXPONENT * tl.log2(d))
        W = scaled(plus_scaled(scaled(W, 1 + step), GW, -step / d), c)
    return W


@triton.jit
def steering_terms(W: Pair, V: Pair, own: tl.tensor) -> tuple[Pair, Pair, tl.tensor, Pair]:
    """The steering row w, and for every n: ``V_n w^H``, ``w V_n w^H`` and ``w_n V_n w^H``."""
    w = pick(W, own, 2)
    Vw = conj(times(w, V))
    return w, Vw, positive(dot(w, Vw, 1)[0]), dot(W, Vw, 1)


@triton.jit
def steering_step(W: Pair, V: Pair, h: Pair, own: tl.tensor) -> Pair:
    """One step of ISS, on the row where ``own`` holds."""
    w, _, d, cross = steering_terms(W, V, own)
    if h is None:
        gain = tl.rsqrt(d)
    else:
        pull = dot(h, conj(w), 1)
        cross, gain = plus_scaled(cross, pull, -1.0), (pull[0] + tl.sqrt(pull[0] * pull[0] + 4 * d)) / (2 * d)
    return select(own, scaled(w, gain), minus_product(W, scaled(cross, 1 / d), w))


@triton.jit
def ip(W: Pair, inverses: Pair, h: Pair, M: tl.constexpr) -> Pair:
    _, _, n = axes(W[0].shape[1])
    if h is not None:
        centre = times(h, inverses)
    for k in range(M):
        a = mixing_vector(W, k, M)
        u = times(conj(a), inverses)
        d = positive(dot(u, a, 1)[0])
        if h is None:
            row = scaled(u, tl.rsqrt(d))
        else:
            r = dot(centre, a, 1)
            r = (r[0] + TINY**0.5, r[1])
            size = tl.sqrt(abs2(r))
            row = plus_product(centre, u, scaled(r, 2 / size / (size + tl.sqrt(size * size + 4 * d))))
        W = select(n == k, row, W)
    return W


@triton.jit
def _at_unit_trace(diagonal: Pair, corner: Pair, mask: tl.tensor) -> tuple[Pair, Pair]:
    diagonal = pick(diagonal, mask, 2)
    gain = 1 / positive(diagonal[0] + diagonal[1])
    return scaled(diagonal, gain), scaled(pick(corner, mask, 2), gain)


@triton.jit
def _pencil_eigenvectors(diagonal: Pair, corner: Pair, is_first: tl.tensor, is_second: tl.tensor) -> tuple[Pair, Pair]:
    """Both entries of the larger eigenvalue's vector where ``is_first``, and else of the smaller's.

    Each n has a Hermitian 2 x 2 matrix, given by its two diagonal entries and its upper corner.
    """
    f, f01 = _at_unit_trace(diagonal, corner, is_first)
    s, s01 = _at_unit_trace(diagonal, corner, is_second)
    cross = product(s01, conj(f01))
    gain = 1 / positive(s[1] * f[0] + s[0] * f[1] - 2 * cross[0])
    g = scaled(((s[1] * f[0] - s[0] * f[1]) / 2, -cross[1]), gain)
    q = scaled(plus_scaled(scaled(f01, s[1]), s01, -f[1]), gain)
    r = scaled(conj(plus_scaled(scaled(f01, s[0]), s01, -f[0])), gain)
    root = tl.sqrt(tl.abs(plus_product(product(g, g), q, r)[0]) + EIGENVALUE_GAP**2)
    in_order = g[0] >= 0
    large = (root + tl.abs(g[0]), tl.where(in_order, g[1], -g[1]))
    sign = tl.where(is_first, 1.0, -1.0)
    leads = is_first == in_order
    return select(leads, large, scaled(q, sign)), select(leads, scaled(r, sign), large)


@triton.jit
def ip2(W: Pair, inverses: Pair, M: tl.constexpr) -> Pair:
    _, _, n = axes(W[0].shape[1])
    for first in range(1 if M == 2 else M):
        second = (first + 1) % M
        a, b = mixing_vector(W, first, M), mixing_vector(W, second, M)
        u, v = times(conj(a), inverses), times(conj(b), inverses)
        diagonal, corner = (dot(u, a, 1)[0], dot(v, b, 1)[0]), dot(u, b, 1)
        x, y = _pencil_eigenvectors(diagonal, corner, n == first, n == second)
        size = abs2(x) * diagonal[0] + abs2(y) * diagonal[1] + 2 * product(conj(x), product(corner, y))[0]
        row = scaled(plus_product(product(conj(x), u), conj(y), v), tl.rsqrt(positive(size)))
        W = select((n == first) | (n == second), row, W)
    return W
