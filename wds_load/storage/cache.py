"""A store that keeps what it reads of some files on local disk, in blocks.

    wds-cache/DATASET/SHA256    a sparse file: each block of a shard at its place, after a checksum
    wds-cache/ledger            the bytes in use; writers take turns by locking it

Any number of processes share these files. Readers take no lock: a hole, a write that was cut off
and a flipped bit all fail the checksum. A loader's ranges have other edges in each epoch, so they
are widened to whole blocks, unless the cache has no room for those.

A full cache keeps what it has of the datasets that are open. An epoch reads every block once, so
to replace one with another would only lose a hit.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import struct
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_digest

from wds_load.format.manifest import FileRef
from wds_load.storage.concurrency import PerProcess, new_lock, pause
from wds_load.storage.local import LocalStore
from wds_load.storage.store import FileInfo, Store, lazy_buffer, populate

# No smaller than the gaps that a loader reads through, so those never hold a block of their own.
BLOCK_BYTES = 256 << 10
#: How long nothing is written after the cache was found full or broken.
SUSPEND_SECONDS = 30
#: How long a writer waits for the ledger, which a stopped process may hold for ever.
LOCK_SECONDS = 10
_CHECKSUM_BYTES = 8
# What a file system may add to a write: whole pages, and its own records.
_SLACK_BYTES = 16 << 10
# The bytes in use, and when they were last counted on the disk.
_LEDGER = struct.Struct("<qd")
_RECOUNT_SECONDS = 60

_log = logging.getLogger("wds_load")
# The ledger's POSIX lock, which a forked child does not inherit, excludes only other processes.
_writing = PerProcess(new_lock)


class _InUse:
    """A shared lock on a dataset's folder, which tells other datasets to leave its files."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A DataLoader's workers are covered by the lock of the process that started them.
        return object, ()


