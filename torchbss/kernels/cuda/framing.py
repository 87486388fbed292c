"""The primitives of :mod:`torchbss.kernels.framing`. A program fills a run of one frame, or of one signal."""

import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda.launcher import kernel, launch, tiles
from torchbss.kernels.cuda.passes import own_tile

TILE, WARPS = 512, 4


@kernel
def _cut_frames(
    x: tl.tensor, out: tl.tensor, window: tl.tensor, length: int, count: int, size: int, hop: int, TILE: tl.constexpr
) -> None:
    frame, i = own_tile(size, TILE)
    place = (frame % count + 1) * hop - size + i
    samples = tl.load(x + frame // count * length + place, (i < size) & (place >= 0) & (place < length), 0.0)
    tl.store(out + frame * size + i, samples * tl.load(window + i, i < size), i < size)


def cut_frames(x: Tensor, window: Tensor, hop: int, count: int) -> Tensor:
    frames, size = x.new_empty(len(x), count, len(window)), len(window)
    programs = len(x) * count * tiles(size, TILE)
    launch(_cut_frames, programs, x, frames, window, x.shape[1], count, size, hop, TILE=TILE, num_warps=WARPS)
    return frames


@kernel
def _overlap_add(
    frames: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    length: int,
    count: int,
    size: int,
    hop: int,
    TILE: tl.constexpr,
) -> None:
    b, place = own_tile(length, TILE)
    summed = tl.zeros((TILE,), out.dtype.element_ty)
    for later in range(tl.cdiv(size, hop)):
        t, i = place // hop + later, place % hop + size - (later + 1) * hop
        inside = (t < count) & (i >= 0)
        summed += tl.load(frames + (b * count + t) * size + i, inside, 0.0) * tl.load(window + i, inside, 0.0)
    tl.store(out + b * length + place, summed, place < length)


def overlap_add(frames: Tensor, window: Tensor, hop: int, length: int) -> Tensor:
    y, sizes = frames.new_empty(len(frames), length), (length, *frames.shape[1:], hop)
    launch(_overlap_add, len(y) * tiles(length, TILE), frames, y, window, *sizes, TILE=TILE, num_warps=WARPS)
    return y
