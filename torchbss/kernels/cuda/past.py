"""The primitives of :mod:`torchbss.kernels.prediction`. The past is read where it lies, and never copied out."""

import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels import prediction
from torchbss.kernels.cuda.launcher import WARP, kernel, launch, padded, tiles
from torchbss.kernels.cuda.pairs import (
    Pair,
    abs2,
    conj,
    load,
    load_real,
    minus_product,
    plus_product,
    plus_scaled,
    product,
    scaled,
    select,
    store,
    store_real,
    total,
    zeros,
)
from torchbss.kernels.cuda.passes import demix

QUIET, LANES = tl.constexpr(prediction.QUIET), tl.constexpr(WARP)
SIDE, SUM_LANES, SUM_WARPS = 16, 8, 4  # of a program's square of the normal equations


@triton.jit
def _late(X: tl.tensor, row: tl.tensor, t: tl.tensor, lag: tl.tensor, used: tl.tensor, T: tl.tensor) -> Pair:
    """The rows of ``X`` with these numbers, so many frames late."""
    return load(X, row * T + t - lag, used & (t >= lag) & (t < T))


@kernel
def _past_sums(
    X: tl.tensor,
    out: tl.tensor,
    target: tl.tensor,
    weights: tl.tensor,
    M: int,
    F: int,
    T: int,
    K: int,
    delay: int,
    weight_bins: int,
    SIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """``sum_t u^* [weights u, target]^T``, on tiles ``(row, column, lane)``. Element k of ``u`` is lag ``k // M``."""
    across, down = tl.cdiv(K + M, SIDE), tl.cdiv(K, SIDE)
    place, tile = (tl.program_id(0) // (across * down)).to(tl.int64), tl.program_id(0) % (across * down)
    i, j = tile // across * SIDE + tl.arange(0, SIDE)[:, None, None], tile % across * SIDE + tl.arange(0, SIDE)[:, None]
    b, f, lane, j = place // F, place % F, tl.arange(0, LANES)[None, None, :], j[None]
    sums, row = zeros((SIDE, SIDE, LANES), X), (b * M + j % M) * F + f
    for start in range(0, T, LANES):
        t = start + lane
        weight = load_real(weights, (b * weight_bins + tl.minimum(f, weight_bins - 1)) * T + t, t < T)
        right = scaled(_late(X, row, t, tl.where(j < K, delay + j // M, 0), j < K + M, T), weight)
        if target is not None:
            right = select(j < K, right, load(target, row * T + t, (j >= K) & (t < T)))
        sums = plus_product(sums, conj(_late(X, (b * M + i % M) * F + f, t, delay + i // M, i < K, T)), right)
    store(out, (place * K + i) * (K + M) + j, total(sums, 2), (i < K) & (j < K + M))


def regress_on_past(target: Tensor | None, X: Tensor, weights: Tensor, taps: int, delay: int, loading: float) -> Tensor:
    (batch, channels, bins, frames), size = X.shape, taps * X.shape[1]
    dtype = prediction.precision_for(size, X.dtype)
    sums = X.new_empty(batch, bins, size, size + channels, dtype=dtype)
    tensors = X.to(dtype), sums, None if target is None else target.to(dtype), weights.to(dtype.to_real())
    programs = batch * bins * tiles(size, SIDE) * tiles(size + channels, SIDE)
    sizes = (channels, bins, frames, size, delay, weights.shape[2])
    launch(_past_sums, programs, *tensors, *sizes, SIDE=SIDE, LANES=SUM_LANES, num_warps=SUM_WARPS)
    return prediction.solved(sums[..., :size], sums[..., size:], loading).to(X.dtype).unflatten(2, (taps, -1))


@kernel
def _subtract_past(
    X: tl.tensor,
    out: tl.tensor,
    Y: tl.tensor,
    G: tl.tensor,
    M: int,
    N: int,
    F: int,
    T: int,
    K: int,
    delay: int,
    P: tl.constexpr,
) -> None:
    place, tile = (tl.program_id(0) // tl.cdiv(T, LANES)).to(tl.int64), tl.program_id(0) % tl.cdiv(T, LANES)
    b, f, n, lane = place // F, place % F, tl.arange(0, P)[:, None], tl.arange(0, LANES)[None, :]
    t = tile * LANES + lane
    own = ((b * N + n) * F + f) * T + t
    y = load(Y, own, (n < N) & (t < T))
    for k in range(K):
        u = _late(X, (b * M + k % M) * F + f, t, delay + k // M, True, T)
        y = minus_product(y, load(G, (place * K + k) * N + n + lane // LANES, n < N), u)
    store(out, own, y, (n < N) & (t < T))


def subtract_past(Y: Tensor, G: Tensor, X: Tensor, delay: int) -> Tensor:
    (batch, channels, bins, frames), out, outputs = X.shape, Y.new_empty(Y.shape), Y.shape[1]
    sizes = (channels, outputs, bins, frames, G.shape[2] * channels, delay)
    launch(_subtract_past, batch * bins * tiles(frames, WARP), X, out, Y, G, *sizes, P=padded(outputs))
    return out


def prediction_error(X: Tensor, weights: Tensor, taps: int, delay: int, loading: float) -> Tensor:
    return subtract_past(X, regress_on_past(None, X, weights, taps, delay, loading), X, delay)


@kernel
def _steer_from_past(
    X: tl.tensor,
    Y: tl.tensor,
    weights: tl.tensor,
    steps: tl.tensor,
    grad_Y: tl.tensor,
    grad_X: tl.tensor,
    grad_weights: tl.tensor,
    F: int,
    T: int,
    taps: int,
    delay: int,
    weight_rows: int,
    weight_bins: int,
    M: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Steers one bin of ``Y`` in place, on tiles ``(output, lane)``.

    Given gradients, it then undoes each step from its coefficient, so that no intermediate signal is kept. Barriers
    stand where a thread reads what another may have written.
    """
    place = tl.program_id(0).to(tl.int64)
    b, f, n, lane = place // F, place % F, tl.arange(0, P)[:, None], tl.arange(0, LANES)[None, :]
    own, kept = ((b * M + n) * F + f) * T, (place * M + n) * M * taps + lane // LANES
    given = ((b * weight_rows + tl.minimum(n, weight_rows - 1)) * weight_bins + tl.minimum(f, weight_bins - 1)) * T
    for k in range(M * taps):
        row, lag = (b * M + k // taps) * F + f, delay + taps - 1 - k % taps
        cross, power = zeros((P, LANES), X), tl.zeros((P, LANES), X.dtype.element_ty)
        for start in range(0, T, LANES):
            t = start + lane
            u, weight = _late(X, row, t, lag, True, T), load_real(weights, given + t, t < T)
            cross = plus_product(cross, load(Y, own + t, (n < M) & (t < T)), scaled(conj(u), weight))
            power += weight * abs2(u)
        energy = tl.sum(power, 1, keep_dims=True) + QUIET
        c = scaled(total(cross, 1), 1 / energy)
        for start in range(0, T, LANES):
            t = start + lane
            y = minus_product(load(Y, own + t, (n < M) & (t < T)), c, _late(X, row, t, lag, True, T))
            store(Y, own + t, y, (n < M) & (t < T))
        if steps is not None:
            store(steps, 2 * (kept + k), c, (n < M) & (lane == 0))
            store_real(steps, 4 * (kept + k) + 2, energy, (n < M) & (lane == 0))
        tl.debug_barrier()

    if steps is not None:
        for k in range(M * taps - 1, -1, -1):
            row, lag = (b * M + k // taps) * F + f, delay + taps - 1 - k % taps
            c, overlap = load(steps, 2 * (kept + k), n < M), zeros((P, LANES), X)
            for start in range(0, T, LANES):
                t = start + lane
                grad = load(grad_Y, own + t, (n < M) & (t < T))
                overlap = plus_product(overlap, grad, conj(_late(X, row, t, lag, True, T)))
            energies = tl.where(n < M, load_real(steps, 4 * (kept + k) + 2, n < M), 1.0)
            grad_cross = scaled(total(overlap, 1), -1 / energies)
            grad_energy = -product(conj(grad_cross), c)[0]
            for start in range(0, T, LANES):
                t = start + lane
                inside, u = (n < M) & (t < T), _late(X, row, t, lag, True, T)
                weight, grad = load_real(weights, given + t, t < T), load(grad_Y, own + t, inside)
                before = plus_product(load(Y, own + t, inside), c, u)
                pull = plus_scaled(product(before, conj(grad_cross)), u, grad_energy)
                of_u = minus_product(scaled(plus_scaled(pull, u, grad_energy), weight), grad, conj(c))
                of_u = plus_scaled(_late(grad_X, row, t, lag, True, T), total(of_u, 0), 1.0)
                of_weight = load_real(grad_weights, own + t, inside) + product(pull, conj(u))[0]
                store(Y, own + t, before, inside)
                store(grad_Y, own + t, plus_product(grad, scaled(u, weight), grad_cross), inside)
                store(grad_X, row * T + t - lag, of_u, (t >= lag) & (t < T))
                store_real(grad_weights, own + t, of_weight, inside)
            tl.debug_barrier()


def _steer(Y: Tensor, X: Tensor, weights: Tensor, backward: tuple, taps: int, delay: int) -> None:
    batch, channels, bins, frames = X.shape
    sizes = (bins, frames, taps, delay, *weights.shape[1:3])
    launch(_steer_from_past, batch * bins, X, Y, weights, *backward, *sizes, M=channels, P=padded(channels))


def steer_from_past(W: Tensor, Y: Tensor, X: Tensor, weights: Tensor, taps: int, delay: int) -> Tensor:
    Y = demix(W, Y)
    _steer(Y, X, weights, (None,) * 4, taps, delay)
    return Y


def steer_from_past_backward(
    Y: Tensor, X: Tensor, weights: Tensor, grad: Tensor, taps: int, delay: int
) -> tuple[Tensor, Tensor, Tensor]:
    Y, grad = (X.new_empty(X.shape).copy_(value) for value in (Y, grad))  # the kernel overwrites both
    steps = X.new_empty(len(X), X.shape[2], X.shape[1] ** 2 * taps, 2)  # each coefficient, and its denominator
    grads = grad, X.new_zeros(X.shape), weights.new_zeros(X.shape)
    _steer(Y, X, weights, (steps, *grads), taps, delay)
    return grads[0], grads[1], grads[2].sum_to_size(weights.shape)
