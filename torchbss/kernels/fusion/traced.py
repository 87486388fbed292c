"""Stands for a tensor while a fused function is traced: the part of torch's arithmetic that such functions may use."""

import math
from collections.abc import Callable, Sequence
from functools import partial, partialmethod, reduce
from typing import Any

import torch

from torchbss.kernels.fusion.buffers import COMBINE, KIND_OF, Parts, filled, is_unrolled, ranking
from torchbss.kernels.fusion.nodes import Node, Size, apply, cast, maximum, minimum, modulo
from torchbss.kernels.fusion.views import Viewable, broadcast, joined, replaced

add, sub, mul, div = (partial(apply, op) for op in ("add", "sub", "mul", "div"))


def _result_type(operands: Sequence[Any]) -> torch.dtype:
    """As in torch, a number can raise the category of the tensors that it meets, and not their precision."""
    dtype = reduce(torch.promote_types, (own.dtype for own in operands if isinstance(own, Traced)), torch.bool)
    if dtype.is_floating_point or dtype.is_complex:
        return dtype
    if any(isinstance(own, float) for own in operands):
        return torch.float32  # whatever torch's default is, since other processes load the kernel
    return torch.int64 if any(type(own) in (int, Node) for own in operands) else dtype


def _parts(operand: Any, place: tuple, dtype: torch.dtype) -> Parts:
    parts = operand.at(place) if isinstance(operand, Traced) else (operand,)
    return tuple(cast(part, KIND_OF[dtype.to_real()]) for part in parts)


def _map(
    function: Callable[..., Parts], *operands: Any, least: Any = False, dtype: torch.dtype | None = None
) -> "Traced":
    """``function`` of each operand's parts, computed in a type that also holds the number ``least``."""
    widest, shape = (
        _result_type([*operands, least]),
        broadcast(*(own.shape for own in operands if isinstance(own, Traced))),
    )
    return Traced(dtype or widest, shape, lambda place: function(*(_parts(own, place, widest) for own in operands)))


def _whole(parts: Parts, like: Parts) -> Parts:
    return (*parts, cast(0, parts[0].kind))[: max(len(parts), len(like))]


def _sum(a: Parts, b: Parts) -> Parts:
    return (*map(add, a, b), *a[len(b) :], *b[len(a) :])


def _negative(a: Parts) -> Parts:
    return tuple(mul(part, -1) for part in a)


def _difference(a: Parts, b: Parts) -> Parts:
    return (*map(sub, a, b), *a[len(b) :], *_negative(b[len(a) :]))


def _product(a: Parts, b: Parts) -> Parts:
    terms = [mul(p, q) for p in a for q in b]
    return tuple(terms) if len(terms) < 4 else (sub(terms[0], terms[3]), add(terms[1], terms[2]))


def _quotient(a: Parts, real: Parts) -> Parts:
    (divisor,) = real
    return tuple(div(part, divisor) for part in a)


def _of_reals(function: Callable, **options: Any) -> Callable:
    return lambda *operands: _map(lambda *own: (function(*(part for (part,) in own)),), *operands, **options)


def _math(op: str) -> Callable:
    return _of_reals(partial(apply, op), least=0.0)


def _swapped(method: Callable) -> Callable:
    return lambda self, other: method(other, self)


def where(condition: "Traced", then: Any, otherwise: Any) -> "Traced":
    dtype = _result_type([then, otherwise])

    def read(place: tuple) -> Parts:
        a, b = _parts(then, place, dtype), _parts(otherwise, place, dtype)
        return tuple(map(partial(apply, "where", *condition.at(place)), _whole(a, b), _whole(b, a)))

    shapes = (own.shape for own in (condition, then, otherwise) if isinstance(own, Traced))
    return Traced(dtype, broadcast(*shapes), read)


def cat(tensors: Sequence["Traced"], dim: int) -> "Traced":
    dtype = _result_type(tensors)
    return Traced(dtype, *joined([own.to(dtype) for own in tensors], dim))


