"""Which of a catalog's samples are meant: splits, tasks, a subset, columns and limits."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints, concatenated_ranges
from wds_load.index.catalog import Catalog
from wds_load.index.filters import JoinedColumns, Subset, Where, rows_where, subset_rows

Names = str | Iterable[str] | None
#: The most samples whose index is held and planned at once. Another value gives another order.
PARTITION_SAMPLES = 1 << 22


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a catalog's rows, in rising order.

    A sample's *place* is its number among those selected. While whole shards are selected, no list
    of rows is needed, so a selection from a billion samples takes a number for each shard.
    """

    catalog: Catalog
    #: `[shards]`: how many samples of each are selected.
    sizes: Ints
    #: The selected rows, or `None` if each shard is selected whole or not at all.
    listed: Ints | None = None

    @classmethod
    def of(cls, catalog: Catalog, rows: Ints | None = None) -> "Selection":
        """Those rows, which must be in rising order, or all."""
        edges = catalog.shard_starts if rows is None else rows.searchsorted(catalog.shard_starts)
        return cls(catalog, np.diff(edges), rows)

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def partition_count(self) -> int:
        return math.ceil(len(self) / PARTITION_SAMPLES)

    @cached_property
    def edges(self) -> Ints:
        """`[shards + 1]`: each shard's first place, and then the number of places."""
        return np.append(0, np.cumsum(self.sizes))

    @cached_property
    def rows(self) -> Ints:
        if self.listed is not None:
            return self.listed
        starts = self.catalog.shard_starts[:-1]
        return concatenated_ranges(starts, starts + self.sizes)

    def rows_at(self, places: Ints) -> Ints:
        """`rows[places]`, without listing all rows."""
        if self.listed is not None:
            return self.listed[places]
        shards = self.edges.searchsorted(places, "right") - 1
        shifts = self.catalog.shard_starts - self.edges
        return np.asarray(places + shifts[shards])

    def part(self, starts: Ints, ends: Ints) -> tuple[Catalog, Ints]:
        """A catalog, and the rows at the places from `starts[i]` up to `ends[i]`.

        Unless those are all, the catalog is a copy, so the counts read for them are freed with it.
        """
        if (ends - starts).sum() == len(self):
            return self.catalog, self.rows
        return self.catalog.unread(), self.rows_at(concatenated_ranges(starts, ends))

    def stretches(self) -> Iterator[tuple[Catalog, Ints]]:
        """All the rows in stored order, in parts of a bounded size, each with its counts read."""
        for start in range(0, len(self), PARTITION_SAMPLES):
            end = min(start + PARTITION_SAMPLES, len(self))
            catalog, rows = self.part(np.array([start]), np.array([end]))
            catalog.counts.load(rows)
            yield catalog, rows

    def within(self, shards: NDArray[np.bool_]) -> "Selection":
        """Those of its samples that lie in the shards of a mask."""
        listed = None if self.listed is None else self.listed[np.repeat(shards, self.sizes)]
        return Selection(self.catalog, np.where(shards, self.sizes, 0), listed)

    def narrowed(
        self,
        *,
        split: Names = None,
        tasks: Names = None,
        subset: Subset | None = None,
        where: Where | None = None,
        limit: Mapping[str, int] | None = None,
    ) -> "Selection":
        """Those of its samples that pass every filter given."""
        catalog = self.catalog
        chosen = self
        for kind, names in (("split", split), ("task", tasks)):
            if names is not None:
                wanted = _checked_names(catalog, kind, [names] if isinstance(names, str) else names)
                all_names, shard_names = catalog.labels(kind)
                is_wanted = np.array([name in wanted for name in all_names])
                chosen = chosen.within(is_wanted[shard_names])
        if subset is None and where is None and limit is None:
            return chosen
        rows = chosen.rows
        if subset is not None:
            listed = subset_rows(catalog, subset)
            rows = rows[np.isin(rows, listed)]
        if where is not None:
            rows = rows_where(catalog, rows, where)
        if limit is not None:
            # A set's order differs between processes, so ranks would keep different samples.
            unordered = subset is None or isinstance(subset, set | frozenset)
            if not unordered:
                rows = listed[np.isin(listed, rows)]
            rows = np.sort(_limited(catalog, rows, limit, in_source_order=unordered))
        return Selection.of(catalog, rows)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the shards that hold these samples."""
        return self.catalog.fingerprint_of(self.sizes > 0)

    @cached_property
    def digest(self) -> str:
        """These samples' number and hash. It holds when the dataset moves, or gains others."""
        catalog = self.catalog
        sizes = self.sizes
        digest = hashlib.sha256(self.fingerprint.encode())
        partly_selected = (sizes > 0) & (sizes < np.diff(catalog.shard_starts))
        if partly_selected.any():
            rows_in_shards = self.rows - np.repeat(catalog.shard_starts[:-1], sizes)
            digest.update(sizes[sizes > 0].tobytes())
            digest.update(rows_in_shards.data)
        return f"{len(self)}:{digest.hexdigest()[:16]}"


def select_rows(
    catalog: Catalog,
    rows: Ints | None = None,
    *,
    split: Names = None,
    subset: Subset | None = None,
    where: Where | None = None,
    joined: JoinedColumns | None = None,
) -> Ints:
    """Those of `rows` (default: all) that pass every filter given, in rising order."""
    rows = Selection.of(catalog, rows).narrowed(split=split, subset=subset).rows
    return rows if where is None else rows_where(catalog, rows, where, joined)


def validation_rows(catalog: Catalog, rows: Ints, count: int) -> Ints:
    """The lowest split score of each task, in the tasks' name order, then the rest by score."""
    count = whole_number("count", count, 0)
    ids = catalog.keys.column("id", rows).view("S12")
    by_score = rows[np.lexsort((ids, catalog.keys.column("split_score", rows)))]
    _, firsts = np.unique(catalog.shard_tasks[catalog.shard_of(by_score)], return_index=True)
    return np.concatenate((by_score[firsts], np.delete(by_score, firsts)))[:count]


def _checked_names(catalog: Catalog, kind: str, names: Iterable[str]) -> set[str]:
    """Names of splits or tasks, refused unless the catalog has them."""
    present = set(catalog.names(kind))
    wanted = set(names)
    # Of several real splits, some may be empty.
    allowed = set(SPLITS) if kind == "split" and wanted & present else present
    if unknown := sorted(wanted - allowed):
        raise DatasetError(f"the dataset has no {kind} {unknown[0]!r}: it has {sorted(present)}")
    return wanted


def _limited(catalog: Catalog, rows: Ints, limit: Mapping[str, int], in_source_order: bool) -> Ints:
    """Each named task's first rows: as a subset lists them, or else by source file and row."""
    if not isinstance(limit, Mapping):
        raise UsageError(f"limit is {limit!r}: give one for each task, as {{'Mazes': 100}}")
    _checked_names(catalog, "task", limit)
    tasks = catalog.shard_tasks[catalog.shard_of(rows)]
    dropped = np.zeros(len(rows), np.bool_)
    for task, count in limit.items():
        count = whole_number(f"the limit of {task!r}", count, 0)
        places = np.flatnonzero(tasks == catalog.tasks.index(task))
        if in_source_order:
            keys = catalog.keys
            file_ranks = np.argsort(np.argsort(keys.files))[keys.column("file", rows[places])]
            places = places[np.lexsort((keys.column("row", rows[places]), file_ranks))]
        dropped[places[count:]] = True
    return rows[~dropped]
