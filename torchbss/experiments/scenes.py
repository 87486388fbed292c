"""Seeded mixtures of talkers in rooms. Scene k depends on the settings and on k, and on nothing else."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchbss.experiments.behaviour import Movement, Turn, Turns
from torchbss.experiments.corpus import Corpus
from torchbss.experiments.layouts import Array, Layout, Room
from torchbss.experiments.noise import Noise
from torchbss.experiments.ranges import Range, bounds, draw
from torchbss.experiments.rooms import Cache, Shoebox

NOMINAL_RMS = 0.05  # of a talker at 0 dB, at microphone 0
PULSE_SECONDS = 0.0025  # from the direct sound's onset to its end
SIGNALS = ("speech", "responses", "walks", "noise", "levels")


class Ingredients(NamedTuple):
    """One scene before mixing: the part that is made on the host, in worker processes if need be."""

    speech: Tensor  # (source, sample)
    responses: Tensor  # (source, mic, tap)
    walks: Tensor  # (walker, place, mic, tap), which replace the first sources' responses
    noise: Tensor  # (mic, sample), scaled for a mixture of unit power
    levels: Tensor  # (source,), RMS at microphone 0
    mic_positions: np.ndarray
    azimuths: np.ndarray
    rt60: float
    turns: list[Turn]


class Batch(NamedTuple):
    mixture: Tensor  # (scene, mic, sample)
    references: Tensor  # (scene, source, sample): each talker as microphone 0 hears it
    mic_positions: np.ndarray  # (scene, mic, 3), metres from the array's centre
    azimuths: np.ndarray  # (scene, source), degrees counter-clockwise from +x
    rt60: np.ndarray  # (scene,), seconds
    turns: list[list[Turn]]  # for each scene: (source, start, end), in seconds
    sample_rate: int
    names: list[str] | None = None  # of a dataset's scenes,
    texts: list[list[str] | None] | None = None  # and what each of their sources says


@dataclass
class Scenes:
    """An endless, seeded set of scenes. Each `Range` is a number or (low, high), drawn anew for every scene.

    `scenes[k]` and `scenes.mix` are the two halves of `scenes.batch`, so that a DataLoader's workers can do the first.

    >>> scenes = Scenes(seconds=1, sample_rate=8000, room=Room(rt60=(0.15, 0.2)), array=Array(n_mics=3))
    >>> batch = scenes.batch(range(2))
    >>> tuple(batch.mixture.shape), tuple(batch.references.shape)
    ((2, 3, 8000), (2, 2, 8000))
    """

    n_sources: int = 2
    seconds: float = 8
    sample_rate: int = 16000
    level: Range = (-2.5, 2.5)  # dB, for each talker
    snr: Range = 40  # dB of all talkers over all noise; None: no noise
    seed: int = 0
    room: Room = field(default_factory=Room)
    array: Array = field(default_factory=Array)
    corpus: Corpus = field(default_factory=Corpus)
    cache: str | None = None  # a folder for simulated responses
    cache_gb: float = 2  # past this size, the oldest are removed
    noise: Noise = field(default_factory=Noise)
    turns: Turns = field(default_factory=Turns)
    movement: Movement = field(default_factory=Movement)
    early: float | None = None  # seconds after the direct sound that the references keep; None: every echo
    n_rooms: int | None = None  # scenes take these rooms, with their arrays and places, in turn; None: a room each

    def __post_init__(self) -> None:
        for name, least in {"n_sources": 1, "seconds": 0.25, "sample_rate": 4000, "level": -200, "seed": 0}.items():
            bounds(name, getattr(self, name), least)
        bounds("cache_gb", self.cache_gb, 0)
        for name, least in {"snr": -200, "early": 0, "n_rooms": 1}.items():
            if (value := getattr(self, name)) is not None:
                bounds(name, value, least)
        if self.array.count(self.n_sources) < 2:
            raise ValueError("the array needs at least 2 microphones")

    def check(self) -> None:
        """Raise now, and not at the first scene, if the corpus or the room cannot hold this many talkers."""
        self.corpus.talkers(self.n_sources)
        self.room.check(self.n_sources, self.array.count(self.n_sources), self.noise.n_places)
        switches = {"noise.path": self.noise.files, "turns.seconds": self.turns.seconds}
        for switch, is_on in (switches | {"movement.degrees": self.movement.n_walkers}).items():
            if not is_on and (changed := changes(getattr(self, group := switch.split(".")[0]))):
                raise ValueError(f"{group}.{changed[0]} has no effect without {switch}")
        if self.noise.files and self.snr is None:
            raise ValueError("noise.path has no effect with snr=null")
        if self.movement.n_walkers > self.n_sources:
            raise ValueError(f"movement.n_talkers is {self.movement.n_talkers}, of only {self.n_sources} sources")
        if self.room.responses is not None:
            if self.movement.n_walkers:
                raise ValueError("talkers can walk only in simulated rooms, not in room.responses")
            if self.noise.files and self.noise.diffuse and "mic_positions_m" not in self.room.measured:
                raise ValueError(
                    "diffuse noise needs mic_positions_m in the room's geometry.json: or noise.diffuse=false"
                )

    @property
    def files(self) -> list[Path]:
        """All the audio that scenes are made of."""
        return [*self.corpus.files, *self.noise.files, *(self.room.measured["files"] if self.room.responses else [])]

    @property
    def n_samples(self) -> int:
        return round(self.seconds * self.sample_rate)

    @property
    def response_lengths(self) -> tuple[int, int]:
        """The taps that are kept, and the length that they are padded to.

        One length for all scenes keeps rounding independent of the batch, and this one makes the FFT fast.
        """
        n_taps = int(self.room.longest_response * self.sample_rate) + 1
        return n_taps, next_fast_len(self.n_samples + n_taps, real=True) - self.n_samples + 1

    def __getitem__(self, index: int) -> Ingredients:
        return (supply := Supply(self)).filled([self.draw(index, supply)])[0]

    def draw(self, index: int, supply: "Supply") -> Ingredients:
        """`self[index]`, once `supply.filled` has made whatever that supply leaves for later."""
        # A stream for each aspect: another room or array leaves the talkers and their levels as they were.
        room = index % (self.n_rooms or index + 1)
        voices, gains, hiss, din, floor = (np.random.default_rng([self.seed, index, k]) for k in (0, 2, 3, 4, 5))
        places, steps = (np.random.default_rng([self.seed, room, k]) for k in (1, 6))
        rate, ways = self.sample_rate, self.movement.draw(steps)
        turns = self.turns.draw(floor, self.n_sources, self.seconds)
        speech = supply.speech(voices, turns)
        plan = places, self.array, self.n_sources, rate, supply.cache, ways, self.noise.n_places
        layout = self.room.draw(*plan, supply.responses)
        responses, walks = (self._padded(taps) for taps in (layout.responses, layout.walks))

        levels = NOMINAL_RMS * 10 ** (draw(gains, self.level, self.n_sources).astype(np.float32) / 20)
        talkers, starts, ends = np.transpose(turns)
        levels *= np.sqrt(np.bincount(talkers.astype(int), ends - starts) / self.seconds)  # a level holds while talking
        noise = supply.noise(hiss, din, layout, 0 if self.snr is None else 10 ** (-draw(gains, self.snr) / 20))
        signals: Any = speech, responses, walks, noise, levels
        return Ingredients._make([*signals, layout.mic_positions, layout.azimuths, layout.rt60, turns])

    def _padded(self, taps: np.ndarray | Shoebox) -> np.ndarray | Shoebox:
        if isinstance(taps, Shoebox):
            return taps
        n_taps, length = self.response_lengths
        padded = np.zeros((*taps.shape[:-1], length), np.float32)
        padded[..., : min(taps.shape[-1], n_taps)] = taps[..., :n_taps]
        return padded

    def ingredients(self, indices: Iterable[int]) -> list[Ingredients]:
        return [self[index] for index in indices]

    def mix(self, scenes: Sequence[Ingredients], device: torch.device | str | None = None) -> Batch:
        """Convolve, set the levels and add the noise, for all scenes at once on `device`."""
        *columns, mic_positions, azimuths, rt60, turns = zip(*scenes, strict=True)
        speech, responses, walks, noise, levels = (torch.stack(column).to(device) for column in columns)
        images = _images(speech, responses, walks)
        gains = (levels / _rms(images[:, :, 0]))[..., None, None]
        images *= gains
        clean = images.sum(1)
        mixture = clean.addcmul_(noise, _rms(clean[:, 0])[:, None, None])
        if self.early is not None:
            n_taps = round((self.early + PULSE_SECONDS) * self.sample_rate)
            images = gains * _images(speech, _early(responses, n_taps), _early(walks, n_taps))
        geometry = np.array(mic_positions), np.array(azimuths), np.array(rt60)
        return Batch(mixture, images[:, :, 0].contiguous(), *geometry, list(turns), self.sample_rate)

    def batch(self, indices: Iterable[int], device: torch.device | str | None = None) -> Batch:
        """The scenes with these numbers."""
        self.check()
        return self.mix(self.ingredients(indices), device)


class Supply:
    """Where a scene's speech, responses and noise come from: files and pyroomacoustics, on the host."""

    def __init__(self, scenes: Scenes) -> None:
        self.scenes, self.cache = scenes, Cache(scenes.cache, scenes.cache_gb)

    def speech(self, rng: np.random.Generator, turns: list[Turn]) -> Any:
        scenes, rate = self.scenes, self.scenes.sample_rate
        speech = scenes.turns.spoken(scenes.corpus.draw(rng, scenes.n_sources, scenes.n_samples, rate), turns, rate)
        if not speech.any(-1).all():
            raise ValueError("a talker's turns hold only silence")
        return speech

    def responses(self, *room: Any) -> Any:
        return self.cache.responses(*room)

    def noise(self, hiss: np.random.Generator, din: np.random.Generator, layout: Layout, gain: float) -> Any:
        """White sensor noise from the first stream, and any recorded noise from the second."""
        scenes = self.scenes
        noise = hiss.standard_normal((len(layout.mic_positions), scenes.n_samples), np.float32)
        if scenes.noise.files:
            noise = scenes.noise.draw(din, layout, noise, scenes.sample_rate)
        return np.multiply(noise, np.float32(gain), noise)

    def filled(self, scenes: list[Any]) -> list[Any]:
        """These scenes with tensors for their signals, which travel as arrays or as what is left for later."""
        return [own._replace(**{name: torch.as_tensor(getattr(own, name)) for name in SIGNALS}) for own in scenes]