class CachedStore(Store):
    """A read-only store with a disk cache. If the cache fails, the store is read in its place.

    A block is known by `at`, the byte of its shard at which it starts.
    """

    def __init__(self, store: Store, files: Iterable[FileRef], root: Path, limit: int | None):
        self.url = store.url
        self.concurrency = store.concurrency
        self.traffic = store.traffic
        self._store = store
        self._files = {file.path: file for file in files}
        location = store.root if isinstance(store, LocalStore) else store.url.rstrip("/")
        name = hashlib.sha256(os.fsencode(location)).hexdigest()[:32]
        self._root = root / "wds-cache"
        self._folder = self._root / name
        self._limit = limit
        # Until then nothing is kept, since the cache was found full or broken.
        self._suspended_until = 0.0
        self._logged_level = logging.NOTSET
        with self._suspending_on_error(), self._locked_ledger() as ledger:
            self._in_use = _InUse(self._folder)
            self._reserve(ledger, _SLACK_BYTES)

    def size(self, path: str) -> int:
        return self._store.size(path)

    def read(self, path: str, limit: int | None = None) -> bytes:
        return self._store.read(path, limit)

    def list(self, folder: str = "") -> list[FileInfo]:
        return self._store.list(folder)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        file = self._files.get(path)
        end = start + buffer.nbytes
        if file is None or not start < end <= file.size:
            return self._store.read_into(path, start, buffer)
        buffer = buffer.cast("B")
        missing = self._read_cached(file, start, buffer)
        if not missing:
            self.traffic.add(cache_hits=1)
            return file.size

        # One request, even if it passes over blocks that are here.
        fetch_start = missing[0]
        fetch_end = min(missing[-1] + BLOCK_BYTES, file.size)
        if time.monotonic() < self._suspended_until:
            fetch_start = max(fetch_start, start)
            unfilled = buffer[fetch_start - start : fetch_end - start]
            return self._store.read_into(path, fetch_start, unfilled)
        fetched = lazy_buffer(fetch_end - fetch_start)
        size = self._store.read_into(path, fetch_start, fetched)
        _copy_overlap(fetched, fetch_start, buffer, start)
        if size == file.size and time.monotonic() >= self._suspended_until:
            self._keep(file, {at: fetched[at - fetch_start :][:BLOCK_BYTES] for at in missing})
        return size

    def forget(self, path: str, start: int, end: int) -> bool:
        file = self._files.get(path)
        if file is None:
            return False
        with suppress(OSError), _opened(self._folder / file.sha256, os.O_RDWR) as descriptor:
            for at in _blocks_of(start, end):
                # Clear the block's checksum, without filling a hole.
                if any(os.pread(descriptor, _CHECKSUM_BYTES, _slot(at))):
                    os.pwrite(descriptor, bytes(_CHECKSUM_BYTES), _slot(at))
        return True

    def _read_cached(self, file: FileRef, start: int, buffer: memoryview) -> Sequence[int]:
        """Fill the buffer from cached blocks, and return those that are absent or damaged."""
        end = start + len(buffer)
        missing = []
        populate(buffer)
        with ExitStack() as closing:
            try:
                descriptor = closing.enter_context(_opened(self._folder / file.sha256, os.O_RDONLY))
            except OSError:
                return _blocks_of(start, end)
            for at in _blocks_of(start, end):
                length = min(BLOCK_BYTES, file.size - at)
                # A block at an edge is read whole too, for its checksum.
                is_inside = start <= at and at + length <= end
                block = (
                    buffer[at - start :][:length] if is_inside else memoryview(bytearray(length))
                )
                if not _read_checked(descriptor, _slot(at), block, _seed(file, at)):
                    missing.append(at)
                elif not is_inside:
                    _copy_overlap(block, at, buffer, start)
        return missing

    def _keep(self, file: FileRef, blocks: Mapping[int, memoryview]) -> None:
        """Store blocks, as far as there is room."""
        with self._suspending_on_error(), self._locked_ledger() as ledger:
            for at, block in blocks.items():
                # Reserved first, so that a kill leaves the ledger too high and never too low.
                reserved = len(block) + _SLACK_BYTES
                if not self._reserve(ledger, reserved):
                    self._suspend("it is full", logging.INFO)
                    return
                with _opened(self._folder / file.sha256, os.O_WRONLY | os.O_CREAT) as descriptor:
                    before = _disk_bytes(os.fstat(descriptor))
                    _write_checked(descriptor, _slot(at), block, _seed(file, at))
                    growth = _disk_bytes(os.fstat(descriptor)) - before
                # Where files cannot be sparse, the hole before the block takes room too.
                if growth > reserved:
                    self._reserve(ledger, 0, recount=True)

    def _reserve(self, ledger: int, size: int, recount: bool = False) -> bool:
        """Add `size` bytes to the ledger if they fit, making room if need be."""
        entry = memoryview(bytearray(_LEDGER.size))
        is_valid = _read_checked(ledger, 0, entry, seed=0)
        used, counted_at = _LEDGER.unpack(entry) if is_valid else (0, 0)
        is_recent = 0 <= time.time() - counted_at < _RECOUNT_SECONDS
        if recount or not is_recent or used + size > self._capacity(used):
            used = self._make_room(size)
            counted_at = time.time()
        fits: bool = used + size <= self._capacity(used)
        if fits:
            used += size
        _write_checked(ledger, 0, _LEDGER.pack(used, counted_at), seed=0)
        return fits

    def _capacity(self, used: int) -> int:
        """The limit, which by default is half of the space that would be free with no cache."""
        if self._limit is None:
            return (used + shutil.disk_usage(self._root).free) // 2
        return self._limit

    def _make_room(self, size: int) -> int:
        """Count the bytes in use, removing the oldest files of no open dataset until `size` fits.

        This dataset's own files go only while the cache is over its limit, as when that is lowered.
        """
        folders = [folder for folder in self._root.iterdir() if folder.is_dir()]
        files = {path: path.stat() for folder in folders for path in folder.iterdir()}
        used = _SLACK_BYTES + sum(_disk_bytes(status) for status in files.values())
        used += sum(_disk_bytes(folder.stat()) for folder in (self._root, *folders))
        capacity = self._capacity(used)
        if used + size <= capacity:
            return used
        evictable = {folder for folder in folders if folder == self._folder or _is_idle(folder)}
        own = {self._folder / file.sha256 for file in self._files.values()}
        for path in sorted(files, key=lambda path: (path in own, files[path].st_mtime)):
            needed = used if path in own else used + size
            if path.parent in evictable and needed > capacity:
                path.unlink(missing_ok=True)
                used -= _disk_bytes(files[path])
        return used

    @contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        """The ledger's descriptor, while no other thread or process writes to the cache."""
        deadline = time.monotonic() + LOCK_SECONDS
        self._folder.mkdir(parents=True, exist_ok=True)
        with _writing.get(), _opened(self._root / "ledger", os.O_RDWR | os.O_CREAT) as ledger:
            while True:
                try:
                    fcntl.lockf(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except (BlockingIOError, PermissionError):
                    if time.monotonic() > deadline:
                        raise TimeoutError("another process keeps it locked") from None
                    pause(0.002)
            yield ledger

    @contextmanager
    def _suspending_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._suspend(error.strerror or str(error), logging.WARNING)

    def _suspend(self, reason: str, level: int) -> None:
        """Stop writing for a while. It is logged once at each level."""
        self._suspended_until = time.monotonic() + SUSPEND_SECONDS
        if level > self._logged_level:
            self._logged_level = level
            message = "the cache in %s takes no more (%s): the rest is read from the store"
            _log.log(level, message, self._root.parent, reason)


def _is_idle(folder: Path) -> bool:
    """Whether no process has that folder's dataset open."""
    with suppress(OSError), _opened(folder, os.O_RDONLY) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Closing is not enough if this process has just forked.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        return True
    return False


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read_checked(descriptor: int, offset: int, data: memoryview, seed: int) -> bool:
    """Fill `data` with what `_write_checked` wrote at `offset`. False if its checksum fails."""
    checksum = bytearray(_CHECKSUM_BYTES)
    try:
        count = os.preadv(descriptor, [checksum, data], offset)
    except OSError:
        return False
    return count == _CHECKSUM_BYTES + len(data) and checksum == xxh3_64_digest(data, seed)


def _write_checked(descriptor: int, offset: int, data: bytes | memoryview, seed: int) -> None:
    os.pwritev(descriptor, [xxh3_64_digest(data, seed), data], offset)


def _blocks_of(start: int, end: int) -> range:
    return range(start - start % BLOCK_BYTES, end, BLOCK_BYTES)


def _slot(at: int) -> int:
    """Where in the cache's file a block and its checksum are kept."""
    return at // BLOCK_BYTES * (_CHECKSUM_BYTES + BLOCK_BYTES)


def _seed(file: FileRef, at: int) -> int:
    """A checksum seed, by which a block is valid only at its own place in its own file."""
    return int(file.sha256[:16], 16) ^ at


def _copy_overlap(source: memoryview, source_at: int, target: memoryview, target_at: int) -> None:
    """Copy the bytes that two ranges of one file have in common, given where each starts."""
    start = max(source_at, target_at)
    end = min(source_at + len(source), target_at + len(target))
    target[start - target_at : end - target_at] = source[start - source_at : end - source_at]


def _disk_bytes(status: os.stat_result) -> int:
    return status.st_blocks * 512
