"""Existing mixtures and their sources, of any lengths: folders as in WHAMR! and LibriMix, or a CSV manifest."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbss.experiments.manifests import Entry, read_manifest, read_text
from torchbss.experiments.scenes import Batch
from torchbss.io.audio import Recording, audio_files

FORMAT = 1  # of the NAME.json beside a mixture


class Example(NamedTuple):
    """One scene as it was read. The fields are those of a `Batch`."""

    mixture: Tensor
    references: Tensor
    mic_positions: np.ndarray
    azimuths: np.ndarray
    rt60: float
    turns: list
    sample_rate: int
    name: str
    texts: list[str] | None

    @property
    def sizes(self) -> tuple:
        """Equal for scenes that can share a batch."""
        return self.mixture.shape, self.references.shape, self.sample_rate


@dataclass
class Dataset:
    """A folder with a subfolder of mixtures and one for each source, with the same file names; or a manifest."""

    path: str | None = None
    mixtures: str | None = None  # that subfolder; None: the only one named mix...
    sources: list[str] | None = None  # theirs; None: s1, s2 and so on
    channels: list[int] | None = None  # of the mixtures; None: all. Sources are taken at the first of them

    @cached_property
    def entries(self) -> list[Entry]:
        path = Path(str(self.path)).expanduser()
        if not path.is_dir() and (self.mixtures or self.sources):
            raise ValueError(f"{path} is no folder, so it has no subfolders of mixtures or sources to choose from")
        entries = self._in_folders(path) if path.is_dir() else read_manifest(path)
        with_text = [entry.texts is not None for entry in entries]
        if any(with_text) and not all(with_text):
            raise ValueError(f"{path} has transcripts, but none for {entries[with_text.index(False)].name}")
        return entries

    @property
    def files(self) -> list[Path]:
        """All that its scenes are read from."""
        mixtures = [entry.mixture for entry in self.entries if entry.mixture]
        details = [details for path in mixtures if (details := path.with_suffix(".json")).exists()]
        return [*mixtures, *details, *(path for entry in self.entries for path in entry.sources)]

    def _in_folders(self, root: Path) -> list[Entry]:
        subfolders = sorted(path.name for path in root.iterdir() if path.is_dir())
        mixtures = [self.mixtures] if self.mixtures else [name for name in subfolders if name.startswith("mix")]
        if len(mixtures) > 1:
            raise ValueError(f"{root} has several kinds of mixtures: set `mixtures` to one of {', '.join(mixtures)}")
        sources = self.sources or _source_folders(root, subfolders, "".join(mixtures))
        listings = {name: _by_name(root / name) for name in (*mixtures, *sources)}
        entries = []
        for name, first in next(iter(listings.values())).items():
            if lacking := [folder for folder, files in listings.items() if name not in files]:
                raise ValueError(f"{root / lacking[0]} has no file for {first}")
            paths = [listings[folder][name] for folder in sources]
            entries.append(Entry(name, first if mixtures else None, paths, _transcripts(paths)))
        return entries

    def __getitem__(self, index: int) -> Example:
        """Where there is no mixture, `mixture` has no channels."""
        entry, first = self.entries[index], self.channels[0] if self.channels else 0
        paths = [entry.mixture, *entry.sources] if entry.mixture else entry.sources
        signals, rate = read_together(paths)
        references = signals[-len(entry.sources) :]
        mixture = signals[0] if entry.mixture else signals[0][:0]
        if entry.mixture and self.channels:
            if not all(0 <= channel < len(mixture) for channel in self.channels):
                raise ValueError(f"{entry.mixture} has {len(mixture)} channels, counted from 0: not {self.channels}")
            mixture = mixture[self.channels]
        if 1 < (fewest := min((len(rows) for rows in references if len(rows) > 1), default=1)) <= first:
            raise ValueError(f"the sources of {entry.name} have {fewest} channels, and so no channel {first}")
        heard = torch.stack([rows[first if len(rows) > 1 else 0] for rows in references])
        return Example._make([mixture, heard, *self._details(entry, len(mixture)), rate, entry.name, entry.texts])

    def _details(self, entry: Entry, n_mics: int) -> tuple[np.ndarray, np.ndarray, float, list]:
        """The geometry and turns in the NAME.json beside a mixture. What it does not give is NaN."""
        path = entry.mixture and entry.mixture.with_suffix(".json")
        try:
            known = json.loads(path.read_bytes()) if path and path.exists() else {}
            if known.get("format", FORMAT) > FORMAT:
                raise ValueError(f"format {known['format']} needs a later torchbss")
            positions = np.full((n_mics, 3), np.nan)
            if "mic_positions_m" in known:
                given = np.array([[*position, 0][:3] for position in known["mic_positions_m"]], float)
                positions = given[self.channels or slice(None)].reshape(n_mics, 3)
            azimuths = np.array(known.get("azimuths_deg", [np.nan] * len(entry.sources)), float)
            turns = list(map(tuple, known.get("turns", [])))
            return positions, azimuths.reshape(len(entry.sources)), float(known.get("rt60_s", np.nan)), turns
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"{path} does not describe its scene: {error}") from None


def stacked(examples: Sequence[Example], device: torch.device | None = None) -> Batch:
    """Scenes of equal `sizes`, as one batch."""
    mixtures, references, *geometry, turns, rates, names, texts = map(list, zip(*examples, strict=True))
    signals = [torch.stack(column).to(device) for column in (mixtures, references)]
    return Batch._make([*signals, *map(np.array, geometry), turns, rates[0], names, texts])


def details(batch: Batch, scene: int) -> dict[str, Any]:
    """What goes into the NAME.json beside a mixture."""
    known = {"mic_positions_m": batch.mic_positions, "azimuths_deg": batch.azimuths, "rt60_s": batch.rt60}
    geometry = {key: values[scene].tolist() for key, values in known.items() if not np.isnan(values[scene]).any()}
    return {"format": FORMAT, **geometry, "turns": batch.turns[scene]}


def read_together(paths: Sequence[Path]) -> tuple[list[Tensor], int]:
    """Each file's (channel, sample), and their rate. To be scored, they must agree to the sample."""
    signals, sizes = [], []
    for path in paths:
        with Recording([path]) as file:
            signals.append(torch.from_numpy(file.read(0, file.length)))
            sizes.append(f"{file.length} samples at {file.sample_rate} Hz")
        if sizes[-1] != sizes[0]:
            raise ValueError(f"{path} has {sizes[-1]}, but {paths[0]} has {sizes[0]}")
    return signals, file.sample_rate


