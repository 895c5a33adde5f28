"""Rows from a parquet file, streamed: memory follows a page of each column, not a row group."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from wds_build.sources.rows import Block, Row, Survey
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store
from wds_load.storage.reader import StoreFile

_BATCH_BYTES = 8 << 20


def survey(store: Store, file: FileInfo) -> Survey:
    """From the footer alone, which holds every column chunk's size and statistics."""
    with _opened(store, file) as parquet:
        metadata, blocks, first = parquet.metadata, [], 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            blocks.append(Block(number, first, group.num_rows, group.total_byte_size))
            first += group.num_rows
        footer = store.read_range(file.path, file.size - 8 - metadata.serialized_size, file.size)
        columns = tuple(parquet.schema_arrow.names)
    return Survey(columns, tuple(blocks), hashlib.sha256(footer).hexdigest())


def read_rows(store: Store, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row]:
    with _opened(store, file) as parquet:
        for block in blocks:
            rows = max(1, min(256, _BATCH_BYTES * block.rows // max(1, block.size)))
            for batch in parquet.iter_batches(rows, [block.number], use_threads=False):
                yield from batch.to_pylist()


@contextmanager
def _opened(store: Store, file: FileInfo) -> Iterator[pq.ParquetFile]:
    try:
        # With either option at its default, pyarrow holds a whole row group.
        reader = StoreFile(store, file.path, file.size)
        with pq.ParquetFile(reader, pre_buffer=False, buffer_size=4 << 20) as parquet:
            yield parquet
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise DatasetError(f"{store.describe(file.path)} is not sound parquet: {error}") from None
