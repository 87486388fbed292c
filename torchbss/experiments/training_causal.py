"""Trains or fine-tunes the live separator's network on the frames that it would be shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from torchbss.algorithms.online import OnlineSeparator
from torchbss.algorithms.online.windows import spectra
from torchbss.experiments.files import atomic
from torchbss.experiments.metrics import score
from torchbss.experiments.scenes import Batch, Scenes
from torchbss.experiments.training_examples import Examples
from torchbss.experiments.training_refiner import COLOUR_DB, COMPRESSED, NARROWBAND, SCENE_ERROR, RefinerTrainer
from torchbss.parts.causal_refiner import (
    BINS,
    PAIRS,
    POINTS,
    SIZES,
    VIEWS,
    CausalRefiner,
    pair_products,
    products,
    views,
)

CROP_FRAMES = 64
BLIND_EVERY = 3  # scenes of a kind; the others are given their directions, unless a talker walks


def error_terms(seen: Tensor, sources: Tensor) -> Tensor:
    """The products of each output's error with its views and with itself, which give the error under any weights."""
    errors = seen[:, :, :1] - sources[:, :, None]
    return products(errors, torch.cat([seen, errors], 2))


class LiveExamples(Examples):
    """What the live separator makes of each scene, whatever its kind's method."""

    def live(self, index: int, model: Any) -> tuple[OnlineSeparator, Batch]:
        number, kind = index // len(self.kinds), self.kinds[index % len(self.kinds)]
        batch, known = kind.scenes.mix([kind.scenes[number]]), {}
        if number % BLIND_EVERY and not kind.scenes.movement.n_walkers:
            known = {"mic_positions": batch.mic_positions[0], "azimuths": batch.azimuths[0]}
        return OnlineSeparator(batch.sample_rate, kind.scenes.n_sources, model=model, **known), batch

    def frames(self, index: int) -> Tensor:
        """``(frame, output, 10, point)``: the :func:`pair_products`, and then the :func:`error_terms`."""
        if not (path := self.folder / f"{index}.pt").exists():
            shown: list[Tensor] = []

            def watch(Y: Tensor, X: Tensor, _: None) -> tuple[Tensor, None]:
                shown.append(views(Y, X[:, :1]))
                return Y, None

            separator, batch = self.live(index, watch)
            level = batch.mixture[0, 0].std()
            separator(batch.mixture / level)
            seen, n_fft = torch.cat(shown), separator.n_fft
            padded = pad(batch.references[0] / level, (n_fft - separator.step, 0))
            sources = spectra(padded.unfold(-1, n_fft, separator.step), separator.analysis).transpose(0, 1)
            likeness = torch.einsum("tnf,tkf->nk", seen[:, :, 0], sources.conj()).real
            sources = sources[:, linear_sum_assignment(likeness.numpy(), maximize=True)[1]]
            with atomic(path) as file:
                torch.save(torch.cat([pair_products(seen), error_terms(seen, sources)], 2).bfloat16(), file)
        return torch.load(path, mmap=True)


def causal_loss(network: CausalRefiner, crops: Tensor, errors: Tensor) -> Tensor:
    """The log of the error that is left, plain and compressed. ``errors`` are each crop's mean over its whole scene."""
    pairs, slopes, before = crops.split([len(PAIRS[0]), VIEWS, 1], 2)
    a, b, c = network.weights(pairs)[0].unbind(2)
    a, (aa, bb, cc, ab, ac, bc), (ea, eb, ec), before = a - 1, pairs.unbind(2), slopes.unbind(2), before[:, :, 0]
    after = (
        before + a * (a * aa + 2 * (ea + b * ab + c * ac)) + b * (b * bb + 2 * (eb + c * bc)) + c * (c * cc + 2 * ec)
    )
    floor, shares = SCENE_ERROR * errors + 1e-6, network.shares

    def size(error: Tensor) -> Tensor:
        compressed = (error.relu() + 0.01 * floor[:, None]).sqrt().mean(0) @ shares
        return (error.mean(0) @ shares + floor).log() + COMPRESSED * compressed.log()

    return (size(after) - size(before)).mean()


class CausalTrainer(RefinerTrainer):
    """Scenes are separated once, when a step first needs them."""

    part: Any

    def _examples(self, scenes: Scenes) -> LiveExamples:
        return LiveExamples(**vars(self.settings.examples(scenes)))

    def crops(self) -> Callable[[list[int]], Any]:
        settings = self.settings
        return _Crops(self._examples(self.train_scenes), settings.seed, settings.n_train, settings.batch_size)

    def loss(self, batch: Any) -> Tensor:
        return causal_loss(self.part, *(part.to(self.device) for part in batch))

    @torch.no_grad()
    def evaluate(self) -> dict[str, dict[str, list[float]]]:
        examples, models = self._examples(self.test_scenes), {"no network": None, "trained": self.part}
        results: dict[str, dict[str, list[float]]] = {name: {key: [] for key in self.scores} for name in models}
        for index in tqdm(range(self.settings.n_test), "testing", disable=None):
            for name, model in models.items():
                separator, batch = examples.live(index, model)
                x, references = batch.mixture.to(self.device), batch.references.to(self.device)
                y, state = separator(x)
                scores = score(torch.cat([y, separator.flush(state)], -1)[..., separator.latency :], references, x)
                for key in self.scores:
                    results[name][key].append(scores[key].mean().item())
        return results


@dataclass
class _Crops:
    """A step's crops ``(frame, crop, 10, point)`` under a random equaliser, and their scenes' mean errors."""

    examples: LiveExamples
    seed: int
    n_scenes: int
    count: int

    def __call__(self, step: list[int]) -> tuple[Tensor, Tensor]:
        rng, crops, errors = np.random.default_rng([self.seed, *step]), [], []
        sizes = torch.tensor(SIZES)
        for index in rng.integers(self.n_scenes, size=self.count).tolist():
            frames = self.examples.frames(index)
            frames, start = (
                frames[:, rng.integers(frames.shape[1])],
                rng.integers(max(len(frames) - CROP_FRAMES, 0) + 1),
            )
            colour = np.interp(np.arange(POINTS), np.linspace(0, POINTS, 8), rng.normal(0, COLOUR_DB, 8))
            gains = torch.tensor(10 ** (colour / 10), dtype=torch.float32)
            if rng.random() < NARROWBAND:
                gains[sizes.cumsum(0) > BINS // 2] = 0
            crop = frames[start : start + CROP_FRAMES].float() * gains
            crops.append(pad(crop, (0, 0, 0, 0, 0, CROP_FRAMES - len(crop))))
            errors.append((frames[:, -1].float().mean(0) * gains * sizes).sum() / BINS)
        return torch.stack(crops, 1), torch.stack(errors)
