"""A store's file as a seekable stream, unpacked if its first bytes are those of a codec."""

import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store
from wds_load.storage.reader import StoreFile

ENDINGS = (".gz", ".zst", ".zstd", ".bz2", ".xz")

# How each begins, and what unpacks it. Parallel zstd puts a skippable frame first.
_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        partial(pa.CompressedInputStream, compression="zstd"),
    ),
    "bzip2": (rb"BZh\d(1AY&SY|\x17rE8P)", partial(pa.CompressedInputStream, compression="bz2")),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}
_BUFFER = 4 << 20


def open_stream(store: Store, file: FileInfo, buffer: int = _BUFFER) -> Any:
    """Open a file, decompressing it if need be. Each request to the store is for `buffer` bytes."""
    stream = io.BufferedReader(StoreFile(store, file.path, file.size), buffer)
    head = stream.peek(16)[:32]
    if head.startswith(b"version https://git-lfs."):
        raise DatasetError(f"{store.describe(file.path)} is a Git LFS pointer: run git lfs pull")
    for codec, (start, _) in _CODECS.items():
        if re.match(start, head):
            return io.BufferedReader(_Unpacked(store, file, codec), 64 << 10)
    return stream


def is_packed(stream: Any) -> bool:
    return isinstance(stream.raw, _Unpacked)


class _Unpacked(io.RawIOBase):
    """Seeks by unpacking: onwards from where it is, or else from the start."""

    def __init__(self, store: Store, file: FileInfo, codec: str) -> None:
        self._store, self._file, self._codec = store, file, codec
        self._rewind()

    def _rewind(self) -> None:
        packed = StoreFile(self._store, self._file.path, self._file.size)
        self._stream = _CODECS[self._codec][1](io.BufferedReader(packed, _BUFFER))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        wanted = offset + (0, self._position)[whence]
        if wanted < self._position:
            self._rewind()
        while self._position < wanted and self.read(min(1 << 20, wanted - self._position)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
            name = self._store.describe(self._file.path)
            raise DatasetError(f"{name} is not sound {self._codec}: {error}") from None
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
