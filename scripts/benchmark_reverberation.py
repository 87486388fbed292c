"""Scores dereverberation in simulated rooms."""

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


if __name__ == "__main__":
    quality()
