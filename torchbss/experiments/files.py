"""Naming and safely writing the files of a sweep."""

import hashlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

SETTLED_NS = 2 * 10**9  # the coarsest clock of a file system


def digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def checksums(paths: Iterable[Path], memo: Path) -> list[str]:
    """Of whole files. `memo` remembers them, so that each job need not read a corpus again until a file is touched."""
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):  # absent or damaged
        known = json.loads(memo.read_bytes())
    found, n_known = [], len(known)
    for path in paths:
        now, stat = time.time_ns(), path.stat()
        # A copy can keep its modification time, but nothing sets the time of a change back.
        state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {path.absolute()}"
        found.append(known.get(state) or checksum(path))
        if now - stat.st_ctime_ns > SETTLED_NS:  # or else it could change again within the same tick
            known[state] = found[-1]
    if len(known) > n_known:
        with atomic(memo) as file:
            file.write(json.dumps(known).encode())
    return found


def fingerprint(path: Path) -> tuple[str, int, int]:
    """Name, size and a checksum of the middle: how a training checkpoint knows its corpus."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size // 2 - 8192))
        return path.name, size, zlib.crc32(file.read(16384))


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears whole or not at all. Readers skip the hidden draft that a killed writer leaves."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
