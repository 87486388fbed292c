"""The typed settings of a training run, and the scenes and separators that they describe."""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

import torchbss
from torchbss.core.options import one_of, whole_number
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.files import digest, fingerprint
from torchbss.experiments.noise import Noise
from torchbss.experiments.ranges import bounds
from torchbss.experiments.scenes import Scenes
from torchbss.parts.causal_refiner import CausalRefiner
from torchbss.parts.refiner import Refiner

NETWORKS: dict[str, Any] = {"refiner": Refiner, "causal_refiner": CausalRefiner}
FREE_ON_RESUME = ("steps", "n_test", "out", "cache", "cache_gb", "device", "workers", "checkpoint_every")


@dataclass
class Talkers(Corpus):
    """Some of a corpus's talkers."""

    chosen: list[int] = field(default_factory=list)
    among: int = 1  # how many the corpus was asked for, which decides what counts as a talker

    def talkers(self, at_least: int) -> list:
        everyone = super().talkers(self.among)
        return [everyone[index] for index in self.chosen]


@dataclass
class Noises(Noise):
    """Some of a folder's noises."""

    chosen: list[int] = field(default_factory=list)

    @cached_property
    def files(self) -> list[Path]:
        everything = super().files
        return [everything[index] for index in self.chosen]


@dataclass
class Training(Scenes):
    """One run. `conf/train.yaml` explains the fields."""

    PARTS: ClassVar[tuple[str, ...]] = ("network", "prior")
    part: str = "network"
    part_options: dict[str, Any] = field(default_factory=dict)
    n_fft: int = 2048
    n_iter: int = 10
    options: dict[str, Any] = field(default_factory=dict)

    steps: int = 300
    batch_size: int = 4
    learning_rate: float = 3e-3
    learning_rates: dict[str, float] = field(default_factory=dict)
    n_train: int = 400
    n_test: int = 100
    held_out: float = 1 / 3

    out: str = "runs/train"
    checkpoint_every: int = 10
    device: str = "auto"
    workers: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("part", self.part, self.PARTS)
        for name in ("steps", "workers", "n_iter", "batch_size", "n_train", "n_test", "checkpoint_every"):
            whole_number(name, getattr(self, name), 0 if name in ("steps", "workers") else 1)
        for rate in (self.learning_rate, *self.learning_rates.values()):
            bounds("a learning rate", rate, 0)
        if not 0 < self.held_out < 1:
            raise ValueError(f"held_out must be between 0 and 1; got {self.held_out}")
        if self.part == "prior" and (self.array.positions is None or "mic_positions" not in self.part_options):
            raise ValueError("a prior needs the true array.positions and the believed part_options.mic_positions")

    @property
    def most_sources(self) -> int:
        return self.n_sources

    def split(self) -> tuple[Scenes, Scenes]:
        """Training and test scenes. They share no talker and, if there are several, no room and no noise."""
        self.check()
        count = len(self.corpus.talkers(self.most_sources))
        n_held = max(round(self.held_out * count), self.most_sources)
        if count - n_held < self.most_sources:
            raise ValueError(f"{self.corpus.folder} has {count} talkers: too few to hold {n_held} out and train")
        held, kept = np.split(np.random.default_rng(self.seed).permutation(count), [n_held])
        both = Scenes(**{item.name: getattr(self, item.name) for item in fields(Scenes)})
        train, test = (
            replace(
                both, seed=2 * self.seed + stream, corpus=Talkers(self.corpus.path, chosen.tolist(), self.most_sources)
            )
            for stream, chosen in enumerate((kept, held))
        )
        if len(self.noise.files) > 1:
            order = np.random.default_rng(self.seed).permutation(len(self.noise.files)).tolist()
            n_held = min(max(round(self.held_out * len(order)), 1), len(order) - 1)
            train.noise = Noises(**asdict(self.noise), chosen=order[n_held:])
            test.noise = Noises(**asdict(self.noise), chosen=order[:n_held])
        return train, test

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint. The audio counts, and not where it lies."""
        settings = {name: value for name, value in asdict(self).items() if name not in FREE_ON_RESUME}
        if self.noise.files:
            settings["noise"]["path"] = digest([fingerprint(path) for path in self.noise.files])
        return settings | {"corpus": digest([fingerprint(path) for path in self.corpus.files])}

    def layer(self, part: nn.Module | str, **changes: Any) -> torchbss.Separator:
        """The separator around a source model or a prior."""
        options = {"n_sources": self.n_sources, "n_iter": self.n_iter} | self.options | changes
        is_prior = isinstance(part, torchbss.BeamformerPrior)
        method = torchbss.MAPICA(part, **options) if is_prior else torchbss.AuxIVA(model=part, **options)
        return torchbss.Separator(self.sample_rate, self.n_sources, method, n_fft=self.n_fft)

    def arguments(self) -> dict[str, Any]:
        """Those of the part's class."""
        spectra = {"sample_rate": self.sample_rate, "n_fft": self.n_fft} if self.part == "prior" else {}
        return self.part_options | spectra

    def untrained(self, **changes: Any) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return build(self.part, self.arguments() | changes)

    def baselines(self) -> dict[str, torchbss.Separator]:
        """What the trained layer is compared with. Gains are over the first."""
        if self.part == "prior":
            true = self.untrained(mic_positions=self.array.positions)
            return {"believed array": self.layer(self.untrained()), "true array": self.layer(true)}
        layers = {name: self.layer(name) for name in ("laplace", "gauss")}
        longer = {f"{name}, 10x iterations": self.layer(name, n_iter=10 * self.n_iter) for name in layers}
        return layers | longer | {"untrained": self.layer(self.untrained())}


def build(part: str, arguments: dict[str, Any]) -> nn.Module:
    """An untrained network or prior."""
    return {"network": torchbss.BandNetwork, "prior": torchbss.BeamformerPrior, **NETWORKS}[part](**arguments)
