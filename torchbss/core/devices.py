"""Where, and in which mode of torch, a computation runs."""

from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor


def choose_device(name: str | None) -> torch.device:
    """The named device once it has proved to work, else CUDA if it is there, else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, depending on how it was built
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0].split('. ')[0]}") from None
    return torch.device(name)


def card_memory(device: torch.device | str) -> int:
    """A GPU's bytes, and zero for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if torch.device(device).type == "cuda" else 0


def records_graph(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(map(getattr, values, repeat("requires_grad"), repeat(False)))


def gradients(enabled: bool) -> AbstractContextManager:
    """``torch.set_grad_enabled``, except under ``torch.export``, which cannot load such a switch again."""
    return nullcontext() if torch.compiler.is_exporting() else torch.set_grad_enabled(enabled)


def is_surely_zero(values: Tensor) -> bool:
    """Whether work that ``values`` switch on can be skipped. They are read only where that is free: on a CPU."""
    return type(values) is Tensor and values.is_cpu and not torch.compiler.is_compiling() and not values.any()
