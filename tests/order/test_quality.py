"""The order on an index shaped like ThinkMorph's, on 8 ranks."""

import numpy as np
import pytest

from tests.order.figures import (
    BALANCED,
    classes_seen,
    figures,
    planner_of,
    single_task_steps,
    two_tasks,
    useful_share,
)
from tests.synthetic import stored_items, thinkmorph_items
from wds_load.sampling.batching import Limits
from wds_load.sampling.shuffle import OrderSettings, Planner


@pytest.mark.parametrize("seed", range(3))
def test_padding_mixing_and_reading(seed):
    found = figures(Planner(thinkmorph_items(seed), OrderSettings(Limits(8, 32768), seed)))
    assert found["padding"] < 0.05
    assert found["pairs again"] < 0.10
    assert found["read / allowed"] <= 1
    assert found["task drift"] < 0.10


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_packed_rows_are_98_percent_full(seed):
    settings = OrderSettings(Limits(None, 32768, pack=True), seed)
    found = figures(Planner(thinkmorph_items(seed), settings))
    assert found["padding"] < 0.02
    assert found["task drift"] < 0.10


@pytest.mark.parametrize("limits", [Limits(None, 32768), Limits(None, 32768, pack=True)])
@pytest.mark.slow
def test_a_fixed_number_of_steps_still_gives_every_epoch_its_own_order(limits):
    planner = Planner(thinkmorph_items(), OrderSettings(limits))
    epochs = [planner.epoch(epoch) for epoch in range(20)]
    assert {len(batches) for batches in epochs} == {planner.count}
    assert len({tuple(batches.order[:50]) for batches in epochs}) == 20


@pytest.mark.parametrize(("make", "settings", "must"), BALANCED)
@pytest.mark.slow
def test_balanced_steps_keep_every_rank_busy(make, settings, must):
    planner = planner_of(make(), **settings)
    assert min(useful_share(planner, 8), useful_share(planner, 64)) >= must


def test_steps_hold_both_tasks_at_any_size():
    for samples in range(9088, 9472, 32):
        assert single_task_steps(planner_of(two_tasks(samples), batch_size=8), 8) < 0.05


@pytest.mark.slow
def test_every_buffer_of_a_sorted_source_has_other_classes():
    planner = planner_of(stored_items([np.full(1_000_000, 1000)]), batch_size=8)
    first, next_buffer = (classes_seen(planner, 1000, 1, slice(s, s + 100)) for s in (0, 250))
    assert min(len(first), len(next_buffer - first)) >= 55
    assert len(classes_seen(planner, 1000, 8, slice(100))) >= 360
