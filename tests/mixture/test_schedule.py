"""The closed forms, against plain counting."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wds_load.order.mixture import Schedule, Turns, share_out, stretches

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@quick
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=16), st.integers(-5, 5))
@pytest.mark.slow
def test_turns_count_the_keys_and_never_stray_from_the_shares(weights, seed):
    weights = {f"k{number}": weight for number, weight in enumerate(weights)}
    schedule, seen = Schedule(weights, seed), Counter()
    for step in range(300):
        assert schedule.turns(step) == {key: seen[key] for key in weights}
        seen[schedule.key_at(step)] += 1
    for steps in (7, 300, 5000, 10**12):
        for key, turns in schedule.turns(steps).items():
            assert abs(turns - steps * weights[key] / sum(weights.values())) < 4


def test_the_schedule_follows_the_seed_and_not_the_order_of_the_weights():
    def keys(weights, seed):
        return tuple(map(Schedule(weights, seed).key_at, range(50)))

    assert keys({"a": 1, "b": 2, "c": 4}, 0) == keys({"c": 4, "a": 1, "b": 2}, 0)
    assert len({keys({"a": 1, "b": 2, "c": 4}, seed) for seed in range(8)}) > 1


def dealt(count, taken, rank, turns):
    every = ((epoch, int(p)) for epoch, places in stretches(count, taken, rank) for p in places)
    return list(islice(every, turns))


@quick
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 12)), max_size=5))
def test_epochs_are_used_up_in_turn_through_any_changes_of_world_size(count, phases):
    past, order = [], []
    for world_size, turns in [*phases, (3, count)]:
        ranks = [dealt(count, [*past, Turns(world_size, 0)], r, turns) for r in range(world_size)]
        for rank, whole in enumerate(ranks):
            entered = dealt(count, [*past, Turns(world_size, turns // 2)], rank, turns - turns // 2)
            assert entered == whole[turns // 2 :]
        order += [cell for turn in zip(*ranks, strict=True) for cell in turn]
        past.append(Turns(world_size, turns))
    for epoch in range(len(order) // count):
        cells = order[epoch * count : (epoch + 1) * count]
        assert sorted(cells) == [(epoch, place) for place in range(count)]


@pytest.mark.parametrize("rank", range(8))
def test_a_rank_reads_one_forward_stretch_of_each_epoch(rank):
    for _, places in islice(stretches(1003, [Turns(8, 0)], rank), 10):
        assert len(places) in (125, 126)
        assert (np.diff(places) == 1).all()


def test_what_small_keys_do_not_need_goes_to_the_large():
    needs = {"large": 10_000, "tiny": 10, "huge": 10**9, "small": 190}
    assert share_out(1000, needs) == {"tiny": 10, "small": 190, "large": 400, "huge": 400}
