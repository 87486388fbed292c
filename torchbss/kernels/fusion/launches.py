"""Runs a fused function on a back end: one kernel for each variant, and one plan for each set of sizes."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

from torchbss.kernels.fusion.buffers import KIND_OF
from torchbss.kernels.fusion.programs import Layout, Memory, Plan, plan, variant_of

PLANS = 64  # that a function keeps
Launch = Callable[[Plan, list[Tensor]], list[Tensor]]


def layouts(inputs: tuple) -> tuple:
    return tuple([Layout(own.dtype, own.shape, own.stride()) if isinstance(own, Tensor) else own for own in inputs])


def generated(function: Callable, build: Callable[[Callable, tuple], tuple[Memory, Launch]]) -> Callable:
    """``build`` compiles a variant of the function. Inputs that no kernel can take go to the function itself."""
    built = cache(build)

    @lru_cache(PLANS)
    def planned(arguments: tuple) -> tuple[Plan, Launch, bool] | None:
        tensors = [own for own in arguments if isinstance(own, Layout)]
        if any(own.dtype.to_real() not in KIND_OF or not own.shape or 0 in own.shape for own in tensors):
            return None
        variant, numbers = variant_of(arguments)
        memory, launch = built(function, variant)
        return (found := plan(memory, tensors, numbers)) and (found, launch, memory.is_single)

    def kernel(*inputs: Any) -> Any:
        inputs = tuple([own.resolve_conj().resolve_neg() if _is_lazy(own) else own for own in inputs])
        if (found := planned(layouts(inputs))) is None:
            return function(*inputs)
        results = found[1](found[0], [own for own in inputs if isinstance(own, Tensor)])
        return results[0] if found[2] else tuple(results)

    return kernel


def _is_lazy(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_conj() or value.is_neg())
