"""A cache's files, which any number of processes share, and the limit on their size.

    wds-cache/DATASET/SHA256    a sparse file: each block of a shard at its place, after a checksum
    wds-cache/ledger            the bytes in use; writers take turns by locking it

Readers take no lock. A hole, a write that was cut off and a flipped bit all fail the checksum.

A full cache keeps what it has of the datasets that are open. An epoch reads every block once, so
to replace one with another would only lose a hit.
"""

import fcntl
import logging
import os
import shutil
import struct
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_digest

from wds_load.format.manifest import FileRef
from wds_load.storage.per_process import PerProcess
from wds_load.storage.threads import pause

# No smaller than the gaps that a loader reads through, so those never hold a block of their own.
BLOCK_BYTES = 256 << 10
_CHECKSUM_BYTES = 8
# What a file system may add to a write: whole pages, and its own records.
_SLACK_BYTES = 16 << 10
# The bytes in use, and when they were last counted on the disk.
_LEDGER = struct.Struct("<qd")
_RECOUNT_SECONDS = 60
# How long nothing is written after the cache was found full or broken.
_REST_SECONDS = 30
# A suspended process may hold the lock for ever.
_LOCK_SECONDS = 10

_log = logging.getLogger("wds_load")
# A POSIX lock, which a forked child does not inherit, excludes only other processes.
_writing = PerProcess(threading.Lock)


class _InUse:
    """A shared lock on a dataset's folder, which tells other datasets to leave its files."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A DataLoader's workers are covered by the lock of the process that started them.
        return object, ()


class CacheFolder:
    """One dataset's part of a cache. `hashes` name its shards. No method raises `OSError`."""

    def __init__(self, root: Path, dataset: str, hashes: Collection[str], limit: int | None):
        self._root, self._hashes, self._limit = root / "wds-cache", hashes, limit
        self._folder = self._root / dataset[:32]
        self._resting_until, self._logged = 0.0, logging.NOTSET
        with self._tolerating(), self._ledger() as ledger:
            self._in_use = _InUse(self._folder)
            self._reserve(ledger, _SLACK_BYTES)

    @contextmanager
    def reading(self, file: FileRef) -> Iterator[Callable[[int, memoryview], bool]]:
        """A function that fills a buffer with the block at some byte, and says if that is sound."""
        with ExitStack() as closing:
            descriptor = None
            with suppress(OSError):
                descriptor = closing.enter_context(_opened(self._folder / file.sha256, os.O_RDONLY))
            yield (
                lambda at, block: (
                    descriptor is not None and _load(descriptor, _slot(at), block, _seed(file, at))
                )
            )

    @property
    def is_resting(self) -> bool:
        """Whether `keep` stores nothing for now, since the cache was found full or broken."""
        return time.monotonic() < self._resting_until

    def keep(self, file: FileRef, blocks: Mapping[int, memoryview]) -> None:
        """Store blocks, given by their starts, as far as there is room."""
        if self.is_resting:
            return
        path = self._folder / file.sha256
        with self._tolerating(), self._ledger() as ledger:
            for at, block in blocks.items():
                # Reserved first, so that a kill leaves the ledger too high and never too low.
                reserved = len(block) + _SLACK_BYTES
                if not self._reserve(ledger, reserved):
                    self._rest("it is full", logging.INFO)
                    return
                with _opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
                    before = _disk_bytes(os.fstat(descriptor))
                    _save(descriptor, _slot(at), block, _seed(file, at))
                    grown = _disk_bytes(os.fstat(descriptor)) - before
                # Where files cannot be sparse, the hole before the block takes room too.
                if grown > reserved:
                    self._reserve(ledger, 0, recount=True)

    def drop(self, file: FileRef, starts: Iterable[int]) -> None:
        with suppress(OSError), _opened(self._folder / file.sha256, os.O_RDWR) as descriptor:
            for place in map(_slot, starts):
                if any(os.pread(descriptor, _CHECKSUM_BYTES, place)):
                    os.pwrite(descriptor, bytes(_CHECKSUM_BYTES), place)

    def _reserve(self, ledger: int, size: int, recount: bool = False) -> bool:
        entry = memoryview(bytearray(_LEDGER.size))
        used, counted = _LEDGER.unpack(entry) if _load(ledger, 0, entry, 0) else (0, 0)
        stale = not 0 <= time.time() - counted < _RECOUNT_SECONDS
        if recount or stale or used + size > self._room(used):
            used, counted = self._make_room(size), time.time()
        fits: bool = used + size <= self._room(used)
        _save(ledger, 0, _LEDGER.pack(used + size * fits, counted), 0)
        return fits

    def _room(self, used: int) -> int:
        if self._limit is None:
            return (used + shutil.disk_usage(self._root).free) // 2
        return self._limit

    def _make_room(self, size: int) -> int:
        """Count the bytes in use, removing the oldest files of no open dataset until `size` fits.

        This dataset's own files go only while the cache is over its limit, as when that is lowered.
        """
        folders = [folder for folder in self._root.iterdir() if folder.is_dir()]
        files = {path: path.stat() for folder in folders for path in folder.iterdir()}
        used = sum(map(_disk_bytes, [*files.values(), *map(os.stat, (self._root, *folders))]))
        used += _SLACK_BYTES
        room = self._room(used)
        if used + size <= room:
            return used
        free = {folder for folder in folders if folder == self._folder or _is_idle(folder)}
        own = {self._folder / name for name in self._hashes}
        for path in sorted(files, key=lambda path: (path in own, files[path].st_mtime)):
            if path.parent in free and used + (0 if path in own else size) > room:
                path.unlink(missing_ok=True)
                used -= _disk_bytes(files[path])
        return used

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        """The ledger's descriptor, while no other thread or process writes to the cache."""
        deadline = time.monotonic() + _LOCK_SECONDS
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
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._rest(error.strerror or str(error), logging.WARNING)

    def _rest(self, reason: str, level: int) -> None:
        self._resting_until = time.monotonic() + _REST_SECONDS
        if level > self._logged:
            self._logged = level
            message = "the cache in %s takes no more (%s): the rest is read from the store"
            _log.log(level, message, self._root.parent, reason)


def _is_idle(folder: Path) -> bool:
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


def _load(descriptor: int, place: int, data: memoryview, seed: int) -> bool:
    checksum = bytearray(_CHECKSUM_BYTES)
    with suppress(OSError):
        whole = os.preadv(descriptor, [checksum, data], place) == _CHECKSUM_BYTES + len(data)
        return whole and checksum == xxh3_64_digest(data, seed)
    return False


def _save(descriptor: int, place: int, data: bytes | memoryview, seed: int) -> None:
    os.pwritev(descriptor, [xxh3_64_digest(data, seed), data], place)


def _slot(at: int) -> int:
    return at // BLOCK_BYTES * (_CHECKSUM_BYTES + BLOCK_BYTES)


def _seed(file: FileRef, at: int) -> int:
    """A checksum seed, by which a block is sound only at its own place in its own file."""
    return int(file.sha256[:16], 16) ^ at


def _disk_bytes(status: os.stat_result) -> int:
    return status.st_blocks * 512
