"""An epoch's list of batches: a pure function of the items, the settings and the epoch.

Every epoch has the same number of batches, although a token budget makes the natural number vary.
Schedulers, Trainer and Lightning ask for the length once, and would cut a longer epoch short
without a word. So the number is fixed a little above the natural one, and an epoch that needs
fewer splits its largest batches.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.order.batching import cut, packed_rows, sorted_batches
from wds_load.order.limits import Limits, whole_number
from wds_load.order.pools import (
    Items,
    Pool,
    concatenated_ranges,
    interleave_lanes,
    place_type,
    pool_bounds,
)
from wds_load.order.pools import generator as generator

# Raise this when the same arguments would give another order: saved states record it.
PLAN_VERSION = 1
DEFAULT_LANES = 16
DEFAULT_POOL_BYTES = 256 << 20
_REDRAWS = 12


@dataclass(frozen=True)
class OrderSettings:
    limits: Limits
    seed: int = 0
    shuffle: bool = True
    lanes: int = DEFAULT_LANES
    pool_bytes: int = DEFAULT_POOL_BYTES

    @classmethod
    def of(
        cls, limits: Limits, seed: int, shuffle: bool, lanes: int, pool_bytes: int
    ) -> "OrderSettings":
        """Check a user's arguments, and make the settings from them."""
        return cls(
            limits,
            whole_number("seed", seed, -(1 << 63)),
            bool(shuffle),
            whole_number("lanes", lanes),
            whole_number("pool_bytes", pool_bytes),
        )


@dataclass(frozen=True)
class Batches:
    """Batch `b` is `order[starts[b]:ends[b]]`. `pool_ends` are the pools' edges in `order`."""

    order: Ints
    starts: Ints
    ends: Ints
    pool_ends: Ints

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, which: Ints) -> "Batches":
        return Batches(self.order, self.starts[which], self.ends[which], self.pool_ends)

    def pools(self, rows: Ints | None = None) -> Iterator[Pool]:
        """These batches, a pool at a time. `rows` gives what stands for each item there."""
        numbers = np.searchsorted(self.pool_ends, self.starts, "right")
        for run in np.split(np.arange(len(self)), np.flatnonzero(np.diff(numbers)) + 1):
            if len(run):
                starts, ends = self.starts[run], self.ends[run]
                items = self.order[concatenated_ranges(starts, ends)]
                bounds = np.append(0, np.cumsum(ends - starts))
                yield Pool(items if rows is None else rows[items], bounds)

    def split_to(self, count: int) -> "Batches":
        """Halve the largest batches until there are `count`, or every sample is alone."""
        extra = count - len(self)
        if extra <= 0:
            return self
        sizes = self.ends - self.starts
        largest = np.argsort(-sizes, kind="stable")[:extra]
        heap = [(-int(sizes[b]), int(self.starts[b])) for b in largest]
        cuts: list[int] = []
        while heap and heap[0][0] < -1 and len(cuts) < extra:
            negative, start = heapq.heappop(heap)
            half = -negative // 2
            cuts.append(start + half)
            heapq.heappush(heap, (-half, start))
            heapq.heappush(heap, (negative + half, start + half))
        added = np.array(cuts, np.int64)
        starts, ends = (
            np.sort(np.append(e, added), kind="stable") for e in (self.starts, self.ends)
        )
        return Batches(self.order, starts, ends, self.pool_ends)


class Planner:
    def __init__(self, items: Items, settings: OrderSettings) -> None:
        self.items, self.settings = items, settings
        # Counting draws the first epoch, which is kept until an epoch is asked for.
        self._first: Batches | None = None

    @cached_property
    def count(self) -> int:
        """The number of batches in every epoch."""
        limits, items = self.settings.limits, self.items
        longest = int(limits.padded(items.lengths.max(keepdims=True), items.sides)[0])
        widest = (limits.batch_size or len(items)) * longest * items.sides
        if limits.batch_size and widest <= (limits.token_budget or widest):
            return -(-len(items) // limits.batch_size)
        self._first = self._draw(0, 0)
        if not self.settings.shuffle:
            return len(self._first)
        # More draws where they are cheap: a small dataset's number varies the most.
        draws = range(1, min(4, 200_000 // len(items)))
        most = max([len(self._first), *(len(self._draw(0, attempt)) for attempt in draws)])
        return min(len(items), most + math.isqrt(most) // 8)

    def epoch(self, epoch: int) -> Batches:
        count, first, self._first = self.count, self._first, None
        if epoch and self.settings.shuffle:
            first = None
            for attempt in range(_REDRAWS):
                if len(batches := self._draw(epoch, attempt)) <= count:
                    return batches.split_to(count)
        # The first epoch's batches always fit, so they also serve one that is this unlucky.
        return (first or self._draw(0, 0)).split_to(count)

    def _draw(self, epoch: int, attempt: int) -> Batches:
        items, settings, limits = self.items, self.settings, self.settings.limits
        if not settings.shuffle:
            order = np.arange(len(items), dtype=place_type(len(items)))
            sizes = cut(limits.padded(items.lengths, items.sides), limits, items.sides)
            edges = pool_bounds(items.sizes, settings.pool_bytes, 1)
            return Batches(order, np.cumsum(sizes) - sizes, np.cumsum(sizes), edges[1:])

        rng = generator("order", settings.seed, epoch, attempt)
        order = interleave_lanes(items, settings.lanes, rng)
        edges = pool_bounds(items.sizes[order], settings.pool_bytes, self._pool_multiple)
        found, start = [], 0
        for number in range(1, len(edges)):
            pool = order[start : edges[number]]
            lengths = limits.padded(items.lengths[pool].astype(np.int64), items.sides)
            if limits.pack:
                carried = int(edges[number - 1]) - start
                inner, sizes = packed_rows(lengths, carried, limits, items.sides, rng)
                # The last row is seldom full, so its samples join the next pool.
                if number + 1 < len(edges) and sizes[-1] != limits.batch_size:
                    sizes = sizes[:-1]
            else:
                inner, sizes = sorted_batches(lengths, limits, items.sides, rng)
            pool[:] = pool[inner]
            found.append(sizes)
            start += int(sizes.sum())
        sizes = np.concatenate(found)
        pool_ends = np.cumsum([pool_sizes.sum() for pool_sizes in found])
        return Batches(order, np.cumsum(sizes) - sizes, np.cumsum(sizes), pool_ends)

    @property
    def _pool_multiple(self) -> int:
        """A full batch of the longest samples: a pool is never smaller, however few its bytes."""
        limits = self.settings.limits
        longest = int(self.items.lengths.max()) * self.items.sides
        fitting = max(1, limits.token_budget // max(1, longest)) if limits.token_budget else None
        return min(rows for rows in (limits.batch_size, fitting) if rows)
