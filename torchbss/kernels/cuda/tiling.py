"""How the threads of a block share out a stage of a fused program."""

from math import prod
from typing import NamedTuple

from torchbss.kernels.cuda.launcher import WARP, padded
from torchbss.kernels.fusion.buffers import REDUCED, Stage, is_unrolled
from torchbss.kernels.fusion.nodes import Node, Size, apply, step, walk
from torchbss.kernels.fusion.programs import lane_index, loads

WARPS = 4
ROW_LANES = 16  # threads that sum one row: rows may be as short as a few dozen frames
IN_FLIGHT, MOST_HELD, MOST_NODES = 16, 8, 800  # a thread's loads, its elements, and its expressions for them all
MOST_WRITTEN, MOST_SUMS = 6, 16  # places of one round of a loop
RANKING_ROUNDS = 32


def looped_axes(shape: tuple, is_reduced: bool) -> list[bool]:
    """A few channels or classes are written out, to share their loads.

    The entries of a small matrix lie side by side, so neighbouring threads take them, unless they are sums.
    """
    loops, written = [], 1
    for axis, size in enumerate(shape):
        most = MOST_SUMS if is_reduced else 1 if all(map(is_unrolled, shape[axis:])) else MOST_WRITTEN
        loops.append(size != 1 and not (is_unrolled(size) and written * size <= most))
        written *= 1 if loops[-1] else size
    return loops


class Tiling(NamedTuple):
    """A tile's rows are places, and its columns are terms of their sums.

    If the stage transposes, the rows run along its loop ``turned`` and the columns along its last.
    """

    rows: int
    columns: int
    count: Size  # of an item's tiles
    trips: Size  # that each takes
    turned: int | None = None


def spanned(size: Size, tile: int) -> Size:
    return apply("quotient", size + (tile - 1), tile)


def _held(stage: Stage) -> int:
    """Elements a thread: enough loads to hide the wait for memory."""
    most = min(IN_FLIGHT // max(len(loads(stage)), 1), MOST_NODES // len(list(walk(stage.roots))), MOST_HELD)
    return padded(most + 1) // 2 or 1


def runs_along(offset: Node, index: int, last: int) -> bool:
    """Whether memory is consecutive along that loop, and far apart along the last."""
    return step(offset, index) == 1 and step(offset, last) not in (0, 1)


def _turned(stage: Stage) -> int | None:
    last, offsets = len(stage.sizes) - 1, [own.parts[0] for own in loads(stage)]
    long = [index for index, size in enumerate(stage.sizes) if not is_unrolled(size)]
    turned = (index for index in long if any(runs_along(offset, index, last) for offset in offsets))
    return next(turned, None) if last in long else None


def tiling(stage: Stage) -> Tiling:
    places, threads = prod(stage.sizes), WARPS * WARP
    elements = threads * _held(stage)
    if stage.reduced is None and (turned := _turned(stage)) is not None:
        rows = WARP if elements > 2 * threads else WARP // 2
        columns = max(elements // rows, WARP // 2)
        sides = {turned: rows, len(stage.sizes) - 1: columns}
        count = prod(spanned(size, sides[i]) if i in sides else size for i, size in enumerate(stage.sizes))
        return Tiling(rows, columns, count, 1, turned)
    if stage.reduced is None:
        rows = min(elements, padded(places)) if isinstance(places, int) else elements
        return Tiling(rows, 1, spanned(places, rows), 1)
    rows = elements // ROW_LANES if lane_index(stage) == REDUCED else WARP
    if isinstance(places, int):
        rows = min(rows, padded(places), WARPS)
    trips = spanned(stage.reduced, elements // rows) * (1 if stage.least is None else RANKING_ROUNDS)
    return Tiling(rows, elements // rows, spanned(places, rows), trips)
