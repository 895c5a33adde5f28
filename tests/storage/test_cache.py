"""The disk cache, as a store. A server's log says what was downloaded, and `du` what is kept."""

import errno
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import FileRef
from wds_load.storage import cached, open_store
from wds_load.storage.cache import BLOCK_BYTES

SHARDS = {name: random.Random(name).randbytes(5 * BLOCK_BYTES + 777) for name in ("a", "b")}
FILES = [FileRef.of(name, data) for name, data in SHARDS.items()]
TOTAL = sum(map(len, SHARDS.values()))


@pytest.fixture
def origin(tmp_path):
    (tmp_path / "origin").mkdir()
    for name, data in SHARDS.items():
        (tmp_path / "origin" / name).write_bytes(data)
    return tmp_path / "origin"


@pytest.fixture
def url(origin, faulty_http):
    return faulty_http.serve(origin)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def on_disk(folder):
    return int(subprocess.check_output(["du", "-sk", folder]).split()[0]) * 1024


def epoch(store, seed):
    """Read everything once, in shuffled ranges whose edges follow from the seed."""
    rng, ranges = random.Random(seed), []
    for name, data in SHARDS.items():
        edges = [0, *sorted(rng.sample(range(1, len(data)), 4)), len(data)]
        ranges += [(name, *edges[i : i + 2]) for i in range(5)]
    for name, start, end in rng.sample(ranges, len(ranges)):
        assert store.read_range(name, start, end) == SHARDS[name][start:end]


def requests_of(server, store, seed):
    before = len(server.requests)
    epoch(store, seed)
    return len(server.requests) - before


def test_ranges_with_other_edges_need_no_request(url, faulty_http, folder):
    store = cached(open_store(url), FILES, folder)
    assert requests_of(faulty_http, store, 0)
    assert faulty_http.bytes_sent == TOTAL == store.traffic.totals()["bytes"]
    for seed, again in enumerate(
        (pickle.loads(pickle.dumps(store)), cached(open_store(url + "/"), FILES, folder)), 1
    ):
        assert not requests_of(faulty_http, again, seed)
        assert again.traffic.totals() == {"bytes": 0, "requests": 0, "retries": 0, "cache_hits": 10}


