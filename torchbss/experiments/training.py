"""Trains a source model or a prior through the separator, and scores it on other talkers in other rooms."""

__lazy_modules__ = ["pandas"]  # only the last table needs it

import json
import math
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fast_bss_eval.torch import si_sdr_loss, si_sdr_pit_loss
from filelock import FileLock, Timeout
from torch import Tensor, nn
from tqdm import tqdm

import torchbss
from torchbss.core.devices import choose_device
from torchbss.core.memory import keep_freed_memory
from torchbss.experiments import training_checkpoints as checkpoints
from torchbss.experiments.files import atomic
from torchbss.experiments.loading import prepared
from torchbss.experiments.metrics import score, usable
from torchbss.experiments.scenes import Batch, Scenes, changes
from torchbss.experiments.training_config import Training

CLAMP_DB = 50


def separation_loss(estimates: Tensor, references: Tensor, ordered: bool = False) -> Tensor:
    """Mean negative SI-SDR in dB of `(item, source, sample)`, in the best order unless `ordered`.

    Items with a silent or non-finite signal have no SI-SDR, and are left out.

    >>> references = torch.randn(3, 2, 8000, generator=torch.Generator().manual_seed(0))
    >>> references[1, 0] = 0
    >>> round(separation_loss(references.flip(1) + 0.1 * references, references).item())
    -20
    """
    kept = (usable(estimates.detach()) & usable(references)).all(-1)
    if not kept.any():
        return estimates[kept].sum()
    return (si_sdr_loss if ordered else si_sdr_pit_loss)(estimates[kept], references[kept], clamp_db=CLAMP_DB).mean()


def separated(layer: torchbss.Separator, batch: Batch) -> Tensor:
    """A prior is told each scene's directions."""
    prior = layer.method.prior
    inputs = {"prior": prior(azimuths=batch.azimuths)} if isinstance(prior, nn.Module) else {}
    return layer(batch.mixture, **inputs)


