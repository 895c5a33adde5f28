"""`Dataset(cache_dir=)` under a loader, against an S3 server whose requests a relay records."""

import hashlib
import json
import os
import signal
import threading

import numpy as np
import pytest

from tests.servers.relay import Relay
from tests.storage.test_cache import flip, on_disk
from tests.storage.test_limited import FORK, together
from tests.synthetic import random_sample, write_dataset
from wds_load import Dataset, DatasetError, Loader


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """12 MB, in six shards."""
    rng = np.random.default_rng(0)
    samples = (random_sample(number, rng, 40, (100, 120)) for number in range(400))
    return write_dataset(tmp_path_factory.mktemp("dataset"), samples, 2_200_000)


@pytest.fixture
def relay(folder, s3, s3_server, monkeypatch):
    s3_server.put_folder(folder, s3)
    with Relay(s3_server.endpoint) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay


def shard_requests(relay):
    count = sum(request.path.endswith(".tar") for request in relay.requests)
    relay.requests.clear()
    return count


def epoch_of(dataset, epoch, rank=0, world_size=1):
    loader = Loader(dataset, batch_size=4, pool_bytes=1 << 20, rank=rank, world_size=world_size)
    loader.set_epoch(epoch)
    return [[b.sample_ids, hashlib.sha256(b.visual_codes.numpy()).hexdigest()] for b in loader]


def die_in_mid_write():
    write, blocks = os.pwritev, iter(range(8))

    def pwritev(descriptor, pieces, place):
        if len(pieces[1]) > 1000 and next(blocks, None) is None:
            write(descriptor, [pieces[0], pieces[1][:1000]], place)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, pieces, place)

    os.pwritev = pwritev


@pytest.mark.slow
@pytest.mark.parametrize("limit", [13_000_000, 6_000_000])
def test_two_ranks_share_a_cache_that_a_killed_one_left(folder, s3, relay, tmp_path, limit):
    cache, sizes, over = tmp_path / "cache", [], threading.Event()

    def run(epoch, rank):
        found = epoch_of(Dataset(s3, cache_dir=cache, cache_bytes=limit), epoch, rank, 2)
        (tmp_path / f"{epoch}-{rank}").write_text(json.dumps(found))

    def watch():
        while not over.wait(0.01):
            sizes.append(sum(path.stat().st_blocks * 512 for path in cache.rglob("*")))

    killed = FORK.Process(target=lambda: (die_in_mid_write(), run(0, 0)))
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL and shard_requests(relay)
    requests = []
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    for epoch in range(3):
        together(*(lambda e=epoch, r=rank: run(e, r) for rank in range(2)))
        requests.append(shard_requests(relay))
    over.set()
    watcher.join()
    for epoch, rank in np.ndindex(3, 2):
        found = json.loads((tmp_path / f"{epoch}-{rank}").read_text())
        assert found == epoch_of(folder, epoch, rank, 2)
    assert 0.9 * limit < max(*sizes, on_disk(cache)) <= limit
    assert requests[0] and any(requests[1:]) == (limit < 12_000_000)


@pytest.mark.slow
def test_a_sparse_selection_and_flipped_bits(folder, s3, relay, tmp_path):
    ids = np.random.default_rng(0).choice(Dataset(folder).sample_ids, 80, replace=False).tolist()
    dataset, plain = Dataset(s3, subset=ids, cache_dir=tmp_path), Dataset(folder, subset=ids)
    for epoch, downloads in enumerate([True, False, False, True, False]):
        if epoch == 3:
            [*map(flip, tmp_path.glob("*/*/*"))]
        assert epoch_of(dataset, epoch) == epoch_of(plain, epoch)
        assert bool(shard_requests(relay)) == downloads


def test_a_shard_that_was_mended_is_not_read_from_the_cache(tmp_path):
    rng = np.random.default_rng(0)
    out = write_dataset(tmp_path / "out", [random_sample(n, rng, 400) for n in range(8)])
    (shard,) = out.rglob("*.tar")
    flip(shard)
    dataset = Dataset(out, cache_dir=tmp_path / "cache")
    with pytest.raises(DatasetError, match="checksum"):
        list(dataset)
    flip(shard)
    assert len([*dataset]) == 8
    with pytest.raises(ValueError, match="the Dataset that opens"):
        Dataset(dataset, cache_dir=tmp_path)
