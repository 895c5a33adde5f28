"""Tables with one row a sample: a shard's sidecar, and the index gathered from the sidecars.

A table is a msgpack map of columns, followed by its own checksum. Each count is stored in the
narrowest type that holds it and a column of zeros not at all, so nothing is compressed and a file
can never ask for more memory than a small multiple of its size.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import TABLE_VERSION, check_version
from wds_load.format.manifest import SPLITS
from wds_load.format.sample import PART_COLUMNS, PART_KINDS, SAMPLE_KINDS, Sample
from wds_load.format.spans import unpack_rows

# What planning and reading need. Offsets follow from sizes, since members are back to back.
COUNT_COLUMNS = (
    "size",
    "checksum",
    "kind",
    "tokens",
    "rejected_tokens",
    "positions",
    "images",
    "text_targets",
    "visual_targets",
    "captions",
    "caption_tokens",
)
# What finding a sample needs. `file` is a place in the table's `files`.
KEY_COLUMNS = ("id", "split_score", "file", "row")
SIDECAR_COLUMNS = (*COUNT_COLUMNS, *KEY_COLUMNS, "offset", "group", "cap", "cut")

_FIXED_TYPES = {"checksum": "<u8", "split_score": "<f8", "id": "|V12", "group": "|V32"}
_FIXED_TYPES |= {"tar_sha256": "|V32", "index_sha256": "|V32"}
_WIDE_COLUMNS = ("offset", "row", "shard_tokens", "shard_positions", "tar_size", "index_size")
_COUNT_TYPES = ("|u1", "<u2", "<u4", "<u8")
_TRAILER_BYTES = 8
# Lists and longer texts are only in the records. The index has an empty list in their place.
MAX_INDEXED_CHARACTERS = 256
_NO_VALUE = msgpack.packb(None)

Rows = slice | NDArray[np.int64]
_Indexed = bool | int | float | str | list[None] | None


class _Versioned(msgspec.Struct):
    version: int = 0


class _Column(msgspec.Struct):
    type: str
    data: bytes


class _File(msgspec.Struct):
    count: int
    files: tuple[str, ...]
    columns: dict[str, _Column]
    kept: tuple[tuple[str, bytes], ...] = ()


@dataclass(frozen=True)
class Table:
    """`kept` has the users' own columns, each as one msgpack value a row, end to end."""

    stored: Mapping[str, NDArray[Any]]
    files: tuple[str, ...] = ()
    kept: Mapping[str, bytes] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.stored.values())))

    def column(self, name: str, rows: Rows = slice(None)) -> NDArray[Any]:
        """A column or some rows of it. Counts come as int64, so that sums cannot wrap."""
        values = self.stored[name][rows]
        return values if name in _FIXED_TYPES else values.astype(np.int64)

    def kept_values(self, name: str) -> list[Any]:
        """A user's column. A row that lacks it has `None`, and one not indexed an empty list."""
        if name not in self.kept:
            return [None] * len(self)
        header = msgpack.Packer().pack_array_header(len(self))
        try:
            return msgspec.msgpack.decode(header + self.kept[name], type=list[_Indexed])
        except (ValueError, msgspec.DecodeError) as error:
            raise DatasetError(f"the index's column {name!r} is damaged: {error}") from None

    def take(self, rows: Rows) -> "Table":
        places = np.arange(len(self))[rows].tolist() if self.kept else []
        kept = {
            name: _packed(map(self.kept_values(name).__getitem__, places)) for name in self.kept
        }
        return Table({name: values[rows] for name, values in self.stored.items()}, self.files, kept)

    def sample_ids(self, rows: Rows = slice(None)) -> list[str]:
        return [value.hex() for value in self.column("id", rows).tolist()]


def sidecar_entry(sample: Sample, offset: int, size: int, checksum: int) -> dict[str, Any]:
    """A sample's row of its sidecar. A pair's counts are those of both its sequences."""
    record, sequences = sample.record, sample.sequences
    images = [image for sequence in sequences for image in sequence.images]
    loss = [span for sequence in sequences for span in sequence.loss_spans]
    kinds = [row[2] for row in unpack_rows(record["parts"], PART_COLUMNS)]
    return {
        "id": bytes.fromhex(sample.sample_id),
        "offset": offset,
        "size": size,
        "checksum": checksum,
        "kind": SAMPLE_KINDS.index(sample.kind),
        "tokens": len(sample),
        "rejected_tokens": sum(map(len, sequences[1:])),
        "positions": sum(image.positions for image in images),
        "images": len(images),
        # Nothing predicts a sequence's first token.
        "text_targets": sum(span.length - (span.start == 0 < span.end) for span in loss),
        "visual_targets": sum(image.positions for image in images if image.generated),
        "captions": kinds.count(PART_KINDS.index("caption")),
        "kept": {name: _indexed(value) for name, value in sample.columns.items()},
        **{
            name: record[name]
            for name in ("caption_tokens", "split_score", "file", "row", "group", "cap", "cut")
        },
    }


