"""How good an order is, measured on an index alone."""

from itertools import combinations

import numpy as np

from tests.synthetic import long_tail_items, stored_items, thinkmorph_items
from wds_load.reading.ranges import GAP_BYTES
from wds_load.sampling.batching import Limits
from wds_load.sampling.ranks import UpdateShape, assign
from wds_load.sampling.shuffle import DEFAULT_BUFFER_BYTES, OrderSettings, Planner
from wds_load.sampling.state import shuffle_rule

STRETCH = 20
BUDGET = {"token_budget": 32768}
# Lengths, settings, and the useful share that they must reach on 8 and on 64 ranks.
BALANCED = [
    (thinkmorph_items, BUDGET | {"pack": True}, 0.96),
    (thinkmorph_items, {"pack": True, "batch_size": 8}, 0.96),
    (thinkmorph_items, BUDGET | {"batch_size": 8, "balance": True}, 0.91),
    (long_tail_items, BUDGET | {"pack": True}, 0.95),
    (long_tail_items, BUDGET | {"balance": True}, 0.91),
    (long_tail_items, BUDGET | {"batch_size": 8, "balance": True}, 0.82),
]


def planner_of(items, seed=0, version=2, balance=None, **limits):
    settings = OrderSettings.of(Limits(**limits), seed, True, None, DEFAULT_BUFFER_BYTES, balance)
    return Planner(items, shuffle_rule(version).applied_to(settings))


def two_tasks(samples):
    """Half of them short, and half long."""
    rng = np.random.default_rng(samples)
    return stored_items([rng.integers(low, 2 * low, samples // 2) for low in (300, 1200)])


def figures(planner, world_size=8, epoch=0):
    """Padding, pairs that meet again, the worst rank's reading and the worst stretch's task mix."""
    items, limits = planner.index, planner.settings.limits
    this, following = (by_rank(planner, e, world_size) for e in (epoch, epoch + 1))
    batches = [batch for rank in this for batch in rank]
    cells = sum(
        limits.token_budget if limits.pack else len(b) * items.lengths[b].max() for b in batches
    )
    pairs, later = (
        {pair for rank in ranks for batch in rank for pair in combinations(sorted(batch), 2)}
        for ranks in (this, following)
    )
    allowed = 1.05 * items.sizes.sum() / world_size + 2 * planner.settings.buffer_bytes
    tasks = np.repeat(items.shard_tasks, np.diff(items.shard_edges))
    by_step = [
        np.bincount(tasks[np.concatenate(step)], minlength=4) for step in zip(*this, strict=True)
    ]
    held = np.lib.stride_tricks.sliding_window_view(by_step, STRETCH, axis=0).sum(-1)
    drift = held / held.sum(1, keepdims=True) - np.bincount(tasks) / len(tasks)
    read = max(_bytes_read(planner, rank, epoch) for rank in this)
    return {
        "padding": 1 - items.lengths.sum() / cells,
        "pairs again": len(pairs & later) / len(pairs),
        "read / share": read / (items.sizes.sum() / world_size),
        "read / allowed": read / allowed,
        "task drift": abs(drift).max(),
    }


def useful_share(planner, world_size):
    """The real samples' cost, over the world size times each step's dearest batch, padded."""
    items, limits = planner.index, planner.settings.limits
    useful = spent = 0
    for step in zip(*by_rank(planner, 0, world_size), strict=True):
        lengths = [items.lengths[batch] for batch in step]
        if limits.pack:
            padded = [np.append(n, [1] * ((limits.token_budget or 0) - n.sum())) for n in lengths]
        else:
            padded = [np.full(len(n), n.max()) for n in lengths]
        useful += sum(map(_cost, lengths))
        spent += world_size * max(map(_cost, padded))
    return useful / spent


def single_task_steps(planner, world_size):
    tasks = np.repeat(planner.index.shard_tasks, np.diff(planner.index.shard_edges))
    steps = zip(*by_rank(planner, 0, world_size), strict=True)
    return np.mean([len(set(tasks[np.concatenate(step)])) == 1 for step in steps])


def classes_seen(planner, per_class, world_size, steps):
    """The classes of a source that is sorted by class, in that slice of the steps."""
    ranks = by_rank(planner, 0, world_size)
    return {item // per_class for rank in ranks for batch in rank[steps] for item in batch}


def _cost(lengths):
    return float((lengths + lengths.astype(float) ** 2 / 24576).sum())


def by_rank(planner, epoch, world_size):
    assignment = assign(
        planner.epoch(epoch), UpdateShape(world_size, 1), "even", epoch, planner.balancing_costs
    )
    batches = assignment.batches
    return [
        [batches.order[batches.starts[b] : batches.ends[b]].tolist() for b in rank]
        for rank in assignment.grid
    ]


def _bytes_read(planner, rank, epoch):
    """A buffer at a time, with every gap that the stream would read through."""
    batches, sizes = planner.epoch(epoch), planner.index.sizes
    buffers = np.searchsorted(batches.buffer_ends, np.argsort(batches.order), "right")
    mine, ends, total = np.sort(np.concatenate(rank)), np.cumsum(sizes), 0
    for buffer in np.unique(buffers[mine]):
        rows = mine[buffers[mine] == buffer]
        gaps = (ends - sizes)[rows[1:]] - ends[rows[:-1]]
        total += sizes[rows].sum() + gaps[gaps <= GAP_BYTES].sum()
    return total
