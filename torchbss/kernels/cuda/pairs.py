"""Complex tiles as (real, imaginary) pairs, since Triton has no complex type. Sums keep their axis."""

from typing import TypeAlias

import triton
import triton.language as tl

from torchbss.kernels import reference, rules, spatial

Pair: TypeAlias = tl.tuple  # noqa: UP040 (Triton takes only a class as an annotation)
FLOOR, LOADING, TINY = tl.constexpr(reference.FLOOR), tl.constexpr(rules.LOADING), tl.constexpr(rules.TINY)
SILENCE = tl.constexpr(spatial.SILENCE)


@triton.jit
def _pointers(array: tl.tensor, index: tl.tensor, mask: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Pointers whose tile Triton will deal out to threads from its last axis on, whatever the order in memory.

    It deals out the most contiguous axis first, and its releases break ties differently. The claimed contiguity does
    nothing else: an access is never wider than the alignment, which is one byte on all axes but a pair's.
    Triton fails on these hints if it can see that ``index`` is the same everywhere, so such an index adds
    ``lane // LANES``, a zero that only a later stage of the compiler recognises.
    """
    pointers = array + tl.broadcast(index, mask)[0]
    rank: tl.constexpr = len(pointers.shape)
    pointers = tl.multiple_of(pointers, (1, 1, 1, 1, 1, 1, ALIGNMENT)[7 - rank :])
    return tl.max_contiguous(pointers, (1, 2, 4, 8, 16, 32, 64)[7 - rank :])


@triton.jit
def load_real(array: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where masked."""
    return tl.load(_pointers(array, index, mask, 1), mask, 0.0)


@triton.jit
def store_real(array: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(_pointers(array, index, mask, 1), value, mask)


@triton.jit
def _both_parts(array: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    index, mask = tl.expand_dims(2 * index, -1) + tl.arange(0, 2), tl.expand_dims(mask, -1)
    return _pointers(array, index, mask, array.dtype.element_ty.primitive_bitwidth // 4), mask


@triton.jit
def load(array: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Pair:
    pointers, mask = _both_parts(array, index, mask)
    return tl.split(tl.load(pointers, mask, 0.0))


@triton.jit
def store(array: tl.tensor, index: tl.tensor, z: Pair, mask: tl.tensor) -> None:
    pointers, mask = _both_parts(array, index, mask)
    tl.store(pointers, tl.join(z[0], z[1]), mask)


@triton.jit
def zeros(shape: tl.tuple, array: tl.tensor) -> Pair:
    zero = tl.full(shape, 0, array.dtype.element_ty)
    return zero, zero


@triton.jit
def abs2(z: Pair) -> tl.tensor:
    return z[0] * z[0] + z[1] * z[1]


@triton.jit
def conj(z: Pair) -> Pair:
    return z[0], -z[1]


@triton.jit
def scaled(z: Pair, gain: tl.tensor) -> Pair:
    return z[0] * gain, z[1] * gain


@triton.jit
def plus_scaled(z: Pair, a: Pair, gain: tl.tensor) -> Pair:
    return z[0] + a[0] * gain, z[1] + a[1] * gain


@triton.jit
def product(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def plus_product(z: Pair, a: Pair, b: Pair) -> Pair:
    return z[0] + a[0] * b[0] - a[1] * b[1], z[1] + a[0] * b[1] + a[1] * b[0]


@triton.jit
def minus_product(z: Pair, a: Pair, b: Pair) -> Pair:
    return z[0] - a[0] * b[0] + a[1] * b[1], z[1] - a[0] * b[1] - a[1] * b[0]


@triton.jit
def select(mask: tl.tensor, a: Pair, b: Pair) -> Pair:
    return tl.where(mask, a[0], b[0]), tl.where(mask, a[1], b[1])


@triton.jit
def only(mask: tl.tensor, z: Pair) -> Pair:
    return tl.where(mask, z[0], 0.0), tl.where(mask, z[1], 0.0)


@triton.jit
def total(z: Pair, axis: tl.constexpr) -> Pair:
    return tl.sum(z[0], axis, keep_dims=True), tl.sum(z[1], axis, keep_dims=True)


@triton.jit
def dot(a: Pair, b: Pair, axis: tl.constexpr) -> Pair:
    """``sum a b``, with no conjugate."""
    return total(product(a, b), axis)


@triton.jit
def pick(z: Pair, mask: tl.tensor, axis: tl.constexpr) -> Pair:
    """The one entry along an axis where the mask holds: tiles cannot be indexed."""
    return total(only(mask, z), axis)
