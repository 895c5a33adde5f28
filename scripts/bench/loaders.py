"""The same samples in each loader's own format, and one shuffled epoch from each.

An epoch yields, for each batch of 8: sample numbers, `input_ids`, `labels`, `attention_mask`,
packed codes, both generated masks, `image_grid_thw` and the transitions' spans. The peers store
only what those need, check no checksum, and share one numpy collate. Only ours is then moved.
"""

import io
import math
import os
import random
import struct
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from itertools import islice, takewhile
from operator import attrgetter, itemgetter
from pathlib import Path

import boto3
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming.cache import Cache
from zephon import Pipeline
from zephon.io import Dataset as ZephonDataset
from zephon.work import StaticMixtureWorkSource

from scripts.bench.workloads import BATCH, SHARD_BYTES, samples_of
from tests.synthetic import write_dataset
from wds_load import Loader, Mixture
from wds_load.format.spans import pack_rows, unpack_rows
from wds_load.storage import open_store

PEER_SHARD_BYTES = 64_000_000
CACHE_ROWS = 64
# These run only when they are named, and need not be installed otherwise.
OTHERS, OTHERS_MODULE = ("mosaic", "energon"), "scripts.bench.other_loaders"


def checks(ids, labels, mask, codes, generated, flat, grids, spans):
    """Numbers that add up over batches, however the samples were divided among those."""
    return [
        int(total)
        for total in (
            (ids * mask).sum(),
            (labels != -100).sum(),
            codes.numel(),
            ids[generated].sum(),
            flat.sum(),
            grids.sum(),
            (spans[:, 6] - spans[:, 5]).sum(),
        )
    ]


def sample_checks(sample):
    """What a sample adds to the `checks`, from its own fields."""
    ids, events = sample.input_ids, sample.transitions
    spans = [(*e.source_sequence_spans, *e.target_sequence_spans) for e in events]
    spans += [2 * event.target_visual_spans for event in events]
    drawn = [image.span for image in sample.images if image.generated]
    return [
        ids.sum(),
        sample.loss_spans[0].length,
        len(sample.record["codes"]),
        sum(ids[span.start : span.end].sum() for span in drawn),
        sum(span.length for span in drawn),
        sum(sum(image.grid.thw) for image in sample.images),
        sum(span.length for own in spans for span in own),
    ]


def peer_row(number, sample):
    """Its tables are ready for `collate`, which need only move them to their place."""
    images = [(i.span.start, i.positions, i.generated, *i.grid.thw) for i in sample.images]
    spans = []
    for index, direction, part, start, end in unpack_rows(sample.record["transitions"], 5):
        spans.append((index, direction, part, start, end))
        if part == 2:
            # Only a sample's last image is generated.
            spans.append((index, direction, 3, 0, end - start))
    return {
        "number": number,
        "input_ids": sample.record["input_ids"],
        "loss_start": sample.loss_spans[0].start,
        "codes": sample.record["codes"],
        "images": pack_rows(images),
        "spans": pack_rows(spans),
    }


def write_all(folder, workload, scale, others=False):
    """Writes each sample's `checks` too."""
    samples = samples_of(workload, scale)
    write_dataset(folder / "ours", samples, SHARD_BYTES)
    np.save(folder.with_suffix(".npy"), [sample_checks(sample) for sample in samples])
    rows, count = [peer_row(number, sample) for number, sample in enumerate(samples)], len(samples)
    for name in ("webdataset", "torch.load", "parquet"):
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
    table = pa.Table.from_pylist(rows)
    step = math.ceil(count / math.ceil(table.nbytes / PEER_SHARD_BYTES))
    for first in range(0, count, step):
        file = folder / "parquet" / f"{first:08}.parquet"
        pq.write_table(table.slice(first, step), file, compression="none", use_dictionary=False)
    if others:
        import_module(OTHERS_MODULE).write(folder, rows)


_FIELDS = itemgetter("number", "input_ids", "loss_start", "codes", "images", "spans")
_ARRAYS = ("input_ids", "codes")
_SPAN, _IMAGE = struct.Struct("<5i"), struct.Struct("<6i")


