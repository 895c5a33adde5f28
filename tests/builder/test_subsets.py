"""`subset=`, `limit=`, `validation_ids` and `--verify`."""

import hashlib
import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.builder.running import FLAGS, records
from tests.making import build, run_build, thinkmorph_row, write_parquet
from wds_build.cli import main
from wds_load import Dataset, DatasetError, Loader

SELECTED = {
    "Mazes": [("b.parquet", 7), ("a.parquet", 40), ("a.parquet", 2)],
    "Charts": [("a.parquet", 2)],
}


@pytest.fixture(scope="module")
def out(source, tmp_path_factory):
    return build(source, tmp_path_factory.mktemp("subsets") / "out", *FLAGS)


def id_of(task, name, row):
    return hashlib.sha256(f"{task}\0{task}/{name}\0{row}".encode()).hexdigest()[:24]


def write_subset(folder, selected, source=None):
    configs = []
    for task, rows in selected.items():
        listed = [{"file": name, "row": row} for name, row in rows]
        configs.append({"name": task, "output_file": f"{task}.parquet", "selected_rows": listed})
        if source:
            copied = [pq.read_table(source / task / name).to_pylist()[row] for name, row in rows]
            write_parquet(folder / f"{task}.parquet", copied)
    content = {"format": "zebra_cot_raw_parquet_subset_v1", "source_root": "/x", "configs": configs}
    (folder / "subset.json").write_text(json.dumps(content))
    return folder / "subset.json"


@pytest.mark.slow
def test_a_subset_in_every_form(out, tmp_path):
    ids = [id_of(task, *row) for task, rows in SELECTED.items() for row in rows]
    (tmp_path / "ids.json").write_text(json.dumps(ids), encoding="utf-8-sig")
    rows = write_subset(tmp_path, SELECTED)
    for subset in (ids, iter(ids), set(ids), tmp_path / "ids.json", rows, str(rows)):
        assert sorted(
            sample.sample_id for sample in Dataset(out, split=None, subset=subset)
        ) == sorted(ids)
    loader = Loader(out, split=None, subset=rows, batch_size=3)
    assert sorted(i for batch in loader for i in batch.sample_ids) == sorted(ids)
    assert len(Dataset(out, split=None, subset=[])) == 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([1, 2, 2, 1], "row 2 of a.parquet in Mazes twice"),
        ([1, 999, 998], "row 999 of a.parquet in Mazes, which is not in"),
        ([13], "row 13 of a.parquet in Mazes, which is not in"),
        ([-1], "row -1 of a.parquet in Mazes, which is not in"),
    ],
)
def test_the_first_row_that_is_absent_or_repeated_is_named(rows, message, out, tmp_path):
    subset = write_subset(tmp_path, {"Mazes": [("a.parquet", row) for row in rows]})
    with pytest.raises(DatasetError, match=message):
        Dataset(out, split=None, subset=subset)


def test_an_id_that_is_absent_or_repeated_is_named(out):
    good = id_of("Mazes", "a.parquet", 0)
    for subset, message in (([good, "nope", "f" * 24], "nope"), ([good, good], f"{good} twice")):
        with pytest.raises(DatasetError, match=message):
            Dataset(out, split=None, subset=subset)


def test_limit_keeps_a_task_s_first_in_the_source_or_in_the_subset(out, tmp_path):
    first = [id_of("Mazes", "a.parquet", row) for row in range(64) if row != 13]
    first += [id_of("Mazes", "b.parquet", row) for row in range(2)]
    limited = Dataset(out, split=None, limit={"Mazes": 65})
    assert len(limited) == 65 + 23
    assert sorted(Dataset(limited, split=None, tasks="Mazes").sample_ids) == sorted(first)
    listed = Dataset(
        out, split=None, subset=write_subset(tmp_path, SELECTED), limit={"Mazes": 1, "Charts": 0}
    )
    assert listed.sample_ids == [id_of("Mazes", "b.parquet", 7)]
    assert Dataset(out, split=None, subset=set(first), limit={"Mazes": 1}).sample_ids == first[:1]
    loader = Loader(out, split="train", limit={"Mazes": 3, "Charts": 2}, batch_size=2)
    assert sum(len(batch.sample_ids) for batch in loader) == 5
    for limit, message in (({"Maze": 1}, "no task"), ({"Mazes": -1}, "whole"), (5, "each task")):
        with pytest.raises((DatasetError, ValueError), match=message):
            Dataset(out, split=None, limit=limit)


@pytest.mark.parametrize(
    "splits", [["validation"], ["train", "validation"], ["validation", "test"]]
)
@pytest.mark.parametrize("in_subset", [False, True])
def test_validation_ids(splits, in_subset, out):
    built = records(out)[:: 1 + in_subset]
    subset = [record["id"] for record in built] if in_subset else None
    rising = sorted((r["split_score"], r["id"], r["task"]) for r in built if r["split"] in splits)
    lowest = [next(i for _, i, task in rising if task == name) for name in ("Charts", "Mazes")]
    expected = lowest + [i for _, i, _ in rising if i not in lowest]
    for count in (0, 1, 5, 1000):
        assert (
            Dataset(out, split=None).validation_ids(count, splits=splits, subset=subset)
            == expected[:count]
        )


def test_verify_needs_no_model_and_checks_a_subset_s_copies(source, out, tmp_path, capsys):
    subset = write_subset(tmp_path, SELECTED, source)
    arguments = [str(source), str(out), "--verify", "--subset", str(subset)]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert "117 samples" in printed and "3 rows are rejects" in printed and "4 copied" in printed

    copied = pq.read_table(tmp_path / "Mazes.parquet").to_pylist()
    write_parquet(tmp_path / "Mazes.parquet", [copied[0], copied[2], copied[1]])
    assert main(arguments) == 1
    assert "Mazes.parquet, row 1 is not a copy of row 40 of a.parquet" in capsys.readouterr().err
    write_parquet(tmp_path / "Mazes.parquet", copied[:2])
    assert main(arguments) == 1
    assert "has 2 rows, and the subset lists 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows, None),
        (lambda rows: [*rows[:5], rows[5] | {"answer": "x"}, *rows[6:]], "row 5: its content"),
        (lambda rows: [rows[1], rows[0], *rows[2:]], "row 0: its content"),
        (lambda rows: rows[:-1], "row 23: the dataset has this row, and the source has not"),
        (lambda rows: [*rows, thinkmorph_row(0, "Charts")], "row 24: it is neither"),
    ],
)
def test_verify_compares_rows_and_not_files(edit, message, source, out, tmp_path, capsys):
    path = shutil.copytree(source, tmp_path / "copy") / "Charts/a.parquet"
    write_parquet(path, edit(pq.read_table(path).to_pylist()), row_group_size=5)
    assert run_build(tmp_path / "copy", out, "--verify") == (1 if message else 0)
    if message:
        assert f"Charts/a.parquet, {message}" in capsys.readouterr().err


def test_verify_recomputes_ids(source, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(
            "wds_build.pipeline.identity.sample_id", lambda task, file, row: f"{row:024x}"
        )
        build(source / "Charts", tmp_path, *FLAGS)
    assert run_build(source / "Charts", tmp_path, "--verify") == 1
    assert "is not this row's id" in capsys.readouterr().err
