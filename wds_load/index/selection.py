"""Which of a catalog's samples are meant: splits, tasks, a subset and limits."""

from collections.abc import Iterable, Mapping

import numpy as np

from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.subset import Subset, subset_rows
from wds_load.order.limits import whole_number

Names = str | Iterable[str] | None


def select_rows(
    catalog: Catalog,
    rows: Ints | None = None,
    *,
    split: Names = None,
    tasks: Names = None,
    subset: Subset | None = None,
    limit: Mapping[str, int] | None = None,
) -> Ints:
    """Those of `rows` (default: all) that pass every filter given, in rising order."""
    kept = np.ones(len(catalog.shards), np.bool_)
    for kind, names in (("split", split), ("task", tasks)):
        if names is not None:
            wanted = _known(catalog, kind, [names] if isinstance(names, str) else names)
            kept &= np.array([getattr(shard, kind) in wanted for shard in catalog.shards], np.bool_)
    mask = np.repeat(kept, np.diff(catalog.shard_starts))
    if subset is not None:
        listed = subset_rows(catalog, subset)
        rows = listed if rows is None else listed[np.isin(listed, rows)]
    chosen = np.flatnonzero(mask) if rows is None else rows[mask[rows]]
    if limit is not None:
        # A set's order differs between processes, so ranks would keep different samples.
        unordered = subset is None or isinstance(subset, set | frozenset)
        chosen = _limited(catalog, np.sort(chosen) if unordered else chosen, limit, unordered)
    return chosen if rows is None else np.sort(chosen)


def validation_rows(catalog: Catalog, rows: Ints, count: int) -> Ints:
    """The lowest split score of each task, in the tasks' name order, then the rest by score."""
    count = whole_number("count", count, 0)
    ids = catalog.keys.column("id", rows).view("S12")
    by_score = rows[np.lexsort((ids, catalog.keys.column("split_score", rows)))]
    _, firsts = np.unique(catalog.shard_tasks[catalog.shard_of(by_score)], return_index=True)
    return np.concatenate((by_score[firsts], np.delete(by_score, firsts)))[:count]


def _known(catalog: Catalog, kind: str, names: Iterable[str]) -> set[str]:
    present, wanted = {getattr(shard, kind) for shard in catalog.shards}, set(names)
    # Of several real splits, some may be empty.
    allowed = set(SPLITS) if kind == "split" and wanted & present else present
    if unknown := sorted(wanted - allowed):
        raise DatasetError(f"the dataset has no {kind} {unknown[0]!r}: it has {sorted(present)}")
    return wanted


def _limited(catalog: Catalog, rows: Ints, limit: Mapping[str, int], in_source_order: bool) -> Ints:
    """Each named task's first rows: as a subset lists them, or else by source file and row."""
    if not isinstance(limit, Mapping):
        raise UsageError(f"limit is {limit!r}: give one for each task, as {{'Mazes': 100}}")
    _known(catalog, "task", limit)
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
