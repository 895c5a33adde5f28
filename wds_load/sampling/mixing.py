"""The `Mixture`'s sampler: several sources by weight, for as long as any key has epochs left.

Without `global_batches`, all ranks take the same key at a micro-step, each from a stretch of its
own. With it, an update's batches are fixed first, and then given to the ranks.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from wds_load.errors import StateError, UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.sampling.batching import BatchList, Costs
from wds_load.sampling.keys import (
    MixtureDatasets,
    RecordReader,
    mean_batch_tokens,
    share_buffer,
    snapshot_of,
)
from wds_load.sampling.ranks import LARGEST_UPDATE, UpdateShape, assign, balanced
from wds_load.sampling.schedule import (
    DealtSegment,
    KeyPosition,
    KeySnapshot,
    Portion,
    Schedule,
    ScheduleState,
    deal,
    slots_done,
)
from wds_load.sampling.source import (
    Fetch,
    IndexTotals,
    Recent,
    Source,
    Step,
    Window,
    with_read_ahead,
)
from wds_load.sampling.state import (
    KeyProgress,
    MixtureProgress,
    ScheduleProgress,
    State,
    damaged,
    for_fingerprint,
    shuffle_rule,
)
from wds_load.sampling.weights import Weights, random_offsets

# Every step of a window is planned before its first is read. So windows begin short, and double.
_FIRST_WINDOW_STEPS, _MOST_WINDOW_STEPS = 16, 4096


class MixturePosition(NamedTuple):
    """`step` micro-steps into a run, whose schedule is known from `start` on.

    `batch_tokens` are a loaded state's estimates, by a hash of the key and its snapshot. Damage
    since then would move a new estimate, and with it the keys' order.
    """

    step: int
    start: ScheduleState
    batch_tokens: Mapping[str, float]
    #: A mixture is one long epoch.
    epoch: int = 0

    def after(self, steps: int) -> "MixturePosition":
        return MixturePosition(self.step + steps, self.start, self.batch_tokens)

    def start_of(self, epoch: int) -> "MixturePosition":
        raise UsageError("a mixture has no epochs of its own: each key has its own")


class _Dealt(NamedTuple):
    """All batches of a key's partition, their costs, and the grid in which they are dealt."""

    whole: Fetch
    useful: Costs
    padded: Costs
    grid: Ints
    #: The grid's batches, in the order of dealing.
    order: Ints


