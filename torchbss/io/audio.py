"""Reading a recording in spans, and writing sources in blocks, with soundfile."""

__lazy_modules__ = ["torchbss.io.clocks"]  # SciPy is slow to load

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import soundfile

from torchbss.io.clocks import Clock, find_clock, on_timeline
from torchbss.io.headers import NOTICED_SECONDS, surplus_seconds

SOFTWARE, DRAFTS = "torchbss", ".torchbss-"
MAX_WAV_SAMPLES = 2**30 - 2**10  # of 32 bits each, in the 4 GiB that a WAV header can count
WALK_SECONDS = 0.001  # the change of delay that a talker who walks round an array may cause
UNKNOWN_LENGTH = 2**63 - 1
_REPAIR = "repair it, for a WAV with: sox --ignore-length IN OUT"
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
    with TemporaryDirectory(prefix=DRAFTS, dir=folder) as hidden:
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


class _Track:
    """One open file, and what is wrong with its header."""

    def __init__(self, path: Path, file: soundfile.SoundFile) -> None:
        self.path, self.file, self.rate = path, file, file.samplerate
        if file.frames == UNKNOWN_LENGTH:
            raise ValueError(f"{path}: the file does not state its length, as if it was never closed; save it anew")
        with _naming(path, "damaged"):  # an MP3's header may only estimate the length
            self.length = sum(iter(lambda: len(file.read(2**18)), 0)) if file.format == "MP3" else file.frames
            surplus = surplus_seconds(path, file)
        if file.frames > 1.02 * self.length:
            surplus = (self.length - file.frames) / self.rate
        used, self.notes = self.length / self.rate, []
        if not self.length and surplus >= NOTICED_SECONDS:
            raise ValueError(f"{path}: holds {surplus:.2f} s of audio, but its header is unfinished; {_REPAIR}")
        if not self.length:
            raise ValueError(f"{path}: the file holds no samples, or was never closed")
        if surplus >= NOTICED_SECONDS:
            self.notes = [f"{surplus:.2f} s of audio past the {used:.2f} s in its header are left out; {_REPAIR}"]
        if surplus <= -NOTICED_SECONDS:
            self.notes = [f"cut short: {-surplus:.2f} s of the {used - surplus:.2f} s in its header are missing"]

    def read(self, start: int, stop: int) -> np.ndarray:
        """``(channel, sample)``, with zeros before the file's start and after its end."""
        span = np.zeros((stop - start, self.file.channels), np.float32)
        if (first := max(start, 0)) < (last := min(stop, self.length)):
            problem = f"damaged or cut short between {first / self.rate:.1f} s and {last / self.rate:.1f} s"
            with _naming(self.path, problem):
                self.file.seek(first)
                if len(self.file.read(out=span[first - start : last - start])) < last - first:
                    raise ValueError(f"{self.path}: {problem}")
        return span.T


class Recording:
    """The channels of one file, or of several files side by side, read a span at a time.

    ``channels`` chooses and orders them, counting from 0. Files from separate recorders are put on the first one's
    timeline, and ``notes`` says how.

    >>> from torchbss.data import SPEECH_FOLDER
    >>> with Recording([SPEECH_FOLDER / "john.flac"]) as recording:
    ...     recording.read(100, 400).shape, recording.sample_rate
    ((1, 300), 16000)
    """

    def __init__(self, paths: Sequence[Path], channels: Sequence[int] | None = None) -> None:
        self.paths = list(paths)
        self.name = ", ".join(map(str, paths))
        with ExitStack() as stack:
            tracks = [_Track(path, stack.enter_context(open_audio(path))) for path in paths]
            self.sample_rate: int = tracks[0].rate
            self.length: int = tracks[0].length
            self._places = [(track, row) for track in tracks for row in range(track.file.channels)]
            self.channels_in_files = len(self._places)
            self.channels = list(range(self.channels_in_files) if channels is None else channels)
            if absent := [channel for channel in self.channels if not 0 <= channel < self.channels_in_files]:
                last = self.channels_in_files - 1
                raise ValueError(f"{self.name}: there is no channel {absent[0]}; they count from 0 to {last}")
            self.is_synchronous = True  # if not, the delays between channels say nothing of directions
            used = dict.fromkeys(self._places[channel][0] for channel in self.channels)
            self._readers = {track: self._aligned(track, tracks[0]) for track in used}
            self.notes = [f"{track.path}: {note}" for track in used for note in track.notes]
            self._closer = stack.pop_all()

    def _aligned(self, track: _Track, first: _Track) -> Callable[[int, int], np.ndarray]:
        if track is first:
            return track.read

        def finite(own: _Track) -> Callable[[int, int], np.ndarray]:  # NaN is reported later, with its channel
            return lambda start, stop: np.nan_to_num(own.read(start, stop)[:1], posinf=0, neginf=0)

        clock = find_clock(finite(first), first.length, first.rate, finite(track), track.length, track.rate)
        durations = [own.length / own.rate for own in (first, track)]
        if clock is None and abs(durations[1] - durations[0]) > NOTICED_SECONDS:
            raise ValueError(
                f"{track.path} has a length of {durations[1]:.2f} s and {first.path} one of {durations[0]:.2f} s, and "
                "they have no sound in common to align them by: are they of the same take?"
            )
        if clock is None:
            track.notes.append(f"has no sound in common with {first.path.name}, and is taken to start with it")
            clock = Clock()
        findings = [f"has a rate of {track.rate} Hz"] * (track.rate != first.rate) + clock.findings(*durations)
        if findings:
            track.notes.append(f"{', '.join(findings)}; it is put on the timeline of {first.path.name}")
        self.is_synchronous &= not clock.offset and abs(clock.drift) * durations[0] < WALK_SECONDS
        return on_timeline(track.read, track.rate, first.rate, clock)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Samples ``start`` to ``stop`` as finite float32, ``(channel, sample)``."""
        spans = {track: read(start, stop) for track, read in self._readers.items()}
        span = np.stack([spans[track][row] for track, row in (self._places[channel] for channel in self.channels)])
        if not (finite := np.isfinite(span)).all():
            row, sample = np.unravel_index(finite.argmin(), span.shape)
            seconds = (start + sample) / self.sample_rate
            raise ValueError(f"{self.name}: channel {self.channels[row]} is NaN or infinite at {seconds:.3f} s")
        return span

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closer.close()


def write_rows(paths: Sequence[Path], blocks: Iterable[Iterable[np.ndarray]], sample_rate: int, length: int) -> None:
    """Write each row of consecutive ``blocks``, ``length`` samples in all, to a WAV file of its own.

    A row is ``(sample,)`` or ``(channel, sample)``. Samples are 32-bit floats, which keep any level without clipping.
    Past 4 GiB the format is WAV's extension RF64.
    """
    with ExitStack() as stack:

        @cache
        def opened(path: Path, channels: int) -> soundfile.SoundFile:
            kind = {"format": "WAV" if channels * length <= MAX_WAV_SAMPLES else "RF64", "subtype": "FLOAT"}
            descriptor = stack.enter_context(path.open("w+b")).fileno()
            file = stack.enter_context(
                soundfile.SoundFile(descriptor, "w", sample_rate, channels, closefd=False, **kind)
            )
            file.software = SOFTWARE
            return file

        for block in blocks:
            for path, row in zip(paths, map(np.atleast_2d, block), strict=True):
                if not np.isfinite(row).all():
                    raise ValueError("the result holds NaN or infinite samples")
                with _naming(path, "cannot be written; is the disk full?"):
                    opened(path, len(row)).write(row.T)
