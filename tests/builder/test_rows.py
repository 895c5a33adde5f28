"""Every row is accounted for: rejects, expected counts, trials and dry runs."""

import errno
import json
import re

import pytest

import wds_build
from tests.builder import encoders
from tests.builder.running import FLAGS, contents, manifest, records, rejects
from tests.making import build, cell, picture, run_build, thinkmorph_row, write_parquet
from wds_build.encoders.protocol import Vision
from wds_build.pipeline.sample_builder import SampleBuilder
from wds_load import Dataset
from wds_load.errors import StoreError
from wds_load.storage.local import LocalStore
from wds_load.terminal import format_size

BAD_ROWS = {
    2: ({"reasoning_image_0": None}, "missing image", "reasoning_image_0"),
    5: ({"problem_image_0": cell(picture(200, 200)[:900])}, "damaged image", "cut"),
    11: ({"question": " \n"}, "empty text", "question"),
    12: ({"task": "Charts"}, "wrong task", "Charts"),
    19: ({"answer": "long " * 1000}, "too long", "--max-sequence-length"),
}
SHORT = ("--max-sequence-length", 1000)


@pytest.fixture
def faulty(tmp_path):
    rows = [thinkmorph_row(n) | BAD_ROWS.get(n, ({},))[0] for n in range(20)]
    write_parquet(tmp_path / "source/Mazes/a.parquet", rows, row_group_size=4)
    return tmp_path / "source"


def test_every_kind_of_bad_row_is_listed_and_the_rest_build(faulty, tmp_path, capsys):
    out = build(faulty, tmp_path / "out", *SHORT, "--on-error", "skip")
    assert [(r["file"], r["row"]) for r in rejects(out)] == [
        ("Mazes/a.parquet", row) for row in BAD_ROWS
    ]
    report = capsys.readouterr().out
    for reject, (_, kind, word) in zip(rejects(out), BAD_ROWS.values(), strict=True):
        assert word in reject["cause"]
        assert manifest(out)["statistics"]["rejects"][kind] == 1
        assert re.search(rf"{kind} +1\n", report)
    assert sorted(r["row"] for r in records(out)) == [n for n in range(20) if n not in BAD_ROWS]
    copy = out / manifest(out)["rejects"]["path"]
    assert copy.read_bytes() == (out / "rejects.jsonl").read_bytes()


@pytest.mark.slow
def test_a_bad_row_stops_the_build_and_the_policy_may_then_change(
    source, unbroken, tmp_path, capsys
):
    assert run_build(source, tmp_path, *FLAGS, "--on-error", "stop") == 1
    assert "Charts/a.parquet, row 13: answer is empty" in capsys.readouterr().err
    assert not (tmp_path / "dataset.json").exists()
    assert contents(build(source, tmp_path, *FLAGS)) == unbroken
    assert "resuming: 1 of 15" in capsys.readouterr().err


def test_the_path_tried_is_printed_and_never_stored(tmp_path, capsys):
    rows = [thinkmorph_row(0), thinkmorph_row(1, problem_image_0={"path": "gone.png"})]
    source, out = write_parquet(tmp_path / "rows/a.parquet", rows), tmp_path / "out"
    for flags in ((), ("--dry-run",)):
        run_build(source, out, *flags)
        assert str(tmp_path / "rows/gone.png") in "".join(capsys.readouterr())
    (reject,) = rejects(build(source, out, "--on-error", "skip"))
    assert "gone.png" in reject["cause"] and str(tmp_path) not in reject["cause"]


def test_a_build_that_keeps_nothing_fails(faulty, tmp_path, capsys):
    out = tmp_path / "out"
    assert run_build(faulty, out, "--max-sequence-length", 5, "--on-error", "skip") == 1
    assert "no row became a sample" in capsys.readouterr().err
    assert len(rejects(out)) == 20 and not (out / "dataset.json").exists()


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        (SampleBuilder, "draft", MemoryError()),
        (SampleBuilder, "_render", MemoryError()),
        (SampleBuilder, "_render", OSError(errno.EMFILE, "Too many open files")),
        (SampleBuilder, "finish", MemoryError()),
        (LocalStore, "read_into", StoreError("the network is down")),
    ],
)
@pytest.mark.slow
def test_a_fault_of_the_machine_is_no_bad_row(
    owner, method, error, source, unbroken, tmp_path, monkeypatch, capsys
):
    sound = getattr(owner, method)

    def failing(*arguments, **options):
        if (tmp_path / "build/0/units/0/0.json").exists():
            raise error
        return sound(*arguments, **options)

    build(source, tmp_path, *FLAGS, "--part", "1/15")
    build(source, tmp_path, *FLAGS, "--part", "0/15")
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, failing)
        assert run_build(source, tmp_path, *FLAGS) == 1
    assert (str(error) or "out of memory") in capsys.readouterr().err
    assert contents(build(source, tmp_path, *FLAGS)) == unbroken


@pytest.mark.slow
def test_rows_that_a_marker_has_lost_fail_the_build(source, tmp_path, capsys):
    build(source, tmp_path, *FLAGS, "--part", "1/2")
    path = tmp_path / "build/0/units/0/1.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rejects": []}))
    assert run_build(source, tmp_path, *FLAGS) == 1
    assert "do not add up to the source's 120 rows" in capsys.readouterr().err