def make_sidecar(entries: Sequence[Mapping[str, Any]]) -> Table:
    columns = {name: [entry[name] for entry in entries] for name in SIDECAR_COLUMNS}
    files = {name: place for place, name in enumerate(dict.fromkeys(columns["file"]))}
    columns["file"] = [files[name] for name in columns["file"]]
    stored = {name: np.array(v, _FIXED_TYPES.get(name, "<u8")) for name, v in columns.items()}
    names = sorted({name for entry in entries for name in entry["kept"]})
    kept = {name: _packed(entry["kept"].get(name) for entry in entries) for name in names}
    return Table(stored, tuple(files), kept)


def join_tables(tables: Sequence[Table], names: Sequence[str]) -> Table:
    """Those columns of several tables, end to end. The users' columns go with the ids."""
    files: dict[str, int] = {}
    stored = {}
    for name in names:
        pieces = [table.stored[name] for table in tables]
        if name == "file":
            places = [[files.setdefault(f, len(files)) for f in table.files] for table in tables]
            pieces = [np.array(new, "<u4")[old] for new, old in zip(places, pieces, strict=True)]
        stored[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    kept = {
        name: b"".join(table.kept.get(name) or _NO_VALUE * len(table) for table in tables)
        for name in sorted({name for table in tables for name in table.kept if "id" in names})
    }
    return Table(stored, tuple(files), kept)


def encode_table(table: Table) -> bytes:
    columns = {}
    for name, values in table.stored.items():
        if name not in _FIXED_TYPES:
            highest = int(values.max(initial=0))
            narrow = np.min_scalar_type(highest).newbyteorder("<")
            values = values.astype(narrow) if highest else np.empty(0, narrow)
        columns[name] = {"type": values.dtype.str, "data": values.tobytes()}
    content = {"version": TABLE_VERSION, "count": len(table), "files": table.files}
    kept = {"kept": [*table.kept.items()]} if table.kept else {}
    body: bytes = msgpack.packb({**content, "columns": columns, **kept})
    return body + xxhash.xxh3_64_digest(body)


def decode_table(data: bytes, names: Sequence[str], name: str) -> Table:
    """The table in a file called `name`, which must have the columns `names`."""
    body = memoryview(data)[:-_TRAILER_BYTES]
    if xxhash.xxh3_64_digest(body) != data[-_TRAILER_BYTES:]:
        raise DatasetError(f"{name} is damaged: it does not match its own checksum")
    try:
        check_version(msgspec.msgpack.decode(body, type=_Versioned).version, TABLE_VERSION, name)
        content = msgspec.msgpack.decode(body, type=_File)
        count, files = content.count, content.files
        if not 0 <= count <= len(data) // 8:
            raise ValueError("its count is wrong")
        stored = {n: _decode_column(n, content.columns[n], count) for n in names}
        table = Table(stored, files, dict(content.kept))
        for column, limit in (
            ("file", len(files)),
            ("kind", len(SAMPLE_KINDS)),
            ("split", len(SPLITS)),
        ):
            if count and column in names and table.stored[column].max() >= limit:
                raise ValueError(f"column {column} is out of range")
    except (ValueError, LookupError, RecursionError, msgspec.DecodeError) as error:
        raise DatasetError(f"{name} is not a sound index: {error!r}") from None
    return table


def _indexed(value: Any) -> Any:
    short = isinstance(value, str) and len(value) <= MAX_INDEXED_CHARACTERS
    return value if short or value is None or isinstance(value, int | float) else []


def _packed(values: Iterable[Any]) -> bytes:
    return b"".join(map(msgspec.msgpack.Encoder().encode, values))


def _decode_column(name: str, column: _Column, count: int) -> NDArray[Any]:
    fixed = name in _FIXED_TYPES
    if column.type not in ([_FIXED_TYPES[name]] if fixed else _COUNT_TYPES):
        raise ValueError(f"column {name} has the wrong type")
    values = np.frombuffer(column.data, column.type)
    if not fixed and not len(values):
        return np.ndarray(count, np.uint8, bytes(1), strides=(0,))
    highest = 1 << 48 if name in _WIDE_COLUMNS else 1 << 31
    may_be_over = not fixed and values.itemsize > 2
    if len(values) != count or (may_be_over and int(values.max()) >= highest):
        raise ValueError(f"column {name} has the wrong length or range")
    return values
