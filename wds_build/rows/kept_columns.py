"""The columns that are stored with a sample: numbers, texts, truth values, and lists of those.

They come from the row (`--keep-column`), from a user's format, or from parquet files (`--join`).
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_build.config import BuildConfig
from wds_build.media.images import as_array
from wds_build.notices import Notice
from wds_build.readers.cells import excerpt
from wds_build.rewrite.datasets import BuiltDataset
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, UsageError
from wds_load.format.progress import generation_after
from wds_load.format.record import Origin
from wds_load.format.sample import content_hash
from wds_load.format.spans import Ints
from wds_load.index.build_files import read_plan
from wds_load.index.ids import KEY, Keys, parse_ids
from wds_load.storage import open_parent, open_store

_CANNOT_BE_KEPT = "column cannot be kept"
_MAX_DEPTH = 8
_ID_COLUMNS = ("bound_id", "sample_id", "id")
_PLAIN_ID = re.compile("[0-9a-fA-F]{24}")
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
        if isinstance(cell, list | tuple) or (cell is not None and cell == cell):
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


def _storable(name: str, value: Any, depth: int = 0) -> Any:
    value = _without_arrays(value)
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_storable(name, item, depth + 1) for item in value]
    if isinstance(value, float | Decimal):
        return float(value)
    if isinstance(value, str) and not _SURROGATE.search(value):
        return str(value)
    if value is None or (isinstance(value, int) and -(1 << 63) <= value < 1 << 63):
        return value
    raise BadRow(
        f"the column {name} holds {excerpt(value)[:60]}: only a number, a text, a truth value or "
        f"lists of those, up to {_MAX_DEPTH} deep, can be kept. "
        f"A field of an object is {name}.FIELD",
        _CANNOT_BE_KEPT,
    )


# `--join`: columns from parquet files, matched to samples by id or by another value


class JoinedFile:
    """One file of `--join`, held whole in memory. `table` has the columns that it adds.

    `on` is the column of `--join-on`. Without it, the file names samples by their ids.
    """

    def __init__(self, location: str, on: str | None) -> None:
        store, self.name = open_parent(location)
        self._on = on
        shown = f"--join {store.describe(self.name)}"
        data = store.read(self.name)
        self.digest = xxhash.xxh3_64_hexdigest(data)
        try:
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DatasetError(f"{shown} is not valid parquet: {error}") from None
        names = table.column_names
        key = next((name for name in ([on] if on else _ID_COLUMNS) if name in names), None)
        # pandas saves an index that is not a plain count as a column.
        added = [name for name in names if not name.startswith("__index_level_")]
        added = [name for name in added if name not in (key, "bound_id", "sample_id")]
        if key is None or not added or not len(table):
            raise DatasetError(
                f"{shown} needs rows with a {on or 'bound_id'} and at least one other column, and "
                f"has {len(table):,} with {', '.join(names)}. --join-on names the column to match"
            )
        self.table = table.select(added)
        written = table[key].to_pylist()
        #: Each row's key. Under `on`, a hash of its value stands for the id.
        self.keys = self._keys_of(written) if on else parse_ids([*map(_as_text, written)])
        self._by_key = _SortedColumn(self.keys.view("S20"))
        self._by_content = _SortedColumn(self.keys["content"])
        #: Whether any of its ids may be that of a place: it is neither bound nor a name.
        self.has_plain_ids = not on and any(_PLAIN_ID.fullmatch(str(each)) for each in written)
        repeats = self._by_key.repeats()
        if repeat := next(filter(None, (_as_text(written[row]) for row in repeats)), None):
            remedy = "" if on else ": for datasets that share ids, write each sample's bound_id"
            raise DatasetError(f"{shown} has the {key} {repeat} more than once{remedy}")

    def rows_of(self, keys: Keys) -> Ints:
        """For samples' keys `[n]`, their rows in the file `[n]`; -1 is none.

        A row with a bound id serves the sample that has its content, under any id.
        """
        rows = self._by_key.rows_of(keys.view("S20"))
        rows = np.where(rows < 0, self._by_key.rows_of(keys["id"].astype("S20")), rows)
        may_have_moved = (rows < 0) & (keys["content"] != b"")
        return np.where(may_have_moved, self._by_content.rows_of(keys["content"]), rows)

    def rows_with(self, values: Sequence[Any]) -> Ints:
        """The same for samples' values `[n]` of the column of `--join-on`."""
        has_value = [_as_text(value) != "" for value in values]
        return np.where(has_value, self.rows_of(self._keys_of(values)), -1)

    def row_of(self, origin: Origin, columns: Mapping[str, Any], answer: int) -> int:
        """The same for one sample. `answer` is as for `content_hash`."""
        if self._on:
            own = {"pid": origin.pid, "id": origin.row_id} | dict(columns)
            return int(self.rows_with([own.get(self._on)])[0])
        key = (bytes.fromhex(origin.sample_id), content_hash(origin.row_hash, answer))
        return int(self.rows_of(np.array([key], KEY))[0])

    def refuse_plain_ids(self) -> NoReturn:
        """Call this where they are ids of places: nothing shows which build they are of."""
        raise DatasetError(
            f"--join {self.name} has plain ids, which name samples only by their places, where an "
            "edited source or a merge has others. Give it a column bound_id: for each id, "
            "`Dataset(OLD, split=None)[id].bound_id`, where OLD is the dataset that it was made "
            "for. To match a column, or the rows' own id, name it with --join-on"
        )

    def refuse_as_unmatched(self) -> NoReturn:
        remedy = (
            "A merge gives new ids, so join before it, or write each sample's bound_id. "
            "To match a column, or the rows' own id, name it with --join-on"
        )
        if self._on:
            remedy = (
                "--join-on takes id, pid or a column that the build kept. To name samples "
                "themselves, leave it out, and give the file each sample's bound_id"
            )
        raise DatasetError(
            f"--join {self.name} has the {self._on or 'id'} of no sample of SOURCE. {remedy}"
        )

    @staticmethod
    def _keys_of(values: Sequence[Any]) -> Keys:
        return parse_ids([f"={_as_text(value)}" for value in values])


