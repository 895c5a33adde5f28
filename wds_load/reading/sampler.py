"""Which batches each rank takes in any epoch, on one world size and accumulation.

An epoch is its eras, end to end; most datasets have one. Only each era's number of batches is known
in advance. Its counts are read, and its batches planned, when it is near.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wds_load.errors import DatasetError, StateError, UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.items import NO_SAMPLES, items_of
from wds_load.index.selection import Selection
from wds_load.sampling.balance import Costs, batch_costs
from wds_load.sampling.epoch import CostFunction, OrderSettings, Planner
from wds_load.sampling.eras import Era, cut_eras, whole_era
from wds_load.sampling.pools import Items, generator, shuffled
from wds_load.sampling.position import Position
from wds_load.sampling.ranks import Division, OverrunError, Phase, cell_count, divide_after

# Part of the order. Above this, one era's batches are counted and the others' estimated from it.
COUNTED_SAMPLES = 100_000_000
_ESTIMATE_MARGIN = 1.015

# An epoch, an era's turn in it, and the phases that have taken from that era.
_Key = tuple[int, int, tuple[Phase, ...]]


@dataclass(frozen=True)
class EraPlan:
    """Item `i` is row `rows[i]` of `catalog`. Totals are by update, and costs by step."""

    catalog: Catalog
    rows: Ints
    items: Items
    division: Division
    text_totals: Ints
    visual_totals: Ints
    step_costs: tuple[Costs, Costs]


class Sampler:
    """It keeps the latest two plans, since making one takes long. Any thread may ask for one."""

    def __init__(
        self,
        selection: Selection,
        settings: OrderSettings,
        world_size: int,
        accumulate: int,
        tail: str,
        cost: CostFunction | None = None,
    ) -> None:
        if not len(selection):
            raise DatasetError(NO_SAMPLES)
        self.selection, self.settings, self._cost = selection, settings, cost
        self.world_size, self.accumulate, self.tail = world_size, accumulate, tail
        catalog, seed = selection.catalog, settings.seed if settings.shuffle else None
        self._eras = [whole_era(selection.sizes)]
        if settings.version > 1:
            self._eras = cut_eras(selection.sizes, catalog.shard_tasks, catalog.piece_shards, seed)
        self._plans: dict[_Key, EraPlan] = {}
        self._resumed_steps: dict[_Key, int] = {}
        self.batch_counts = self._count_batches()
        update = world_size * accumulate
        self._steps = (
            np.array([cell_count(n, update, tail) for n in self.batch_counts]) // world_size
        )
        #: The steps of an epoch in which the world size and accumulation do not change.
        self.epoch_steps = int(self._steps.sum())

    def plan(self, position: Position) -> EraPlan:
        """That position's era among the ranks, less the batches of earlier phases."""
        key, plans = (position.epoch, position.era, position.past), self._plans
        if (plan := plans.get(key)) is None:
            self._plans = dict([*plans.items()][-1:])
            del plans
            plan = self._make_plan(*key)
            self._plans = self._plans | {key: plan}
        return plan

    def plans(self, epoch: int) -> Iterator[EraPlan]:
        return (self.plan(Position(epoch, era=turn)) for turn in range(len(self._eras)))

    def steps(self, position: Position) -> int:
        """The steps from where that position counts to its epoch's end, taken or not."""
        if not position.past and not position.era:
            return self.epoch_steps
        return int(self._era_steps(position).sum())

    def in_its_era(self, position: Position) -> Position:
        """The same place, counted from the start of the era that holds it, or of the last."""
        if len(self._eras) == 1:
            return position
        ends = np.cumsum(self._era_steps(position))[:-1]
        if not (passed := int(ends.searchsorted(position.steps, "right"))):
            return position
        gone = int(ends[passed - 1])
        earlier, era = position.steps_before + gone, position.era + passed
        return position._replace(past=(), steps=position.steps - gone, era=era, earlier=earlier)

    def sample_ids(self, start: Position, update: int) -> list[str]:
        """The samples of that update, counted from the start of an epoch."""
        if update >= (updates := self.epoch_steps // self.accumulate):
            raise UsageError(f"update is {update}, and an epoch has only {updates}")
        position = self.in_its_era(start.after(update * self.accumulate))
        plan, steps = self.plan(position), slice(position.steps, position.steps + self.accumulate)
        cells = plan.division.grid[:, steps][~plan.division.repeated[:, steps]]
        rows = plan.rows[plan.division.batches.take(cells).members()]
        return plan.catalog.keys_of(rows).sample_ids()

    def check(self, position: Position) -> None:
        """Refuse a saved position that lies beyond its epoch."""
        try:
            if position.era < len(self._eras) and position.steps <= self.steps(position):
                return
        except OverrunError:
            pass
        raise StateError("the saved state is damaged: it counts more steps than an epoch has")

    def _era_steps(self, position: Position) -> Ints:
        """The steps of that position's era, and of each later one."""
        steps: Ints = self._steps[self._turns(position.epoch)[position.era :]]
        if position.past:
            key, known = (position.epoch, position.era, position.past), self._resumed_steps
            if key not in known:
                self._resumed_steps = known = {key: self.plan(position).division.steps}
            steps[0] = known[key]
        return steps

    def _turns(self, epoch: int) -> Ints:
        """The eras in that epoch's order."""
        if len(self._eras) == 1 or not self.settings.shuffle:
            return np.arange(len(self._eras))
        return shuffled(len(self._eras), generator("turns", self.settings.seed, epoch))

    def _make_plan(self, epoch: int, turn: int, past: tuple[Phase, ...]) -> EraPlan:
        era, settings = int(self._turns(epoch)[turn]), self.settings
        catalog, rows, planner = (
            self._read(era, self.batch_counts[era]) if len(self._eras) > 1 else self._only
        )
        ranks = (
            (slots, 1) if (slots := settings.global_batches) else (self.world_size, self.accumulate)
        )
        key = (settings.seed, epoch, turn) if turn else (settings.seed, epoch)
        division = divide_after(planner.epoch(epoch), past, *ranks, self.tail, key, planner.costs)
        division = division.shared_by(self.world_size)
        text, visual = (
            division.update_totals(catalog.counts.column(name, rows), self.accumulate)
            for name in ("text_targets", "visual_targets")
        )
        costs = division.step_costs(*batch_costs(division.batches, planner.items, settings.limits))
        return EraPlan(catalog, rows, planner.items, division, text, visual, costs)

    @cached_property
    def _only(self) -> tuple[Catalog, Ints, Planner]:
        return self._read(0)

    def _read(self, era: int, count: int | None = None) -> tuple[Catalog, Ints, Planner]:
        catalog, rows = self.selection.part(*self._eras[era][:2])
        catalog.counts.load(rows)
        items = items_of(catalog, rows, cost=self._cost)
        return catalog, rows, Planner(items, self.settings, era, count)

    def _count_batches(self) -> list[int]:
        eras, limits, selection = self._eras, self.settings.limits, self.selection
        if len(eras) == 1:
            return [self._only[2].count]
        if limits.batch_size and not limits.token_budget:
            return [-(-era.samples // limits.batch_size) for era in eras]
        # The manifest has the tokens of whole shards only.
        if len(selection) <= COUNTED_SAMPLES or selection.listed is not None:
            return [self._read(era)[2].count for era in range(len(eras))]
        means = selection.catalog.shard_tokens / np.diff(selection.catalog.shard_starts)
        shares = np.clip(means / (limits.token_budget or 1), 1 / (limits.batch_size or math.inf), 1)

        def room(era: Era) -> float:
            """The batches that its samples would fill if no room were ever left."""
            return math.fsum(shares[era.shards] * (era.ends - era.starts))

        scale = _ESTIMATE_MARGIN * self._read(0)[2].count / room(eras[0])
        return [min(era.samples, math.ceil(scale * room(era))) for era in eras]
