"""A pool's stored samples as batches."""

from collections.abc import Iterator

from wds_load.batch.batch import Batch, batches_of
from wds_load.batch.collation import shape_batch
from wds_load.order.epoch import Planner
from wds_load.read.fetch import Fetch


def stored_batches(fetch: Fetch, planner: Planner) -> Iterator[Batch]:
    """Records are decoded only for preference pairs, and for another writer's shards."""
    limits = planner.settings.limits
    for group in fetch.groups:
        if planner.items.sides == 1 and (bundle := fetch.bundle(group)):
            yield from batches_of(bundle, limits)
        else:
            yield from (shape_batch(samples, limits) for samples in fetch.samples([group]))
