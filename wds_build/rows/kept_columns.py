"""The columns that are stored with a sample: numbers, texts, truth values, and lists of those.

They come from the row (`--keep-column`), from a user's format, or from parquet files (`--join`).
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from wds_build.media.images import as_array
from wds_build.notices import Notice
from wds_build.pipeline.identity import normalise_id
from wds_build.readers.cells import excerpt
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.storage import open_parent

_CANNOT_BE_KEPT = "column cannot be kept"
# Not `007` or twenty digits, which are more likely names.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(rf"({_INTEGER.pattern}(\.[0-9]+)?|-?\.[0-9]+)([eE][-+]?[0-9]{{1,2}})?")
_SURROGATE = re.compile("[\ud800-\udfff]")


def storable_columns(columns: Any) -> dict[str, Any]:
    """The columns as plain values, without nulls or NaN, which is pandas's. Raises `BadRow`."""
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        cause = f"columns must map names to values, and is {excerpt(columns)}"
        raise BadRow(cause, _CANNOT_BE_KEPT)
    stored = {}
    for name, given in columns.items():
        cell = _without_arrays(given)
        if isinstance(cell, list | tuple):
            stored[name] = [_storable(name, item) for item in cell]
        elif cell is not None and cell == cell:
            stored[name] = _storable(name, cell)
    return stored


def sample_id_text(given: Any) -> str:
    """A format's `sample_id` as the text by which a user will look for the sample."""
    given = _without_arrays(given)
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if isinstance(given, bytes | float | list):
        raise BadRow(f"the sample_id is {excerpt(given)[:60]}: give a text or a whole number")
    return "" if given is None else str(given)


def infer_type(cell: Any) -> Any:
    """A cell of CSV, which has no types, as the number or truth value that it spells."""
    if not isinstance(cell, str):
        return cell
    if _NUMBER.fullmatch(cell):
        return int(cell) if _INTEGER.fullmatch(cell) else float(cell)
    return {"true": True, "false": False, "": None}.get(cell.lower(), cell)


def _without_arrays(value: Any) -> Any:
    return as_array(value).tolist() if hasattr(value, "__array__") else value


def _storable(name: str, value: Any) -> Any:
    value = _without_arrays(value)
    if isinstance(value, float | Decimal):
        return float(value)
    if isinstance(value, str) and not _SURROGATE.search(value):
        return str(value)
    if value is None or (isinstance(value, int) and -(1 << 63) <= value < 1 << 63):
        return value
    raise BadRow(
        f"the column {name} holds {excerpt(value)[:60]}: only a number, a text, a truth value or a "
        f"list of those can be kept. A field of an object is {name}.FIELD",
        _CANNOT_BE_KEPT,
    )


class JoinedFile:
    """One file of `--join`, held whole in memory. `table` has all its columns but the sample id."""

    def __init__(self, location: str) -> None:
        store, self.name = open_parent(location)
        shown = f"--join {store.describe(self.name)}"
        data = store.read(self.name)
        self.digest = xxhash.xxh3_64_hexdigest(data)
        try:
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DatasetError(f"{shown} is not valid parquet: {error}") from None
        names = table.column_names
        key = next((name for name in ("sample_id", "id") if name in names), None)
        # pandas saves an index that is not a plain count as a column.
        others = [name for name in names if name != key and not name.startswith("__index_level_")]
        if key is None or not others or not len(table):
            raise DatasetError(
                f"{shown} needs rows with a sample_id and at least one other column, and has "
                f"{len(table):,} with {', '.join(names)}"
            )
        self.table = table.select(others)
        written_ids = table[key].to_pylist()
        ids = np.array([bytes.fromhex(normalise_id(str(each))) for each in written_ids], "S12")
        self._order = np.argsort(ids, kind="stable")
        self._sorted_ids = ids[self._order]
        repeats = self._order[1:][self._sorted_ids[1:] == self._sorted_ids[:-1]]
        if len(repeats):
            raise DatasetError(f"{shown} has the {key} {written_ids[repeats[0]]} more than once")

    def rows_of(self, ids: NDArray[np.bytes_]) -> Ints:
        """For sample ids `[n]` of 12 bytes each, their rows in the file `[n]`; -1 is none."""
        nearest = np.minimum(self._sorted_ids.searchsorted(ids), len(self._sorted_ids) - 1)
        return np.where(self._sorted_ids[nearest] == ids, self._order[nearest], -1)


class Joined:
    """All the files of `--join`. A file's column replaces one of that name in every sample."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.files = [JoinedFile(location) for location in locations]
        self.digests = [file.digest for file in self.files]
        names = [name for file in self.files for name in file.table.column_names]
        if repeats := [name for name in names if names.count(name) > 1]:
            raise DatasetError(
                f"--join gives the column {repeats[0]} twice: put all its rows in one file"
            )
        self._names = frozenset(names)

    def add_to(
        self, own: Mapping[str, Any], sample_id: str
    ) -> tuple[Mapping[str, Any], list[Notice]]:
        """A sample's own columns with the files', and a notice for each file that lacks it."""
        if not self.files:
            return own, []
        columns = {name: value for name, value in own.items() if name not in self._names}
        notices = []
        wanted = np.array([bytes.fromhex(sample_id)], "S12")
        for file in self.files:
            row = int(file.rows_of(wanted)[0])
            if row < 0:
                kind = f"samples that {file.name} has no row for"
                notices.append(Notice(kind, "they have none of its columns"))
            else:
                columns |= storable_columns(file.table.slice(row, 1).to_pylist()[0])
        return columns, notices
