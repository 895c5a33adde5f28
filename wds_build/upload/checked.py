"""A dataset's file as a stream that fails, before its last bytes, unless it matches the manifest.

A store writes all of a file or none, so a damaged shard never arrives, and needs no scratch copy.
"""

import hashlib
import io
from collections.abc import Callable
from typing import IO, Any

from wds_load.errors import DatasetError
from wds_load.format.manifest import MANIFEST_NAME, FileRef
from wds_load.storage import Store
from wds_load.storage.reader import StoreFile
from wds_load.storage.threads import pause

RANGE_BYTES = 8 << 20


def open_checked(store: Store, file: FileRef, on_read: Callable[[int], None]) -> IO[bytes]:
    """Open a file for one pass from start to end. `on_read` gets the position after each read."""
    return io.BufferedReader(_Checked(store, file, on_read), min(RANGE_BYTES, file.size + 1))


class _Checked(StoreFile):
    def __init__(self, store: Store, file: FileRef, on_read: Callable[[int], None]) -> None:
        super().__init__(store, file.path, file.size)
        self._file, self._on_read, self._hash = file, on_read, hashlib.sha256()

    def readall(self) -> bytes:
        data = bytearray(self._size - self._position)
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        pause(0)
        if self._position == 0:
            self._hash = hashlib.sha256()
        view = memoryview(buffer)[: self._size - self._position]
        if len(view):
            size = self._store.read_into(self._path, self._position, view)
            if size != self._size:
                raise self._damaged(f"has {size} bytes, not the {self._size}")
        self._hash.update(view)
        self._position += len(view)
        if self._position == self._size and self._hash.hexdigest() != self._file.sha256:
            raise self._damaged("does not match its checksum")
        self._on_read(self._position)
        return len(view)

    def _damaged(self, fault: str) -> DatasetError:
        return DatasetError(
            f"{self._store.describe(self._path)} is damaged: it {fault} in {MANIFEST_NAME}. "
            "Nothing was published. `wds-inspect verify` lists all the damage."
        )
