"""Without a GPU, Triton interprets its kernels. It reads that setting once, when it is first imported."""

import gc
import os
from importlib.util import find_spec

import torch

from torchbss.core.memory import keep_freed_memory
from torchbss.kernels import first_call

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
collect_ignore = [] if find_spec("triton") else ["torchbss/kernels/cuda"]
first_call.forgo()  # whichever test comes first must run the kernels too
keep_freed_memory()
gc.set_threshold(100_000)  # the compilers make many small objects, and each collection walks all of torch's