def _source_folders(root: Path, subfolders: list[str], mixtures: str) -> list[str]:
    kinds: dict[str, dict[int, str]] = {}
    for name in subfolders:
        if match := re.fullmatch(r"s(\d+)(_.+)?", name):
            kinds.setdefault(match[2] or "", {})[int(match[1])] = name
    # Both corpora name so the mixtures that hold only the first talker.
    choices = [[kind[k] for k in sorted(kind)][: 1 if "single" in mixtures else None] for kind in kinds.values()]
    if not choices:
        raise ValueError(
            f"{root} has no subfolder s1: give the folder that holds mix, s1 and s2, such as wav16k/min/tt"
        )
    if len(choices) > 1:
        options = " or ".join(f"[{','.join(names)}]" for names in choices)
        raise ValueError(f"{root} has several kinds of references: set `sources` to {options}")
    return choices[0]


def _by_name(folder: Path) -> dict[str, Path]:
    if not folder.is_dir() or not (paths := audio_files(folder)):
        raise ValueError(f"{folder} is not a folder with audio files")
    files: dict[str, Path] = {}
    for path in paths:
        if (first := files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)) != path:
            raise ValueError(f"{first} and {path} have the same name: keep one")
    return files


def _transcripts(sources: list[Path]) -> list[str] | None:
    """The NAME.txt beside each source."""
    paths = [path.with_suffix(".txt") for path in sources]
    return [read_text(path).strip() for path in paths] if any(path.exists() for path in paths) else None
