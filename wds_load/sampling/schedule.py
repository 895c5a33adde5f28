"""How far every key of a mixture has come at any slot, by arithmetic alone.

A key's epochs lie end to end, so one slot may finish an epoch and start the next: no rank waits.
The batches of a partition are cut into contiguous *stretches*, one for each rank that reads the key
at a time, and are dealt from those in rotation. When that number changes, the rest is cut anew.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from wds_load.format.spans import Ints
from wds_load.sampling.batching import generator, permutation
from wds_load.sampling.ranks import UpdateShape
from wds_load.sampling.weights import Interleaver, Shares, Weights, normalised

#: More slots than any run takes.
NEVER = 1 << 62


class KeySnapshot(NamedTuple):
    """What an epoch of a key is planned from. An append changes it, and so may another key.

    `samples` names those that the datasets had with `shard_counts` shards, `order` is the shuffle
    rule's version, and `batch_counts` are the batches of each partition.
    """

    samples: str
    shard_counts: tuple[int, ...]
    order: int
    buffer_bytes: int
    batch_counts: tuple[int, ...]

    def partition_order(self, epoch: int) -> tuple[int, ...]:
        """The partitions that have batches, in that epoch's order."""
        return (0,) if len(self.batch_counts) == 1 else _shuffled_partitions(self, epoch)


@lru_cache(256)
def _shuffled_partitions(snapshot: KeySnapshot, epoch: int) -> tuple[int, ...]:
    counts = snapshot.batch_counts
    order = permutation(len(counts), generator("partitions", snapshot.samples, epoch)).tolist()
    return tuple(number for number in order if counts[number])


class DealtSegment(NamedTuple):
    """So many batches were dealt from `width` stretches."""

    width: int
    dealt: int = 0


class KeyPosition(NamedTuple):
    """A key is `segments` into the `partition`-th partition of an epoch of `snapshot`.

    Its later epochs are of the snapshot `later`. It has had `slots` slots since the run began.
    """

    snapshot: KeySnapshot
    later: KeySnapshot
    epoch: int = 0
    partition: int = 0
    segments: tuple[DealtSegment, ...] = (DealtSegment(0),)
    slots: int = 0

    @property
    def width(self) -> int:
        return self.segments[-1].width

    @property
    def dealt(self) -> int:
        """The batches dealt since the partition began or was last cut anew."""
        return self.segments[-1].dealt

    @property
    def partition_number(self) -> int:
        return self.snapshot.partition_order(self.epoch)[self.partition]

    @property
    def left(self) -> int:
        """The batches left in this partition. There is always one."""
        batches = self.snapshot.batch_counts[self.partition_number]
        return batches - sum(segment.dealt for segment in self.segments)

    def batches_before(self, epoch: int) -> int:
        """The batches from here to the start of that later epoch."""
        whole_epochs = epoch - self.epoch - 1
        in_this_epoch = self.left + sum(self._later_partitions())
        return in_this_epoch + whole_epochs * sum(self.later.batch_counts)

    def stretches(self, count: int) -> Ints:
        """The stretch of each of the next batches."""
        return np.arange(self.dealt, self.dealt + count) % self.width

    def after(self, batches: int) -> "KeyPosition":
        left = self.left
        if batches < left:
            last = DealtSegment(self.width, self.dealt + batches)
            return self._replace(segments=(*self.segments[:-1], last))
        batches -= left
        for partition, count in enumerate(self._later_partitions(), self.partition + 1):
            if batches < count:
                segments = (DealtSegment(self.width, batches),)
                return self._replace(partition=partition, segments=segments)
            batches -= count
        whole_epochs, batches = divmod(batches, sum(self.later.batch_counts))
        return self.start_of(self.epoch + 1 + whole_epochs).after(batches)

    def after_slots(self, slots: int, batches_each: int) -> "KeyPosition":
        return self.after(slots * batches_each)._replace(slots=self.slots + slots)

    def start_of(self, epoch: int) -> "KeyPosition":
        segments = (DealtSegment(self.width),)
        return KeyPosition(self.later, self.later, epoch, 0, segments, self.slots)

    def with_width(self, width: int) -> "KeyPosition":
        return self if width == self.width else self.cut_anew(width)

    def cut_anew(self, width: int) -> "KeyPosition":
        used = (segment for segment in self.segments if segment.dealt)
        return self._replace(segments=(*used, DealtSegment(width)))

    def followed_by(self, later: KeySnapshot) -> "KeyPosition":
        """This position with `later` as the snapshot of each epoch that has not begun.

        An epoch that was planned under another rule of the order keeps that rule.
        """
        position = self._replace(later=later)
        has_begun = self.partition or any(segment.dealt for segment in self.segments)
        if has_begun or later.order != self.snapshot.order:
            return position
        return position.start_of(self.epoch)

    def _later_partitions(self) -> list[int]:
        """The batches of each partition that is still to come in this epoch."""
        order = self.snapshot.partition_order(self.epoch)[self.partition + 1 :]
        return [self.snapshot.batch_counts[number] for number in order]


