"""A dataset of many partitions, with the sizes at which those begin turned down."""

import pickle
import threading
from itertools import islice

import numpy as np
import pytest

from tests.loader.looking import ranks, seen, summary, targets
from tests.synthetic import random_sample, write_dataset
from wds_build.run import finish
from wds_load import Dataset, DatasetError, Loader
from wds_load.index import catalog, selection
from wds_load.migrations.states import flattened
from wds_load.sampling import epochs, source

SAMPLES = 900
IDS = [f"{n:024x}" for n in range(SAMPLES)]
SETTINGS = [
    {"batch_size": 7},
    {"token_budget": 400, "balance": True},
    {"token_budget": 400, "pack": True},
    {"batch_size": 4, "pack": True},
    {"token_budget": 400, "shuffle": False},
]


def written(folder, tokens_of, tasks=3, chunk_samples=70):
    rng = np.random.default_rng(0)
    made = (random_sample(n, rng, tokens_of(n, rng), task=f"t{n % tasks}") for n in range(SAMPLES))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finish, "CHUNK_SAMPLES", chunk_samples)
        return write_dataset(folder, made, 16_000)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return written(tmp_path_factory.mktemp("large"), lambda _, rng: int(rng.integers(10, 60)))


@pytest.fixture(autouse=True, params=["counted"])
def small_partitions(request, monkeypatch):
    monkeypatch.setattr(selection, "PARTITION_SAMPLES", 200)
    if request.param == "estimated":
        monkeypatch.setattr(source, "COUNTED_SAMPLES", 0)