class _SortedColumn:
    def __init__(self, values: Any) -> None:
        self._order = np.argsort(values, kind="stable")
        self._sorted = values[self._order]

    def rows_of(self, wanted: Any) -> Ints:
        """The first row with each of those values, or -1."""
        nearest = np.minimum(self._sorted.searchsorted(wanted), len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == wanted, self._order[nearest], -1)

    def repeats(self) -> Ints:
        return np.asarray(self._order[1:][self._sorted[1:] == self._sorted[:-1]])


def _as_text(value: Any) -> str:
    """A key as a text, so that 7 matches "7", and the 7.0 that pandas makes of it."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class Joined:
    """All the files of `--join`. A later file's value replaces an earlier one, or the sample's."""

    def __init__(self, locations: Sequence[str], on: str | None) -> None:
        if on and not locations:
            raise UsageError("--join-on has no effect without --join: name the file")
        self.on = on
        self.files = [JoinedFile(location, on) for location in locations]
        self.digests = [file.digest for file in self.files]

    def new_with_plain_ids(self, config: BuildConfig) -> list[JoinedFile]:
        """The files with plain ids, less those that OUT was begun with: its rows are the same."""
        files = [file for file in self.files if file.has_plain_ids]
        if not (files and config.out):
            return files
        out = open_store(config.out)
        base = BuiltDataset.find(out)
        manifest = base.manifest if base else None
        begun = read_plan(out, generation_after(manifest)) or (None if config.append else manifest)
        digests = (begun.settings.get("join") if begun else None) or ()
        return [file for file in files if file.digest not in digests]

    def add_to(
        self, own: Mapping[str, Any], origin: Origin, answer: int = 0
    ) -> tuple[Mapping[str, Any], list[Notice]]:
        """A sample's own columns with the files', and a notice for each file that lacks it."""
        columns = dict(own)
        lacking = []
        for file in self.files:
            row = file.row_of(origin, own, answer)
            if row < 0:
                lacking.append(file)
                continue
            for name in file.table.column_names:
                columns.pop(name, None)
            columns |= storable_columns(file.table.slice(row, 1).to_pylist()[0])
        return columns, [
            Notice(f"samples that {file.name} has no row for", "they keep the values that they had")
            for file in lacking
        ]
