"""The checks that verifying, repairing, finishing and uploading a dataset share.

They hash a stored file, walk through a shard's members, make its sidecar again from those, and find
ids that occur twice.
"""

import hashlib
import io
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format import tar
from wds_load.format.manifest import MANIFEST_NAME, SPLITS, FileRef
from wds_load.format.record import MAX_SAMPLE_BYTES, decode_sample
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.format.tables import Table, make_sidecar, sidecar_entry
from wds_load.storage import Store
from wds_load.storage.concurrency import pause
from wds_load.storage.store import StoreFile

#: The most that one request reads.
RANGE_BYTES = 8 << 20


class DamagedFileError(DatasetError):
    """A file does not have the size or the SHA-256 that is recorded for it."""


def open_checked(
    store: Store, file: FileRef, on_read: Callable[[int], None] | None = None, remedy: str = ""
) -> IO[bytes]:
    """Open a file for one pass from start to end, which fails unless it is as recorded.

    The `DamagedFileError` comes before the last bytes do, so a copy of a damaged file is never
    whole. `remedy` ends its message. `on_read` gets the position after each read.
    """
    checked = _CheckedFile(store, file, on_read, remedy)
    return io.BufferedReader(checked, min(RANGE_BYTES, file.size + 1))


def is_intact(store: Store, file: FileRef) -> bool:
    """Whether a file is there, with its size and its SHA-256. It is read in bounded memory."""
    try:
        if store.size(file.path) != file.size:
            return False
        with open_checked(store, file) as stream:
            while stream.read(min(RANGE_BYTES, file.size + 1)):
                pass
    except (MissingFileError, DamagedFileError):
        return False
    return True


class _CheckedFile(StoreFile):
    def __init__(
        self, store: Store, file: FileRef, on_read: Callable[[int], None] | None, remedy: str
    ) -> None:
        super().__init__(store, file.path, file.size)
        self._file = file
        self._on_read = on_read
        self._remedy = remedy or "Copy it again from an intact dataset."
        self._hash = hashlib.sha256()

    def readall(self) -> bytes:
        data = bytearray(self._size - self._position)
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        # A transfer that has been cancelled stops here.
        pause(0)
        if self._position == 0:
            # An upload that is tried again starts from the beginning.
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
        if self._on_read:
            self._on_read(self._position)
        return len(view)

    def _damaged(self, fault: str) -> DamagedFileError:
        name = self._store.describe(self._path)
        return DamagedFileError(f"{name} is damaged: it {fault} in {MANIFEST_NAME}. {self._remedy}")


@dataclass(frozen=True)
class Member:
    """A tar member at byte `start`. `data` is its header, `size` bytes of record, and padding."""

    start: int
    name: str
    size: int
    data: bytes

    @property
    def sample_id(self) -> str:
        return self.name.removesuffix(f".{tar.EXTENSION}")

    def decode(self, name: str = "it") -> tuple[Sample, dict[str, Any]]:
        """The sample, with every check made, and its row of a sidecar. Errors call it `name`."""
        record = self.data[tar.BLOCK : tar.BLOCK + self.size]
        sample = decode_sample(record, name)
        check_identity(sample, name)
        if tar.make_member(sample.sample_id, record) != self.data:
            raise DatasetError("its tar header or padding is not what a build writes for it")
        checksum = tar.member_checksum(self.data)
        return sample, sidecar_entry(sample, self.start + tar.BLOCK, self.size, checksum)


@dataclass(frozen=True)
class Gap:
    """Bytes from `start` on that are neither a member nor the end of the archive."""

    start: int
    problem: str


class TarWalk:
    """One pass through a tar of `size` bytes that may be damaged.

    Python's `tarfile` takes a damaged header for the archive's end. This reports the blocks that
    are no member and goes on from the next valid header, so every byte is accounted for.
    Afterwards `digest` is the SHA-256 of the whole tar.
    """

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self.size = size
        self.digest = hashlib.sha256()

    @classmethod
    def of_stored(cls, store: Store, path: str, size: int, offset: int = 0) -> "TarWalk":
        """A walk, in large forward reads, through the tar that starts at `offset` in a file."""
        file = StoreFile(store, path, offset + size)
        file.seek(offset)
        return cls(io.BufferedReader(file, min(RANGE_BYTES, size + 1)), size)

    def __iter__(self) -> Iterator[Member | Gap]:
        position = 0
        last_member_end = 0
        only_zeros_since = True
        while block := self._read(tar.BLOCK):
            header = _parse_header(block, self.size - position)
            if header is None:
                only_zeros_since = only_zeros_since and not any(block)
                position += len(block)
                continue
            if position > last_member_end:
                yield _stray_bytes(last_member_end, position)
            data = block + self._read(tar.member_bytes(header.size) - tar.BLOCK)
            yield Member(position, header.name, header.size, data)
            position += len(data)
            last_member_end = position
            only_zeros_since = True
        trailing = position - last_member_end
        if not only_zeros_since:
            yield _stray_bytes(last_member_end, position)
        elif trailing != len(tar.END):
            yield Gap(last_member_end, f"it ends in {trailing} zero bytes, not {len(tar.END)}")

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.digest.update(data)
        return data


def _stray_bytes(start: int, end: int) -> Gap:
    return Gap(start, f"bytes {start} to {end} are not a whole tar member")


def _parse_header(block: bytes, bytes_left: int) -> tarfile.TarInfo | None:
    """The block as a tar header, if it is one and its member fits in what is left."""
    if block[257:262] != b"ustar":
        return None
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.HeaderError:
        return None
    fits = 0 <= header.size <= MAX_SAMPLE_BYTES and tar.member_bytes(header.size) <= bytes_left
    return header if fits else None


def members_of(archive: bytes) -> Iterator[Member]:
    """The members of a shard that is in memory. Bytes that are no member are an error."""
    for member in TarWalk(io.BytesIO(archive), len(archive)):
        if isinstance(member, Gap):
            raise DatasetError(f"a shard is damaged: {member.problem}")
        yield member


def sidecar_of_members(members: Iterable[bytes]) -> Table:
    """The sidecar of the shard that holds those whole tar members, in that order."""
    archive = b"".join([*members, tar.END])
    entries = [member.decode(f"sample {member.sample_id}")[1] for member in members_of(archive)]
    return make_sidecar(entries)


def check_identity(sample: Sample, name: str) -> None:
    """Refuse a sample whose id could not name a file, or whose values no sidecar can hold."""
    record = sample.record
    holds = {
        "id": re.fullmatch(r"[0-9a-f]{24}", sample.sample_id),
        "split": sample.split in SPLITS,
        "group": len(record["group"]) == 32,
        "split_score": 0 <= record["split_score"] < 1,
        "row": record["row"] < 1 << 48,
        **{key: record[key] < 1 << 31 for key in ("cap", "cut", "caption_tokens")},
    }
    for key, valid in holds.items():
        if not valid:
            raise DatasetError(f"{name} is damaged: its {key} is not one that a build writes")


def repeated_rows(ids: NDArray[Any]) -> Ints:
    """The indices in `ids`, of 12 bytes each, whose id also occurs at a lower index."""
    order = np.argsort(ids.view("S12"), kind="stable")
    in_order = ids[order]
    return np.asarray(order[1:][in_order[1:] == in_order[:-1]])
