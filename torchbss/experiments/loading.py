"""Worker processes that prepare batches, for sweeps and for training."""

import gc
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from torchbss.core.memory import keep_freed_memory

# What Submitit listens to for a time limit or preemption: the first of these in old versions.
REQUEUE_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
# A forked worker inherits torch and the compiled kernels, which Python's default would have each one load again.
START = "fork" if sys.platform == "linux" else "spawn"


def prepared(make: Callable[[list[int]], Any], batches: Iterable[list[int]], workers: int) -> Iterator[Any]:
    """`make` of each batch of scene numbers, in order, from so many processes or with 0 from this one."""
    if not workers:
        return map(make, batches)
    loader: Any = DataLoader(
        _Pickled(make),  # type: ignore[arg-type]
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        worker_init_fn=_start_worker,
        collate_fn=bytes,
        multiprocessing_context=START,
    )
    return map(pickle.loads, loader)


class _Signalled(BaseException):
    """Carries a handler's error past every `except Exception`."""


@contextmanager
def signals_end_the_job() -> Iterator[None]:
    """Submitit's handler raises when a job is out of requeues, which must not pass for the failure of a scene."""

    def escalate(handler: Any, *arguments: Any) -> None:
        try:
            handler(*arguments)
        except Exception as error:
            raise _Signalled(error) from None

    handlers = {number: handler for number in REQUEUE_SIGNALS if callable(handler := signal.getsignal(number))}
    try:
        for number, handler in handlers.items():
            signal.signal(number, partial(escalate, handler))
        yield
    except _Signalled as signalled:
        raise signalled.args[0] from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Pickled:
    """Bytes go through a pipe, where each tensor would hold a file descriptor and shared memory."""

    def __init__(self, make: Callable[[list[int]], Any]) -> None:
        self.make = make

    def __getitem__(self, indices: list[int]) -> bytes:
        return pickle.dumps(self.make(indices), pickle.HIGHEST_PROTOCOL)


def _start_worker(worker: int) -> None:
    for number in REQUEUE_SIGNALS:  # the inherited handler would requeue the job once more from every worker
        signal.signal(number, signal.SIG_IGN)
    # A worker would spend a fifth of its time on fresh pages: for freed buffers, and for the parent's objects.
    gc.freeze()
    keep_freed_memory()
