"""What the file readers share.

A reader works in two steps. It first *scans* a file for its columns and its *blocks*, which are
runs of rows that can be read without those before them. It then reads the rows of any blocks.
"""

import gzip
import io
import lzma
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from wds_build.readers.cells import Row
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.progress import Block
from wds_load.storage import FileInfo, Store
from wds_load.storage.store import StoreFile

MAX_ROW_BYTES = 256 << 20
#: A file up to this size is fingerprinted by all its bytes, a larger one by what is cheap to read.
HASHED_WHOLE = 4 << 20
#: A file with no schema has the columns of this many first rows, and of each block's first.
ROWS_FOR_COLUMNS = 1000
COMPRESSED_ENDINGS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
GIT_LFS_POINTER = b"version https://git-lfs."

_BLOCK_ROWS = 256
_BLOCK_BYTES = 16 << 20
# A block of a compressed file is reached by decompressing all that is before it.
_MAX_COMPRESSED_BLOCKS = 32
_REQUEST_BYTES = 4 << 20
# Each codec's first bytes, and what opens it. Parallel zstd puts a skippable frame first.
_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        partial(pa.CompressedInputStream, compression="zstd"),
    ),
    "bzip2": (rb"BZh\d(1AY&SY|\x17rE8P)", partial(pa.CompressedInputStream, compression="bz2")),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}


@dataclass(frozen=True)
class Scan:
    """What a file holds. `fingerprint` changes when the file's content does."""

    columns: tuple[str, ...]
    blocks: tuple[Block, ...]
    fingerprint: str
    #: The reader's note of how rows are set apart, such as `json lines` or a CSV's delimiter.
    #: Plans store it.
    framing: str
    #: For each column of class numbers, by its dotted path, the names that they stand for.
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


@dataclass(frozen=True)
class FileReader:
    """How to read one kind of file."""

    endings: tuple[str, ...]
    scan: Callable[[Store, FileInfo], Scan]
    #: Starts at the first of the blocks, and may go on past the last.
    read_rows: Callable[[Store, FileInfo, Scan, Sequence[Block]], Iterator[Row | BadRow]]
    #: A stream has no footer. It may be compressed, and its scan reads all of it.
    is_stream: bool = True


class BlockCutter:
    """Gathers the rows of a stream into blocks, as a scan finds them."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        # The block that is being filled.
        self._first_row = 0
        self._rows = 0
        self._start = 0
        self._end = 0
        self._line = 1

    @property
    def at_start(self) -> bool:
        """Whether the next row begins a block."""
        return not self._rows

    def add(self, start: int, end: int, line: int = 1, rows: int = 1) -> None:
        """Count rows that lie between those bytes, and begin on that line."""
        if not self._rows:
            self._start = start
            self._line = line
        self._rows += rows
        self._end = end
        if self._rows >= _BLOCK_ROWS or end - self._start >= _BLOCK_BYTES:
            self._close_block()

    def add_next(self, size: int) -> None:
        """Count a row of that many bytes, which follows the last one."""
        self.add(self._end, self._end + size)

    def blocks(self, compressed: bool = False) -> tuple[Block, ...]:
        self._close_block()
        if not compressed or not self._blocks:
            return tuple(self._blocks)
        step = math.ceil(len(self._blocks) / _MAX_COMPRESSED_BLOCKS)
        return merge_blocks(self._blocks, {block.first_row for block in self._blocks[::step]})

    def _close_block(self) -> None:
        if self._rows:
            number = len(self._blocks)
            size = self._end - self._start
            block = Block(number, self._first_row, self._rows, size, self._start, self._line)
            self._blocks.append(block)
            self._first_row += self._rows
            self._rows = 0


def merge_blocks(blocks: Sequence[Block], first_rows: Collection[int]) -> tuple[Block, ...]:
    """Merge each block of a stream into the one before, unless it begins at one of `first_rows`."""
    merged: list[Block] = []
    for block in blocks:
        if not merged or block.first_row in first_rows:
            merged.append(replace(block, number=len(merged)))
        else:
            last = merged[-1]
            merged[-1] = replace(last, rows=last.rows + block.rows, size=last.size + block.size)
    return tuple(merged)


def open_stream(store: Store, file: FileInfo, request_bytes: int = _REQUEST_BYTES) -> Any:
    """A file as a seekable binary stream, decompressed if its first bytes are a codec's."""
    stream = io.BufferedReader(StoreFile(store, file.path, file.size), request_bytes)
    head = stream.peek(16)[:32]
    if head.startswith(GIT_LFS_POINTER):
        raise DatasetError(f"{store.describe(file.path)} is a Git LFS pointer: run git lfs pull")
    for codec, (magic, _) in _CODECS.items():
        if re.match(magic, head):
            return io.BufferedReader(_Decompressed(store, file, codec), 64 << 10)
    return stream


def is_compressed(stream: Any) -> bool:
    return isinstance(stream.raw, _Decompressed)


class _Decompressed(io.RawIOBase):
    """Seeks by decompressing: onwards from where it is, or else from the start."""

    def __init__(self, store: Store, file: FileInfo, codec: str) -> None:
        self._store = store
        self._file = file
        self._codec = codec
        self._rewind()

    def _rewind(self) -> None:
        _, open_codec = _CODECS[self._codec]
        compressed = StoreFile(self._store, self._file.path, self._file.size)
        self._stream = open_codec(io.BufferedReader(compressed, _REQUEST_BYTES))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        if target < self._position:
            self._rewind()
        while self._position < target and self.read(min(1 << 20, target - self._position)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
            name = self._store.describe(self._file.path)
            raise DatasetError(f"{name} is not valid {self._codec}: {error}") from None
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
