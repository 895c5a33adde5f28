"""The readers of parquet and of Arrow files, and the rows of Arrow's record batches."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from wds_build.readers.cells import Row, spelt_number
from wds_build.readers.file_reader import (
    HASHED_WHOLE,
    MAX_EXPANSION,
    MAX_ROW_BYTES,
    BlockCutter,
    FileReader,
    Scan,
)
from wds_build.readers.json_file import parse_json
from wds_build.trajectory import BadRow, RejectKind
from wds_load.errors import DatasetError
from wds_load.format.progress import Block
from wds_load.storage.store import StoreFile

#: How many rows are made Python objects at once.
BATCH_ROWS = 64

_BATCH_BYTES = 8 << 20
# A longer list of numbers is no answer, and its spelling does not matter.
_MAX_SPELT = 16
_SHORT_FLOATS: dict[Any, Any] = {pa.float16(): np.float16, pa.float32(): np.float32}
_FEATHER_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# A batch may need the dictionaries before it, so each block is read from the file's start.
_WITH_DICTIONARIES = "arrow with dictionaries"
# What rows that must be unpacked together may grow to, whatever their size in the file.
_FREE_BYTES = 2 * MAX_ROW_BYTES
_VALUE_BYTES = 8
_UNBOUNDED = re.compile("dictionary<|: null|struct<>")
# A cell of bytes is a file, which may be eight times as large as a text.
_BINARY_WEIGHT = 1 / 8
# Rows whose values take less than this on average are harmless, however well they compress.
_LONG_LIST_BYTES = 512 << 10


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
        footer = _footer(self, self.etag())
        with self._open_parquet(footer) as parquet:
            for block in blocks:
                group = parquet.metadata.row_group(block.number)
                unpacked, stored = _unpacked_size(group, parquet.schema)
                if _is_too_large(unpacked, stored, block.rows):
                    cause = _too_large(block.first_row, block.rows, unpacked, stored)
                    yield from repeat(BadRow(cause, RejectKind.ROW_TOO_LARGE), block.rows)
                elif repeating := _repeating_columns(group):
                    with self._open_parquet(footer, repeating) as with_dictionaries:
                        yield from _rows_of_group(with_dictionaries, block, unpacked)
                else:
                    yield from _rows_of_group(parquet, block, unpacked)

    @contextmanager
    def _open_parquet(
        self, footer: pq.FileMetaData | None = None, dictionaries: list[str] | None = None
    ) -> Iterator[pq.ParquetFile]:
        try:
            file = StoreFile(self.store, self.path, self.file.size)
            # With `pre_buffer` or `buffer_size` at its default, pyarrow holds a whole row group.
            with pq.ParquetFile(
                file,
                metadata=footer,
                pre_buffer=False,
                buffer_size=4 << 20,
                read_dictionary=dictionaries,
            ) as parquet:
                yield parquet
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            self._open_raw(64).close()  # refuses a Git LFS pointer by name
            raise DatasetError(f"{self.name} is not valid parquet: {error}") from None


@lru_cache(maxsize=2)
def _footer(reader: ParquetReader, etag: str) -> pq.FileMetaData:
    """Kept from unit to unit, since it grows with the file's row groups. An edit makes it stale."""
    with reader._open_parquet() as parquet:
        return parquet.metadata


def _rows_of_group(parquet: pq.ParquetFile, block: Block, unpacked: int) -> Iterator[Row | BadRow]:
    rows_that_fit = _BATCH_BYTES * block.rows // max(1, unpacked)
    # Never many: where a picture repeats, the dictionary makes rows look small.
    batch_rows = max(1, min(BATCH_ROWS, rows_that_fit))
    fields = fields_to_convert(parquet.schema_arrow)
    for batch in parquet.iter_batches(batch_rows, [block.number], use_threads=False):
        yield from rows_of_batch(batch, fields)


