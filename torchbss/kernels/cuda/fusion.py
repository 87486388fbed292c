"""Builds and launches a fused program as a Triton kernel.

A large level is a launch, whose tiles are shared among many blocks. Small levels in a row are one block's an item.
"""

import hashlib
import linecache
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import groupby
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbss.kernels.cuda import tiling
from torchbss.kernels.cuda.launcher import require_device, tiles
from torchbss.kernels.cuda.writer import Writer
from torchbss.kernels.fusion import launches
from torchbss.kernels.fusion.nodes import maximum
from torchbss.kernels.fusion.programs import Layout, Memory, Plan, trace

FEW_TRIPS = 16  # that take one block about as long as a launch does
MOST_BLOCKS = 16384  # many times what a large card runs at once
VIEWED = {torch.bool: torch.uint8, torch.complex64: torch.int64}


def _build(function: Any, variant: tuple) -> tuple[Memory, launches.Launch]:
    program, layouts = trace(function, variant, tiling.looped_axes), [own for own in variant if isinstance(own, Layout)]
    n_numbers = len(program.buffers) - min(0, *(min(own.shape + own.strides) for own in layouts))
    writer = Writer(program, name := f"fused_{function.__name__.strip('_')}", n_numbers)
    source, names = "\n".join(writer.lines) + "\n", {"tl": tl, "__name__": __name__}
    path = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:20]}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads a kernel's source
    exec(compile(source, path, "exec"), names)
    pointers = [f"given{i}" for i in range(len(layouts))]  # a view may start anywhere
    kernel = triton.jit(names[name], do_not_specialize=writer.sizes, do_not_specialize_on_alignment=pointers)
    levels = [[tiling.tiling(stage) for stage in stages] for stages in program.levels]
    widths = [reduce(maximum, (tile.count for tile in level)) for level in levels]
    trips = [sum(tile.count * tile.trips for tile in level) for level in levels]
    return replace(program.memory, work=widths + trips), partial(_launch, kernel)


def _plain(tensor: Tensor) -> Tensor:
    require_device(tensor)
    if tensor.dtype in VIEWED:
        return tensor.view(VIEWED[tensor.dtype])
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _runs(plan: Plan) -> Iterator[tuple[int, int, int]]:
    """Each launch's first level, the level after its last, and the blocks of an item."""
    count, most = len(plan.work) // 2, tiles(MOST_BLOCKS, plan.items)
    blocks = [min(plan.work[level], most) if plan.work[count + level] > FEW_TRIPS else 1 for level in range(count)]
    for _, run in groupby(range(count), lambda level: blocks[level] == 1 or -level):
        levels = list(run)
        yield levels[0], levels[-1] + 1, blocks[levels[0]]


def _launch(kernel: Any, plan: Plan, inputs: list[Tensor]) -> list[Tensor]:
    results = [inputs[0].new_empty(shape, dtype=dtype) for dtype, shape in plan.results]
    scratch = inputs[0].new_empty(max(plan.offsets[-1], 1), dtype=torch.uint8)
    arguments = *map(_plain, inputs + results), scratch, *plan.offsets[:-1], *plan.numbers
    with torch.cuda.device_of(scratch):
        for run in _runs(plan):
            kernel[(plan.items * run[-1],)](
                *arguments, *run, num_warps=tiling.WARPS, num_stages=1, enable_fp_fusion=False
            )
    return results


generated = cache(partial(launches.generated, build=_build))
