"""One key of a mixture: its examples planned as a dataset is, read, and made into batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

import numpy as np

from wds_load.batch.batch import Batch
from wds_load.batch.collation import shape_batch
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.items import items_of
from wds_load.order.epoch import Batches, OrderSettings, Planner
from wds_load.order.mixture import Turns, stretches
from wds_load.order.pools import Items, Pool
from wds_load.read.batches import stored_batches
from wds_load.read.fetch import Fetch, fetch_pools
from wds_load.read.stream import read_samples
from wds_load.storage import Transfers
from wds_load.views.stored import unchanged
from wds_load.views.view import Draw, Examples, Mask, uniforms

# How many examples are made to learn how far the bounds are above the true lengths.
_PROBES = 64


def items_for(catalog: Catalog, examples: Examples) -> Items:
    """The examples as the planner sees them. A record's bytes are shared between its examples."""
    items = items_of(catalog, examples.rows, examples.lengths)
    siblings = _siblings(examples.rows)
    return replace(
        items, sizes=((items.sizes + siblings - 1) // siblings).astype(items.sizes.dtype)
    )


@dataclass(frozen=True)
class _ExamplePool(Pool):
    """The records to read for a pool of `examples`: those of the examples that are `fresh`.

    The others share a record with an earlier example, or with the last pool if it is `kept`.
    """

    epoch: int
    examples: Pool
    fresh: Mask
    kept: frozenset[int]


class Feed:
    """It holds no position, so any number of streams may use it."""

    def __init__(
        self, key: str, catalog: Catalog, examples: Examples, items: Items, settings: OrderSettings
    ) -> None:
        self.catalog, self.examples = catalog, examples
        self._key, self._name = key, (settings.seed, key)
        seed = int(uniforms("order", *self._name)[0] * (1 << 32)) + (settings.seed << 32)
        self.planner = Planner(items, replace(settings, seed=seed))
        self._shared = _siblings(examples.rows) > 1

    def endless(self, taken: Sequence[Turns], rank: int, readers: Transfers) -> Iterator[Batch]:
        """A rank's batches after the turns that were taken, through epoch after epoch."""
        places = stretches(self.planner.count, taken, rank)
        planned = ((epoch, self.planner.epoch(epoch).take(mine)) for epoch, mine in places)
        return self.batches(planned, sum(turns.count for turns in taken), readers)

    def batches(
        self, planned: Iterable[tuple[int, Batches]], first_turn: int, readers: Transfers
    ) -> Iterator[Batch]:
        """The planned batches of those epochs, one a turn."""
        held: dict[int, Sample] = {}
        turns = count(first_turn)
        for pool, fetch in fetch_pools(self.catalog, self._pools(planned), readers):
            held = {row: held[row] for row in pool.kept}
            if self.examples.make is unchanged:
                batches = stored_batches(fetch, self.planner)
            else:
                batches = self._viewed(pool, fetch, held, turns)
            for batch in batches:
                batch.key, batch.epoch = self._key, pool.epoch
                batch.geometry = self.catalog.manifest.vision.geometry
                yield batch

    def tokens_per_batch(self) -> float:
        """A batch's mean tokens, without padding. Where lengths are bounds, it reads a few."""
        lengths, rows = self.planner.items.lengths, self.examples.rows
        if self.examples.lengths is None:
            columns = ("tokens", "rejected_tokens")
            total = sum(int(self.catalog.counts.column(name, rows).sum()) for name in columns)
            return total / self.planner.count
        # One record may hold thousands of examples, whose lengths are all but exact.
        numbers = (np.arange(_PROBES) * len(rows)) // _PROBES
        numbers = numbers[~self._shared[numbers]]
        records = read_samples(self.catalog, rows[numbers])
        spare = sum(
            int(lengths[number]) - len(self._make(record, number, i, i % 2 / 2))
            for i, (number, record) in enumerate(zip(numbers.tolist(), records, strict=True))
        )
        return (int(lengths.sum()) - spare * len(rows) / _PROBES) / self.planner.count

    def _viewed(
        self, pool: _ExamplePool, fetch: Fetch, held: dict[int, Sample], turns: Iterator[int]
    ) -> Iterator[Batch]:
        edges = pairwise(pool.examples.bounds.tolist())
        for (first, last), read in zip(edges, fetch.samples(), strict=True):
            records, samples = iter(read), []
            direction = uniforms("turn", *self._name, next(turns))[0]
            for place, number in enumerate(pool.examples.rows[first:last].tolist(), first):
                row = int(self.examples.rows[number])
                record = next(records) if pool.fresh[place] else held[row]
                if self._shared[number]:
                    held[row] = record
                samples.append(self._make(record, number, pool.epoch, direction))
            yield shape_batch(samples, self.planner.settings.limits)

    def _make(self, record: Sample, number: int, epoch: int, direction: float) -> Sample:
        caption, dropout, wording, form = uniforms(*self._name, epoch, number)
        return self.examples.make(record, number, Draw(caption, dropout, wording, form, direction))

    def _pools(self, planned: Iterable[tuple[int, Batches]]) -> Iterator[_ExamplePool]:
        """A record with many examples is read for the first, and held while pools still need it."""
        before: set[int] = set()
        for epoch, batches in planned:
            for pool in batches.pools():
                rows, fresh, seen = self.examples.rows[pool.rows], ~self._shared[pool.rows], set()
                for place in np.flatnonzero(~fresh).tolist():
                    row = int(rows[place])
                    fresh[place] = row not in seen and row not in before
                    seen.add(row)
                # A pool to read cannot be empty.
                fresh[0] |= not fresh.any()
                bounds = np.searchsorted(np.flatnonzero(fresh), pool.bounds)
                yield _ExamplePool(
                    rows[fresh], bounds, epoch, pool, fresh, frozenset(seen & before)
                )
                before = seen


def _siblings(rows: Ints) -> Ints:
    """For each example, how many its record has."""
    counts = np.diff(np.flatnonzero(np.diff(rows, prepend=-1, append=-1)))
    return np.repeat(counts, counts)
