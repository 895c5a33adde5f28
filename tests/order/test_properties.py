"""Invariants of the planner, over lengths, shard sizes, limits and world sizes."""

from collections import Counter
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.format.freeze import partitions_of
from wds_load.format.tables import concatenated_ranges
from wds_load.index.selection import Selection
from wds_load.sampling.batching import ExampleIndex, Limits
from wds_load.sampling.ranks import TAILS, ResumeSegment, UpdateShape, assign
from wds_load.sampling.shuffle import OrderSettings, Planner
from wds_load.sampling.source import cut_partitions
from wds_load.sampling.state import shuffle_rule

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
worlds = st.tuples(st.sampled_from([1, 2, 3, 8, 50, 400]), st.integers(1, 3))


@st.composite
def planners(draw):
    shards = draw(st.lists(st.integers(1, 40), min_size=1, max_size=8))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    lengths = rng.integers(1, draw(st.sampled_from([2, 60, 700])), sum(shards))
    tasks = rng.integers(0, 4, len(shards))
    items = ExampleIndex(
        lengths, lengths * 4 + 512, np.cumsum([0, *shards]), tasks, draw(st.integers(1, 2))
    )
    budget = draw(st.sampled_from([None, 50, 600, 3000]))
    shape = draw(st.sampled_from([{}, {"pack": True}, {"buckets": True}, {"buckets": [7, 40]}]))
    size = draw(st.sampled_from([None, 1, 3, 16]))
    limits = Limits.of(size, budget, **shape if budget or (size and "pack" in shape) else {})
    shuffle, balance = draw(st.sampled_from([(False, None), *product([True], [None, False, True])]))
    if balance and draw(st.booleans()):
        items = replace(items, user_costs=rng.random(len(items), np.float32))
    order = OrderSettings.of(
        limits,
        seed=draw(st.integers(0, 9)),
        shuffle=shuffle,
        lanes=draw(st.sampled_from([None, 1, 4, 16])),
        pool_bytes=draw(st.sampled_from([1, 20_000, 1 << 28])),
        balance=balance,
        global_batches=draw(st.sampled_from([None, 12])),
    )
    if budget or not limits.pack:
        order = shuffle_rule(draw(st.sampled_from([2, 2, 1]))).applied_to(order)
    return Planner(items, order)


def members(batches, number):
    return batches.order[batches.starts[number] : batches.ends[number]].tolist()


def delivered(assignment, steps=None):
    cells = assignment.grid[:, :steps][~assignment.repeated[:, :steps]]
    return [item for cell in cells for item in members(assignment.batches, cell)]


@seeded
@given(planners(), st.integers(0, 3))
@pytest.mark.slow
def test_batches_hold_each_sample_once_within_the_limits(planner, epoch):
    batches, items, limits = planner.epoch(epoch), planner.index, planner.settings.limits
    assert len(batches) == len(planner.epoch(0)) == planner.count
    found = [members(batches, number) for number in range(len(batches))]
    flat = [item for batch in found for item in batch]
    assert (sorted(flat) if planner.settings.shuffle else flat) == list(range(len(items)))
    for batch in found:
        assert 1 <= len(batch) <= (limits.batch_size or len(items))
        lengths = items.lengths[batch].tolist()
        needed = (1, sum(lengths)) if limits.pack else (len(batch), max(lengths))
        rows, width = limits.shape(*needed, items.sides)
        assert rows >= needed[0] and width >= needed[1]
        if limits.token_budget and rows * width * items.sides > limits.token_budget:
            assert (rows, width) == (1, *lengths)
    again = Planner(items, planner.settings).epoch(epoch)
    assert [members(again, number) for number in range(len(again))] == found


@seeded
@given(planners(), worlds, st.sampled_from(TAILS))
@pytest.mark.slow
def test_ranks_take_equal_steps_and_the_tail_does_what_it_says(planner, world, tail):
    batches, update = planner.epoch(1), world[0] * world[1]
    assignment = assign(batches, UpdateShape(*world), tail, 0, planner.balancing_costs)
    assert assignment.grid.shape[0] == world[0] and assignment.steps % world[1] == 0
    assert abs(assignment.grid.size - len(batches)) < update
    seen = Counter(delivered(assignment))
    assert set(seen.values()) <= {1}
    if tail == "drop":
        assert assignment.grid.size <= len(batches) and not assignment.repeated.any()
    else:
        assert len(seen) == len(planner.index)
    if tail == "even":
        assert assignment.repeated.sum() == max(0, assignment.grid.size - len(planner.index))
    totals = assignment.update_totals(planner.index.lengths, world[1])
    before = [planner.index.lengths[delivered(assignment, s)].sum() for s in range(0, 7, world[1])]
    assert totals[: len(before) - 1].tolist() == np.diff(before)[: len(totals)].tolist()


