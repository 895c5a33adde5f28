"""Adding up a selection's counts, a few pieces of the index at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table, join_tables
from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.counts import IndexPiece
from wds_load.index.dataset_files import read_all
from wds_load.index.selection import Selection
from wds_load.index.statistics import measure, occurrences
from wds_load.inspect.output import Answer

PIECES_AT_ONCE = 16
SUMS = ("samples", "tokens", "text_targets", "visual_targets", "images", "positions", "bytes")


@dataclass(frozen=True)
class Part:
    """The selected samples of a few pieces, at `places` among all the samples of those."""

    pieces: Sequence[IndexPiece]
    places: Ints
    #: Each sample's shard.
    shards: Ints

    def column(self, name: str) -> Ints:
        return self._counts.column(name, self.places)

    def kept_values(self, name: str) -> list[Any]:
        return [*map(self.keys.kept_values(name).__getitem__, self.places.tolist())]

    @cached_property
    def keys(self) -> Table:
        return join_tables(read_all(piece.read_keys for piece in self.pieces), KEY_COLUMNS)

    @cached_property
    def _counts(self) -> Table:
        return join_tables(read_all(p.read_with_offsets for p in self.pieces), COUNT_COLUMNS)


def parts_of(selection: Selection) -> Iterator[Part]:
    """What a part reads is freed with it. Pieces with no selected sample are not read."""
    catalog, edges = selection.catalog, selection.edges[selection.catalog.piece_shards]
    filled = np.flatnonzero(np.diff(edges))
    for first in range(0, len(filled), PIECES_AT_ONCE):
        own = filled[first : first + PIECES_AT_ONCE]
        rows = selection.rows_at(np.arange(edges[own[0]], edges[own[-1] + 1]))
        starts, ends = catalog.piece_starts[own], catalog.piece_starts[own + 1]
        shifts = np.repeat(ends - np.cumsum(ends - starts), edges[own + 1] - edges[own])
        yield Part([catalog.pieces[p] for p in own], rows - shifts, catalog.shard_of(rows))


class Totals:
    """The `SUMS` of each of some groups of samples."""

    def __init__(self, groups: int) -> None:
        self._sums = np.zeros((len(SUMS), groups), np.int64)

    def add(self, part: Part, groups: Ints) -> None:
        for name, sums in zip(SUMS, self._sums, strict=True):
            weights = None if name == "samples" else measure(name, part.column)
            # A part's sums are far below 2**53, so they are exact as floats.
            sums += np.bincount(groups, weights, len(sums)).astype(np.int64)

    def filled(self) -> Iterator[tuple[int, Answer]]:
        """Each group that has samples, with its figures."""
        return ((n, _figures(self._sums[:, n])) for n in np.flatnonzero(self._sums[0]).tolist())

    def whole(self) -> Answer:
        return _figures(self._sums.sum(1))


@dataclass
class Tally:
    """A group is one split of one task. The counters say how often each value occurs."""

    groups: Totals
    length: Counter[int] = field(default_factory=Counter)
    positions: Counter[int] = field(default_factory=Counter)
    kind: Counter[int] = field(default_factory=Counter)


def shard_groups(catalog: Catalog) -> Ints:
    """For each shard, a number for its task and split, which `divmod` by 3 takes apart."""
    return catalog.shard_tasks * len(SPLITS) + catalog.shard_splits


def tally_of(selection: Selection) -> Tally:
    groups = shard_groups(selection.catalog)
    tally = Tally(Totals(len(selection.catalog.tasks) * len(SPLITS)))
    for part in parts_of(selection):
        tally.groups.add(part, groups[part.shards])
        for name in ("length", "positions", "kind"):
            getattr(tally, name).update(occurrences(measure(name, part.column)))
    return tally


def _figures(sums: Ints) -> Answer:
    totals = dict(zip(SUMS, sums.tolist(), strict=True))
    tokens = max(1, totals["tokens"])
    return totals | {
        "text_loss_share": totals["text_targets"] / tokens,
        "visual_loss_share": totals["visual_targets"] / tokens,
    }
