"""Which samples the gallery shows: a fixed random choice from each split of each task in turn."""

import random

import numpy as np

from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints
from wds_load.index.selection import Selection
from wds_load.inspect.totals import shard_groups


def gallery_rows(selection: Selection, count: int) -> Ints:
    """A turn starts with one sample of each split, and goes on with one of each task."""
    catalog, rows = selection.catalog, _candidates(selection, count)
    groups = shard_groups(catalog)[catalog.shard_of(rows)]
    (tasks, splits), turns = np.divmod(groups, len(SPLITS)), _equals_before(groups)
    leads_split = _equals_before(turns * len(SPLITS) + splits) == 0
    within_task = _equals_before(turns * len(catalog.tasks) + tasks)
    return rows[np.lexsort((groups, within_task, ~leads_split, turns))[:count]]


def _candidates(selection: Selection, count: int) -> Ints:
    """As many random rows of each group as it could get turns. No index is read for it."""
    groups = shard_groups(selection.catalog)
    sizes = np.bincount(groups, selection.sizes).astype(np.int64)
    turns = next((n for n in range(count) if np.minimum(sizes, n).sum() >= count), count)
    # The groups' samples are numbered one group after another.
    draw, firsts = random.Random(0), np.cumsum(sizes) - sizes
    spans = (range(first, first + size) for first, size in zip(firsts, sizes, strict=True))
    drawn = np.array([n for span in spans for n in draw.sample(span, min(turns, len(span)))])
    shards = np.argsort(groups, kind="stable")
    ends = np.cumsum(selection.sizes[shards])
    which = np.searchsorted(ends, drawn, "right")
    return selection.rows_at(selection.edges[shards[which] + 1] - (ends[which] - drawn))


def _equals_before(values: Ints) -> Ints:
    """For each value, how many before it are equal to it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - np.searchsorted(values[order], values[order])
    return counts
