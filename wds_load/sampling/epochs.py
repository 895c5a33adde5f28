"""The `Loader`'s sampler: one source, an epoch at a time, in equal steps on all ranks.

An epoch is its partitions, end to end. Only each partition's number of batches is known in advance.
Its index is read, and its batches are planned, when it is near.

An epoch ends as it began. So a state that was saved before an append, or under another version of
the order, brings back that *snapshot* until its epoch is over.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from wds_load.errors import DatasetError, StateError, UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.sampling.batching import Costs, generator, permutation
from wds_load.sampling.ranks import (
    TAILS,
    Assignment,
    OverrunError,
    ResumeSegment,
    UpdateShape,
    assign,
    read_segments,
    steps_for,
    write_segments,
)
from wds_load.sampling.shuffle import ShuffleRule
from wds_load.sampling.source import (
    NO_SAMPLES,
    Fetch,
    IndexTotals,
    Partition,
    Recent,
    Source,
    Step,
    Window,
    may_be_estimated,
    with_read_ahead,
)
from wds_load.sampling.state import EpochProgress, State, damaged
from wds_load.storage import CancellableExecutor

# Fewer samples are planned in less time than a training step takes.
PLANNED_AHEAD_SAMPLES = 100_000


class DatasetSnapshot(NamedTuple):
    """An earlier rule of the order, or earlier numbers of shards, under which an epoch began."""

    rule: ShuffleRule
    shard_counts: tuple[int, ...]


class History(NamedTuple):
    """What a loaded state says of earlier epochs, for `samples_at`.

    Nothing is known before `first_known`. From there to `first_present` they were of `snapshot`.
    """

    first_known: int = 0
    first_present: int = 0
    snapshot: DatasetSnapshot | None = None
    resized_epoch: int | None = None


class EpochPosition(NamedTuple):
    """`steps` into an epoch, after some `segments` on another world size or accumulation.

    Both count from the start of the epoch's `partition`-th partition, which came after
    `earlier_steps`. `snapshot` is `None` for today's samples and order.
    """

    steps: int = 0
    epoch: int = 0
    segments: tuple[ResumeSegment, ...] = ()
    partition: int = 0
    earlier_steps: int = 0
    snapshot: DatasetSnapshot | None = None
    history: History = History()

    @property
    def step(self) -> int:
        """All the steps that were taken in its epoch."""
        return self.earlier_steps + sum(segment.steps for segment in self.segments) + self.steps

    def after(self, steps: int) -> "EpochPosition":
        return EpochPosition(self.steps + steps, *self[1:])

    def start_of(self, epoch: int) -> "EpochPosition":
        return EpochPosition(epoch=epoch, history=self.history)


@dataclass(frozen=True)
class PartitionPlan:
    """One partition's batches among the ranks. Totals are by update, and costs by step."""

    source: Source
    partition: Partition
    assignment: Assignment
    text_totals: Ints
    visual_totals: Ints
    step_costs: tuple[Costs, Costs]