class MixtureSampler:
    """The steps of any rank from any position, on one world size and accumulation."""

    def __init__(
        self,
        datasets: MixtureDatasets,
        weights: Weights,
        shape: UpdateShape,
        start_step: int,
        read_records: RecordReader,
    ) -> None:
        self.shape = shape
        self.weights = weights
        self.datasets = datasets
        self._read_records = read_records
        self.by_key = share_buffer(datasets.sources(weights.keys))
        self._snapshots = {key: snapshot_of(source) for key, source in self.by_key.items()}
        self._earlier: dict[tuple[str, KeySnapshot], Source] = {}
        self._estimates: dict[str, float] = {}
        self._dealt = {key: Recent[_Dealt](2) for key in self.by_key}
        self._latest_schedule: tuple[MixturePosition, Schedule] | None = None
        positions = {key: KeyPosition(own, own) for key, own in self._snapshots.items()}
        offsets = random_offsets(weights.keys, datasets.order.seed)
        first_step = start_step * shape.accumulate
        self.start = MixturePosition(first_step, ScheduleState(0, offsets, positions), {})
        #: The index does not know how long the examples of a view are.
        self.knows_totals = not any(source.is_viewed for source in self.sources)

    @property
    def sources(self) -> list[Source]:
        return list(self.by_key.values())

    def schedule(self, position: MixturePosition) -> Schedule:
        latest = self._latest_schedule
        if latest is None or latest[0][1:] != position[1:]:
            weighed = self._weighed_tokens(position)
            latest = position, Schedule(position.start, self.weights, self.shape, weighed)
            self._latest_schedule = latest
        return latest[1]

    def batch_tokens(self, position: MixturePosition, key: str) -> float:
        """The mean tokens of that key's batches."""
        saved = position.batch_tokens.get(self._estimate_name(key))
        if saved is None and key not in self._estimates:
            self._estimates[key] = mean_batch_tokens(self.by_key[key], self._read_records)
        return saved or self._estimates[key]

    def is_end(self, position: MixturePosition) -> bool:
        return slots_done(self.shape, position.step) >= self.schedule(position).end

    def following(self, position: MixturePosition) -> MixturePosition:
        return position

    def steps_into_update(self, position: MixturePosition) -> int:
        """The micro-steps of its update that it has passed, and that can be gone back over."""
        passed = position.step % self.shape.accumulate
        if self.shape.global_batches:
            return passed
        return min(passed, position.step - position.start.slot)

    def steps(self, position: MixturePosition, rank: int, stride: int = 1) -> Iterator[Step]:
        """Every `stride`-th step of that rank, from the position on."""
        schedule, shape = self.schedule(position), self.shape
        if self.is_end(position):
            return iter(())
        if shape.global_batches:
            steps = self._steps_by_update(schedule, position.step, rank)
        else:
            positions = schedule.state_at(position.step).positions
            by_key = {
                key: with_read_ahead(self._key_windows(schedule, key, positions[key], rank))
                for key in self.by_key
            }
            steps = (next(by_key[key]) for key in schedule.keys(position.step))
        steps = self._numbered(steps, schedule, position.step)
        if shape.global_batches or stride > 1:
            own = islice(steps, 0, None, stride)
            return with_read_ahead(_regrouped(own, self.datasets.order.buffer_bytes))
        return steps

    def sample_ids(self, position: MixturePosition, update: int) -> dict[str, list[str]]:
        """The ids of an update's samples on all ranks, by key."""
        schedule = self.schedule(position)
        first = -(-position.start.slot // schedule.update_slots)
        end = schedule.end // schedule.update_slots
        if update < first:
            raise UsageError(
                f"step {update} lies before the state that was loaded, which knows nothing of the "
                f"steps before {first}: ask a mixture with an earlier state, or with none"
            )
        if update >= end:
            raise UsageError(f"step is {update}, and every key is retired after {end} steps")
        ids: dict[str, list[str]] = {}
        for key, whole, examples in self.examples_in(schedule, update):
            ids.setdefault(key, []).extend(whole.partition.sample_ids(examples))
        return ids

    def examples_in(self, schedule: Schedule, update: int) -> Iterator[tuple[str, Fetch, Ints]]:
        """An update's examples on all ranks, without the repeats: a key's partition at a time."""
        taken = 0
        for portion in schedule.portions(update):
            rank = None if self.shape.global_batches else taken % self.shape.world_size
            taken += portion.batches
            if not portion.repeated:
                dealt, numbers = self._batches_of(portion, rank)
                yield portion.key, dealt.whole, dealt.whole.batches.take(numbers).examples()

    def _numbered(self, steps: Iterator[Step], schedule: Schedule, first: int) -> Iterator[Step]:
        """Those steps of the keys, as the micro-steps of the mixture from `first` on."""
        totals = None
        for done, step in enumerate(steps, first):
            update, micro_step = divmod(done, self.shape.accumulate)
            if self.knows_totals and (totals is None or not micro_step):
                totals = _UpdateTotals(self, schedule, update)
            repeated = step.repeated or slots_done(self.shape, done) >= schedule.exhausted
            yield msgspec.structs.replace(
                step, step=update, micro_step=micro_step, repeated=repeated, totals=totals
            )

    def _key_windows(
        self, schedule: Schedule, key: str, position: KeyPosition, rank: int
    ) -> Iterator[Window]:
        """A rank's own stretch of a key, partition after partition, from the start of a slot."""
        width, slot = position.width, position.slots
        position = position.after(rank)
        while True:
            dealt = self._deal(key, position, rank)
            first_rotation = np.flatnonzero(dealt.grid >= 0)[position.dealt] // width
            grid = dealt.grid[first_rotation:]
            grid = grid[grid[:, rank] >= 0]
            # Of a slot that straddles two partitions, only this one's batches are counted.
            filled = grid >= 0
            useful = np.where(filled, dealt.useful[grid], 0).sum(1)
            spent = np.where(filled, dealt.padded[grid], 0).max(1) * filled.sum(1)
            costs = list(zip(useful.tolist(), spent.tolist(), strict=True))
            epoch, repeated = position.epoch, schedule.is_retired(key, position.epoch)
            done = 0
            for batches in dealt.whole.batches.take(grid[:, rank]).by_buffer():
                fetch = replace(dealt.whole, batches=batches)
                steps = [
                    Step(fetch, n, epoch, repeated=repeated, cost=cost, slot=slot + done + n)
                    for n, cost in enumerate(costs[done : done + len(batches)])
                ]
                done += len(batches)
                # The loop may stop with this epoch, so the next is requested only near its end.
                delay = len(batches) * 3 // 4 if done == len(grid) else 0
                yield Window((fetch,), iter(steps), delay)
            position = position.after(len(grid) * width)
            slot += len(grid)

    def _steps_by_update(self, schedule: Schedule, first: int, rank: int) -> Iterator[Step]:
        """With `global_batches`: a rank's steps, each of a fetch that is a whole partition."""
        first_update, skipped = divmod(first, self.shape.accumulate)
        for update in range(first_update, schedule.end // schedule.update_slots):
            portions = list(schedule.portions(update))
            found = [self._batches_of(portion, None) for portion in portions]
            cells = schedule.assign_slots(update, portions)[skipped:]
            skipped = 0
            useful = np.concatenate([dealt.useful[numbers] for dealt, numbers in found])[cells]
            padded = np.concatenate([dealt.padded[numbers] for dealt, numbers in found])[cells]
            spent = padded.max(1) * self.shape.world_size
            costs = zip(useful.sum(1).tolist(), spent.tolist(), strict=True)
            edges = np.cumsum([0, *(portion.batches for portion in portions)])
            own = cells[:, rank]
            which = edges.searchsorted(own, "right") - 1
            offsets = own - edges[which]
            for number, offset, cost in zip(which.tolist(), offsets.tolist(), costs, strict=True):
                dealt, batches = found[number]
                _, position, _, repeated = portions[number]
                yield Step(
                    dealt.whole,
                    int(batches[offset]),
                    position.epoch,
                    repeated=repeated,
                    cost=cost,
                    slot=position.slots + offset,
                )

    def _batches_of(self, portion: Portion, rank: int | None) -> tuple[_Dealt, Ints]:
        dealt = self._deal(portion.key, portion.position, rank)
        first = portion.position.dealt
        return dealt, dealt.order[first : first + portion.batches]

    def _deal(self, key: str, position: KeyPosition, rank: int | None) -> _Dealt:
        """The partition that the position lies in. `rank` is as for `deal`."""

        def make() -> _Dealt:
            is_present = position.snapshot == position.later
            source = self.by_key[key] if is_present else self._as_of(key, position.snapshot)
            whole = source.epoch(source.partition(position.partition_number), position.epoch)
            batches = whole.batches
            useful, padded = whole.costs()
            costs = padded if source.settings.balance else None
            # The mixture's own seed, so that all keys have their costly batches in the same slots.
            arrange = partial(balanced, batches, costs=costs, seed=self.datasets.order.seed)
            grid = deal(position, rank, arrange)
            return _Dealt(whole, useful, padded, grid, grid[grid >= 0])

        # Which cell of the grid its segment began in.
        if rank is None:
            alignment = position.slots - position.dealt
        else:
            alignment = (rank - position.dealt) % position.width
        segment = position.segments[:-1], position.width, alignment
        name = position.snapshot, position.epoch, position.partition, segment
        return self._dealt[key].get(name, make)

    @cached_property
    def fingerprint(self) -> str:
        """Names all that decides the batches, beside the position."""
        return self._digest_with()

    def save(self, position: MixturePosition) -> dict[str, Any]:
        shape = self.shape
        state = self.schedule(position).state_at(slots_done(shape, position.step))
        keys = {
            key: _progress_of(own, removed=key not in self.by_key)
            for key, own in sorted(state.positions.items())
        }
        weighed = self._weighed_tokens(position)
        progress = MixtureProgress(
            schedule=ScheduleProgress(
                world_size=shape.world_size,
                accumulate=shape.accumulate,
                step=position.step // shape.accumulate,
                micro_step=position.step % shape.accumulate,
                offsets=" ".join(f"{offset:x}" for offset in state.offsets),
                keys=keys,
            ),
            fingerprint=self._saved_fingerprint(position),
            batch_tokens={self._estimate_name(key): mean for key, mean in weighed.items()},
        )
        return State.of(self._describe_mix() | self._describe(), progress).write()

    def load(self, saved: Mapping[str, Any], reweight: bool = False) -> MixturePosition:
        """The position that goes on from a state. With `reweight`, its weights may be others."""
        state = State.for_mixture(saved, self.datasets)
        self._check_settings(state, reweight)
        progress = state.progress(MixtureProgress)
        then = progress.schedule
        positions = {key: _position_of(own) for key, own in then.keys.items()}
        saved_keys = {key for key, own in then.keys.items() if not own.removed}
        offsets = _read_offsets(then.offsets, len(saved_keys))
        for key in self.by_key.keys() & positions.keys():
            self._as_of(key, positions[key].snapshot)

        shape = self.shape
        saved_shape = UpdateShape(
            then.world_size, then.accumulate, state.values.get("global_batches")
        )
        step, micro_step = divmod(then.step * then.accumulate + then.micro_step, then.accumulate)
        estimates = self.start._replace(batch_tokens=progress.batch_tokens)
        if saved_shape.global_batches:
            # The positions are those at the update's start. If it differs now, it begins again.
            if progress.fingerprint != self._saved_fingerprint(estimates):
                micro_step = 0
        elif shape != saved_shape:
            # An update that was cut short keeps its number.
            if micro_step:
                step, micro_step = step + 1, 0
            width = 1 if shape.global_batches else shape.world_size
            positions = {key: position.cut_anew(width) for key, position in positions.items()}
        for key, snapshot in self._snapshots.items():
            position = positions.get(key, KeyPosition(snapshot, snapshot))
            positions[key] = position.followed_by(snapshot)
        if saved_keys != self.by_key.keys():
            offsets = random_offsets(self.by_key, self.datasets.order.seed, step)
        micro_steps = step * shape.accumulate + micro_step
        start = ScheduleState(slots_done(shape, micro_steps), offsets, positions)
        return MixturePosition(micro_steps, start, progress.batch_tokens)

    def _check_settings(self, state: State, reweight: bool) -> None:
        weights = state.differences(self._describe_mix())
        settings = self._describe() | state.rule.applied_to(self.datasets.order).describe()
        if others := state.differences(settings):
            raise StateError(
                f"the saved state is of other settings: {'; '.join(weights + others)}. "
                "Use the saved values, or start without the state."
            )
        if weights and not reweight:
            raise StateError(
                f"the saved state is of other weights: {'; '.join(weights)}. To go on with these, "
                "each key from where it stood, call load_state_dict(state, reweight=True)."
            )

    def _as_of(self, key: str, snapshot: KeySnapshot) -> Source:
        """The source that plans that snapshot of a key, from which today's must have grown."""
        present = self._snapshots[key]
        if snapshot._replace(shard_counts=present.shard_counts) == present:
            return self.by_key[key]
        if (key, snapshot) not in self._earlier:
            rule = shuffle_rule(snapshot.order)
            settings = rule.applied_to(self.by_key[key].settings)
            # An epoch that began as one partition stays so, whatever its size.
            rule = replace(rule, partitioned=len(snapshot.batch_counts) > 1)
            settings = replace(settings, buffer_bytes=snapshot.buffer_bytes, rule=rule)
            source = self.by_key[key].as_of(snapshot.shard_counts, settings)
            if snapshot_of(source) != snapshot:
                raise StateError(
                    f"the saved state is of another dataset: what {key!r} takes from its datasets "
                    f"was {snapshot.samples!r} and is now {present.samples!r}, and no append "
                    "explains that. Use the saved dataset, split and balance function, or give the "
                    "source another name and load with reweight=True to begin it anew."
                )
            self._earlier[key, snapshot] = source
        return self._earlier[key, snapshot]

    def _describe(self) -> dict[str, Any]:
        """The settings that a loaded state must have been saved with."""
        viewing = self.datasets.viewing
        return {
            **self.datasets.order.describe(),
            "window": viewing.window,
            "caption_dropout": viewing.caption_dropout,
            "wordings": _digest(viewing.wordings, sort_keys=False),
            "first_caption": viewing.first_caption or None,
            "fill": viewing.fill or None,
        }

    def _describe_mix(self) -> dict[str, Any]:
        """The settings by key, which `reweight` lets change."""
        viewing = self.datasets.viewing
        return self.weights.describe() | {
            "text_dropout": viewing.text_dropout or None,
            "image_dropout": viewing.image_dropout or None,
        }

    def _saved_fingerprint(self, position: MixturePosition) -> str:
        """Like `fingerprint`, with the estimates of tokens."""
        return self._digest_with(self._weighed_tokens(position))

    def _digest_with(self, *more: object) -> str:
        snapshots = {key: _listed(snapshot) for key, snapshot in self._snapshots.items()}
        settings = map(for_fingerprint, (self._describe(), self._describe_mix()))
        return _digest([*settings, snapshots, *more, self.shape])

    def _weighed_tokens(self, position: MixturePosition) -> dict[str, float]:
        if self.weights.weigh != "tokens":
            return {}
        return {key: self.batch_tokens(position, key) for key in self.by_key}

    def _estimate_name(self, key: str) -> str:
        return _digest([key, _listed(self._snapshots[key])])


@dataclass
class _UpdateTotals:
    """The targets of an update of stored samples. They are summed only if they are read."""

    sampler: MixtureSampler
    schedule: Schedule
    update: int

    @cached_property
    def text(self) -> int:
        return self._sum("text_targets")

    @cached_property
    def visual(self) -> int:
        return self._sum("visual_targets")

    def _sum(self, column: str) -> int:
        total = 0
        for _, whole, examples in self.sampler.examples_in(self.schedule, self.update):
            partition = whole.partition
            total += int(partition.catalog.counts.column(column, partition.rows[examples]).sum())
        return total

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexTotals, (self.text, self.visual)


def first_steps(source: Source, count: int, rank: int, world_size: int) -> Iterator[Step]:
    """A rank's share of a source's first batches. If those run out, all ranks get equally fewer."""
    whole = source.epoch(next(source.all_partitions()), 0)
    batches = whole.batches.take(slice(count * world_size))
    assignment = assign(batches, UpdateShape(world_size, 1), "even", seed=None)
    whole = replace(whole, batches=assignment.batches)
    cells = zip(assignment.grid[rank].tolist(), assignment.repeated[rank].tolist(), strict=True)
    steps = (
        Step(whole, number, repeated=repeated, slot=slot)
        for slot, (number, repeated) in enumerate(cells)
    )
    return with_read_ahead(_regrouped(steps, source.settings.buffer_bytes))


def _regrouped(steps: Iterator[Step], buffer_bytes: int) -> Iterator[Window]:
    """Steps of any keys and stretches, in new fetches that hold `buffer_bytes` at a time."""
    most_steps = _FIRST_WINDOW_STEPS
    while True:
        window: list[Step] = []
        examples: dict[object, list[Ints]] = {}
        held = 0
        for step in islice(steps, most_steps):
            partition = step.fetch.partition
            own = examples.setdefault(partition, [])
            window.append(msgspec.structs.replace(step, number=len(own)))
            own.append(step.fetch.batches.examples_of(step.number))
            held += int(partition.index.sizes[own[-1]].sum())
            if held >= buffer_bytes:
                break
        if not window:
            return
        fetches: dict[object, Fetch] = {}
        for number, step in enumerate(window):
            partition = step.fetch.partition
            if partition not in fetches:
                own = examples[partition]
                batches = BatchList.of_sizes(np.concatenate(own), np.array([*map(len, own)]))
                fetches[partition] = replace(step.fetch, batches=batches)
            window[number] = msgspec.structs.replace(step, fetch=fetches[partition], read_ahead=())
        yield Window(tuple(fetches.values()), iter(window))
        most_steps = min(2 * most_steps, _MOST_WINDOW_STEPS)


def _progress_of(position: KeyPosition, removed: bool) -> KeyProgress:
    samples, shard_counts, order, buffer_bytes, batches = _listed(position.snapshot)
    return KeyProgress(
        samples=samples,
        shard_counts=shard_counts,
        order=order,
        buffer_bytes=buffer_bytes,
        batches=batches,
        epoch=position.epoch,
        partition=position.partition,
        segments=" ".join(f"{width}:{dealt}" for width, dealt in position.segments),
        slots=position.slots,
        removed=removed,
    )


def _position_of(saved: KeyProgress) -> KeyPosition:
    counts = (saved.batches,) if isinstance(saved.batches, int) else tuple(saved.batches)
    shard_counts = tuple(saved.shard_counts)
    snapshot = KeySnapshot(saved.samples, shard_counts, saved.order, saved.buffer_bytes, counts)
    try:
        words = (word.split(":") for word in saved.segments.split())
        segments = tuple(DealtSegment(int(width), int(dealt)) for width, dealt in words)
        position = KeyPosition(
            snapshot, snapshot, saved.epoch, saved.partition, segments, saved.slots
        )
        in_range = all(0 < width <= LARGEST_UPDATE and dealt >= 0 for width, dealt in segments)
        if segments and in_range and position.left > 0:
            return position
    except (ValueError, IndexError):
        pass
    raise damaged(f"taken is {saved.segments!r:.200}, of {saved.batches!r:.200} batches")


def _read_offsets(text: str, keys: int) -> tuple[int, ...]:
    try:
        offsets = tuple(int(word, 16) for word in text.split())
        if len(offsets) == keys - 1 and all(0 <= offset < 1 << 64 for offset in offsets):
            return offsets
    except ValueError:
        pass
    raise damaged(f"offsets is {text!r:.200}")


def _listed(snapshot: KeySnapshot) -> list[Any]:
    """A snapshot's values as a state holds them."""
    samples, shard_counts, order, buffer_bytes, counts = snapshot
    batches = counts[0] if len(counts) == 1 else list(counts)
    return [samples, list(shard_counts), order, buffer_bytes, batches]


def _digest(value: object, sort_keys: bool = True) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()[:12]
