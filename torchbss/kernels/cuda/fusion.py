"""Writes and launches a fused program as a Triton kernel, on tiles with the axes ``(place, reduced)``.

A small item, or each of many, is one thread block's, which runs all the levels in one launch. Otherwise each level is
a launch. No product is fused with a sum, so an expression has the same value in every loop that computes it.
"""

import hashlib
import linecache
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda.launcher import require_device, tiles
from torchbss.kernels.fusion import launches
from torchbss.kernels.fusion.buffers import BOUND, COMBINE, REDUCED, Buffer, Stage, neutral
from torchbss.kernels.fusion.nodes import BOOL, DOUBLE, INT, SINGLE, Node, Size, cast, node, walk
from torchbss.kernels.fusion.programs import Layout, Memory, Plan, Program, lane_index, trace

WARPS, TILE = 8, 256  # one element a thread, since a place may hold a whole small matrix
BLOCK_WORK = 2**21  # operations that take one block about as long as a few launches do
MANY_ITEMS, MOST_BLOCKS = 128, 1024
TYPES = {BOOL: "tl.int1", INT: "tl.int32", SINGLE: "tl.float32", DOUBLE: "tl.float64"}
STORED = TYPES | {BOOL: "tl.uint8", INT: "tl.int64"}
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "rest": "%", "and_": "&", "or_": "|"}
SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
ACROSS = {"sum": "tl.sum", "amax": "tl.max", "amin": "tl.min"}
Names = dict[Node, str]


