"""Units, passes and compaction: how work is cut, and that the cut does not show in the bytes."""

import threading
import time

import pytest
import torch

from tests.builder import encoders
from tests.builder.running import FLAGS, contents, manifest, records
from tests.making import build, run_build, thinkmorph_row, write_parquet
from wds_build.pipeline.sample_builder import SampleBuilder
from wds_build.rows.source import RowSource
from wds_build.run.worker import Worker
from wds_load.index.build_files import read_progress
from wds_load.storage import open_store
from wds_load.storage.local import LocalStore

FAKE = (*FLAGS, "--encoder", encoders.NAME, "--device", "cpu")
ENCODE = encoders.Fake.encode


def patches(images):
    return sum(image.size for image in images) // (3 * 32 * 32)


@pytest.mark.slow
def test_bits_that_depend_on_the_pass_do_not_depend_on_the_workers(source, tmp_path, monkeypatch):
    passes = []

    def encode(self, images):
        passes.append(images)
        return [codes + patches(images) for codes in ENCODE(self, images)]

    monkeypatch.setattr(encoders.Fake, "encode", encode)
    whole = build(source, tmp_path / "whole", *FAKE, "--patch-budget", 40, "--workers", 1)
    for part in ("2/3", "0/3", "1/3"):
        build(source, tmp_path / "parts", *FAKE, "--patch-budget", 40, "--part", part)
    assert contents(tmp_path / "parts") == contents(whole)
    assert max(map(patches, passes)) <= 40 < sum(map(patches, passes)) / len(passes) * 1.5


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.OutOfMemoryError, "CUDA out of memory"),
        (
            RuntimeError,
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`",
        ),
    ],
)
@pytest.mark.slow
def test_out_of_gpu_memory_halves_the_pass_and_goes_on(
    kind, message, source, tmp_path, monkeypatch, capsys
):
    expected, failures = contents(build(source, tmp_path / "roomy", *FAKE)), []

    def encode(self, images):
        if patches(images) > room:
            failures.append(patches(images))
            raise kind(message)
        return ENCODE(self, images)

    monkeypatch.setattr(encoders.Fake, "encode", encode)
    room = 15
    assert run_build(source, tmp_path / "tight", *FAKE) == 1
    assert "out of memory on one image of 128x128" in capsys.readouterr().err
    room = 30
    failures.clear()
    assert contents(build(source, tmp_path / "tight", *FAKE)) == expected
    assert 0 < len(failures) < 8
    assert "going on with --patch-budget" in capsys.readouterr().err


@pytest.mark.slow
def test_the_encoder_goes_on_while_a_unit_is_stored(source, tmp_path, monkeypatch):
    passes, write = threading.Semaphore(0), LocalStore.write
    waited = []

    def encode(self, images):
        passes.release()
        return ENCODE(self, images)

    def held_write(store, path, data):
        if path.endswith(".tar") and not waited:
            waited.extend(passes.acquire(timeout=60) for _ in range(3))
        write(store, path, data)

    monkeypatch.setattr(encoders.Fake, "encode", encode)
    monkeypatch.setattr(LocalStore, "write", held_write)
    build(source, tmp_path, *FAKE)
    assert waited == [True] * 3


@pytest.mark.parametrize(
    ("owner", "method", "seconds", "limit"),
    [
        (encoders.Fake, "encode", 2, "the encoder"),
        (SampleBuilder, "_render", 0.5, "preparing rows"),
    ],
)
@pytest.mark.slow
def test_the_report_names_the_slow_stage(
    owner, method, seconds, limit, source, tmp_path, monkeypatch, capsys
):
    quick = getattr(owner, method)

    def slow(*arguments, **options):
        time.sleep(seconds)
        return quick(*arguments, **options)

    monkeypatch.setattr(owner, method, slow)
    build(source / "Charts", tmp_path, *FAKE, "--workers", 1, "--limit", 4)
    assert f"{limit}\n" in capsys.readouterr().out


def test_one_large_row_group_divides_and_a_worker_reads_it_once(tmp_path, monkeypatch):
    source = write_parquet(tmp_path / "a.parquet", [thinkmorph_row(n) for n in range(50)], 50)
    monkeypatch.setattr("wds_build.run.job.MIN_PART_COST", 100_000)
    opened, rows = [], RowSource.rows
    monkeypatch.setattr(RowSource, "rows", lambda *given: opened.append(1) or rows(*given))
    out = build(source, tmp_path / "out", "--part", "1/2")
    progress = read_progress(open_store(out))
    assert len(progress.plan.units) > 8 and 20 <= progress.rows_done <= 30 and len(opened) == 1
    build(source, out)
    assert [(r["row"], r["pid"]) for r in records(out)] == [(n, f"p{n}") for n in range(50)]


def test_a_worker_given_one_unit_at_a_time_keeps_its_encoder_and_its_place(tmp_path, monkeypatch):
    source = write_parquet(tmp_path / "a.parquet", [thinkmorph_row(n) for n in range(20)], 20)
    monkeypatch.setattr("wds_build.run.job.MIN_PART_COST", 100_000)
    expected = contents(build(source, tmp_path / "streamed", *FAKE))
    events = []
    streamed, load, rows = Worker.build, encoders.Fake.load, RowSource.rows

    def one_at_a_time(worker, numbers, progress=None):
        for number in numbers:
            events.append("unit")
            streamed(worker, [number], progress)

    monkeypatch.setattr(Worker, "build", one_at_a_time)
    monkeypatch.setattr(encoders.Fake, "load", lambda *given: events.append("load") or load(*given))
    monkeypatch.setattr(RowSource, "rows", lambda *given: events.append("open") or rows(*given))
    assert contents(build(source, tmp_path / "stepped", *FAKE)) == expected
    assert events.count("unit") > 2 and events.count("load") == events.count("open") == 1


@pytest.mark.slow
def test_compacted_shards_are_those_that_one_unit_would_write(source, tmp_path, monkeypatch):
    flags = ("--on-error", "skip", "--validation-fraction", 0.2)
    compacted = manifest(build(source, tmp_path / "compacted", *flags))
    monkeypatch.setattr("wds_build.run.job.WANTED_UNITS", 1)
    assert manifest(build(source, tmp_path / "whole", *flags)) == compacted


@pytest.mark.slow
def test_finishing_reads_only_the_small_partial_shards(source, tmp_path, monkeypatch):
    read = []
    read_whole, read_into = LocalStore.read, LocalStore.read_into

    def counted_whole(store, path, limit=None):
        data = read_whole(store, path, limit)
        if path.endswith((".tar", ".pile")):
            read.append(len(data))
        return data

    def counted_range(store, path, start, buffer):
        if path.endswith((".tar", ".pile")):
            read.append(len(buffer))
        return read_into(store, path, start, buffer)

    monkeypatch.setattr(LocalStore, "read", counted_whole)
    monkeypatch.setattr(LocalStore, "read_into", counted_range)
    shards = manifest(build(source, tmp_path, *FLAGS))["shards"]
    assert max(read) <= 20_000 and sum(read) < sum(shard["tar"]["size"] for shard in shards)
    assert max(shard["tar"]["size"] for shard in shards) <= 40_000
