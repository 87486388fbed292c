"""Writes a fused program as LLVM code: each loop in vectors, and what is left of it one element at a time.

No product is fused with a sum, so an expression has the same value in every loop that computes it.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from llvmlite import ir

from torchbss.kernels.cpu.lanes import INT as I32
from torchbss.kernels.cpu.lanes import call_llvm, shuffle, splat
from torchbss.kernels.cpu.threads import BARRIER, NEXT_TASK, TEAM_SIZE
from torchbss.kernels.fusion.buffers import BOUND, COMBINE, REDUCED, Buffer, Stage, Store, neutral
from torchbss.kernels.fusion.nodes import BOOL, DOUBLE, INT, SINGLE, Node, Size, cast, is_affine, node, step, walk
from torchbss.kernels.fusion.programs import Program, lane_index, loads

I64 = ir.IntType(64)
TYPES = {BOOL: ir.IntType(1), INT: I32, SINGLE: ir.FloatType(), DOUBLE: ir.DoubleType()}
STORED = TYPES | {BOOL: ir.IntType(8), INT: I64}
RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
ON_INTEGERS = {"quotient": "sdiv", "rest": "srem"}
SPAN = 1024  # elements of a task along its lanes, unless each is a reduction
Values = dict[Node, ir.Value]


def _width(value: ir.Value) -> int:
    return getattr(value.type, "count", 1)


def _like(kind: ir.Type, value: ir.Value) -> ir.Type:
    return ir.VectorType(kind, _width(value)) if _width(value) > 1 else kind


class Emitter:
    """Defines ``name(int64 *call)``, which every thread of a team runs.

    The call holds the team, the count of items, each buffer's address, and a plan's numbers. ``vector_function`` names
    the routine for an operation on a vector type, if there is one.
    """

    def __init__(self, program: Program, name: str, vector_function: Callable[[str, Any], str | None]) -> None:
        self.module, self.buffers, self.vector_function = ir.Module(name), program.buffers, vector_function
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
        self.code, self.call = ir.IRBuilder(function.append_basic_block()), function.args[0]
        self.width = 4 if any(buffer.kind == DOUBLE for buffer in program.buffers) else 8
        self.member = self.code.atomic_rmw("add", self._field(NEXT_TASK), I64(1), "monotonic")
        self._barrier()
        self.members = self.code.load(self._field(NEXT_TASK))
        for number, stages in enumerate(program.levels):
            if number:
                self._barrier()
            for stage in stages:
                self._stage(stage)
        self.code.ret_void()

    def _field(self, index: int) -> ir.Value:
        return self.code.gep(self.call, [I32(index)])

    def _given(self, table: int, index: int) -> ir.Value:
        """From the addresses, the strides or the sizes."""
        return self.code.load(self._field(TEAM_SIZE + 1 + table * len(self.buffers) + index))

    def _barrier(self) -> None:
        code, address = self.code, self.code.load(self._field(BARRIER))
        with code.if_then(code.icmp_signed("!=", address, I64(0))):
            code.call(code.inttoptr(address, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])

    def _loop(self, first: ir.Value, stop: ir.Value, stride: int, body: Callable, carried: Iterable = ()) -> list:
        """``body(index, *carried)`` returns what the next round carries."""
        code, before = self.code, self.code.block
        head, inside, after = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        values = [code.phi(value.type) for value in (first, *carried)]
        code.cbranch(code.icmp_signed("<", values[0], stop), inside, after)
        code.position_at_end(inside)
        following = *(body(*values) or ()), code.add(values[0], first.type(stride), flags=["nsw"])
        for value, start, later in zip(values, (first, *carried), (following[-1], *following[:-1]), strict=True):
            value.add_incoming(start, before)
            value.add_incoming(later, code.block)
        code.branch(head)
        code.position_at_end(after)
        return values[1:]

    def _stage(self, stage: Stage) -> None:
        """A task is an item, a place on the outer loops, and a span of the lanes."""
        code, self.lane = self.code, lane_index(stage)
        known = self._hoisted(stage.roots, {}, lambda own: own.op == "size")
        self.first_lane: Values = {}
        self.lane_size = dict([*enumerate(stage.sizes), (REDUCED, stage.reduced)]).get(self.lane)  # type: ignore[arg-type]
        sizes = [self._value(size, known) for size in stage.sizes]
        span = SPAN if stage.reduced is None else self.width
        counts = [
            code.udiv(code.add(n, I32(span - 1)), I32(span)) if i == self.lane else n for i, n in enumerate(sizes)
        ]
        counts = [code.zext(count, I64) for count in counts]
        tasks = reduce(code.mul, counts, code.load(self._field(TEAM_SIZE)))

        def task(number: ir.Value) -> None:
            own, places = dict(known), {}
            for index in reversed(range(len(sizes))):
                places[index] = code.trunc(code.urem(number, counts[index]), I32)
                number = code.udiv(number, counts[index])
            self.bases = {buffer: self._base(buffer, number) for buffer in self._buffers(stage)}
            own.update((node("index", INT, i), place) for i, place in places.items() if i != self.lane)
            own = self._hoisted(stage.roots, own, lambda value: value.indices.isdisjoint((self.lane, REDUCED, BOUND)))
            if self.lane in (None, REDUCED):
                return self._place(stage, own, 1)
            first = code.mul(places[self.lane], I32(span))
            stop = code.select(
                code.icmp_signed("<", end := code.add(first, I32(span)), sizes[self.lane]), end, sizes[self.lane]
            )
            for start, end, width in self._runs(first, stop):
                self._loop(
                    start, end, width, lambda i, width=width: self._place(stage, self._on_lanes(own, i, width), width)
                )

        first, stop = (code.udiv(code.mul(tasks, code.add(self.member, I64(i))), self.members) for i in (0, 1))
        self._loop(first, stop, 1, task)

    @staticmethod
    def _buffers(stage: Stage) -> dict[Buffer, None]:
        read = [own.arguments[0] for own in loads(stage)]
        return dict.fromkeys(read + [store.buffer for store in stage.stores])

    def _base(self, buffer: Buffer, item: ir.Value) -> ir.Value:
        code, number = self.code, self.buffers.index(buffer)
        skipped = code.mul(code.mul(item, self._given(1, number)), I64(buffer.dtype.itemsize))
        return code.inttoptr(code.add(self._given(0, number), skipped), STORED[buffer.kind].as_pointer())

    def _runs(self, first: ir.Value, stop: ir.Value) -> list[tuple[ir.Value, ir.Value, int]]:
        size = self.lane_size
        if isinstance(size, int) and size % self.width == 0:
            return [(first, stop, self.width)]
        middle = self.code.and_(stop, I32(-self.width))
        return [(first, middle, self.width), (middle, stop, 1)]

    def _on_lanes(self, known: Values, first: ir.Value, width: int) -> Values:
        """With the lanes' index from ``first`` on."""
        steps = ir.Constant(ir.VectorType(I32, width), list(range(width)))
        index = self.code.add(splat(self.code, first, width), steps) if width > 1 else first
        self.first_lane = known | {node("index", INT, self.lane): first}
        return known | {node("index", INT, self.lane): index}

    def _hoisted(self, roots: list[Node], known: Values, is_fixed: Callable[[Node], bool]) -> Values:
        known = dict(known)
        for own in list(filter(is_fixed, walk(roots, known))):
            self._value(own, known)
        return known

    def _place(self, stage: Stage, known: Values, width: int) -> None:
        """All the stores of one place, or of a vector of places."""
        if stage.least is not None:
            results = [self._ranked(stage, known)]
        elif stage.reduced is not None:
            results = self._reduced(stage, known, width)
        else:
            results = [self._value(part, known) for store in stage.stores for part in store.parts]
        found = iter(results)
        for store in stage.stores:
            self._store(store, [self._widened(next(found), width) for _ in store.parts], known)

    def _combined(self, op: str, kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
        first, second = (node("index", kind, name) for name in "ab")
        return self._value(COMBINE[op](first, second), {first: a, second: b})

    def _reduced(self, stage: Stage, known: Values, width: int) -> list[ir.Value]:
        """Sums of single precision are kept in double, since nothing here adds in pairs."""
        terms = [(store.op, part) for store in stage.stores for part in store.parts]
        terms = [(op, cast(part, DOUBLE) if (op, part.kind) == ("sum", SINGLE) else part) for op, part in terms]
        known = self._hoisted([part for _, part in terms], known, lambda own: REDUCED not in own.indices)
        size, is_across, outer = self._value(stage.reduced, known), self.lane == REDUCED, self.first_lane

        def added(width: int, index: ir.Value, *sums: ir.Value) -> list[ir.Value]:
            own = self._on_lanes(known, index, width) if is_across else known | {node("index", INT, REDUCED): index}
            if not is_across:
                self.first_lane = outer | {node("index", INT, REDUCED): index}
            values = [self._value(part, own) for _, part in terms]
            return [self._combined(op, part.kind, *pair) for (op, part), *pair in zip(terms, sums, values, strict=True)]

        sums = [self._value(neutral(op, part.kind), {}) for op, part in terms]
        for first, stop, lanes in self._runs(I32(0), size) if is_across else [(I32(0), size, width)]:
            sums = [self._widened(value, lanes) for value in sums]
            sums = self._loop(
                first, stop, lanes if is_across else 1, lambda *own, lanes=lanes: added(lanes, *own), sums
            )
            sums = [
                self._across(op, part.kind, value) if is_across else value
                for (op, part), value in zip(terms, sums, strict=True)
            ]
        self.first_lane = outer
        kinds = [part.kind for store in stage.stores for part in store.parts]
        return [self._cast(value, part.kind, kind) for value, (_, part), kind in zip(sums, terms, kinds, strict=True)]

    def _across(self, op: str, kind: str, value: ir.Value) -> ir.Value:
        while (count := _width(value)) > 2:
            halves = (shuffle(self.code, value, value, range(i, i + count // 2)) for i in (0, count // 2))
            value = self._combined(op, kind, *halves)
        return (
            self._combined(op, kind, *(self.code.extract_element(value, I32(i)) for i in (0, 1)))
            if count > 1
            else value
        )

    def _ranked(self, stage: Stage, known: Values) -> ir.Value:
        """A key is a float's bits, changed so that keys are in the order of their values."""
        code, kind = self.code, stage.stores[0].buffer.kind
        bits = ir.IntType(32 if kind == SINGLE else 64)
        top = bits(-(2 ** (bits.width - 1)))

        def value_of(key: ir.Value) -> ir.Value:
            is_positive = code.icmp_signed("<", key, bits(0))
            return code.bitcast(code.select(is_positive, code.xor(key, top), code.not_(key)), TYPES[kind])

        def refined(bit: ir.Value, key: ir.Value) -> list[ir.Value]:
            tried = code.or_(key, code.lshr(top, bit))
            (count,) = self._reduced(stage, known | {node("index", kind, BOUND): value_of(tried)}, 1)
            return [code.select(code.icmp_signed(">=", count, least), tried, key)]

        least = self._value(stage.least, known)
        return value_of(*self._loop(bits(0), bits(bits.width), 1, refined, [bits(0)]))

    def _widened(self, value: ir.Value, width: int) -> ir.Value:
        return value if _width(value) == width else splat(self.code, value, width)

    def _value(self, root: Size, known: Values) -> ir.Value:
        """A scalar, or a vector if it varies along the lanes."""
        root = root if isinstance(root, Node) else cast(root, INT)
        for own in walk([root], known):
            if own.op == "constant":
                known[own] = ir.Constant(TYPES[own.kind], own.arguments[0])
            elif own.op == "size":
                known[own] = self.code.trunc(self._given(2, own.arguments[0]), I32)
            elif own.op == "load":
                known[own] = self._load(own, known)
            else:
                width = max(_width(known[part]) for part in own.parts)
                known[own] = self._operation(own, *(self._widened(known[part], width) for part in own.parts))
        return known[root]

    def _operation(self, own: Node, *values: ir.Value) -> ir.Value:
        code, op, kind = self.code, own.op, own.parts[0].kind
        if op == "cast":
            return self._cast(values[0], kind, own.kind)
        if op == "where":
            return code.select(*values)
        if kind in (BOOL, INT):
            if op in RELATIONS:
                return (code.icmp_signed if kind == INT else code.icmp_unsigned)(RELATIONS[op], *values)
            return getattr(code, ON_INTEGERS.get(op, op))(*values, flags=["nsw"] * (op in ("add", "sub", "mul")))
        if op in RELATIONS:
            return (code.fcmp_unordered if op == "ne" else code.fcmp_ordered)(RELATIONS[op], *values)
        if len(values) == 2:
            return getattr(code, f"f{op}")(*values)
        suffix = f"v{_width(values[0])}" * (_width(values[0]) > 1) + TYPES[kind].intrinsic_name
        return call_llvm(
            code, self.vector_function(op, values[0].type) or f"llvm.{op}.{suffix}", values[0].type, *values
        )

    def _cast(self, value: ir.Value, kind: str, to: str) -> ir.Value:
        if kind == to:
            return value
        if kind == BOOL:
            name = "zext" if to == INT else "uitofp"
        else:
            name = "sitofp" if kind == INT else {INT: "fptosi", SINGLE: "fptrunc", DOUBLE: "fpext"}[to]
        return getattr(self.code, name)(value, _like(TYPES[to], value))

    def _pointers(self, buffer: Buffer, offset: Node, known: Values) -> tuple[list[ir.Value], int]:
        """Where each run of consecutive elements starts, and its length."""
        code, offsets = self.code, self._value(offset, known)
        if (width := _width(offsets)) == 1:
            starts = [offsets]
        elif step(offset, self.lane) == 1:  # type: ignore[arg-type]
            starts = [self._value(offset, dict(self.first_lane))]
        elif is_affine(offset, self.lane):  # type: ignore[arg-type]
            lane = node("index", INT, self.lane)
            starts = [self._value(offset, dict(self.first_lane))]
            stride = code.sub(
                self._value(offset, self.first_lane | {lane: code.add(self.first_lane[lane], I32(1))}), starts[0]
            )
            starts += [code.add(starts[0], code.mul(stride, I32(i)), flags=["nsw"]) for i in range(1, width)]
        else:
            starts = [code.extract_element(offsets, I32(i)) for i in range(width)]
        reals = I64(1 + buffer.dtype.is_complex)
        return [code.gep(self.bases[buffer], [code.mul(code.sext(own, I64), reals)]) for own in starts], width // len(
            starts
        )

    def _load(self, own: Node, known: Values) -> ir.Value:
        code, (buffer, part, offset) = self.code, own.arguments
        (pointers, run), reals, kind = (
            self._pointers(buffer, offset, known),
            1 + buffer.dtype.is_complex,
            STORED[own.kind],
        )
        if run * reals > 1:
            runs = [
                code.load(code.bitcast(own, ir.VectorType(kind, run * reals).as_pointer()), align=1) for own in pointers
            ]
            while len(runs) > 1:
                runs = [
                    shuffle(code, a, b, range(2 * a.type.count)) for a, b in zip(runs[::2], runs[1::2], strict=True)
                ]
            picks = range(part, runs[0].type.count, reals)
            value = (
                shuffle(code, runs[0], runs[0], picks) if len(picks) > 1 else code.extract_element(runs[0], I32(part))
            )
        else:
            scalars = [code.load(pointer) for pointer in pointers]
            value = scalars[0] if len(scalars) == 1 else ir.Constant(ir.VectorType(kind, len(scalars)), None)
            for i, scalar in enumerate(scalars if len(scalars) > 1 else ()):
                value = code.insert_element(value, scalar, I32(i))
        return value if kind == TYPES[own.kind] else code.trunc(value, _like(TYPES[own.kind], value))

    def _store(self, store: Store, parts: list[ir.Value], known: Values) -> None:
        code, kind = self.code, store.buffer.kind
        pointers, run = self._pointers(store.buffer, store.offset, known)
        if kind in (BOOL, INT):
            parts = [(code.zext if kind == BOOL else code.sext)(parts[0], _like(STORED[kind], parts[0]))]
        if run > 1:
            value = shuffle(
                code, parts[0], parts[-1], [i + run * part for i in range(run) for part in range(len(parts))]
            )
            code.store(value, code.bitcast(pointers[0], value.type.as_pointer()), align=1)
            return
        for lane, pointer in enumerate(pointers):
            for part, value in enumerate(parts):
                scalar = code.extract_element(value, I32(lane)) if len(pointers) > 1 else value
                code.store(scalar, code.gep(pointer, [I32(part)]))