class EpochSampler:
    """The steps of any rank from any position, on one world size and accumulation."""

    def __init__(self, source: Source, shape: UpdateShape, tail: str) -> None:
        if tail not in TAILS:
            raise UsageError(f"tail is {tail!r}: choose from {', '.join(TAILS)}")
        if not len(source.selection):
            raise DatasetError(NO_SAMPLES)
        self.source = source
        self.shape = shape
        self.tail = tail
        self.start = EpochPosition()
        self.knows_totals = True
        self._sources: dict[DatasetSnapshot | None, Source] = {None: source}
        self._plans = Recent[PartitionPlan](2)
        self._resumed_steps = Recent[int](1)
        self._settings = Recent[dict[str, Any]](2)
        #: The steps of an epoch of today's samples, in which the shape does not change.
        self.epoch_steps = self._steps_left(self.start)

    @property
    def sources(self) -> list[Source]:
        return [self.source]

    def steps(self, position: EpochPosition, rank: int, stride: int = 1) -> Iterator[Step]:
        """Every `stride`-th step of that rank, from the position to its epoch's end."""
        planned: Future[PartitionPlan] | None = None
        while position.steps < self._steps_left(position):
            position = self._in_its_partition(position)
            plan = planned.result() if planned else self.plan(position)
            planned = None
            numbers = range(position.steps, plan.assignment.steps, stride)
            following = position.after(len(numbers) * stride)
            is_large = len(plan.partition.rows) > PLANNED_AHEAD_SAMPLES
            halfway = len(numbers) // 2 if is_large else None
            windows = self._windows(plan, position, rank, numbers)
            for taken, step in enumerate(with_read_ahead(windows)):
                yield step
                if taken == halfway:
                    planned = self._plan_ahead(following)
            position = following

    def plan(self, position: EpochPosition) -> PartitionPlan:
        """That position's partition among the ranks, less the batches of earlier segments."""
        return self._plans.get(_plan_key(position), lambda: self._make_plan(position))

    def plans(self, epoch: int) -> Iterator[PartitionPlan]:
        for partition in range(len(self.source.partitions)):
            yield self.plan(EpochPosition(epoch=epoch, partition=partition))

    def length(self, position: EpochPosition) -> int:
        """The steps of that position's whole epoch, those before a resume included."""
        return position.step - position.steps + self._steps_left(position)

    def is_end(self, position: EpochPosition) -> bool:
        return position.step > 0 and position.steps >= self._steps_left(position)

    def following(self, position: EpochPosition) -> EpochPosition:
        return position.start_of(position.epoch + 1)

    def steps_into_update(self, position: EpochPosition) -> int:
        return position.steps % self.shape.accumulate

    def has_usual_length(self, position: EpochPosition) -> bool:
        """Whether its epoch is sure to have as many steps as the later ones."""
        return not self._is_resized(position) and self.length(position) == self.epoch_steps

    def sample_ids(self, current: EpochPosition, epoch: int, update: int) -> list[str]:
        """The samples of an update on all ranks, as a run at `current` took them or is going to."""
        history = current.history
        if epoch == current.epoch:
            snapshot, resized = current.snapshot, self._is_resized(current)
        elif epoch >= history.first_known:
            snapshot = history.snapshot if epoch < history.first_present else None
            resized = epoch == history.resized_epoch
        else:
            raise UsageError(
                f"epoch {epoch} came before an append or a change of the order, and the loaded "
                f"state knows only the epochs from {history.first_known} on: load a state that "
                f"was saved in epoch {epoch}"
            )
        if resized:
            raise UsageError(
                f"epoch {epoch} was resumed on another world size or accumulation, which changed "
                "its updates: they stay the same only in an epoch begun with global_batches"
            )
        start = EpochPosition(epoch=epoch, snapshot=snapshot)
        accumulate = self.shape.accumulate
        updates = self.length(start) // accumulate
        if update >= updates:
            raise UsageError(f"update is {update}, and an epoch has only {updates}")
        position = self._in_its_partition(start.after(update * accumulate))
        plan = self.plan(position)
        taken = plan.assignment.taken_in(slice(position.steps, position.steps + accumulate))
        return plan.partition.sample_ids(plan.assignment.batches.take(taken).examples())

    @cached_property
    def fingerprint(self) -> str:
        """Names all that decides the batches, beside the position."""
        return repr((self.shape, *self._describe(None).values()))

    def save(self, position: EpochPosition) -> dict[str, Any]:
        source = self._source(position.snapshot)
        # Those updates do not depend on the world size, so no partition is ever divided anew.
        if not source.settings.global_batches:
            position = self._in_its_partition(position)
        present = ResumeSegment(self.shape.world_size, self.shape.accumulate, position.steps)
        progress = EpochProgress(
            epoch=position.epoch,
            segments=write_segments([*position.segments, present]),
            partition=position.partition,
            earlier_steps=position.earlier_steps,
            shard_counts=list(source.shard_counts),
            first_epoch=_first_epoch_alike(position),
            checks_estimates=may_be_estimated(self.source.selection),
        )
        return State.of(self._describe(position.snapshot), progress).write()

    def load(self, saved: Mapping[str, Any]) -> EpochPosition:
        state = State.for_loader(saved, self.source.selection)
        snapshot = self._snapshot_of(state)
        differences = state.differences(self._describe(snapshot))
        if differences:
            raise StateError(
                f"the saved state is of another dataset or other settings: "
                f"{'; '.join(differences)}. Use the saved values, or start without the state."
            )
        progress = state.progress(EpochProgress)
        position = self._position_of(progress, snapshot)
        try:
            fits = position.partition < len(self._source(snapshot).partitions)
            excess = position.steps - self._steps_left(position) if fits else 0
        except OverrunError:
            fits = False
        if not fits or (excess > 0 and "worker" not in saved):
            raise damaged("it counts more steps than an epoch has")
        position = position.after(-max(excess, 0))

        # An epoch that has not begun can have the samples that were appended.
        if snapshot and not position.step and snapshot.rule == self.source.settings.rule:
            position = position._replace(snapshot=None)
        first_present = progress.first_epoch
        if snapshot:
            first_present = position.epoch + 1 if position.snapshot else position.epoch
        resized_epoch = position.epoch if self._is_resized(position) else None
        history = History(progress.first_epoch, first_present, snapshot, resized_epoch)
        return position._replace(history=history)

    def _position_of(
        self, progress: EpochProgress, snapshot: DatasetSnapshot | None
    ) -> EpochPosition:
        segments = read_segments(progress.segments)
        steps = 0
        if segments and segments[-1][:2] == self.shape[:2]:
            steps = segments.pop().steps
        elif segments and self._source(snapshot).settings.global_batches:
            # The updates are the same on any world size. One that was half taken begins again.
            last = segments.pop()
            steps = last.steps // last.accumulate * self.shape.accumulate
        return EpochPosition(
            steps,
            progress.epoch,
            tuple(segments),
            progress.partition,
            progress.earlier_steps,
            snapshot,
        )

    def _snapshot_of(self, state: State) -> DatasetSnapshot | None:
        """`None` for today's, and for a state that is of other data, and is going to be refused."""
        counts = state.values.get("shards")
        expected_types = [int] * len(self.source.shard_counts)
        if not isinstance(counts, list) or [*map(type, counts)] != expected_types:
            return None
        snapshot = DatasetSnapshot(state.rule, tuple(counts))
        selection = self._source(snapshot).selection
        if not len(selection):
            return None
        if snapshot.rule != self.source.settings.rule:
            return snapshot
        has_grown = len(selection) < len(self.source.selection)
        is_ours = state.values.get("dataset") == selection.fingerprint
        return snapshot if has_grown and is_ours else None

    def _source(self, snapshot: DatasetSnapshot | None) -> Source:
        if snapshot and snapshot not in self._sources:
            settings = snapshot.rule.applied_to(self.source.settings)
            self._sources[snapshot] = self.source.as_of(snapshot.shard_counts, settings)
        return self._sources[snapshot]

    def _describe(self, snapshot: DatasetSnapshot | None) -> dict[str, Any]:
        """All that decides the order. Another value for any of it makes a state meaningless."""

        def describe() -> dict[str, Any]:
            source = self._source(snapshot)
            selection = source.selection
            used = selection.sizes > 0
            tasks = ", ".join(selection.catalog.names("task", used))
            settings = {
                "dataset": selection.fingerprint,
                "samples": selection.digest,
                # These two only make a refusal readable, so one may be cut: `samples` decides.
                "split": ", ".join(selection.catalog.names("split", used)),
                "tasks": tasks.encode()[:80].decode(errors="ignore"),
                **source.settings.describe(),
                "tail": self.tail,
            }
            if source.settings.cost:
                settings["balance"] = f"costs {source.costs_digest()}"
            return settings

        return self._settings.get(snapshot, describe)

    def _is_resized(self, position: EpochPosition) -> bool:
        """Whether some of its epoch's steps were taken on another world size or accumulation."""
        whole = EpochPosition(snapshot=position.snapshot)
        return bool(position.segments) or self.length(position) != self.length(whole)

    def _partition_order(self, position: EpochPosition) -> Ints:
        source = self._source(position.snapshot)
        count = len(source.partitions)
        if count == 1 or not source.settings.shuffle:
            return np.arange(count)
        return permutation(count, generator("turns", source.settings.seed, position.epoch))

    def _partition_steps(self, position: EpochPosition) -> list[int]:
        """The steps of that position's partition, and of each later one in its epoch."""
        counts = self._source(position.snapshot).batch_counts
        order = self._partition_order(position)[position.partition :].tolist()
        steps = [steps_for(counts[number], self.shape, self.tail) for number in order]
        if position.segments:
            steps[0] = self._resumed_steps.get(
                _plan_key(position), lambda: self.plan(position).assignment.steps
            )
        return steps

    def _steps_left(self, position: EpochPosition) -> int:
        """The steps from where that position counts to its epoch's end, taken or not."""
        return sum(self._partition_steps(position))

    def _in_its_partition(self, position: EpochPosition) -> EpochPosition:
        """The same position, counted from the start of the partition that holds it."""
        for steps in self._partition_steps(position)[:-1]:
            if position.steps < steps:
                break
            position = position._replace(
                steps=position.steps - steps,
                segments=(),
                partition=position.partition + 1,
                earlier_steps=position.step - position.steps + steps,
            )
        return position

    def _make_plan(self, position: EpochPosition) -> PartitionPlan:
        source = self._source(position.snapshot)
        settings = source.settings
        partition = source.partition(int(self._partition_order(position)[position.partition]))
        planner = source.planner(partition)
        seed: tuple[int, ...] = (settings.seed, position.epoch)
        if position.partition:
            seed += (position.partition,)
        # With `global_batches`, the plan is that of as many ranks, whatever the world size.
        shape = UpdateShape(settings.global_batches, 1) if settings.global_batches else self.shape
        batches = planner.epoch(position.epoch)
        assignment = assign(
            batches, shape, self.tail, seed, planner.balancing_costs, position.segments
        ).shared_by(self.shape.world_size)

        def totals(column: str) -> Ints:
            targets = partition.catalog.counts.column(column, partition.rows)
            return assignment.update_totals(targets, self.shape.accumulate)

        costs = assignment.step_costs(*assignment.batches.costs(partition.index, settings.limits))
        text, visual = totals("text_targets"), totals("visual_targets")
        return PartitionPlan(source, partition, assignment, text, visual, costs)

    def _plan_ahead(self, position: EpochPosition) -> Future[PartitionPlan]:
        """On a thread, plan that position's partition, or else the next epoch's first."""
        if self.is_end(position):
            position = self.following(position)
        thread = CancellableExecutor(1)
        plan = thread.submit(self.plan, self._in_its_partition(position))
        thread.shutdown(wait=False)
        return plan

    def _windows(
        self, plan: PartitionPlan, position: EpochPosition, rank: int, numbers: range
    ) -> Iterator[Window]:
        """Those steps of one rank in a partition, a shuffle buffer at a time."""
        assignment, settings = plan.assignment, plan.source.settings
        own = assignment.batches.take(assignment.grid[rank, numbers.start :: numbers.step])
        groups = own.by_buffer()
        if settings.global_batches and self.shape.accumulate > 1:
            # Such a rank's batches alternate between several buffers.
            groups = own.by_bytes(plan.partition.index.sizes, settings.buffer_bytes)
        useful, spent = plan.step_costs
        first_step = position.step - position.steps
        for batches in groups:
            steps = np.array(numbers[: len(batches)])
            numbers = numbers[len(batches) :]
            updates, micro_steps = np.divmod(steps, self.shape.accumulate)
            text, visual = plan.text_totals[updates], plan.visual_totals[updates]
            fetch = Fetch(plan.source, plan.partition, batches)
            made = map(
                Step,
                repeat(fetch),
                range(len(batches)),
                repeat(position.epoch),
                (first_step + steps).tolist(),
                micro_steps.tolist(),
                assignment.repeated[rank, steps].tolist(),
                zip(useful[steps].tolist(), spent[steps].tolist(), strict=True),
                map(IndexTotals, text.tolist(), visual.tolist()),
            )
            yield Window((fetch,), made)


def _plan_key(position: EpochPosition) -> tuple[object, ...]:
    return position.snapshot, position.epoch, position.partition, position.segments


def _first_epoch_alike(position: EpochPosition) -> int:
    """The first of the epochs up to that position's which were all of its snapshot."""
    history = position.history
    if position.snapshot == history.snapshot:
        return min(position.epoch, history.first_known)
    if position.snapshot:
        return position.epoch
    return min(position.epoch, history.first_present)
