"""From one pool's lengths to its batches. Each function returns an order and the batches' sizes."""

import math
from bisect import bisect_right

import numpy as np

from wds_load.format.spans import Ints
from wds_load.sampling.balance import GOLDEN, Costs
from wds_load.sampling.limits import Limits
from wds_load.sampling.pools import concatenated_ranges, shuffled

# Enough that batches differ between epochs, and little enough that padding stays near 2%.
JITTER = 0.03


def cut(lengths: Ints, limits: Limits, sides: int) -> Ints:
    """The sizes of the fewest batches that hold those lengths in that order."""
    count = len(lengths)
    rows = min(limits.batch_size or count, count)
    budget = math.inf if limits.token_budget is None else limits.token_budget // sides
    if rows * int(lengths.max()) <= budget:
        return np.diff(np.append(np.arange(0, count, rows), count))
    sizes, held, longest, total = [], 0, 0, 0
    pack = limits.pack
    for length in lengths.tolist():
        if length > longest:
            longest = length
        total += length
        held += 1
        if held > 1 and (held > rows or (total if pack else held * longest) > budget):
            sizes.append(held - 1)
            held, longest, total = 1, length, length
    return np.array([*sizes, held], np.int64)


def sorted_batches(
    lengths: Ints, limits: Limits, sides: int, restart: int | None, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Batches of like lengths, in a golden-ratio stride from short to long.

    A random order of batches would leave runs of one length, and so of one task. The stride
    begins anew, anywhere, after every `restart` batches.
    """
    jitter = rng.random(len(lengths))
    # Within a bucket all lengths cost the same, so its samples mix freely.
    keys = lengths + jitter if limits.buckets else lengths * (1 + JITTER * (2 * jitter - 1))
    order = np.argsort(keys)  # no two are equal, so any sort gives the same order
    sizes = cut(lengths[order], limits, sides)
    places, restart = np.arange(len(sizes)), restart or len(sizes)
    stride = (rng.random(-(-len(sizes) // restart))[places // restart] + places * GOLDEN) % 1
    turn = np.argsort(np.argsort(stride))
    ends = np.cumsum(sizes)[turn]
    return order[concatenated_ranges(ends - sizes[turn], ends)], sizes[turn]


def dealt_rows(costs: Costs, size: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Rows of `size` samples that cost about the same, and one of the samples left over.

    The samples are sorted, and dealt round by round: the dearest goes to the cheapest row so far.
    """
    mixed, rows = shuffled(len(costs), rng), len(costs) // size
    dealt, rest = mixed[: rows * size], mixed[rows * size :]
    keys = costs[dealt] * (1 + JITTER * (2 * rng.random(len(dealt)) - 1))
    rounds, totals = dealt[np.argsort(-keys, kind="stable")].reshape(size, rows), np.zeros(rows)
    for hand in rounds:
        hand[np.argsort(totals, kind="stable")] = hand.copy()
        totals += costs[hand]
    order = np.append(rounds.T[shuffled(rows, rng)], rest)
    return order, np.diff(np.append(np.arange(0, len(costs), size), len(costs)))


def packed_rows(
    lengths: Ints, carried: int, limits: Limits, sides: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Rows of samples in random order, each topped up with the longest spares that still fit.

    The first `carried` lengths, which the pool before left over, go first.
    """
    budget, rows = (limits.token_budget or 0) // sides, limits.batch_size or len(lengths)
    queue = np.append(np.arange(carried), carried + shuffled(len(lengths) - carried, rng))
    order: list[int] = []
    sizes = []
    while len(queue):
        # About two spares a row are held back. Those that are not used are the next round's queue.
        main = len(queue) - min(
            len(queue) // 2, 2 * int(lengths[queue].sum()) // max(1, budget) + 8
        )
        by_length = main + np.argsort(lengths[queue[main:]], kind="stable")
        spares, spare_lengths = by_length.tolist(), lengths[queue[by_length]].tolist()
        edges, places, start = [0, *np.cumsum(lengths[queue[:main]]).tolist()], queue.tolist(), 0
        while start < main:
            fitting = bisect_right(edges, edges[start] + budget, start) - 1
            end = min(max(fitting, start + 1), start + rows)
            row, room = places[start:end], budget - edges[end] + edges[start]
            while len(row) < rows and (within := bisect_right(spare_lengths, room)):
                room -= spare_lengths.pop(within - 1)
                row.append(places[spares.pop(within - 1)])
            order += row
            sizes.append(len(row))
            start = end
        queue = queue[sorted(spares)]
    return np.array(order), np.array(sizes)
