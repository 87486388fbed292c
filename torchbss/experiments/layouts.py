"""Where microphones and talkers are: random layouts in simulated rooms, or picks from measured responses."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbss.experiments.corpus import read
from torchbss.experiments.ranges import Range, bounds, draw
from torchbss.experiments.rooms import SPEED_OF_SOUND, Cache
from torchbss.io.audio import Recording, audio_files

WALL_MARGIN = 0.3  # metres
NOISE_DISTANCE = 1  # metres: the least from the array to a noise, if the room allows


class Layout(NamedTuple):
    responses: np.ndarray  # (source, mic, tap)
    mic_positions: np.ndarray  # (mic, 3), metres from the array's centre; NaN if unknown
    azimuths: np.ndarray  # (source,), degrees counter-clockwise from +x; NaN if unknown
    rt60: float  # seconds; NaN if unknown
    walks: np.ndarray  # (walker, place, mic, tap): the first sources' responses along their way
    noise_responses: np.ndarray  # (point, mic, tap)


def _unit_vectors(azimuths: np.ndarray) -> np.ndarray:
    angles = np.radians(azimuths)
    return np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1)


@dataclass
class Array:
    """Microphones on a line along x, on a circle, or at given positions."""

    shape: str = "line"
    n_mics: int | None = None  # None: one a source, and at least two
    spacing: Range = 0.08  # metres between neighbours
    positions: list[list[float]] | None = None  # (mic, 2 or 3) metres; replaces the three settings above

    def __post_init__(self) -> None:
        bounds("array.spacing", self.spacing, 1e-3)
        if self.shape not in ("line", "circle"):
            raise ValueError(f"array.shape must be line or circle; got {self.shape!r}")
        if self.positions is not None and {len(position) for position in self.positions} not in ({2}, {3}):
            raise ValueError("array.positions must list [x, y] or [x, y, z] for each microphone")

    def count(self, n_sources: int) -> int:
        if self.positions is not None:
            return len(self.positions)
        return max(n_sources, 2) if self.n_mics is None else self.n_mics

    def draw(self, rng: np.random.Generator, n_sources: int) -> np.ndarray:
        """Positions (mic, 3)."""
        n, spacing = self.count(n_sources), draw(rng, self.spacing)
        if self.positions is not None:
            return np.array([[*position, 0][:3] for position in self.positions], float)
        if self.shape == "circle":
            return spacing / (2 * np.sin(np.pi / n)) * _unit_vectors(360 * np.arange(n) / n)
        return np.outer(spacing * (np.arange(n) - (n - 1) / 2), [1, 0, 0])


@dataclass
class Room:
    """A family of simulated rooms, or with `responses` a measured one. Metres, seconds and degrees."""

    rt60: Range = (0.2, 0.4)  # 0 is anechoic
    size: list[Range] = field(default_factory=lambda: [[5, 8], [4.5, 7], [2.5, 3.2]])
    distance: Range = (0.9, 1.8)  # from the array's centre to each talker, at the same height
    sector: Range = (20, 160)  # talkers stand between these azimuths,
    separation: float = 25  # at least this far apart,
    azimuths: list[float] | None = None  # or at the first of these
    centre: list[float] | None = None  # of the array; None: anywhere that keeps everyone off the walls
    responses: str | None = None  # a folder with one multichannel file for each loudspeaker position

    def __post_init__(self) -> None:
        bounds("room.rt60", self.rt60, 0)
        bounds("room.distance", self.distance, 0.01)
        bounds("room.sector", self.sector)
        bounds("room.separation", self.separation, 0)
        if len(self.size) != 3 or (self.centre is not None and len(self.centre) != 3):
            raise ValueError("room.size and room.centre need three entries: x, y and z")
        for side in self.size:
            bounds("each side of room.size", side, 1)

    def check(self, n_sources: int, n_mics: int, n_noises: int = 0) -> None:
        """Raise if no layout of this many talkers and microphones can exist."""
        low, high = bounds("room.sector", self.sector)
        if self.responses is not None:
            positions, channels = len(self._shapes), int(min(self._shapes[:, 0], default=0))
            if positions < n_sources + n_noises or channels < n_mics:
                have = f"{positions} positions and {channels} channels"
                need = f"{n_sources} sources and {n_noises} points of noise on {n_mics} mics"
                raise ValueError(f"{self.responses} has {have}: too few for {need}")
        elif self.azimuths is not None:
            if len(self.azimuths) < n_sources:
                raise ValueError(f"room.azimuths has {len(self.azimuths)} directions for {n_sources} sources")
        elif (n_sources - 1) * self.separation > min(high - low, 360 - self.separation):
            raise ValueError(f"{n_sources} sources, {self.separation:g} degrees apart, do not fit in room.sector")

    @cached_property
    def measured(self) -> dict[str, Any]:
        """The folder's `geometry.json`, if any, with `files` as {path: azimuth}."""
        folder = Path(str(self.responses)).expanduser()
        if not (path := folder / "geometry.json").exists():
            return {"files": dict.fromkeys(audio_files(folder), np.nan)}
        try:
            geometry = json.loads(path.read_bytes())
            files = {folder / name: float(entry["azimuth_deg"]) for name, entry in sorted(geometry["files"].items())}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f'{path} needs "files": {{NAME: {{"azimuth_deg": ANGLE}}}} ({error!r})') from None
        return geometry | {"files": files}

    @cached_property
    def _shapes(self) -> np.ndarray:
        """The channels and seconds of each measured response."""
        shapes = []
        for path in self.measured["files"]:
            with Recording([path]) as file:
                shapes.append((file.channels_in_files, file.length / file.sample_rate))
        return np.reshape(shapes, (-1, 2))

    @property
    def longest_response(self) -> float:
        """Seconds, over the whole family. A simulated response is cut after two RT60s."""
        if self.responses is not None:
            return self._shapes[:, 1].max()
        return 2 * float(np.max(self.rt60)) + float(np.max(self.distance)) / SPEED_OF_SOUND + 0.05

    def draw(
        self,
        rng: np.random.Generator,
        array: Array,
        n_sources: int,
        rate: int,
        cache: Cache,
        walks: np.ndarray,
        n_noises: int,
        simulate: Callable[..., Any],
    ) -> Layout:
        """`walks` is in degrees (walker, place) from the first sources' azimuths.

        The talkers' responses are what `simulate` makes of the arguments of `cache.responses`.
        """
        if self.responses is not None:
            return self._pick(rng, array.count(n_sources), n_sources, n_noises, rate)
        size, rt60 = np.array([draw(rng, side) for side in self.size]), draw(rng, self.rt60)
        mics, place = array.draw(rng, n_sources), rng.random(3)
        azimuths = self._directions(rng, n_sources)
        distances = draw(rng, self.distance, n_sources)[:, None]
        sources = distances * _unit_vectors(azimuths)
        ways = (distances[: len(walks), None] * _unit_vectors(azimuths[: len(walks), None] + walks)).reshape(-1, 3)
        if self.centre is not None:
            centre = np.array(self.centre, float)
        else:
            everyone = np.concatenate([mics, sources, ways])
            low, high = WALL_MARGIN - everyone.min(0), size - WALL_MARGIN - everyone.max(0)
            if (low > high).any():
                raise ValueError(f"talkers at room.distance {self.distance} do not fit in {size.round(2).tolist()} m")
            centre = low + place * (high - low)
            centre[2] = size[2] * (0.4 + 0.15 * place[2])
        candidates = rng.uniform(WALL_MARGIN, size - WALL_MARGIN, (n_noises, 20, 3))
        far = np.linalg.norm(candidates - centre, axis=-1).clip(max=NOISE_DISTANCE).argmax(1)
        noises = cache.responses(size, rt60, centre + mics, candidates[np.arange(n_noises), far], rate)
        places = sources, ways.reshape(*walks.shape, 3)
        standing, walking = (simulate(size, rt60, centre + mics, centre + group, rate) for group in places)
        return Layout(standing, mics, azimuths, rt60, walking, noises)

    def _directions(self, rng: np.random.Generator, n: int) -> np.ndarray:
        if self.azimuths is not None:
            return np.array(self.azimuths[:n], float)
        low, high = bounds("room.sector", self.sector)
        gaps = self.separation * np.arange(n)
        slack = min(high - low, 360 - self.separation) - gaps[-1]
        return rng.permutation(low + gaps + np.sort(rng.uniform(0, slack, n)))

    def _pick(self, rng: np.random.Generator, n_mics: int, n_sources: int, n_noises: int, rate: int) -> Layout:
        count = n_sources + n_noises
        files, (low, high) = self.measured["files"], bounds("room.sector", self.sector)
        paths = [path for path, azimuth in files.items() if not (azimuth - low) % 360 > high - low]  # NaN passes
        for _ in range(1000):
            chosen: list[Path] = []
            for path in (paths[index] for index in rng.permutation(len(paths))):
                if not any(abs((files[path] - files[other] + 180) % 360 - 180) < self.separation for other in chosen):
                    chosen.append(path)
            if len(chosen := chosen[:count]) == count:
                break
        else:
            raise ValueError(f"{self.responses} has no {count} positions in room.sector, room.separation apart")
        responses = [read(path, rate)[:n_mics] for path in chosen]
        n_taps = max(response.shape[1] for response in responses)
        positions = self.measured.get("mic_positions_m", [[np.nan] * 3] * n_mics)[:n_mics]
        padded = np.stack([np.pad(response, [(0, 0), (0, n_taps - response.shape[1])]) for response in responses])
        return Layout(
            padded[:n_sources],
            np.array([[*position, 0][:3] for position in positions], float),
            np.array([files[path] for path in chosen[:n_sources]]),
            float(self.measured.get("rt60_s", np.nan)),
            np.zeros((0, 1, n_mics, 1), np.float32),
            padded[n_sources:],
        )
