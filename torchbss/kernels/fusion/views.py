"""A traced tensor is a function from a place to a value. Its views only change the place."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from math import prod
from typing import Any, Self

import torch

from torchbss.kernels.fusion.buffers import Buffer, Parts, Reader, filled, is_unrolled
from torchbss.kernels.fusion.nodes import Size, apply, maximum, minimum, modulo, within

# The pairs of sizes that the trace in progress has taken to be equal. Each call checks them.
assumed: ContextVar[set[tuple[Size, Size]]] = ContextVar("assumed")


def common(a: Size, b: Size) -> Size:
    """The size that two broadcast to."""
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    assumed.get().add((a, b))
    return b if isinstance(b, int) else a


def broadcast(*shapes: tuple) -> tuple:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = common(result[axis], shape[axis])
    return tuple(result)


def replaced(values: tuple, axis: int, *new: Any) -> tuple:
    return (*values[:axis], *new, *values[axis + 1 :])


def _bound(index: Any, size: Size, default: Size) -> Size:
    """A small bound stays a plain number, so that an axis of one broadcasts."""
    if index is None or (isinstance(index, int) and index < 0):
        return default if index is None else maximum(size + index, 0)
    if isinstance(size, int) or not is_unrolled(index):
        return minimum(index, size)
    assumed.get().add((minimum(index, size), index))
    return index


class Viewable:
    """The batch axis has one entry here. ``buffer`` is the memory that holds just these values, if any does."""

    dtype: torch.dtype

    def __init__(self, dtype: torch.dtype, shape: Sequence[Size], read: Reader, buffer: Buffer | None = None) -> None:
        self.dtype = dtype
        self.shape, self.ndim, self.buffer, self._read = tuple(shape), len(shape), buffer, cache(read)

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        return cls(buffer.dtype, buffer.shape, buffer.read, buffer)

    def at(self, place: tuple) -> Parts:
        """The value at a place of any shape that this one broadcasts to."""
        own = zip(place[len(place) - self.ndim :], self.shape, strict=True)
        return self._read(tuple(0 if size == 1 else index for index, size in own))

    def _view(self, shape: Sequence[Size], source: Callable[[tuple], tuple]) -> Self:
        return type(self)(self.dtype, shape, lambda place: self.at(source(place)))

    def __len__(self) -> int:
        return self.shape[0]

    def detach(self) -> Self:
        return self

    def contiguous(self) -> Self:
        """Keeps the values in memory. Otherwise each loop that needs them computes them again."""
        is_dense = self.buffer is not None and self.buffer.stage is not None
        return self if is_dense else self.of(filled(self.dtype, self.shape, self.at))

    def clone(self, memory_format: torch.memory_format) -> Self:
        return self.contiguous()

    def __getitem__(self, keys: Any) -> Self:
        keys = keys if isinstance(keys, tuple) else (keys,)
        keys += (...,) * (... not in keys)
        rest = self.ndim - sum(key is not None and key is not ... for key in keys)
        shape: list[Size] = []
        sources: list[tuple[Size, int, int]] = []  # of each axis: its start, its step and its new axis
        for key in replaced(keys, keys.index(...), *[slice(None)] * rest):
            if key is None:
                shape.append(1)
                continue
            size = self.shape[len(sources)]
            if isinstance(key, slice):
                start, stop, step = _bound(key.start, size, 0), _bound(key.stop, size, size), key.step or 1
                sources.append((start, step, len(shape)))
                shape.append(stop - start if step == 1 else (stop - start + step - 1) // step)
            else:
                sources.append((key + size if key < 0 else key, 0, -1))
                assumed.get().add((within(sources[-1][0], size), sources[-1][0]))
        return self._view(
            shape, lambda place: tuple(a + place[axis] * step if step else a for a, step, axis in sources)
        )

    def narrow(self, dim: int, start: int, length: Size) -> Self:
        dim %= self.ndim
        start = start + self.shape[dim] if start < 0 else start
        assumed.get().add((within(start + length, self.shape[dim] + 1), start + length))
        return self._view(replaced(self.shape, dim, length), lambda place: replaced(place, dim, place[dim] + start))

    def unsqueeze(self, dim: int) -> Self:
        return self[(*[slice(None)] * (dim % (self.ndim + 1)), None)]

    def permute(self, *axes: int) -> Self:
        return self._view(
            [self.shape[a] for a in axes], lambda place: tuple(place[axes.index(a)] for a in sorted(axes))
        )

    def transpose(self, a: int, b: int) -> Self:
        axes = list(range(self.ndim))
        axes[a], axes[b] = axes[b], axes[a]
        return self.permute(*axes)

    @property
    def mT(self) -> Self:
        return self.transpose(-1, -2)

    def diagonal(self, dim1: int, dim2: int) -> Self:
        """Of the last two axes."""
        assert {dim1, dim2} == {-1, -2}
        return self._view(self.shape[:-1], lambda place: (*place, place[-1]))

    def expand(self, *shape: Size) -> Self:
        shape = tuple(1 if size == -1 else size for size in shape)
        return self._view(broadcast(self.shape, shape), lambda place: place)

    def expand_as(self, other: "Viewable") -> Self:
        return self.expand(*other.shape)

    def unflatten(self, dim: int, sizes: Sequence[Size]) -> Self:
        """Into two axes."""
        dim, (outer, inner) = dim % self.ndim, sizes
        outer, inner = (self.shape[dim] // b if a == -1 else a for a, b in ((outer, inner), (inner, outer)))
        assumed.get().add((outer * inner, self.shape[dim]))
        shape = replaced(self.shape, dim, outer, inner)
        return self._view(shape, lambda place: (*place[:dim], place[dim] * inner + place[dim + 1], *place[dim + 2 :]))

    def flatten(self, start_dim: int, end_dim: int = -1) -> Self:
        first, stop = start_dim % self.ndim, end_dim % self.ndim + 1

        def source(place: tuple) -> tuple:
            index, inner = place[first], tuple[Size, ...]()
            for size in reversed(self.shape[first + 1 : stop]):
                index, inner = apply("quotient", index, size), (apply("rest", index, size), *inner)
            return replaced(place, first, index, *inner)

        return self._view((*self.shape[:first], prod(self.shape[first:stop]), *self.shape[stop:]), source)

    def repeat_interleave(self, repeats: int, dim: int) -> Self:
        shape = replaced(self.shape, dim := dim % self.ndim, self.shape[dim] * repeats)
        return self._view(shape, lambda place: replaced(place, dim, apply("quotient", place[dim], repeats)))

    def roll(self, shifts: int, dims: int) -> Self:
        dim = dims % self.ndim
        return self._view(self.shape, lambda place: replaced(place, dim, modulo(place[dim] - shifts, self.shape[dim])))

    def take_along_dim(self, indices: "Viewable", dim: int) -> Self:
        shape = broadcast(replaced(self.shape, dim := dim % self.ndim, 1), indices.shape)
        return self._view(shape, lambda place: replaced(place, dim, within(indices.at(place)[0], self.shape[dim])))


def joined(pieces: Sequence[Viewable], dim: int) -> tuple[tuple, Reader]:
    """The shape and the values of ``torch.cat``."""
    dim %= pieces[0].ndim

    def read(place: tuple) -> Parts:
        index, found = place[dim], []
        for piece in pieces:
            is_before = apply("lt", index, piece.shape[dim])
            if is_before is not False:
                found.append((is_before, piece.at(replaced(place, dim, within(index, piece.shape[dim])))))
            if is_before is True:
                break
            index = index - piece.shape[dim]
        parts = found.pop()[1]
        for is_before, own in reversed(found):
            parts = tuple(apply("where", is_before, *pair) for pair in zip(own, parts, strict=True))
        return parts

    others = broadcast(*(replaced(piece.shape, dim, 1) for piece in pieces))
    return replaced(others, dim, sum(piece.shape[dim] for piece in pieces)), read
