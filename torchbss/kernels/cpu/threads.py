"""Runs a kernel on torch's own threads.

A second pool would fight torch's workers, which keep spinning after each operator, for the same cores. A kernel
starts with ``share(team)``, and then takes tasks with ``claim(team)`` until none is left. One that works in phases
divides each among the team's members instead, with a ``barrier(team)`` between them.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORK_PER_THREAD = 100_000  # multiply-adds; with fewer, a second thread costs more than it saves
NEXT_TASK, THREADS, OPENMP, BARRIER, TEAM_SIZE = range(5)  # the fields of a team
_RELEASE_THREADS = 1  # omp_pause_soft

# Symbols are looked up through torch's extension, to get the OpenMP runtime that torch itself uses.
torch_libraries = ctypes.CDLL(torch._C.__file__)
_openmp_parallel, _openmp_barrier = (
    ctypes.cast(getattr(torch_libraries, name, 0), ctypes.c_void_p).value for name in ("GOMP_parallel", "GOMP_barrier")
)
if hasattr(torch_libraries, "omp_pause_resource_all") and hasattr(os, "register_at_fork"):
    # A child would wait for ever on the threads that only its parent has.
    os.register_at_fork(before=lambda: torch_libraries.omp_pause_resource_all(_RELEASE_THREADS))


def runs_natively() -> bool:
    """Whether :func:`share` starts the threads. If not, each thread enters the kernel from Python."""
    return bool(_openmp_parallel)


def team_for(work: int) -> list[int]:
    """For a job of about ``work`` multiply-adds."""
    n_threads = torch.get_num_threads() if work >= 2 * WORK_PER_THREAD else 1
    return [0, n_threads, _openmp_parallel, _openmp_barrier] if n_threads > 1 and runs_natively() else [0, 1, 0, 0]  # type: ignore[list-item]


def run(kernel: Callable[..., None], work: int, *arguments: Any) -> None:
    """Calls ``kernel(team, *arguments)``, a job of about ``work`` multiply-adds."""
    team = np.array(team_for(work))
    if runs_natively() or work < 2 * WORK_PER_THREAD or (n_threads := torch.get_num_threads()) == 1:
        return kernel(team, *arguments)
    with ThreadPoolExecutor(n_threads) as pool:
        for job in [pool.submit(kernel, team, *arguments) for _ in range(n_threads)]:
            job.result()


def _field(context: Any, builder: Any, kind: types.Array, team: ir.Value, index: int) -> ir.Value:
    return cgutils.gep(builder, context.make_array(kind)(context, builder, team).data, index)


@intrinsic
def claim(_: Any, team: types.Array) -> Any:
    """The next task's number."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        one = context.get_constant(team.dtype, 1)
        return builder.atomic_rmw("add", _field(context, builder, team, args[0], NEXT_TASK), one, "monotonic")

    return team.dtype(team), lower


@intrinsic
def share(_: Any, team: types.Array) -> Any:
    """Calls the enclosing kernel again on every thread of the team, without Python, and says whether it did.

    No task is left afterwards.
    """

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> ir.Value:
        kernel, int32 = builder.function, ir.IntType(32)
        threads, openmp = (_field(context, builder, team, args[0], index) for index in (THREADS, OPENMP))
        count = builder.load(threads)
        with builder.if_then(is_shared := builder.icmp_signed(">", count, count.type(1))):
            builder.store(count.type(1), threads)
            packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, kernel.args))
            entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [packed.type]), f"{kernel.name}.thread")
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            inner.call(
                kernel, cgutils.unpack_tuple(inner, inner.load(entry.args[0]), len(kernel.args)), attrs=["noinline"]
            )
            inner.ret_void()
            kind = ir.FunctionType(ir.VoidType(), [entry.type, packed.type, int32, int32])
            parallel = builder.inttoptr(builder.load(openmp), kind.as_pointer())
            builder.call(parallel, [entry, packed, builder.trunc(count, int32), int32(0)])
        return is_shared

    return types.boolean(team), lower


@intrinsic
def barrier(_: Any, team: types.Array) -> Any:
    """Waits for all the threads that :func:`share` started."""

    def lower(context: Any, builder: Any, sig: Any, args: tuple) -> None:
        address = builder.load(_field(context, builder, team, args[0], BARRIER))
        with builder.if_then(builder.icmp_signed("!=", address, address.type(0))):
            builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])

    return types.void(team), lower
