"""Adding up a selection's counts, a few pieces of the index at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.selection import Selection
from wds_load.index.statistics import measure, occurrences
from wds_load.inspect.output import Answer

PIECES_AT_ONCE = 16
SUMS = ("samples", "tokens", "text_targets", "visual_targets", "images", "positions", "bytes")


def parts_of(selection: Selection) -> Iterator[tuple[Catalog, Ints]]:
    """The selected rows in runs of pieces, each with a catalog that holds no other piece."""
    edges = selection.edges[selection.catalog.piece_shards]
    edges = np.append(edges[:-1:PIECES_AT_ONCE], edges[-1])
    for run in np.flatnonzero(np.diff(edges)).tolist():
        yield selection.part(edges[[run]], edges[[run + 1]])


class Totals:
    """The `SUMS` of each of some groups of samples."""

    def __init__(self, groups: int) -> None:
        self._sums = np.zeros((len(SUMS), groups), np.int64)

    def add(self, catalog: Catalog, rows: Ints, groups: Ints) -> None:
        column = partial(catalog.counts.column, rows=rows)
        for name, sums in zip(SUMS, self._sums, strict=True):
            weights = None if name == "samples" else measure(name, column)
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
    for catalog, rows in parts_of(selection):
        tally.groups.add(catalog, rows, groups[catalog.shard_of(rows)])
        for name in ("length", "positions", "kind"):
            values = measure(name, partial(catalog.counts.column, rows=rows))
            getattr(tally, name).update(occurrences(values))
    return tally


def _figures(sums: Ints) -> Answer:
    totals = dict(zip(SUMS, sums.tolist(), strict=True))
    tokens = max(1, totals["tokens"])
    return totals | {
        "text_loss_share": totals["text_targets"] / tokens,
        "visual_loss_share": totals["visual_targets"] / tokens,
    }
