import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from tests.inspector.datasets import all_records, build_rows, manifest_of
from tests.synthetic import random_sample, repeat_pieces, write_dataset
from wds_load import Dataset


def test_figures_equal_those_of_the_samples_and_need_no_shard(inspect, cot, copy):
    shutil.rmtree(copy / "shards")
    answer, samples = inspect.json("summary", copy), list(Dataset(cot, split=None))
    lengths = sorted(map(len, samples))
    groups = {(group["task"], group["split"]): group["samples"] for group in answer["groups"]}
    assert groups == {("Charts", "train"): 12, ("Mazes", "train"): 30, ("Mazes", "validation"): 5}
    assert answer["splits"] == {"train": 42, "validation": 5}
    assert answer["tokens"] == sum(lengths)
    taught = sum(int((sample.labels[1:] != -100).sum()) for sample in samples)
    drawn = sum(int(sample.generated_sequence_mask.sum()) for sample in samples)
    assert answer["text_loss_share"] == pytest.approx(taught / sum(lengths))
    assert answer["visual_loss_share"] == pytest.approx(drawn / sum(lengths))
    assert answer["bytes"] == sum(tar.stat().st_size - 1024 for tar in cot.rglob("*.tar"))
    spread = answer["lengths"]
    assert [spread[name] for name in ("min", "median", "max")] == lengths[::23]
    assert sum(entry["samples"] for entry in spread["histogram"]) == 47
    for entry in spread["histogram"]:
        assert entry["samples"] == sum(entry["start"] <= n < entry["end"] for n in lengths)
    text = inspect("summary", copy)
    assert f"{sum(lengths):,}" in text and "max_sequence_length" in text and "█" in text


@pytest.mark.slow
def test_memory_does_not_grow_with_the_dataset(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr("wds_load.index.selection.CHUNKS_AT_ONCE", 2)
    rng, peaks = np.random.default_rng(0), []
    samples = [random_sample(n, rng, 10 + n % 64, task="ab"[n % 2]) for n in range(2048)]
    for count in (1 << 18, 1 << 22):
        dataset = repeat_pieces(write_dataset(tmp_path / str(count), samples, 1 << 30), count)
        tracemalloc.start()
        answer = inspect.json("summary", dataset)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert answer["tasks"] == {"a": count // 2, "b": count // 2}
        assert answer["tokens"] == sum(map(len, samples)) * count // 2048
        assert answer["lengths"]["median"] == 41
    # The list of shards grows a little. The row numbers alone would take 30 MB more.
    assert peaks[1] < peaks[0] + 8_000_000


def test_filters(inspect, cot):
    assert inspect.json("summary", cot, "--split", "validation")["tasks"] == {"Mazes": 5}
    assert "no sample is left" in inspect.error(
        "summary", cot, "--split", "validation", "--task", "Charts"
    )


def test_kinds_and_both_sides_of_a_pair_are_counted(inspect, kinds):
    answer = inspect.json("summary", kinds["bits"])
    assert answer["kinds"] == Counter(record["kind"] for record in all_records(kinds["bits"]))
    assert len(answer["kinds"]) == 6
    sides = [side for s in Dataset(kinds["bits"], split=None) for side in (s, s.rejected) if side]
    assert answer["tokens"] == sum(map(len, sides))


def test_one_outlier_does_not_flatten_the_histogram(inspect, tmp_path):
    rows = [{"text": "x" * (10 + n % 50)} for n in range(200)] + [{"text": "x" * 20000}]
    bins = inspect.json("summary", build_rows(tmp_path, {"rows": rows}))["lengths"]["histogram"]
    assert np.count_nonzero([entry["samples"] for entry in bins]) >= 4
    assert (bins[-1]["samples"], bins[-1]["end"]) == (1, 20002)
    assert bins[-1]["beyond"] and bins[-1]["start"] == 20001


def test_rejects_by_cause(inspect, tmp_path):
    rows = [{"text": "fine"}] * 20 + [{"text": " "}] * 2
    dataset = build_rows(tmp_path, {"rows": rows}, "--on-error", "skip")
    assert inspect.json("summary", dataset)["rejects"] == {"empty text": 2}
    assert "2 rows rejected\n  empty text  2" in inspect("summary", dataset)
    rejects = manifest_of(dataset)["rejects"]["path"]
    (dataset / rejects).write_bytes((dataset / rejects).read_bytes().upper())
    assert f"{rejects}: it does not match" in inspect("verify", dataset, status=1)
