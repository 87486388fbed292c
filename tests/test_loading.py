"""Worker processes under the limits and signals of a cluster."""

import os
import resource
import signal
from contextlib import contextmanager

import pytest
import torch

from torchbss.experiments.loading import prepared


@contextmanager
def few_file_descriptors(spare):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_batches_of_many_small_tensors_need_no_file_descriptors():
    batches = [list(range(start, start + 600)) for start in (0, 600, 1200)]
    with few_file_descriptors(spare=1000):
        loaded = list(prepared(lambda indices: [torch.tensor(index) for index in indices], batches, 1))
    assert [torch.stack(batch).tolist() for batch in loaded] == batches


def test_a_worker_leaves_a_requeue_to_its_parent():
    def signalled(indices):
        os.kill(os.getpid(), signal.SIGUSR2)
        return indices

    before = signal.signal(signal.SIGUSR2, lambda *_: pytest.fail("the worker ran its parent's handler"))
    try:
        assert list(prepared(signalled, [[0], [1]], 1)) == [[0], [1]]
    finally:
        signal.signal(signal.SIGUSR2, before)
