"""`--join`: further columns from parquet files, found by sample id."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from wds_build.notices import Notice
from wds_build.pipeline.identity import own_id
from wds_build.rows.kept import checked_columns
from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.storage import open_parent

_KEYS = ("sample_id", "id")

Columns = Mapping[str, Any]


class JoinedFile:
    """One file of `--join`, held whole in memory. `table` has its columns but the key."""

    def __init__(self, location: str) -> None:
        store, self.name = open_parent(location)
        shown, data = f"--join {store.describe(self.name)}", store.read(self.name)
        self.digest = xxhash.xxh3_64_hexdigest(data)
        try:
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DatasetError(f"{shown} is not sound parquet: {error}") from None
        key = next((name for name in _KEYS if name in table.column_names), None)
        # pandas saves an index that is not a plain count as a column.
        others = [n for n in table.column_names if n != key and not n.startswith("__index_level_")]
        if key is None or not others or not len(table):
            raise DatasetError(
                f"{shown} needs rows with a sample_id and at least one other column, and has "
                f"{len(table):,} with {', '.join(table.column_names)}"
            )
        given = table[key].to_pylist()
        ids = np.array([bytes.fromhex(own_id(str(each))) for each in given], "S12")
        self._order = np.argsort(ids, kind="stable")
        self._ids, self.table = ids[self._order], table.select(others)
        if len(twice := self._order[1:][self._ids[1:] == self._ids[:-1]]):
            raise DatasetError(f"{shown} has the {key} {given[twice[0]]} more than once")

    def rows_of(self, ids: NDArray[np.bytes_]) -> Ints:
        """For each id, its row of the file, or -1."""
        places = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
        return np.where(self._ids[places] == ids, self._order[places], -1)


class Joined:
    """All the files of `--join`. A file's column replaces one of that name in every sample."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.files = [JoinedFile(location) for location in locations]
        self.digests = [file.digest for file in self.files]
        names = [name for file in self.files for name in file.table.column_names]
        if twice := [name for name in names if names.count(name) > 1]:
            raise DatasetError(
                f"--join gives the column {twice[0]} twice: put all its rows in one file"
            )
        self._names = frozenset(names)

    def add_to(self, own: Columns, sample_id: str) -> tuple[Columns, list[Notice]]:
        """A sample's columns with the files', and a notice for each file that lacks it."""
        if not self.files:
            return own, []
        columns = {name: value for name, value in own.items() if name not in self._names}
        notices, wanted = [], np.array([bytes.fromhex(sample_id)], "S12")
        for file in self.files:
            if (row := int(file.rows_of(wanted)[0])) < 0:
                kind = f"samples that {file.name} has no row for"
                notices.append(Notice(kind, "they have none of its columns"))
            else:
                columns |= checked_columns(file.table.slice(row, 1).to_pylist()[0])
        return columns, notices