@pytest.mark.parametrize("blocks", [0, 3])
def test_a_full_cache_downloads_only_the_bytes_that_it_lacks(url, faulty_http, folder, blocks):
    store = cached(open_store(url), FILES, folder, blocks * BLOCK_BYTES + BLOCK_BYTES // 2)
    assert store.read_range("a", 0, len(SHARDS["a"])) == SHARDS["a"]
    before = store.traffic.totals()["bytes"]
    epoch(store, 0)
    assert store.traffic.totals()["bytes"] - before == TOTAL - blocks * BLOCK_BYTES


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def shift(path):
    path.write_bytes(path.read_bytes()[BLOCK_BYTES + 8 :])


@pytest.mark.parametrize("harm", [flip, shift, lambda path: os.truncate(path, 9), Path.unlink])
def test_a_damaged_cache_mends_itself(url, faulty_http, folder, harm):
    store = cached(open_store(url), FILES, folder)
    epoch(store, 0)
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        harm(path)
    assert requests_of(faulty_http, store, 1)
    assert not requests_of(faulty_http, store, 2)


def test_the_folder_may_be_deleted_at_any_time(url, faulty_http, folder):
    store = cached(open_store(url), FILES, folder)
    epoch(store, 0)
    shutil.rmtree(folder)
    assert requests_of(faulty_http, store, 1) and not requests_of(faulty_http, store, 2)


def test_damage_that_came_from_the_store_can_be_forgotten(origin, folder):
    store, middle = cached(open_store(origin), FILES, folder), len(SHARDS["a"]) // 2
    flip(origin / "a")
    wrong = store.read_range("a", middle, middle + 1)
    flip(origin / "a")
    assert store.read_range("a", middle, middle + 1) == wrong
    assert store.forget("a", middle, middle + 1)
    epoch(store, 0)


def test_a_file_of_another_size_is_not_kept(origin, folder):
    store = cached(open_store(origin), FILES, folder)
    (origin / "a").write_bytes(bytes(2 * BLOCK_BYTES))
    assert store.read_into("a", 0, memoryview(bytearray(9))) == 2 * BLOCK_BYTES
    with pytest.raises(DatasetError, match="is cut"):
        store.read_range("a", 0, 3 * BLOCK_BYTES)
    (origin / "a").write_bytes(SHARDS["a"])
    epoch(store, 0)


def test_a_small_cache_keeps_its_part_and_its_size(url, faulty_http, folder):
    store = cached(open_store(url), FILES, folder, TOTAL // 2)
    epoch(store, 0)
    kept = {path: path.read_bytes() for path in folder.glob("*/*/*")}
    epoch(store, 1)
    assert store.traffic.totals()["cache_hits"]
    assert {path: path.read_bytes() for path in folder.glob("*/*/*")} == kept
    assert TOTAL // 2 - 2 * BLOCK_BYTES < on_disk(folder) <= TOTAL // 2
    del store
    cached(open_store(url), FILES, folder, BLOCK_BYTES)
    assert on_disk(folder) <= BLOCK_BYTES


def test_only_a_dataset_that_is_not_open_makes_room(origin, url, faulty_http, folder):
    folder.mkdir()
    (folder / "mine").write_bytes(b"the user's")
    limit, other = TOTAL + BLOCK_BYTES, faulty_http.serve(origin)
    first = cached(open_store(url), FILES, folder, limit)
    epoch(first, 0)
    epoch(cached(open_store(other), FILES, folder, limit), 0)
    assert not requests_of(faulty_http, first, 1)
    del first
    second = cached(open_store(other), FILES, folder, limit)
    assert requests_of(faulty_http, second, 1) and not requests_of(faulty_http, second, 2)
    assert on_disk(folder) <= limit and (folder / "mine").exists()


@pytest.mark.parametrize("fault", ["a file in the way", "no space"])
def test_a_cache_that_cannot_be_written_warns_once(url, folder, monkeypatch, caplog, fault):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("wds_load.storage.cache.SUSPEND_SECONDS", 0)
    if fault == "no space":
        monkeypatch.setattr(os, "pwritev", full)
    else:
        folder.touch()
    epoch(cached(open_store(url), FILES, folder), 0)
    (warning,) = caplog.messages
    assert str(folder) in warning


_HALF_A_WRITE = """
import os, signal, sys
from tests.storage.test_cache import FILES, epoch
from wds_load.storage import cached, open_store

def pwritev(descriptor, pieces, place, real=os.pwritev, blocks=[]):
    blocks += [place] * (len(pieces[1]) > 1000)
    if len(blocks) == 3:
        real(descriptor, [pieces[0], pieces[1][:100_000]], place)
        os.kill(os.getpid(), signal.SIGSTOP)
    return real(descriptor, pieces, place)

os.pwritev = pwritev
epoch(cached(open_store(sys.argv[1]), FILES, sys.argv[2]), 0)
"""


@pytest.mark.slow
def test_a_writer_that_is_stopped_and_then_killed_in_mid_write(
    url, faulty_http, folder, monkeypatch, caplog
):
    monkeypatch.setattr("wds_load.storage.cache.LOCK_SECONDS", 0.05)
    command = [sys.executable, "-c", _HALF_A_WRITE, url, folder]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as writer:
        try:
            assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
            epoch(cached(open_store(url), FILES, folder), 1)
            assert "keeps it locked" in caplog.text
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL
    store, before = (
        cached(open_store(url), FILES, folder, TOTAL + BLOCK_BYTES),
        faulty_http.bytes_sent,
    )
    epoch(store, 2)
    assert 0 < faulty_http.bytes_sent - before < TOTAL
    assert not requests_of(faulty_http, store, 3)
    assert on_disk(folder) <= TOTAL + BLOCK_BYTES


@pytest.mark.parametrize(
    ("place", "size", "message"),
    [
        (None, 10, "give cache_dir too"),
        ("s3://bucket/cache", None, "local folder"),
        ("", None, "local folder"),
        (True, None, "local folder"),
        *(("cache", size, "number of bytes") for size in (-1, "10GB", True, float("nan"))),
    ],
)
def test_wrong_arguments(origin, place, size, message):
    with pytest.raises(UsageError, match=message):
        cached(open_store(origin), FILES, place, size)
