"""Reading a recording in spans, and writing sources in blocks, with soundfile."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import soundfile

SOFTWARE = "torchbss"
MAX_WAV_SAMPLES = 2**30 - 2**10  # of 32 bits each, in the 4 GiB that a WAV header can count
UNKNOWN_LENGTH = 2**63 - 1
# Some that libsndfile cannot read are listed too, so that a folder's .m4a file is reported instead of passed over.
AUDIO_SUFFIXES = frozenset(
    {f".{name.lower()}" for name in soundfile.available_formats()} - {".raw", ".htk"}
    | {".aif", ".aifc", ".amb", ".bwf", ".oga", ".opus", ".snd", ".sph", ".wave", ".aac", ".m4a", ".wma", ".wv"}
)


def audio_files(folder: Path) -> list[Path]:
    """The audio files under a folder, hidden ones aside, in an order that is the same on every machine.

    A subfolder that cannot be listed is among them, so that opening it says why.
    """
    found: list[Path] = []
    errors: list[OSError] = []
    for parent, children, names in os.walk(folder, onerror=errors.append):
        children[:] = [name for name in children if not name.startswith(".")]
        paths = [Path(parent, name) for name in names if not name.startswith(".")]
        found += [path for path in paths if path.suffix.lower() in AUDIO_SUFFIXES]
    return sorted(found + [Path(error.filename) for error in errors], key=lambda path: path.parts)


@contextmanager
def drafts(folder: Path) -> Iterator[Callable[[str], Path]]:
    """Gives a draft's path for each name. The files appear in ``folder`` once all are whole, or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".torchbss-", dir=folder) as hidden:
        paths: dict[str, Path] = {}
        yield lambda name: paths.setdefault(name, Path(hidden, f"{len(paths)}.partial"))
        for path in paths.values():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for name, path in paths.items():
            path.replace(folder / name)


@contextmanager
def _naming(path: Path, problem: str) -> Iterator[None]:
    """Turn libsndfile's errors into a ValueError that names the file."""
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path}: {problem} ({error.error_string.strip().rstrip('.')})") from None


def open_audio(path: Path) -> soundfile.SoundFile:
    """Open a file for reading, or raise a ValueError that names it and the cause."""
    if not os.access(path, os.R_OK):
        raise ValueError(f"{path}: {'no permission to read it' if os.path.exists(path) else 'no such file'}")
    if not path.is_file() or not path.stat().st_size:
        raise ValueError(f"{path}: {'the file is empty' if path.is_file() else 'not a regular file'}")
    if path.suffix.lower() == ".raw":
        raise ValueError(f"{path}: raw audio states no sample rate or channel count; convert it to WAV or FLAC")
    with _naming(path, "cannot be read as audio; convert it to WAV or FLAC"):
        # A POSIX name need not be valid UTF-8, which soundfile demands of text.
        return soundfile.SoundFile(os.fsencode(path.absolute()) if os.name == "posix" else path)


def _length(path: Path, file: soundfile.SoundFile) -> int:
    """The samples in a newly opened file. An MP3's header may only estimate them, so it is decoded."""
    if file.frames == UNKNOWN_LENGTH:
        raise ValueError(f"{path}: the file does not state its length, as if it was never closed; save it anew")
    with _naming(path, "damaged"):
        length = sum(iter(lambda: len(file.read(2**18)), 0)) if file.format == "MP3" else file.frames
    if not length:
        raise ValueError(f"{path}: the file holds no samples, or was never closed")
    return length


class Recording:
    """The channels of one file, or of several files side by side, read a span at a time.

    ``channels`` chooses and orders them, counting from 0.

    >>> from torchbss.data import SPEECH_FOLDER
    >>> with Recording([SPEECH_FOLDER / "john.flac"]) as recording:
    ...     recording.read(100, 400).shape, recording.sample_rate
    ((1, 300), 16000)
    """

    def __init__(self, paths: Sequence[Path], channels: Sequence[int] | None = None) -> None:
        self.paths = list(paths)
        self.name = ", ".join(map(str, paths))
        with ExitStack() as stack:
            self._files = [stack.enter_context(open_audio(path)) for path in paths]
            self.sample_rate: int = self._files[0].samplerate
            self._lengths = list(map(_length, paths, self._files))
            self.length = self._lengths[0]
            self.channels_in_files: int = sum(file.channels for file in self._files)
            self.channels = list(range(self.channels_in_files) if channels is None else channels)
            self._check()
            self._closer = stack.pop_all()

    def _check(self) -> None:
        for path, file, length in zip(self.paths, self._files, self._lengths, strict=True):
            if file.samplerate != self.sample_rate:
                raise ValueError(
                    f"{path} has a sample rate of {file.samplerate} Hz, but {self.paths[0]} has {self.sample_rate} Hz"
                )
            if length != self.length:
                raise ValueError(
                    f"{path} has a length of {length} samples, but {self.paths[0]} has {self.length}: "
                    "the files of one recording must start and end together"
                )
        if absent := [channel for channel in self.channels if not 0 <= channel < self.channels_in_files]:
            last = self.channels_in_files - 1
            raise ValueError(f"{self.name}: there is no channel {absent[0]}; they count from 0 to {last}")

    def read(self, start: int, stop: int) -> np.ndarray:
        """Samples ``start`` to ``stop`` as finite float32, ``(channel, sample)``."""
        rows = []
        for path, file in zip(self.paths, self._files, strict=True):
            problem = (
                f"damaged or cut short between {start / self.sample_rate:.1f} s and {stop / self.sample_rate:.1f} s"
            )
            with _naming(path, problem):
                file.seek(start)
                samples = file.read(stop - start, dtype="float32", always_2d=True)
            if len(samples) < stop - start:
                raise ValueError(f"{path}: {problem}")
            rows += list(samples.T)
        span = np.stack([rows[channel] for channel in self.channels])
        if not (finite := np.isfinite(span)).all():
            row, sample = np.unravel_index(finite.argmin(), span.shape)
            seconds = (start + sample) / self.sample_rate
            raise ValueError(f"{self.name}: channel {self.channels[row]} is NaN or infinite at {seconds:.3f} s")
        return span

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closer.close()


def write_rows(paths: Sequence[Path], blocks: Iterable[np.ndarray], sample_rate: int, length: int) -> None:
    """Write each row of consecutive ``blocks`` ``(row, sample)``, ``length`` samples in all, to a WAV file of its own.

    Samples are 32-bit floats, which keep any level without clipping. Past 4 GiB the format is WAV's extension RF64.
    """
    container = "WAV" if length <= MAX_WAV_SAMPLES else "RF64"
    with ExitStack() as stack:
        files = []
        for path in paths:
            descriptor = stack.enter_context(path.open("w+b")).fileno()
            with _naming(path, "cannot be written"):
                file = soundfile.SoundFile(descriptor, "w", sample_rate, 1, "FLOAT", format=container, closefd=False)
            files.append(stack.enter_context(file))
            file.software = SOFTWARE
        for block in blocks:
            if not np.isfinite(block).all():
                raise ValueError("the result holds NaN or infinite samples")
            for path, file, row in zip(paths, files, block, strict=True):
                with _naming(path, "cannot be written; is the disk full?"):
                    file.write(row)
