"""`loader.stats()`, against counts made from outside."""

import json
import pickle
import time

import pytest

from tests.loader.looking import ranks
from wds_load import Dataset, Loader
from wds_load.storage.local import LocalStore


def cost(length):
    return length + length**2 / 24576


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"token_budget": 700, "buckets": True}])
def test_the_useful_share_is_that_of_all_ranks_batches_so_far(cot, options):
    loaders = ranks(cot, 3, tail="repeat", **options)
    useful = spent = 0
    for step in zip(*loaders, strict=True):
        useful += sum(cost(len(s)) for batch in step if not batch.repeated for s in batch.samples)
        spent += 3 * max(len(b.input_ids) * cost(b.input_ids.shape[1]) for b in step)
        for loader in loaders:
            assert loader.stats()["useful_share"] == pytest.approx(useful / spent)
    assert sum(loader.stats()["samples"] for loader in loaders) == len(loaders[0].source)


def test_reads_and_waits_are_counted_and_the_loops_own_time_is_not(cot, monkeypatch, uncached):
    sizes, read_into = [], LocalStore.read_into

    def slow(self, path, start, buffer):
        time.sleep(0 if sizes else 0.2)
        sizes.append(len(buffer))
        return read_into(self, path, start, buffer)

    monkeypatch.setattr(LocalStore, "read_into", slow)
    dataset = Dataset(cot)
    list(dataset)
    sizes.clear()
    loader = Loader(dataset, batch_size=16, transform=len)
    assert not any(loader.stats().values())
    started, busy = time.monotonic(), 0
    for _ in loader:
        time.sleep(0.05)
        busy += 0.05
    stats = json.loads(json.dumps(loader.stats()))
    assert 0.2 <= stats["waited_seconds"] <= time.monotonic() - started - busy
    assert (stats["bytes"], stats["requests"]) == (sum(sizes), len(sizes))
    assert (stats["batches"], stats["retries"], stats["cache_hits"]) == (len(loader), 0, 0)
    assert not any(pickle.loads(pickle.dumps(loader)).stats().values())
