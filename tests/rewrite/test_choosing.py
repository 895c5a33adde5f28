"""Choosing, merging and joining: which samples a rewrite keeps, and what the report says."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.builder.encoders import NAME
from tests.making import cell, picture, write_parquet
from tests.rewrite.conftest import answers, jsonl, questions, records
from wds_build import build
from wds_build.cli import main
from wds_load import Dataset
from wds_load.errors import DatasetError, UsageError


def ids_by_number(dataset):
    return {int(sample.answer[1:]): sample.sample_id for sample in Dataset(dataset, split=None)}


def pictured(folder, name, pairs, **flags):
    """A dataset with one sample for each question and picture's seed."""
    rows = [
        {"question": question, "image": cell(picture(seed=seed)), "answer": f"A{number}"}
        for number, (question, seed) in enumerate(pairs)
    ]
    build(write_parquet(folder / f"{name}.parquet", rows), folder / name, "builtin", **flags)
    return folder / name


def test_the_report_accounts_for_every_sample(tmp_path, capsys):
    old = questions(tmp_path, [*range(10), 7], difficulty=lambda n: n)
    other = questions(tmp_path, [8], "other")
    ids = [sample.sample_id for sample in Dataset(old, split=None)]
    bound = Dataset(old, split=None).bound_ids
    (tmp_path / "subset.json").write_text(json.dumps(bound[1:]))
    (tmp_path / "exclude.json").write_text(json.dumps(bound[5:6]))
    flags = ["--subset", tmp_path / "subset.json", "--exclude", tmp_path / "exclude.json"]
    flags += ["--where", "difficulty>=3", "--where", "difficulty<9", "--dedupe"]
    flags += ["--decontaminate", other]
    for mode in (["--dry-run"], []):
        assert main([*map(str, [old, tmp_path / "new", *flags, *mode])]) == 0
        assert "11 rows: 4 samples and 0 rejects, and 7 left out" in capsys.readouterr().out
    assert [sample.sample_id for sample in Dataset(tmp_path / "new", split=None)] == ids[3:5] + ids[
        6:8
    ]
    assert json.loads((tmp_path / "new/dataset.json").read_text())["statistics"]["left_out"] == {
        "--subset": 1,
        "--exclude": 1,
        "--where": 3,
        "--decontaminate, for the prompt": 1,
        "--dedupe": 1,
    }
    assert build(old, tmp_path / "trial", limit=2).left_out == {"--limit": 9}
    with pytest.raises(DatasetError, match=r"every sample is left out.* 11 by --where"):
        build(old, tmp_path / "none", where=[("difficulty", "in", {99})])


@pytest.mark.parametrize("flag", ["where", "exclude", "decontaminate"])
def test_rows_cannot_be_chosen_from(flag, rows, tmp_path):
    with pytest.raises(UsageError, match=f"--{flag} goes with a built dataset"):
        build(rows, tmp_path / "out", "builtin", **{flag: "x"})


def test_a_begun_build_does_not_search_the_samples_again(old, tmp_path, monkeypatch):
    flags = {"dedupe": True, "new_ids": True}
    build([old, old], tmp_path / "new", part="0/2", **flags)
    monkeypatch.setattr("wds_build.rewrite.choice.read_samples", None)
    assert build([old, old], tmp_path / "new", **flags).left_out == {
        "--dedupe": len(Dataset(old, split=None))
    }
    assert records(tmp_path / "new") == records(old)


def test_equal_texts_with_other_images_are_not_duplicates(tmp_path, monkeypatch):
    flags = {"encoder": NAME, "device": "cpu"}
    first = pictured(tmp_path, "a", [("Q", 0)], **flags)
    other = pictured(tmp_path, "b", [("Q", 1)], **flags)
    monkeypatch.setenv("FAKE_NOISE", "1")
    noisy = pictured(tmp_path, "c", [("Q", 0)], system_prompt="Other.", **flags)
    assert (
        Dataset(first, split=None)[0].visual_codes != Dataset(noisy, split=None)[0].visual_codes
    ).any()
    build([first, other, noisy], tmp_path / "new", dedupe=True, system_prompt="")
    assert records(tmp_path / "new") == records(first) | records(other)


