"""Times the online separator on short blocks, and scores it and dereverberation in simulated rooms.

Usage: benchmark_reverberation.py [online] [live] [quality]   (default: all)
"""

import sys
import time

import numpy as np
import torch
from scipy.signal import fftconvolve

import torchbss
from torchbss.data import demo_speech
from torchbss.experiments.metrics import score
from torchbss.experiments.rooms import simulate_responses
from torchbss.stft import istft, stft

RATE = 16000
EARLY = 400  # samples after the direct sound that count as the talker and not as echo


def scene(n_sources: int, channels: int, rt60: float, seconds: int = 8, seed: int = 0) -> tuple:
    """A mixture, each talker's whole and early image at microphone 0, and the geometry as options."""
    rng = np.random.default_rng(seed)
    line = np.outer(np.arange(channels) - (channels - 1) / 2, [0.07, 0, 0])
    azimuths = np.linspace(45, 135, n_sources) + rng.uniform(-10, 10, n_sources)
    angles, centre = np.radians(azimuths), np.array([3.4, 1.7, 1.3]) + rng.uniform(-0.3, 0.3, 3)
    places = centre + 1.5 * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    responses = simulate_responses([7, 6, 3], rt60, centre + line, places, RATE)
    speech = demo_speech(5, seconds)[rng.permutation(5)[:n_sources]].astype(float)
    speech /= speech.std(-1, keepdims=True)
    images = fftconvolve(responses, speech[:, None], axes=-1)[..., : seconds * RATE]
    early = fftconvolve(responses[:, 0, : np.abs(responses[0, 0, :200]).argmax() + EARLY], speech, axes=-1)
    x = torch.tensor(images.sum(0) + 0.01 * images.sum(0).std() * rng.normal(size=images.shape[1:])).float()
    geometry = {"mic_positions": line, "azimuths": azimuths}
    return x, torch.tensor(images[:, 0]), torch.tensor(early[:, : seconds * RATE]), geometry


def stream(x: torch.Tensor, block: int, **options: object) -> torch.Tensor:
    separator, state, pieces = torchbss.OnlineSeparator(RATE, **options), None, []
    for piece in x.split(block, -1):
        y, state = separator(piece, state)
        pieces.append(y)
    return torch.cat([*pieces, separator.flush(state)], -1)[..., separator.latency :]


def online() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    x, _, _, geometry = scene(2, 4, 0.3, 13)
    for label, options in {
        "blind": {},
        "with directions": geometry,
        "blind, 16 ms": {"latency": 0.016},
        "blind, dereverberated": {"dereverberate": True},
    }.items():
        separator, state = torchbss.OnlineSeparator(RATE, 2, **options), None
        separator.prepare(len(x))
        blocks, times = x.repeat(1, 2).split(RATE // 100, -1), [time.process_time()]
        for block in blocks:
            _, state = separator(block, state)
            times.append(time.process_time())
        speed, slowest = 0.01 / np.diff(times).mean(), 1000 * np.quantile(np.diff(times), 0.999)
        print(
            f"Online, 2 talkers, 4 channels, {label}: {speed:.0f} times real time, 99.9% of blocks in {slowest:.1f} ms"
        )
    torch.set_num_threads(threads)


def quality() -> None:
    methods = {
        "default": lambda x, n: torchbss.separate(x, RATE, n),
        "dereverberate=True": lambda x, n: torchbss.separate(x, RATE, n, dereverberate=True),
        "AuxIVA": lambda x, n: torchbss.separate(x, RATE, n, "auxiva"),
        "T-ISS": lambda x, n: istft(torchbss.TISS(n_sources=n)(stft(x, 2048)), x.shape[-1]),
    }
    for n, channels, rt60 in ((2, 2, 0.3), (2, 2, 0.6), (3, 3, 0.5), (2, 4, 0.6)):
        scenes = [scene(n, channels, rt60, seed=seed) for seed in range(4)]
        x, _, early = (torch.stack(values) for values in list(zip(*scenes, strict=True))[:3])
        scores = [f"{name} {score(run(x, n), early)['sdr'].mean():.1f}" for name, run in methods.items()]
        print(f"SDR against the early sound, {n} talkers, {channels} microphones, RT60 {rt60}:", ", ".join(scores))


def live() -> None:
    for n, channels in ((2, 2), (3, 3), (2, 4)):
        sirs = []
        for x, images, _, geometry in (scene(n, channels, 0.3, 12, seed) for seed in range(4)):
            y = torch.stack([stream(x, RATE, n_sources=n, **options) for options in ({}, geometry)]).double()
            late = y[..., -5 * RATE :], images.expand_as(y)[..., -5 * RATE :]
            sirs.append(score(*late)["sir"].mean(-1))
        blind, guided = torch.stack(sirs).mean(0)
        print(
            f"Online SIR from 7 to 12 s, {n} talkers, {channels} microphones: {blind:.1f}, with directions {guided:.1f}"
        )


if __name__ == "__main__":
    parts = {"online": online, "live": live, "quality": quality}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
