"""The order on an index shaped like ThinkMorph's, on 8 ranks."""

import pytest

from tests.order.figures import figures
from tests.synthetic import thinkmorph_items
from wds_load.order.epoch import OrderSettings, Planner
from wds_load.order.limits import Limits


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