@pytest.mark.parametrize("flags", [{}, {"max_long_edge": 32}, {"vision": "pixels"}])
def test_decontamination_by_image_and_by_prompt(flags, tmp_path):
    why = "why does the red ladder lean so far?"
    old = pictured(tmp_path, "old", [("Q", 1), (f" {why.upper()}", 5), ("Describe.", 6), ("Q", 7)])
    held = [("Describe.", 1), ("Describe.", 2), (why, 3)]
    report = build(old, tmp_path / "new", decontaminate=pictured(tmp_path, "test", held, **flags))
    assert answers(tmp_path / "new") == [2, 3] and len(report.left_out) == 2


def test_images_that_cannot_be_compared_are_refused(tmp_path):
    # An earlier release stored no hashes of pictures.
    old = Path(__file__).parents[1] / "format/stored/v2/dataset"
    other = pictured(tmp_path, "other", [("R", 1)], encoder=NAME, device="cpu", group_by="question")
    with pytest.raises(UsageError, match="cannot compare"):
        build(old, tmp_path / "new", decontaminate=other)


def test_colliding_ids_are_reported_and_the_remedies_work(tmp_path):
    a, b = questions(tmp_path, range(3), "a"), questions(tmp_path, range(3, 8), "b")
    with pytest.raises(DatasetError, match=r"3 sample ids collide.*/a and .*/b.*--new-ids"):
        build([a, b], tmp_path / "both")
    assert not (tmp_path / "both").exists()
    build([a, b], tmp_path / "both", new_ids=True)
    merged = ids_by_number(tmp_path / "both")
    assert len(set(merged.values())) == 8 and not set(merged.values()) & set(
        ids_by_number(a).values()
    )
    assert merged[7] == ids_by_number(b)[7] and merged[3] != ids_by_number(b)[3]
    build(b, tmp_path / "renamed", task="B")
    assert build([a, tmp_path / "renamed"], tmp_path / "again").samples == 8


