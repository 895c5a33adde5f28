"""One key's examples: planned as a dataset is, read forward, and made a batch at a time."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.order.epoch import Batches, OrderSettings, Planner
from wds_load.order.mixture import Turns, stretches
from wds_load.order.pools import Items
from wds_load.read.fetch import Fetch, Window
from wds_load.read.schedule import items_of, windows_of
from wds_load.read.stream import read_batches, read_samples
from wds_load.views.view import Draw, Examples, Mask, uniforms

# How many examples are made to learn how far the bounds are above the true lengths.
_PROBES = 64


def items_for(catalog: Catalog, examples: Examples) -> Items:
    """A record's bytes are shared between its examples."""
    items = items_of(catalog, examples.rows, examples.lengths)
    siblings = _siblings(examples.rows)
    return replace(
        items, sizes=((items.sizes + siblings - 1) // siblings).astype(items.sizes.dtype)
    )


@dataclass(frozen=True)
class _Pool:
    """Batches of example numbers, those whose record is read, and rows `kept` from the last."""

    epoch: int
    numbers: Window
    fresh: Mask
    kept: frozenset[int]


class Feed:
    """Holds no thread and no place: each of its streams has its own."""

    def __init__(
        self, key: str, catalog: Catalog, examples: Examples, items: Items, settings: OrderSettings
    ) -> None:
        self.catalog, self.examples, self._name = catalog, examples, (settings.seed, key)
        seed = int(uniforms("order", *self._name)[0] * (1 << 32)) + (settings.seed << 32)
        self.planner = Planner(items, replace(settings, seed=seed))
        self._shared = _siblings(examples.rows) > 1

    def endless(
        self, taken: Sequence[Turns], rank: int
    ) -> Generator[tuple[int, list[Sample]], None, None]:
        """A rank's batches from there on, each with its epoch."""
        places = stretches(self.planner.count, taken, rank)
        planned = ((epoch, self.planner.epoch(epoch).take(mine)) for epoch, mine in places)
        return self.stream(planned, sum(turns.count for turns in taken))

    def stream(
        self, planned: Iterable[tuple[int, Batches]], turn: int = 0
    ) -> Generator[tuple[int, list[Sample]], None, None]:
        """Those batches of those epochs, one a turn. Closing the generator stops the threads."""
        rows, requested = self.examples.rows, deque[_Pool]()

        def windows() -> Iterator[Window]:
            for pool in self._pools(planned):
                requested.append(pool)
                numbers, fresh = pool.numbers, np.flatnonzero(pool.fresh)
                yield Window(rows[numbers.rows[fresh]], np.searchsorted(fresh, numbers.bounds))

        held: dict[int, Sample] = {}
        with closing(read_batches(self.catalog, windows(), Fetch.samples)) as reader:
            for opening in reader:
                pool, read = requested.popleft(), chain([opening], reader)
                held = {row: held[row] for row in pool.kept}
                for first, last in pairwise(pool.numbers.bounds.tolist()):
                    records, batch = iter(next(read)), []
                    direction = uniforms("turn", *self._name, turn)[0]
                    for place, number in enumerate(pool.numbers.rows[first:last].tolist(), first):
                        row = int(rows[number])
                        record = next(records) if pool.fresh[place] else held[row]
                        if self._shared[number]:
                            held[row] = record
                        batch.append(self._make(record, number, pool.epoch, direction))
                    yield pool.epoch, batch
                    turn += 1

    def tokens_per_batch(self) -> float:
        """The mean, without padding. Where lengths are bounds, some examples are read to see."""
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

    def _make(self, record: Sample, number: int, epoch: int, direction: float) -> Sample:
        caption, dropout, wording, form = uniforms(*self._name, epoch, number)
        return self.examples.make(record, number, Draw(caption, dropout, wording, form, direction))

    def _pools(self, planned: Iterable[tuple[int, Batches]]) -> Iterator[_Pool]:
        """A record with many examples is read for the first, and held while pools still need it."""
        before: set[int] = set()
        everything = np.arange(len(self.examples.rows))
        for epoch, batches in planned:
            for numbers in windows_of(batches, everything):
                fresh, seen = ~self._shared[numbers.rows], set()
                for place in np.flatnonzero(~fresh).tolist():
                    row = int(self.examples.rows[numbers.rows[place]])
                    fresh[place] = row not in seen and row not in before
                    seen.add(row)
                # A window of the reader cannot be empty.
                fresh[0] |= not fresh.any()
                yield _Pool(epoch, numbers, fresh, frozenset(seen & before))
                before = seen


def _siblings(rows: Ints) -> Ints:
    """For each example, how many its record has."""
    counts = np.diff(np.flatnonzero(np.diff(rows, prepend=-1, append=-1)))
    return np.repeat(counts, counts)
