"""Feeds a GPU: workers only say which room and which excerpts a scene has, and the device makes or holds them."""

from collections.abc import Hashable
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
from torchbss.experiments.rooms import Shoebox
from torchbss.experiments.scenes import Ingredients, Scenes, Supply
from torchbss.io.audio import Recording


class Excerpts(NamedTuple):
    """Each source's files in turn, with the samples that are taken from each."""

    rows: list[list[tuple[Path, range]]]


class DeviceSupply(Supply):
    """Gives the scenes of the host, to the accuracy of :mod:`~torchbss.experiments.image_method`.

    The device keeps up to ``cache_gb`` of a bank's rooms, and as much speech. The workers still read a corpus that is
    larger, has another sample rate or is dealt out in turns, and make anechoic and measured rooms and all noise.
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
        return later if (later := Shoebox(*room)).rt60 else super().responses(*room)

    def filled(self, scenes: list[Ingredients]) -> list[Ingredients]:
        parts: list[Any] = [part for scene in scenes for part in scene]
        taps = self._responses({part.key: part for part in parts if isinstance(part, Shoebox)})

        def made(part: Any) -> Any:
            if isinstance(part, Excerpts):
                runs = [self._file(path)[own.start : own.stop] for row in part.rows for path, own in row]
                return torch.cat(runs).view(len(part.rows), -1)
            return taps[part.key] if isinstance(part, Shoebox) else part

        return [Ingredients._make(map(made, scene)) for scene in scenes]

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