def test_a_merge_keeps_each_split_and_asks_where_layouts_differ(rows, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    build(rows / "Books", a, "builtin", vision="none", system_prompt="A", test_fraction=1)
    build(rows / "Mazes", b, "builtin", validation_fraction=0.5, split_seed=2, template="raw")
    with pytest.raises(UsageError, match="differ in --system-prompt"):
        build([a, b], tmp_path / "new")
    with pytest.raises(UsageError, match="differ in --template"):
        build([a, b], tmp_path / "new", system_prompt="")
    build([a, b], tmp_path / "new", system_prompt="", template="raw")
    build(tmp_path / "new", tmp_path / "again", shard_size=5000)
    splits = {
        sample.sample_id: sample.split for each in (a, b) for sample in Dataset(each, split=None)
    }
    assert {
        sample.sample_id: sample.split for sample in Dataset(tmp_path / "again", split=None)
    } == splits
    assert len(set(splits.values())) == 3
    other = pictured(tmp_path, "other", [("Q", 1)], encoder=NAME, device="cpu", template="raw")
    with pytest.raises(UsageError, match="Only datasets of one encoder"):
        build([b, other], tmp_path / "mixed")
    with pytest.raises(UsageError, match="is not a built dataset"):
        build([b, rows], tmp_path / "mixed")


def test_what_was_appended_to_the_old_dataset_can_follow(tmp_path):
    old = questions(tmp_path, range(3))
    build(old, tmp_path / "new", dedupe=True)
    more = [{"question": f"Q{n}", "answer": f"A{n}"} for n in (2, 3)]
    build(jsonl(tmp_path / "more.jsonl", more), old, "builtin", append=True)
    report = build(old, tmp_path / "new", dedupe=True, append=True)
    assert answers(tmp_path / "new") == [0, 1, 2, 3] and report.left_out == {"--dedupe": 1}


def test_regrouping_by_a_kept_column(tmp_path):
    old = questions(tmp_path, range(20), book=lambda n: n // 4)
    flags = {"group_by": "book", "validation_fraction": 0.5}
    build(old, tmp_path / "new", **flags)
    build(tmp_path / "rows-rows", tmp_path / "fresh", "builtin", keep_column="book", **flags)
    assert records(tmp_path / "new") == records(tmp_path / "fresh") != records(old)


def test_kept_columns(tmp_path):
    row = {"question": "Q", "answer": "A", "n": 3, "ok": False, "tags": ["a", 1.5], "gap": None}
    rows = jsonl(tmp_path / "rows.jsonl", [row | {"meta": {"score": 0.5}, "name": "{x}"}])
    names = ["n", "ok", "tags", "gap", "meta.score", "name"]
    assert not build(rows, tmp_path / "a", "builtin", keep_column=names, strict=True).notices
    kept = {"n": 3, "ok": False, "tags": ["a", 1.5], "meta.score": 0.5, "name": "{x}"}
    assert Dataset(tmp_path / "a", split=None)[0].columns == kept
    with pytest.raises(DatasetError, match=r"the column meta holds .* meta.FIELD"):
        build(rows, tmp_path / "b", "builtin", keep_column="meta")
    with pytest.raises(DatasetError, match="--keep-column score: SOURCE has no such column"):
        build(rows, tmp_path / "c", "builtin", keep_column="score")
    (tmp_path / "rows.csv").write_text("question,answer,n,x,ok,zip\nQ,A,3,-.5,True,007\n")
    build(tmp_path / "rows.csv", tmp_path / "csv", "builtin", keep_column=["n", "x", "ok", "zip"])
    assert Dataset(tmp_path / "csv", split=None)[0].columns == {
        "n": 3,
        "x": -0.5,
        "ok": True,
        "zip": "007",
    }


def test_joined_columns(tmp_path):
    old = questions(tmp_path, range(5), level=lambda n: n, score=lambda n: 9)
    ids = {int(sample.answer[1:]): sample.bound_id for sample in Dataset(old, split=None)}
    file = tmp_path / "scores.parquet"
    rows = [{"sample_id": ids[n], "score": n / 4, "logprobs": [-n, -0.5]} for n in (3, 0, 2, 1)]
    pq.write_table(pa.Table.from_pylist([*rows, rows[0] | {"sample_id": "other"}]), file)
    report = build(old, tmp_path / "new", join=file)
    assert Dataset(tmp_path / "new", split=None)[ids[2]].columns == {
        "level": 2,
        "score": 0.5,
        "logprobs": [-2, -0.5],
    }
    assert Dataset(tmp_path / "new", split=None)[ids[4]].columns == {"level": 4, "score": 9}
    assert [*report.notices.values()] == [1, 1]
    assert len(Dataset(tmp_path / "new", split=None, where=[("score", ">", 0.3)])) == 3
    build(old, tmp_path / "good", join=file, where=["score>0.1", "level<3"])
    assert answers(tmp_path / "good") == [1, 2]
    build(old, tmp_path / "either", join=file, where=[[("score", "==", 0)], [("level", ">", 3)]])
    assert answers(tmp_path / "either") == [0, 4]
    kept = ["level", "score"]
    build(tmp_path / "rows-rows", tmp_path / "fresh", "builtin", keep_column=kept, join=file)
    assert records(tmp_path / "fresh") == records(tmp_path / "new")
    for wrong, message in (
        ([rows[0], rows[0]], "more than once"),
        ([rows[0] | {"sample_id": "other"}], "the id of no sample"),
        ([{"name": "a", "score": 1}], "needs rows with a bound_id"),
    ):
        pq.write_table(pa.Table.from_pylist(wrong), file)
        with pytest.raises(DatasetError, match=message):
            build(old, tmp_path / "wrong", join=file)
    pq.write_table(pa.Table.from_pylist(rows[:1]), file)
    with pytest.raises(DatasetError, match=r"of no sample of SOURCE.* leave it out, and give"):
        build(old, tmp_path / "wrong", join=file, join_on="sample_id")


def test_another_subset_on_the_same_out_is_named_as_the_cause(tmp_path):
    old = questions(tmp_path, range(4))
    ids = Dataset(old, split=None).bound_ids
    build(old, tmp_path / "new", subset=ids[:2])
    with pytest.raises(DatasetError, match=r"--subset, --exclude or another filter chooses other"):
        build(old, tmp_path / "new", subset=ids[2:])
    assert Dataset(tmp_path / "new", split=None).bound_ids == ids[:2]


def test_a_begun_build_is_not_resumed_with_a_shorter_list(tmp_path):
    old = questions(tmp_path, range(4))
    build(old, cut := tmp_path / "cut", shard_size=1)
    ids = Dataset(cut).bound_ids
    assert not build(cut, tmp_path / "new", exclude=ids[:2], dedupe=True, part="0/2").finished
    with pytest.raises(DatasetError, match="chooses other samples"):
        build(cut, tmp_path / "new", exclude=ids[:1], dedupe=True)
