"""``torchbss compile``: separates made-up recordings, so that the kernels for real ones are in the cache."""

from contextlib import suppress
from itertools import product

import torch
from torch import Tensor
from tqdm import tqdm

import torchbss
from torchbss.core.channels import MAX_CHANNELS, MAX_SOURCES
from torchbss.core.devices import choose_device
from torchbss.core.options import whole_number
from torchbss.data import SPEECH_RATE, demo_speech
from torchbss.io.messages import say
from torchbss.kernels import first_call
from torchbss.pipeline.recipes import INSPECTED

SECONDS, VOICES, SPACING = 10, 5, 0.04


def run(
    channels: list[int] | None,
    sources: list[int] | None,
    methods: list[str],
    rates: list[int],
    double: bool,
    device: str | None,
) -> int:
    channels = [whole_number("a count of channels", count, 2, MAX_CHANNELS) for count in channels or [2]]
    sources = [whole_number("a count of talkers", count, 1, MAX_SOURCES) for count in sources or [1, 2, 3]]
    chosen, jobs = choose_device(device), list(product(methods, rates, channels, sources))
    first_call.forgo()
    done = sum(
        _exercise(
            method, _recording(rate, n_channels, count).to(chosen, torch.double if double else torch.float), rate, count
        )
        for method, rate, n_channels, count in tqdm(jobs, unit="kind", leave=False, disable=None)
    )
    say(f"compiled for {done} of {len(jobs)} kinds of input on {chosen}")
    return 0


def _recording(rate: int, n_channels: int, n_talkers: int) -> Tensor:
    """Talkers at different delays, in faint noise."""
    voices = torch.as_tensor(demo_speech(VOICES, SECONDS))[:, torch.arange(SECONDS * rate) * SPEECH_RATE // rate]
    talkers = [voices[k % VOICES].roll(k * rate) for k in range(n_talkers)]
    heard = [[own.roll(m * (2 * k - n_talkers)) for k, own in enumerate(talkers)] for m in range(n_channels)]
    x = torch.stack([torch.stack(row).sum(0) for row in heard])
    return x + 0.01 * x.std() * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))


def _exercise(method: str, x: Tensor, rate: int, count: int) -> bool:
    """Whether the method takes so many talkers. The default goes other ways for turns, and for mere noise."""
    array = {"mic_positions": [[SPACING * m, 0] for m in range(len(x))]}
    torchbss.solve(x, rate, method=method, **array).segments  # noqa: B018
    if method in INSPECTED:
        turns = [(k, k * SECONDS / (count + 1), (k + 2) * SECONDS / (count + 1)) for k in range(count)]
        torchbss.separate(x, rate, method=method, activity=turns)
        torchbss.separate(torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x), rate, count, method)
    with suppress(ValueError):  # more talkers than channels, for a linear method
        torchbss.solve(x, rate, count, method, **array).azimuths  # noqa: B018
        return True
    return False
