"""Declares and launches kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from torchbss.kernels.first_call import announce

WARP = 32
INTERPRETED = triton.knobs.runtime.interpret


def _after_compiling(src: Any, cache_hit: bool, **_: Any) -> None:
    if not cache_hit and getattr(src, "fn", src).__module__.startswith("torchbss."):
        announce("GPU")


triton.knobs.compilation.listener = triton.knobs.compilation.listener or _after_compiling


def kernel(function: Callable[..., None]) -> Any:
    """``triton.jit``, but arguments annotated ``int`` never cause a new build: one serves every batch and length."""
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


def padded(size: int) -> int:
    """The next power of two, as every axis of a tile must be."""
    return 1 << (size - 1).bit_length()


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def require_device(tensor: Tensor) -> None:
    if tensor.is_cpu and not INTERPRETED:
        raise ValueError("the triton back end runs on CUDA tensors, or on the CPU with TRITON_INTERPRET=1")


def _plain(tensor: Tensor) -> Tensor:
    """Dense, real and aligned, so that a complex number is one load."""
    require_device(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.data_ptr() % 16:
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def launch(function: Any, programs: int, *arguments: Any, num_warps: int = 1, **constants: Any) -> None:
    """Runs a kernel on its first argument's device and current stream. Tensors that it fills must be fresh."""
    plain = [_plain(value) if isinstance(value, Tensor) else value for value in arguments]
    with torch.cuda.device_of(plain[0]):
        function[(programs,)](*plain, num_warps=num_warps, num_stages=1, enable_fp_fusion=True, **constants)
