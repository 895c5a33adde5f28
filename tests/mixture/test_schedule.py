"""The closed forms, against plain counting."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wds_load.sampling.keys import share_out
from wds_load.sampling.schedule import KeyPosition, KeySnapshot, deal
from wds_load.sampling.weights import Interleaver, random_offsets

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def seeded(weights, seed):
    return Interleaver(weights, random_offsets(weights, seed))


@quick
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=16), st.integers(-5, 5))
@pytest.mark.slow
def test_turns_count_the_keys_and_never_stray_from_the_shares(weights, seed):
    weights = {f"k{number}": weight for number, weight in enumerate(weights)}
    schedule, seen = seeded(weights, seed), Counter()
    for step in range(300):
        assert schedule.counts(step) == {key: seen[key] for key in weights}
        seen[schedule.key_at(step)] += 1
    for steps in (7, 300, 5000, 10**12):
        for key, turns in schedule.counts(steps).items():
            assert abs(turns - steps * weights[key] / sum(weights.values())) < 4


def test_the_schedule_follows_the_seed_and_not_the_order_of_the_weights():
    def keys(weights, seed):
        return tuple(map(seeded(weights, seed).key_at, range(50)))

    assert keys({"a": 1, "b": 2, "c": 4}, 0) == keys({"c": 4, "a": 1, "b": 2}, 0)
    assert len({keys({"a": 1, "b": 2, "c": 4}, seed) for seed in range(8)}) > 1


def test_a_schedule_that_takes_over_the_offsets_goes_on_alike():
    weights = {"a": 1, "b": 0.01, "c": 4, "d": 0}
    whole = seeded(weights, 0)
    rest = Interleaver(weights, whole.offsets(777))
    assert [rest.key_at(n) for n in range(999)] == [whole.key_at(777 + n) for n in range(999)]


def start(count):
    return KeyPosition(*[KeySnapshot("", (1,), 2, 1, (count,))] * 2)


def by_turns(grid, rotations):
    """Like `balance`, it moves a stretch's batches by the turns in which they are dealt."""
    arranged = grid.copy()
    for stretch in arranged:
        (turns,) = np.nonzero(stretch >= 0)
        stretch[turns[np.argsort(rotations[turns] * 0.618 % 1)]] = stretch[turns]
    return arranged


@quick
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 12)), max_size=5))
@pytest.mark.slow
def test_epochs_are_used_up_in_turn_through_any_changes_of_world_size(count, phases):
    place, order = start(count), []
    for world_size, turns in [*phases, (3, count)]:
        place = place.cut_anew(world_size)
        for rank in [*range(world_size)] * turns:
            grid = deal(place, rank, by_turns)
            assert grid[grid >= 0][place.dealt] in grid[:, rank]
            order.append((place.epoch, grid[grid >= 0][place.dealt]))
            place = place.after(1)
    for epoch in range(len(order) // count):
        cells = order[epoch * count : (epoch + 1) * count]
        assert sorted(cells) == [(epoch, place) for place in range(count)]


@pytest.mark.parametrize("rank", range(8))
def test_a_rank_reads_one_forward_stretch_of_each_epoch(rank):
    for turns in range(0, 1260, 126):
        grid = deal(start(1003).with_width(8).after(8 * turns + rank), rank, lambda grid, _: grid)
        places = grid[grid[:, rank] >= 0, rank]
        assert len(places) in (125, 126)
        assert (np.diff(places) == 1).all()


def test_what_small_keys_do_not_need_goes_to_the_large():
    needs = {"large": 10_000, "tiny": 10, "huge": 10**9, "small": 190}
    assert share_out(1000, needs) == {"tiny": 10, "small": 190, "large": 400, "huge": 400}
