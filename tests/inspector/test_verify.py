import shutil

import numpy as np
import pytest

from tests.inspector.datasets import (
    build_rows,
    drawing,
    edit_table,
    manifest_of,
    packed,
    records_of,
    replace_sample,
    save,
    set_cells,
)
from tests.making import build, thinkmorph_source
from tests.synthetic import repeat_shards
from wds_load.format.tar import member_bytes


def faults(inspect, *words):
    answer = inspect.json("verify", *words, status=1)
    assert answer["ok"] is False
    return answer["faults"]


def named(found, key):
    return {fault[key] for fault in found} - {None}


def flipped(data, place, bit):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


def test_sound_datasets_pass(inspect, cot, kinds, hostile):
    assert inspect("verify", cot).startswith("OK: 47 samples")
    assert inspect.json("verify", cot, "--quick")["ok"]
    for dataset in (*kinds.values(), hostile):
        assert inspect.json("verify", dataset)["faults"] == []


@pytest.mark.slow
def test_real_photographs_pass(inspect, photo_dataset):
    assert inspect.json("verify", photo_dataset)["samples"] == 44


@pytest.mark.parametrize("limit", [100, 112, 125, 150, 200, 260])
@pytest.mark.slow
def test_truncated_samples_pass(inspect, tmp_path, limit):
    rows = [drawing("why?" * n, "漢字" * (8 - n), "so" * 40) for n in range(8)]
    flags = ("--overflow", "truncate", "--max-sequence-length", limit)
    assert inspect.json("verify", build_rows(tmp_path, {"rows": rows}, *flags))["samples"] == 8


@pytest.fixture
def tiny(tmp_path):
    dataset = build_rows(tmp_path, {"rows": [{"text": "one"}, {"text": "two"}]})
    (shard,) = manifest_of(dataset)["shards"]
    return dataset, shard["tar"]["path"], shard["index"]["path"]


@pytest.mark.slow
def test_a_flipped_bit_in_any_byte_of_a_tar_is_found_and_its_sample_named(inspect, tiny):
    dataset, path, _ = tiny
    data, records = (dataset / path).read_bytes(), records_of(dataset / path)
    owners = [r["id"] for r in records for _ in range(member_bytes(len(packed(r))))]
    # Every byte of the first member; then a stride through the second and the end blocks.
    first = owners.count(owners[0])
    for place in (*range(first), *range(first, len(data), 13), len(data) - 1):
        (dataset / path).write_bytes(flipped(data, place, place % 8))
        found = faults(inspect, dataset)
        assert named(found, "file") == {path}, place
        assert named(found, "sample_id") == set(owners[place : place + 1]), place


@pytest.mark.slow
def test_a_flipped_bit_in_any_byte_of_a_sidecar_is_found(inspect, tiny, tmp_path):
    dataset, path, index = tiny
    data = (dataset / index).read_bytes()
    lone = shutil.copy(dataset / path, tmp_path / "lone.tar")
    for place in range(len(data)):
        (dataset / index).write_bytes(flipped(data, place, place % 8))
        assert named(faults(inspect, dataset), "file") == {index}
        if place % 16 == 0:
            shutil.copy(dataset / index, tmp_path / "lone.index")
            assert named(faults(inspect, lone), "file") == {"lone.index"}


@pytest.mark.parametrize("keeps", ["sidecar", "name"])
@pytest.mark.slow
def test_a_lone_tar_is_checked_by_its_sidecar_or_its_name(inspect, tiny, tmp_path, keeps):
    dataset, path, index = tiny
    data = (dataset / path).read_bytes()
    lone = tmp_path / ("renamed (1).tar" if keeps == "sidecar" else (dataset / path).name)
    if keeps == "sidecar":
        shutil.copy(dataset / index, lone.with_suffix(".index"))
    for place in range(0, len(data), 37):
        lone.write_bytes(flipped(data, place, place % 8))
        assert named(faults(inspect, lone), "file") == {lone.name}
    lone.write_bytes(data)
    assert inspect.json("verify", lone)["samples"] == 2


def test_a_damaged_header_does_not_end_the_walk(inspect, cot, tmp_path):
    shard = manifest_of(cot)["shards"][0]
    (tmp_path / "a.tar").write_bytes(flipped((cot / shard["tar"]["path"]).read_bytes(), 3, 0))
    answer = inspect.json("verify", tmp_path / "a.tar", status=1)
    assert answer["samples"] == shard["samples"] - 1 > 0


