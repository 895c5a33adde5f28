"""`global_batches`, `samples_at`, `balance`, and packed rows with no budget."""

from itertools import islice

import numpy as np
import pytest
import torch

from tests.loader.global_training import SETTINGS, go_on, new_model, train
from tests.loader.launching import run
from tests.loader.looking import ranks, seen, summary
from tests.synthetic import random_sample, write_dataset
from wds_load import DatasetError, Loader
from wds_load.reading.records import Records

SAMPLES = 600


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Long tails of text. Every fifth sample has an image."""
    rng = np.random.default_rng(0)
    tokens = rng.lognormal(3.5, 0.7, SAMPLES).clip(8, 300).astype(int).tolist()
    made = (random_sample(n, rng, t, [2] * (n % 5 == 0)) for n, t in enumerate(tokens))
    return write_dataset(tmp_path_factory.mktemp("updates"), made, 30_000)


def updates_of(loaders):
    runs, each = [list(loader) for loader in loaders], loaders[0].accumulate
    return [seen(*(run[n : n + each] for run in runs)) for n in range(0, len(runs[0]), each)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 3, "token_budget": None},
        {"pack": False},
        {"tail": "drop"},
        {"tail": "repeat"},
    ],
)
def test_updates_are_the_same_on_any_world_size(dataset, settings):
    one, *others = (updates_of(ranks(dataset, n, **SETTINGS | settings)) for n in (1, 2, 3, 12))
    assert others == [one] * 3
    ids = [sample_id for update in one for sample_id in update]
    assert len(ids) == len(set(ids)) and (len(ids) == SAMPLES) == (settings != {"tail": "drop"})
    loader = Loader(dataset, rank=1, world_size=4, **SETTINGS | settings)
    assert [sorted(loader.samples_at(0, n)) for n in range(len(one))] == one
    with pytest.raises(ValueError, match=f"an epoch has only {len(one)}"):
        loader.samples_at(0, len(one))


def test_a_half_taken_update_begins_again_only_on_another_world_size(dataset):
    whole, first = updates_of(ranks(dataset, 1, **SETTINGS)), ranks(dataset, 2, **SETTINGS)[0]
    batches = iter(first)
    list(islice(batches, 15))
    state = first.state_dict()
    assert updates_of(ranks(dataset, 3, state, **SETTINGS)) == whole[2:]
    assert summary(ranks(dataset, 2, state, **SETTINGS)[0]) == summary(batches)


def test_memory_does_not_grow_with_the_batches_of_an_update(dataset, monkeypatch):
    held, init = [], Records.__init__

    def watched(self, catalog, rows, *arguments):
        held.append(int(np.subtract(*catalog.members(rows)[:0:-1]).sum()))
        init(self, catalog, rows, *arguments)

    monkeypatch.setattr(Records, "__init__", watched)
    assert (
        len(seen(Loader(dataset, batch_size=2, global_batches=300, pool_bytes=40_000))) == SAMPLES
    )
    assert 30_000 < max(held) < 40_000 + 2 * 3072


@pytest.mark.slow
def test_a_model_ends_with_the_same_weights_wherever_it_was_trained(dataset, tmp_path):
    def weights(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def trained(world_size, **changes):
        return weights(train(new_model(), ranks(dataset, world_size, **SETTINGS | changes), 5))

    one, saved = trained(1), tmp_path / "saved.pt"
    torch.save(
        {"model": new_model().state_dict(), "loader": Loader(dataset, **SETTINGS).state_dict()},
        saved,
    )
    for world_size in (3, 2):
        run("-m", "tests.loader.global_training", dataset, saved, 2, ranks=world_size)
    for found in (trained(2), trained(3), weights(go_on(dataset, saved, 1))):
        assert (found - one).abs().max() < 1e-6
    assert (trained(1, seed=1) - one).abs().max() > 1e-3


def test_a_packed_row_with_no_budget_has_that_many_samples_and_no_padding(dataset):
    batches = list(Loader(dataset, pack=True, batch_size=8))
    assert len(seen(batches)) == SAMPLES and {len(b.sample_ids) for b in batches} == {8}
    assert all(b.input_ids.shape == (1, sum(map(len, b.samples))) for b in batches)
    lengths = [b.input_ids.shape[1] for b in batches]
    assert np.std(lengths) < 0.1 * np.mean(lengths)


def test_balance_follows_a_cost_function_which_a_state_remembers(dataset):
    def cost(counts):
        return counts["images"] * 1000 + 1

    def waiting(**settings):
        runs = ranks(dataset, 4, batch_size=6, **settings)
        images = np.array([[len(b.image_grid_thw) for b in run] for run in runs])
        return (images.max(0) - images).sum()

    assert waiting(balance=cost) < waiting(balance=True) / 3
    state = Loader(dataset, balance=cost).state_dict()
    Loader(dataset, balance=lambda counts: 1 + 1000 * counts["images"]).load_state_dict(state)
    with pytest.raises(DatasetError, match="balance was 'costs"):
        Loader(dataset, balance=lambda counts: counts["tokens"]).load_state_dict(state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_batches": 12, "rank": 0, "world_size": 5}, "multiple of the world size, 5"),
        ({"global_batches": 12, "accumulate": 4}, "leave accumulate out"),
        ({"balance": "yes"}, "True, False or a function"),
        ({"balance": True, "shuffle": False}, "changes the stored order"),
        ({"balance": lambda counts: 1}, "must give each a finite cost"),
        ({"balance": lambda counts: counts["tokens"] * np.nan}, "must give each a finite cost"),
        ({"pack": True}, "pack needs a token_budget or a batch_size"),
    ],
)
def test_wrong_settings_are_refused(dataset, settings, message):
    with pytest.raises(ValueError, match=message):
        Loader(dataset, **settings)
