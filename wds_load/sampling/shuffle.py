"""An epoch's list of batches: a pure function of the examples, the settings and the epoch.

Each task's shards are shuffled into a ring. The ring is cut into short *blocks*, which are shuffled
too. A *shuffle buffer* is the next blocks of every task, so it has the tasks' proportions, comes
from many parts of the dataset, and is read in a few dozen forward ranges. It is then cut into
batches.

Every epoch has the same number of batches, although a token budget makes the natural number vary.
Schedulers, Trainer and Lightning ask for the length once, and would cut a longer epoch short
without a word. So the number is fixed a little above the natural one, and an epoch that needs
fewer splits its largest batches.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.format.tables import concatenated_ranges
from wds_load.sampling.batching import (
    BatchList,
    Costs,
    ExampleIndex,
    Limits,
    generator,
    greedy_sizes,
    padded_batches,
    permutation,
    rows_of_equal_cost,
    rows_within_budget,
)

DEFAULT_BUFFER_BYTES = 256 << 20
# By default a buffer is drawn from blocks of this size, but never from fewer or more than these.
_BLOCK_BYTES = 4 << 20
_FEWEST_BLOCKS, _MOST_BLOCKS = 16, 64
# Under `global_batches` a rank reads from several buffers at once, so each is this much smaller.
_BUFFERS_AT_ONCE = 4
_RESHUFFLES = 12

#: From the index's counts, by name, to each sample's cost.
CostFunction = Callable[[Mapping[str, Ints]], ArrayLike]


@dataclass(frozen=True)
class ShuffleRule:
    """The choices that define the order. An epoch that a state began keeps the state's rule."""

    #: Raise this when the same arguments would give another order: saved states record it.
    version: int = 2
    #: After so many batches, `padded_batches` starts its walk through the lengths anew. With one
    #: long walk, ranks that start far apart in the list could all meet the same lengths at once.
    stride_batches: int | None = 4
    #: Whether a large source is cut into partitions.
    partitioned: bool = True
    #: Whether a partition's estimated number of batches is checked where it is in doubt.
    checks_estimates: bool = True

    def applied_to(self, settings: "OrderSettings") -> "OrderSettings":
        """Those settings as this rule understands them."""
        return replace(settings, rule=self)

    def cut_ring(self, ring: Ints, blocks: int, buffers: int, rng: Generator) -> list[Ints]:
        """One task's examples, as the sequences that all buffers draw from at an even pace."""
        count = min(len(ring), buffers * blocks)
        edges = np.arange(count + 1) * len(ring) // count
        order = permutation(count, rng)
        return [ring[concatenated_ranges(edges[order], edges[order + 1])]]

    def overfull(self, planner: "Planner", epoch: int, needed: int) -> BatchList:
        """The batches of a partition that needs more than it was estimated to."""
        raise DatasetError(
            f"a part of the dataset needs {needed} batches, and was estimated to need at most "
            f"{planner.count}. Give the loader max_sequence_tokens="
            f"{planner.settings.limits.token_budget}, with which it counts every part as it "
            "starts, and go on from your last saved state"
        )


@dataclass(frozen=True)
class OrderSettings:
    """All that decides the order, beside the samples.

    `blocks` and `buffer_bytes` are a loader's `lanes` and `pool_bytes`.
    """

    limits: Limits
    seed: int = 0
    shuffle: bool = True
    blocks: int | None = None
    buffer_bytes: int = DEFAULT_BUFFER_BYTES
    balance: bool = False
    global_batches: int | None = None
    cost: CostFunction | None = None
    rule: ShuffleRule = ShuffleRule()

    @classmethod
    def of(
        cls,
        limits: Limits,
        seed: int | None,
        shuffle: bool,
        lanes: int | None,
        pool_bytes: int,
        balance: bool | CostFunction | None = None,
        global_batches: int | None = None,
    ) -> "OrderSettings":
        """Check a user's arguments, and make the settings from them."""
        if not (balance is None or isinstance(balance, bool) or callable(balance)):
            raise UsageError(f"balance is {balance!r}: give True, False or a function of counts")
        if balance and not shuffle:
            raise UsageError("balance changes the stored order, which shuffle=False keeps")
        if balance is None:
            balance = bool(limits.pack and shuffle)
        if global_batches is not None:
            global_batches = whole_number("global_batches", global_batches)
        return cls(
            limits,
            seed=0 if seed is None else whole_number("seed", seed, -(1 << 63)),
            shuffle=bool(shuffle),
            blocks=None if lanes is None else whole_number("lanes", lanes),
            buffer_bytes=whole_number("pool_bytes", pool_bytes),
            balance=bool(balance),
            global_batches=global_batches,
            cost=balance if callable(balance) else None,
        )

    def describe(self) -> dict[str, Any]:
        """The settings as a state holds them, under the names of a loader's arguments."""
        limits = self.limits
        return {
            "plan": self.rule.version,
            "batch_size": limits.batch_size,
            "token_budget": limits.token_budget,
            "pack": limits.pack,
            "buckets": limits.buckets if isinstance(limits.buckets, bool) else [*limits.buckets],
            "same_grid": limits.same_grid or None,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "lanes": self.blocks,
            "pool_bytes": self.buffer_bytes,
            "balance": self.balance or None,
            "global_batches": self.global_batches,
        }


