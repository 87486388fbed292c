"""Compiles each kernel once a machine for each dtype and set of constants."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

from torchbss.core.memory import collector_paused
from torchbss.kernels.cpu import threads
from torchbss.kernels.cpu.cache import KernelCache
from torchbss.kernels.first_call import announce, before_compiling

if numba.config.DISABLE_JIT:  # the automatic choice then falls back to plain torch
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels only exist as machine code")

# The specifications whose constants kernels compile in.
WITH_CONSTANTS = (
    "beamforming",
    "delays",
    "floors",
    "levels",
    "paths",
    "reference",
    "rules",
    "shares",
    "spatial",
    "toeplitz",
    "tracking",
)
# Kernels allocate nothing, so they need no reference counts.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
helper: Callable[[Callable], Callable] = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
inlined: Callable[[Callable], Callable] = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


@cache
def _source_digest() -> str:
    """Numba's cache watches only a kernel's own file, and would miss a change to what it calls."""
    folder = Path(__file__).parent
    own = sorted(path for path in folder.glob("*.py") if path.stem not in ("emitter", "fusion"))
    sources = [*own, *(folder.with_name(f"{name}.py") for name in WITH_CONSTANTS)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


def _with_constants(function: Any, constants: dict[str, Any]) -> Any:
    """A copy with these globals replaced, in the inlined functions that it calls too.

    Numba optimises a function before it inlines it, and a loop whose length is unknown then is never unrolled.
    """
    names = {**function.__globals__, **constants}
    for name in function.__code__.co_names:
        callee: Any = names.get(name)
        if _is_inlined(callee) and (
            own := {key: constants[key] for key in sorted(_reads(callee.py_func) & set(constants))}
        ):
            names[name] = _specialised(callee.py_func, **own)
    copy = FunctionType(function.__code__, names)
    labels = [str(getattr(value, "__name__", value)) for value in constants.values()]
    copy.__name__ = "_".join([function.__name__, *labels])
    copy.__qualname__ = f"{copy.__name__}_{_source_digest()}"
    return copy


@cache
def _specialised(function: Any, **constants: Any) -> Any:
    """Kernels that agree on these constants share it, and so compile it once."""
    return inlined(_with_constants(function, constants))


@cache
def _reads(function: Any) -> frozenset[str]:
    """The globals that it names, and those of the inlined functions that it calls."""
    names = function.__code__.co_names
    callees = [callee.py_func for name in names if _is_inlined(callee := function.__globals__.get(name))]
    return frozenset(names).union(*map(_reads, callees))


def _is_inlined(value: Any) -> bool:
    return getattr(value, "targetoptions", {}).get("forceinline", False)


@cache
def compiled(function: Any, **constants: Any) -> Callable[..., None]:
    kernel: Any = numba.njit(nogil=True, **_OPTIONS)(_with_constants(function, constants))
    with suppress(RuntimeError, OSError):  # no folder is writable, so each process compiles for itself
        kernel._cache = KernelCache(kernel.py_func)
    build = kernel._compiler.compile

    def announced(*signature: Any) -> Any:
        before_compiling()
        announce("CPU")
        with collector_paused():
            return build(*signature)

    kernel._compiler.compile = announced
    return kernel


def array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory if that is contiguous, else a copy."""
    try:  # asking first would cost as much again
        return tensor.contiguous().numpy()
    except (RuntimeError, TypeError):  # it needs a gradient, is a lazy conjugate, or lies elsewhere
        pass
    if not tensor.is_cpu:
        raise ValueError(f"the numba back end runs on the CPU, not on {tensor.device}")
    return tensor.contiguous().numpy(force=True)


def per_bin(matrices: torch.Tensor) -> np.ndarray:
    """``(B, F, ...)`` as ``(B, F, element)``."""
    values = array(matrices)
    return values.reshape(*values.shape[:2], -1)


@cache
def absent(dtype: torch.dtype, axes: int) -> np.ndarray:
    """Stands for an input that is None, so that one compiled kernel serves both cases."""
    return np.empty((0,) * axes, str(dtype).removeprefix("torch."))


def launch(function: Callable[..., None], work: int, *arguments: Any, **constants: Any) -> None:
    """Runs a kernel of about ``work`` multiply-adds. Tensors that it fills must be contiguous."""
    arrays = [array(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    threads.run(compiled(function, **constants), work, *arrays)