@pytest.mark.parametrize("kept", [0, 100, 5120, -1500, -1024, -1])
def test_a_cut_tar(inspect, copy, kept):
    path = manifest_of(copy)["shards"][0]["tar"]["path"]
    data, records = (copy / path).read_bytes(), records_of(copy / path)
    ends = np.cumsum([member_bytes(len(packed(record))) for record in records])
    (copy / path).write_bytes(data[:kept])
    found = faults(inspect, copy)
    assert named(found, "file") == {path} and "cut" in found[0]["problem"]
    lost = {r["id"] for r, end in zip(records, ends, strict=True) if end > len(data[:kept])}
    assert named(found, "sample_id") == lost
    assert named(faults(inspect, copy, "--quick"), "file") == {path}


def test_every_missing_file_is_named_in_one_run(inspect, copy):
    manifest = manifest_of(copy)
    shards = manifest["shards"]
    keys = manifest["index"][0]["keys"]
    gone = [shards[0]["tar"], shards[1]["index"], keys, manifest["tokenizer"]["file"]]
    for file in gone:
        (copy / file["path"]).unlink()
    for flags in ((), ("--quick",)):
        found = faults(inspect, copy, *flags)
        assert {(f["file"], f["problem"]) for f in found} == {
            (file["path"], "it is missing") for file in gone
        }
    assert all(file["path"] in inspect("verify", copy, status=1) for file in gone)


def test_swapped_shards_of_one_size(inspect, tmp_path):
    dataset = build_rows(tmp_path, {"a/rows": [{"text": "one"}], "b/rows": [{"text": "two"}]})
    paths = [shard["tar"]["path"] for shard in manifest_of(dataset)["shards"]]
    contents = [(dataset / path).read_bytes() for path in paths]
    for path, data in zip(paths, reversed(contents), strict=True):
        (dataset / path).write_bytes(data)
    assert inspect.json("verify", dataset, "--quick")["ok"]
    problems = {(fault["file"], fault["problem"]) for fault in faults(inspect, dataset)}
    for path, other in (paths, paths[::-1]):
        assert (path, f"it is swapped: it has the content of {other}") in problems


def test_a_shard_that_is_listed_twice(inspect, tmp_path):
    dataset = build(thinkmorph_source(tmp_path / "rows", Mazes=3), tmp_path / "out")
    found = faults(inspect, repeat_shards(dataset, 2))
    assert [fault["problem"] for fault in found] == ["an earlier sample has the same id"] * 3


@pytest.mark.parametrize(
    ("which", "column"),
    [("index", "text_targets"), ("index", "offset"), ("counts", "tokens"), ("keys", "row")],
)
def test_an_index_that_lies_with_right_checksums(inspect, copy, which, column):
    manifest = manifest_of(copy)
    shard = manifest["shards"][0]
    file = (shard | manifest["index"][0])[which]
    edit_table(copy, file, lambda content: set_cells(content, column, [77777], 1))
    save(copy, manifest)
    (fault,) = faults(inspect, copy)
    second = records_of(copy / shard["tar"]["path"])[1]["id"]
    assert (fault["file"], fault["sample_id"]) == (file["path"], second)
    assert fault["problem"].endswith(f"disagree on its {column}")


def ints(*values):
    return np.array(values, "<i4").tobytes()


def first_image(record):
    return int(np.frombuffer(record["images"], "<i4")[0])


def with_id(record, place, value):
    ids = np.frombuffer(record["input_ids"], "<i4").copy()
    ids[place] = value
    return {"input_ids": ids.tobytes()}


