import shutil

import pytest

from tests.inspector.datasets import manifest_of
from tests.inspector.test_targets import stopped_build

WRITERS = (["report"], ["export"], ["subset", "-n", 1])
REFUSAL = "a dataset's own files"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("words", WRITERS, ids=lambda words: words[0])
def test_no_file_of_a_dataset_is_replaced(inspect, cot, copy, tmp_path, monkeypatch, words):
    before = contents(copy)
    (tmp_path / "link").symlink_to(copy / "index")
    monkeypatch.chdir(copy / "shards")
    spellings = [
        "../tokenizer.json",
        "../Dataset.JSON",
        "train/new.html",
        f"{copy}/shards/",
        (copy / "tokenizer.json").as_uri(),
        tmp_path / "link" / next((copy / "index").iterdir()).name,
        tmp_path / "link" / ".." / "tokenizer.json",
    ]
    for output in (*before, *spellings):
        assert REFUSAL in inspect.error(*words, copy, "-o", output)
    assert REFUSAL in inspect.error(*words, cot, "-o", copy / "tokenizer.json")
    assert contents(copy) == before


def test_an_unfinished_build_and_a_lone_tar_are_kept_too(inspect, cot, tmp_path):
    out = stopped_build(tmp_path, Mazes=2)
    for output in contents(out):
        assert REFUSAL in inspect.error("report", cot, "-o", output)
    tar = shutil.copy(cot / manifest_of(cot)["shards"][0]["tar"]["path"], tmp_path)
    assert REFUSAL in inspect.error("report", tar, "-o", tar)


def test_other_names_are_free(inspect, copy, tmp_path):
    for output in (copy / "small.json", copy / "small.json", tmp_path / "build" / "index"):
        assert inspect.json("subset", copy, "-n", 1, "-o", output)["samples"] == 2
    assert inspect.json("verify", copy, "--quick")["ok"]


@pytest.mark.slow
def test_on_s3(inspect, cot, s3, s3_server):
    s3_server.put_folder(cot, s3)
    for name in ("dataset.json", "tokenizer.json", "index/new"):
        assert REFUSAL in inspect.error("report", s3, "-o", f"{s3}/{name}")
    assert inspect.json("subset", s3, "-n", 1, "-o", f"{s3}/index.json")["samples"] == 2
