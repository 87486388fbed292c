"""What the default's network learns from: scenes that a recipe without it has separated, kept on disk, and crops."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import torchbss
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.files import atomic
from torchbss.experiments.scenes import Scenes
from torchbss.parts.refiner import views
from torchbss.pipeline.network_stages import nearest_linear
from torchbss.pipeline.state import Context


@dataclass
class WithSounds(Corpus):
    """Talkers, of whom the first give way to other sounds."""

    voices: Corpus = field(default_factory=Corpus)
    sounds: Corpus = field(default_factory=Corpus)
    count: int = 0

    def talkers(self, at_least: int) -> list:
        return self.voices.talkers(at_least)

    def draw(self, rng: np.random.Generator, n_sources: int, n_samples: int, sample_rate: int) -> np.ndarray:
        parts = (self.sounds, self.count), (self.voices, n_sources - self.count)
        return np.concatenate([corpus.draw(rng, count, n_samples, sample_rate) for corpus, count in parts if count])


@dataclass
class Kind:
    """A family of scenes, the method that separates them, and how many of their first sources are not speech."""

    scenes: Scenes
    method: str
    n_sounds: int


class Crop(NamedTuple):
    """A stretch of one output, in units of its mixture's RMS."""

    signals: Tensor  # (6, sample): the network's four views, the source, and all the speech in the reference channel
    error: Tensor  # the output's mean square error over its whole scene


@dataclass
class Examples:
    """Scene k is of kind ``k % len(kinds)``."""

    kinds: list[Kind]
    folder: Path

    def scene(self, index: int) -> tuple[Kind, Tensor, Tensor]:
        """Its kind, mixture and references."""
        kind = self.kinds[index % len(self.kinds)]
        batch = kind.scenes.mix([kind.scenes[index // len(self.kinds)]])
        return kind, batch.mixture, batch.references

    def separated(self, index: int) -> np.ndarray:
        """Rows of half precision: the reference, its speech, then the outputs, linear estimates and sources."""
        if not (path := self.folder / f"{index}.npy").exists():
            kind, x, references = self.scene(index)
            level, rate, count = x[0, 0].std(), kind.scenes.sample_rate, references.shape[1]
            x, references = (x - x.mean(-1, keepdim=True)) / level, references[0] / level
            y = torchbss.separate(x, rate, count, kind.method)
            y = y[:, linear_sum_assignment((references @ y[0].T).numpy(), maximize=True)[1]]
            linear = nearest_linear(x, y, Context(rate, x.shape[1], count, x.shape[2]))[0]
            rows = [x[0, :1], references[kind.n_sounds :].sum(0, keepdim=True), y[0], linear[0], references]
            with atomic(path) as file:
                np.save(file, torch.cat(rows).half().numpy())
        return np.load(path, mmap_mode="c")

    def crop(self, rng: np.random.Generator, index: int, n_samples: int) -> Crop:
        rows = torch.from_numpy(self.separated(index))
        count = (len(rows) - 2) // 3
        own, start = 2 + int(rng.integers(count)), rng.integers(max(rows.shape[1] - n_samples, 0) + 1)
        error = (rows[own].float() - rows[own + 2 * count]).square().mean()
        rows = rows[:, start : start + n_samples].float()
        seen = views(rows[[own]], rows[2 : 2 + count].sum(0), rows[:1], rows[own + count])[0]
        signals = torch.cat([seen, rows[[own + 2 * count, 1]]])
        return Crop(torch.nn.functional.pad(signals, (0, n_samples - signals.shape[1])), error)
