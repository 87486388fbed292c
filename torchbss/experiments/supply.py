"""Feeds a GPU: workers only say which room and which excerpts a scene has, and the device makes or holds them."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.experiments.behaviour import Turn
from torchbss.experiments.corpus import read, span
from torchbss.experiments.image_method import simulate_rooms
from torchbss.experiments.layouts import Layout
from torchbss.experiments.rooms import Shoebox
from torchbss.experiments.scenes import Ingredients, Scenes, Supply
from torchbss.io.audio import Recording


class Excerpts(NamedTuple):
    """Each source's files in turn, with the samples that are taken from each."""

    rows: list[list[tuple[Path, range]]]


class Hiss(NamedTuple):
    """White noise that is still to be drawn: it is far larger than all else that a worker sends."""

    stream: np.random.Generator
    n_mics: int
    gain: float

    def draw(self, into: np.ndarray) -> None:
        np.multiply(self.stream.standard_normal(dtype=np.float32, out=into), np.float32(self.gain), into)


class DeviceSupply(Supply):
    """Gives the scenes of the host, to the accuracy of :mod:`~torchbss.experiments.image_method`.

    The device keeps up to ``cache_gb`` of a bank's rooms, and as much speech. The workers still read a corpus that is
    larger, has another sample rate or is dealt out in turns. They make anechoic and measured rooms, and recorded noise.
    """

    def __init__(self, scenes: Scenes, device: torch.device) -> None:
        super().__init__(scenes)
        self.device, self.lengths = device, _lengths(scenes) if scenes.turns.seconds is None else {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_files", "_bank")}

    @cached_property
    def _files(self) -> dict[Path, Tensor]:
        return {}

    @cached_property
    def _bank(self) -> dict[Hashable, Tensor]:
        return {}

    def speech(self, rng: np.random.Generator, turns: list[Turn]) -> Any:
        if not self.lengths:
            return super().speech(rng, turns)

        def take(path: Path, n_samples: int, position: float) -> range:
            return span(self.lengths[path], n_samples, position)

        return Excerpts(self.scenes.corpus.excerpts(rng, self.scenes.n_sources, self.scenes.n_samples, take))

    def responses(self, *room: Any) -> Any:
        # pyroomacoustics makes an anechoic response at once, and so short that the ends of its high-pass filter show.
        later = Shoebox(*room)
        return later if later.rt60 and later.sources.size and later.walls else super().responses(*room)

    def noise(self, hiss: np.random.Generator, din: np.random.Generator, layout: Layout, gain: float) -> Any:
        if self.scenes.noise.files:
            return super().noise(hiss, din, layout, gain)
        return Hiss(hiss, len(layout.mic_positions), gain)

    def filled(self, scenes: list[Any]) -> list[Any]:
        """NumPy draws the white noise on threads, while the device simulates the rooms."""
        parts = [part for scene in scenes for part in scene]
        hisses = [part for part in parts if isinstance(part, Hiss)]
        shape = len(hisses), hisses[0].n_mics if hisses else 0, self.scenes.n_samples
        white = torch.empty(shape, dtype=torch.float32, pin_memory=self.device.type == "cuda")
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            drawn = threads.map(Hiss.draw, hisses, white.numpy())
            taps = self._responses({part.key: part for part in parts if isinstance(part, Shoebox)})
            speech = iter(self._speech([part for part in parts if isinstance(part, Excerpts)]))
            list(drawn)
        noises = iter(white.to(self.device, non_blocking=True))
        makers: dict[type, Callable] = {
            Hiss: lambda _: next(noises),
            Excerpts: lambda _: next(speech),
            Shoebox: lambda room: taps[room.key],
        }
        made = ([makers[type(part)](part) if type(part) in makers else part for part in scene] for scene in scenes)
        return super().filled(list(map(Ingredients._make, made)))

    def _speech(self, scenes: list[Excerpts]) -> Iterable[Tensor]:
        runs = [self._file(path)[own.start : own.stop] for scene in scenes for row in scene.rows for path, own in row]
        return torch.cat(runs).view(len(scenes), self.scenes.n_sources, -1) if scenes else []

    def _file(self, path: Path) -> Tensor:
        if path not in self._files:
            self._files[path] = torch.tensor(read(path, self.scenes.sample_rate)[0], device=self.device)
        return self._files[path]

    def _responses(self, rooms: dict[Hashable, Shoebox]) -> dict[Hashable, Tensor]:
        """Scenes take a bank's rooms in turn, so keeping the first serves better than keeping the latest."""
        found = {key: self._bank[key] for key in rooms.keys() & self._bank.keys()}
        if new := {key: room for key, room in rooms.items() if key not in found}:
            n_taps, padded = self.scenes.response_lengths
            for key, taps in zip(new, simulate_rooms([*new.values()], n_taps, self.device), strict=True):
                found[key] = pad(taps, (0, padded - n_taps))
        if new and self.scenes.n_rooms and sum(x.nbytes for x in (self._bank | found).values()) <= _budget(self.scenes):
            self._bank.update(found)
        return found


def _budget(scenes: Scenes) -> float:
    return scenes.cache_gb * 1e9


def _lengths(scenes: Scenes) -> dict[Path, int]:
    """The samples of each file of the corpus, or nothing if the device cannot hold them as they are."""
    lengths, room = {}, _budget(scenes)
    for path in scenes.corpus.files:
        try:
            with Recording([path]) as file:
                lengths[path], room, rate = file.length, room - 4 * file.length, file.sample_rate
        except (ValueError, OSError):  # the scenes that need it will say so
            return {}
        if rate != scenes.sample_rate or room < 0:
            return {}
    return lengths
