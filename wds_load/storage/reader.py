"""A store's file as a seekable file object, for libraries that want one."""

import io
from typing import Any

from wds_load.storage.store import Store


class StoreFile(io.RawIOBase):
    """Each read is one ranged request, so wrap it in a buffer unless reads are large."""

    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if len(view):
            self._store.read_into(self._path, self._position, view)
        self._position += len(view)
        return len(view)

    def read_buffer(self, size: int) -> bytearray:
        """What pyarrow calls if it is there. `read` would copy each page once more."""
        data = bytearray(max(0, min(size, self._size - self._position)))
        self.readinto(data)
        return data
