"""Compiles and launches fused functions. They skip Numba's type inference, and so compile in milliseconds."""

import ctypes
import hashlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor

from torchbss.core.memory import collector_paused, fresh
from torchbss.kernels.cpu import threads
from torchbss.kernels.cpu.cache import KernelCache
from torchbss.kernels.cpu.emitter import Emitter
from torchbss.kernels.cpu.lanes import CODEGEN
from torchbss.kernels.first_call import before_compiling
from torchbss.kernels.fusion import launches
from torchbss.kernels.fusion.programs import Memory, Plan, trace

PACKAGE = Path(__file__).parents[2]
FROM_TORCH = ("exp", "exp2", "log", "log2", "cos", "sin")  # LLVM would call the C library for each lane
_PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_lock = Lock()


@cache
def _routines() -> dict[tuple[str, str], str]:
    """Torch's own vector mathematics, by operation and LLVM type."""
    found = {}
    for op in FROM_TORCH if "+avx2" in CODEGEN.magic_tuple()[2] else ():
        for kind, suffix in (("<8 x float>", "f8"), ("<4 x double>", "d4")):
            if routine := getattr(threads.torch_libraries, name := f"Sleef_{op}{suffix}_u10", None):
                binding.add_symbol(name, ctypes.cast(routine, ctypes.c_void_p).value)
                found[op, kind] = name
    return found


@cache
def _package_digest() -> str:
    """A trace follows calls and constants into any module."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))).hexdigest()


@cache
def _engine() -> Any:
    machine = binding.Target.from_default_triple().create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


@cache
def _entries() -> Any:
    return KernelCache(_compiled).entries


def _compiled(function: Callable, variant: tuple, name: str) -> tuple[Memory, bytes]:
    program = trace(function, variant)
    module = binding.parse_assembly(
        str(Emitter(program, name, lambda op, kind: _routines().get((op, str(kind)))).module)
    )
    return program.memory, CODEGEN._tm.emit_object(module)


def _build(function: Any, variant: tuple) -> tuple[Memory, launches.Launch]:
    key = function.__module__, function.__qualname__, variant, _package_digest(), CODEGEN.magic_tuple(), _routines()
    is_ours, found = str(function.__module__).startswith("torchbss."), None
    name = f"fused_{hashlib.sha256(repr((key, is_ours or id(function))).encode()).hexdigest()[:20]}"
    with _lock:
        with suppress(Exception):  # whatever cannot be loaded is compiled
            found = _entries().load(name)
        if found is None:
            before_compiling()
            with collector_paused():
                found = _compiled(function, variant, name)
            with suppress(RuntimeError, OSError):  # no folder is writable, or the disk is full
                is_ours and _entries().save(name, found)
        if not _engine().get_function_address(name):
            _engine().add_object_file(binding.ObjectFileRef.from_data(found[1]))
            _engine().finalize_object()
        address = _engine().get_function_address(name)
    return found[0], partial(_launch, address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address))


def _launch(address: int, alone: Callable, plan: Plan, inputs: list[Tensor]) -> list[Tensor]:
    if not all(tensor.is_cpu for tensor in inputs):
        raise ValueError(f"the numba back end runs on the CPU, not on {[str(tensor.device) for tensor in inputs]}")
    results = [fresh(shape, dtype=dtype) for dtype, shape in plan.results]
    team, addresses = threads.team_for(plan.items * sum(plan.work)), [own.data_ptr() for own in inputs + results]
    if plan.offsets[-1]:
        start = (scratch := fresh(plan.offsets[-1], dtype=torch.uint8)).data_ptr()  # noqa: F841
        addresses += [start + offset for offset in plan.offsets[:-1]]
    call = array("q", [*team, plan.items, *addresses, *plan.numbers])
    if team[threads.THREADS] > 1:
        _PARALLEL(team[threads.OPENMP])(address, call.buffer_info()[0], team[threads.THREADS], 0)
    else:
        alone(call.buffer_info()[0])
    return results


generated = cache(partial(launches.generated, build=_build))
