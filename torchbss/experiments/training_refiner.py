"""Trains or fine-tunes the default's network on the outputs of the stages before it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate
from tqdm import tqdm

import torchbss
from torchbss import stft
from torchbss.core.options import check_keywords, keywords, whole_number
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.files import atomic, digest, fingerprint
from torchbss.experiments.loading import prepared
from torchbss.experiments.metrics import score
from torchbss.experiments.noise import Noise
from torchbss.experiments.scenes import Scenes
from torchbss.experiments.training import Trainer
from torchbss.experiments.training_config import NETWORKS, Training
from torchbss.experiments.training_examples import Crop, Examples, Kind, WithSounds
from torchbss.experiments.training_optimiser import Muon
from torchbss.kernels.rules import abs2
from torchbss.parts import weights
from torchbss.parts.presence import BINS, FLOOR, FRAME_SECONDS, SpeechPresence, in_bands
from torchbss.parts.refiner import VIEWS, Refiner

CROP_FRAMES = 128
NARROWBAND = 0.08  # the share of crops that end at 4 kHz
COLOUR_DB, LEVEL_DB = 3.0, 3.0  # standard deviations of the random equaliser
SCENE_ERROR = 0.3  # of the scene's error that is added to a crop's, so that an easy crop does not count for more
REMIX_DB = [(-15, 12), (-20, 6), (-25, 3), (-15, 6)]  # the ranges of `presence_loss`
UNIT_POWER = 3 / 16  # of a frame's bins in all, under a Hann window
COMPRESSED, JUDGED = 0.5, 0.15  # weights of the other losses


@dataclass
class RefinerTraining(Training):
    """One run. `conf/train_model.yaml` explains the fields."""

    PARTS: ClassVar[tuple[str, ...]] = ("refiner", "causal_refiner")
    part: str = "refiner"
    start: str | None = None
    sounds: Corpus = field(default_factory=Corpus)
    kinds: list[dict[str, Any]] = field(default_factory=lambda: [{}])

    def __post_init__(self) -> None:
        super().__post_init__()
        if unused := [
            name for name in ("n_fft", "n_iter", "options") if getattr(self, name) != getattr(Training(), name)
        ]:
            raise ValueError(f"{unused[0]} has no effect on this network's training")
        if self.noise.path is None:  # the config's settings for recorded noise then have nothing to set
            self.noise = Noise()
        if not self.kinds:
            raise ValueError("kinds must list at least one kind of scene")
        if self.start is not None and self.part_options:
            raise ValueError("part_options have no effect on a trained model: add start=null to train a new one")

    @property
    def most_sources(self) -> int:
        """Of the kinds that the corpus has enough talkers for, in training and again in the test."""
        counts = sorted(kind.get("n_sources", self.n_sources) for kind in self.kinds)
        return max(count for count in counts if count <= max(len(self.corpus.talkers(2)) // 2, counts[0]))

    def examples(self, scenes: Scenes) -> Examples:
        """Each kind's changes to these scenes. Those that lack their talkers or their sounds are left out."""
        kinds = []
        for number, given in enumerate(self.kinds):
            check_keywords("a kind", given, keywords(Scenes) | {"method", "n_sounds"})
            if given.get("n_sources", self.n_sources) > self.most_sources:
                continue
            changes = {name: value for name, value in given.items() if name not in ("method", "n_sounds")}
            changes |= {name: replace(getattr(scenes, name), **to) for name, to in changes.items() if type(to) is dict}
            own = replace(scenes, seed=scenes.seed * 1000 + number, **changes)
            own.check()
            if n_sounds := whole_number("n_sounds", given.get("n_sounds", 0), 0, own.n_sources):
                own.corpus = WithSounds(None, own.corpus, self.sounds, n_sounds)
            if self.sounds.path is not None or not n_sounds:
                kinds.append(Kind(own, given.get("method", "blind"), n_sounds))
        if not kinds:
            raise ValueError("every kind of scene needs sounds.path")
        training = ("part_options", "start", "batch_size", "learning_rate", "learning_rates", "n_train")
        name = digest([scenes.seed, {key: value for key, value in self.identity().items() if key not in training}])
        return Examples(kinds, Path(self.out).expanduser() / "examples" / name)

    def identity(self) -> dict[str, Any]:
        files = [] if self.sounds.path is None else self.sounds.files
        start = self.start if self.start in (None, "shipped") else list(fingerprint(Path(self.start).expanduser()))
        return super().identity() | {"sounds": digest([fingerprint(path) for path in files]), "start": start}

    def arguments(self) -> dict[str, Any]:
        return self.untrained().arguments  # type: ignore[return-value]

    def untrained(self, **changes: Any) -> nn.Module:
        kind = NETWORKS[self.part]
        if self.start is not None:
            return kind.load(None if self.start == "shipped" else self.start)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return kind(**self.part_options)


def _compressed(Y: Tensor) -> Tensor:
    """Square roots of the magnitudes, so that quiet parts count as they do for a listener."""
    return Y * (abs2(Y) + 10 * FLOOR).rsqrt().sqrt()