def _too_large(first_row: int, rows: int, unpacked: int, stored: int) -> str:
    which = f"rows {first_row} to {first_row + rows - 1}, which are stored together,"
    return (
        f"{which if rows > 1 else f'row {first_row}'} would grow from {stored:,} bytes to "
        f"{unpacked:,}, and a row's limit is {MAX_ROW_BYTES >> 20} MiB"
    )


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
        with self._open_arrow(cutter) as stream:
            hashing = _HashingStream(stream)
            messages = pa.ipc.MessageReader.open_stream(hashing)
            schema = pa.ipc.read_schema(messages.read_next_message())
            start = stream.tell()
            for message in messages:
                rows, unpacked = _batch_size(message)
                stored = min(message.body.size, self.file.size)
                if _is_too_large(unpacked, stored, max(rows, 1)):
                    cause = _too_large(cutter.rows, rows, unpacked, stored)
                    raise DatasetError(f"{self.name}: {cause}")
                if message.type == "record batch":
                    cutter.add(start, stream.tell(), rows=rows)
                    start = stream.tell()
            # pyarrow takes a file that is cut between two batches for a shorter one.
            if hashing.tail != _END_OF_STREAM:
                raise pa.ArrowInvalid("it is cut short of its end mark")
            has_dictionaries = any("dictionary<" in str(field.type) for field in schema)
            blocks = cutter.blocks(compressed=has_dictionaries or self._is_compressed)
            framing = _WITH_DICTIONARIES if has_dictionaries else "arrow"
            fingerprint = hashing.digest.hexdigest()
            return Scan(tuple(schema.names), blocks, fingerprint, framing, class_names(schema))

    def _read(self, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        with self._open_arrow() as stream:
            reader = pa.ipc.open_stream(stream)
            fields = fields_to_convert(reader.schema)
            if self.scan.framing != _WITH_DICTIONARIES:
                stream.seek(blocks[0].start)
            while stream.tell() < blocks[0].start:
                reader.read_next_batch()
            for batch in reader:
                # Unlike parquet's, these offsets come from the file unchecked.
                batch.validate(full=True)
                for first in range(0, len(batch), BATCH_ROWS):
                    yield from rows_of_batch(batch[first : first + BATCH_ROWS], fields)

    @contextmanager
    def _open_arrow(self, cutter: BlockCutter | None = None) -> Iterator[Any]:
        try:
            with self._open(cutter) as stream:
                if stream.read(len(_FEATHER_MAGIC)) != _FEATHER_MAGIC:
                    stream.seek(0)
                yield stream
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, StopIteration, struct.error) as error:
            raise DatasetError(f"{self.name} is not valid Arrow: {error}") from None


# Record batches, and what `datasets` notes in their schema


def rows_of_batch(batch: pa.RecordBatch, fields: list[pa.Field]) -> Iterator[Row | BadRow]:
    """The batch's rows as dicts. `fields` are its schema's `fields_to_convert`."""
    rows = _convert_batch(batch, fields)
    if not isinstance(rows, BadRow):
        yield from rows
    elif len(batch) == 1:
        yield rows
    else:
        for index in range(len(batch)):
            yield from rows_of_batch(batch[index : index + 1], fields)


def _convert_batch(batch: pa.RecordBatch, fields: list[pa.Field]) -> list[Row] | BadRow:
    if _exceeds_a_row(batch):
        return BadRow(f"the row is larger than {MAX_ROW_BYTES >> 20} MiB", RejectKind.ROW_TOO_LARGE)
    try:
        rows: list[Any] = batch.to_pylist()
        for field in fields:
            for row in rows:
                row[field.name] = _converted(row[field.name], field.type)
        return rows
    except UnicodeDecodeError as error:
        return BadRow(f"a text is not UTF-8: {error.reason}", RejectKind.DAMAGED_TEXT)
    except (ValueError, OverflowError, BadRow) as error:
        return BadRow(f"a cell cannot be read: {error}")


def fields_to_convert(schema: pa.Schema) -> list[pa.Field]:
    """The columns with short floats, or with the JSON that `datasets` makes of mixed types."""
    return [field for field in schema if re.search(r"arrow\.json|float", str(field.type))]


def _converted(cell: Any, arrow_type: pa.DataType) -> Any:
    """The cell with its JSON parsed, and with a float32's 0.1 not spelt 0.10000000149011612."""
    if cell is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return _mark_as_json(parse_json(cell.encode()))
    if pa.types.is_floating(arrow_type) and arrow_type in _SHORT_FLOATS:
        number = _SHORT_FLOATS[arrow_type](cell)
        return spelt_number(float(cell), np.format_float_positional(number, trim="0"))
    if pa.types.is_struct(arrow_type):
        return {field.name: _converted(cell[field.name], field.type) for field in arrow_type}
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        if len(cell) > _MAX_SPELT and "arrow.json" not in str(arrow_type):
            return cell
        return [_converted(item, arrow_type.value_type) for item in cell]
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


# How large rows become, found out before they are unpacked. Both formats can say "a billion of
# these" in a few bytes: by compression, by runs, and by a dictionary.


def _is_too_large(unpacked: int, stored: int, rows: int) -> bool:
    """Whether bytes that hold these rows grow by more than any real data do."""
    if unpacked > _FREE_BYTES and unpacked > MAX_EXPANSION * stored:
        return True
    return unpacked > rows * MAX_ROW_BYTES and unpacked > 10 * stored


