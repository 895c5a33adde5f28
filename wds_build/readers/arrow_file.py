"""Rows from an Arrow file: a stream, as `datasets` saves it, or the same inside Feather's frame."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import xxhash

from wds_build.readers.arrow_rows import class_names, json_fields, rows_of
from wds_build.readers.cells import Row
from wds_build.readers.compression import is_packed, open_stream
from wds_build.readers.survey import Block, BlockCutter, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store

_FEATHER = b"ARROW1\0\0"
_END = b"\xff\xff\xff\xff\0\0\0\0"
_ROWS_AT_ONCE = 64


class _Hashed:
    """Hashes what pyarrow reads, and keeps the last bytes of it."""

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream, self.digest, self.tail = stream, xxhash.xxh3_128(), b""

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self.digest.update(data)
        self.tail = (self.tail + data[-len(_END) :])[-len(_END) :]
        return data


def survey(store: Store, file: FileInfo) -> Survey:
    """Reads the whole file once: a stream has no footer that says where its batches are."""
    cutter = BlockCutter()
    with _opened(store, file) as stream:
        hashed = _Hashed(stream)
        reader = pa.ipc.open_stream(hashed)
        start = stream.tell()
        for batch in reader:
            cutter.add(start, stream.tell(), rows=len(batch))
            start = stream.tell()
        # pyarrow takes a file that is cut between two batches for a shorter one.
        if hashed.tail != _END:
            raise pa.ArrowInvalid("it is cut short of its end mark")
        # A batch may need the dictionaries before it, so then each block is read from the start.
        chained = any("dictionary<" in str(field.type) for field in reader.schema)
        return Survey(
            tuple(reader.schema.names),
            cutter.blocks(chained or is_packed(stream)),
            hashed.digest.hexdigest(),
            "arrow with dictionaries" if chained else "arrow",
            class_names(reader.schema),
        )


def read_rows(
    store: Store, file: FileInfo, found: Survey, blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    with _opened(store, file) as stream:
        reader = pa.ipc.open_stream(stream)
        with_json = json_fields(reader.schema)
        if found.container == "arrow":
            stream.seek(blocks[0].start)
        while stream.tell() < blocks[0].start:
            reader.read_next_batch()
        for batch in reader:
            # Unlike parquet's, these offsets come from the file unchecked.
            batch.validate(full=True)
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                yield from rows_of(batch[first : first + _ROWS_AT_ONCE], with_json)


@contextmanager
def _opened(store: Store, file: FileInfo) -> Iterator[Any]:
    try:
        with open_stream(store, file) as stream:
            stream.seek(len(_FEATHER) if stream.read(len(_FEATHER)) == _FEATHER else 0)
            yield stream
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, StopIteration) as error:
        raise DatasetError(f"{store.describe(file.path)} is not sound Arrow: {error}") from None