def stack(tensors: Sequence["Traced"], dim: int) -> "Traced":
    return cat([own.unsqueeze(dim) for own in tensors], dim)


def pad(tensor: "Traced", pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> "Traced":
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        own, axis = tensor, tensor.ndim - back
        index = arange(own.shape[axis] + before + after)[(slice(None), *[None] * (back - 1))] - before
        inside = where((index >= 0) & (index < own.shape[axis]), own.take_along_dim(index, axis), value or False)
        tensor = own if before == after == 0 else inside
    return tensor


def arange(size: Size) -> "Traced":
    return Traced(torch.int64, (size,), lambda place: place)


def ranked(values: "Traced", rank: "Traced") -> "Traced":
    return Traced.of(ranking(values.contiguous().buffer, (values.shape[-1] - rank).at))  # type: ignore[arg-type]


FUNCTIONS: dict[str, Callable] = {
    "where": where,
    "cat": cat,
    "stack": stack,
    "pad": pad,
    "complex": lambda real, imag: _map(lambda a, b: a + b, real, imag, dtype=real.dtype.to_complex()),
    "linalg_vector_norm": lambda x, dim, keepdim: x.square().sum(dim, keepdim).sqrt(),
    "addcmul": lambda tensor, a, b: tensor + a * b,
}


class Traced(Viewable):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: tuple, options: dict | None = None) -> Any:
        return (FUNCTIONS.get(function.__name__) or getattr(cls, function.__name__))(*arguments, **options or {})

    def __bool__(self) -> bool:
        raise TypeError("a fused function cannot branch on a tensor's values")

    def to(self, other: Any) -> "Traced":
        dtype = getattr(other, "dtype", other)
        like = (None,) * (1 + dtype.is_complex)
        converted = Traced(dtype, self.shape, lambda place: _whole(_parts(self, place, dtype), like))
        return self if dtype == self.dtype else converted

    __add__ = __radd__ = lambda self, other: _map(_sum, self, other)
    __mul__ = __rmul__ = lambda self, other: _map(_product, self, other, least=0)
    __sub__, __truediv__ = lambda a, b: _map(_difference, a, b), lambda a, b: _map(_quotient, a, b, least=0.0)
    __rsub__, __rtruediv__ = _swapped(__sub__), _swapped(__truediv__)
    __mod__ = _of_reals(modulo)
    __floordiv__ = _of_reals(lambda a, b: apply("quotient", sub(a, modulo(a, b)), maximum(b, 1)))
    __and__, __or__ = (_of_reals(partial(apply, op)) for op in ("and_", "or_"))
    __lt__, __le__, __eq__, __ne__ = (
        _of_reals(partial(apply, op), dtype=torch.bool) for op in ("lt", "le", "eq", "ne")
    )  # type: ignore[assignment]
    __gt__, __ge__ = _swapped(__lt__), _swapped(__le__)
    minimum, maximum = _of_reals(minimum), _of_reals(maximum)
    clamp_min, clamp_max = maximum, minimum
    sqrt, exp, exp2, log, log2, cos, sin, floor = map(
        _math, ("sqrt", "exp", "exp2", "log", "log2", "cos", "sin", "floor")
    )
    float, long = partialmethod(to, torch.float32), partialmethod(to, torch.int64)

    def __neg__(self) -> "Traced":
        return _map(_negative, self)

    def __invert__(self) -> "Traced":
        return self.__eq__(False)

    def __pow__(self, exponent: int) -> "Traced":
        if exponent < 0:
            return (self**-exponent).reciprocal()
        return (
            self
            if exponent == 1
            else self * self ** (exponent - 1)
            if exponent % 2
            else (self * self) ** (exponent // 2)
        )

    def __rpow__(self, base: Any) -> "Traced":
        return (math.log(base) * self).exp()

    def __matmul__(self, other: "Traced") -> "Traced":
        return (self[..., None] * other[..., None, :, :]).sum(-2)

    @property
    def real(self) -> "Traced":
        return _map(lambda a: a[:1], self, dtype=self.dtype.to_real())

    @property
    def imag(self) -> "Traced":
        return _map(lambda a: a[1:], self, dtype=self.dtype.to_real())

    @property
    def mH(self) -> "Traced":
        return self.mT.conj()

    def conj(self) -> "Traced":
        return _map(lambda a: a[:1] + _negative(a[1:]), self)

    def abs(self) -> "Traced":
        """Of a complex number, through its square, which must be in range."""
        return (self.real**2 + self.imag**2).sqrt() if self.dtype.is_complex else self.maximum(-self)

    def square(self) -> "Traced":
        return self * self

    def reciprocal(self) -> "Traced":
        return 1 / self

    def rsqrt(self) -> "Traced":
        return 1 / self.sqrt()

    def log10(self) -> "Traced":
        return self.log() / math.log(10)

    def relu(self) -> "Traced":
        return self.maximum(0)

    def sigmoid(self) -> "Traced":
        return 1 / (1 + (-self).exp())

    def clamp(self, min: Any = None, max: Any = None) -> "Traced":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def lerp(self, end: "Traced", weight: Any) -> "Traced":
        return self + weight * (end - self)

    def isfinite(self) -> "Traced":
        return self.abs() < math.inf

    def _reduced(self, op: str, dim: int | Sequence[int], keepdim: bool = False) -> "Traced":
        """The last axis first. A long one takes a loop of its own."""
        result, axes = (
            self,
            sorted({axis % self.ndim for axis in ([dim] if isinstance(dim, int) else dim)}, reverse=True),
        )
        assert axes[-1] or self.shape[0] != 1, "a fused function keeps the items of a batch apart"
        for axis in axes:
            result = result._without(op, axis, keepdim)
        return result

    def _without(self, op: str, axis: int, keepdim: bool) -> "Traced":
        size, shape = self.shape[axis], replaced(self.shape, axis, *[1] * keepdim)

        def term(place: tuple) -> Parts:
            return self.at((*place[:axis], place[-1], *place[axis + keepdim : -1]))

        def unrolled(place: tuple) -> Parts:
            return tuple(
                reduce(COMBINE[op], own) for own in zip(*(term((*place, i)) for i in range(size)), strict=True)
            )

        return (
            Traced(self.dtype, shape, unrolled)
            if is_unrolled(size)
            else self.of(filled(self.dtype, shape, term, op, size))
        )

    amax, amin = partialmethod(_reduced, "amax"), partialmethod(_reduced, "amin")

    def sum(self, dim: int | Sequence[int], keepdim: bool = False) -> "Traced":
        return (self.long() if self.dtype == torch.bool else self)._reduced("sum", dim, keepdim)

    def mean(self, dim: int, keepdim: bool = False) -> "Traced":
        return self.sum(dim, keepdim) / self.shape[dim]

    def any(self, dim: int | Sequence[int], keepdim: bool = False) -> "Traced":
        return self.sum(dim, keepdim) > 0

    def all(self, dim: int | Sequence[int], keepdim: bool = False) -> "Traced":
        return ~(~self).any(dim, keepdim)

    def argmax(self, dim: int, keepdim: bool = False) -> "Traced":
        values, size = self.contiguous(), self.shape[dim]
        places = arange(size)[(slice(None), *[None] * (self.ndim - 1 - dim % self.ndim))]
        return where(values < values.amax(dim, True), size - 1, places).amin(dim, keepdim)

    def softmax(self, dim: int) -> "Traced":
        raised = (self - self.amax(dim, True)).exp()
        return raised / raised.sum(dim, True)

    def cumsum(self, dim: int) -> "Traced":
        """Of the last axis, in time that grows with the square of its length."""
        assert dim == -1
        places = arange(self.shape[-1])
        return where(places <= places[:, None], self.contiguous()[..., None, :], 0).sum(-1)