def changes(settings: Any) -> list[str]:
    """The fields of a dataclass that differ from their defaults."""
    given, defaults = asdict(settings), asdict(type(settings)())
    return [name for name in given if _plain(given[name]) != _plain(defaults[name])]


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _images(speech: Tensor, responses: Tensor, walks: Tensor) -> Tensor:
    """(scene, source, mic, sample). A walker's speech fades from each place to the next."""
    n_samples, (n_walkers, n_places) = speech.shape[-1], walks.shape[1:3]
    n_fft = n_samples + responses.shape[-1] - 1

    def heard(signals: Tensor, taps: Tensor) -> Tensor:
        return torch.fft.rfft(signals[:, :, None], n_fft) * torch.fft.rfft(taps, n_fft)

    spectra = heard(speech, responses)
    if n_walkers:
        progress = torch.linspace(0, n_places - 1, n_samples, device=speech.device)
        spectra[:, :n_walkers] = 0
        for place, taps in enumerate(walks.unbind(2)):
            spectra[:, :n_walkers] += heard((1 - (progress - place).abs()).clamp_min(0) * speech[:, :n_walkers], taps)
    return torch.fft.irfft(spectra, n_fft)[..., :n_samples]


def _early(responses: Tensor, n_taps: int) -> Tensor:
    """Microphone 0 of (..., mic, tap), cut so many taps after its onset. Echoes that coincide can outdo the first."""
    taps = responses[..., :1, :]
    onset = (taps.abs() >= 0.25 * taps.abs().amax(-1, keepdim=True)).byte().argmax(-1, keepdim=True)
    return taps * (torch.arange(taps.shape[-1], device=taps.device) <= onset + n_taps)


def _rms(x: Tensor) -> Tensor:
    # Summed in float64, so that how the sum is split among threads does not show in float32.
    return (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64) / x.shape[-1] ** 0.5).to(x.dtype)
