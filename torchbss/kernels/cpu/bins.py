"""Kernels on each bin's small matrices alone, with one bin in each lane."""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.compiler import helper, inlined, launch, per_bin
from torchbss.kernels.cpu.lanes import conj, real, sqrt, width, zero_like
from torchbss.kernels.cpu.matrices import dot, positive, solve, steering_step, unit_rows
from torchbss.kernels.cpu.memory import flat, get_lane, set_lane, stack
from torchbss.kernels.cpu.threads import claim, share


@helper
def gather(lanes: Any, matrices: Any, first: int, stop: int) -> None:
    """``matrices[first:stop]``, one a lane. Spare lanes repeat the last, so that they stay finite."""
    for lane in range(width(lanes)):
        for i in range(matrices.shape[1]):
            set_lane(lanes, (i,), lane, matrices[min(first + lane, stop - 1), i])


@helper
def scatter(lanes: Any, matrices: Any, first: int, stop: int) -> None:
    for f in range(first, stop):
        for i in range(matrices.shape[1]):
            matrices[f, i] = get_lane(lanes, (i,), f - first)


@inlined
def next_bins(team: Any, matrices: Any) -> tuple[int, int, int]:
    """An item of ``(B, F, element)``, and the first and past-the-last of a vector of its bins."""
    item, run = divmod(claim(team), -(-matrices.shape[1] // width(matrices)))
    return item, run * width(matrices), min((run + 1) * width(matrices), matrices.shape[1])


def _inverse(team: Any, matrices: Any, out: Any, size: int) -> None:
    share(team)
    A, B = stack(zero_like(out), (size, size)), stack(zero_like(out), (size, size))
    while True:
        b, first, stop = next_bins(team, out)
        if b >= len(out):
            return
        gather(flat(A), matrices[b], first, stop)
        unit_rows(B, 0)
        solve(A, B)
        for i in range(size):
            for j in range(size):
                A[i, j] = B[j, i]
        scatter(flat(A), out[b], first, stop)


def inverse(W: Tensor) -> Tensor:
    out = W.new_empty(W.shape)
    launch(_inverse, 16 * W.shape[-1] * W.numel(), per_bin(W), per_bin(out), W.shape[-1])
    return out


@helper
def undo_steering(W: Any, V: Any, h: Any, k: int, found: Any) -> None:
    """Takes the gradient in ``W`` back through the step on row k that began there, and adds to the others."""
    size, zero = len(W), zero_like(W)
    u, grad_w, grad_V, grad, grad_h = stack(zero, (size,)), stack(zero, (size,)), found, found[size], found[size + 1]
    for m in range(size):
        grad_w[m] = zero
    for n in range(size):
        own, cross = zero, zero
        for i in range(size):
            u[i] = dot(V[n], i, W, k)
            own += W[k, i] * u[i]
            cross += W[n, i] * u[i]
        d, along, pull = positive(own), dot(grad, n, W, k), dot(h, n, W, k)
        if n == k:
            root = sqrt(real(pull) * real(pull) + 4.0 * d)
            factor = zero + (real(pull) + root) / (2.0 * d)
            grad_cross, grad_pull = zero, real(along) * factor / root
            grad_d = -real(grad_pull * factor)
        else:
            factor = conj(pull - cross) / d
            grad_cross, grad_pull, grad_d = -along / d, along / d, -real(along * factor) / d
        for i in range(size):
            grad_u = grad_cross * conj(W[n, i]) + grad_d * conj(W[k, i])
            grad_w[i] += factor * grad[n, i] + grad_d * conj(u[i]) + conj(grad_pull) * h[n, i]
            grad_h[n, i] += grad_pull * W[k, i]
            grad[n, i] += grad_cross * conj(u[i])
            for j in range(size):
                grad_V[n, i, j] += grad_u * W[k, j]
                grad_w[j] += V[n, i, j] * conj(grad_u)
    for m in range(size):
        grad[k, m] = grad_w[m]


def _steer_backward(team: Any, filters: Any, covariances: Any, pulls: Any, grads: Any, out: Any, size: int) -> None:
    share(team)
    zero = zero_like(out)
    W, V, h = stack(zero, (size, size, size)), stack(zero, (size, size, size)), stack(zero, (size, size))
    found = stack(zero, (size + 2, size, size))
    while True:
        b, first, stop = next_bins(team, out)
        if b >= len(out):
            return
        gather(flat(W[0]), filters[b], first, stop)
        gather(flat(V), covariances[b], first, stop)
        gather(flat(h), pulls[b], first, stop)
        gather(flat(found[size]), grads[b], first, stop)
        for k in range(size):
            for i in range(size):
                for j in range(size):
                    found[k, i, j] = found[size + 1, i, j] = zero
                    W[k, i, j] = W[max(k - 1, 0), i, j]
            if k:
                steering_step(W[k], V, h, k - 1)
        for k in range(size - 1, -1, -1):
            undo_steering(W[k], V, h, k, found)
        scatter(flat(found), out[b], first, stop)


def steer_backward(W: Tensor, V: Tensor, h: Tensor | None, grad: Tensor) -> Tensor:
    size, h = W.shape[-1], W.new_zeros(W.shape) if h is None else h
    out = W.new_empty(*W.shape[:2], size + 2, size, size)
    launch(_steer_backward, 20 * size * V.numel(), *map(per_bin, (W, V, h, grad, out)), size)
    return out
