"""The readers of parquet and of Arrow files, and the rows of Arrow's record batches."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_build.readers.cells import Row
from wds_build.readers.file_reader import HASHED_WHOLE, BlockCutter, FileReader, Scan
from wds_build.readers.json_file import parse_json
from wds_build.trajectory import BadRow, RejectKind
from wds_load.errors import DatasetError
from wds_load.format.progress import Block
from wds_load.storage.store import StoreFile

#: How many rows are made Python objects at once.
BATCH_ROWS = 64

_BATCH_BYTES = 8 << 20
_FEATHER_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# A batch may need the dictionaries before it, so each block is read from the file's start.
_WITH_DICTIONARIES = "arrow with dictionaries"


class ParquetReader(FileReader):
    """Streams the rows, so that memory follows a page of each column and not a row group."""

    endings = (".parquet", ".pq")
    is_stream = False
    is_padded = True

    def _scan(self) -> Scan:
        """Reads the footer, whose sizes and statistics are a large file's fingerprint."""
        with self._open_parquet() as parquet:
            metadata = parquet.metadata
            schema = parquet.schema_arrow
            blocks = []
            first_row = 0
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                if group.num_rows:
                    blocks.append(Block(number, first_row, group.num_rows, group.total_byte_size))
                first_row += group.num_rows
            size = self.file.size
            hashed_from = 0 if size <= HASHED_WHOLE else size - 8 - metadata.serialized_size
            digest = xxhash.xxh3_128_hexdigest(self.store.read_range(self.path, hashed_from, size))
            return Scan(tuple(schema.names), tuple(blocks), digest, "parquet", class_names(schema))

    def _read(self, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        with self._open_parquet() as parquet:
            with_json = json_fields(parquet.schema_arrow)
            for block in blocks:
                rows_that_fit = _BATCH_BYTES * block.rows // max(1, block.size)
                # Never many: where a picture repeats, the dictionary makes rows look small.
                batch_rows = max(1, min(BATCH_ROWS, rows_that_fit))
                for batch in parquet.iter_batches(batch_rows, [block.number], use_threads=False):
                    yield from rows_of_batch(batch, with_json)

    @contextmanager
    def _open_parquet(self) -> Iterator[pq.ParquetFile]:
        try:
            file = StoreFile(self.store, self.path, self.file.size)
            # With either option at its default, pyarrow holds a whole row group.
            with pq.ParquetFile(file, pre_buffer=False, buffer_size=4 << 20) as parquet:
                yield parquet
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            self._open_raw(64).close()  # refuses a Git LFS pointer by name
            raise DatasetError(f"{self.name} is not valid parquet: {error}") from None


class _HashingStream:
    """Hashes what pyarrow reads from a stream, and keeps the last bytes of it."""

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.digest = xxhash.xxh3_128()
        self.tail = b""

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self.digest.update(data)
        kept = len(_END_OF_STREAM)
        self.tail = (self.tail + data[-kept:])[-kept:]
        return data


class ArrowReader(FileReader):
    """Arrow's stream, as `datasets` saves it, or the same inside Feather's frame."""

    endings = (".arrow", ".feather")
    is_padded = True

    def _scan(self) -> Scan:
        cutter = BlockCutter()
        with self._open_arrow() as stream:
            hashing = _HashingStream(stream)
            reader = pa.ipc.open_stream(hashing)
            start = stream.tell()
            for batch in reader:
                cutter.add(start, stream.tell(), rows=len(batch))
                start = stream.tell()
            # pyarrow takes a file that is cut between two batches for a shorter one.
            if hashing.tail != _END_OF_STREAM:
                raise pa.ArrowInvalid("it is cut short of its end mark")
            schema = reader.schema
            has_dictionaries = any("dictionary<" in str(field.type) for field in schema)
            blocks = cutter.blocks(compressed=has_dictionaries or self._is_compressed)
            framing = _WITH_DICTIONARIES if has_dictionaries else "arrow"
            fingerprint = hashing.digest.hexdigest()
            return Scan(tuple(schema.names), blocks, fingerprint, framing, class_names(schema))

    def _read(self, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        with self._open_arrow() as stream:
            reader = pa.ipc.open_stream(stream)
            with_json = json_fields(reader.schema)
            if self.scan.framing != _WITH_DICTIONARIES:
                stream.seek(blocks[0].start)
            while stream.tell() < blocks[0].start:
                reader.read_next_batch()
            for batch in reader:
                # Unlike parquet's, these offsets come from the file unchecked.
                batch.validate(full=True)
                for first in range(0, len(batch), BATCH_ROWS):
                    yield from rows_of_batch(batch[first : first + BATCH_ROWS], with_json)

    @contextmanager
    def _open_arrow(self) -> Iterator[Any]:
        try:
            with self._open() as stream:
                if stream.read(len(_FEATHER_MAGIC)) != _FEATHER_MAGIC:
                    stream.seek(0)
                yield stream
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise DatasetError(f"{self.name} is not valid Arrow: {error}") from None


# Record batches, and what `datasets` notes in their schema


def rows_of_batch(batch: pa.RecordBatch, with_json: list[pa.Field]) -> list[Row | BadRow]:
    """The batch's rows as dicts, with the JSON in the fields `with_json` parsed."""
    try:
        rows: list[Any] = batch.to_pylist()
        for field in with_json:
            for row in rows:
                row[field.name] = _with_json_parsed(row[field.name], field.type)
        return rows
    except (ValueError, OverflowError, BadRow) as error:
        if len(batch) > 1:
            singles = (batch[index : index + 1] for index in range(len(batch)))
            return [row for single in singles for row in rows_of_batch(single, with_json)]
        if isinstance(error, UnicodeDecodeError):
            return [BadRow(f"a text is not UTF-8: {error.reason}", RejectKind.DAMAGED_TEXT)]
        return [BadRow(f"a cell cannot be read: {error}")]


def json_fields(schema: pa.Schema) -> list[pa.Field]:
    """The columns that hold Arrow's JSON type, which `datasets` gives a field of mixed types."""
    return [field for field in schema if "arrow.json" in str(field.type)]


def _with_json_parsed(cell: Any, arrow_type: pa.DataType) -> Any:
    if cell is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return _mark_as_json(parse_json(cell.encode()))
    if pa.types.is_struct(arrow_type):
        return {field.name: _with_json_parsed(cell[field.name], field.type) for field in arrow_type}
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return [_with_json_parsed(item, arrow_type.value_type) for item in cell]
    return cell


class _JsonObject(dict[str, Any]):
    """An object from a JSON cell. Its type tells row formats that its nulls are not padding."""


def _mark_as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_mark_as_json(item) for item in value]
    return _JsonObject(value) if isinstance(value, dict) else value


def class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """The names of each `ClassLabel`, by its dotted path. A list adds no step to the path."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return dict(_class_labels(features, ()))
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}


def _class_labels(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(feature, list):
        for item in feature:
            yield from _class_labels(item, path)
    elif isinstance(feature, dict):
        if feature.get("_type") == "ClassLabel":
            if feature.get("names"):
                yield ".".join(path), tuple(map(str, feature["names"]))
        elif isinstance(feature.get("_type"), str):
            yield from _class_labels(feature.get("feature"), path)
        else:
            for name, field in feature.items():
                yield from _class_labels(field, (*path, name))
