"""Excerpts of speech from a folder of audio."""

__lazy_modules__ = ["scipy.signal"]  # slow to load

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.signal import resample_poly

from torchbss.data import SPEECH_FOLDER
from torchbss.io.audio import Recording, audio_files

ROLL_OFF, ZERO_CROSSINGS = 0.99, 32  # of the resampling filter


def span(length: int, wanted: int, position: float) -> range:
    """At most `wanted` of so many samples. `position` slides them from the start (0) to the end (1)."""
    start = int(position * max(length - wanted, 0))
    return range(start, min(start + wanted, length))


def read(path: Path, sample_rate: int, n_samples: int | None = None, position: float = 0) -> np.ndarray:
    """At most `n_samples` of a file, as (channel, sample). `position` slides them from its start (0) to its end (1)."""
    with Recording([path]) as file:
        rate = file.sample_rate
        wanted = file.length if n_samples is None else math.ceil(n_samples * rate / sample_rate)
        own = span(file.length, wanted, position)
        audio = file.read(own.start, own.stop)
    return resampled(audio, rate, sample_rate)[:, :n_samples]


def resampled(audio: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """(..., sample) through a Hann-windowed sinc: torchaudio's filter, whose build often does not match torch's."""
    if rate == new_rate:
        return audio
    up, down = (value // math.gcd(rate, new_rate) for value in (new_rate, rate))
    cutoff = ROLL_OFF / max(up, down)
    half = int(ZERO_CROSSINGS / cutoff)
    phase = cutoff * np.arange(-half, half + 1)
    taps = cutoff * np.sinc(phase) * np.cos(np.pi * phase / (2 * ZERO_CROSSINGS)) ** 2
    return resample_poly(audio, up, down, axis=-1, window=taps.astype(audio.dtype))


@dataclass
class Corpus:
    """Speech: any folder of audio, or the shipped demo voices if `path` is None."""

    path: str | None = None

    def __post_init__(self) -> None:
        self._talkers: dict[int, list[list[Path]]] = {}

    @property
    def folder(self) -> Path:
        return SPEECH_FOLDER if self.path is None else Path(self.path).expanduser()

    @cached_property
    def files(self) -> list[Path]:
        return audio_files(self.folder)

    def talkers(self, at_least: int) -> list[list[Path]]:
        """Files by talker: the entries of the first level of the folder tree that has enough of them."""
        if len(self.files) < at_least:
            raise ValueError(f"{at_least} sources need as many talkers, and {self.folder} has {len(self.files)} files")
        depth = len(self.folder.parts)
        while at_least not in self._talkers:
            depth += 1
            groups: dict[tuple[str, ...], list[Path]] = {}
            for path in self.files:
                groups.setdefault(path.parts[:depth], []).append(path)
            if len(groups) >= at_least:
                self._talkers[at_least] = list(groups.values())
        return self._talkers[at_least]

    def excerpts[Part: Sized](
        self, rng: np.random.Generator, n_sources: int, n_samples: int, take: Callable[[Path, int, float], Part]
    ) -> list[list[tuple[Path, Part]]]:
        """For different talkers, the files that fill `n_samples`, each with its `take(path, at_most, position)`."""
        talkers, rows = self.talkers(n_sources), []
        for talker in rng.choice(len(talkers), n_sources, replace=False):
            files, filled, row = talkers[talker], 0, []
            index, position = int(rng.integers(len(files))), rng.random()
            while filled < n_samples:
                path = files[index % len(files)]
                row.append((path, part := take(path, n_samples - filled, 0 if filled else position)))
                filled, index = filled + len(part), index + 1
            rows.append(row)
        return rows

    def draw(self, rng: np.random.Generator, n_sources: int, n_samples: int, sample_rate: int) -> np.ndarray:
        """Different talkers, (source, sample). A short file is followed by more of that talker, or repeated."""
        rows = self.excerpts(rng, n_sources, n_samples, lambda path, *part: read(path, sample_rate, *part)[0])
        speech = np.empty((n_sources, n_samples), np.float32)
        for samples, row in zip(speech, rows, strict=True):
            if not np.concatenate([part for _, part in row], out=samples).any():
                raise ValueError(f"the excerpt of {row[-1][0]} is silent")
        return speech