@seeded
@given(
    planners(),
    st.lists(st.tuples(worlds, st.floats(0, 1)), max_size=6),
    worlds,
    st.sampled_from(TAILS),
)
@pytest.mark.slow
def test_each_sample_comes_once_through_any_resizes(planner, stops, last, tail):
    batches, past, seen = planner.epoch(0), [], []
    for world, share in [*stops, (last, 1)]:
        assignment = assign(batches, UpdateShape(*world), tail, 0, planner.balancing_costs, past)
        past.append(ResumeSegment(*world, int(share * assignment.steps)))
        seen += delivered(assignment, past[-1].steps)
    assert len(seen) == len(set(seen))
    left = assignment.left_after(assignment.steps)
    assert len(left) < (last[0] * last[1] if tail == "drop" else 1)
    assert len(seen) + (left.ends - left.starts).sum() == len(planner.index)


@seeded
@given(planners(), st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from(TAILS))
@pytest.mark.slow
def test_fewer_ranks_share_the_same_updates(planner, world_size, tail):
    whole = assign(planner.epoch(0), UpdateShape(12, 1), tail, 0, planner.balancing_costs)
    shared, turns = whole.shared_by(world_size), 12 // world_size
    assert shared.grid.shape == (world_size, whole.steps * turns)
    for updates in {*range(min(3, whole.steps)), whole.steps}:
        assert sorted(delivered(shared, updates * turns)) == sorted(delivered(whole, updates))
    mine, sizes = shared.batches.take(shared.grid[0]), planner.index.sizes
    windows = list(mine.by_bytes(sizes, 5000))
    assert [row for window in windows for row in window.examples()] == mine.examples().tolist()
    assert all(window.reduce(sizes)[:-1].sum() < 5000 for window in windows)


@settings(seeded, max_examples=100)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=60), st.none() | st.integers(0, 9))
def test_partitions_hold_each_sample_once_in_the_tasks_proportions(sizes, seed):
    sizes, rng = np.array([*sizes, 1]), np.random.default_rng(seed or 0)
    tasks, chunks = rng.integers(0, 3, len(sizes)), np.append(range(0, len(sizes), 3), len(sizes))
    with partitions_of(500):
        catalog = SimpleNamespace(shard_tasks=tasks, chunk_shards=chunks)
        order = OrderSettings(Limits(1), seed or 0, shuffle=seed is not None)
        found = cut_partitions(Selection(catalog, sizes), order)
    places = [concatenated_ranges(runs.starts, runs.ends) for runs in found]
    joined = np.concatenate(places).tolist()
    assert (joined if seed is None else sorted(joined)) == list(range(sizes.sum()))
    for runs, own in zip(found, places, strict=True):
        shards = np.repeat(np.arange(len(sizes)), sizes)[own]
        assert shards.tolist() == np.repeat(runs.shards, runs.ends - runs.starts).tolist()
        assert len(own) <= 503 and (np.diff(own) > 0).all()
        share = np.bincount(tasks, sizes, 3) / len(found)
        assert seed is None or abs(np.bincount(tasks[shards], minlength=3) - share).max() <= 1


def test_drop_drops_other_samples_each_epoch_even_unshuffled():
    items = ExampleIndex(np.full(103, 5), np.full(103, 512), np.array([0, 103]), np.array([0]))
    batches = Planner(items, OrderSettings(Limits(1), shuffle=False)).epoch(0)
    kept = [
        frozenset(delivered(assign(batches, UpdateShape(10, 1), "drop", (0, e)))) for e in range(5)
    ]
    assert [len(samples) for samples in set(kept)] == [100] * 5


def test_neighbouring_seeds_and_epochs_share_no_order():
    items = ExampleIndex(np.full(200, 5), np.full(200, 512), np.array([0, 200]), np.array([0]))
    planners = [Planner(items, OrderSettings(Limits(4), seed)) for seed in range(3)]
    assert len({tuple(p.epoch(epoch).order) for p in planners for epoch in range(3)}) == 9
