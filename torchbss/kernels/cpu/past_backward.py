"""The gradient of steering away from the past. A task is one bin, with consecutive frames in the lanes.

Each step is undone from its coefficient, so no intermediate signal is kept.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbss.kernels import prediction
from torchbss.kernels.cpu.compiler import inlined, launch
from torchbss.kernels.cpu.lanes import abs2, conj, real, real_zero, width, zero_like
from torchbss.kernels.cpu.memory import load, store, total
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.threads import claim, share


@inlined
def step(y: Any, x: Any, w: Any, shift: int, quiet: float) -> tuple[Any, Any]:
    """Removes ``x``, ``shift`` frames late, from ``y``, and returns the coefficient and its denominator."""
    frames, cross, power = len(y) - shift, zero_like(y), real_zero(y)
    x, y, w = x[:frames], y[shift:], w[shift:]
    for t in range(0, frames, width(y)):
        u, weight = load(x, (t,)), load(w, (t,))
        cross, power = cross + weight * load(y, (t,)) * conj(u), power + weight * abs2(u)
    energy = total(power + quiet / width(y))
    c = total(cross / energy)
    for t in range(0, frames, width(y)):
        store(y, (t,), load(y, (t,)) - c * load(x, (t,)))
    return c, energy


@inlined
def undo_step(y: Any, x: Any, w: Any, grads: tuple, shift: int, c: Any, energy: Any) -> None:
    frames, overlap = len(y) - shift, zero_like(y)
    x, y, w, grad_y, grad_x, grad_w = x[:frames], y[shift:], w[shift:], grads[0][shift:], grads[1], grads[2][shift:]
    for t in range(0, frames, width(y)):
        overlap += load(grad_y, (t,)) * conj(load(x, (t,)))
    c = zero_like(y) + c
    grad_cross = (zero_like(y) - total(overlap)) / energy
    grad_energy = -real(conj(grad_cross) * c)
    for t in range(0, frames, width(y)):
        u, weight, grad = load(x, (t,)), load(w, (t,)), load(grad_y, (t,))
        before = load(y, (t,)) + c * u
        pull = before * conj(grad_cross) + grad_energy * u
        store(y, (t,), before)
        store(grad_y, (t,), grad + weight * u * grad_cross)
        store(grad_x, (t,), load(grad_x, (t,)) - grad * conj(c) + weight * (pull + grad_energy * u))
        store(grad_w, (t,), load(grad_w, (t,)) + real(pull * conj(u)))


def _backward(team: Any, Y: Any, X: Any, weights: Any, grads: tuple, scratch: tuple, settings: tuple) -> None:
    share(team)
    (grad_Y, grad_X, grad_weights), (taps, reach, quiet), own = grads, settings, claim(scratch[2])
    coefficients, energies = scratch[0][own], scratch[1][own]
    while True:
        b, f, _ = next_task(team, X, 1)
        if b >= len(X):
            return
        for n in range(Y.shape[1]):
            y, w = Y[b, n, f], weights[b, min(n, weights.shape[1] - 1), min(f, weights.shape[2] - 1)]
            for k in range(len(energies)):
                shift = min(reach - k % taps, len(y))
                coefficients[k], energies[k] = step(y, X[b, k // taps, f], w, shift, quiet)
            for k in range(len(energies) - 1, -1, -1):
                shift, rows = (
                    min(reach - k % taps, len(y)),
                    (grad_Y[b, n, f], grad_X[b, k // taps, f], grad_weights[b, n, f]),
                )
                undo_step(y, X[b, k // taps, f], w, rows, shift, coefficients[k], energies[k])


def steer_from_past_backward(
    Y: Tensor, X: Tensor, weights: Tensor, grad: Tensor, taps: int, delay: int
) -> tuple[Tensor, Tensor, Tensor]:
    Y, grad = (X.new_empty(Y.shape).copy_(value) for value in (Y, grad))  # the kernel overwrites both
    grads, shape = (
        (grad, X.new_zeros(X.shape), weights.new_zeros(Y.shape)),
        (torch.get_num_threads(), X.shape[1] * taps),
    )
    scratch = X.new_empty(shape).numpy(), weights.new_empty(shape).numpy(), np.zeros(1, np.int64)
    settings = (taps, delay + taps - 1, prediction.QUIET)
    launch(
        _backward, 40 * Y.numel() * shape[1], Y, X, weights, tuple(part.numpy() for part in grads), scratch, settings
    )
    return grads[0], grads[1], grads[2].sum_to_size(weights.shape)
