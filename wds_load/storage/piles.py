"""Files that lie end to end inside other files, read as if each were stored alone."""

from collections.abc import Mapping
from typing import IO, NamedTuple

from wds_load.storage.store import Store


class Stretch(NamedTuple):
    """Where in a pile a file's bytes are."""

    pile: str
    start: int
    size: int


class PiledStore(Store):
    """`store`, with the files of `stretches` beside its own. Writes go to `store`."""

    def __init__(self, store: Store, stretches: Mapping[str, Stretch]) -> None:
        self._store, self._stretches = store, stretches
        self.url, self.concurrency = store.url, store.concurrency

    def is_piled(self, path: str) -> bool:
        return path in self._stretches

    def describe(self, path: str) -> str:
        own = self._stretches.get(path)
        return self._store.describe(own.pile if own else path)

    def size(self, path: str) -> int:
        if (own := self._stretches.get(path)) is None:
            return self._store.size(path)
        return max(0, min(own.size, self._store.size(own.pile) - own.start))

    def read(self, path: str, limit: int | None = None) -> bytes:
        if (own := self._stretches.get(path)) is None:
            return self._store.read(path, limit)
        if limit is not None and own.size > limit:
            raise self._too_large(path, own.size, limit)
        return bytes(self.read_range(path, 0, own.size))

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        if (own := self._stretches.get(path)) is None:
            return self._store.read_into(path, start, buffer)
        if start + len(buffer) > own.size:
            raise self._cut(path, own.size, start + len(buffer))
        self._store.read_into(own.pile, own.start + start, buffer)
        return own.size

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        self._store.write(path, data)