@pytest.mark.slow
def test_expect(source, unbroken, tmp_path, capsys):
    assert run_build(source, tmp_path, *FLAGS, "--expect", "Mazes=97,A, b=1") == 1
    assert "Mazes has 96 rows, not 97; A, b has 0 rows" in capsys.readouterr().err
    assert not contents(tmp_path)
    assert run_build(source, tmp_path, *FLAGS, "--expect", "Charts=23,Mazes=96") == 1
    assert "met: Mazes has 94 samples, not 96" in capsys.readouterr().err
    assert not (tmp_path / "dataset.json").exists()
    assert contents(build(source, tmp_path, *FLAGS, "--expect", "Charts=23, Mazes=94")) == unbroken
    assert run_build(source, tmp_path, *FLAGS, "--expect", "Charts=24") == 1


@pytest.mark.slow
def test_duplicate_ids_fail_the_build(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "wds_build.pipeline.identity.sample_id", lambda task, file, row: f"{row:022x}00"
    )
    assert run_build(source, tmp_path, *FLAGS) == 1
    assert f"duplicate ids: more than one sample is {0:024x}" in capsys.readouterr().err
    assert not (tmp_path / "dataset.json").exists()


@pytest.mark.slow
def test_limit_takes_each_task_s_first_rows_across_files(source, tmp_path):
    build(source, tmp_path, *FLAGS, "--limit", 67)
    built = [(r["file"], r["row"]) for r in records(tmp_path) + rejects(tmp_path)]
    counts = {"Charts/a.parquet": 24, "Mazes/a.parquet": 64, "Mazes/b.parquet": 3}
    assert sorted(built) == [(file, row) for file, n in counts.items() for row in range(n)]
    assert run_build(source, tmp_path, "--verify") == 0


def test_limit_where_rows_name_their_own_tasks(tmp_path):
    tasks = "AABAABBACAAAAAAC"
    rows = [thinkmorph_row(n, task) for n, task in enumerate(tasks)]
    source = write_parquet(tmp_path / "all.parquet", rows, row_group_size=5)
    out = build(source, tmp_path / "out", "--limit", 2)
    assert sorted(r["row"] for r in records(out)) == [0, 1, 2, 5, 8, 15]
    (out / "timings.json").unlink()
    build(source, out, "--limit", 2)


def test_a_dry_run_foretells_the_build_with_no_weights_and_no_writing(
    faulty, tmp_path, monkeypatch, capsys
):
    out, flags = tmp_path / "out", (*SHORT, "--encoder", encoders.NAME)
    with monkeypatch.context() as patch:
        patch.setattr(encoders.Fake, "load", None)
        describe = Vision.info
        hashes = set()
        patch.setattr(Vision, "info", lambda own: hashes.add(own.hash_weights()) or describe(own))
        build(faulty, out, *flags, "--dry-run")
    assert hashes == {""}
    foretold = capsys.readouterr().out
    assert not out.exists()
    assert [int(n) for n in re.findall(r"a.parquet, row (\d+):", foretold)] == [*BAD_ROWS]
    build(faulty, out, *flags, "--on-error", "skip")
    report = capsys.readouterr().out
    assert report[: report.index("\nworker")] in foretold
    (shard,) = out.rglob("*.tar")
    assert f"Expect {format_size(shard.stat().st_size - 1024)}" in foretold


@pytest.mark.slow
def test_the_report_agrees_with_the_samples(source, tmp_path, capsys):
    samples = [*Dataset(build(source, tmp_path, *FLAGS), split=None)]
    report, lengths = capsys.readouterr().out, sorted(map(len, samples))
    assert "120 rows: 117 samples and 3 rejects" in report
    held = sum(s.task == "Mazes" and s.split == "validation" for s in samples)
    assert re.search(rf"Mazes +{94 - held} +{held} +94\n", report)
    spread = rf"tokens +{lengths[0]} +{lengths[58]} +{lengths[105]} +\d+ +{lengths[-1]}"
    assert re.search(rf"{spread} +{sum(lengths):,}\n", report)
    assert "caps chosen: 960 for 117" in report
    assert re.search(r"0 on cpu +120 ", report)


def test_the_report_counts_one_of_anything_in_the_singular(tmp_path, capsys):
    source = tmp_path / "rows.jsonl"
    source.write_text('{"text": "one"}\n{"text": ""}\n')
    for _ in range(2):
        build(source, tmp_path / "out", "--on-error", "skip")
    report = capsys.readouterr().out
    assert "2 rows: 1 sample and 1 reject\n" in report and ": 1 shard, " in report
    assert report.endswith("is already finished: 1 sample\n")


def test_captions_change_nothing_in_a_plain_text(tmp_path):
    def built(name, captions):
        def as_text(row):
            turns = [wds_build.Turn("user", [row["text"]])]
            return wds_build.Trajectory(turns, kind="text", captions=captions)

        wds_build.build([{"text": "Some words."}], tmp_path / name, "builtin", format=as_text)
        return records(tmp_path / name)

    assert built("with", ["A title"]) == built("without", [])
