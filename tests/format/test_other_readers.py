"""The shards are plain WebDataset: readers that share no code with ours open them."""

import hashlib
import json
import subprocess

import msgpack
import numpy as np
import pytest
import webdataset

import wds_load
from tests.making import build, thinkmorph_source


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    source = thinkmorph_source(folder / "rows", Mazes=20, Charts=7)
    return build(source, folder / "out", "--shard-size", "40KB")


@pytest.fixture(scope="module")
def tars(dataset):
    shards = json.loads((dataset / "dataset.json").read_text())["shards"]
    assert len(shards) > 2
    return [str(dataset / shard["tar"]["path"]) for shard in shards]


def test_tar_lists_one_member_a_sample_named_by_its_source_row(tars):
    names = [n for t in tars for n in subprocess.check_output(["tar", "tf", t], text=True).split()]
    rows = [(task, row) for task, count in (("Mazes", 20), ("Charts", 7)) for row in range(count)]
    keys = [f"{task}\0{task}/data/train-00000.parquet\0{row}".encode() for task, row in rows]
    assert sorted(names) == sorted(f"{hashlib.sha256(key).hexdigest()[:24]}.msg" for key in keys)


def test_stock_webdataset_decodes_maps_of_the_same_keys_and_types(dataset, tars):
    items = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert len({tuple((k, type(v)) for k, v in item["msg"].items()) for item in items}) == 1
    ours = {s.sample_id: s.input_ids.tolist() for s in wds_load.Dataset(dataset)}
    assert {
        i["__key__"]: np.frombuffer(i["msg"]["input_ids"], "<i4").tolist() for i in items
    } == ours


@pytest.mark.parametrize("decoded_first", [False, True])
def test_our_stages_work_in_a_stock_pipeline(dataset, tars, decoded_first):
    pipeline = webdataset.WebDataset(tars, shardshuffle=False)
    pipeline = pipeline.decode() if decoded_first else pipeline
    batches = list(pipeline.map(wds_load.decode).batched(4, collation_fn=wds_load.collate))
    expected = list(wds_load.Loader(dataset, batch_size=4, shuffle=False))
    assert len(batches) == len(expected) == 7
    for batch, ours in zip(batches, expected, strict=True):
        assert batch.sample_ids == ours.sample_ids
        assert batch.labels.equal(ours.labels) and batch.visual_codes.equal(ours.visual_codes)


def test_a_foreign_or_later_sample_is_refused():
    with pytest.raises(wds_load.DatasetError, match=r"no \.msg member"):
        wds_load.decode({"__key__": "a", "jpg": b""})
    with pytest.raises(wds_load.DatasetError, match="upgrade"):
        wds_load.decode(msgpack.packb({"version": 99}))


def test_no_shard_passes_its_size_and_the_manifest_names_no_place(dataset):
    text = (dataset / "dataset.json").read_text()
    assert str(dataset.parent) not in text
    for shard in json.loads(text)["shards"]:
        data = (dataset / shard["tar"]["path"]).read_bytes()
        assert len(data) <= 40_000
        assert hashlib.sha256(data).hexdigest() == shard["tar"]["sha256"]