def refiner_loss(network: nn.Module, spectra: Tensor, errors: Tensor) -> Tensor:
    """For the spectra of crops: the log of the error left, plain and compressed, and the error in judging speech."""
    seen, source, speech = spectra[:, :VIEWS], spectra[:, VIEWS], spectra[:, VIEWS + 1]
    verdict, own = network(seen), seen[:, 0]
    parts = torch.view_as_real(seen).permute(4, 0, 1, 2, 3).contiguous()
    refined = torch.complex(*(verdict.weights * parts).sum(2))
    before, after = (abs2(y - source).sum(1) for y in (own, refined))
    floor = SCENE_ERROR * errors + FLOOR
    loss = ((after.mean(1) + floor) / (before.mean(1) + floor)).log()
    target = _compressed(source)
    heard_before, heard = (abs2(_compressed(y) - target).sum(1).mean(1) + floor.sqrt() for y in (own, refined))
    loss = loss + COMPRESSED * (heard / heard_before).log()

    power, voiced = abs2(own), abs2(speech)
    share = (power * voiced / (voiced + abs2(seen[:, :3].sum(1) - speech) + FLOOR)).sum(1) / (power.sum(1) + FLOOR)
    return loss.mean() + JUDGED * binary_cross_entropy_with_logits(verdict.speech, share)


def presence_loss(network: SpeechPresence, spectra: Tensor, levels: Tensor) -> Tensor:
    """On the crops as they are, with another crop's noise, and on noise alone. ``levels`` is ``(crop, 4)``, in dB."""
    speech = spectra[:, VIEWS + 1, :, ::2]
    noise = spectra[:, :3, :, ::2].sum(1) - speech
    loud = noise * (UNIT_POWER / (abs2(noise).sum(1).mean(1) + 1e-4 * UNIT_POWER)).sqrt()[:, None, None]
    own, voice, other, alone = 10 ** (levels.mT[..., None, None] / 20)
    speech = torch.cat([own * speech, voice * speech, 0 * speech])
    noise = torch.cat([own * noise, other * loud.roll(1, 0), alone * loud])
    voiced, rest = in_bands(abs2(speech)), in_bands(abs2(noise)) + FLOOR
    emphasis = (voiced + rest) ** 0.15
    odds = network.odds(abs2(speech + noise))
    return binary_cross_entropy_with_logits(odds, voiced / (voiced + rest), emphasis / emphasis.mean((1, 2), True))


class RefinerTrainer(Trainer):
    """Scenes are separated once, when a step first needs them."""

    settings: RefinerTraining
    part: Refiner
    optimiser_class = Muon
    scores = ("sdr_improvement", "si_sdr_improvement")

    def crops(self) -> Callable[[list[int]], Any]:
        """What makes a step's batch."""
        settings, examples = self.settings, self.settings.examples(self.train_scenes)
        return _Crops(examples, settings.seed, settings.n_train, settings.batch_size, settings.sample_rate)

    def batches(self, steps: Iterable[int]) -> Iterator[Any]:
        return prepared(self.crops(), ([step] for step in steps), self.settings.workers)

    def loss(self, batch: Any) -> Tensor:
        signals, errors, gains, levels = (part.to(self.device) for part in batch)
        n_fft = stft.frame_size(FRAME_SECONDS, self.settings.sample_rate)
        spectra = stft.stft(signals / n_fft, n_fft)[:, :, :BINS, 3:-3]
        spectra = spectra * gains[:, None, : spectra.shape[2], None]
        return refiner_loss(self.part, spectra, errors * UNIT_POWER) + presence_loss(
            self.part.presence, spectra, levels
        )

    def save(self) -> None:
        super().save()
        with atomic(self.path.with_name("model.safetensors")) as file:
            file.write(weights.serialised(self.part, self.settings.part))

    @torch.no_grad()
    def evaluate(self) -> dict[str, dict[str, list[float]]]:
        settings, examples = self.settings, self.settings.examples(self.test_scenes)
        methods: dict[str, dict[str, Any]] = {"blind": {"method": "blind"}, "shipped": {}}
        methods["trained"] = {"model": self.path}
        results: dict[str, dict[str, list[float]]] = {name: {key: [] for key in self.scores} for name in methods}
        for index in tqdm(range(settings.n_test), "testing", disable=None):
            kind, x, references = examples.scene(index)
            for name, options in methods.items():
                y = torchbss.separate(x, kind.scenes.sample_rate, references.shape[1], device=self.device, **options)
                scores = score(y, references, x)
                for key in self.scores:
                    results[name][key].append(scores[key].mean().item())
        return results


@dataclass
class _Crops:
    """A step's crops, their scenes' errors, a random equaliser's gains ``(crop, freq)``, and levels to remix at."""

    examples: Examples
    seed: int
    n_scenes: int
    count: int
    sample_rate: int

    def __call__(self, step: list[int]) -> tuple[Tensor, ...]:
        rng = np.random.default_rng([self.seed, *step])
        n_samples = (CROP_FRAMES + 3) * stft.frame_size(FRAME_SECONDS, self.sample_rate) // stft.HOPS_PER_FRAME
        scenes = rng.integers(self.n_scenes, size=self.count).tolist()
        crops = Crop(*map(torch.stack, zip(*(self.examples.crop(rng, k, n_samples) for k in scenes), strict=True)))
        level = torch.tensor(rng.normal(0, LEVEL_DB, (self.count, 1)), dtype=torch.float32)
        knots = torch.tensor(rng.normal(0, COLOUR_DB, (self.count, 1, 8)), dtype=torch.float32)
        colour = interpolate(knots, BINS, mode="linear", align_corners=True)[:, 0]
        gains = 10 ** ((level + colour - colour[:, :64].mean(1, keepdim=True)) / 20)
        gains[torch.from_numpy(rng.random(self.count) < NARROWBAND), BINS // 2 :] = 0
        lowest, highest = np.transpose(REMIX_DB)
        levels = torch.tensor(rng.uniform(lowest, highest, (self.count, 4)), dtype=torch.float32)
        return crops.signals, crops.error * 10 ** (level[:, 0] / 10), gains, levels
