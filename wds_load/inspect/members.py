"""Walking a tar that may be damaged.

Python's `tarfile` takes a damaged header for the archive's end. Here the walk reports the blocks
that are no member and goes on from the next sound header, so every byte is accounted for.
"""

import hashlib
import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.encoding import MAX_SAMPLE_BYTES, decode_sample
from wds_load.format.index import sidecar_entry
from wds_load.format.sample import Sample
from wds_load.inspect.invariants import check_identity
from wds_load.storage import Store
from wds_load.storage.reader import StoreFile

_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class Member:
    """`whole` is the header, the `size` bytes of content, and the padding."""

    start: int
    name: str
    size: int
    whole: bytes

    @property
    def sample_id(self) -> str:
        return self.name.removesuffix(f".{tar.EXTENSION}")

    def decode(self) -> tuple[Sample, dict[str, Any]]:
        """The sample and its row of a sidecar."""
        content = self.whole[tar.BLOCK : tar.BLOCK + self.size]
        sample = check_identity(decode_sample(content, "it"), "it")
        if tar.make_member(sample.sample_id, content) != self.whole:
            raise DatasetError("its tar header or padding is not what a build writes for it")
        checksum = tar.member_checksum(self.whole)
        return sample, sidecar_entry(sample, self.start + tar.BLOCK, self.size, checksum)


@dataclass(frozen=True)
class Gap:
    """Bytes that are neither a member nor the end of the archive."""

    start: int
    problem: str


class Walk:
    """One pass over a tar, in large forward reads. Afterwards `digest` is the whole file's."""

    def __init__(self, store: Store, path: str, size: int) -> None:
        self._file = io.BufferedReader(StoreFile(store, path, size), min(size + 1, _READ_BYTES))
        self._size, self.digest = size, hashlib.sha256()

    def __iter__(self) -> Iterator[Member | Gap]:
        place = last_end = 0
        blank = True
        while block := self._read(tar.BLOCK):
            header = _header(block, self._size - place)
            if header is None:
                blank = blank and not any(block)
                place += len(block)
                continue
            if place > last_end:
                yield _stray(last_end, place)
            whole = block + self._read(tar.member_bytes(header.size) - tar.BLOCK)
            yield Member(place, header.name, header.size, whole)
            place = last_end = place + len(whole)
            blank = True
        if not blank:
            yield _stray(last_end, place)
        elif place - last_end != len(tar.END):
            yield Gap(last_end, f"it ends in {place - last_end} zero bytes, not {len(tar.END)}")

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.digest.update(data)
        return data


def _stray(start: int, end: int) -> Gap:
    return Gap(start, f"bytes {start} to {end} are not a whole tar member")


def _header(block: bytes, left: int) -> tarfile.TarInfo | None:
    if block[257:262] != b"ustar":
        return None
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.HeaderError:
        return None
    fits = 0 <= header.size <= MAX_SAMPLE_BYTES and tar.member_bytes(header.size) <= left
    return header if fits else None
