"""What a fused kernel keeps in memory, and the loops that fill it. All are of one item of the batch."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import product
from math import inf, prod
from typing import Any, NamedTuple

import torch

from torchbss.kernels.fusion.nodes import BOOL, DOUBLE, INT, SINGLE, Node, Size, apply, cast, maximum, minimum, node

MOST_UNROLLED = 8  # entries of an axis that is written out, so that a sum over it needs no loop and no memory
REDUCED, BOUND = -1, -2  # the labels of a reduction's own index, and of the value that a ranking tries
KIND_OF = {torch.bool: BOOL, torch.int64: INT, torch.float32: SINGLE, torch.float64: DOUBLE}
COMBINE: dict[Any, Callable] = {"sum": partial(apply, "add"), "amax": maximum, "amin": minimum}
Parts = tuple[Any, ...]  # a value, or its real and imaginary parts
Reader = Callable[[tuple], Parts]


def is_unrolled(size: Size) -> bool:
    return isinstance(size, int) and size <= MOST_UNROLLED


def long_axes(shape: tuple, is_reduced: bool) -> list[bool]:
    return [not is_unrolled(size) for size in shape]


# Which axes of a buffer the trace in progress fills by loops. The others are written out.
Looping = Callable[[tuple, bool], list[bool]]
looping: ContextVar[Looping] = ContextVar("looping", default=long_axes)


def neutral(op: str, kind: str) -> Node:
    most = 2**31 - 1 if kind == INT else inf
    return cast({"amax": -most, "amin": most}.get(op, 0), kind)


class Store(NamedTuple):
    """With an ``op``, the parts are first reduced over the index ``REDUCED``."""

    buffer: "Buffer"
    offset: Node
    parts: tuple[Node, ...]
    op: str


@dataclass
class Stage:
    """A nest of loops, whose indices are labelled by their place in ``sizes``.

    With ``least``, it has one store, and seeks the greatest ``BOUND`` for which that store's sum is at least so large.
    """

    sizes: tuple[Size, ...]
    reduced: Size | None
    stores: list[Store]
    least: Node | None = None

    @property
    def roots(self) -> list[Node]:
        own = [value for store in self.stores for value in (store.offset, *store.parts)]
        return own if self.least is None else [*own, self.least]


@dataclass(eq=False)
class Buffer:
    """An input with its ``strides``, or else a dense result of its ``stage``."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None
    stage: Stage | None = field(default=None, repr=False)

    @property
    def kind(self) -> str:
        return KIND_OF[self.dtype.to_real()]

    @property
    def size(self) -> Size:
        return prod(self.shape)

    def offset(self, place: tuple) -> Node:
        if self.strides is not None:
            return cast(sum(index * stride for index, stride in zip(place, self.strides, strict=True)), INT)
        return cast(reduce(lambda sum, own: sum * own[1] + own[0], zip(place, self.shape, strict=True), 0), INT)

    def read(self, place: tuple) -> Parts:
        return tuple(
            node("load", self.kind, self, part, self.offset(place)) for part in range(1 + self.dtype.is_complex)
        )


def _places(shape: tuple, loops: list[bool]) -> tuple[tuple, list[tuple]]:
    """The sizes of the loops over a shape, and the places that one round of them covers."""
    sizes: list[Size] = []
    axes: list[Any] = []
    for size, is_loop in zip(shape, loops, strict=True):
        axes.append([node("index", INT, len(sizes))] if is_loop else range(size))
        sizes += [size] * is_loop
    return tuple(sizes), list(product(*axes))


def filled(dtype: torch.dtype, shape: tuple, read: Reader, op: str = "", reduced: Size | None = None) -> Buffer:
    """With an ``op``, ``read`` takes the reduced index after the place."""
    buffer, (sizes, places) = Buffer(dtype, shape), _places(shape, looping.get()(shape, bool(op)))
    last = (node("index", INT, REDUCED),) if op else ()
    stores = [
        Store(buffer, buffer.offset(place), tuple(cast(part, buffer.kind) for part in read(place + last)), op)
        for place in places
    ]
    buffer.stage = Stage(sizes, reduced, stores)
    return buffer


def ranking(values: Buffer, least: Reader) -> Buffer:
    """The greatest value that so many of the last axis reach. It is found a bit at a time, which needs no sort."""
    buffer = Buffer(values.dtype, (*values.shape[:-1], 1))
    sizes, (place,) = _places(buffer.shape, [size != 1 for size in buffer.shape])
    (value,) = values.read((*place[:-1], node("index", INT, REDUCED)))
    count = cast(apply("le", node("index", values.kind, BOUND), value), INT)
    store = Store(buffer, buffer.offset(place), (count,), "sum")
    buffer.stage = Stage(sizes, values.shape[-1], [store], cast(least(place)[0], INT))
    return buffer
