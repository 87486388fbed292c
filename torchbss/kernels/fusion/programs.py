"""Traces a function into levels of loops, and fits the result to the sizes of a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from torchbss.kernels.fusion.buffers import MOST_UNROLLED, REDUCED, Buffer, Looping, Stage, long_axes, looping
from torchbss.kernels.fusion.nodes import INT, Size, evaluate, node, step, walk
from torchbss.kernels.fusion.traced import Traced
from torchbss.kernels.fusion.views import assumed

ALIGNMENT = 64  # bytes


class Layout(NamedTuple):
    """Of a tensor argument. In a variant, a negative size or stride stands for a number that each call gives."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def variant_of(arguments: tuple) -> tuple[tuple, list[int]]:
    """What a kernel is compiled for, and the numbers that it leaves to the call. Equal sizes are one number."""
    numbers: list[int] = []
    labels: dict[int, int] = {}

    def given(number: int) -> int:
        numbers.append(number)
        return -len(numbers)

    def of_tensor(dtype: torch.dtype, shape: tuple, strides: tuple) -> Layout:
        labels.update((size, given(size)) for size in shape[1:] if size > MOST_UNROLLED and size not in labels)
        strides = (
            0,
            *(0 if n == 1 else own if own <= 1 else given(own) for n, own in zip(shape[1:], strides[1:], strict=True)),
        )
        return Layout(dtype, (1, *(labels.get(size, size) for size in shape[1:])), strides)

    return tuple(of_tensor(*own) if isinstance(own, Layout) else own for own in arguments), numbers


@dataclass(frozen=True)
class Memory:
    """All that a launch must know of a program. Each buffer is its type and its shape."""

    results: list[tuple[torch.dtype, tuple]]
    scratch: list[tuple[torch.dtype, tuple]]
    is_single: bool  # whether the function returns its one result alone
    assumed: list[tuple[Size, Size]]
    work: list[Size]  # what a back end shares out: by default, about the operations of one item in each level


@dataclass(frozen=True)
class Program:
    """The stages of a level need only those of earlier levels."""

    buffers: list[Buffer]  # the inputs, the results, and the scratch
    levels: list[list[Stage]]
    memory: Memory


def loads(stage: Stage) -> list:
    return [own for own in walk(stage.roots) if own.op == "load"]


def lane_index(stage: Stage) -> int | None:
    """The loop along which most of the memory is consecutive, if there is any loop."""
    offsets = [own.parts[0] for own in loads(stage)] + [store.offset for store in stage.stores if not store.op]
    indices = [REDUCED] * (stage.reduced is not None) + [*reversed(range(len(stage.sizes)))] * (stage.least is None)
    return min(indices, key=lambda index: sum(step(own, index) not in (0, 1) for own in offsets), default=None)


def _traced(argument: Any) -> Any:
    if not isinstance(argument, Layout):
        return argument
    shape, strides = (tuple(node("size", INT, -n - 1) if n < 0 else n for n in own) for own in argument[1:])
    return Traced.of(Buffer(argument.dtype, shape, strides))


def trace(function: Callable, variant: tuple, loops: Looping = long_axes) -> Program:
    token, arguments = assumed.set(set()), [_traced(argument) for argument in variant]
    chosen = looping.set(loops)
    try:
        returned = function(*arguments)
        results: list[Any] = []
        for value in [returned] if isinstance(returned, Traced) else returned:
            assert len(value) == 1, "a fused function returns the batch as its first axis"
            dense = value.contiguous().buffer
            results.append(value[:].contiguous().buffer if dense in results else dense)
        pairs = [pair for pair in assumed.get() if pair[0] != pair[1]]
    finally:
        assumed.reset(token)
        looping.reset(chosen)
    made: list[Buffer] = []

    @cache
    def level(buffer: Buffer) -> int:
        if buffer.stage is None:
            return -1
        found = 1 + max((level(own.arguments[0]) for own in loads(buffer.stage)), default=-1)
        made.append(buffer)
        return found

    merged: list[dict[Any, Stage]] = [{} for _ in range(1 + max(map(level, results)))]
    for buffer in made:  # stages of one level that loop alike share their loads
        stage: Any = buffer.stage
        key = (stage.sizes, stage.reduced, lane_index(stage)) if stage.least is None else buffer
        merged[level(buffer)].setdefault(key, Stage(stage.sizes, stage.reduced, [], stage.least)).stores += stage.stores
    levels, scratch = [list(own.values()) for own in merged], [own for own in made if own not in results]
    of_results, of_scratch = ([(own.dtype, own.shape) for own in buffers] for buffers in (results, scratch))
    work = [sum(map(_work, stages)) for stages in levels]
    inputs: list[Any] = [own.buffer for own in arguments if isinstance(own, Traced)]
    return Program(
        inputs + results + scratch, levels, Memory(of_results, of_scratch, isinstance(returned, Traced), pairs, work)
    )


def _work(stage: Stage) -> Size:
    rounds = 1 if stage.least is None else 32
    for size in (*stage.sizes, 1 if stage.reduced is None else stage.reduced):
        rounds = rounds * size
    return rounds * sum(own.kind != INT for own in walk(stage.roots))


class Plan(NamedTuple):
    """A program's memory at the sizes of one call."""

    items: int
    results: list[tuple[torch.dtype, tuple[int, ...]]]
    offsets: list[int]  # in bytes: of each scratch buffer, and of their end
    numbers: list[int]  # each buffer's elements from one item to the next, and then the variant's numbers
    work: list[int]


def plan(memory: Memory, layouts: Sequence[Layout], numbers: list[int]) -> Plan | None:
    """None if the sizes break what the trace assumed, or an item is empty or too large for an offset."""
    items, value = max(layout.shape[0] for layout in layouts), partial(evaluate, sizes=numbers, known={})
    results, scratch = (
        [(dtype, torch.Size(max(value(size), 0) for size in shape)) for dtype, shape in kinds]
        for kinds in (memory.results, memory.scratch)
    )
    sizes = [shape.numel() for _, shape in results + scratch]
    spans = [1 + sum((n - 1) * s for n, s in zip(own.shape[1:], own.strides[1:], strict=True)) for own in layouts]
    if (
        not 0 < min(sizes) <= max(sizes + spans) < 2**30
        or any(layout.shape[0] not in (1, items) for layout in layouts)
        or any(value(a) != value(b) for a, b in memory.assumed)
    ):
        return None
    offsets = [0]
    for dtype, shape in scratch:
        offsets.append(offsets[-1] - items * shape.numel() * dtype.itemsize // -ALIGNMENT * ALIGNMENT)
    strides = [layout.strides[0] * (layout.shape[0] > 1) for layout in layouts] + sizes
    shapes = [(dtype, (items, *shape[1:])) for dtype, shape in results]
    return Plan(items, shapes, offsets, strides + numbers, [value(work) for work in memory.work])