def collate(rows):
    rows = [*map(_FIELDS, rows)] if isinstance(rows[0], dict) else rows
    numbers, tokens, loss_starts, codes, images, spans = zip(*rows, strict=True)
    ids = np.zeros((len(rows), max(map(len, tokens)) // 4), np.int64)
    labels, mask, generated = np.full_like(ids, -100), np.zeros_like(ids), np.zeros(ids.shape, bool)
    joined = np.frombuffer(bytearray().join(codes), np.uint8)
    flat, grids, placed, code, drawn = np.zeros(len(joined) // 128, bool), [], [], 0, 0
    for i, (data, start) in enumerate(zip(tokens, loss_starts, strict=True)):
        own = np.frombuffer(data, np.int32)
        ids[i, : len(own)], mask[i, : len(own)] = own, 1
        labels[i, start : len(own)] = own[start:]
        shifts = 0, 0, code, drawn
        for index, direction, part, first, last in _SPAN.iter_unpack(spans[i]):
            placed += i, i, index, direction, part, first + shifts[part], last + shifts[part]
        for first, positions, is_generated, *grid in _IMAGE.iter_unpack(images[i]):
            if is_generated:
                generated[i, first : first + positions] = flat[code : code + positions] = True
                drawn += positions
            code += positions
            grids += grid
    tables = np.array(grids).reshape(-1, 3), np.array(placed).reshape(-1, 7)
    return numbers, *map(torch.from_numpy, (ids, labels, mask, joined, generated, flat, *tables))


def in_batches(rows):
    # litdata's iterator starts again whenever `iter` is called on it, as `islice` does.
    rows = (row for row in rows)
    while batch := list(islice(rows, BATCH)):
        yield collate(batch)


_WHOLE = attrgetter(
    "sample_ids",
    *("input_ids", "labels", "attention_mask", "visual_codes_packed"),
    *("generated_sequence_mask", "generated_flat_mask", "image_grid_thw", "transition_spans"),
)


def ours(url, device, mixture=False, **settings):
    if mixture:
        endless = Mixture({"stored": url}, {"stored": 1}, batch_size=BATCH, **settings)
        batches = takewhile(lambda batch: batch.epoch == 0, endless)
    else:
        batches = Loader(url, batch_size=BATCH, **settings)
    for batch in batches:
        yield _WHOLE(batch.to(device))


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


def stock_litdata(url, decode, workers=0, ahead=8):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        where = {"cache_dir": folder, "max_cache_size": "25GB"} if "://" in url else {}
        dataset = StreamingDataset(
            url, shuffle=True, max_pre_download=ahead, batch_decode=decode, **where
        )
        if workers:
            options = {"num_workers": workers, "multiprocessing_context": "fork"}
            yield from StreamingDataLoader(dataset, batch_size=BATCH, collate_fn=collate, **options)
        else:
            yield from in_batches(dataset)


def stock_zephon(url, runner):
    """It reads others' formats. Each shard is shuffled within itself, as litdata's are."""
    cache = {"enabled": "://" in url, "root": tempfile.mkdtemp()}
    if "://" in url:
        os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    dataset = ZephonDataset.from_path("train", url)
    # It leaves out a last chunk that is not full.
    chunk = math.gcd(len(dataset), 2000)
    work = StaticMixtureWorkSource([dataset], {"train": 1.0}, chunk, shuffle_within_shard=True)
    pipeline = Pipeline(work).prefetch() if "://" in url else Pipeline(work)
    pipeline = pipeline.batch(BATCH, drop_last=False)
    for batch in pipeline.options(runner=runner, io_options={"cache": cache}):
        yield collate([record.payload for record in batch.records])


def other(name, url, **settings):
    return import_module(OTHERS_MODULE).STOCK[name](url, **settings)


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
    {"folder": "litdata-dict", "decode": "all"},
    *({"decode": decode} for decode in (0, "all")),
]
_ZEPHON = [
    {"runner": "inline"},
    {"runner": "threads"},
    {"folder": "litdata-tuple", "runner": "inline"},
]
# By default it readies 64 samples ahead, and sleeps for 7 ms whenever those run out.
_MOSAIC = [{"ahead": 4096}, {"ahead": 100_000}, {"ahead": 4096, "workers": 2}]
PEERS = ("webdataset", "litdata", "zephon", "torch.load", *OTHERS)
# Each loader's function, the folder that it reads, and its settings to try on disk and on S3.
LOADERS = {
    "ours": (ours, "ours", [{}], [{}]),
    # About as much shuffling as the peers do, in place of the default 256 MiB.
    "ours, small pool": (ours, "ours", *[[{"pool_bytes": 32 << 20}]] * 2),
    # A mixture goes on, so near the epoch's end it requests a pool of the next, which is timed too.
    "ours, mixture, small pool": (ours, "ours", *[[{"mixture": True, "pool_bytes": 32 << 20}]] * 2),
    "webdataset": (
        stock_webdataset,
        "webdataset",
        [{}, {"workers": 2}],
        [{}, {"curl": True}, {"workers": 2}],
    ),
    "litdata": (
        stock_litdata,
        "litdata-tuple",
        [*_LITDATA, {"decode": 0, "workers": 2}],
        # With workers, its light epoch from S3 never ends.
        [*_LITDATA, {"decode": 0, "ahead": 2}],
    ),
    "zephon": (stock_zephon, "parquet", _ZEPHON, _ZEPHON),
    "torch.load": (torch_cache, "torch.load", [{}], []),
    "mosaic": (partial(other, "mosaic"), "mosaic", _MOSAIC, []),
    "energon": (partial(other, "energon"), "energon", [{}, {"workers": 2}], []),
    "raw read": (raw_read, "ours", *[[{"threads": 2}, {"threads": 8}]] * 2),
}


def folder_of(name, settings):
    return settings.get("folder", LOADERS[name][1])