@pytest.mark.parametrize("small_partitions", ["counted", "estimated"], indirect=True)
@pytest.mark.parametrize("settings", SETTINGS)
def test_steps_are_equal_and_exact_with_each_sample_once(large, settings):
    loaders = ranks(large, 3, accumulate=2, **settings)
    length, orders = len(loaders[0]), []
    for epoch in range(2):
        runs = [list(loader) for loader in loaders]
        assert [[b.step for b in run] for run in runs] == [list(range(length))] * 3
        assert seen(*runs) == IDS
        for first in range(0, length, 2):
            update = [b for run in runs for b in run[first : first + 2]]
            total = sum(targets(b)[0] for b in update if not b.repeated)
            assert {b.update_text_targets for b in update} == {total}
        assert sorted(loaders[0].samples_at(epoch, length // 2 - 1)) == seen(update)
        orders.append(seen(runs[0][:5]))
    assert (orders[0] != orders[1]) == settings.get("shuffle", True)


@pytest.mark.parametrize("settings", SETTINGS[:3])
def test_a_resume_goes_on_with_the_same_batches_from_any_step(large, settings):
    loader, states, batches = Loader(large, rank=1, world_size=8, **settings), [], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    assert {flattened(state).get("era", 0) for state in states} == set(range(5))
    resumed = pickle.loads(pickle.dumps(loader))
    for taken, state in enumerate(states[:-1], 1):
        resumed.load_state_dict(state)
        assert len(resumed) == len(batches)
        assert summary(islice(resumed, 4)) == summary(batches[taken : taken + 4])
    resumed.load_state_dict(states[-1])
    assert next(iter(resumed)).epoch == 1
    with pytest.raises(DatasetError, match="damaged"):
        resumed.load_state_dict(flattened(states[-1]) | {"era": 5})


@pytest.mark.parametrize("seed", range(12))
def test_each_sample_comes_once_through_any_resizes(large, seed):
    rng, state, runs, before = np.random.default_rng(seed), None, [], 0
    settings = SETTINGS[seed % 5] | ({"global_batches": 12} if seed % 4 == 3 else {})
    while True:
        loaders = ranks(large, int(rng.integers(1, 5)), state, **settings)
        count, length = (
            int(rng.integers(4 if seed % 4 == 3 else 14)) * loaders[0].accumulate,
            len(loaders[0]),
        )
        running = [iter(loader) for loader in loaders]
        taken = [list(islice(batches, count)) for batches in running]
        runs, state = runs + taken, loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        if count:
            assert "global_batches" in settings or taken[0][0].step == before
            if (before := taken[0][-1].step + 1) == length:
                break
    assert seen(*runs) == IDS


@pytest.mark.parametrize("small_partitions", ["estimated"], indirect=True)
def test_a_start_reads_only_the_chunks_of_two_partitions(tmp_path, monkeypatch):
    large = written(tmp_path, lambda _, rng: int(rng.integers(10, 60)), chunk_samples=20)
    read, read_table = set(), catalog.read_table
    monkeypatch.setattr(catalog, "read_table", lambda *a: read.add(a[1]) or read_table(*a))
    monkeypatch.setattr(selection, "PARTITION_SAMPLES", 90)
    loader = Loader(large, token_budget=400)
    assert len(loader) and next(iter(loader))
    assert 0 < len(read) < len(loader.source.catalog.chunks) / 3


@pytest.mark.parametrize("small_partitions", ["estimated"], indirect=True)
def test_no_batch_passes_the_budget_where_an_estimate_is_too_low(tmp_path, monkeypatch):
    """Samples of 52 tokens fill half a row, and those of 48 nearly all."""
    uneven = written(tmp_path, lambda n, _: 48 if n < 200 else 52, tasks=1)
    settings = {"token_budget": 100, "pack": True, "shuffle": False}
    loader = Loader(uneven, **settings)
    length, batches = len(loader), list(loader)
    assert len(batches) == length and seen(batches) == IDS
    assert max(batch.input_ids.numel() for batch in batches) == 100

    # An epoch that version 0.2 began ends on its own, wider batches.
    loader.load_state_dict(flattened(loader.state_dict(after=batches[4])) | {"checked": False})
    rest = list(loader)
    assert len(rest) < length - 5 and seen(batches[:5], rest) == IDS
    assert len(list(loader)) == length

    # Where nothing showed the shortfall beforehand, the run stops, and can go on.
    monkeypatch.setattr(source, "_DOUBTED_LOOSENESS", 9)
    stopped, before = Loader(uneven, **settings), []
    with pytest.raises(DatasetError, match="max_sequence_tokens=100"):
        before.extend(stopped)
    resumed = Loader(uneven, max_sequence_tokens=100, **settings)
    resumed.load_state_dict(stopped.state_dict())
    assert summary([*before, *resumed]) == summary(batches)


def test_later_partitions_and_the_next_epoch_are_planned_on_other_threads(large, monkeypatch):
    planned, make = [], epochs.EpochSampler._make_plan
    done = threading.Event()

    def watched(self, position):
        planned.append((position.epoch, position.partition, threading.get_ident()))
        plan = make(self, position)
        return (position.epoch and done.set()) or plan

    monkeypatch.setattr(epochs, "PLANNED_AHEAD_SAMPLES", 0)
    monkeypatch.setattr(epochs.EpochSampler, "_make_plan", watched)
    assert seen(Loader(large, batch_size=8)) == IDS and done.wait(30)
    assert [place[:2] for place in planned] == [*((0, turn) for turn in range(5)), (1, 0)]
    assert threading.get_ident() not in {place[2] for place in planned[1:]}


def test_a_dataset_is_read_whole_a_stretch_at_a_time(large):
    dataset = Dataset(large, tasks=["t0", "t2"])
    ids = [sample.sample_id for sample in dataset]
    assert ids == IDS[::3] + IDS[2::3] == dataset.sample_ids
    assert [dataset[n].sample_id for n in (0, 300, -1)] == [ids[0], ids[300], ids[-1]]
    with pytest.raises(DatasetError, match="samples are longer than max_sequence_tokens=58"):
        Loader(large, max_sequence_tokens=58)


@pytest.mark.parametrize("shape", [{"batch_size": 7}, {"token_budget": 400}])
def test_checking_the_lengths_reads_each_partitions_index_once(large, shape):
    measured = []

    def cost(counts):
        measured.append(len(counts["tokens"]))
        return counts["tokens"]

    Loader(large, balance=cost, max_sequence_tokens=100, **shape)
    assert len(measured) > 1 and sum(measured) == SAMPLES
