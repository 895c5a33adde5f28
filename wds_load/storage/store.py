"""The `Store` interface, and what all stores share: counters, buffers and showing URLs safely.

A store is a folder of files, addressed by relative paths with `/`. It may be used from many threads
at once, survives `fork` and pickling, and retries what can be retried. It raises `MissingFileError`
for an absent file, `StoreError` when the disk, the network or access fails, and plain
`DatasetError` for a file that is shorter than a range.
"""

import ctypes
import io
import os
import re
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from wds_load.errors import DatasetError, MissingFileError, StoreError, UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import MAX_MANIFEST_BYTES
from wds_load.storage.concurrency import PerProcess

#: `bytes` came in ranges from the store itself. A cache hit is a range that needed no request.
COUNTERS = ("bytes", "requests", "retries", "cache_hits")

_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23
_MIN_POPULATED_BYTES = 1 << 20

_SCHEME = re.compile(r"((?:[a-z][\w+.-]+::)*[a-z][\w+.-]+)://", re.ASCII | re.IGNORECASE)
# A colon that starts no port starts a password, which people paste with its `/` or `?` unescaped.
_USER = re.compile(r"(?<=://)(?:[^/@:\[]*:(?!\d+(?:[/?#]|$)|:\w+://)[^@]*@)?(?:[^/?#]*@)?")


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int


class Resident:
    """An open file of which some range is in the page cache. It is closed when it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        weakref.finalize(self, os.close, descriptor)


class Traffic:
    """A store's `COUNTERS`. Threads may share it, and in a new process it starts from zero."""

    def __init__(self) -> None:
        self._state = PerProcess(_new_counters)

    def add(self, **amounts: int) -> None:
        lock, totals = self._state.get()
        with lock:
            for name, amount in amounts.items():
                totals[name] += amount

    def totals(self) -> dict[str, int]:
        _, totals = self._state.get()
        return dict(totals)


def _new_counters() -> tuple[threading.Lock, dict[str, int]]:
    return threading.Lock(), dict.fromkeys(COUNTERS, 0)


class Store(ABC):
    #: The root as messages may show it: never with a secret.
    url: str
    #: How many reads are worth having under way at once.
    concurrency: int = 16

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic()

    def describe(self, path: str) -> str:
        """A file's location, for messages."""
        return f"{self.url.rstrip('/')}/{path}"

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str, limit: int | None = None) -> bytes:
        """A whole file, in one request. One of more than `limit` bytes is refused unread."""

    @abstractmethod
    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        """Fill `buffer` from byte `start` on, in one request. Returns the whole file's size."""

    def read_if_present(self, path: str) -> bytes | None:
        """A small file, or `None` if it is absent."""
        try:
            return self.read(path, MAX_MANIFEST_BYTES)
        except MissingFileError:
            return None

    def read_range(self, path: str, start: int, end: int) -> bytearray:
        data = bytearray(end - start)
        self.read_into(path, start, memoryview(data))
        return data

    def resident(self, path: str, start: int, end: int, may_load: bool) -> Resident | None:
        """The open file, if that range is in the page cache, or `may_load` and it can be put there.

        Without `may_load` it does not wait for a disk.
        """
        return None

    def forget(self, path: str, start: int, end: int) -> bool:
        """Drop any cached copy of a range that proved wrong. True if reading again may help."""
        return False

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except MissingFileError:
            return False
        return True

    def etag(self, path: str) -> str:
        """A cheap string that changes whenever the file is written. Empty if the store has none."""
        return ""

    def list(self, folder: str = "") -> list[FileInfo]:
        """Every file under `folder`, at any depth, sorted by path. An absent folder is empty."""
        raise StoreError(f"{self.url} cannot be listed")

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        """Store a file, or a seekable file's whole content. Readers see all of it or none."""
        raise self._read_only()

    def compare_and_swap(self, path: str, data: bytes, expected: bytes | None) -> bool:
        """Write only if the file holds `expected`, or is absent if that is `None`.

        Returns whether it was written. Of several writers that expect the same, one succeeds.
        """
        raise self._read_only()

    def delete(self, path: str) -> None:
        """Remove a file if it is there."""
        raise self._read_only()

    def _read_only(self) -> StoreError:
        return StoreError(f"{self.url} cannot be written: use a folder or s3://")

    def _cut(self, path: str, size: int, wanted: int) -> DatasetError:
        return DatasetError(f"{self.describe(path)} is cut: it has {size} bytes, not {wanted}")

    def _too_large(self, path: str, size: int, limit: int) -> DatasetError:
        return DatasetError(f"{self.describe(path)} has {size} bytes; at most {limit} can be right")


class StoreFile(io.RawIOBase):
    """A store's file as a seekable file object, for libraries that want one.

    Each read is one ranged request, so wrap it in a buffer unless reads are large.
    """

    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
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


def lazy_buffer(size: int) -> memoryview:
    """A large buffer with no pages yet, so that the reading threads bear the cost of getting them.

    A `bytearray` is zeroed here, under the GIL. numpy asks for huge pages, whose first use can take
    three times as long in a virtual machine.
    """
    # The array hides the BytesIO from the cycle collector, which would close it while it is in use
    # by a view in the same cycle. Newer Pythons print a BufferError for that.
    return np.frombuffer(io.BytesIO(bytes(size)).getbuffer(), np.uint8).data


def populate(buffer: memoryview) -> None:
    """Ask Linux for a buffer's pages in one call, not a page fault each. Failure is harmless."""
    if sys.platform == "linux" and len(buffer) >= _MIN_POPULATED_BYTES:
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        first_page = ctypes.c_void_p(address - address % os.sysconf("SC_PAGESIZE"))
        _LIBC.madvise(first_page, ctypes.c_size_t(len(buffer)), _MADV_POPULATE_WRITE)


def scheme_of(location: str) -> str:
    """A URL's scheme in lower case. Empty for a local path."""
    match = _SCHEME.match(location)
    return match[1].lower() if match else ""


def redact(location: str) -> str:
    """A URL without its user, password, query and fragment. A local path is unchanged."""
    if not scheme_of(location):
        return location
    return re.split(r"[?#]", _USER.sub("", location))[0]


def redact_within(text: str) -> str:
    """Another library's message, with each URL in it redacted."""
    return re.sub(r"[a-z]\w+://\S+", lambda url: redact(url[0]), text)


def as_prefix(folder: str) -> str:
    """A folder as the prefix of its files' keys: empty, or with one slash at its end."""
    return f"{folder.rstrip('/')}/".lstrip("/")


def check_options(url: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse unknown options: ignoring a misspelt endpoint would send requests to another host."""
    if unknown := sorted(set(options) - set(known)):
        raise UsageError(
            f"{url} takes no storage option {', '.join(unknown)}; it takes {', '.join(known)}. "
            'For stores of several kinds, give options by scheme: {"s3": {...}, "hf": {...}}'
        )
