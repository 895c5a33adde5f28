"""What every store offers: a folder of files, addressed by relative paths with `/`.

A store may be used from many threads at once, survives `fork` and pickling, and retries what can
be retried. It raises `MissingFileError` for an absent file, `StoreError` when the disk, the network
or access fails, and plain `DatasetError` for a file that is shorter than a range.
"""

import os
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.lazy import cached_property
from wds_load.storage.traffic import Traffic


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int


class Resident:
    """An open file of which some range is in the page cache. It is closed when it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, os.fstat(descriptor).st_size
        weakref.finalize(self, os.close, descriptor)


class Store(ABC):
    #: The root as messages may show it: never with a secret.
    url: str
    #: How many reads are worth having under way at once.
    concurrency: int = 16

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic()

    def describe(self, path: str) -> str:
        return f"{self.url.rstrip('/')}/{path}"

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str, limit: int | None = None) -> bytes:
        """A whole file, in one request. One of more than `limit` bytes is refused unread."""

    @abstractmethod
    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        """Fill `buffer` from byte `start` on, in one request. Returns the whole file's size."""

    def resident(self, path: str, start: int, end: int) -> Resident | None:
        """The file, if the system already holds that range in memory: a copy would gain nothing."""
        return None

    def forget(self, path: str, start: int, end: int) -> bool:
        """Drop any cached copy of a range that proved wrong. True if reading again may help."""
        return False

    def read_range(self, path: str, start: int, end: int) -> bytearray:
        data = bytearray(end - start)
        self.read_into(path, start, memoryview(data))
        return data

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except MissingFileError:
            return False
        return True

    def stamp(self, path: str) -> str:
        """A cheap mark that changes whenever the file is written. Empty if there is none."""
        return ""

    def list(self, folder: str = "") -> list[FileInfo]:
        """Every file under `folder`, at any depth, sorted by path. An absent folder is empty."""
        raise StoreError(f"{self.url} cannot be listed")

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        """Store a file, or a seekable file's whole content. Readers see all of it or none."""
        raise self._read_only()

    def swap(self, path: str, data: bytes, expected: bytes | None) -> bool:
        """Write only if the file holds `expected` (`None`: is absent). Of rivals, one wins."""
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
