"""Room impulse responses by the image method (Allen and Berkley, 1979), through pyroomacoustics."""

__lazy_modules__ = ["pyroomacoustics"]  # a sweep on cached responses never needs it

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyroomacoustics as pra
from numpy.typing import ArrayLike

from torchbss.experiments.files import atomic, digest

SPEED_OF_SOUND = 343.0
MAX_IMAGE_ORDER = 200  # ten million images a source; time and memory grow with the cube of the order


@dataclass(frozen=True)
class Shoebox:
    """A room that is still to be simulated. The fields are those of `simulate_responses`; `sources` is (..., 3)."""

    size: np.ndarray
    rt60: float
    mics: np.ndarray
    sources: np.ndarray
    sample_rate: int

    @cached_property
    def key(self) -> Hashable:
        return self.rt60, self.sources.shape, self.size.tobytes(), self.mics.tobytes(), self.sources.tobytes()

    @cached_property
    def walls(self) -> tuple[float, int]:
        """The share of energy that a wall absorbs, and the order of images. Raises if there can be no such room."""
        size, rt60, mics, sources = self.size, self.rt60, self.mics, self.sources.reshape(-1, 3)
        name = " x ".join(f"{side:.3g}" for side in size) + " m room"
        for kind, positions in (("microphone", mics), ("source", sources)):
            if outside := np.flatnonzero(~((positions > 0) & (positions < size)).all(1)).tolist():
                place = positions[outside[0]].round(2).tolist()
                raise ValueError(f"{kind} {outside[0]} at {place} is outside the {name}")
        if np.linalg.norm(sources[:, None] - mics, axis=-1).min(initial=1) < 1e-3:
            raise ValueError("a source is at the same position as a microphone")
        shortest = 12 * np.log(10) * size.prod() / (SPEED_OF_SOUND * size @ np.roll(size, 1))  # walls that absorb all
        if not (rt60 == 0 or shortest <= rt60 < np.inf):
            raise ValueError(
                f"RT60 {rt60:.3g} s is impossible in a {name}: the shortest is {shortest:.3f} s (0: anechoic)"
            )
        absorption, order = pra.inverse_sabine(rt60, size, SPEED_OF_SOUND) if rt60 else (1.0, 0)
        if order > MAX_IMAGE_ORDER:
            longest = rt60 * MAX_IMAGE_ORDER / (order + 1)
            raise ValueError(f"RT60 {rt60:.3g} s needs too many images in a {name}: the longest is {longest:.2f} s")
        return absorption, order


def simulate_responses(
    size: ArrayLike, rt60: float, mic_positions: ArrayLike, source_positions: ArrayLike, sample_rate: int
) -> np.ndarray:
    """Responses (source, mic, tap), float32, of a shoebox room whose walls give `rt60` seconds by Sabine's formula.

    `size` (3,), `mic_positions` (mic, 3) and `source_positions` (source, 3) are in metres from one corner.
    An `rt60` of 0 is anechoic.

    >>> simulate_responses([6, 5, 3], 0, [[3, 2, 1], [3.1, 2, 1]], [[2, 3, 1]], 8000).shape[:2]
    (1, 2)
    """
    size, mics, sources = (np.asarray(x, float) for x in (size, mic_positions, source_positions))
    if size.shape != (3,) or mics.shape[1:] != (3,) or sources.shape[1:] != (3,):
        raise ValueError("the room's size and every position need three coordinates")
    absorption, order = Shoebox(size, rt60, mics, sources, sample_rate).walls

    room = pra.ShoeBox(size, fs=sample_rate, materials=pra.Material(absorption), max_order=order)
    room.add_microphone_array(mics.T)
    for position in sources:
        room.add_source(position)
    threads = pra.constants.get("num_threads")
    pra.constants.set("num_threads", 1)  # the thread count changes the rounding, and every machine must agree
    try:
        room.compute_rir()
    finally:
        pra.constants.set("num_threads", threads)
    responses = np.zeros((len(sources), len(mics), max(len(taps) for row in room.rir for taps in row)), np.float32)
    for source, mic in np.ndindex(responses.shape[:2]):
        responses[source, mic, : len(room.rir[mic][source])] = room.rir[mic][source]
    return responses


@cache
def _simulator_version() -> str:
    return version("pyroomacoustics")


@dataclass(frozen=True)
class Cache:
    """Responses kept in `folder`, under names made from their arguments. Many processes may share it."""

    folder: str | None
    gigabytes: float

    def responses(
        self, size: np.ndarray, rt60: float, mics: np.ndarray, sources: np.ndarray, sample_rate: int
    ) -> np.ndarray:
        """As `simulate_responses`, for sources (..., 3)."""
        if sources.ndim > 2:
            responses = self.responses(size, rt60, mics, sources.reshape(-1, 3), sample_rate)
            return responses.reshape(*sources.shape[:-1], *responses.shape[1:])
        if not len(sources):
            return np.zeros((0, len(mics), 1), np.float32)
        if self.folder is None:
            return simulate_responses(size, rt60, mics, sources, sample_rate)
        key = digest([size.tolist(), rt60, mics.tolist(), sources.tolist(), sample_rate, _simulator_version()])
        path = Path(self.folder).expanduser() / key[:2] / f"{key}.npy"
        try:
            return np.load(path)
        except (OSError, ValueError, EOFError):  # absent or damaged
            responses = simulate_responses(size, rt60, mics, sources, sample_rate)
        with atomic(path) as file:
            np.save(file, responses)
        self._trim(path.parent)
        return responses

    def _trim(self, subfolder: Path) -> None:
        """Each of the 256 subfolders keeps its newest files within its share, so no write lists the whole cache."""
        room = self.gigabytes * 1e9 / 256
        with suppress(FileNotFoundError):  # another process is trimming it
            files = {path: path.stat() for path in subfolder.glob(subfolder.name + "[0-9a-f]" * 14 + ".npy")}
            for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
                if (room := room - files[path].st_size) < 0:
                    path.unlink()