def _unpacked_size(group: pq.RowGroupMetaData, schema: pq.ParquetSchema) -> tuple[int, int]:
    """A parquet row group's bytes in memory, but for a dictionary's repeats, and in the file."""
    unpacked = 0
    stored = 0
    for index in range(group.num_columns):
        chunk = group.column(index)
        width = max(_VALUE_BYTES, schema.column(index).length)
        as_values = chunk.num_values * width
        has_long_lists = as_values > _LONG_LIST_BYTES * group.num_rows
        unpacked += max(chunk.total_uncompressed_size, as_values if has_long_lists else 0)
        stored += chunk.total_compressed_size
    return unpacked, stored


def _repeating_columns(group: pq.RowGroupMetaData) -> list[str]:
    """The columns whose dictionaries may fill the memory, and so are best read as dictionaries."""
    paths = []
    for chunk in map(group.column, range(group.num_columns)):
        size = chunk.total_uncompressed_size
        is_odd = size > 50 * chunk.total_compressed_size or chunk.num_values > 256 * group.num_rows
        could_be_large = size <= _FREE_BYTES < size * chunk.num_values
        if chunk.physical_type == "BYTE_ARRAY" and is_odd and could_be_large:
            paths.append(chunk.path_in_schema)
    return paths


def _exceeds_a_row(batch: pa.RecordBatch) -> bool:
    """Whether the batch, as Python's objects, is larger than one row may be."""
    # At worst a bit becomes a value, unless a dictionary or a run of nulls stands for more.
    is_small = batch.get_total_buffer_size() * 8 * _VALUE_BYTES <= MAX_ROW_BYTES
    if is_small and not any(_UNBOUNDED.search(str(kind)) for kind in batch.schema.types):
        return False
    return bool(sum(_row_sizes(column).sum() for column in batch.columns) > MAX_ROW_BYTES)


def _row_sizes(array: Any) -> Any:
    """About the bytes that each item of an array takes as Python's objects, `[len(array)]`."""
    array = getattr(array, "storage", array)
    kind = array.type
    if pa.types.is_dictionary(kind):
        sizes = np.append(_row_sizes(array.dictionary), 0)
        return sizes[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if pa.types.is_struct(kind):
        return sum(map(_row_sizes, array.flatten()), np.zeros(len(array)))
    is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    if is_binary or pa.types.is_string(kind) or pa.types.is_large_string(kind):
        lengths: NDArray[np.int64] = pc.binary_length(array).fill_null(0).to_numpy()
        return lengths * (_BINARY_WEIGHT if is_binary else 1.0) + _VALUE_BYTES
    if not isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return np.full(len(array), float(_VALUE_BYTES))
    if isinstance(array, pa.FixedSizeListArray):
        offsets = (array.offset + np.arange(len(array) + 1)) * kind.list_size
    else:
        offsets = array.offsets.to_numpy().astype(np.int64)
    least = np.diff(offsets) * float(_VALUE_BYTES)
    if pa.types.is_primitive(array.values.type) or least.max(initial=0) > MAX_ROW_BYTES:
        return least
    totals = np.append(0, np.cumsum(_row_sizes(array.values[offsets[0] : offsets[-1]])))
    return np.diff(totals[offsets - offsets[0]])


def _batch_size(message: pa.ipc.Message) -> tuple[int, int]:
    """An Arrow message's rows, and its bytes once decompressed. pyarrow tells neither.

    Its metadata are a flatbuffer, laid out in Arrow's `Message.fbs`.
    """
    data = message.metadata.to_pybytes()

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, at)[0])

    def field(table: int, index: int) -> int:
        """Where a table's field lies, or 0 if it is absent."""
        fields = table - number("i", table)
        offset = number("H", fields + 4 + 2 * index) if 4 + 2 * index < number("H", fields) else 0
        return offset and table + offset

    def target(at: int) -> int:
        return at + number("I", at)

    batch = target(field(target(0), 2))
    if message.type == "dictionary":
        batch = target(field(batch, 1))
    rows = number("q", field(batch, 0)) if field(batch, 0) else 0
    if not field(batch, 3):
        return rows, message.body.size

    def sizes(buffers: int) -> Iterator[int]:
        """A compressed buffer begins with its full size, or with -1 if it was left as it is."""
        for index in range(number("I", buffers)):
            start, size = struct.unpack_from("<qq", data, buffers + 4 + 16 * index)
            yield max(size, struct.unpack_from("<q", message.body, start)[0]) if size else 0

    return rows, sum(sizes(target(field(batch, 2))))
