"""Moves lanes between arrays, the stack and scalars."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from torchbss.kernels.cpu.lanes import INT, Lanes, call_llvm, shuffle, splat, vector_parts


def _lanes_at(context: Any, builder: Any, kind: types.Array, shape: Any, value: ir.Value, place: Callable) -> ir.Value:
    """A dense array of that shape, whose memory is ``place(element, count)``."""
    sizes = cgutils.unpack_tuple(builder, context.cast(builder, value, shape, types.UniTuple(types.intp, len(shape))))
    element = context.get_data_type(kind.dtype)
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(element))
    count = itemsize.type(1)
    strides: list = []
    for size in reversed(sizes):
        strides.insert(0, builder.mul(count, itemsize))
        count = builder.mul(count, size)
    array = context.make_array(kind)(context, builder)
    populate_array(array, data=place(element, count), shape=sizes, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()


def _array_on_stack(allocate: Callable) -> Any:
    def make(_: Any, like: Lanes, shape: types.UniTuple) -> Any:
        kind = types.Array(like, len(shape), "C")

        def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
            return _lanes_at(context, builder, kind, shape, args[1], partial(allocate, builder))

        return kind(like, shape), lower

    return intrinsic(make)


@intrinsic
def as_lanes(_: Any, scratch: types.Array, shape: types.UniTuple) -> Any:
    """The memory of a fresh tensor, which is aligned, as lanes of its own type."""
    kind = types.Array(Lanes(scratch.dtype), len(shape), "C")

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        data = context.make_array(scratch)(context, builder, args[0]).data
        return _lanes_at(context, builder, kind, shape, args[1], lambda own, _: builder.bitcast(data, own.as_pointer()))

    return kind(scratch, shape), lower


# ``stack(like, shape)``: uninitialised lanes that last until the function returns. Never call it in a loop.
stack = _array_on_stack(lambda builder, element, count: builder.alloca(element, count))
# The same for at most 64 values. When the shape is a constant, LLVM keeps them in registers.
registers = _array_on_stack(lambda builder, element, _: cgutils.alloca_once(builder, element, 64))


def _pointer(
    context: Any, builder: Any, kind: types.Array, array: ir.Value, index_kind: Any, index: ir.Value
) -> ir.Value:
    indices = cgutils.unpack_tuple(
        builder, context.cast(builder, index, index_kind, types.UniTuple(types.intp, kind.ndim))
    )
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), indices)


def _run_of_memory(context: Any, builder: Any, sig: Any, args: tuple) -> tuple:
    """For ``(array, index)``: a pointer to a vector of its last axis, its type, whether it all exists, and a mask."""
    kind, lanes = sig.args[0], Lanes(sig.args[0].dtype)
    reals = lanes.width * (1 + lanes.is_complex)
    pointer = _pointer(context, builder, kind, args[0], sig.args[1], args[1])
    length = builder.extract_value(context.make_array(kind)(context, builder, args[0]).shape, kind.ndim - 1)
    left = builder.sub(length, builder.extract_value(args[1], kind.ndim - 1))
    places = ir.Constant(ir.VectorType(INT, reals), [i // (1 + lanes.is_complex) for i in range(reals)])
    mask = builder.icmp_signed("<", places, splat(builder, builder.trunc(left, INT), reals))
    vector = ir.VectorType(lanes.vector.element, reals)
    return (
        builder.bitcast(pointer, vector.as_pointer()),
        vector,
        builder.icmp_signed(">=", left, left.type(lanes.width)),
        mask,
    )


@intrinsic
def load(_: Any, array: types.Array, index: types.BaseTuple) -> Any:
    """Consecutive elements of the last axis from ``index`` on, with zeros past its end."""
    lanes = Lanes(array.dtype)

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        pointer, vector, is_whole, mask = _run_of_memory(context, builder, sig, args)
        slot = cgutils.alloca_once(builder, vector)
        with builder.if_else(is_whole, likely=True) as (whole, tail):
            with whole:
                builder.store(builder.load(pointer, align=1), slot)
            with tail:
                name = f"llvm.masked.load.v{vector.count}{vector.element.intrinsic_name}.p0"
                builder.store(call_llvm(builder, name, vector, pointer, INT(1), mask, ir.Constant(vector, None)), slot)
        run, step = builder.load(slot), 1 + lanes.is_complex
        return cgutils.pack_array(
            builder, [shuffle(builder, run, run, range(i, vector.count, step)) for i in range(step)]
        )

    return lanes(array, index), lower


@intrinsic
def store(_: Any, array: types.Array, index: types.BaseTuple, value: Lanes) -> Any:
    """The reverse of :func:`load`: lanes past the end are dropped."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> None:
        pointer, vector, is_whole, mask = _run_of_memory(context, builder, sig, args)
        parts = vector_parts(context, builder, args[2], value, value)
        picks = [lane + part * value.width for lane in range(value.width) for part in range(len(parts))]
        run = shuffle(builder, parts[0], parts[-1], picks)
        with builder.if_else(is_whole, likely=True) as (whole, tail):
            with whole:
                builder.store(run, pointer, align=1)
            with tail:
                name = f"llvm.masked.store.v{vector.count}{vector.element.intrinsic_name}.p0"
                call_llvm(builder, name, ir.VoidType(), run, pointer, INT(1), mask)

    return types.void(array, index, value), lower


