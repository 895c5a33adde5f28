"""A build or a rewrite of what was built before does as it is now told, or refuses."""

import functools
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.making import picture
from tests.rewrite.conftest import answers, jsonl, questions, records
from wds_build import Trajectory, Turn, build
from wds_build.rows.plugin import function_digest
from wds_load import Dataset
from wds_load.errors import DatasetError, UsageError

PICTURED = [{"question": "Q", "answer": "A", "image": picture(32, 32, 0)}]


def asked(name):
    return [{"question": f"{name}{n}", "answer": "A"} for n in range(20)]


def splits(dataset):
    return {sample.sample_id: sample.split for sample in Dataset(dataset, split=None)}


def answering(row, answer="A", **own):
    return Trajectory([Turn("user", ["Q"]), Turn("assistant", [answer])], **own)


def test_a_test_set_stays_one_when_the_fraction_that_hid_it_falls(tmp_path):
    old, flags = tmp_path / "old", {"model": "builtin", "test_fraction": 0.5}
    build(jsonl(tmp_path / "a.jsonl", asked("a")), old, **flags)
    build(jsonl(tmp_path / "b.jsonl", asked("b")), old, split="test", append=True, **flags)
    build(old, tmp_path / "new", test_fraction=0)
    found = Counter((s.source["file"], s.split) for s in Dataset(tmp_path / "new", split=None))
    assert found == {("a.jsonl", "train"): 20, ("b.jsonl", "test"): 20}


def test_a_merge_of_other_fractions_is_split_anew_as_a_fresh_build_is(tmp_path):
    a, b, merged, copy = (tmp_path / name for name in ("a", "b", "merged", "copy"))
    build(asked("a"), a, "builtin", validation_fraction=0.6)
    build(asked("b"), b, "builtin")
    build([a, b], merged)
    build(merged, copy)
    assert splits(copy) == splits(a) | splits(b)
    for fraction in (0, 0.2):
        build(copy, new := tmp_path / f"new{fraction}", validation_fraction=fraction)
        scores = {s.sample_id: s.split_score for s in Dataset(merged, split=None)}
        assert splits(new) == {
            name: "validation" if score < fraction else "train" for name, score in scores.items()
        }
    with pytest.raises(UsageError, match="differ in --validation-fraction"):
        build(copy, tmp_path / "seeded", split_seed=1)


def test_kept_images_can_be_dropped(tmp_path):
    build(PICTURED, tmp_path / "kept", "builtin", keep_images=True)
    build(PICTURED, tmp_path / "fresh", "builtin")
    build(tmp_path / "kept", tmp_path / "new", keep_images=False)
    assert records(tmp_path / "new") == records(tmp_path / "fresh") != records(tmp_path / "kept")
    with pytest.raises(DatasetError, match="one index a position"):
        build(tmp_path / "kept", tmp_path / "inline", code_offset=300)
    with pytest.raises(UsageError, match="give its location"):
        build(Dataset(tmp_path / "kept", split=None), tmp_path / "other")


@pytest.mark.parametrize(
    ("name", "on", "off"), [("prompts_only", True, False), ("allow_token", ["<think>"], [])]
)
def test_what_cannot_be_turned_off_is_refused(name, on, off, tmp_path):
    build(PICTURED, tmp_path / "on", "builtin", **{name: on})
    with pytest.raises(UsageError, match="cannot turn off"):
        build(tmp_path / "on", tmp_path / "new", **{name: off})
    build(PICTURED, tmp_path / "off", "builtin", **{name: off})
    assert build(tmp_path / "off", tmp_path / "new", **{name: off}).samples == 1


def test_a_format_with_other_arguments_is_another_build(tmp_path):
    first, same, other = (functools.partial(answering, answer=text) for text in "AAB")
    for function in (first, same):
        assert build([{"n": 0}], tmp_path / "out", "builtin", format=function).finished
    with pytest.raises(DatasetError, match="--format-code was"):
        build([{"n": 0}], tmp_path / "out", "builtin", format=other)


@pytest.mark.parametrize(
    "cell",
    [
        "WORD = 'X'\ndef f(row): return [WORD for _ in row]",
        "def f(row, word='X'): return word",
        "def g(n): return g(n - 1) if n else 'X'\ndef f(row): return g(1)",
        "f = (lambda word: lambda row: word)('X')",
        "class F:\n def __call__(self, row): return 'X'\nf = F()",
        "n, seen = 0, []\ndef f(row):\n global n\n n += 1\n seen.append('X')",
    ],
)
def test_a_functions_hash_follows_its_constants_and_not_its_running(cell):
    functions = []
    for text in (cell, "\n" + cell, cell.replace("X", "Y")):
        exec(text, names := {"__name__": "notebook"})
        functions.append(names["f"])
    functions[1]([0])
    first, same, other = map(function_digest, functions)
    assert first == same != other


def test_an_id_from_an_array_is_its_value(tmp_path):
    def convert(row):
        return answering(row, sample_id=(torch.tensor(5), np.float64(6), b"7", np.nan)[row["n"]])

    rows = [{"n": n} for n in range(4)]
    report = build(rows, tmp_path / "out", "builtin", format=convert, on_error="skip")
    assert [Dataset(tmp_path / "out", split=None)[name].source["row"] for name in "56"] == [0, 1]
    assert report.samples == 2


def test_a_joined_nan_meets_no_condition(tmp_path):
    old = questions(tmp_path, range(3))
    table = {
        "id": [*Dataset(old, split=None).bound_ids],
        "score": np.array([1, np.nan, 2], np.float16),
    }
    pq.write_table(pa.table(table), file := tmp_path / "scores.parquet")
    build(old, tmp_path / "new", join=file, where="score!=1")
    assert answers(tmp_path / "new") == [2]
