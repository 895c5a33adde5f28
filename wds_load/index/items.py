"""A catalog's samples as the planner sees them: lengths, bytes, and the runs that shards hold."""

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, UsageError
from wds_load.format import tar
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.sampling.epoch import CostFunction
from wds_load.sampling.pools import Items

NO_SAMPLES = "no sample is left to load: check split, tasks, subset, where and limit"
_COST_COLUMNS = (
    "tokens",
    "rejected_tokens",
    "positions",
    "images",
    "text_targets",
    "visual_targets",
)


def items_of(
    catalog: Catalog, rows: Ints, lengths: Ints | None = None, cost: CostFunction | None = None
) -> Items:
    """Those rows, in rising order, as the planner's items. `lengths` replace the stored ones."""
    if not len(rows):
        raise DatasetError(NO_SAMPLES)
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
    costs = costs_of(catalog, rows, cost) if cost else None
    return Items(lengths, sizes, runs, catalog.shard_tasks[filled], 2 if pairs else 1, costs)


def costs_of(catalog: Catalog, rows: Ints, cost: CostFunction) -> NDArray[np.float32]:
    """What a user's `balance` function makes of those rows' counts."""
    costs = np.asarray(
        cost({name: catalog.counts.column(name, rows) for name in _COST_COLUMNS}), np.float32
    )
    if costs.shape != rows.shape or not (np.isfinite(costs) & (costs >= 0)).all():
        shown = np.array2string(costs, threshold=6)
        raise UsageError(
            f"balance gave {shown}, of shape {costs.shape}, for {len(rows)} samples: it must "
            f"give each a finite cost of 0 or more, from the arrays {', '.join(_COST_COLUMNS)}"
        )
    return costs