@intrinsic
def prefetch(_: Any, array: types.Array, index: types.BaseTuple) -> Any:
    """Asks for an element to be brought into the second cache. It need not exist."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> None:
        pointer = builder.bitcast(_pointer(context, builder, array, args[0], index, args[1]), cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))

    return types.void(array, index), lower


def _scalar(context: Any, builder: Any, lanes: Lanes, parts: list) -> ir.Value:
    return cgutils.make_anonymous_struct(builder, parts) if lanes.is_complex else parts[0]


@intrinsic
def total(_: Any, value: Lanes) -> Any:
    """The sum over lanes, as a scalar."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        parts = vector_parts(context, builder, args[0], value, value)
        picks = [lane + part * value.width for lane in range(value.width) for part in range(len(parts))]
        run = shuffle(builder, parts[0], parts[-1], picks)
        while (count := run.type.count) > len(parts):
            run = builder.fadd(
                *(shuffle(builder, run, run, half) for half in (range(count // 2), range(count // 2, count)))
            )
        return _scalar(context, builder, value, [builder.extract_element(run, INT(i)) for i in range(len(parts))])

    return value.scalar(value), lower


def _lane_pointers(context: Any, builder: Any, sig: Any, args: tuple) -> list[ir.Value]:
    lanes = sig.args[0].dtype
    pointer = _pointer(context, builder, sig.args[0], args[0], sig.args[1], args[1])
    first = builder.gep(builder.bitcast(pointer, lanes.vector.element.as_pointer()), [args[2]])
    return [builder.gep(first, [INT(part * lanes.width)]) for part in range(1 + lanes.is_complex)]


@intrinsic
def get_lane(_: Any, array: types.Array, index: types.BaseTuple, lane: types.Integer) -> Any:
    """One lane of ``array[index]``, as a scalar."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        return _scalar(
            context, builder, array.dtype, [builder.load(p) for p in _lane_pointers(context, builder, sig, args)]
        )

    return array.dtype.scalar(array, index, types.intp), lower


@intrinsic
def set_lane(_: Any, array: types.Array, index: types.BaseTuple, lane: types.Integer, value: types.Number) -> Any:
    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> None:
        parts = cgutils.unpack_tuple(builder, args[3], 2) if array.dtype.is_complex else [args[3]]
        for part, pointer in zip(parts, _lane_pointers(context, builder, sig, args), strict=True):
            builder.store(part, pointer)

    return types.void(array, index, types.intp, array.dtype.scalar), lower


@intrinsic
def flat(_: Any, array: types.Array) -> Any:
    """A one-dimensional view. It compiles much faster than ``reshape``."""
    kind = array.copy(ndim=1)

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        whole, view = context.make_array(array)(context, builder, args[0]), context.make_array(kind)(context, builder)
        size = whole.itemsize
        populate_array(view, data=whole.data, shape=[whole.nitems], strides=[size], itemsize=size, meminfo=None)
        return view._getvalue()

    return kind(array), lower
