"""One key of a mixture: its examples, planned as a dataset's samples are."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from wds_load.format.lazy import cached_property
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.items import items_of
from wds_load.index.selection import Selection
from wds_load.reading.damage import Damage
from wds_load.reading.fetch import NO_BUFFER, Fetch
from wds_load.reading.prefetch import first_sound
from wds_load.reading.ranges import reader_threads
from wds_load.sampling.balance import Costs, balanced, batch_costs
from wds_load.sampling.batch_list import Batches
from wds_load.sampling.epoch import CostFunction, OrderSettings, Planner
from wds_load.sampling.mixture.places import Edition, Place, dealing
from wds_load.sampling.pools import Items, Pool
from wds_load.views.view import Draw, Examples, Wanted, uniforms

# How many examples are made to learn how far the bounds are above the true lengths.
_PROBES = 64


class Stock(NamedTuple):
    """A key's examples, and the same as the planner sees them."""

    key: str
    catalog: Catalog
    damage: Damage
    examples: Examples
    items: Items


class Dealt(NamedTuple):
    """An epoch's batches, their costs, and the `grid` in which a run deals them."""

    batches: Batches
    useful: Costs
    padded: Costs
    grid: Ints


def items_for(catalog: Catalog, examples: Examples, cost: CostFunction | None) -> Items:
    """The examples as the planner sees them. Those of one record share its bytes and its cost."""
    items, siblings = items_of(catalog, examples.rows, examples.lengths, cost), _siblings(examples)
    sizes = ((items.sizes + siblings - 1) // siblings).astype(items.sizes.dtype)
    costs = None if items.costs is None else (items.costs / siblings).astype(np.float32)
    return replace(items, sizes=sizes, costs=costs)


class Feed:
    """A key's examples and their planner. It holds no position, so streams may share it."""

    def __init__(self, stock: Stock, settings: OrderSettings) -> None:
        self.key, self.catalog, self.damage, self.examples, self.items = stock
        self.name = settings.seed, self.key
        seed = int(uniforms("order", *self.name)[0] * (1 << 32)) + (settings.seed << 32)
        self.planner = Planner(self.items, replace(settings, seed=seed))
        #: Which examples have a record in common with others.
        self.shared = _siblings(self.examples) > 1

    @cached_property
    def samples(self) -> str:
        """Names its records, and a user's costs for them, which decide the order too."""
        rows, costs = self.examples.rows, self.items.costs
        digest = Selection.of(self.catalog, rows[np.diff(rows, prepend=-1) > 0]).digest
        return digest if costs is None else f"{digest}:{hashlib.sha256(costs.data).hexdigest()[:8]}"

    @property
    def edition(self) -> Edition:
        settings, extent = self.planner.settings, self.catalog.extent
        return Edition(
            self.samples, extent, settings.version, settings.pool_bytes, self.planner.count
        )

    def deal(self, place: Place, rank: int | None) -> Dealt:
        """The epoch that `place` lies in. `rank` is as for `dealing`."""
        settings, batches = self.planner.settings, self.planner.epoch(place.epoch)
        useful, padded = batch_costs(batches, self.items, settings.limits)
        # The mixture's own seed, so that all keys have their dear batches in the same rotations.
        costs, seed = padded if settings.balance else None, self.name[0]
        arrange = partial(balanced, batches, costs=costs, key=seed)
        return Dealt(batches, useful, padded, dealing(place, rank, arrange))

    def draw(self, record: Sample, number: int, epoch: int, direction: float) -> Wanted:
        caption, dropout, wording, form = uniforms(*self.name, epoch, number)
        return Wanted(record, number, Draw(caption, dropout, wording, form, direction))

    def make(self, record: Sample, number: int, epoch: int, direction: float) -> Sample:
        return self.examples.make([self.draw(record, number, epoch, direction)])[0]

    def stand_in(self, epoch: int = 0, direction: float = 0) -> Sample:
        """An example for a batch that has lost all of its own."""
        number, record = first_sound(self.catalog, self.examples.rows, self.damage)
        return self.make(record, number, epoch, direction)

    @cached_property
    def batch_tokens(self) -> float:
        """A batch's mean tokens, without padding. Where lengths are bounds, it reads a few."""
        lengths, rows = self.items.lengths, self.examples.rows
        if self.examples.lengths is None:
            columns = ("tokens", "rejected_tokens")
            total = sum(int(self.catalog.counts.column(name, rows).sum()) for name in columns)
            return total / self.planner.count
        # One record may hold thousands of examples, whose lengths are all but exact.
        numbers = (np.arange(_PROBES) * len(rows)) // _PROBES
        numbers = numbers[~self.shared[numbers]]
        spare = sum(
            int(lengths[number]) - len(self.make(record, number, i, i % 2 / 2))
            for i, (number, record) in enumerate(self._probe(numbers))
            if not isinstance(record, str)
        )
        return (int(lengths.sum()) - spare * len(rows) / _PROBES) / self.planner.count

    def _probe(self, numbers: Ints) -> Iterable[tuple[int, Sample | str]]:
        """Read those examples' records, even ones in `skip=`, which must not move the shares."""
        if not len(numbers):
            return []
        damage = self.damage
        damage = replace(damage, skip=frozenset(), on_damage="skip") if damage.skip else damage
        pool = Pool(self.examples.rows[numbers], np.array([0, len(numbers)]))
        with reader_threads([self.catalog]) as readers:
            (records,) = Fetch(self.catalog, pool, readers, NO_BUFFER, damage).samples()
        return zip(numbers.tolist(), records, strict=True)


def _siblings(examples: Examples) -> Ints:
    """For each example, how many its record has."""
    counts = np.diff(np.flatnonzero(np.diff(examples.rows, prepend=-1, append=-1)))
    return np.repeat(counts, counts)
