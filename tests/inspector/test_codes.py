"""Float codes, and images between a model's own tokens with one more after each row."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.inspector.datasets import (
    INDEX_CODES,
    all_records,
    build_rows,
    drawing,
    manifest_of,
    packed,
    replace_sample,
    save,
)
from wds_load import Dataset

OWN_TOKENS = ("--image-start", "<img>{rows}*{cols}<go>", "--image-end", "</img>")
OWN_TOKENS += ("--image-placeholder", "<cell>", "--row-end", "<eol>", "--image-end-loss")


def features():
    def load(device, dtype):
        return lambda images: [np.full((*image[::32, ::32, 0].shape, 2), -1.5) for image in images]

    return SimpleNamespace(
        position_pixels=32, code_type="float16", code_shape=(2,), version=1, load=load
    )


def in_rows(folder, *flags):
    own = (*INDEX_CODES, *OWN_TOKENS, "--add-control-tokens", *flags)
    return build_rows(folder, {"rows": [drawing("how?")]}, *own)


@pytest.mark.parametrize(("code_type", "nan"), [("float16", 0x7E00), ("bfloat16", 0x7FC0)])
def test_floats(inspect, tmp_path, code_type, nan):
    flags = ("--encoder", f"{__name__}:features", "--code-type", code_type)
    dataset, out = build_rows(tmp_path, {"rows": [drawing("how?")]}, *flags), tmp_path / "out"
    assert f"{code_type} [2]" in inspect("summary", dataset) and inspect("verify", dataset)
    assert inspect.json("report", dataset, "-o", out / "report.html")["samples"] == 1
    inspect("export", dataset, "-o", out, "--codes")
    given, _ = json.loads((out / "samples.jsonl").read_text())["images"]
    assert np.load(out / given["codes_file"]).tolist() == [[-1.5, -1.5]] * 6
    lead = nan.to_bytes(2, "little")
    replace_sample(dataset, lambda record: packed(record | {"codes": lead + record["codes"][2:]}))
    assert "a code is infinite or not a number" in inspect("verify", dataset, status=1)


@pytest.mark.parametrize("flags", [(), ("--code-offset", 1000)], ids=["apart", "inline"])
def test_rows_of_codes(inspect, tmp_path, flags):
    dataset = in_rows(tmp_path, *flags)
    assert inspect.json("verify", dataset)["ok"]
    shown = inspect("show", dataset)
    assert shown.count("[given image 0: 64x96, 2 of its 6 positions]") == 3
    assert "loss  | <eol></img>done" in shown
    (sample,), (record,) = Dataset(dataset, split=None), all_records(dataset)
    ids = np.frombuffer(record["input_ids"], "<i4").copy()
    ids[sample.images[0].spans[0].end] = ord("x")
    replace_sample(dataset, lambda record: packed(record | {"input_ids": ids.tobytes()}))
    assert "between its rows" in inspect("verify", dataset, status=1)


def test_a_damaged_layout_is_one_fault(inspect, copy):
    manifest = manifest_of(copy)
    manifest["layout"]["row_end"] = 5
    save(copy, manifest)
    answer = inspect.json("verify", copy, status=1)
    assert ([f["file"] for f in answer["faults"]], answer["samples"]) == (["dataset.json"], 47)


@pytest.mark.slow
def test_an_image_in_rows_is_one_picture(open_report, tmp_path):
    page = open_report(in_rows(tmp_path, "--keep-images"))
    expect(page.locator("figure img")).to_have_count(2)
    expect(page.locator(".run")).to_have_text(["[2 of image 0]"] * 2)
    expect(page.locator("#layout")).to_contain_text("<eol>")
