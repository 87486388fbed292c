"""Which recordings the command's inputs stand for, and which files each one's results go to."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchbss.core.channels import MAX_CHANNELS
from torchbss.io.audio import SOFTWARE, audio_files, open_audio


@dataclass(frozen=True)
class Job:
    """One recording, in one file or in a mono file a channel."""

    paths: tuple[Path, ...]
    folder: Path
    stem: str

    def source_name(self, source: int) -> str:
        return f"{self.stem}_source{source}.wav"

    @property
    def plot_name(self) -> str:
        return f"{self.stem}_plot.png"

    @property
    def directions_name(self) -> str:
        return f"{self.stem}_directions.json"

    def earlier_results(self, overwrite: bool, inputs: set[str]) -> list[Path]:
        """The files that this job's results replace, or a ValueError if it may not. ``inputs`` holds real paths."""
        names = [*map(self.source_name, range(MAX_CHANNELS)), self.plot_name, self.directions_name]
        found = [self.folder / name for name in names if os.path.lexists(self.folder / name)]
        for path in found:
            if os.path.realpath(path) in inputs or path.is_dir():
                kind = "a folder" if path.is_dir() else "an input"
                raise ValueError(f"{path} is {kind} and cannot be replaced by a result; choose another output folder")
        if found and not overwrite:
            raise ValueError(f"{found[0]} exists; add --overwrite or choose another output folder")
        return found


def find_jobs(inputs: Sequence[Path], output: Path) -> list[Job]:
    """Mono files named together are one recording. Any other file is one, and a folder's tree is kept in ``output``."""
    if len(inputs) > 1:
        if missing := [path for path in inputs if not os.path.lexists(path)]:
            raise ValueError(f"{missing[0]}: no such file")
        if all(_header(path)[0] == 1 for path in inputs):
            return [Job(tuple(inputs), output, _shared_stem(inputs))]
    places: dict[Path, Path] = {}
    for path in inputs:
        if not path.is_dir():
            places[path] = output
        elif files := [file for file in audio_files(path) if not _is_result(file)]:
            root = output / path.resolve().name if len(inputs) > 1 else output
            places.update({file: root / file.relative_to(path).parent for file in files})
        else:
            raise ValueError(f"{path}: the folder holds no audio files")
    return _with_distinct_stems(places)


def _with_distinct_stems(places: dict[Path, Path]) -> list[Job]:
    """Namesakes are told apart by their ending, else by their folder, else by a count."""
    stems = {path: path.stem for path in places}
    numbers = {path: number for number, path in enumerate(places)}
    for longer in ("{stem}_{ending}", "{folder}_{stem}_{ending}", "{stem}_{number}_{ending}"):
        taken = Counter(str(places[path] / stem).casefold() for path, stem in stems.items())
        for path, stem in stems.items():
            if taken[str(places[path] / stem).casefold()] > 1:
                folder = path.absolute().parent.name
                stems[path] = longer.format(stem=path.stem, ending=path.suffix[1:], folder=folder, number=numbers[path])
    return [Job((path,), places[path], stem) for path, stem in stems.items()]


def _shared_stem(paths: Sequence[Path]) -> str:
    """``take1`` for take1_left.wav and take1_right.wav; the first name if they share no whole word."""
    first = paths[0].stem
    ends = [gap.start() for gap in re.finditer(r"[\W_]", first)]
    shared = [first[:end] for end in ends if end and all(path.stem.startswith(first[: end + 1]) for path in paths)]
    return shared[-1] if shared else first


def _is_result(path: Path) -> bool:
    return bool(re.search(r"_source\d+\.wav$", path.name)) and _header(path)[1].startswith(SOFTWARE)


def _header(path: Path) -> tuple[int, str]:
    """The channel count and the program that wrote a file. An unreadable one is reported when its turn comes."""
    try:
        with open_audio(path) as file:
            return file.channels, file.software
    except (ValueError, OSError):
        return 0, ""