def whole_loss(record):
    return {"loss_spans": ints(record["prefix_length"], len(record["input_ids"]) // 4)}


@pytest.mark.parametrize(
    ("store", "task", "change", "problem"),
    [
        ("bits", "trajectory", lambda r: with_id(r, first_image(r), 65), "hold the placeholder"),
        ("bits", "trajectory", lambda r: with_id(r, 1, 261), "1 more than its positions"),
        ("bits", "trajectory", lambda r: with_id(r, 1, 264), "the vocabulary only 264"),
        ("bits", "trajectory", lambda r: with_id(r, first_image(r) - 1, 65), "not lie between"),
        ("bits", "trajectory", lambda r: {"loss_spans": ints(5, 9999)}, "loss_spans"),
        ("bits", "trajectory", lambda r: {"loss_spans": ints(1, 3)}, "within its prefix"),
        ("bits", "trajectory", whole_loss, "text loss on its generated images"),
        ("bits", "trajectory", lambda r: {"codes": r["codes"][:-128]}, "codes"),
        ("bits", "trajectory", lambda r: {"transitions": ints(0, 0, 0, 1, 2)}, "transition 0"),
        ("bits", "trajectory", lambda r: {"task": "other"}, "not its shard's"),
        ("bits", "trajectory", lambda r: {"pad_id": 0}, "padding id"),
        ("bits", "trajectory", lambda r: {"id": "../../etc/passwd"}, "its id"),
        ("bits", "text", lambda r: {"loss_spans": b""}, "it has no loss"),
        ("bits", "caption", lambda r: {"loss_spans": b""}, "it has no loss"),
        (
            "bits",
            "pair",
            lambda r: {"rejected": [r["rejected"][0] | {"loss_spans": b""}]},
            "in the rejected sequence, it has no loss",
        ),
        ("indices", "edit", lambda r: {"codes": b"\xc8" + r["codes"][1:]}, "codebook only 200"),
        ("inline", "edit", lambda r: with_id(r, first_image(r), 999), "plus the code offset"),
        ("pixels", "edit", lambda r: {"pixels": []}, "neither codes nor pixels"),
        ("pixels", "edit", lambda r: {"pixels": [b"<svg>", b""]}, "neither PNG nor JPEG"),
    ],
)
@pytest.mark.slow
def test_each_invariant(inspect, kinds, tmp_path, store, task, change, problem):
    dataset = shutil.copytree(kinds[store], tmp_path / "copy")
    shard = [shard["task"] for shard in manifest_of(dataset)["shards"]].index(task)
    sample_id = replace_sample(dataset, lambda r: packed(r | change(r)), shard)
    found = faults(inspect, dataset)
    assert named(found, "sample_id") == {sample_id}
    assert any(problem in fault["problem"] for fault in found), found


def test_forging_with_no_change_is_sound(inspect, cot, copy):
    replace_sample(copy, packed, 1)
    assert manifest_of(copy)["shards"][1]["tar"] == manifest_of(cot)["shards"][1]["tar"]
    assert inspect.json("verify", copy)["ok"]


def test_repair_gives_back_the_same_bytes(inspect, cot, copy):
    manifest = manifest_of(copy)
    first, second = (shard["index"]["path"] for shard in manifest["shards"][:2])
    gathered = [manifest["index"][0][name]["path"] for name in ("counts", "keys")]
    for path in (first, *gathered):
        (copy / path).unlink()
    (copy / second).write_bytes(b"junk")
    assert "--repair-index" in inspect("verify", copy, status=1)
    repaired = inspect.json("verify", copy, "--repair-index")["repaired"]
    assert repaired == [first, second, *gathered]
    assert all((copy / path).read_bytes() == (cot / path).read_bytes() for path in repaired)


def test_repair_never_blesses_a_damaged_tar(inspect, tiny):
    dataset, path, index = tiny
    first = records_of(dataset / path)[0]["id"]
    (dataset / index).unlink()
    (dataset / path).write_bytes((dataset / path).read_bytes().replace(b"one", b"onf"))
    found = faults(inspect, dataset, "--repair-index")
    assert named(found, "file") == {path, index} and named(found, "sample_id") == {first}
    assert not (dataset / index).exists()


def test_repair_beside_a_lone_tar(inspect, tiny, tmp_path):
    dataset, path, index = tiny
    lone = shutil.copy(dataset / path, tmp_path / "lone.tar")
    assert "leave out --quick" in inspect.error("verify", lone, "--quick")
    assert "no checksum" in inspect("verify", lone, "--repair-index")
    assert (tmp_path / "lone.index").read_bytes() == (dataset / index).read_bytes()
    assert inspect.json("verify", lone, "--quick")["ok"]


@pytest.mark.parametrize("content", [b"", bytes(1024), b"not a tar" * 999])
def test_a_file_that_is_no_shard(inspect, tmp_path, content):
    (tmp_path / "a.tar").write_bytes(content)
    assert named(faults(inspect, tmp_path / "a.tar"), "file") == {"a.tar"}
    assert "a.tar" in inspect.error("summary", tmp_path / "a.tar")
