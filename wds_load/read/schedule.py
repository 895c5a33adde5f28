"""Between a catalog and the planner: rows to items, and a rank's batches to windows."""

from collections.abc import Iterator

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.order.epoch import Batches
from wds_load.order.pools import Items, concatenated_ranges
from wds_load.read.fetch import Window


def items_of(catalog: Catalog, rows: Ints, lengths: Ints | None = None) -> Items:
    """Rows in rising order, as the planner sees them. `lengths` replace their stored ones."""
    if not len(rows):
        raise DatasetError("no sample is left to load: check split, tasks, subset and limit")
    pairs = 0
    if lengths is None:
        lengths = catalog.counts.column("rejected_tokens", rows)
        pairs = int(np.count_nonzero(lengths))
        np.maximum(lengths, catalog.counts.column("tokens", rows), out=lengths)
    if 0 < pairs < len(rows):
        raise DatasetError(
            f"{pairs} of the {len(rows)} samples are preference pairs, which cannot share batches "
            "with the others: choose one kind with tasks= or subset="
        )
    edges = np.searchsorted(rows, catalog.shard_starts)
    filled = np.diff(edges) > 0
    runs = np.append(edges[:-1][filled], len(rows))
    # The narrower type saves a tenth of a large plan's memory. Sizes only balance the pools.
    lengths = lengths.astype(np.int32)
    sizes = tar.member_bytes(catalog.counts.column("size", rows))
    sizes = sizes.clip(None, (1 << 31) - 1, sizes).astype(np.int32)
    return Items(lengths, sizes, runs, catalog.shard_tasks[filled], 2 if pairs else 1)


def windows_of(batches: Batches, rows: Ints) -> Iterator[Window]:
    """Those batches, a pool at a time. `rows` gives each item's row in the catalog."""
    pools = np.searchsorted(batches.pool_ends, batches.starts, "right")
    for run in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(pools)) + 1):
        if len(run):
            starts, ends = batches.starts[run], batches.ends[run]
            items = batches.order[concatenated_ranges(starts, ends)]
            yield Window(rows[items], np.append(0, np.cumsum(ends - starts)))
