"""Chooses which implementation runs a primitive."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from torchbss.kernels import comparison, first_call

# name: (module, the device on which it is the automatic choice)
BACKENDS = {"reference": ("reference", None), "numba": ("cpu", "cpu"), "triton": ("cuda", "cuda")}
Primitive = Callable[..., Any]
_requested = os.environ.get("TORCHBSS_BACKEND", "auto")
_failed: set[str] = set()
_compares_all = False
_errors: dict[tuple, float] = {}  # of each variant of a kernel that has been compared with its specification


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block on ``"reference"``, ``"numba"``, ``"triton"`` or ``"auto"``. It loads, or this raises.

    The choice holds for the whole process, backward threads included. ``TORCHBSS_BACKEND`` sets the default.

    >>> import torchbss
    >>> with torchbss.use_backend("reference"):
    ...     Y = torchbss.AuxIVA(n_iter=2)(torch.randn(2, 5, 40, dtype=torch.cfloat))
    """
    global _requested
    if name != "auto":
        _load(name)
    previous, _requested = _requested, name
    try:
        yield
    finally:
        _requested = previous


@cache
def _load(name: str) -> ModuleType:
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose from auto, {', '.join(BACKENDS)}")
    return import_module(f"torchbss.kernels.{BACKENDS[name][0]}")


def _give_up(name: str, error: Exception) -> None:
    if name not in _failed:
        _failed.add(name)
        _automatic.cache_clear()
        cause = " ".join(str(error).strip().splitlines()[-1:])
        warnings.warn(f"torchbss runs on plain torch, as {name} failed: {type(error).__name__}: {cause}", stacklevel=2)


def _guarded(name: str, specification: Primitive, device: torch.device, *inputs: Any) -> Any:
    try:
        return first_call.attempt(_kernel(name, specification, device), specification, inputs)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a missing C compiler, an old driver and a compiler's fault each raise their own kind
        result = specification(*inputs)  # if this raises too, the input was at fault
        _give_up(name, error)
        return result


def _kernel(name: str, specification: Primitive, device: torch.device) -> Primitive:
    if hasattr(specification, "is_fused"):
        kernel = getattr(_load(name), "generated", lambda function: function)(specification)
    else:
        kernel = getattr(_load(name), specification.__name__, specification)
    # A GPU's machine code is made by a compiler and for a card that the tests may never have met.
    is_doubted = kernel is not specification and (device.type == "cuda" or _compares_all)
    return partial(_compared_first, kernel, specification) if is_doubted else kernel


def _compared_first(kernel: Primitive, specification: Primitive, *inputs: Any) -> Any:
    key = comparison.variant(specification, inputs)
    # A comparison reads the device, which the recording of a CUDA graph forbids.
    if key not in _errors and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        first_call.before_compiling()
        _errors[key] = comparison.error(kernel, specification, inputs)
    if _errors.get(key, 0) > 1:
        raise ArithmeticError(f"the kernel {key[0]} differs from plain torch by {_errors[key]:.3g} times the tolerance")
    return kernel(*inputs)


@contextmanager
def compared() -> Iterator[dict[str, float]]:
    """Compares each kernel's first use in the block with its specification, on a CPU too.

    The dictionary then holds each primitive's largest error, as a multiple of the tolerance.
    """
    global _compares_all
    worst: dict[str, float] = {}
    _errors.clear()
    _compares_all = True
    try:
        yield worst
    finally:
        _compares_all = False
        for (name, *_), error in _errors.items():
            worst[name] = max(error, worst.get(name, 0))


@cache
def _automatic(specification: Primitive, device: torch.device) -> Primitive:
    for name, (_, home) in BACKENDS.items():
        if home == device.type and name not in _failed:
            return partial(_guarded, name, specification, device)
    return specification


def implementation(specification: Primitive, device: torch.device) -> Primitive:
    """The back end's namesake of a specification, or the specification itself if there is none.

    On a GPU, each variant of a kernel is first compared with the specification. When a kernel fails or differs, the
    automatic choice falls back to plain torch for good, with one warning. A request raises.
    """
    return _automatic(specification, device) if _requested == "auto" else _kernel(_requested, specification, device)
