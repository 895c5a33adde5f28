"""A store that keeps what it reads of some files on local disk, in blocks.

A loader's ranges have other edges in each epoch, so they are widened to whole blocks, unless the
cache has no room for those.
"""

import hashlib
import math
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path

from wds_load.errors import UsageError
from wds_load.format.manifest import FileRef
from wds_load.storage.buffers import populate, untouched
from wds_load.storage.cache_folder import BLOCK_BYTES, CacheFolder
from wds_load.storage.local import LocalStore
from wds_load.storage.store import FileInfo, Store
from wds_load.storage.urls import redact, scheme_of


def cached(
    store: Store,
    files: Iterable[FileRef],
    cache_dir: str | os.PathLike[str] | None,
    cache_bytes: float | None = None,
) -> Store:
    """`store`, with ranges of `files` kept in `cache_dir` if there is one."""
    if cache_dir is None:
        if cache_bytes is not None:
            raise UsageError("cache_bytes is the size of a cache: give cache_dir too")
        return store
    folder = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else ""
    if not folder or scheme_of(folder):
        raise UsageError(f"cache_dir is {redact(folder) or cache_dir!r}: give a local folder")
    number = isinstance(cache_bytes, Real) and not isinstance(cache_bytes, bool)
    if cache_bytes is not None and not (number and 0 <= cache_bytes < math.inf):
        raise UsageError(f"cache_bytes is {cache_bytes!r}: give a number of bytes, such as 500e9")
    limit = None if cache_bytes is None else int(cache_bytes)
    return CachedStore(store, files, Path(folder).expanduser().absolute(), limit)


class CachedStore(Store):
    """A read-only store with a disk cache. If the cache fails, the store is read in its place."""

    def __init__(self, store: Store, files: Iterable[FileRef], root: Path, limit: int | None):
        self.url, self.concurrency, self.traffic = store.url, store.concurrency, store.traffic
        self._store, self._files = store, {file.path: file for file in files}
        place = os.fsencode(store.root if isinstance(store, LocalStore) else store.url.rstrip("/"))
        hashes = {file.sha256 for file in self._files.values()}
        self._folder = CacheFolder(root, hashlib.sha256(place).hexdigest(), hashes, limit)

    def size(self, path: str) -> int:
        return self._store.size(path)

    def read(self, path: str, limit: int | None = None) -> bytes:
        return self._store.read(path, limit)

    def list(self, folder: str = "") -> list[FileInfo]:
        return self._store.list(folder)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        file, end = self._files.get(path), start + buffer.nbytes
        if file is None or not start < end <= file.size:
            return self._store.read_into(path, start, buffer)
        buffer = buffer.cast("B")
        missing = self._fill_from_cache(file, start, buffer)
        if not missing:
            self.traffic.add(cache_hits=1)
            return file.size
        # One request, even if it passes over blocks that are here.
        first, last = missing[0], min(missing[-1] + BLOCK_BYTES, file.size)
        if self._folder.is_resting:
            first, last = max(first, start), min(last, end)
            return self._store.read_into(path, first, buffer[first - start : last - start])
        data = untouched(last - first)
        size = self._store.read_into(path, first, data)
        _copy_overlap(data, first, buffer, start)
        if size == file.size:
            self._folder.keep(file, {at: data[at - first :][:BLOCK_BYTES] for at in missing})
        return size

    def forget(self, path: str, start: int, end: int) -> bool:
        if file := self._files.get(path):
            self._folder.drop(file, _block_starts(start, end))
        return file is not None

    def _fill_from_cache(self, file: FileRef, start: int, buffer: memoryview) -> tuple[int, ...]:
        """Fill the buffer from cached blocks. Returns the starts of those absent or damaged."""
        end, missing = start + len(buffer), []
        populate(buffer)
        with self._folder.reading(file) as read:
            for at in _block_starts(start, end):
                length = min(BLOCK_BYTES, file.size - at)
                inside = start <= at and at + length <= end
                block = buffer[at - start :][:length] if inside else memoryview(bytearray(length))
                if not read(at, block):
                    missing.append(at)
                elif not inside:
                    _copy_overlap(block, at, buffer, start)
        return tuple(missing)


def _block_starts(start: int, end: int) -> range:
    return range(start - start % BLOCK_BYTES, end, BLOCK_BYTES)


def _copy_overlap(source: memoryview, source_at: int, target: memoryview, target_at: int) -> None:
    """Copy the bytes that two stretches of one file have in common."""
    low = max(source_at, target_at)
    length = min(source_at + len(source), target_at + len(target)) - low
    target[low - target_at :][:length] = source[low - source_at :][:length]
