"""Spares the page faults and garbage collections that can take longer than the work itself."""

import ctypes
import gc
import mmap
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

LEAST_HUGE = 2**22  # bytes from which huge pages are asked for, as NumPy does
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def fresh(*shape: Any, dtype: torch.dtype) -> Tensor:
    """``torch.empty`` on the CPU, in huge pages where Linux grants them on request."""
    tensor = torch.empty(*shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= LEAST_HUGE and _libc is not None:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
    return tensor


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a compiler, whose many small objects would have the collector walk all of torch's again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """For a process of our own: glibc would hand each large tensor back, and then fault its pages in again."""
    if _libc is not None and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting, size in ((trim_threshold, 2**28), (mmap_threshold, 2**25)):
            _libc.mallopt(setting, size)
