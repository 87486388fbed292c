"""Turns a short function of plain torch into one kernel for each back end, so that its logic is written once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from torchbss.core.devices import records_graph
from torchbss.kernels.fused_operator import run_fused
from torchbss.kernels.fusion import traced
from torchbss.kernels.fusion.traced import Traced


def traceable[Function: Callable](specification: Function) -> Function:
    """Marks a primitive's specification as one that the back ends generate their kernels from."""
    specification.is_fused = True  # type: ignore[attr-defined]
    return specification


def fused[Function: Callable](function: Function) -> Function:
    """The function as a primitive. It is its own specification, and runs as such when a graph is recorded.

    Its tensors and results have the batch as their first axis, and it treats each item alone. It may use what
    :class:`~torchbss.kernels.fusion.traced.Traced` has, :func:`arange` and :func:`ranked`. Each value of its other
    arguments is compiled for, so none may vary with the length of a signal.

    >>> @fused
    ... def shares(power: Tensor, floor: float) -> Tensor:
    ...     return power / (power.sum(-1, keepdim=True) + floor)
    >>> shares(torch.tensor([[1.0, 3.0]]), 0.0)
    tensor([[0.2500, 0.7500]])
    """
    traceable(function)
    named = getattr(function.__annotations__["return"], "_make", None)

    @wraps(function)
    def call(*inputs: Any) -> Any:
        is_plain = torch.compiler.is_dynamo_compiling() or records_graph(*inputs) or Traced in map(type, inputs)
        results = function(*inputs) if is_plain else run_fused(function, *inputs)
        return named(results) if named else results

    return call  # type: ignore[return-value]


def arange(size: Any, like: Any) -> Tensor:
    """Integers from zero, on the device of ``like``."""
    return traced.arange(size) if isinstance(like, Traced) else torch.arange(size, device=like.device)  # type: ignore[return-value]


def ranked(values: Any, rank: Any) -> Tensor:
    """``(..., 1)``: the entries at these places of the last axis, once sorted. None may be NaN or minus infinity."""
    return traced.ranked(values, rank) if isinstance(values, Traced) else values.sort().values.take_along_dim(rank, -1)  # type: ignore[return-value]
