"""SIMD vectors for Numba, so that a kernel reads like scalar complex arithmetic.

A ``Lanes`` value is one vector of reals, or two for complex numbers. LLVM maps it to AVX-512 or AVX2, or to pairs of
NEON or SSE registers. Numba's own vectoriser gives up on complex loops and on small matrices.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, models, register_model

# Numba's cache is keyed by the same features, so machines that share one never load each other's width.
CODEGEN = cpu_target.target_context.codegen()
VECTOR_BITS = 512 if "+avx512f" in CODEGEN.magic_tuple()[2] else 256
FAST = ("contract", "nsz")
INT = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, scalar: types.Number) -> None:
        self.scalar = scalar
        self.is_complex = isinstance(scalar, types.Complex)
        self.real = scalar.underlying_float if self.is_complex else scalar
        self.width = VECTOR_BITS // self.real.bitwidth
        self.vector = ir.VectorType(ir.FloatType() if self.real.bitwidth == 32 else ir.DoubleType(), self.width)
        super().__init__(f"Lanes({scalar})")

    def of_kind(self, is_complex: bool) -> "Lanes":
        return Lanes(getattr(types, f"complex{2 * self.real.bitwidth}") if is_complex else self.real)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.ArrayType(lanes.vector, 1 + lanes.is_complex))


def _lanes_of(kind: types.Type) -> Lanes:
    """The lanes that match an array, a scalar or other lanes."""
    kind = getattr(kind, "dtype", kind)
    return kind if isinstance(kind, Lanes) else Lanes(kind)


def shuffle(builder: Any, first: ir.Value, second: ir.Value, picks: Any) -> ir.Value:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def splat(builder: Any, scalar: ir.Value, width: int) -> ir.Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), None), scalar, INT(0))
    return shuffle(builder, one, one, [0] * width)


def vector_parts(context: Any, builder: Any, value: ir.Value, kind: types.Type, lanes: Lanes) -> list[ir.Value]:
    """The real vector and, if complex, the imaginary one. A scalar fills every lane."""
    if isinstance(kind, Lanes):
        return cgutils.unpack_tuple(builder, value, 1 + kind.is_complex)
    is_complex = isinstance(kind, types.Complex)
    value = context.cast(builder, value, kind, lanes.of_kind(is_complex).scalar)
    scalars = cgutils.unpack_tuple(builder, value, 2) if is_complex else [value]
    return [splat(builder, scalar, lanes.width) for scalar in scalars]


def call_llvm(builder: Any, name: str, result: ir.Type, *arguments: ir.Value, fastmath: tuple = ()) -> ir.Value:
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(result, [a.type for a in arguments]), name
    )
    return builder.call(function, arguments, fastmath=fastmath)


def _math(builder: Any, name: str, *vectors: ir.Value, fastmath: tuple = ()) -> ir.Value:
    kind = vectors[0].type
    return call_llvm(
        builder, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *vectors, fastmath=fastmath
    )


def elementwise(*names: Any, is_complex: Callable[..., bool] = lambda *kinds: any(kinds), arity: int = 1) -> Callable:
    """Defines operators, or the decorated function itself, on lanes. The body takes and returns lists of parts."""

    def define(body: Callable) -> Callable:
        def generic(self: Any, args: tuple, _: dict) -> Any:
            lanes = [kind for kind in args if isinstance(kind, Lanes)]
            if lanes and len(args) == arity:
                kinds = [isinstance(getattr(kind, "scalar", kind), types.Complex) for kind in args]
                return signature(lanes[0].of_kind(is_complex(*kinds)), *args)

        def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
            parts = [
                vector_parts(context, builder, *pair, sig.return_type) for pair in zip(args, sig.args, strict=True)
            ]
            return cgutils.pack_array(builder, body(builder, *parts))

        patterns = [(Lanes,), (Lanes, types.Number), (types.Number, Lanes), (Lanes, Lanes), (Lanes,) * arity]
        for name in names or (body,):
            template = type("LanesTemplate", (AbstractTemplate,), {"key": name, "generic": generic})
            infer_global(name, types.Function(template))
            for pattern in {pattern for pattern in patterns if len(pattern) == arity}:
                lower_builtin(name, *pattern)(lower)
        return body

    return define


def _never(*kinds: bool) -> bool:
    return False


@elementwise(operator.add, operator.iadd, arity=2)
def _add(builder: Any, a: list, b: list) -> list:
    return [builder.fadd(p, q, flags=FAST) for p, q in zip(a, b, strict=False)] + a[len(b) :] + b[len(a) :]


@elementwise(operator.neg)
def _negate(builder: Any, a: list) -> list:
    return [builder.fneg(part, flags=FAST) for part in a]


@elementwise(operator.sub, operator.isub, arity=2)
def _subtract(builder: Any, a: list, b: list) -> list:
    return _add(builder, a, _negate(builder, b))


@elementwise(operator.mul, operator.imul, arity=2)
def _multiply(builder: Any, a: list, b: list) -> list:
    products = [builder.fmul(p, q, flags=FAST) for p in a for q in b]
    if len(products) < 4:
        return products
    return [builder.fsub(products[0], products[3], flags=FAST), builder.fadd(products[1], products[2], flags=FAST)]


@elementwise(operator.truediv, operator.itruediv, arity=2)
def _divide(builder: Any, a: list, real: list) -> list:
    (divisor,) = real
    return [builder.fdiv(part, divisor, flags=FAST) for part in a]


@elementwise(operator.pow, arity=2)
def _power(builder: Any, base: list, exponent: list) -> list:
    return [_math(builder, "pow", *base, *exponent)]


@elementwise(abs)
def _absolute(builder: Any, real: list) -> list:
    return [_math(builder, "fabs", *real)]


@elementwise()
def conj(*arguments: Any) -> Any:
    builder, a = arguments
    return a[:1] + _negate(builder, a[1:])


@elementwise(is_complex=_never)
def real(*arguments: Any) -> Any:
    return arguments[1][:1]


@elementwise(is_complex=_never)
def imaginary(*arguments: Any) -> Any:
    return arguments[1][1:]


@elementwise(is_complex=_never)
def abs2(*arguments: Any) -> Any:
    builder, a = arguments
    return _multiply(builder, a, conj(builder, a))[:1]


@elementwise()
def sqrt(*arguments: Any) -> Any:
    builder, a = arguments
    return [_math(builder, "sqrt", *a)]


@elementwise()
def log(*arguments: Any) -> Any:
    builder, a = arguments
    return [_math(builder, "log", *a)]


@elementwise()
def rsqrt(*arguments: Any) -> Any:
    """``1 / sqrt(a)`` for positive ``a``. In single precision it is a refined estimate, good to a few last bits."""
    builder, (a,) = arguments
    one = ir.Constant(a.type, [1.0] * a.type.count)
    return [builder.fdiv(one, _math(builder, "sqrt", a, fastmath=("fast",)), flags=("fast",))]


@elementwise(arity=3)
def if_negative(*arguments: Any) -> Any:
    """``if_negative(test, then, otherwise)``, lane by lane."""
    builder, (test,), then, otherwise = arguments
    negative = builder.fcmp_ordered("<", test, ir.Constant(test.type, None))
    return [builder.select(negative, p, q) for p, q in zip(then, otherwise, strict=True)]


@intrinsic
def width(_: Any, like: types.Type) -> Any:
    """How many lanes hold values like these."""
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, _lanes_of(like).width)


@intrinsic
def keep_rolled(_: Any) -> Any:
    """Stops LLVM from unrolling the enclosing loop, which would spill its sums and take long to compile."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=["convergent", "nounwind"])

    return types.void(), lower


def _zero(kind: Callable[[Lanes], Lanes]) -> Any:
    def zero(_: Any, like: types.Type) -> Any:
        lanes = kind(_lanes_of(like))
        return lanes(like), lambda context, *_: context.get_constant_null(lanes)

    return intrinsic(zero)


real_zero = _zero(lambda lanes: lanes.of_kind(False))
zero_like = _zero(lambda lanes: lanes)
