"""Scalar expressions. Equal ones are one object, so whatever two results share is computed once."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

BOOL, INT, SINGLE, DOUBLE = KINDS = "bool", "int", "single", "double"  # an int has 32 bits
COMPARISONS = ("lt", "le", "eq", "ne")
# What sizes are made of. A quotient rounds towards zero, and its rest has the dividend's sign.
ON_NUMBERS: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "and_", "or_", *COMPARISONS)},
    "quotient": lambda a, b: int(a / b),
    "rest": lambda a, b: a - b * int(a / b),
    "where": lambda test, then, otherwise: then if test else otherwise,
}


class Node:
    """``op`` of ``arguments``, which are nodes but for the leading labels of a leaf or a load.

    The leaves are a ``constant``, a ``size`` of the call, and a loop's ``index``. ``indices`` are those it varies with.
    """

    __slots__ = ("arguments", "indices", "kind", "op")

    def __init__(self, op: str, kind: str, *arguments: Any) -> None:
        self.op, self.kind, self.arguments = op, kind, arguments
        self.indices: frozenset = frozenset(arguments if op == "index" else ()).union(*(a.indices for a in self.parts))

    @property
    def parts(self) -> list["Node"]:
        return [argument for argument in self.arguments if isinstance(argument, Node)]

    def __bool__(self) -> bool:
        raise TypeError("a fused function cannot branch on a size: pass the decision in as an argument")

    def __add__(self, other: Any) -> Any:
        return apply("add", self, other) if isinstance(other, Node | int) else NotImplemented

    def __sub__(self, other: Any) -> Any:
        return apply("sub", self, other) if isinstance(other, Node | int) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return apply("mul", self, other) if isinstance(other, Node | int) else NotImplemented

    def __rsub__(self, other: int) -> Any:
        return apply("sub", other, self)

    def __neg__(self) -> Any:
        return apply("sub", 0, self)

    def __mod__(self, other: Any) -> Any:
        return modulo(self, other)

    def __floordiv__(self, other: Any) -> Any:
        return apply("quotient", self - self % other, other)

    __radd__, __rmul__ = __add__, __mul__


node = cache(Node)
Size = Any  # an int or a node


def cast(value: Any, kind: str) -> Node:
    if not isinstance(value, Node):
        return node("constant", kind, {BOOL: bool, INT: int}.get(kind, float)(value))
    if value.kind == kind:
        return value
    return cast(value.arguments[0], kind) if value.op == "constant" else node("cast", kind, value)


def _kind(value: Any) -> str:
    """A Python float takes the precision of what it meets."""
    return value.kind if isinstance(value, Node) else {bool: BOOL, int: INT}.get(type(value), SINGLE)


def _is(value: Any, number: int) -> bool:
    return not isinstance(value, Node) and value == number


def apply(op: str, *operands: Any) -> Any:
    """A node in the operands' widest kind or, of plain numbers, a number."""
    first = int(op == "where")  # its test keeps its own kind
    if op in ON_NUMBERS and not any(isinstance(operand, Node) for operand in operands[: first or None]):
        return ON_NUMBERS[op](*operands)
    kind = max(map(_kind, operands[first:]), key=KINDS.index)
    if kind == INT and op in ("add", "sub", "mul"):  # offsets stay plain enough to show their steps
        if op == "mul" and any(_is(operand, 0) for operand in operands):
            return 0
        for kept, other in (operands, operands[::-1])[: 1 + (op != "sub")]:
            if _is(other, op == "mul") and _kind(kept) == INT:
                return kept
    operands = *operands[:first], *(cast(operand, kind) for operand in operands[first:])
    return node(op, BOOL if op in COMPARISONS else kind, *operands)


def _extreme(a: Any, b: Any, is_a: Any) -> Any:
    """NaN wins, as in torch."""
    return apply("where", is_a if _kind(a) in (BOOL, INT) else apply("or_", is_a, apply("ne", a, a)), a, b)


def minimum(a: Any, b: Any) -> Any:
    return _extreme(a, b, apply("lt", a, b))


def maximum(a: Any, b: Any) -> Any:
    return _extreme(a, b, apply("lt", b, a))


def modulo(a: Any, b: Any) -> Any:
    """Python's, for a positive ``b``."""
    rest = apply("rest", a, b := maximum(b, 1))
    return apply("where", apply("lt", rest, 0), rest + b, rest)


def within(index: Any, size: Size) -> Any:
    """The nearest place on an axis. Every load is kept in bounds by it, so that none needs a mask."""
    return maximum(minimum(index, size - 1), 0)


def walk(roots: Iterable[Node], known: Any = ()) -> Iterator[Node]:
    """Each node that is not ``known`` once, after its parts."""
    seen, pending = set(), [(root, False) for root in reversed(list(roots))]
    while pending:
        top, is_ready = pending.pop()
        if is_ready:
            yield top
        elif top not in seen and top not in known:
            seen.add(top)
            pending += [(top, True), *((part, False) for part in reversed(top.parts))]


def evaluate(size: Size, sizes: Sequence[int], known: dict[Node, Any]) -> Any:
    if not isinstance(size, Node):
        return size
    if size.op in ("constant", "size"):
        return size.arguments[0] if size.op == "constant" else sizes[size.arguments[0]]
    if size not in known:
        known[size] = ON_NUMBERS[size.op](*[evaluate(part, sizes, known) for part in size.arguments])
    return known[size]


def step(offset: Node, index: int) -> int | None:
    """What one more of that index adds to an offset, if it is a constant."""
    if index not in offset.indices or offset.op == "index":
        return int(index in offset.indices)
    if offset.op in ("add", "sub"):
        a, b = (step(part, index) for part in offset.parts)
        return None if a is None or b is None else ON_NUMBERS[offset.op](a, b)
    for factor, other in (offset.parts, offset.parts[::-1]) if offset.op == "mul" else ():
        if factor.op == "constant" and (own := step(other, index)) is not None:
            return own * factor.arguments[0]
    return None


def is_affine(offset: Node, index: int) -> bool:
    """Whether each step of that index adds the same to an offset."""
    if index not in offset.indices or offset.op == "index":
        return True
    varying = [part for part in offset.parts if index in part.indices]
    is_linear = offset.op in ("add", "sub") or (offset.op == "mul" and len(varying) == 1)
    return is_linear and all(is_affine(part, index) for part in varying)
