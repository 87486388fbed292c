"""Filters over earlier frames. A task is one bin, with consecutive frames in the lanes.

A bin's signal is first split into rows of real and imaginary parts, which can be read at any lag with no shuffle.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbss.kernels import prediction
from torchbss.kernels.cpu.compiler import inlined, launch
from torchbss.kernels.cpu.lanes import real, real_zero, width, zero_like
from torchbss.kernels.cpu.memory import load, registers, store, total
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.threads import claim, share

GROUP = 4  # vectors of frames that share one load of a coefficient
SPARE_FRAMES = 64  # so that a whole group fits past the last frame


@inlined
def put_parts(parts: Any, t: int, value: Any) -> None:
    store(parts, (0, t), real(value))
    store(parts, (1, t), real(-1j * value))


@inlined
def split_past(x: Any, X: Any, b: int, f: int, reach: int) -> None:
    for m in range(X.shape[1]):
        for t in range(0, X.shape[3], width(X)):
            put_parts(x[m], reach + t, load(X, (b, m, f, t)))


def _scratch(X: Tensor, reach: int) -> tuple[Tensor, np.ndarray]:
    """Rows for each thread, with one channel to spare, and the counter by which a thread claims its own."""
    shape = (torch.get_num_threads(), X.shape[1] + 1, 2, reach + X.shape[3] + SPARE_FRAMES)
    return X.new_zeros(shape, dtype=X.dtype.to_real()), np.zeros(1, np.int64)


def _subtract_past(team: Any, Y: Any, G: Any, X: Any, out: Any, scratch: Any, threads: Any, reach: int) -> None:
    share(team)
    x, taps, step = scratch[claim(threads)], G.shape[2], width(X)
    re, im = registers(real_zero(X), (GROUP,)), registers(real_zero(X), (GROUP,))
    while True:
        b, f, _ = next_task(team, X, 1)
        if b >= len(X):
            return
        split_past(x, X, b, f, reach)
        for t in range(0, X.shape[3], GROUP * step):
            for n in range(Y.shape[1]):
                for r in range(GROUP):
                    re[r] = im[r] = real_zero(X)
                for i in range(taps):
                    for m in range(X.shape[1]):
                        g, first = G[b, f, i, m, n], t + taps - 1 - i
                        for r in range(GROUP):
                            ur, ui = load(x, (m, 0, first + r * step)), load(x, (m, 1, first + r * step))
                            re[r], im[r] = re[r] + ur * g.real - ui * g.imag, im[r] + ur * g.imag + ui * g.real
                for r in range(GROUP):
                    store(out, (b, n, f, t + r * step), load(Y, (b, n, f, t + r * step)) - re[r] - 1j * im[r])


def subtract_past(Y: Tensor, G: Tensor, X: Tensor, delay: int) -> Tensor:
    out, reach = Y.new_empty(Y.shape), delay + G.shape[2] - 1
    launch(_subtract_past, 4 * G.numel() * X.shape[3], Y, G, X, out, *_scratch(X, reach), reach)
    return out


@inlined
def steer(y: Any, x: Any, lag: int, w: Any, quiet: float) -> None:
    """Removes ``x[:, lag:]`` from ``y``."""
    gr = gi = energy = real_zero(y)
    for t in range(0, len(w), width(y)):
        ur, ui, yr, yi = load(x, (0, t + lag)), load(x, (1, t + lag)), load(y, (0, t)), load(y, (1, t))
        vr, vi = load(w, (t,)) * ur, load(w, (t,)) * ui
        gr, gi, energy = gr + (yr * vr + yi * vi), gi + (yi * vr - yr * vi), energy + (ur * vr + ui * vi)
    scale = 1.0 / (real_zero(y) + total(energy) + quiet)
    gr, gi = scale * total(gr), scale * total(gi)
    for t in range(0, len(w), width(y)):
        ur, ui = load(x, (0, t + lag)), load(x, (1, t + lag))
        store(y, (0, t), load(y, (0, t)) - gr * ur + gi * ui)
        store(y, (1, t), load(y, (1, t)) - gr * ui - gi * ur)


def _steer_from_past(
    team: Any, W: Any, Y: Any, X: Any, weights: Any, out: Any, scratch: Any, threads: Any, settings: tuple
) -> None:
    share(team)
    taps, reach, quiet = settings
    x, channels, frames = scratch[claim(threads)], X.shape[1], X.shape[3]
    y = x[channels]
    while True:
        b, f, _ = next_task(team, X, 1)
        if b >= len(X):
            return
        split_past(x, X, b, f, reach)
        for n in range(W.shape[2]):
            for t in range(0, frames, width(X)):
                value = zero_like(X)
                for m in range(Y.shape[1]):
                    value += W[b, f, n, m] * load(Y, (b, m, f, t))
                put_parts(y, t, value)
            w = weights[b, min(n, weights.shape[1] - 1), min(f, weights.shape[2] - 1)]
            for m in range(channels):
                for lag in range(taps):
                    steer(y, x[m], lag, w, quiet)
            for t in range(0, frames, width(X)):
                store(out, (b, n, f, t), load(y, (0, t)) + 1j * load(y, (1, t)))


def steer_from_past(W: Tensor, Y: Tensor, X: Tensor, weights: Tensor, taps: int, delay: int) -> Tensor:
    (batch, channels, bins, frames), reach = X.shape, delay + taps - 1
    out = X.new_empty(batch, W.shape[2], bins, frames)
    settings = (taps, reach, prediction.QUIET)
    launch(_steer_from_past, 12 * out.numel() * channels * taps, W, Y, X, weights, out, *_scratch(X, reach), settings)
    return out