class Trainer:
    """A run's state. Step k depends only on the settings and step k - 1, so a resumed run equals an unbroken one."""

    optimiser_class: Any = torch.optim.Adam
    scores: tuple[str, ...] = ("sdr_improvement", "sir_improvement", "si_sdr_improvement")

    def __init__(self, settings: Training) -> None:
        self.settings, self.path = settings, Path(settings.out).expanduser() / "checkpoint.pt"
        self.device = choose_device(None if settings.device == "auto" else settings.device)
        self.train_scenes, self.test_scenes = settings.split()
        self.identity = settings.identity()
        self.part = settings.untrained().to(self.device)
        named = dict(self.part.named_parameters())
        if not named:
            raise ValueError("there is nothing to train: part_options.learn is empty")
        if unknown := settings.learning_rates.keys() - named.keys():
            raise ValueError(f"learning_rates names {min(unknown)!r}; the parameters are {', '.join(named)}")
        self.rates = [settings.learning_rates.get(name, settings.learning_rate) for name in named]
        self.optimiser = self.optimiser_class([{"params": [parameter]} for parameter in named.values()])
        self.losses: list[float] = []
        self.cpu_seconds = 0.0
        if self.path.exists():
            self._resume(checkpoints.read(self.path))

    @cached_property
    def layer(self) -> torchbss.Separator:
        return self.settings.layer(self.part).to(self.device)

    def _resume(self, saved: dict[str, Any]) -> None:
        # A setting that the checkpoint does not know was then as its default is.
        before = {name: None for name in changes(self.settings) if name in self.identity} | saved["settings"]
        if changed := [name for name, value in before.items() if self.identity.get(name) != value]:
            raise ValueError(f"{self.path} was trained with another {', '.join(changed)}; give this run its own out=")
        self.part.load_state_dict(saved["state_dict"])
        self.optimiser.load_state_dict(saved["optimiser"])
        self.losses, self.cpu_seconds = saved["losses"], saved["cpu_seconds"]

    def save(self) -> None:
        part = {"part": self.settings.part, "arguments": self.settings.arguments()}
        state = {"state_dict": self.part.state_dict(), "optimiser": self.optimiser.state_dict()}
        progress = {"settings": self.identity, "losses": self.losses, "cpu_seconds": self.cpu_seconds}
        checkpoints.write(self.path, part | state | progress)

    def _batches(self, scenes: Scenes, indices: Iterable[list[int]]) -> Iterator[Batch]:
        return (
            scenes.mix(items, self.device) for items in prepared(scenes.ingredients, indices, self.settings.workers)
        )

    def _picks(self, step: int) -> list[int]:
        settings = self.settings
        return (
            np.random.default_rng([settings.seed, step]).integers(settings.n_train, size=settings.batch_size).tolist()
        )

    def batches(self, steps: Iterable[int]) -> Iterator[Any]:
        return self._batches(self.train_scenes, map(self._picks, steps))

    def loss(self, batch: Any) -> Tensor:
        return separation_loss(separated(self.layer, batch), batch.references, ordered=self.settings.part == "prior")

    def step(self, batch: Any) -> None:
        decay = (1 + math.cos(math.pi * len(self.losses) / self.settings.steps)) / 2
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = decay * rate
        self.optimiser.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        # A bin at the point of changing its order has a huge gradient, which would stall Adam for many steps.
        nn.utils.clip_grad_norm_(self.part.parameters(), 1.0, error_if_nonfinite=True)
        self.optimiser.step()
        self.losses.append(loss.item())

    def train(self) -> None:
        steps, done = self.settings.steps, len(self.losses)
        batches = self.batches(range(done, steps))
        origin = time.process_time() - self.cpu_seconds
        for batch in (progress := tqdm(batches, "training", steps, initial=done, unit="step", disable=None)):
            self.step(batch)
            self.cpu_seconds = time.process_time() - origin
            progress.set_postfix_str(f"loss {np.mean(self.losses[-50:]):.2f}", refresh=False)
            if len(self.losses) % self.settings.checkpoint_every == 0 or len(self.losses) == steps:
                self.save()

    @torch.no_grad()
    def evaluate(self) -> dict[str, dict[str, list[float]]]:
        """Each test scene's mean scores, for the baselines and for the trained layer."""
        settings = self.settings
        layers = {name: layer.to(self.device) for name, layer in settings.baselines().items()} | {"trained": self.layer}
        results: dict[str, dict[str, list[float]]] = {name: {key: [] for key in self.scores} for name in layers}
        indices = [chunk.tolist() for chunk in torch.arange(settings.n_test).split(settings.batch_size)]
        for batch in tqdm(self._batches(self.test_scenes, indices), "testing", len(indices), disable=None):
            for name, layer in layers.items():
                scores = score(separated(layer, batch), batch.references, batch.mixture)
                for key in self.scores:
                    results[name][key] += scores[key].mean(-1).tolist()
        return results


def table(results: dict[str, dict[str, list[float]]]) -> str:
    """Mean scores, and each row's gain in SDR over the first, with the standard error of that paired difference."""
    scenes = {name: pd.DataFrame(scores) for name, scores in results.items()}
    gains = pd.DataFrame({name: scores.iloc[:, 0] for name, scores in scenes.items()})
    gains = gains.sub(gains.iloc[:, 0], axis=0)
    means = pd.DataFrame({name: scores.mean(skipna=False) for name, scores in scenes.items()}).T
    return means.assign(sdr_gain=gains.mean(skipna=False), standard_error=gains.sem()).round(2).to_string()


def run(settings: Training, kind: type[Trainer] = Trainer) -> None:
    """Train, or go on training, then print and store the test scores."""
    out = Path(settings.out).expanduser()
    try:
        held = FileLock(out / "lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is training in {out}") from None
    keep_freed_memory()
    with held:
        trainer = kind(settings)
        trainer.train()
        trainer.save()
        results = trainer.evaluate()
        with atomic(out / "scores.json") as file:
            summary = {"format_version": checkpoints.FORMAT_VERSION, "steps": len(trainer.losses), "scores": results}
            file.write(json.dumps(summary).encode())
    print(f"{len(trainer.losses)} steps in {trainer.cpu_seconds / 60:.1f} CPU minutes: {trainer.path}")
    print(f"dB on {settings.n_test} scenes of held-out talkers:\n{table(results)}")
