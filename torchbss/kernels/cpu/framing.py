"""The primitives of :mod:`torchbss.kernels.framing`. A task is a run of one signal's frames.

These loops are scalar, and LLVM vectorises them without fusing a product with a sum: they round as plain torch does.
"""

from typing import Any

from torch import Tensor

from torchbss.core.memory import fresh
from torchbss.kernels.cpu.compiler import launch
from torchbss.kernels.cpu.threads import claim, share

FRAMES_PER_TASK = 16


def _cut_frames(team: Any, x: Any, window: Any, frames: Any, hop: int) -> None:
    share(team)
    count, size = frames.shape[1], len(window)
    while True:
        b, run = divmod(claim(team), -(-count // FRAMES_PER_TASK))
        if b >= len(x):
            return
        for t in range(run * FRAMES_PER_TASK, min((run + 1) * FRAMES_PER_TASK, count)):
            start, frame = (t + 1) * hop - size, frames[b, t]
            before = max(-start, 0)
            samples, weights, inside = x[b, start + before : start + size], window[before:], frame[before:]
            for i in range(before):
                frame[i] = 0
            for i in range(len(samples)):
                inside[i] = samples[i] * weights[i]
            for i in range(len(samples), len(inside)):
                inside[i] = 0


def cut_frames(x: Tensor, window: Tensor, hop: int, count: int) -> Tensor:
    frames = fresh(len(x), count, len(window), dtype=x.dtype)
    launch(_cut_frames, frames.numel(), x, window, frames, hop)
    return frames


def _overlap_add(team: Any, frames: Any, window: Any, y: Any, hop: int) -> None:
    share(team)
    count, size = -(-y.shape[1] // hop), len(window)
    while True:
        b, run = divmod(claim(team), max(-(-count // FRAMES_PER_TASK), 1))
        if b >= len(y):
            return
        for t in range(run * FRAMES_PER_TASK, min((run + 1) * FRAMES_PER_TASK, count)):
            own = y[b, t * hop : (t + 1) * hop]
            for i in range(len(own)):
                own[i] = 0
            for later in range(t, min(t - -size // hop, frames.shape[1])):
                start = size - (later - t + 1) * hop
                first = max(start, 0)
                inside, samples, weights = own[first - start :], frames[b, later, first:], window[first:]
                for i in range(len(inside)):
                    inside[i] += samples[i] * weights[i]


def overlap_add(frames: Tensor, window: Tensor, hop: int, length: int) -> Tensor:
    y = frames.new_empty(len(frames), length)
    launch(_overlap_add, frames.numel(), frames, window, y, hop)
    return y