class Planner:
    """Plans the epochs of one partition. With `count`, each has that many batches."""

    def __init__(
        self,
        index: ExampleIndex,
        settings: OrderSettings,
        partition: int = 0,
        count: int | None = None,
    ) -> None:
        self.index = index
        self.settings = settings
        self._partition_key = (partition,) if partition else ()
        self._given_count = count
        # Counting shuffles the first epoch, which is kept until an epoch is asked for.
        self._first_epoch: BatchList | None = None

    @cached_property
    def count(self) -> int:
        """The number of batches in every epoch."""
        if self._given_count is not None:
            return self._given_count
        limits, index = self.settings.limits, self.index
        if index.grids is not None and limits.batch_size and not limits.token_budget:
            _, counts_by_grid = np.unique(index.grids, return_counts=True)
            return int(np.ceil(counts_by_grid / limits.batch_size).sum())
        if index.grids is None and limits.batch_size:
            longest = int(limits.padded(index.lengths.max(keepdims=True), index.sides)[0])
            if limits.batch_size * longest * index.sides <= (limits.token_budget or math.inf):
                return math.ceil(len(index) / limits.batch_size)
        self._first_epoch = self.shuffled(0, 0)
        counts = [len(self._first_epoch)]
        if not self.settings.shuffle:
            return counts[0]
        # More tries where they are cheap: a small dataset's number varies the most.
        for attempt in range(1, min(4, 200_000 // len(index))):
            counts.append(len(self.shuffled(0, attempt)))
        return min(len(index), max(counts) + math.isqrt(max(counts)) // 8)

    def epoch(self, epoch: int) -> BatchList:
        count = self.count
        kept, self._first_epoch = self._first_epoch, None
        if epoch and self.settings.shuffle:
            kept = None
            for attempt in range(_RESHUFFLES if self._given_count is None else 2):
                batches = self.shuffled(epoch, attempt)
                if len(batches) <= count:
                    return batches.split_to(count)
        # The first epoch's batches were counted, so they also serve one that is this unlucky.
        batches = kept or self.shuffled(0, 0)
        if len(batches) > count:
            batches = self.settings.rule.overfull(self, epoch, len(batches))
        return batches.split_to(count)

    def balancing_costs(self, batches: BatchList) -> Costs | None:
        """What `balance` sorts those batches by, or `None` without it."""
        if not self.settings.balance:
            return None
        _, padded = batches.costs(self.index, self.settings.limits)
        return padded

    def buffers(self, epoch: int, attempt: int, limits: Limits) -> tuple[Ints, Ints, Generator]:
        """All examples, a shuffle buffer after another; the buffers' edges; and the generator."""
        index, settings = self.index, self.settings
        rng = generator("order", settings.seed, epoch, attempt, *self._partition_key)
        if settings.shuffle:
            return *self._fill_buffers(limits, rng), rng
        order = np.arange(len(index), dtype=_number_type(len(index)))
        return order, _buffer_edges(index.sizes, settings.buffer_bytes, 1), rng

    def shuffled(self, epoch: int, attempt: int, wider: Limits | None = None) -> BatchList:
        """One try at an epoch, with as many batches as it happens to need."""
        index, settings = self.index, self.settings
        limits = wider or settings.limits
        order, edges, rng = self.buffers(epoch, attempt, limits)
        if not settings.shuffle and index.grids is None:
            lengths = settings.limits.padded(index.lengths, index.sides)
            return BatchList.of_sizes(order, greedy_sizes(lengths, limits, index.sides), edges[1:])

        sizes_by_buffer = []
        start = 0
        for number in range(1, len(edges)):
            buffer = order[start : edges[number]]
            carried = int(edges[number - 1]) - start
            has_next = number + 1 < len(edges)
            if index.grids is None:
                inner_order, sizes = self._form_batches(buffer, carried, limits, rng)
            else:
                inner_order, sizes = self._form_by_grid(buffer, carried, has_next, limits, rng)
            # The last row under a budget is seldom full, so its examples join the next buffer.
            if limits.pack and limits.token_budget and has_next and sizes[-1] != limits.batch_size:
                sizes = sizes[:-1]
            buffer[:] = buffer[inner_order]
            sizes_by_buffer.append(sizes)
            start += int(sizes.sum())
        buffer_ends = np.cumsum([sizes.sum() for sizes in sizes_by_buffer])
        return BatchList.of_sizes(order, np.concatenate(sizes_by_buffer), buffer_ends)

    def _form_by_grid(
        self, buffer: Ints, carried: int, has_next: bool, limits: Limits, rng: Generator
    ) -> tuple[Ints, Ints]:
        """`_form_batches` for each grid's examples, with the grids spread evenly over the buffer.

        Those that do not make up a `batch_size` come last and in no batch, to join the next buffer.
        """
        assert self.index.grids is not None
        grids = self.index.grids[buffer]
        by_grid = np.argsort(grids, kind="stable")
        nothing = np.empty(0, np.int64)
        orders, sizes, waiting = [nothing], [nothing], [nothing]
        places = [np.empty(0)]
        for members in np.split(by_grid, np.flatnonzero(np.diff(grids[by_grid])) + 1):
            if has_next and limits.batch_size and not limits.token_budget:
                members, odd = np.split(members, [len(members) - len(members) % limits.batch_size])
                waiting.append(odd)
            if len(members):
                own_carried = int(np.count_nonzero(members < carried))
                order, own_sizes = self._form_batches(buffer[members], own_carried, limits, rng)
                phase = rng.random() if self.settings.shuffle else 0
                orders.append(members[order])
                sizes.append(own_sizes)
                places.append((np.arange(len(own_sizes)) + phase) / len(own_sizes))
        batches = BatchList.of_sizes(np.concatenate(orders), np.concatenate(sizes))
        batches = batches.take(np.argsort(np.concatenate(places), kind="stable"))
        return np.concatenate([batches.examples(), *waiting]), batches.sizes

    def _form_batches(
        self, buffer: Ints, carried: int, limits: Limits, rng: Generator
    ) -> tuple[Ints, Ints]:
        """The order within one buffer of examples, and the sizes of its batches."""
        index, settings = self.index, self.settings
        lengths = settings.limits.padded(index.lengths[buffer].astype(np.int64), index.sides)
        if not settings.shuffle:
            return np.arange(len(buffer)), greedy_sizes(lengths, limits, index.sides)
        if not limits.pack:
            stride_batches = None if settings.balance else settings.rule.stride_batches
            return padded_batches(lengths, limits, index.sides, stride_batches, rng)
        if limits.token_budget is None:
            return rows_of_equal_cost(index.costs(buffer), limits.batch_size or 1, rng)
        return rows_within_budget(lengths, carried, limits, index.sides, rng)

    def _fill_buffers(self, limits: Limits, rng: Generator) -> tuple[Ints, Ints]:
        """All examples, a shuffle buffer after another, and the buffers' edges."""
        index, settings = self.index, self.settings
        buffer_bytes = settings.buffer_bytes
        if settings.global_batches:
            buffer_bytes = max(1, buffer_bytes // _BUFFERS_AT_ONCE)
        usual_blocks = min(max(buffer_bytes // _BLOCK_BYTES, _FEWEST_BLOCKS), _MOST_BLOCKS)
        buffers = math.ceil(int(index.sizes.sum(dtype=np.int64)) / buffer_bytes)
        order = self._interleave_tasks(settings.blocks or usual_blocks, buffers, rng)

        # A buffer is never smaller than a full batch of the longest examples, whatever its bytes.
        full_batch = limits.batch_size or 0
        if limits.token_budget:
            longest = max(1, int(index.lengths.max()) * index.sides)
            fitting = max(1, limits.token_budget // longest)
            full_batch = min(fitting, limits.batch_size or fitting)
        return order, _buffer_edges(index.sizes[order], buffer_bytes, full_batch)

    def _interleave_tasks(self, blocks: int, buffers: int, rng: Generator) -> Ints:
        """All examples, so that any stretch holds each task's share, in whole blocks."""
        index = self.index
        order = np.empty(len(index), _number_type(len(index)))
        # How far through its own sequence each example is, from 0 to 1.
        progress = np.empty(len(index))
        by_task = np.argsort(index.shard_tasks, kind="stable")
        task_starts = np.flatnonzero(np.diff(index.shard_tasks[by_task])) + 1
        filled = 0
        for shards in np.split(by_task, task_starts):
            shards = shards[permutation(len(shards), rng)]
            ring = concatenated_ranges(index.shard_edges[shards], index.shard_edges[shards + 1])
            ring = np.roll(ring, int(rng.random() * len(ring)))
            own_blocks = max(1, round(blocks * len(ring) / len(index)))
            for sequence in self.settings.rule.cut_ring(ring, own_blocks, buffers, rng):
                own = slice(filled, filled + len(sequence))
                order[own] = sequence
                progress[own] = (np.arange(len(sequence)) + rng.random()) / max(1, len(sequence))
                filled = own.stop
        by_progress = np.argsort(progress, kind="stable")
        del progress
        return order[by_progress]


def _buffer_edges(sizes: Ints, buffer_bytes: int, multiple: int) -> Ints:
    """Edges of buffers of about equal bytes. Each is a `multiple` long, so none cuts a batch."""
    held = np.cumsum(sizes, dtype=np.int64)
    count = min(len(sizes), max(1, math.ceil(int(held[-1]) / buffer_bytes)))
    edges = np.searchsorted(held, np.arange(1, count) * (held[-1] // count), "right")
    return np.array(sorted({0, *(edges // multiple * multiple).tolist(), len(sizes)}))


def _number_type(count: int) -> type[Any]:
    """Half the memory of a plan goes on examples' numbers, so they are int32 where that will do."""
    return np.int32 if count < 1 << 31 else np.int64