class Writer:
    """The source of a kernel of the inputs and results, the scratch and its offsets, a plan's numbers, the level (or
    -1 for all), and the blocks of an item."""

    def __init__(self, program: Program, name: str, n_numbers: int) -> None:
        self.lines: list[str] = []
        self.depth, self.buffers = 1, program.buffers
        n_given = len(self.buffers) - len(program.memory.scratch)
        self.sizes = [f"offset{i}" for i in range(n_given, len(self.buffers))] + [f"n{i}" for i in range(n_numbers)]
        self.sizes += ["level", "blocks"]
        self.lines.append(f"def {name}({', '.join([*(f'given{i}' for i in range(n_given)), 'scratch', *self.sizes])}):")
        self._write("item, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks")
        for i, buffer in enumerate(self.buffers):
            start = f"given{i}" if i < n_given else f"(scratch + offset{i}).to(tl.pointer_type({STORED[buffer.kind]}))"
            self._write(f"buffer{i} = {start} + item * n{i} * {1 + buffer.dtype.is_complex}")
        for number, stages in enumerate(program.levels):
            with self._block(f"if (level < 0) | (level == {number}):"):
                for stage in stages:
                    self._stage(stage)
                self._write("tl.debug_barrier()")

    def _write(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def _named(self, expression: str) -> str:
        self._write(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    @contextmanager
    def _block(self, line: str) -> Iterator[None]:
        self._write(line)
        self.depth += 1
        yield
        self.depth -= 1

    @contextmanager
    def _tiles(self, size: str, first: str, stride: str, tile: int, axis: str) -> Iterator[tuple[str, str]]:
        """Each tile's indices, of which those past the end repeat the last, and which of them count."""
        with self._block(f"for {(start := f'start{len(self.lines)}')} in range({first}, {size}, {stride}):"):
            index = self._named(f"{start} + tl.arange(0, {tile})[{axis}]")
            yield self._named(f"tl.minimum({index}, {size} - 1)"), self._named(f"{index} < {size}")

    def _stage(self, stage: Stage) -> None:
        known: Names = {}
        count, length = (
            self._value(size, known) for size in (prod(stage.sizes), 1 if stage.reduced is None else stage.reduced)
        )
        across = 1 if stage.reduced is None else TILE if not stage.sizes else 32 if lane_index(stage) == REDUCED else 8
        shape = places, _ = TILE // across, across
        with self._tiles(count, f"block * {places}", f"blocks * {places}", places, ":, None") as (place, is_live):
            for index, size in reversed(list(enumerate(stage.sizes))):
                known[node("index", INT, index)] = (
                    self._named(f"{place} % {self._value(size, known)}") if index else place
                )
                place = self._named(f"{place} // {self._value(size, known)}") if index else place
            if stage.least is not None:
                results = iter([self._ranked(stage, known, length, shape)])
            elif stage.reduced is not None:
                results = iter(self._reduced(stage, known, length, shape))
            else:
                results = (self._value(part, known) for store in stage.stores for part in store.parts)
            zeros = self._named(f"tl.zeros(({places}, 1), tl.int32)")
            for store in stage.stores:
                for part in range(len(store.parts)):
                    pointer, value = self._pointer(store.buffer, part, self._value(store.offset, known)), next(results)
                    self._write(f"tl.store({pointer} + {zeros}, {value}.to({STORED[store.buffer.kind]}), {is_live})")

    def _reduced(self, stage: Stage, known: Names, length: str, shape: tuple[int, int]) -> list[str]:
        terms: list[Any] = [(store.op, part) for store in stage.stores for part in store.parts]
        self._values(
            (own for own in walk(part for _, part in terms) if REDUCED not in own.indices), known := dict(known)
        )
        sums = [self._named(self._constant(neutral(op, part.kind), shape)) for op, part in terms]
        with self._tiles(length, "0", str(shape[1]), shape[1], "None, :") as (index, is_live):
            known[node("index", INT, REDUCED)] = index
            for name, (op, part) in zip(sums, terms, strict=True):
                known[earlier := node("index", part.kind, name)] = name
                self._write(f"{name} = tl.where({is_live}, {self._value(COMBINE[op](earlier, part), known)}, {name})")
        return [self._across(op, name, part.kind) for name, (op, part) in zip(sums, terms, strict=True)]

    def _across(self, op: str, name: str, kind: str) -> str:
        found = self._named(f"{ACROSS[op]}({name}, 1, keep_dims=True)")
        if op == "sum" or kind == INT:
            return found
        return self._named(f"{found} + tl.sum(tl.where({name} != {name}, {name}, 0), 1, keep_dims=True)")  # NaN wins

    def _ranked(self, stage: Stage, known: Names, length: str, shape: tuple[int, int]) -> str:
        """A key is a float's bits, changed so that keys are in the order of their values."""
        kind, least = stage.stores[0].buffer.kind, self._value(stage.least, known)
        bits = 32 if kind == SINGLE else 64
        one, key = (self._named(f"tl.full(({shape[0]}, 1), {value}, tl.int{bits})") for value in (1, 0))

        def value_of(key: str) -> str:
            return self._named(
                f"tl.where({key} < 0, {key} ^ ({one} << {bits - 1}), ~{key}).to({TYPES[kind]}, bitcast=True)"
            )

        with self._block(f"for {(bit := f'bit{len(self.lines)}')} in range({bits}):"):
            tried = self._named(f"{key} | ({one} << ({bits - 1} - {bit}))")
            (count,) = self._reduced(stage, known | {node("index", kind, BOUND): value_of(tried)}, length, shape)
            self._write(f"{key} = tl.where({count} >= {least}, {tried}, {key})")
        return value_of(key)

    def _pointer(self, buffer: Buffer, part: int, offset: str) -> str:
        return (
            f"buffer{self.buffers.index(buffer)} + {f'(2 * {offset} + {part})' if buffer.dtype.is_complex else offset}"
        )

    @staticmethod
    def _constant(own: Node, shape: tuple = ()) -> str:
        value = f"float('{own.arguments[0]}')" if own.kind in (SINGLE, DOUBLE) else int(own.arguments[0])
        return f"tl.full({shape}, {value}, {TYPES[own.kind]})"

    def _values(self, roots: Iterable[Node], known: Names) -> None:
        for own in walk(roots, known):
            known[own] = self._named(self._expression(own, *(known[part] for part in own.parts)))

    def _value(self, root: Size, known: Names) -> str:
        self._values([root := root if isinstance(root, Node) else cast(root, INT)], known)
        return known[root]

    def _expression(self, own: Node, *parts: str) -> str:
        if own.op == "constant":
            return self._constant(own)
        if own.op == "size":
            return f"tl.cast(n{len(self.buffers) + own.arguments[0]}, tl.int32)"
        if own.op == "load":
            return f"tl.load({self._pointer(*own.arguments[:2], *parts)}).to({TYPES[own.kind]})"
        if own.op == "cast":
            return f"{parts[0]}.to({TYPES[own.kind]})"
        return f" {SIGNS[own.op]} ".join(parts) if own.op in SIGNS else f"tl.{own.op}({', '.join(parts)})"


def _build(function: Any, variant: tuple) -> tuple[Memory, launches.Launch]:
    program, layouts = trace(function, variant), [own for own in variant if isinstance(own, Layout)]
    n_numbers = len(program.buffers) - min(0, *(min(own.shape + own.strides) for own in layouts))
    writer = Writer(program, name := f"fused_{function.__name__.strip('_')}", n_numbers)
    source, names = "\n".join(writer.lines) + "\n", {"tl": tl, "__name__": __name__}
    path = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:20]}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads a kernel's source
    exec(compile(source, path, "exec"), names)
    pointers = [f"given{i}" for i in range(len(layouts))]  # a view may start anywhere
    kernel = triton.jit(names[name], do_not_specialize=writer.sizes, do_not_specialize_on_alignment=pointers)
    return program.memory, partial(_launch, kernel)


def _plain(tensor: Tensor) -> Tensor:
    require_device(tensor)
    return (
        torch.view_as_real(tensor)
        if tensor.is_complex()
        else tensor.view(torch.uint8)
        if tensor.dtype == torch.bool
        else tensor
    )


def _launch(kernel: Any, plan: Plan, inputs: list[Tensor]) -> list[Tensor]:
    results = [inputs[0].new_empty(shape, dtype=dtype) for dtype, shape in plan.results]
    scratch = inputs[0].new_empty(max(plan.offsets[-1], 1), dtype=torch.uint8)
    arguments = *map(_plain, inputs + results), scratch, *plan.offsets[:-1], *plan.numbers
    is_whole = plan.items >= MANY_ITEMS or sum(plan.work) <= BLOCK_WORK
    with torch.cuda.device_of(scratch):
        for level, work in [(-1, 1)] if is_whole else enumerate(plan.work):
            blocks = min(max(tiles(work, 32 * TILE), 1), MOST_BLOCKS // plan.items + 1)
            kernel[(plan.items * blocks,)](
                *arguments, level, blocks, num_warps=WARPS, num_stages=1, enable_fp_fusion=False
            )
    return results


generated = cache(partial(launches.generated, build=_build))
