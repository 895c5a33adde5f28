"""Kept columns in every subcommand, against the rows that they came from."""

import json
import shutil
from collections import Counter

import msgpack
import pytest
from playwright.sync_api import expect

from tests.format.freeze import index_chunks_of
from tests.inspector.datasets import build_rows, edit_table, manifest_of, save
from wds_build.cli import main as build_main
from wds_load.index import statistics

ROWS = [
    {
        "text": "x" * (10 + n),
        "level": n % 4,
        "score": n / 100 if n else float("-inf"),
        "origin": ["web", "<b>book</b>", None][n % 3],
        "checked": n < 10,
        "logprobs": [-0.5, -n],
    }
    for n in range(60)
]
KEPT = [name for name in ROWS[0] if name != "text"]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    flags = [word for name in KEPT for word in ("--keep-column", name)]
    with index_chunks_of(16):
        folder = tmp_path_factory.mktemp("scored")
        dataset = build_rows(folder, {"rows": ROWS}, *flags, "--shard-size", "12KB")
    assert len(manifest_of(dataset)["index"]) > 2
    return dataset


@pytest.fixture(autouse=True)
def few_pieces_at_once(monkeypatch):
    monkeypatch.setattr("wds_load.index.selection.CHUNKS_AT_ONCE", 2)


def test_show_and_export_have_the_rows_values(inspect, scored, tmp_path):
    kept = {name: ROWS[7][name] for name in KEPT}
    assert inspect.json("show", scored, "--row", 7)["columns"] == kept
    assert 'column origin: "<b>book</b>"' in inspect("show", scored, "--row", 7)
    inspect("export", scored, "-o", tmp_path, "--where", "level>=2", "--where", "origin==web")
    lines = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    chosen = [row for row in ROWS if row["level"] >= 2 and row["origin"] == "web"]
    assert [line["columns"] for line in lines] == [{n: row[n] for n in KEPT} for row in chosen]


def test_where_narrows_every_subcommand(inspect, scored, tmp_path):
    for words in (["summary"], ["plan"], ["subset", "-n", 99, "-o", tmp_path / "subset.json"]):
        assert inspect.json(*words, scored, "--where", "checked==true")["samples"] == 10
    assert inspect.json("show", scored, "--where", "score>0.5")["source"]["row"] == 51
    assert "no sample is left" in inspect.error("summary", scored, "--where", "level>9")
    assert "'levl'" in inspect.error("summary", scored, "--where", "levl>9")


def test_the_summary_describes_each_column_from_the_index(inspect, scored, tmp_path):
    bare = shutil.copytree(scored, tmp_path / "bare", ignore=shutil.ignore_patterns("shards"))
    text = " ".join(inspect("summary", bare).split())
    for line in (
        "checked truth values in 60 samples; false (50), true (10)",
        "level numbers in 60 samples; from 0 to 3; 0 (15), 1 (15), 2 (15), 3 (15)",
        "logprobs lists or long texts in 60 samples",
        'origin text in 40 samples; "web" (20), "<b>book</b>" (20)',
        "score numbers in 60 samples; from 0.01 to 0.59; 60 values",
    ):
        assert line in text
    tar = scored / manifest_of(scored)["shards"][0]["tar"]["path"]
    assert [*inspect.json("summary", tar)["columns"]] == sorted(KEPT)


@pytest.mark.parametrize("name", ["level", "origin", "checked"])
def test_totals_by_value(inspect, scored, name):
    tokens = Counter()
    for row in ROWS[20:] if name == "level" else ROWS:
        tokens[row[name]] += len(row["text"]) + 1
    where = ["--where", "score>=0.2"] if name == "level" else []
    groups = inspect.json("summary", scored, "--by", name, *where)["by"]["groups"]
    assert {group["value"]: group["tokens"] for group in groups} == tokens
    assert ("(none)" in inspect("summary", scored, "--by", name)) == (name == "origin")


@pytest.mark.parametrize("limit", [1000, 20])
def test_many_numbers_are_counted_in_ranges(inspect, scored, monkeypatch, limit):
    monkeypatch.setattr(statistics, "MAX_VALUES", limit)
    *ranges, last = inspect.json("summary", scored, "--by", "score")["by"]["groups"]
    assert (last["value"], last["samples"]) == ("-Infinity", 1)
    assert [group["start"] for group in ranges] == [n / 20 for n in range(12)]
    for group in ranges:
        assert group["samples"] == sum(group["start"] <= r["score"] < group["end"] for r in ROWS)


def test_columns_that_cannot_be_counted(inspect, scored, cot, monkeypatch):
    assert "holds lists" in inspect.error("summary", scored, "--by", "logprobs")
    assert "--keep-column" in inspect.error("summary", cot, "--by", "level")
    monkeypatch.setattr(statistics, "MAX_VALUES", 1)
    assert "different texts" in inspect.error("summary", scored, "--by", "origin")


@pytest.mark.parametrize("table", ["sidecar", "keys"])
@pytest.mark.parametrize("lie", ["value", "type", "absent", "cut"])
def test_verify_compares_the_indexs_columns_with_the_records(inspect, scored, tmp_path, table, lie):
    dataset = shutil.copytree(scored, tmp_path / "copy")
    manifest = manifest_of(dataset)
    file = manifest["shards"][0]["index"] if table == "sidecar" else manifest["index"][0]["keys"]

    def change(content):
        kept = dict(content["kept"])
        levels = kept.pop("level")
        first = {"value": msgpack.packb(3), "type": msgpack.packb(False), "cut": b""}
        content["kept"] = [*kept.items()]
        if lie in first:
            content["kept"].append(("level", first[lie] + levels[1:]))

    edit_table(dataset, file, change)
    save(dataset, manifest)
    faults = inspect.json("verify", dataset, status=1)["faults"]
    assert all(f["file"] == file["path"] and "column 'level'" in f["problem"] for f in faults)
    if lie in ("value", "type"):
        assert [f["sample_id"] for f in faults] == [inspect.json("show", scored)["sample_id"]]


def test_lost_indexes_are_made_again_with_their_columns(inspect, scored, tmp_path):
    dataset = shutil.copytree(scored, tmp_path / "copy")
    manifest = manifest_of(dataset)
    lost = [manifest["shards"][0]["index"]["path"], manifest["index"][1]["keys"]["path"]]
    for path in lost:
        (dataset / path).unlink()
    assert inspect.json("verify", dataset, "--repair-index")["repaired"] == lost
    del manifest["statistics"]["columns"]
    save(dataset, manifest)
    assert "does not name the columns" in inspect("verify", dataset, status=1)


@pytest.mark.slow
def test_the_report_shows_them(open_report, scored):
    page = open_report(scored, "--where", "level==3")
    expect(page.locator("#notice")).to_contain_text("15 of 60 samples: --where level==3")
    expect(page.locator("#columns dt")).to_have_text(sorted(KEPT))
    page.fill("#search", "score 0.07")
    expect(page.locator("article:visible .columns")).to_contain_text('origin "<b>book</b>"')


@pytest.mark.slow
def test_a_rewrite_shows_what_it_left_out(inspect, open_report, scored, tmp_path):
    assert build_main([str(scored), str(tmp_path / "hard"), "--where", "level==3"]) == 0
    assert "45 samples left out" in inspect("summary", tmp_path / "hard")
    assert inspect.json("verify", tmp_path / "hard")["samples"] == 15
    expect(open_report(tmp_path / "hard").locator("#left_out dd")).to_have_text(["45"])
