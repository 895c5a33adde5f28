"""What is read, and what is held, on the way from shards to batches."""

import errno
import multiprocessing
import os
import resource
import threading
import time
import tracemalloc
from itertools import islice

import numpy as np
import pytest

from tests.synthetic import random_sample, repeat_shards, write_dataset
from wds_load import Dataset, DatasetError, Loader
from wds_load.reading import prefetch, ranges
from wds_load.reading.records import Records
from wds_load.storage import local
from wds_load.storage.local import LocalStore

POOL = 1 << 20


def samples(count):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 200, (count, 2)).tolist()
    return [random_sample(n, rng, 10 + a, [b], f"task{n % 3}") for n, (a, b) in enumerate(sizes)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    made = samples(1500)
    return write_dataset(tmp_path_factory.mktemp("stream"), made), made


@pytest.mark.parametrize("share", [1, 0.93, 0.5, 0.02])
@pytest.mark.slow
def test_any_share_of_the_samples_comes_back_as_written(stored, monkeypatch, any_cache, share):
    """Dense ranges are read in place and sparse ones compacted, into buffers that are reused."""
    monkeypatch.setattr(ranges, "RANGE_BYTES", 100_000)
    folder, made = stored
    rng = np.random.default_rng(1)
    wanted = {sample.sample_id: sample for sample in made if rng.random() < share}
    batches = list(Loader(folder, subset=list(wanted), pool_bytes=POOL // 4, lanes=3))
    assert {s.sample_id: s for batch in batches for s in batch.samples} == wanted
    assert {s.sample_id: s for s in Dataset(folder, subset=list(wanted))} == wanted


@pytest.mark.slow
def test_a_rank_reads_little_more_than_its_share(stored, monkeypatch, uncached):
    sizes, read_into = [], LocalStore.read_into

    def counting(self, path, start, buffer):
        sizes.append(len(buffer))
        return read_into(self, path, start, buffer)

    monkeypatch.setattr(LocalStore, "read_into", counting)
    # As by default, a gap that is read through is no longer than one of a pool's runs.
    monkeypatch.setattr(ranges, "GAP_BYTES", POOL // 16)
    total = sum(file.stat().st_size for file in stored[0].rglob("*.tar"))
    assert total > 20 * POOL
    for rank in range(4):
        sizes.clear()
        list(Loader(stored[0], pool_bytes=POOL, rank=rank, world_size=4))
        assert total / 5 < sum(sizes) < 1.05 * total / 4 + 2 * POOL


@pytest.mark.slow
def test_memory_is_flat_over_an_epoch_ten_times_as_long(tmp_path, monkeypatch, uncached):
    # On a crowded machine this loop would at times count as busy, and get batches made ahead.
    monkeypatch.setattr(prefetch, "SLOW_STEP_SECONDS", 60)

    def peak(times):
        folder = repeat_shards(write_dataset(tmp_path / str(times), samples(1000)), times)
        loader = Loader(folder, pool_bytes=4 * POOL)
        tracemalloc.start()
        try:
            assert sum(len(batch) for batch in loader) == 1000 * times
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short, long = peak(1), peak(10)
    assert 4 * POOL < short < 12 * POOL
    assert long < 1.25 * short


@pytest.mark.slow
def test_few_batches_are_held_however_small_their_samples_are(tmp_path):
    rng = np.random.default_rng(0)
    write_dataset(tmp_path, [random_sample(number, rng, 4) for number in range(1500)])
    loader = Loader(tmp_path, batch_size=1, token_budget=10_000, pack=True)
    tracemalloc.start()
    try:
        sizes = [3 * batch.input_ids.nbytes for batch in loader]
        assert tracemalloc.get_traced_memory()[1] < 200 * max(sizes)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_an_iterator_goes_on_in_a_forked_child(stored, monkeypatch, any_cache):
    parent, forked, read_into = os.getpid(), threading.Event(), LocalStore.read_into

    def stalling(self, path, start, buffer):
        if os.getpid() == parent and start:
            forked.wait()
        return read_into(self, path, start, buffer)

    def finish():
        assert sorted([first, *rest], key=lambda sample: sample.sample_id) == stored[1]

    monkeypatch.setattr(ranges, "RANGE_BYTES", 100_000)
    monkeypatch.setattr(LocalStore, "read_into", stalling)
    rest = iter(Dataset(stored[0]))
    first = next(rest)
    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    forked.set()
    finish()
    child.join(60)
    assert child.exitcode == 0


@pytest.fixture(params=[200, 600], ids=["small", "large"])
def cached(tmp_path, request):
    rng = np.random.default_rng(0)
    made = [random_sample(number, rng, 20, [request.param]) for number in range(40)]
    (shard,) = write_dataset(tmp_path, made, 64 << 20).rglob("*.tar")
    if LocalStore(str(shard.parent)).resident(shard.name, 0, 1, True) is None:
        pytest.skip("this file system cannot say what it has cached")
    return tmp_path, shard, made


def test_the_page_cache_is_the_shuffle_buffer_of_a_local_shard(cached, monkeypatch):
    (folder, shard, made), fetched, read_into = cached, [], LocalStore.read_into
    monkeypatch.setattr(LocalStore, "read_into", lambda *a: fetched.append(1) or read_into(*a))

    def evict():
        with shard.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    assert list(Dataset(folder)) == made and not fetched
    evict()
    assert list(Dataset(folder)) == made and not fetched
    # A file system that keeps nothing in it is read into a buffer.
    monkeypatch.setattr(local, "_load_into_cache", lambda *_: None)
    evict()
    assert list(Dataset(folder)) == made and fetched


def test_a_mount_that_cannot_say_what_is_cached_is_asked_once(cached, monkeypatch):
    """The question is put on the loop's thread, and opening a file there may take long."""
    asked = []

    def unsupported(*_):
        asked.append(1)
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(ranges, "RANGE_BYTES", 100_000)
    monkeypatch.setattr(local, "_is_cached", unsupported)
    assert list(Dataset(cached[0])) == cached[2] and len(asked) == 1


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_damage_to_a_cached_shard_is_found(cached, damage):
    folder, shard, _ = cached
    data = bytearray(shard.read_bytes())
    data[len(data) // 3] ^= damage == "flip"
    shard.write_bytes(data[:-512] if damage == "cut" else data)
    with pytest.raises(DatasetError, match=shard.name):
        list(Loader(folder))


def test_a_failed_read_of_a_cached_shard_names_it(cached, monkeypatch):
    def failing(read):
        def fail(descriptor, wanted, offset, *flags):
            if 500_000 < offset < cached[1].stat().st_size and not flags:
                raise OSError(errno.EIO, "Input/output error")
            return read(descriptor, wanted, offset, *flags)

        return fail

    for name in ("pread", "preadv"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    with pytest.raises(DatasetError, match=f"{cached[1].name}: Input/output error"):
        list(Loader(cached[0]))


@pytest.mark.slow
def test_batches_are_made_ahead_in_order_and_through_a_fork(cached, monkeypatch):
    folder, _, made = cached
    monkeypatch.setattr("wds_load.reading.records.MAX_GROUP_BATCHES", 2)
    makers, arrays = set(), Records.arrays
    monkeypatch.setattr(
        Records, "arrays", lambda *a: makers.add(threading.get_ident()) or arrays(*a)
    )
    batches = iter(Loader(folder, batch_size=2, shuffle=False))
    first = [batch for batch in islice(batches, 3) if not time.sleep(0.05)]
    assert len(makers) == 2

    def finish():
        codes = [batch.visual_codes_packed.numpy() for batch in (*first, *batches)]
        assert (
            np.concatenate(codes) == np.concatenate([s.visual_codes_packed for s in made])
        ).all()

    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    finish()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_many_cached_shards_do_not_use_up_the_open_files(cached):
    rng = np.random.default_rng(0)
    made = [random_sample(number, rng, 20, [300]) for number in range(300)]
    folder, before = write_dataset(cached[0] / "many", made, 1), len(os.listdir("/proc/self/fd"))
    held = [len(os.listdir("/proc/self/fd")) - before for _ in Loader(folder)]
    assert 0 < max(held) < 150

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 100, limits[1]))
    try:
        assert sum(map(len, Loader(folder))) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
