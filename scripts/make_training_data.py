"""Widens a small corpus for `torchbss train`: voices at other speeds, and made-up noise and music.

python scripts/make_training_data.py voices TALKERS OUT 0.88 1 1.12   # TALKERS has a file or a folder for each
python scripts/make_training_data.py noise SPEECH OUT                  # coloured noise, and babble of that speech
python scripts/make_training_data.py music OUT
"""

import sys
from pathlib import Path

import numpy as np
import soundfile as sf

from torchbss.experiments.corpus import Corpus, read, resampled

RATE, SECONDS = 16000, 30
TIMES = np.arange(SECONDS * RATE) / RATE


def write(path: Path, signal: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    sf.write(path, 0.7 * signal / np.abs(signal).max(), RATE)


def voices(source: str, out: str, *speeds: str) -> None:
    """Each talker at each speed is a new talker. Silence at the ends of a file is cut."""
    for files in Corpus(source).talkers(2):
        for path in files:
            speech = read(path, RATE)[0]
            level = np.square(speech[: len(speech) // 400 * 400]).reshape(-1, 400).mean(1)
            first, last = np.flatnonzero(level > 3e-3 * level.max())[[0, -1]]
            speech = speech[400 * max(first - 3, 0) : 400 * (last + 4)]
            for speed in speeds:
                faster = resampled(speech, round(100 * float(speed)), 100)
                write(Path(out) / f"{files[0].stem}x{speed}" / f"{path.stem}.wav", faster)


def wander(rng: np.random.Generator, places: np.ndarray, knots: int, decibels: float) -> np.ndarray:
    """A gain that goes through random levels at equal steps of `places`."""
    return 10 ** (np.interp(places, np.linspace(places[0], places[-1], knots), rng.normal(0, decibels, knots)) / 20)


def coloured(rng: np.random.Generator, signal: np.ndarray, slope: float) -> np.ndarray:
    hertz = np.fft.rfftfreq(len(signal), 1 / RATE) + 60
    return np.fft.irfft(np.fft.rfft(signal) * hertz**-slope * wander(rng, np.log(hertz), 12, 4), len(signal))


def noise(speech: str, out: str) -> None:
    rng, corpus = np.random.default_rng(0), Corpus(speech)
    for index in range(100):
        layers = [coloured(rng, rng.normal(size=len(TIMES)), rng.uniform(0, 1.6)) for _ in range(2)]
        gusts = [x / x.std() * wander(rng, TIMES, int(10 ** rng.uniform(0.5, 2.3)), rng.uniform(0, 6)) for x in layers]
        write(Path(out) / f"coloured{index}.wav", np.sum(gusts, 0))
    for index in range(40):
        crowd = corpus.draw(rng, rng.integers(6, 24), len(TIMES), RATE)
        babble = (crowd / crowd.std(1, keepdims=True)).sum(0)
        write(Path(out) / f"babble{index}.wav", coloured(rng, babble, rng.uniform(0, 0.5)))


def instrument(rng: np.random.Generator, beat: float) -> np.ndarray:
    """Random notes of one timbre: harmonics or, for a drum, noise."""
    lowest, step, is_drum = rng.integers(28, 76), beat * rng.choice([0.5, 1, 1, 2, 4]), rng.random() < 0.25
    t = TIMES[: int(min(step * rng.uniform(0.7, 3), 3) * RATE)]
    envelope = np.minimum(t / 10 ** rng.uniform(-2.7, -1), 1) * np.minimum(t[::-1] / 0.03, 1)
    envelope *= np.exp(-t * (rng.uniform(8, 40) if is_drum else rng.uniform(0, 6)))
    harmonics = np.arange(1, 16)
    strengths, vibrato = rng.random(15) * harmonics ** -rng.uniform(0.5, 3), rng.choice([0, 0, 2e-4])
    notes = []
    for pitch in 440 * 2 ** ((lowest + rng.integers(19, size=8) - 69) / 12):
        phases = 2 * np.pi * pitch * np.outer(harmonics, t + vibrato * np.sin(35 * t))
        tone = (strengths * (harmonics * pitch < RATE / 2)) @ np.sin(phases)
        notes.append(envelope * (coloured(rng, rng.normal(size=len(t)), rng.uniform(0, 2)) if is_drum else tone))
    track = np.zeros(len(TIMES) + len(t))
    for start in np.arange(0, SECONDS, step):
        note = notes[rng.integers(len(notes))]
        track[int(start * RATE) :][: len(t)] += note / note.std() * max(rng.uniform(-0.25, 1), 0)
    return track[: len(TIMES)] / track.std()


def music(out: str) -> None:
    rng = np.random.default_rng(1)
    for index in range(60):
        beat = rng.uniform(0.25, 0.7)
        band = [instrument(rng, beat) * rng.uniform(0.3, 1) for _ in range(rng.integers(1, 6))]
        write(Path(out) / f"tune{index}.wav", np.sum(band, 0))


if __name__ == "__main__":
    {"voices": voices, "noise": noise, "music": music}[sys.argv[1]](*sys.argv[2:])
