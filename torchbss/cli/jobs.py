"""Which recordings the command's inputs stand for, and which files each one's results go to."""

import mimetypes
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchbss.io.audio import AUDIO_SUFFIXES, DRAFTS, SOFTWARE, audio_files, open_audio


@dataclass(frozen=True)
class Job:
    """One recording, in one file or in a mono file a channel."""

    paths: tuple[Path, ...]
    folder: Path
    stem: str

    def source_name(self, label: str) -> str:
        return f"{self.stem}_{label}.wav"

    def audio_names(self, labels: list[str], background: bool, images: bool) -> list[str]:
        others = ["background"] * background + [f"image{source}" for source in range(len(labels) * images)]
        return [self.source_name(label) for label in labels + others]

    @property
    def rttm_name(self) -> str:
        return f"{self.stem}.rttm"

    @property
    def manifest_name(self) -> str:
        return f"{self.stem}_segments.jsonl"

    @property
    def plot_name(self) -> str:
        return f"{self.stem}_plot.png"

    @property
    def directions_name(self) -> str:
        return f"{self.stem}_directions.json"


def numbered_labels(count: int) -> list[str]:
    return [f"source{source}" for source in range(count)]


def find_jobs(inputs: Sequence[Path], output: Path) -> list[Job]:
    """Mono files named together are one recording. Any other file is one, and a folder's tree is kept in ``output``."""
    if len(inputs) > 1:
        if missing := [path for path in inputs if not os.path.lexists(path)]:
            raise ValueError(f"{missing[0]}: no such file")
        if all(_channel_count(path) == 1 for path in inputs):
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
    """``take1`` for take1_left.wav and take1_right.wav. If more than a channel's label would go, the first name."""
    matches = [re.fullmatch(r"(.+)[\W_](?:[^\W\d_]+\d{0,2}|\d{1,2})", path.stem) for path in paths]
    stems = {match and match[1] for match in matches}
    return (len(stems) == 1 and len({path.stem for path in paths}) > 1 and stems.pop()) or paths[0].stem


def passed_over(folder: Path) -> Iterator[str]:
    """A line for whatever under ``folder`` may be a recording and gets no job."""
    taken, results = set(audio_files(folder)), 0
    for parent, children, names in os.walk(folder):
        children[:] = sorted(name for name in children if not name.startswith(DRAFTS))
        for path in (Path(parent, name) for name in children):
            if path.is_symlink():
                yield f"{path}: passed over, as it is a link to a folder"
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith("._")):
            kind = mimetypes.guess_type(f"a{path.suffix}")[0] or ""
            is_media = kind.startswith(("audio", "video")) or path.suffix.lower() in AUDIO_SUFFIXES | {".raw", ".pcm"}
            if path in taken:
                results += _is_result(path)
            elif any(part.startswith(".") for part in path.relative_to(folder).parts):
                yield from [f"{path}: passed over, as it is hidden"] * is_media
            elif _channel_count(path):
                yield f"{path}: passed over for its ending; name it as an input"
            elif is_media:
                yield f"{path}: passed over, as it cannot be read; convert it to WAV or FLAC"
    if results:
        yield f"{folder}: passed over {results} files that torchbss wrote"


def _is_result(path: Path) -> bool:
    return path.suffix == ".wav" and written_here(path) > 0


def written_here(path: Path) -> int:
    """The samples in a file that torchbss wrote, and 0 for any other."""
    with suppress(ValueError, OSError), open_audio(path) as file:
        return file.frames * file.software.startswith(SOFTWARE)
    return 0


def _channel_count(path: Path) -> int:
    """An unreadable file has none, and is reported when its turn comes."""
    with suppress(ValueError, OSError), open_audio(path) as file:
        return file.channels
    return 0
