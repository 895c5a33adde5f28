"""Rows from a parquet file, streamed: memory follows a page of each column, not a row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_build.readers.arrow_rows import class_names, json_fields, rows_of
from wds_build.readers.cells import Row
from wds_build.readers.survey import HASHED_WHOLE, Block, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store
from wds_load.storage.reader import StoreFile

_BATCH_BYTES = 8 << 20


def survey(store: Store, file: FileInfo) -> Survey:
    """Reads the footer. Its sizes and statistics of each chunk are a large file's fingerprint."""
    with _opened(store, file) as parquet:
        metadata, blocks, first = parquet.metadata, [], 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if group.num_rows:
                blocks.append(Block(number, first, group.num_rows, group.total_byte_size))
            first += group.num_rows
        start = 0 if file.size <= HASHED_WHOLE else file.size - 8 - metadata.serialized_size
        fingerprint = xxhash.xxh3_128_hexdigest(store.read_range(file.path, start, file.size))
        schema = parquet.schema_arrow
        return Survey(tuple(schema.names), (*blocks,), fingerprint, "parquet", class_names(schema))


def read_rows(
    store: Store, file: FileInfo, found: Survey, blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    with _opened(store, file) as parquet:
        with_json = json_fields(parquet.schema_arrow)
        for block in blocks:
            # Never many: where a picture repeats, the dictionary makes rows look small.
            rows = max(1, min(64, _BATCH_BYTES * block.rows // max(1, block.size)))
            for batch in parquet.iter_batches(rows, [block.number], use_threads=False):
                yield from rows_of(batch, with_json)


@contextmanager
def _opened(store: Store, file: FileInfo) -> Iterator[pq.ParquetFile]:
    try:
        # With either option at its default, pyarrow holds a whole row group.
        reader = StoreFile(store, file.path, file.size)
        with pq.ParquetFile(reader, pre_buffer=False, buffer_size=4 << 20) as parquet:
            yield parquet
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        name = store.describe(file.path)
        if store.read_range(file.path, 0, min(file.size, 24)) == b"version https://git-lfs.":
            raise DatasetError(f"{name} is a Git LFS pointer: run git lfs pull") from None
        raise DatasetError(f"{name} is not sound parquet: {error}") from None
