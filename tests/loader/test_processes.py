import copy
import multiprocessing
import pickle
import threading
from itertools import islice

import pytest
import torch.distributed

from tests.loader.looking import summary
from wds_load import Loader

SMALL_POOLS = {"batch_size": 2, "pool_bytes": 20_000}


def test_leaving_a_loop_early_stops_the_threads(cot, uncached):
    before, loader = set(threading.enumerate()), Loader(cot, **SMALL_POOLS)
    for _ in loader:
        threads = set(threading.enumerate()) - before
        break
    assert threads
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_copy_does_what_the_original_would_and_leaves_it_alone(cot, clone):
    loader, alone = Loader(cot), Loader(cot)
    epochs = summary(alone), summary(alone)
    assert summary(clone(loader)) == epochs[0]
    batches = iter(loader)
    taken = list(islice(batches, 3))
    twin, resumed = clone(loader), clone(loader)
    resumed.load_state_dict(twin.state_dict())
    assert summary(clone(resumed)) == epochs[0][3:]
    assert summary(twin) == epochs[0][3:]
    assert summary([*taken, *batches]) == epochs[0]


@pytest.mark.slow
def test_a_forked_child_goes_on_with_a_live_iterator(cot):
    loader, alone = Loader(cot, **SMALL_POOLS), Loader(cot, **SMALL_POOLS)
    epochs = summary(alone), summary(alone)
    batches = iter(loader)
    next(batches)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put((summary(batches), summary(loader))))
    child.start()
    try:
        assert results.get(timeout=60) == (epochs[0][1:], epochs[1])
    finally:
        child.kill()
        child.join()
    assert (summary(batches), summary(loader)) == (epochs[0][1:], epochs[1])


def place(loader):
    return loader.rank, loader.world_size


@pytest.mark.slow
def test_arguments_beat_the_process_group_which_beats_the_environment(cot, monkeypatch):
    assert place(Loader(cot)) == (0, 1)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    early, told = Loader(cot), Loader(cot, rank=1, world_size=2)
    assert [place(early), place(told), place(Loader(cot, world_size=1))] == [(2, 3), (1, 2), (0, 1)]
    torch.distributed.init_process_group("fake", rank=3, world_size=4, store=fake_store())
    try:
        assert place(Loader(cot)) == (3, 4)
        assert len(list(told)) == len(told)
        with pytest.raises(ValueError, match=r"made as rank 2 of 3.*now rank 3 of 4"):
            next(iter(early))
        with pytest.raises(ValueError, match="made as rank 2 of 3"):
            iter(
                torch.utils.data.DataLoader(
                    early, None, num_workers=1, multiprocessing_context="spawn"
                )
            )
    finally:
        torch.distributed.destroy_process_group()


def fake_store():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "two", "RANK": "0"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "rank is 2"),
    ],
)
def test_an_environment_that_names_no_rank_is_refused(cot, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        Loader(cot)
