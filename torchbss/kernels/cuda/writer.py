"""Writes a fused program as the source of a Triton kernel.

No product is fused with a sum, so an expression has the same value in every loop that computes it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch

from torchbss.kernels.cuda.tiling import Tiling, runs_along, spanned, tiling
from torchbss.kernels.fusion.buffers import BOUND, COMBINE, REDUCED, Buffer, Stage, neutral
from torchbss.kernels.fusion.nodes import BOOL, DOUBLE, INT, SINGLE, Node, Size, cast, node, walk
from torchbss.kernels.fusion.programs import Program, lane_index

TYPES = {BOOL: "tl.int1", INT: "tl.int32", SINGLE: "tl.float32", DOUBLE: "tl.float64"}
STORED = TYPES | {BOOL: "tl.uint8", INT: "tl.int64"}
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "rest": "%", "and_": "&", "or_": "|"}
SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
ACROSS = {"sum": "tl.sum", "amax": "tl.max", "amin": "tl.min"}
# Triton deals a tile out to threads along the axis that is said to be the more contiguous. Alignment is never claimed,
# so no access gets any wider.
DOWN, ALONG = "[2, 1]", "[1, 2]"
Names = dict[Node, str]


def _is_packed(buffer: Buffer) -> bool:
    """Both parts of a complex number then travel in one word."""
    return buffer.dtype == torch.complex64


class Writer:
    """The kernel takes the inputs and results, the scratch and its offsets, a plan's numbers, the levels from ``first``
    up to ``stop``, and the blocks of an item."""

    def __init__(self, program: Program, name: str, n_numbers: int) -> None:
        self.lines: list[str] = []
        self.depth, self.buffers = 1, program.buffers
        n_given = len(self.buffers) - len(program.memory.scratch)
        self.sizes = [f"offset{i}" for i in range(n_given, len(self.buffers))] + [f"n{i}" for i in range(n_numbers)]
        self.sizes += ["first", "stop", "blocks"]
        self.lines.append(f"def {name}({', '.join([*(f'given{i}' for i in range(n_given)), 'scratch', *self.sizes])}):")
        self._write("item, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks")
        for i, buffer in enumerate(self.buffers):
            kind = "tl.int64" if _is_packed(buffer) else STORED[buffer.kind]
            start = f"given{i}" if i < n_given else f"(scratch + offset{i}).to(tl.pointer_type({kind}))"
            self._write(f"buffer{i} = {start} + item * n{i}{' * 2' * (buffer.dtype == torch.complex128)}")
        for number, stages in enumerate(program.levels):
            with self._block(f"if (first <= {number}) & (stop > {number}):"):
                for self.stage in stages:
                    self._stage(self.stage, tiling(self.stage))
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

    def _indices(self, start: str, size: str, count: int, axis: str) -> tuple[str, str]:
        """A tile's indices, of which those past the end repeat the last, and which of them count."""
        index = self._named(f"{start} + tl.arange(0, {count})[{axis}]")
        return self._named(f"tl.minimum({index}, {size} - 1)"), self._named(f"{index} < {size}")

    def _digits(self, number: str, sizes: Iterable[Size], known: Names) -> list[str]:
        digits: list[str] = []
        for size in reversed(list(sizes)[1:]):
            higher = self._named(f"{number} // {self._value(size, known)}")
            digits.insert(0, self._named(f"{number} - {higher} * {self._value(size, known)}"))
            number = higher
        return [number, *digits]

    def _places(self, stage: Stage, tile: Tiling, number: str, known: Names) -> tuple[list[str], str]:
        """Each loop's indices in the tile of that number, and which of its places count."""
        if tile.turned is None:
            count = self._value(prod(stage.sizes), known)
            place, is_live = self._indices(f"{number} * {tile.rows}", count, tile.rows, ":, None")
            return self._digits(place, stage.sizes, known)[: len(stage.sizes)], is_live
        sides = {tile.turned: (tile.rows, ":, None"), len(stage.sizes) - 1: (tile.columns, "None, :")}
        counts = (spanned(size, sides[i][0]) if i in sides else size for i, size in enumerate(stage.sizes))
        indices, masks = self._digits(number, counts, known), []
        for i, (side, axis) in sides.items():
            indices[i], is_live = self._indices(
                f"{indices[i]} * {side}", self._value(stage.sizes[i], known), side, axis
            )
            masks.append(is_live)
        return indices, self._named(" & ".join(masks))

    def _stage(self, stage: Stage, tile: Tiling) -> None:
        known: Names = {}
        self.tile, shape, count = tile, (tile.rows, tile.columns), self._value(tile.count, known)
        length = self._value(1 if stage.reduced is None else stage.reduced, known)
        with self._block(f"for {(number := f'tile{len(self.lines)}')} in range(block, {count}, blocks):"):
            indices, is_live = self._places(stage, tile, number, known)
            known |= {node("index", INT, label): name for label, name in enumerate(indices)}
            if stage.least is not None:
                results = iter([self._ranked(stage, known, length, shape)])
            elif stage.reduced is not None:
                results = iter(self._reduced(stage, known, length, shape))
            else:  # all loads come before the stores, which the compiler would not move them past
                results = iter([self._value(part, known) for store in stage.stores for part in store.parts])
            zeros = "" if stage.sizes else " + tl.zeros((1, 1), tl.int32)"
            for store in stage.stores:
                values = [f"{next(results)}.to({STORED[store.buffer.kind]})" for _ in store.parts]
                if _is_packed(store.buffer):
                    low, high = (f"{value}.to(tl.uint32, bitcast=True).to(tl.int64)" for value in values)
                    values = [f"{low} | ({high} << 32)"]
                for part, value in enumerate(values):
                    pointer = self._pointer(store.buffer, part, store.offset, known)
                    self._write(f"tl.store({pointer}{zeros}, {value}, {is_live})")

    def _reduced(self, stage: Stage, known: Names, length: str, shape: tuple[int, int]) -> list[str]:
        terms: list[Any] = [(store.op, part) for store in stage.stores for part in store.parts]
        self._values(
            (own for own in walk(part for _, part in terms) if REDUCED not in own.indices), known := dict(known)
        )
        sums = [self._named(self._constant(neutral(op, part.kind), shape)) for op, part in terms]
        with self._block(f"for {(start := f'start{len(self.lines)}')} in range(0, {length}, {shape[1]}):"):
            known[node("index", INT, REDUCED)], is_live = self._indices(start, length, shape[1], "None, :")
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

    def _pointer(self, buffer: Buffer, part: int, offset: Node, known: Names) -> str:
        place, last = self._value(offset, known), len(self.stage.sizes) - 1
        place = f"(2 * {place} + {part})" if buffer.dtype == torch.complex128 else place
        pointer, turned = f"buffer{self.buffers.index(buffer)} + {place}", self.tile.turned
        if turned is not None and {turned, last} <= offset.indices:
            return f"tl.max_contiguous({pointer}, {DOWN if runs_along(offset, turned, last) else ALONG})"
        if {REDUCED} < offset.indices:
            return f"tl.max_contiguous({pointer}, {ALONG if lane_index(self.stage) == REDUCED else DOWN})"
        return pointer

    def _load(self, own: Node, known: Names) -> str:
        buffer, part, offset = own.arguments
        if not _is_packed(buffer):
            return f"tl.load({self._pointer(buffer, part, offset, known)}).to({TYPES[own.kind]})"
        if (word := node("load", INT, buffer, 0, offset)) not in known:
            known[word] = self._named(f"tl.load({self._pointer(buffer, 0, offset, known)})")
        return f"({known[word]}{' >> 32' * part}).to(tl.int32).to(tl.float32, bitcast=True)"

    @staticmethod
    def _constant(own: Node, shape: tuple = ()) -> str:
        value = f"float('{own.arguments[0]}')" if own.kind in (SINGLE, DOUBLE) else int(own.arguments[0])
        return f"tl.full({shape}, {value}, {TYPES[own.kind]})"

    def _values(self, roots: Iterable[Node], known: Names) -> None:
        for own in walk(roots, known):
            parts = [known[part] for part in own.parts]
            known[own] = self._named(self._load(own, known) if own.op == "load" else self._expression(own, *parts))

    def _value(self, root: Size, known: Names) -> str:
        self._values([root := root if isinstance(root, Node) else cast(root, INT)], known)
        return known[root]

    def _expression(self, own: Node, *parts: str) -> str:
        if own.op == "constant":
            return self._constant(own)
        if own.op == "size":
            return f"tl.cast(n{len(self.buffers) + own.arguments[0]}, tl.int32)"
        if own.op == "cast":
            return f"{parts[0]}.to({TYPES[own.kind]})"
        return f" {SIGNS[own.op]} ".join(parts) if own.op in SIGNS else f"tl.{own.op}({', '.join(parts)})"
