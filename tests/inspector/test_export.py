import json

import numpy as np
import pytest
from PIL import Image

from tests.inspector.datasets import all_records
from tests.making import picture
from wds_load import Dataset, Loader


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("store", ["bits", "pixels", "inline"])
@pytest.mark.slow
def test_ids_labels_and_codes_are_the_datasets(inspect, kinds, tmp_path, store):
    inspect("export", kinds[store], "-o", tmp_path, "--codes")
    for line, sample in zip(
        lines_of(tmp_path / "samples.jsonl"), Dataset(kinds[store], split=None), strict=True
    ):
        assert (line["sample_id"], line["source"]) == (sample.sample_id, sample.source)
        assert (line["rejected"] is None) == (sample.rejected is None)
        for fields, side in ((line, sample), (line["rejected"], sample.rejected)):
            if side is not None:
                assert fields["input_ids"] == side.input_ids.tolist()
                assert fields["labels"] == side.labels.tolist()
                if side.images and store != "pixels":
                    codes = [np.load(tmp_path / image["codes_file"]) for image in fields["images"]]
                    assert np.array_equal(np.concatenate(codes), side.visual_codes)


@pytest.mark.slow
def test_stored_images_come_out_byte_for_byte(inspect, kinds, tmp_path):
    inspect("export", kinds["kept"], "-o", tmp_path / "edits.jsonl", "--task", "edit")
    ((source, target),) = (line["images"] for line in lines_of(tmp_path / "edits.jsonl"))
    assert source["file"].startswith("edits-images/") and target["file"].endswith(".jpg")
    assert (tmp_path / source["file"]).read_bytes() == picture(64, 96, 1)
    assert (tmp_path / target["file"]).read_bytes() == picture(64, 64, 3, "JPEG")


def test_built_in_codes_come_out_as_their_picture(inspect, kinds, tmp_path):
    inspect("export", kinds["bits"], "-o", tmp_path, "--task", "edit")
    (line,) = lines_of(tmp_path / "samples.jsonl")
    decoded = np.asarray(Image.open(tmp_path / line["images"][0]["file"]), float)
    original = np.asarray(Image.open(kinds["bits"].parent / "rows" / "edit" / "a.png"), float)
    assert np.abs(decoded - original).mean() < 8


def test_other_codes_have_no_picture_and_it_says_so(inspect, kinds, tmp_path):
    assert "2 images had only codes" in inspect(
        "export", kinds["indices"], "-o", tmp_path, "--task", "edit"
    )


@pytest.mark.slow
def test_count_and_no_overwriting(inspect, cot, tmp_path):
    assert inspect.json("export", cot, "-o", tmp_path, "--count", 3)["images"] == 6
    assert "exists" in inspect.error("export", cot, "-o", tmp_path)
    assert len(lines_of(tmp_path / "samples.jsonl")) == 3


def test_a_subset_has_each_tasks_lowest_scores_and_loads(inspect, cot, tmp_path):
    file = tmp_path / "subset.json"
    counts = inspect.json("subset", cot, "--per-task", 15, "-o", file)["tasks"]
    assert counts == {"Charts": 12, "Mazes": 15}
    train = sorted(
        (r["split_score"], r["id"], r["task"]) for r in all_records(cot) if r["split"] == "train"
    )
    expected = [i for task in counts for i in [i for _, i, own in train if own == task][:15]]
    assert json.loads(file.read_text())["sample_ids"] == expected
    assert sorted(i for b in Loader(cot, subset=file) for i in b.sample_ids) == sorted(expected)
    assert inspect("subset", cot, "--per-task", 15) == file.read_text()
    assert inspect.json("summary", cot, "--subset", file)["samples"] == 27
