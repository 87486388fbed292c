"""Spares a short first separation the wait for the compiler: what is not compiled yet runs as plain torch.

Compiling takes seconds that one short clip never wins back. A longer job does, and so may a process that calls again.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

ALLOWANCE = 1.5e8  # elements that primitives may read as plain torch, which takes a second or two
GPU_PACE = 30  # times a CPU's
_is_ahead = True
_left = 0.0
_asked: tuple[Callable, tuple] | None = None


class NotCompiled(Exception):
    """The primitive that was asked for should run as its specification."""


def first_call() -> AbstractContextManager:
    """Stands round each way into the library. Only the first and outermost of a process has an allowance."""
    return _allowed() if _is_ahead and not torch.compiler.is_compiling() else nullcontext()


def forgo() -> None:
    """For a process that will call many times."""
    global _is_ahead
    _is_ahead = False


@contextmanager
def _allowed() -> Iterator[None]:
    global _left, _asked
    forgo()
    _left = ALLOWANCE
    try:
        yield
    finally:
        _left, _asked = 0.0, None


def attempt(kernel: Callable, specification: Callable, inputs: tuple) -> Any:
    """The kernel's result or, if it is not worth compiling now, the specification's."""
    global _asked
    try:
        _asked = (specification, inputs) if _left else None
        return kernel(*inputs)
    except NotCompiled:
        pass
    finally:
        _asked = None
    return specification(*inputs)


def before_compiling() -> None:
    """Raises :class:`NotCompiled` while the allowance covers the primitive that was asked for."""
    global _left
    if asked := _asked:
        specification, inputs = asked
        rounds = inputs[-1] if "n_iter" in specification.__annotations__ else 1
        read = sum(own.numel() / (GPU_PACE if own.is_cuda else 1) for own in inputs if isinstance(own, Tensor))
        _left = max(_left - rounds * read, 0.0)
        if _left:
            raise NotCompiled


@cache
def announce(processor: str) -> None:
    with suppress(OSError):  # a job's log may be on the disk that is full
        print(f"torchbss: compiling {processor} kernels for this kind of input (once a machine) ...", file=sys.stderr)
