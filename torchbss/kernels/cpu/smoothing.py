"""The primitives of :mod:`torchbss.kernels.levels` that smooth along the last axis. A task is a run of rows."""

from typing import Any

from torch import Tensor

from torchbss.core.memory import fresh
from torchbss.kernels.cpu.compiler import helper, launch
from torchbss.kernels.cpu.lanes import real_zero, width
from torchbss.kernels.cpu.memory import load, store, total
from torchbss.kernels.cpu.threads import claim, share
from torchbss.kernels.levels import NOISE_BINS, SOURCE_REACH

ROWS_PER_TASK = 64


@helper
def smooth_bands(out: Any, row: Any, size: int, reach: int, padded: Any) -> None:
    """``band_means`` of a row, which may be the same memory as ``out``."""
    if size == 1:
        for i in range(0, len(row), width(row)):
            store(padded, (reach + i,), load(row, (i,)))
    else:
        for band in range(len(out)):
            run, lanes = row[band * size : (band + 1) * size], real_zero(row)
            for i in range(0, len(run), width(row)):
                lanes += load(run, (i,))
            padded[reach + band] = (total(lanes) + (size - len(run)) * row[-1]) / size
    for i in range(reach):
        padded[i], padded[reach + len(out) + i] = padded[reach], padded[reach + len(out) - 1]
    for i in range(0, len(out), width(out)):
        lanes = 0.5 * (load(padded, (i,)) + load(padded, (i + 2 * reach,)))
        for shift in range(1, 2 * reach):
            lanes += load(padded, (i + shift,))
        store(out, (i,), lanes * (0.5 / reach))


def _scratch(rows: Tensor, reach: int) -> Tensor:
    """A padded row for each task."""
    return rows.new_empty(-(-len(rows) // ROWS_PER_TASK), rows.shape[1] + 2 * reach)


def _band_means(team: Any, rows: Any, out: Any, scratch: Any, size: int, reach: int) -> None:
    share(team)
    while True:
        task = claim(team)
        if task >= len(scratch):
            return
        for r in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, len(rows))):
            smooth_bands(out[r], rows[r], size, reach, scratch[task])


def band_means(values: Tensor, width: int, reach: int) -> Tensor:
    rows = values.reshape(-1, values.shape[-1])
    out = rows.new_empty(len(rows), -(-rows.shape[1] // width))
    launch(_band_means, rows.numel(), rows, out, _scratch(out, reach), width, reach)
    return out.view(*values.shape[:-1], out.shape[1])


def _pooled_variances(team: Any, rows: Any, mask: Any, out: Any, scratch: Any, classes: int, least: float) -> None:
    share(team)
    frames, bins = mask.shape[1], rows.shape[1]
    while True:
        task = claim(team)
        if task >= len(scratch):
            return
        for r in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, len(rows))):
            (b, n), row = divmod(r // frames, classes), out[r]
            for f in range(0, bins, width(rows)):
                store(row, (f,), load(rows, (r, f)) + least * mask[b, r % frames])
            size, reach = (NOISE_BINS, 1) if n == classes - 1 else (1, SOURCE_REACH)
            smooth_bands(row[: -(-bins // size)], row, size, reach, scratch[task])
            for f in range(bins - 1 if size > 1 else 0, 0, -1):
                row[f] = row[f // NOISE_BINS]


def pooled_variances(variances: Tensor, mask: Tensor, least: float) -> Tensor:
    rows = variances.flatten(0, 2)
    out = fresh(rows.shape, dtype=rows.dtype)
    scratch = _scratch(rows, SOURCE_REACH)
    launch(_pooled_variances, 8 * rows.numel(), rows, mask.flatten(1), out, scratch, variances.shape[1], least)
    return out.view(variances.shape)
