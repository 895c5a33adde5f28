"""The counts of a catalog's samples, read a piece at a time.

A *piece* is one table, which covers a run of whole shards: a finished dataset's gathered counts,
or one shard's sidecar. Only the pieces that hold the rows asked for are read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.index import Rows, Table
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import Shard
from wds_load.format.spans import Ints
from wds_load.storage import Store, Transfers

_MAX_READS = 16


@dataclass(frozen=True)
class IndexPiece:
    """Some shards of a store, and how to read their tables."""

    store: Store
    shards: Sequence[Shard]
    read_counts: Callable[[], Table]
    read_keys: Callable[[], Table]

    @cached_property
    def counts(self) -> Table:
        return self.read_counts()

    @cached_property
    def offsets(self) -> Ints:
        """Where each sample's member starts in its shard."""
        lengths = tar.member_bytes(self.counts.column("size"))
        offsets, first = np.empty_like(lengths), 0
        for shard in self.shards:
            own = slice(first, first := first + shard.samples)
            ends = lengths[own].cumsum()
            if ends[-1] + len(tar.END) != shard.tar.size:
                name = self.store.describe(shard.tar.path)
                raise DatasetError(f"the index and the manifest disagree on {name}")
            offsets[own] = ends - lengths[own]
        return offsets


class Counts(Table):
    """A table that holds no column whole. Rows are numbered through the pieces."""

    def __init__(self, pieces: Sequence[IndexPiece]) -> None:
        self._pieces, self._unread = pieces, set(range(len(pieces)))
        self._starts = np.cumsum([0, *(sum(s.samples for s in p.shards) for p in pieces)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Counts({len(self)} samples in {len(self._pieces)} pieces)"

    def column(self, name: str, rows: Rows = slice(None)) -> NDArray[Any]:
        return self._gather(rows, lambda piece, own: piece.counts.column(name, own))

    def offsets(self, rows: Ints) -> Ints:
        return self._gather(rows, lambda piece, own: piece.offsets[own])

    def load(self, rows: Ints) -> None:
        """Read and check the pieces that hold those rows, which must be in rising order."""
        needed = np.flatnonzero(np.diff(np.searchsorted(rows, self._starts))).tolist()
        if unread := sorted(self._unread.intersection(needed)):
            with Transfers(_MAX_READS) as threads:
                each = threads.map if len(unread) > 1 else map
                list(each(lambda number: self._pieces[number].offsets, unread))
            self._unread.difference_update(unread)

    def _gather(self, rows: Rows, take: Callable[[IndexPiece, Ints], NDArray[Any]]) -> NDArray[Any]:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        if len(self._pieces) == 1 or not np.size(rows):
            return take(self._pieces[0], rows)
        order = np.argsort(rows, kind="stable") if (rows[1:] < rows[:-1]).any() else None
        rising = rows if order is None else rows[order]
        self.load(rising)
        edges = np.searchsorted(rising, self._starts)
        values = np.concatenate(
            [
                take(self._pieces[n], rising[edges[n] : edges[n + 1]] - self._starts[n])
                for n in np.flatnonzero(np.diff(edges)).tolist()
            ]
        )
        if order is not None:
            values[order] = values.copy()
        return values
