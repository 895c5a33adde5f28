"""The loader over remote stores, sound and faulty."""

import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from tests.servers.faulty_http import FAULTS, TIMEOUTS
from tests.synthetic import random_sample, repeat_shards, write_dataset
from wds_load import Dataset, DatasetError, Loader

ORDER = {"batch_size": 4, "seed": 3, "pool_bytes": 60_000, "lanes": 3}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    rng = np.random.default_rng(0)
    samples = [random_sample(n, rng, 20 + n % 50, (4, 9), task="ab"[n % 2]) for n in range(200)]
    return write_dataset(tmp_path_factory.mktemp("streamed"), samples, 60_000)


def contents(loader):
    return [(list(b.sample_ids), b.input_ids.tolist(), b.labels.tolist()) for b in loader]


@pytest.fixture(scope="module")
def from_disk(dataset):
    batches = contents(Loader(dataset, **ORDER))
    assert sum(len(ids) for ids, _, _ in batches) == 200
    return batches


@pytest.mark.slow
def test_batches_through_a_faulty_server_equal_those_from_disk(
    dataset, from_disk, faulty_http, monkeypatch
):
    monkeypatch.setenv("WDS_TIMEOUT_SECONDS", "0.5")
    faulty_http.inject(*FAULTS, *TIMEOUTS, every=2)
    assert contents(Loader(faulty_http.serve(dataset), **ORDER)) == from_disk
    assert set(faulty_http.injected) == {*FAULTS, *TIMEOUTS}


@pytest.fixture(params=["folder", "http", "s3", "hub"])
def publish(request):
    get = request.getfixturevalue
    return {
        "folder": str,
        "http": lambda folder: get("faulty_http").serve(folder),
        "s3": lambda folder: get("s3_server").put_folder(folder, get("s3")),
        "hub": lambda folder: get("hub").put_folder("me/data", folder),
    }[request.param]


def flipped(data):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


DAMAGE = {
    "missing": (lambda shard, other: shard.unlink(), "does not exist"),
    "cut": (lambda shard, other: shard.write_bytes(shard.read_bytes()[:9000]), "is cut"),
    "emptied": (lambda shard, other: shard.write_bytes(b""), "is cut"),
    "altered": (lambda shard, other: shard.write_bytes(flipped(shard.read_bytes())), "is altered"),
    "replaced": (lambda shard, other: shutil.copy(other, shard), "is (cut|altered or replaced)"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.slow
def test_damage_gives_an_error_that_names_the_shard(dataset, tmp_path, publish, kind, waits):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    shard, other = sorted(copy.rglob("*.tar"))[:2]
    harm, message = DAMAGE[kind]
    harm(shard, other)
    with pytest.raises(DatasetError, match=f"{shard.name} {message}"):
        contents(Loader(publish(copy), **ORDER))
    assert not waits


def test_an_unfinished_dataset_fails_at_once(dataset, tmp_path, publish, waits):
    copy = shutil.copytree(dataset, tmp_path / "copy", ignore=lambda *_: ["dataset.json"])
    with pytest.raises(DatasetError, match="unfinished"):
        Loader(publish(copy))
    assert not waits


def test_wrong_credentials_fail_at_once(s3, s3_server, waits):
    if not s3_server.is_minio:
        pytest.skip("moto checks no credentials")
    with pytest.raises(DatasetError, match=r"dataset\.json: access is refused"):
        Loader(s3, storage_options={"key": "nobody", "secret": "wrong"})
    assert not waits


def test_start_up_takes_two_requests_and_a_sample_one(dataset, faulty_http, tmp_path):
    many = repeat_shards(shutil.copytree(dataset, tmp_path / "many"), 50)
    assert len(Loader(faulty_http.serve(many), **ORDER)) > 2000
    assert len(faulty_http.requests) == 2

    remote = Dataset(faulty_http.serve(dataset))
    wanted = remote.sample_ids[77]
    faulty_http.requests.clear()
    faulty_http.bytes_sent = 0
    assert np.array_equal(remote[wanted].input_ids, Dataset(dataset)[wanted].input_ids)
    assert len(faulty_http.requests) == 1 and faulty_http.bytes_sent < 6000


def expect(loader, batches):
    loader.set_epoch(0)
    assert contents(loader) == batches


@pytest.mark.slow
def test_a_loader_on_s3_survives_fork_and_pickling(dataset, from_disk, s3, s3_server):
    loader = Loader(s3_server.put_folder(dataset, s3), **ORDER)
    expect(loader, from_disk)
    expect(pickle.loads(pickle.dumps(loader)), from_disk)

    # The child is made while the parent's threads are reading.
    loader.set_epoch(0)
    running = iter(loader)
    start = contents([next(running)])
    child = multiprocessing.get_context("fork").Process(target=expect, args=(loader, from_disk))
    child.start()
    assert start + contents(running) == from_disk
    child.join(120)
    assert child.exitcode == 0


def hold_all_but_the_first_shard(server, dataset, fault):
    first = json.loads((dataset / "dataset.json").read_text())["shards"][0]["tar"]["path"]
    server.gate = lambda r: fault if ".tar" in r.path and first not in r.path else None
    return server.serve(dataset)


@pytest.mark.parametrize("fault", [(429, {"Retry-After": 600}), "silence", "stall"], ids=str)
def test_leaving_a_loop_ends_reads_and_waits(dataset, faulty_http, fault, monkeypatch):
    monkeypatch.setenv("WDS_TIMEOUT_SECONDS", "600")
    before = set(threading.enumerate())
    samples = iter(Dataset(hold_all_but_the_first_shard(faulty_http, dataset, fault)))
    next(samples)
    while len(faulty_http.injected) < 3:
        time.sleep(0.01)
    ours = [t for t in set(threading.enumerate()) - before if t.name.startswith("wds-load")]
    del samples
    for thread in ours:
        thread.join(30)
    assert ours and not any(thread.is_alive() for thread in ours)


@pytest.mark.slow
def test_waits_do_not_hold_up_the_exit(dataset, faulty_http):
    url = hold_all_but_the_first_shard(faulty_http, dataset, (503, {"Retry-After": 600}))
    script = f"from wds_load import Dataset; kept = iter(Dataset({url!r})); next(kept)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert faulty_http.injected
