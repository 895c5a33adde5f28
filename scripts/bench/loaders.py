"""The same samples in each loader's own format, and one shuffled epoch from each.

An epoch yields, for each batch of 8: sample numbers, `input_ids`, `labels`, `attention_mask` and
packed codes. The peers store only what those need, check no checksum, and share one numpy collate.
"""

import io
import os
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice, takewhile
from operator import itemgetter
from pathlib import Path

import boto3
import msgpack
import numpy as np
import torch
import webdataset
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming.cache import Cache

from tests.synthetic import random_sample, write_dataset
from wds_load import Loader, Mixture
from wds_load.storage import open_store

BATCH = 8
PEER_SHARD_BYTES = 64_000_000
CACHE_ROWS = 64


def heavy(number, rng):
    positions = rng.integers(256, 901, 2).tolist()
    return random_sample(number, rng, int(rng.integers(150, 601)), positions, vocabulary=151_000)


def light(number, rng):
    return random_sample(number, rng, int(rng.integers(60, 1021)), [4], vocabulary=151_000)


WORKLOADS = {"heavy": (heavy, 3000), "light": (light, 100_000)}


def write_all(folder, make, count):
    """Returns the totals that a whole epoch must add up to."""
    rng = np.random.default_rng(0)
    samples = [make(number, rng) for number in range(count)]
    write_dataset(folder / "ours", samples, 256_000_000)
    rows = [
        {
            "number": number,
            "input_ids": sample.input_ids.astype(np.int32).tobytes(),
            "loss_start": sample.loss_spans[0].start,
            "codes": sample.visual_codes_packed.tobytes(),
        }
        for number, sample in enumerate(samples)
    ]
    for name in ("webdataset", "torch.load"):
        (folder / name).mkdir()
    pattern = str(folder / "webdataset" / "%04d.tar")
    with webdataset.ShardWriter(pattern, count, PEER_SHARD_BYTES, verbose=0, mtime=0) as writer:
        for row in rows:
            writer.write({"__key__": str(row["number"]), "bin": msgpack.packb(row)})
    # litdata stores a dict and a tuple in different ways, and either may be the faster.
    for form in ("dict", "tuple"):
        (folder / f"litdata-{form}").mkdir()
        chunks = Cache(str(folder / f"litdata-{form}"), chunk_bytes=PEER_SHARD_BYTES)
        for row in rows:
            chunks[row["number"]] = row if form == "dict" else tuple(row.values())
        chunks.done()
        chunks.merge()
    for first in range(0, count, CACHE_ROWS):
        shard = [
            row | {k: torch.frombuffer(bytearray(row[k]), dtype=torch.uint8) for k in _ARRAYS}
            for row in rows[first : first + CACHE_ROWS]
        ]
        torch.save(shard, folder / "torch.load" / f"{first}.pt")
    tokens, targets = sum(map(len, samples)), sum(s.loss_spans[0].length for s in samples)
    return count, tokens, targets, sum(len(row["codes"]) for row in rows)


_FIELDS = itemgetter("number", "input_ids", "loss_start", "codes")
_ARRAYS = ("input_ids", "codes")


