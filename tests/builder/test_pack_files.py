"""A unit's small partial shards share one pack file, and can still be read as whole shards."""

import json
from collections import Counter

import pytest

from tests.builder.running import contents, records
from tests.making import build, run_build, write_parquet
from wds_load.inspect.cli import main as inspect
from wds_load.storage.local import LocalStore

ROWS, UNIT_ROWS, TASKS = 120, 40, 30
FLAGS = ("--task-column", "kind")


@pytest.fixture
def chats(tmp_path):
    def row(n):
        said = ("user", f"Question {n}?"), ("assistant", f"Answer {n}.")
        # The last task has one row, so its shard is one partial shard.
        task = f"task{n % TASKS}" if n < ROWS - 1 else "lone"
        return {"messages": [{"role": r, "content": text} for r, text in said], "kind": task}

    return write_parquet(tmp_path / "a.parquet", [*map(row, range(ROWS))], row_group_size=UNIT_ROWS)


def test_the_files_written_do_not_grow_with_units_times_tasks(chats, tmp_path, monkeypatch):
    written, write = Counter(), LocalStore.write

    def counted(store, path, data):
        written[path.rpartition(".")[2]] += 1
        write(store, path, data)

    monkeypatch.setattr(LocalStore, "write", counted)
    out = build(chats, tmp_path / "out", *FLAGS)
    assert (written["pile"], written["tar"]) == (ROWS // UNIT_ROWS, TASKS + 1)
    found = sorted((record["row"], record["task"], record["texts"]) for record in records(out))
    tasks = [*(f"task{n % TASKS}" for n in range(ROWS - 1)), "lone"]
    assert found == [(n, task, [f"Question {n}?", f"Answer {n}."]) for n, task in enumerate(tasks)]
    assert not (out / "build").exists()


def test_the_dataset_is_the_same_with_no_pack_files(chats, tmp_path, monkeypatch):
    packed = contents(build(chats, tmp_path / "packed", *FLAGS))
    monkeypatch.setattr("wds_build.run.shards.MAX_MEMORY_BYTES", 0)
    build(chats, tmp_path / "alone", *FLAGS, "--part", "0/2")
    assert not [*tmp_path.rglob("*.pile")]
    assert contents(build(chats, tmp_path / "alone", *FLAGS)) == packed


def test_the_inspector_reads_pack_files(chats, tmp_path, capsys):
    out = build(chats, tmp_path / "out", *FLAGS, "--part", "0/2")
    assert not [*out.rglob("*.tar")]
    capsys.readouterr()
    assert inspect(["verify", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 2 * UNIT_ROWS
    assert inspect(["verify", str(out), "--quick"]) == 0
    assert inspect(["show", str(out), "--task", "task7"]) == 0
    assert "Answer 7." in capsys.readouterr().out


@pytest.mark.parametrize("damage", ["lost", "cut", "flipped", "flipped index"])
@pytest.mark.slow
def test_a_damaged_pack_file_is_named_and_never_compacted(damage, chats, tmp_path, capsys):
    out = build(chats, tmp_path / "out", *FLAGS, "--part", "0/2")
    (pack,) = out.rglob("0-*.pile")
    data = pack.read_bytes()
    if damage == "lost":
        pack.unlink()
    elif damage == "flipped index":
        pack.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    else:
        pack.write_bytes(data[:-1] if damage == "cut" else data.replace(b"Answer 7", b"Answer 8"))
    for flags in ([], ["--repair-index"], *([["--quick"]] * ("flipped" not in damage))):
        capsys.readouterr()
        assert inspect(["verify", str(out), "--json", *flags]) == 1
        (fault,) = json.loads(capsys.readouterr().out)["faults"]
        assert out / fault["file"] == pack and "delete build/0/units/0/0.json" in fault["problem"]
    assert run_build(chats, out, *FLAGS) == 1
    error, marker = capsys.readouterr().err, out / "build/0/units/0/0.json"
    assert str(pack) in error and f"delete {marker} and run" in error
    assert not (out / "dataset.json").exists()
    marker.unlink()
    assert contents(build(chats, out, *FLAGS)) == contents(build(chats, tmp_path / "new", *FLAGS))
