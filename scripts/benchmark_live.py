"""Times the live separator on one core, scores it in simulated rooms, and streams for an hour.

Usage: benchmark_live.py [speed] [quality] [hour]   (default: all)
"""

import resource
import sys
import time

import numpy as np
import torch
from benchmark_reverberation import RATE, scene
from torch.utils._pytree import tree_leaves

import torchbss
from torchbss.experiments.metrics import score

BLOCK = RATE // 100


def speed() -> None:
    """Wall-clock time, as an audio callback meets it: two talkers on four channels, for a minute."""
    x, _, _, geometry = scene(2, 4, 0.3, 12)
    for label, options in {
        "Blind": {},
        "With directions": geometry,
        "Blind, `latency=0.016`": {"latency": 0.016},
        "Blind, `dereverberate=True`": {"dereverberate": True},
        "Blind, with the shipped network": {"model": torchbss.CausalRefiner.load(trainable=False)},
    }.items():
        separator, state = torchbss.OnlineSeparator(RATE, 2, **options), None
        separator.prepare(len(x))
        blocks, times = x.repeat(1, 5).split(BLOCK, -1), [time.perf_counter()]
        for block in blocks:
            _, state = separator(block, state)
            times.append(time.perf_counter())
        spent = np.diff(times)
        print(f"| {label} | {BLOCK / RATE / spent.mean():.0f} | {1000 * np.quantile(spent, 0.999):.1f} ms |")


def stream(x: torch.Tensor, block: int, **options: object) -> torch.Tensor:
    separator, state, pieces = torchbss.OnlineSeparator(RATE, **options), None, []
    for piece in x.split(block, -1):
        y, state = separator(piece, state)
        pieces.append(y)
    return torch.cat([*pieces, separator.flush(state)], -1)[..., separator.latency :]


def quality() -> None:
    """SIR from 7 to 12 s, blind and with directions."""
    for n, channels in ((2, 2), (3, 3), (2, 4)):
        sirs = []
        for x, images, _, geometry in (scene(n, channels, 0.3, 12, seed) for seed in range(4)):
            y = torch.stack([stream(x, RATE, n_sources=n, **options) for options in ({}, geometry)]).double()
            sirs.append(score(y[..., -5 * RATE :], images.expand_as(y)[..., -5 * RATE :])["sir"].mean(-1))
        blind, guided = torch.stack(sirs).mean(0)
        print(f"| {n}, {channels} | {blind:.1f} dB | {guided:.1f} dB |")


def hour() -> None:
    """One scene of 12 s, 300 times over, with new noise each time. The scores would show a drift in time or order."""
    x, images, _, _ = scene(2, 4, 0.3, 12)
    separator, state, generator = torchbss.OnlineSeparator(RATE, 2), None, torch.Generator().manual_seed(0)
    for number in range(1, 301):
        y, state = separator(x + 0.01 * x.std() * torch.randn(x.shape, generator=generator), state)
        if number in (5, 50, 150, 300):
            y, truth = y[:, separator.latency :], images[:, : -separator.latency].float()
            order = (y @ truth.T).argmax(0)
            error = 10 * (truth.square().sum() / (y[order] - truth).square().sum()).log10()
            held = sum(value.untyped_storage().nbytes() for value in tree_leaves(state) if torch.is_tensor(value))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            print(
                f"Minute {number // 5}: SNR {error:.2f} dB, order {order.tolist()}, state {held} B, peak {peak:.0f} MiB"
            )


if __name__ == "__main__":
    parts = {"speed": speed, "quality": quality, "hour": hour}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    torch.set_num_threads(1)
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