def deal(position: KeyPosition, rank: int | None, arrange: Callable[[Ints, Ints], Ints]) -> Ints:
    """The batch numbers `[rotations, stretches]` of the position's last segment; -1 is empty.

    `rank` is the one whose batch is next. Each rotation is then a slot, so the first begins with -1
    where the partition before ended in it. With `global_batches` there is no such rank, and
    rotations count from the key's first batch: they are updates where its share is a whole number.
    `arrange` reorders a grid `[stretches, rotations]`, given the rotations' numbers.
    """
    segments = position.segments
    left = np.arange(position.snapshot.batch_counts[position.partition_number])
    for number, (width, dealt) in enumerate(segments):
        rotation, stretch = np.divmod(np.arange(len(left)), width)
        each, odd = divmod(len(left), width)
        order = left[stretch * each + np.minimum(stretch, odd) + rotation]
        if rank is None:
            dealt_since = sum(segment.dealt for segment in segments[number:])
            first_rotation, empty = divmod(position.slots - dealt_since, width)
        else:
            # Earlier segments ended with a whole slot.
            next_rank = rank if number == len(segments) - 1 else 0
            first_rotation, empty = 0, (next_rank - dealt) % width
        grid = np.full((math.ceil((empty + len(order)) / width), width), -1)
        grid.flat[empty : empty + len(order)] = order
        grid = arrange(grid.T, first_rotation + np.arange(len(grid))).T
        left = np.sort(grid[grid >= 0][dealt:])
    return grid


class ScheduleState(NamedTuple):
    """The slot, the interleaver's offsets and each key's position, those of removed keys too."""

    slot: int
    offsets: tuple[int, ...]
    positions: Mapping[str, KeyPosition]


@dataclass(frozen=True)
class Period:
    """The slots from `start.slot` up to `end`, in which the `shares` of batches stay the same."""

    start: ScheduleState
    end: int
    shares: Shares
    interleaver: Interleaver


class Portion(NamedTuple):
    """That many batches of an update, from one partition of one key, from `position` on.

    They are `repeated` if they only complete a slot or an update, after the key's last epoch.
    """

    key: str
    position: KeyPosition
    batches: int
    repeated: bool


