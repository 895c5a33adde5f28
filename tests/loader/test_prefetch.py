"""What happens ahead of the training loop, on threads, for a loader and for a mixture alike."""

import multiprocessing
import pickle
import threading
import time
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from tests.loader.looking import summary
from wds_load import Batch, Loader, Mixture, Sample

OPTIONS = {"batch_size": 2, "pool_bytes": 30_000}


@pytest.fixture(params=["loader", "mixture"])
def make(request, cot):
    if request.param == "loader":
        return lambda **options: Loader(cot, **OPTIONS, **options)
    return lambda **options: Mixture({"a": cot, "b": cot}, {"a": 2, "b": 1}, **OPTIONS, **options)


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.slow
def test_a_busy_loop_decodes_and_collates_nothing_itself(make, made_here, at_once):
    batches = iter(make())
    for update in range(4):
        taken = [batch.to("meta") for batch in islice(batches, at_once)]
        assert all(len(batch.tasks) == 2 for batch in taken)
        assert set(made_here) == (set() if update else {Batch, Sample})
        made_here.clear()
        time.sleep(0.05)


def test_a_transform_runs_ahead_on_several_threads_and_keeps_the_order(make):
    second_done, threads = threading.Event(), set()

    def transform(batch):
        threads.add(threading.current_thread())
        assert batch.step != 0 or second_done.wait(30)
        if batch.step == 1:
            second_done.set()
        return {"batch": batch}

    results = [result["batch"] for result in islice(make(transform=transform), 20)]
    assert summary(results) == summary(islice(make(), 20))
    assert threading.current_thread() not in threads
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_the_state_counts_what_was_handed_out_and_not_what_was_transformed(make):
    ahead = threading.Event()
    reader, plain = make(transform=lambda batch: ahead.set() if batch.step == 6 else None), make()
    results = iter(reader)
    assert list(islice(results, 3)) == [None] * 3
    assert ahead.wait(30)
    assert reader.state_dict() == plain.state_dict(after=list(islice(plain, 3))[-1])


def test_a_transform_fails_in_its_turn_and_iterating_again_goes_on(make):
    failing = {5}

    def transform(batch):
        if batch.step in failing:
            raise KeyError(batch.step)
        return batch

    reader, batches = make(transform=transform), []
    with pytest.raises(KeyError):
        batches.extend(reader)
    assert len(batches) == 5
    failing.clear()
    assert summary([*batches, *islice(reader, 9)]) == summary(islice(make(), 14))


def ids_of(batch):
    return batch.sample_ids


@pytest.mark.slow
def test_a_transform_goes_on_through_a_fork_and_a_pickle(make):
    whole, reader = list(map(ids_of, islice(make(), 25))), make(transform=ids_of)
    assert list(islice(pickle.loads(pickle.dumps(reader)), 25)) == whole
    running = iter(reader)
    first = list(islice(running, 3))

    def finish():
        assert first + list(islice(running, 22)) == whole

    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    finish()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_a_transform_runs_in_dataloader_workers_too(cot):
    batches = DataLoader(Loader(cot, transform=ids_of), batch_size=None, num_workers=2)
    assert list(batches) == list(map(ids_of, Loader(cot)))


def test_a_transform_that_cannot_work_is_refused(make):
    with pytest.raises(ValueError, match="transform is 'flip'"):
        make(transform="flip")
