"""The counts of a catalog's samples, read a piece at a time.

A *piece* is one table, which covers a run of whole shards: some of a finished dataset's gathered
counts, or one shard's sidecar. Only the pieces that hold the rows asked for are read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.index import COUNT_COLUMNS, Rows, Table, join_tables
from wds_load.format.manifest import Shard
from wds_load.format.spans import Ints
from wds_load.index.dataset_files import read_all
from wds_load.storage import Store

_HELD_COLUMNS = (*COUNT_COLUMNS, "offset")


@dataclass(frozen=True)
class IndexPiece:
    """Some shards of a store, and how to read their tables."""

    store: Store
    shards: Sequence[Shard]
    read_counts: Callable[[], Table]
    read_keys: Callable[[], Table]

    def read_with_offsets(self) -> Table:
        """Its counts, and the byte at which each sample's member starts in its shard."""
        counts = self.read_counts()
        lengths = tar.member_bytes(counts.column("size"))
        offsets, first = np.empty_like(lengths), 0
        for shard in self.shards:
            own = slice(first, first := first + shard.samples)
            ends = lengths[own].cumsum()
            if ends[-1] + len(tar.END) != shard.tar.size:
                name = self.store.describe(shard.tar.path)
                raise DatasetError(f"the index and the manifest disagree on {name}")
            offsets[own] = ends - lengths[own]
        return Table({**counts.stored, "offset": offsets.astype(np.min_scalar_type(offsets.max()))})


class _Held(NamedTuple):
    """The pieces read so far, as one table. Row `r` of piece `p` is at `r + shifts[p]` in it."""

    table: Table
    present: NDArray[np.bool_]
    shifts: Ints
    whole: bool


class Counts(Table):
    """A table that keeps the pieces that it has read. Piece `p` begins at row `starts[p]`."""

    def __init__(self, pieces: Sequence[IndexPiece], starts: Ints) -> None:
        self._pieces, self._starts = pieces, starts
        empty = Table({name: np.empty(0, np.uint8) for name in _HELD_COLUMNS})
        # Replaced whole, since several threads use it.
        self._held = _Held(empty, np.zeros(len(pieces), np.bool_), starts[:-1] * 0, False)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Counts({len(self)} samples in {len(self._pieces)} pieces)"

    def column(self, name: str, rows: Rows = slice(None)) -> NDArray[Any]:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        if (held := self._held).whole:
            return held.table.column(name, rows)
        pieces = np.searchsorted(self._starts, rows, "right") - 1
        held = self._hold(np.bincount(np.ravel(pieces), minlength=len(self._pieces)) > 0)
        return held.table.column(name, rows + held.shifts[pieces])

    def load(self, rows: Ints) -> None:
        """Read and check the pieces that hold those rows, which must be in rising order."""
        self._hold(np.diff(np.searchsorted(rows, self._starts)) > 0)

    def _hold(self, needed: NDArray[np.bool_]) -> _Held:
        held = self._held
        if not len(unread := np.flatnonzero(needed & ~held.present)):
            return held
        present, starts = held.present | needed, self._starts
        tables = {
            p: held.table.take(slice(*(starts[p : p + 2] + held.shifts[p])))
            for p in np.flatnonzero(held.present).tolist()
        }
        read = read_all(self._pieces[p].read_with_offsets for p in unread.tolist())
        tables.update(zip(unread.tolist(), read, strict=True))
        table = join_tables([tables[p] for p in sorted(tables)], _HELD_COLUMNS)
        shifts = -np.cumsum(np.diff(starts) * ~present)
        self._held = held = _Held(table, present, shifts, bool(present.all()))
        return held
