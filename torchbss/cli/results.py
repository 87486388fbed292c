"""Which files in an output folder a run may replace: only those that an earlier one made from the same input.

Each run leaves a hidden receipt beside its results, with a checksum of its inputs and of every file that it wrote.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchbss.cli.jobs import Job, numbered_labels, written_here
from torchbss.core.channels import MAX_CHANNELS
from torchbss.io.audio import drafts

RECEIPT_FORMAT = 1


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Results:
    """The files of one job, whose recording has ``length`` samples. ``protected`` holds all inputs' real paths."""

    def __init__(self, job: Job, length: int, overwrite: bool, protected: set[str]) -> None:
        self.job, self.length, self.overwrite, self.protected = job, length, overwrite, protected
        self.receipt = job.folder / f".{job.stem}.torchbss"
        self.inputs = {os.path.realpath(path): _checksum(path) for path in job.paths}

    def replaced_by(self, names: Collection[str]) -> list[Path]:
        """The earlier results that go when ``names`` are written, or a ValueError if that is not allowed."""
        earlier = self._earlier(names)
        for path in (self.job.folder / name for name in names):
            if os.path.lexists(path) and path not in earlier:
                is_input = os.path.realpath(path) in self.protected
                kind = "is an input" if is_input else "is not an unchanged result of an earlier run"
                raise ValueError(f"{path} {kind}, and is never replaced; move it or choose another output folder")
        if earlier and not self.overwrite:
            raise ValueError(f"{earlier[0]} exists; add --overwrite or choose another output folder")
        return earlier

    @contextmanager
    def writing(self) -> Iterator[Callable[[str], Path]]:
        """As :func:`torchbss.io.audio.drafts`. The drafts then take the place of all earlier results."""
        written: dict[str, Path] = {}
        with drafts(self.job.folder) as draft:
            yield lambda name: written.setdefault(name, draft(name))
            files = {name: _checksum(path) for name, path in written.items()}
            receipt = {"format": RECEIPT_FORMAT, "inputs": self.inputs, "files": files}
            draft(self.receipt.name).write_text(json.dumps(receipt, indent=2) + "\n")
            earlier = self.replaced_by(written)  # another run may have finished meanwhile
        for path in earlier:
            if path.name not in written:  # a third source of an earlier run would pass for part of this one
                path.unlink()

    def _earlier(self, names: Collection[str]) -> list[Path]:
        try:
            receipt = json.loads(self.receipt.read_bytes())
            inputs, files = dict(receipt["inputs"]), dict(receipt["files"])
        except (OSError, ValueError, KeyError, TypeError):  # a damaged receipt is as good as none
            return self._without_receipt(names)
        paths = [self.job.folder / name for name in files if Path(name).name == name]
        found = [path for path in paths if self._is_plain(path) and _checksum(path) == files[path.name]]
        if found and inputs.keys() != self.inputs.keys() and sorted(inputs.values()) != sorted(self.inputs.values()):
            raise ValueError(f"{found[0]} was made from {', '.join(inputs)}; choose another output folder")
        return found

    def _without_receipt(self, names: Collection[str]) -> list[Path]:
        """Version 0.1.0 left none. Its sources name it and are as long as their input."""
        sources = (self.job.folder / self.job.source_name(label) for label in numbered_labels(MAX_CHANNELS))
        found = [path for path in sources if self._is_plain(path) and written_here(path) == self.length]
        others = [self.job.folder / name for name in (self.job.plot_name, self.job.directions_name) if name in names]
        return found and found + list(filter(self._is_plain, others))

    def _is_plain(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and os.path.realpath(path) not in self.protected
