"""From one pool's lengths to its batches. Each function returns an order and the batches' sizes."""

import math
from bisect import bisect_right

import numpy as np

from wds_load.plan.limits import Ints, Limits
from wds_load.plan.pools import concatenated_ranges, shuffled

# Enough that batches differ between epochs, and little enough that padding stays near 2%.
JITTER = 0.03
_GOLDEN = (math.sqrt(5) - 1) / 2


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
    lengths: Ints, limits: Limits, sides: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Batches of like lengths, in a golden-ratio stride from short to long.

    A random order of batches would leave runs of one length, and so of one task.
    """
    jitter = rng.random(len(lengths))
    # Within a bucket all lengths cost the same, so its samples mix freely.
    keys = lengths + jitter if limits.buckets else lengths * (1 + JITTER * (2 * jitter - 1))
    order = np.argsort(keys)
    sizes = cut(lengths[order], limits, sides)
    stride = (rng.random() + np.arange(len(sizes)) * _GOLDEN) % 1
    turn = np.argsort(np.argsort(stride))
    ends = np.cumsum(sizes)[turn]
    return order[concatenated_ranges(ends - sizes[turn], ends)], sizes[turn]


def packed_rows(
    lengths: Ints, carried: int, limits: Limits, sides: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Rows of samples in random order, each topped up with the longest samples that still fit.

    The first `carried` lengths, which the pool before left over, go first.
    """
    budget, rows = (limits.token_budget or 0) // sides, limits.batch_size or len(lengths)
    by_length = np.lexsort((rng.random(len(lengths)), lengths))
    # Ranks count from 1. `free[r]` leads to the highest untaken rank at or below r, or to 0.
    ranked, free = [0, *lengths[by_length].tolist()], list(range(len(lengths) + 1))
    ranks = np.argsort(by_length) + 1
    queue = [
        *ranks[:carried].tolist(),
        *ranks[carried:][shuffled(len(ranks) - carried, rng)].tolist(),
    ]
    order: list[int] = []
    sizes, held, room = [], 0, budget

    def take(rank: int) -> None:
        nonlocal held, room
        order.append(rank)
        free[rank] = rank - 1
        held, room = held + 1, room - ranked[rank]

    def longest_within(space: int) -> int:
        rank = max(0, bisect_right(ranked, space) - 1)
        while free[rank] != rank:
            free[rank] = free[free[rank]]
            rank = free[rank]
        return rank

    for rank in queue:
        if free[rank] != rank:
            continue
        if held and (held == rows or ranked[rank] > room):
            while held < rows and (filler := longest_within(room)):
                take(filler)
            sizes.append(held)
            held, room = 0, budget
        take(rank)
    return by_length[np.array(order) - 1], np.array([*sizes, held], np.int64)
