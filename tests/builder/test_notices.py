"""Notices in the reports and the manifest, `--strict`, `--ignore`, and splits by name."""

import json

import pytest

from tests.builder.running import manifest, records, rejects
from tests.making import build, run_build
from tests.sources.reading import open_source, write_jsonl
from wds_build.notices import MAX_COLUMNS
from wds_load.inspect.cli import main as inspect

LINE = "unused column mood: 2, first in a.jsonl, row 1; "


def chats(count, **more):
    return [{"question": f"Q{n}", "answer": "A"} | more for n in range(count)]


def counts(out):
    return {notice["kind"]: notice["count"] for notice in manifest(out)["statistics"]["notices"]}


@pytest.fixture
def hinted(tmp_path):
    write_jsonl(tmp_path / "rows/a.jsonl", chats(1) + chats(2, mood="H"))
    return tmp_path / "rows"


def test_every_report_has_them(hinted, tmp_path, capsys):
    out = tmp_path / "out"
    for flags in (["--dry-run"], []):
        build(hinted, out, *flags)
        assert f"notice: {LINE}" in capsys.readouterr().out
    assert inspect(["summary", str(out)]) == 0
    assert f"notices\n  {LINE}" in capsys.readouterr().out
    assert inspect(["summary", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["notices"] == manifest(out)["statistics"]["notices"]
    write_jsonl(hinted / "b.jsonl", chats(3, mood="H", answer="B"))
    assert counts(build(hinted, out, "--append")) == {"unused column mood": 5}


def test_strict_stops_and_goes_on_once_the_column_is_ignored(hinted, tmp_path, capsys):
    assert run_build(hinted, tmp_path / "out", "--strict") == 1
    assert (
        "a.jsonl, row 1: --strict refuses its notice, unused column mood" in capsys.readouterr().err
    )
    out = build(hinted, tmp_path / "out", "--strict", "--ignore", "mood")
    assert (len(records(out)), counts(out)) == (3, {})
    out = build(hinted, tmp_path / "skipped", "--strict", "--on-error", "skip")
    assert [reject["row"] for reject in rejects(out)] == [1, 2]


def test_strict_holds_for_units_that_were_built_without_it(hinted, tmp_path, capsys):
    assert run_build(hinted, tmp_path / "out", "--expect", "default=2") == 1
    assert run_build(hinted, tmp_path / "out", "--strict") == 1
    assert LINE in capsys.readouterr().err
    assert counts(build(hinted, tmp_path / "out", "--strict", "--ignore", "mood")) == {}


def test_the_column_of_groups_is_used(hinted, tmp_path):
    assert counts(build(hinted, tmp_path / "out", "--group-by", "mood", "--on-error", "skip")) == {}


@pytest.mark.slow
def test_any_number_of_columns_takes_bounded_room(tmp_path, capsys):
    rows = [row | {f"{n}\x1b\ud800" + "x" * 500: 1} for n, row in enumerate(chats(600))]
    found = counts(build(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out"))
    assert (len(found), sum(found.values())) == (MAX_COLUMNS + 1, 600)
    assert max(map(len, found)) < 150 and "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "flags"),
    [
        ("thinkmorph-like", []),
        ("thinkmorph-like", ["--format", "thinkmorph-text"]),
        ("chat/llamafactory/data/mllm_demo.json", []),
        ("chat/llamafactory/data/v1_dpo_demo.jsonl", []),
        ("chat/llamafactory/data/v1_multimodal_demo.jsonl", ["--media-root", "chat/llamafactory"]),
        ("chat/qwen_vl_finetune/demo", ["--media-root", "chat/qwen_vl_finetune"]),
    ],
)
def test_clean_data_gives_none(shared, monkeypatch, path, flags):
    monkeypatch.chdir(shared / "data")
    source = open_source(path, *flags)
    rows = [(f, row) for f in source.files for row in source.rows(f, source.scan(f).blocks)]
    assert rows and [notice for row in rows for notice in source.read(*row)[1]] == []


def test_files_split_by_name_are_listed_and_the_flag_overrides(tmp_path, capsys):
    for name in ("dev/a", "b"):
        write_jsonl(tmp_path / f"rows/{name}.jsonl", chats(1))

    def splits(name, *flags):
        built = records(build(tmp_path / "rows", tmp_path / name, *flags))
        return {record["task"]: record["split"] for record in built}

    for flags, found in ((["--dry-run"], {}), ([], {"dev": "validation", "default": "train"})):
        assert splits("named", *flags) == found
        assert (
            "in validation by name (--split-of overrides): dev/a.jsonl\n" in capsys.readouterr().out
        )
    assert set(splits("train", "--split", "train").values()) == {"train"}
    assert set(splits("test", "--split", "test").values()) == {"test"}
    assert "by name" not in capsys.readouterr().out
    assert run_build(tmp_path / "rows", tmp_path / "test") == 1
    assert '--split was "test", and is now unset' in capsys.readouterr().err


def test_a_file_that_is_passed_over(hinted, tmp_path, capsys):
    (hinted / "more.pdf").write_bytes(b"rows")
    line = "file passed over: unknown kind: 1, first more.pdf; "
    for flags in ([], ["--dry-run"]):
        assert run_build(hinted, tmp_path / "out", "--ignore=mood", "--strict", *flags) == 1
        assert line in capsys.readouterr().err and not (tmp_path / "out").exists()
    out = build(hinted, tmp_path / "out", "--ignore=mood")
    assert line in capsys.readouterr().out
    write_jsonl(hinted / "b.jsonl", chats(1))
    build(hinted, out, "--ignore=mood", "--append")
    assert counts(out) == {"file passed over: unknown kind": 1}
    assert (
        counts(build(hinted, tmp_path / "b", "--strict", "--ignore=mood", "--ignore=file*")) == {}
    )


def test_a_held_out_file_can_be_appended(tmp_path):
    out = build(write_jsonl(tmp_path / "a.jsonl", chats(1)), tmp_path / "out")
    build(write_jsonl(tmp_path / "b.jsonl", chats(1)), out, "--append", "--split", "dev")
    assert {r["file"]: r["split"] for r in records(out)} == {
        "a.jsonl": "train",
        "b.jsonl": "validation",
    }
