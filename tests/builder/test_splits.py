import hashlib
import json
import math
from collections import Counter

import pyarrow.parquet as pq
import pytest

from tests.builder.running import manifest, records, rejects
from tests.making import build, run_build, thinkmorph_row, write_parquet


def splits_by(key, out):
    found = {}
    for record in records(out):
        found.setdefault(key(record), set()).add(record["split"])
    return found


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_no_photograph_lands_in_two_splits(seed, shared, tmp_path, capsys):
    source = shared / "data" / "thinkmorph-like"
    fractions = ("--validation-fraction", 0.33, "--test-fraction", 0.33, "--split-seed", seed)
    build(source, tmp_path, *fractions, "--max-long-edge", 32)
    images = {
        path.relative_to(source).as_posix(): pq.read_table(path)["problem_image_0"].to_pylist()
        for path in source.rglob("*.parquet")
    }
    splits = splits_by(lambda record: images[record["file"]][record["row"]]["bytes"], tmp_path)
    assert len(splits) == 40 and all(len(names) == 1 for names in splits.values())
    assert set().union(*splits.values()) == {"train", "validation", "test"}
    assert "groups: 40, of which 0 are" in capsys.readouterr().out


def write_chats(path, count, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for n in range(count):
            turns = [
                {"role": "user", "content": f"{path.parent.name} {n}?"},
                {"role": "assistant", "content": "Yes."},
            ]
            extra = {name: make(n) for name, make in columns.items()}
            print(json.dumps({"messages": turns} | extra), file=file)
    return path


@pytest.mark.slow
def test_one_percent_of_25_000_rows_is_one_shard_a_task(tmp_path):
    for task in "ABCD":
        rows = [{"text": f"{task} {n}"} for n in range(6250)]
        write_parquet(tmp_path / "source" / task / "train.parquet", rows, row_group_size=100)
    flags = ("--validation-fraction", 0.01, "--shard-size", "1MB", "--workers", 1)
    shards = manifest(build(tmp_path / "source", tmp_path / "out", *flags))["shards"]
    held = [shard for shard in shards if shard["split"] == "validation"]
    assert [shard["task"] for shard in held] == [*"ABCD"]
    assert abs(sum(shard["samples"] for shard in held) - 250) < 4 * math.sqrt(250)
    assert max(shard["tar"]["size"] for shard in shards) <= 10**6
    small = Counter((s["task"], s["split"]) for s in shards if s["tar"]["size"] <= 10**6 / 2)
    assert max(small.values()) == 1


@pytest.mark.slow
def test_the_lowest_scores_are_test_and_the_next_validation(tmp_path):
    source = write_chats(tmp_path / "rows/train.jsonl", 400)
    flags = ("--test-fraction", 0.1, "--validation-fraction", 0.3)
    results = []
    for seed in (0, 7):
        built = records(build(source, tmp_path / str(seed), *flags, "--split-seed", seed))
        for record in built:
            score = record["split_score"]
            assert record["split"] == ("test", "validation", "train")[(score > 0.1) + (score > 0.4)]
        results.append({record["row"] for record in built if record["split"] == "test"})
        assert 20 < len(results[-1]) < 60
    assert len(results[0] & results[1]) < 15


def test_a_source_s_own_splits_hold_and_shared_groups_are_counted(tmp_path, capsys):
    rows = [thinkmorph_row(n) for n in range(12)]
    write_parquet(tmp_path / "source/Mazes/train-0.parquet", rows[:8])
    write_parquet(tmp_path / "source/Mazes/validation-0.parquet", rows[6:10])
    write_parquet(tmp_path / "source/Mazes/test/a.parquet", rows[9:])
    out = build(tmp_path / "source", tmp_path / "out")
    assert splits_by(lambda record: record["file"], out) == {
        "Mazes/train-0.parquet": {"train"},
        "Mazes/validation-0.parquet": {"validation"},
        "Mazes/test/a.parquet": {"test"},
    }
    assert "groups: 12, of which 3 are in more than one split" in capsys.readouterr().out


def test_group_by_a_column(tmp_path, capsys):
    def author(n):
        return None if n == 99 else (n % 20, str(n % 20), float(n % 20))[n % 3]

    source = write_chats(tmp_path / "rows/a.jsonl", 100, author=author)
    flags = ("--validation-fraction", 0.5, "--on-error", "skip", "--group-by")
    out = build(source, tmp_path / "out", *flags, "author")
    for record in records(out):
        assert record["group"] == hashlib.sha256(str(record["row"] % 20).encode()).digest()
    assert all(len(names) == 1 for names in splits_by(lambda r: r["row"] % 20, out).values())
    assert [reject["row"] for reject in rejects(out)] == [99]
    assert run_build(source, tmp_path / "other", *flags, "writer") == 1
    assert "--group-by writer: a.jsonl has only" in capsys.readouterr().err
    assert not (tmp_path / "other").exists()
