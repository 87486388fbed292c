"""``torchbss stream``: raw PCM in on standard input, and one channel a talker out on standard output."""

import os
import sys
from typing import Any

import numpy as np
import torch

from torchbss.algorithms.online import OnlineSeparator
from torchbss.arrays import read_array
from torchbss.cli.arguments import SAMPLE_FORMATS
from torchbss.core.channels import MAX_CHANNELS
from torchbss.core.options import check_sample_rate, whole_number
from torchbss.io.messages import complain
from torchbss.parts.causal_refiner import CausalRefiner

LONGEST_READ = 0.25  # seconds; a read returns as soon as there is anything


def run(rate: int, channels: int, sample_format: str, array: str | None, unit: str | None, **options: Any) -> int:
    if array is None and (unit or options["azimuths"]):
        raise ValueError(f"{'--unit' if unit else '--azimuths'} needs --array, the microphones' positions")
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise ValueError("stream reads and writes raw audio: put a pipe or a file on both sides")
    whole_number("--channels", channels, 2, MAX_CHANNELS)
    positions = None if array is None else read_array(array, unit)
    if (path := options["model"]) is not None:
        options["model"] = CausalRefiner.load(None if path == "shipped" else path, trainable=False)
    separator = OnlineSeparator(check_sample_rate(rate), mic_positions=positions, **options)
    torch.set_num_threads(1)  # a frame is too little work to share
    separator.prepare(channels)
    try:
        _pump(separator, np.dtype(SAMPLE_FORMATS[sample_format]), channels, int(LONGEST_READ * rate))
    except BrokenPipeError:  # the reader has had enough; Python's own last flush would complain again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _pump(separator: OnlineSeparator, kind: np.dtype, channels: int, longest: int) -> None:
    """The output is in step with the input and as long: the latency is cut from its start and flushed at its end."""
    size, state, left, early = channels * kind.itemsize, None, b"", separator.latency
    while data := os.read(sys.stdin.fileno(), longest * size):
        data, count = left + data, (len(left) + len(data)) // size
        left = data[count * size :]
        if count:
            y, state = separator(np.frombuffer(data, kind, count * channels).reshape(count, channels).T, state)
            _write(y[:, early:], kind)
            early = max(early - count, 0)
    if state is not None:
        _write(separator.flush(state).numpy()[:, early:], kind)
    if left:
        complain(f"the input ended {len(left)} bytes into a sample; are --channels and --format right?")


def _write(y: np.ndarray, kind: np.dtype) -> None:
    if kind.kind == "i":
        y = y.astype(float).round().clip(np.iinfo(kind).min, np.iinfo(kind).max)
    sys.stdout.buffer.write(y.T.astype(kind).tobytes())
    sys.stdout.buffer.flush()
