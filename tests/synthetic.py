"""Large datasets in little time: samples of random content, and shards listed many times."""

import dataclasses

import numpy as np

from wds_build.run.finish import CHUNK_SAMPLES, read_sidecars, write_index, write_shard_tables
from wds_build.run.shards import ShardWriter
from wds_load.format.manifest import FileRef, Manifest, TokenizerInfo
from wds_load.format.record import Origin, TokenSequence, make_sample
from wds_load.format.sample import Grid, Part, PlacedImage
from wds_load.format.spans import Span
from wds_load.index.dataset_files import encode_manifest, read_manifest, read_sidecar
from wds_load.layout.codes import BUILTIN
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.vocabulary import builtin_vocabulary
from wds_load.layout.writer import TransitionPiece, find_transitions
from wds_load.sampling.batching import ExampleIndex
from wds_load.storage import open_store

# Rows and the range of tokens of four tasks, shaped like ThinkMorph's.
THINKMORPH_TASKS = ((6000, 700, 1900), (6000, 900, 2400), (6000, 400, 900), (7000, 1000, 2200))


def random_sample(
    number, rng, text_tokens, positions=(), task="default", vocabulary=256, columns=None
):
    """Text, then images of those many positions with the last one generated, then as much text."""
    length = text_tokens + sum(positions)
    ids = rng.integers(0, vocabulary, length, np.int32)
    images, start, first = [], text_tokens // 2, 0
    for place, count in enumerate(positions, 1):
        whole = Span(0, count)
        generated = place == len(positions)
        images.append(
            PlacedImage(Grid(1, count), whole.moved(start), whole.moved(first), generated)
        )
        start, first = start + count, first + count
    question, answer = Span(0, text_tokens // 2), Span(start, length)
    parts = (
        Part(0, "user", "text", question),
        *(Part(i.generated, ("user", "assistant")[i.generated], "image", i.span) for i in images),
        Part(1, "assistant", "answer", answer),
    )
    pieces = [
        *(TransitionPiece(i.span, i.span, i.code_span) for i in images[-1:]),
        TransitionPiece(answer, answer),
    ]
    prefix = images[-1].span.start if images else start
    laid = TokenSequence(ids, prefix, (answer,), tuple(images), parts, find_transitions([pieces]))
    origin = Origin(f"{number:024x}", task, file="random.parquet", row=number)
    return make_sample(
        origin,
        laid,
        pad_id=256,
        code_spec=BUILTIN.codes,
        codes=rng.bytes(128 * first),
        columns=columns,
    )


def write_dataset(out, samples, shard_size=1 << 20):
    """A finished dataset of those samples, with the built-in tokenizer and code."""
    store, words = open_store(out), builtin_vocabulary()
    packer = ShardWriter(shard_size)
    written = [shard.store(store) for sample in samples for shard in packer.add(sample)]
    written += [shard.store(store) for shard in packer.finish()]
    shards = tuple(sorted(written, key=lambda shard: (shard.task, shard.split)))
    file = FileRef.of("tokenizer.json", words.definition.encode())
    store.write(file.path, words.definition.encode())
    tokenizer = TokenizerInfo(file, words.size, words.pad_id, words.eos_id, words.control_ids)
    layout = dataclasses.asdict(LayoutSettings())
    index = write_index(store, read_sidecars(store, shards))
    manifest = Manifest("builtin", "random", tokenizer, BUILTIN, layout, {}, shards, index)
    store.write("dataset.json", encode_manifest(manifest))
    return out


def repeat_shards(dataset, times):
    """List every shard of a dataset `times` times, in place. Ids then repeat, and reads work."""
    store = open_store(dataset)
    manifest = read_manifest(store)
    sidecars = [table for s in manifest.shards for table in [read_sidecar(store, s)] * times]
    shards = tuple(shard for shard in manifest.shards for _ in range(times))
    repeated = dataclasses.replace(manifest, shards=shards, index=write_index(store, sidecars))
    store.write("dataset.json", encode_manifest(repeated))
    return dataset


def repeat_pieces(dataset, samples):
    """List each shard to fill a piece of the index, and those pieces to reach `samples`."""
    store = open_store(dataset)
    manifest, shards, index = read_manifest(store), [], []
    for shard in manifest.shards:
        times = CHUNK_SAMPLES // shard.samples
        piece = write_index(store, [read_sidecar(store, shard)] * times)
        pieces = -(-samples // (manifest.samples * times))
        shards, index = shards + [shard] * times * pieces, index + [*piece] * pieces
    repeated = dataclasses.replace(
        manifest,
        shards=tuple(shards),
        index=tuple(index),
        shard_tables=write_shard_tables(store, shards),
    )
    store.write("dataset.json", encode_manifest(repeated))
    return dataset


def thinkmorph_items(seed=0):
    """An index of 25,000 samples for the planner alone, at 128 bytes of codes a position."""
    rng = np.random.default_rng(seed)
    by_task = [rng.integers(low, high + 1, rows) for rows, low, high in THINKMORPH_TASKS]
    return stored_items(by_task, lambda lengths: lengths * 4 + (lengths - 250) * 128 + 2500)


def long_tail_items(seed=0):
    """200,000 log-normal lengths: median 1,000, sigma 0.9, from 64 to 16,000."""
    lengths = np.random.default_rng(seed).lognormal(np.log(1000), 0.9, 200_000).clip(64, 16_000)
    return stored_items([lengths.astype(np.int64)], lambda lengths: lengths * 104 + 2500)


def stored_items(by_task, sizes_of=lambda lengths: np.full(len(lengths), 156_000)):
    """Each task's lengths, in shards of 256 MiB."""
    lengths = np.concatenate(by_task)
    sizes, runs, run_tasks, first = sizes_of(lengths), [], [], 0
    for task, rows in enumerate(map(len, by_task)):
        shards = np.cumsum(sizes[first : first + rows]) // (256 << 20)
        starts = first + np.flatnonzero(np.diff(shards, prepend=-1))
        runs, run_tasks, first = [*runs, *starts], run_tasks + [task] * len(starts), first + rows
    return ExampleIndex(lengths, sizes, np.array([*runs, first]), np.array(run_tasks))
