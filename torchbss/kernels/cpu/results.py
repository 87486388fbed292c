"""Makes the results of kernels that run for microseconds. NumPy allocates in a third of the time that torch takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbss.kernels.cpu.compiler import launch

_REAL = {
    torch.float32: np.float32,
    torch.complex64: np.float32,
    torch.float64: np.float64,
    torch.complex128: np.float64,
}
_COMPLEX = {dtype: np.result_type(real, np.complex64) for dtype, real in _REAL.items()}


def reals(like: Tensor, *shape: int) -> np.ndarray:
    return np.empty(shape, _REAL[like.dtype])


def complexes(like: Tensor, *shape: int) -> np.ndarray:
    return np.empty(shape, _COMPLEX[like.dtype])


def filled(kernel: Callable[..., None], work: int, inputs: tuple, *outs: np.ndarray, **constants: Any) -> Any:
    """Launches ``kernel(team, *inputs, *outs)``, and returns ``outs`` as tensors: one alone, or several as a tuple."""
    launch(kernel, work, *inputs, *outs, **constants)
    return tuple(map(torch.from_numpy, outs)) if len(outs) > 1 else torch.from_numpy(outs[0])
