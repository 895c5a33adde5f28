"""A list of planned batches, each of which is some items' numbers."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.format.spans import Ints
from wds_load.sampling.pools import Pool, concatenated_ranges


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

    @property
    def sizes(self) -> Ints:
        return self.ends - self.starts

    @property
    def pool_numbers(self) -> Ints:
        return np.searchsorted(self.pool_ends, self.starts, "right")

    def members(self) -> Ints:
        return self.order[concatenated_ranges(self.starts, self.ends)]

    def reduce(self, values: NDArray[Any], how: np.ufunc = np.add) -> NDArray[Any]:
        """For each batch, the sum of its items' values, or what `how` makes of them."""
        wide = np.result_type(values.dtype, np.int64)
        firsts = np.cumsum(self.sizes) - self.sizes
        return np.asarray(how.reduceat(values[self.members()], firsts, dtype=wide))

    def pools(self, rows: Ints | None = None) -> Iterator[Pool]:
        """These batches, a pool at a time. `rows` gives what stands for each item there."""
        return self._grouped(self.pool_numbers, rows)

    def windows(self, rows: Ints | None, sizes: Ints, max_bytes: int) -> Iterator[Pool]:
        """For batches that take turns between pools: runs of at most `max_bytes` and one batch."""
        held = self.reduce(sizes)
        return self._grouped((np.cumsum(held) - held) // max_bytes, rows)

    def _grouped(self, numbers: Ints, rows: Ints | None) -> Iterator[Pool]:
        for first, last in pairwise(np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))):
            own = self.take(np.arange(first, last))
            items, bounds = own.members(), np.append(0, np.cumsum(own.sizes))
            yield Pool(items if rows is None else rows[items], bounds)

    def split_to(self, count: int) -> "Batches":
        """Halve the largest batches until there are `count`, or every sample is alone."""
        extra = count - len(self)
        if extra <= 0:
            return self
        sizes = self.sizes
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
