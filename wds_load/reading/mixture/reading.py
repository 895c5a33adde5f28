"""A feed's planned batches read and made, a pool at a time and one pool ahead."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from wds_load.batch.batch import Batch
from wds_load.format.sample import Sample
from wds_load.reading.batches import batch_without_lost, stored_batches
from wds_load.reading.fetch import NO_BUFFER, Fetch
from wds_load.reading.mixture.feed import Feed
from wds_load.sampling.batch_list import Batches
from wds_load.sampling.pools import Pool
from wds_load.storage import Transfers
from wds_load.views.stored import unchanged
from wds_load.views.view import Mask, Wanted, uniforms


class Mark(NamedTuple):
    """When a batch is taken. A `filler` only keeps its rank in step. `cost` is its `step_cost`."""

    epoch: int
    turn: int
    filler: bool = False
    cost: tuple[float, float] | None = None


class Load(NamedTuple):
    """Batches that are being read. The next load is begun once `quiet` of them have been made."""

    batches: Iterator[Batch]
    quiet: int = 0


def read_ahead(loads: Iterator[Load]) -> Iterator[Batch]:
    load = next(loads, None)
    while load:
        batches = load.batches
        yield from islice(batches, load.quiet)
        load = next(loads, None)
        yield from batches


class Reading:
    """One stream's way through a feed. Pools must be used in the order in which they are begun.

    A record with many examples is read for the first, and held while the next pool needs it too.
    """

    def __init__(self, feed: Feed, readers: Transfers) -> None:
        self.feed, self._readers = feed, readers
        self._held: dict[int, Sample | str] = {}
        self._before: set[int] = set()
        self._buffers = NO_BUFFER, NO_BUFFER

    def loads(self, batches: Batches, marks: Iterator[Mark]) -> Iterator[Load]:
        """A rank's batches of one epoch, in two buffers that take turns."""
        left = len(batches)
        for pool in batches.pools():
            left -= (size := len(pool.bounds) - 1)
            made, buffer = self.begin(pool, islice(marks, size), self._buffers[0])
            self._buffers = self._buffers[1], buffer
            # The loop may stop with this epoch, so the next is requested only near its end.
            yield Load(made, 0 if left else size * 3 // 4)

    def begin(
        self, pool: Pool, marks: Iterable[Mark], spare: memoryview = NO_BUFFER
    ) -> tuple[Iterator[Batch], memoryview]:
        """Request a pool of examples now. Returns its batches, and the buffer that they are in."""
        feed = self.feed
        rows, fresh, seen = feed.examples.rows[pool.rows], ~feed.shared[pool.rows], set()
        for place in np.flatnonzero(~fresh).tolist():
            row = int(rows[place])
            fresh[place] = row not in seen and row not in self._before
            seen.add(row)
        # A pool to read cannot be empty.
        fresh[0] |= not fresh.any()
        records = Pool(rows[fresh], np.searchsorted(np.flatnonzero(fresh), pool.bounds))
        fetch = Fetch(feed.catalog, records, self._readers, spare, feed.damage)
        kept, self._before = seen & self._before, seen
        return self._batches(pool, marks, fetch, fresh, kept), fetch.ranges.buffer

    def _batches(
        self, pool: Pool, marks: Iterable[Mark], fetch: Fetch, fresh: Mask, kept: set[int]
    ) -> Iterator[Batch]:
        feed, marks = self.feed, list(marks)
        self._held = {row: self._held[row] for row in kept}
        if feed.examples.make is unchanged:
            limits = feed.planner.settings.limits
            batches = stored_batches(fetch, limits, feed.items.sides, feed.stand_in)
        else:
            batches = self._viewed(pool, marks, fetch, fresh)
        geometry = feed.catalog.manifest.vision.geometry
        for batch, mark in zip(batches, marks, strict=True):
            batch.key, batch.geometry = feed.key, geometry
            batch.epoch, batch.step_cost = mark.epoch, mark.cost
            batch.repeated |= mark.filler
            yield batch

    def _viewed(self, pool: Pool, marks: list[Mark], fetch: Fetch, fresh: Mask) -> Iterator[Batch]:
        feed, edges = self.feed, pairwise(pool.bounds.tolist())
        for (first, last), mark, read in zip(edges, marks, fetch.samples(), strict=True):
            records, wanted, lost = iter(read), list[Wanted](), list[str]()
            luck = mark.epoch, uniforms("turn", *feed.name, mark.turn)[0]
            for place, number in enumerate(pool.rows[first:last].tolist(), first):
                row = int(feed.examples.rows[number])
                record = next(records) if fresh[place] else self._held[row]
                if feed.shared[number]:
                    self._held[row] = record
                if isinstance(record, str):
                    lost.append(record)
                else:
                    wanted.append(feed.draw(record, number, *luck))
            stand_in = partial(feed.stand_in, *luck)
            made: list[Sample | str] = [*feed.examples.make(wanted), *lost]
            batch = batch_without_lost(made, feed.planner.settings.limits, stand_in)
            yield batch._read_from(fetch.dataset)
