"""Many reads in one system call give what plain reads give, or say that they did not."""

import os
import threading
from itertools import islice

import numpy as np
import pytest

from tests.loader.test_bundles import assert_as_stored, made
from tests.synthetic import write_dataset
from wds_load import Mixture
from wds_load.reading import records
from wds_load.storage import bulk_reads
from wds_load.storage.bulk_reads import BulkRead

CONTENT = np.random.default_rng(0).bytes(100_000)


@pytest.fixture
def descriptor(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    with open(tmp_path / "file", "rb") as file:
        if not bulk_reads._context.get()[0]:
            pytest.skip("this system has no io_submit")
        yield file.fileno()


def read(descriptors, offsets, sizes):
    return BulkRead(*np.broadcast_arrays(descriptors, offsets, sizes)).run()


@pytest.mark.parametrize("count", [1, 512, 513, 3000])
def test_the_reads_lie_end_to_end(descriptor, count):
    offsets, sizes = np.random.default_rng(count).integers(0, [[99_000], [999]], (2, count))
    wanted = b"".join(CONTENT[at : at + size] for at, size in zip(offsets, sizes, strict=True))
    assert read(descriptor, offsets, sizes) == wanted


def test_a_short_or_failed_read_gives_nothing_and_spoils_no_later_one(descriptor):
    assert read(descriptor, [0, 99_999], 2) is None
    assert read([descriptor, 1 << 20, descriptor], 0, 2) is None
    assert read(descriptor, [5, 0], 2) == CONTENT[5:7] + CONTENT[:2]


def test_a_forked_child_reads_too(descriptor):
    child = os.fork()
    if not child:
        os._exit(read(descriptor, [5], 2) != CONTENT[5:7])
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("positions", [3, 400])
@pytest.mark.parametrize("has_calls", [True, False])
def test_batches_are_the_same_with_or_without_them(
    tmp_path, monkeypatch, descriptor, positions, has_calls
):
    monkeypatch.setattr(records, "MAX_GROUP_BATCHES", 20)
    results, run = [], BulkRead.run
    monkeypatch.setattr(BulkRead, "run", lambda self: results.append(run(self)) or results[-1])
    if not has_calls:
        monkeypatch.setattr(bulk_reads, "_CALLS", None)
    assert_as_stored(write_dataset(tmp_path / "data", made(positions, 100)), 1 << 30, batch_size=2)
    if not results:
        pytest.skip("this file system does not say what it has cached")
    assert {each is not None for each in results} == {has_calls}


def test_a_mixture_has_no_thread_for_each_key(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FILLED_AHEAD_BYTES", 0)
    folder = write_dataset(tmp_path, made(3, 70))
    names = [f"copy{number}" for number in range(20)]
    mixture = Mixture(dict.fromkeys(names, folder), dict.fromkeys(names, 1), batch_size=1)
    before = threading.active_count()
    assert max(threading.active_count() for _ in islice(mixture, 400)) < before + 10