def collate(rows):
    rows = [*map(_FIELDS, rows)] if isinstance(rows[0], dict) else rows
    numbers, tokens, loss_starts, codes = zip(*rows, strict=True)
    ids = np.zeros((len(rows), max(map(len, tokens)) // 4), np.int64)
    labels, mask = np.full_like(ids, -100), np.zeros_like(ids)
    for i, (data, start) in enumerate(zip(tokens, loss_starts, strict=True)):
        own = np.frombuffer(data, np.int32)
        ids[i, : len(own)], mask[i, : len(own)] = own, 1
        labels[i, start : len(own)] = own[start:]
    joined = np.frombuffer(bytearray().join(codes), np.uint8)
    return numbers, *map(torch.from_numpy, (ids, labels, mask, joined))


def in_batches(rows):
    # litdata's iterator starts again whenever `iter` is called on it, as `islice` does.
    rows = (row for row in rows)
    while batch := list(islice(rows, BATCH)):
        yield collate(batch)


def ours(url, mixture=False, **settings):
    if mixture:
        endless = Mixture({"stored": url}, {"stored": 1}, batch_size=BATCH, **settings)
        batches = takewhile(lambda batch: batch.epoch == 0, endless)
    else:
        batches = Loader(url, batch_size=BATCH, **settings)
    for batch in batches:
        tensors = batch.input_ids, batch.labels, batch.attention_mask, batch.visual_codes_packed
        yield batch.sample_ids, *tensors


@cache
def _s3_client(process):
    return boto3.client("s3")


def _open_s3(url, *_, **__):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    body = _s3_client(os.getpid()).get_object(Bucket=bucket, Key=key)["Body"]
    return io.BufferedReader(body._raw_stream, 1 << 20)


def stock_webdataset(url, workers=0, curl=False):
    shards = [f"{url}/{file.path}" for file in open_store(url).list()]
    webdataset.gopen_schemes["s3"] = _open_s3
    if curl:
        sign = _s3_client(os.getpid()).generate_presigned_url
        names = [dict(zip(("Bucket", "Key"), s[5:].split("/", 1), strict=True)) for s in shards]
        authority = os.environ["AWS_CA_BUNDLE"]
        shards = [f"pipe:curl -sf --cacert {authority} '{sign('get_object', n)}'" for n in names]
    pipeline = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(1000)
    pipeline = pipeline.map(lambda item: msgpack.unpackb(item["bin"]))
    pipeline = pipeline.batched(BATCH, collation_fn=collate)
    yield from _through_workers(pipeline, workers) if workers else pipeline


def _through_workers(dataset, workers):
    return torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context="fork"
    )


def stock_litdata(url, form, decode, workers=0, ahead=8):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        where = {"cache_dir": folder, "max_cache_size": "25GB"} if "://" in url else {}
        dataset = StreamingDataset(
            f"{url}-{form}", shuffle=True, max_pre_download=ahead, batch_decode=decode, **where
        )
        if workers:
            options = {"num_workers": workers, "multiprocessing_context": "fork"}
            yield from StreamingDataLoader(dataset, batch_size=BATCH, collate_fn=collate, **options)
        else:
            yield from in_batches(dataset)


def torch_cache(url):
    files = sorted(Path(url).glob("*.pt"))
    random.Random(0).shuffle(files)
    # Unpickling without `weights_only` is the faster of its two ways.
    shards = (torch.load(file, weights_only=False) for file in files)
    rows = (row for shard in shards for row in random.sample(shard, len(shard)))
    yield from in_batches(row | {k: row[k].numpy().data for k in _ARRAYS} for row in rows)


def raw_read(url, threads):
    """Our shards' bytes into buffers that are reused, with nothing done to them."""
    store, step, held = open_store(url), 4 << 20, threading.local()

    def read(place):
        file, start = place
        if not hasattr(held, "buffer"):
            held.buffer = memoryview(bytearray(step))
        store.read_into(file.path, start, held.buffer[: min(step, file.size - start)])

    files = [file for file in store.list("shards") if file.path.endswith(".tar")]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, [(file, at) for file in files for at in range(0, file.size, step)]))
    return iter(())


_LITDATA = [
    {"form": "dict", "decode": "all"},
    *({"form": "tuple", "decode": decode} for decode in (0, "auto", "all")),
]
# Each loader's function, the folder that it reads, and its settings to try on disk and on S3.
LOADERS = {
    "ours": (ours, "ours", [{}], [{}]),
    # About as much shuffling as the peers do, in place of the default 256 MiB.
    "ours, small pool": (ours, "ours", *[[{"pool_bytes": 32 << 20}]] * 2),
    # A mixture never ends, so it also reads a pool of the next epoch, which these times count
    # against it. With the default pool that is half as many bytes again.
    "ours, mixture": (ours, "ours", *[[{"mixture": True}]] * 2),
    "ours, mixture, small pool": (ours, "ours", *[[{"mixture": True, "pool_bytes": 32 << 20}]] * 2),
    "webdataset": (
        stock_webdataset,
        "webdataset",
        [{}, {"workers": 2}],
        [{}, {"curl": True}, {"workers": 2}],
    ),
    "litdata": (
        stock_litdata,
        "litdata",
        [*_LITDATA, {"form": "tuple", "decode": 0, "workers": 2}],
        # With workers, its light epoch from S3 never ends.
        [*_LITDATA, {"form": "tuple", "decode": 0, "ahead": 2}],
    ),
    "torch.load": (torch_cache, "torch.load", [{}], []),
    "raw read": (raw_read, "ours", [{"threads": 2}], [{"threads": 2}, {"threads": 8}]),
}
