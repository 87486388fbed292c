"""Keeps compiled kernels on disk, without ever failing a call or loading the wrong code.

Numba's own cache has one index for all the dtypes and CPU types of a function, which processes rewrite without a lock.
Here a file's name says everything that its code depends on, so there is nothing to share but whole files.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _Entries:
    """One file for each key: a checksum, then the code. The checksum covers the name, so a misplaced file fails it."""

    def __init__(self, folder: str, stem: str, source_stamp: object) -> None:
        self.folder, self.stem, self.version = Path(folder), stem, (numba.__version__, source_stamp)

    def _path(self, key: object) -> Path:
        return self.folder / f"{self.stem}.{hashlib.sha256(repr((self.version, key)).encode()).hexdigest()[:20]}.nbc"

    def load(self, key: object) -> Any:
        path = self._path(key)
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        return pickle.loads(code) if stored[:_CHECKSUM_BYTES] == _checksum(path, code) else None

    def save(self, key: object, compiled: object) -> None:
        path, code, draft = self._path(key), dumps(compiled), self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


class KernelCache(FunctionCache):
    """Whatever cannot be loaded is compiled, and whatever cannot be saved is compiled again by the next process."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self.entries = _Entries(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())
        self._cache_file = self.entries

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first loads all that its compiler needs, for a quarter of a second."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def _guard_against_spurious_io_errors(self) -> suppress:
        return suppress(Exception)  # unpickling another installation's code can raise anything