class Schedule:
    """The periods from `start` on. One ends where the weights change, or a key is retired.

    `batch_tokens` converts shares of tokens to shares of batches. When no key is left, the last
    period fills its update with repeated batches.
    """

    def __init__(
        self,
        start: ScheduleState,
        weights: Weights,
        shape: UpdateShape,
        batch_tokens: Mapping[str, float],
    ) -> None:
        self.weights = weights
        self.shape = shape
        self._batch_tokens = batch_tokens
        self.update_slots = shape.global_batches or shape.accumulate
        self._slot_batches = 1 if shape.global_batches else shape.world_size
        self._changes = [*(step * self.update_slots for step in weights.changes()), NEVER]
        last = self._period_from(start)
        self.periods = [last]
        while last.shares and last.end < NEVER:
            last = self._period_from(self._state_within(last, last.end))
            self.periods.append(last)
        self._starts = [period.start.slot for period in self.periods]
        #: The slots from `exhausted` on only fill the last update, which is over at `end`.
        self.exhausted = NEVER if last.shares else last.start.slot
        self.end = last.end

    def period(self, slot: int) -> Period:
        return self.periods[bisect_right(self._starts, slot) - 1]

    def state_at(self, slot: int) -> ScheduleState:
        return self._state_within(self.period(slot), slot)

    def keys(self, first: int) -> Iterator[str]:
        """The key of each slot from that one on."""
        for period, slots in self._between(first, self.end):
            yield from map(period.interleaver.key_at, slots)

    def is_retired(self, key: str, epoch: int) -> bool:
        return epoch >= self.weights.max_epochs.get(key, NEVER)

    def portions(self, update: int) -> Iterator[Portion]:
        """All ranks' batches of an update."""
        first = max(update * self.update_slots, self._starts[0])
        for period, slots in self._between(first, (update + 1) * self.update_slots):
            counts_after = period.interleaver.counts(slots.stop)
            for key, count in period.interleaver.counts(slots.start).items():
                wanted = (counts_after[key] - count) * self._slot_batches
                if not wanted:
                    continue
                position = period.start.positions[key].after_slots(count, self._slot_batches)
                while wanted:
                    batches = min(wanted, position.left)
                    repeated = not period.shares or self.is_retired(key, position.epoch)
                    yield Portion(key, position, batches, repeated)
                    position = position.after_slots(batches, 1)
                    wanted -= batches

    def assign_slots(self, update: int, portions: list[Portion]) -> Ints:
        """With `global_batches`: `[micro-steps, ranks]`, numbers among the portions' batches.

        Who takes what only decides how well it reads. Each stretch of a key has a home slot, so
        that a rank mostly goes forward through a few stretches. The batches that are left over,
        about one for each key, fill the slots that stay free.
        """
        slots = self.update_slots
        period = self.period(update * slots)
        widths = {key: period.start.positions[key].width for key in sorted(period.shares)}
        first_homes = {}
        first = 0
        for key in sorted(widths, key=lambda key: -widths[key]):
            first_homes[key] = first
            first += widths[key]
        homes = [first_homes.get(p.key, slots) + p.position.stretches(p.batches) for p in portions]
        filled, at_home = np.unique(np.concatenate(homes).clip(None, slots - 1), return_index=True)
        batches = np.full(slots, -1)
        batches[filled] = at_home
        batches[batches < 0] = np.delete(np.arange(slots), at_home)
        return batches.reshape(self.shape.accumulate, self.shape.world_size)

    def shares_at(self, step: int) -> Shares:
        """The shares of batches as that update begins. Before the start, no key is retired."""
        slot, first = step * self.update_slots, self._starts[0]
        retired: list[str] = []
        if slot + self.update_slots > first:
            retired = self._retired(self.period(max(slot, first)).start)
        return normalised(self._batch_weights(step, retired))

    def stages(self) -> Iterator[tuple[str, Shares]]:
        """For a report: a heading for each stage, and its shares of batches. The end has none."""
        weights = self.weights
        retiring: dict[int, list[str]] = {}
        retired = [(period.start.slot, self._retired(period.start)) for period in self.periods]
        for (_, before), (slot, after) in pairwise([(0, []), *retired]):
            for key in sorted({*after} - {*before}):
                retiring.setdefault(-(-slot // self.update_slots), []).append(key)
        end = self.end // self.update_slots if self.exhausted < NEVER else NEVER
        changes = weights.steps if weights.ramp else weights.steps[1:]
        for step in sorted(step for step in {0, *changes, *retiring} if step < end):
            ramps = weights.ramp and weights.steps[0] <= step < weights.steps[-1]
            heading = f"{'At' if ramps else 'From'} step {step:,}"
            if step in retiring:
                heading += f", with {', '.join(retiring[step])} retired"
            if ramps:
                heading += ", and on in a straight line"
            yield heading, self.shares_at(step)
        if end < NEVER:
            yield f"No key is left after {end:,} steps, and the mixture ends", {}

    def _between(self, first: int, last: int) -> Iterator[tuple[Period, range]]:
        """The periods that those slots lie in, and the slots as each period counts them."""
        periods = self.periods[bisect_right(self._starts, first) - 1 :]
        for period in takewhile(lambda period: period.start.slot < last, periods):
            start = period.start.slot
            yield period, range(max(first, start) - start, min(last, period.end) - start)

    def _retired(self, state: ScheduleState) -> list[str]:
        keys = self.weights.keys
        return [key for key in keys if self.is_retired(key, state.positions[key].epoch)]

    def _batch_weights(self, step: float, retired: Collection[str]) -> Shares:
        shares = self.weights.at(step, retired)
        return {key: share / self._batch_tokens.get(key, 1) for key, share in shares.items()}

    def _period_from(self, start: ScheduleState) -> Period:
        keys, max_epochs = self.weights.keys, self.weights.max_epochs
        following = bisect_right(self._changes, start.slot)
        first, end = self._changes[following - 1 : following + 1]
        middle_step = ((first + end) / self.update_slots - 1) / 2
        weights = self._batch_weights(middle_step, self._retired(start))
        shares = normalised(weights)
        all_weights = dict.fromkeys(keys, 0.0)
        all_weights.update(weights or {min(keys): 1.0})
        interleaver = Interleaver(all_weights, start.offsets)

        length = end - start.slot if shares else -start.slot % self.update_slots
        for key in shares.keys() & max_epochs.keys():
            batches = start.positions[key].batches_before(max_epochs[key])
            length = _slots_until(interleaver, key, -(-batches // self._slot_batches), length)
        positions = {
            key: self._with_stretches(position, shares.get(key, 0))
            for key, position in start.positions.items()
        }
        return Period(start._replace(positions=positions), start.slot + length, shares, interleaver)

    def _with_stretches(self, position: KeyPosition, share: float) -> KeyPosition:
        """A key's position, with one stretch for each batch that it has at a time.

        With `global_batches` that follows its share, but not closely: each change adds to a state.
        """
        if not self.shape.global_batches:
            return position.with_width(self.shape.world_size)
        width = max(1, int(share * self.shape.global_batches + 1e-6))
        is_close = not share or abs(width - position.width) <= position.width / 8
        return position if position.width and is_close else position.with_width(width)

    def _state_within(self, period: Period, slot: int) -> ScheduleState:
        slots = slot - period.start.slot
        counts = period.interleaver.counts(slots)
        positions = dict(period.start.positions)
        for key in period.shares:
            position = positions[key].after_slots(counts[key], self._slot_batches)
            # What only filled the last slot is not used up, in case the limit is raised later.
            if self.is_retired(key, position.epoch):
                position = position.start_of(self.weights.max_epochs[key])
            positions[key] = position
        return ScheduleState(slot, period.interleaver.offsets(slots), positions)


def slots_done(shape: UpdateShape, micro_steps: int) -> int:
    """The slots taken by then. With `global_batches`, an update counts only once it is whole."""
    if shape.global_batches:
        return micro_steps // shape.accumulate * shape.global_batches
    return micro_steps


def _slots_until(interleaver: Interleaver, key: str, count: int, most: int) -> int:
    """The fewest slots of which the key has `count`, or else `most`."""
    if interleaver.counts(most)[key] < count:
        return most
    return bisect_right(range(most), count - 1, key=lambda slots: interleaver.counts(slots)[key])
