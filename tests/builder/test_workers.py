"""Many workers on one build: launchers, a process a device, and copies started by mistake."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

import wds_build
from tests.builder import encoders
from tests.builder.running import (
    FLAGS,
    command,
    contents,
    manifest,
    records,
    start,
    succeed,
    wait_until,
)
from tests.making import build, run_build, thinkmorph_row, write_parquet
from wds_build.run.devices import BuildPart, find_part
from wds_build.run.worker import Worker
from wds_load import Dataset, DatasetError
from wds_load.format.progress import Unit
from wds_load.index.build_files import read_progress
from wds_load.index.dataset_files import read_manifest
from wds_load.layout.vocabulary import builtin_vocabulary
from wds_load.storage import open_store
from wds_load.storage.local import LocalStore

FAKE = (*FLAGS, "--encoder", encoders.NAME)


@pytest.mark.slow
def test_two_torchrun_agents_as_two_nodes(source, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    arguments = command(source, tmp_path, *FLAGS)
    succeed(*(start([*launcher, f"--node-rank={node}", *arguments]) for node in range(2)))
    assert contents(tmp_path) == unbroken
    workers = json.loads((tmp_path / "timings.json").read_text())["workers"]
    assert [worker["worker"] for worker in workers] == ["0 on cpu", "1 on cpu"]
    assert sorted(worker["rows"] for worker in workers) == [56, 64]


@pytest.mark.slow
def test_a_slurm_array_whose_tasks_run_one_after_another(
    source, unbroken, tmp_path, monkeypatch, capsys
):
    for name, value in {"COUNT": 3, "MIN": 1, "MAX": 5, "STEP": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    for done, task in enumerate((5, 1, 3), 1):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        build(source, tmp_path, *FLAGS)
        if done < 3:
            assert read_progress(open_store(tmp_path)).rows_done == 40 * done
            said = capsys.readouterr().out
            assert f"{15 - 5 * done} of 15 units remain" in said and "the same command" in said
            ranges = [text.split("-") for text in re.search(r"\((.*)\)", said)[1].split(", ")]
            named = {n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)}
            marked = {int(path.stem) for path in tmp_path.glob("build/0/units/0/*.json")}
            assert named == {*range(15)} - marked
    assert contents(tmp_path) == unbroken


@pytest.mark.parametrize(
    ("environment", "part"),
    [
        ("", BuildPart(0, 1)),
        ("RANK=5 WORLD_SIZE=8", BuildPart(5, 8)),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", BuildPart(0, 1)),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", BuildPart(3, 4)),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 RANK=9 WORLD_SIZE=16", BuildPart(9, 16)),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 WORLD_SIZE=4", BuildPart(3, 4)),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 WORLD_SIZE=16", BuildPart(1, 2)),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 WORLD_SIZE=4 RANK=0", BuildPart(3, 4)),
        ("SLURM_STEP_NUM_TASKS=2 RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", BuildPart(1, 2)),
        ("WORLD_SIZE=8", BuildPart(0, 1)),
        ("@ID=2 @COUNT=4", BuildPart(2, 4)),
        ("@ID=7 @COUNT=1 @MIN=7 @MAX=7", BuildPart(0, 1)),
        ("@ID=2 @COUNT=2 @MIN=1 @MAX=2 RANK=1 WORLD_SIZE=4", BuildPart(5, 8)),
        ("@ID=5 @COUNT=3 @MIN=1 @MAX=7 @STEP=1", BuildPart(4, 7, gaps=True)),
    ],
)
def test_the_part_that_a_launcher_means(environment, part, monkeypatch):
    for entry in environment.replace("@", "SLURM_ARRAY_TASK_").split():
        monkeypatch.setenv(*entry.split("="))
    assert find_part(None) == part


@pytest.mark.parametrize("count", [1, 2, 7, 64, 500])
def test_parts_hold_every_unit_once_and_are_level(count):
    units = [Unit("a", 0, 1, 10 + number * 37 % 90) for number in range(200)]
    parts = [BuildPart(index, count).units(units) for index in range(count)]
    assert sorted(number for part in parts for number in part) == [*range(200)]
    loads = [sum(units[number].cost for number in part) for part in parts]
    assert max(loads) - min(loads) <= 99
    assert sorted(BuildPart(count - 1, count, gaps=True).units(units)) == [*range(200)]


@pytest.mark.slow
def test_one_command_runs_a_process_for_each_device(source, unbroken, tmp_path):
    assert contents(build(source, tmp_path, *FLAGS, "--device", "cpu,cpu,cpu")) == unbroken


@pytest.mark.parametrize(("last", "dtype"), [((8, 0), "bfloat16"), ((7, 5), "float32")])
def test_every_visible_gpu_is_used_and_a_launcher_s_rank_takes_one(
    source, tmp_path, monkeypatch, last, dtype
):
    capabilities = {"cuda:0": (9, 0), "cuda:1": (9, 0), "cuda:2": last}
    monkeypatch.setattr("torch.cuda.get_device_capability", capabilities.get)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    calls = []
    monkeypatch.setattr(
        "wds_build.run.build.run_children", lambda _, devices, **more: calls.append(devices)
    )
    monkeypatch.setattr(Worker, "__init__", lambda *_, device, **more: calls.append(device))
    monkeypatch.setattr(Worker, "build", lambda *_: None)
    build(source, tmp_path, *FAKE)
    monkeypatch.setenv("LOCAL_RANK", "2")
    build(source, tmp_path, *FAKE)
    assert calls == [["cuda:0", "cuda:1", "cuda:2"], "cuda:2"]
    assert read_progress(open_store(tmp_path)).plan.settings["dtype"] == dtype


def test_a_long_build_with_no_network_takes_several_processes(source, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("wds_build.run.devices.usable_cores", lambda: 12)
    monkeypatch.setattr("wds_build.run.devices.ROWS_A_PROCESS", 40)
    monkeypatch.setattr(
        "wds_build.run.build.run_children",
        lambda task, devices, **more: calls.append((devices, task.threads)),
    )
    build(source, tmp_path, *FLAGS)
    monkeypatch.setattr("wds_build.run.devices.ROWS_A_PROCESS", 1)
    build(source, tmp_path, *FLAGS)
    assert calls == [(["cpu"] * 3, 4), (["cpu"] * 12, 1)]
    build(source, f"memory://{tmp_path.name}", *FLAGS)
    assert len(calls) == 2


@pytest.mark.slow
def test_a_child_s_error_is_the_command_s_and_it_imports_no_transformers(
    tmp_path, monkeypatch, capfd
):
    checking = "import sys\ndef convert(row):\n    raise KeyError('transformers' in sys.modules)\n"
    (tmp_path / "checking.py").write_text(checking)
    monkeypatch.syspath_prepend(tmp_path)
    for name in "ab":
        write_parquet(tmp_path / f"rows/{name}.parquet", [{"n": name}])
    model = tmp_path / "model"
    model.mkdir()
    (model / "tokenizer.json").write_text(builtin_vocabulary().definition)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    options = {"format": "checking:convert", "device": "cpu,cpu", "vision": "none"}
    with pytest.raises(DatasetError, match=r"[ab]\.parquet, row 0: .*KeyError.*False"):
        wds_build.build(tmp_path / "rows", tmp_path / "out", model, **options)
    assert "KeyError" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_source_on_the_hub(source, unbroken, hub, tmp_path):
    url = hub.put_folder("owner/rows", source)
    for part in ("1/2", "0/2", "0/1"):
        build(url, tmp_path / "out", *FLAGS, "--part", part)
    assert contents(tmp_path / "out") == unbroken


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs /proc")
@pytest.mark.parametrize("victim", ["parent", "child"])
@pytest.mark.slow
def test_no_child_outlives_the_command(victim, source, tmp_path):
    pids = tmp_path / "pids"
    pids.mkdir()
    arguments = command(source, tmp_path / "out", *FAKE, "--device", "cpu,cpu")
    parent = start(arguments, FAKE_PIDS=pids, FAKE_SECONDS=600)
    wait_until(lambda: len(os.listdir(pids)) == 2)
    children = [int(name) for name in os.listdir(pids)]
    assert all(map(is_running, children))
    os.kill(parent.pid if victim == "parent" else children[0], signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)))
    output = parent.communicate()[0]
    if victim == "child":
        assert parent.returncode == 1 and "was killed by signal 9" in output
        assert re.search(r"It had in hand \w+/a\.parquet, rows \d+ to \d+", output)


@pytest.mark.slow
def test_a_command_that_is_told_to_end_says_what_remains(source, tmp_path):
    pids = tmp_path / "pids"
    pids.mkdir()
    arguments = command(source, tmp_path / "out", *FAKE, "--device", "cpu")
    process = start(arguments, FAKE_PIDS=pids, FAKE_SECONDS=600)
    wait_until(lambda: os.listdir(pids))
    process.terminate()
    output = process.communicate()[0]
    assert process.returncode == -signal.SIGTERM
    assert re.search(r"15 of 15 units remain .*\(0-14\).*\n.*the same command", output)


@pytest.mark.slow
def test_a_child_that_exits_with_0_in_mid_work_fails_the_command(tmp_path, monkeypatch, capsys):
    (tmp_path / "leaving.py").write_text("import os\ndef convert(row):\n    os._exit(0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "ab":
        write_parquet(tmp_path / f"rows/{name}.parquet", [{"n": name}, {"n": name * 2}])
    flags = "--format", "leaving:convert", "--device", "cpu,cpu"
    assert run_build(tmp_path / "rows", tmp_path / "out", *flags) == 1
    assert re.search(
        r"status 0\. It had in hand [ab]\.parquet, rows 0 to 1", capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_child_s_bad_row_fails_the_command(source, tmp_path, capfd):
    assert run_build(source, tmp_path, "--device", "cpu,cpu") == 1
    assert "a.parquet, row 13: answer is empty" in capfd.readouterr().err
    assert not (tmp_path / "dataset.json").exists()


def assert_sound(source, out):
    named = {file.path for file in read_manifest(open_store(out)).files}
    assert set(contents(out)) == named | {"dataset.json", "rejects.jsonl"}
    ids = [sample.sample_id for sample in Dataset(out, split=None)]
    assert len(set(ids)) == len(ids) == len(records(out)) == 117
    assert run_build(source, out, "--verify") == 0


@pytest.mark.slow
def test_two_copies_whose_bits_differ(source, tmp_path):
    arguments = command(source, tmp_path, *FAKE, "--device", "cpu", "--dtype", "float32")
    succeed(*(start(arguments, FAKE_NOISE=noise, FAKE_SECONDS=0.05) for noise in (0, 1000)))
    assert_sound(source, tmp_path)


def run_with_rival(monkeypatch, step, run, rival):
    """Run a rival from start to end before that step in the store. Returns the count of steps."""
    steps, in_rival = [], []

    def interrupted(function):
        def call(store, *arguments, **options):
            if not in_rival and store.root.name == "out":
                steps.append(function)
                if len(steps) == step:
                    in_rival.append(True)
                    rival()
            return function(store, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("write", "compare_and_swap", "delete", "list", "read"):
            patch.setattr(LocalStore, name, interrupted(getattr(LocalStore, name)))
        patch.setattr(os, "fsync", lambda file: None)
        run()
    return len(steps)


@pytest.mark.parametrize("rival_appends", [False, True])
@pytest.mark.slow
def test_a_copy_that_is_overtaken_at_any_step(rival_appends, tmp_path, monkeypatch):
    """The rival has other bits, and finishes and sweeps; then it may also begin an append."""
    source, more = tmp_path / "source", tmp_path / "more"
    write_parquet(source / "Mazes/a.parquet", [thinkmorph_row(n) for n in range(6)], 2)
    write_parquet(more / "Mazes/b.parquet", [thinkmorph_row(n) for n in range(6, 10)], 2)
    flags = ("--encoder", encoders.NAME)

    def attempt(step):
        out = tmp_path / str(step) / "out"

        def rival():
            with monkeypatch.context() as patch:
                patch.setenv("FAKE_NOISE", "1000")
                build(source, out, *flags)
                if rival_appends:
                    build(more, out, *flags, "--append", "--part", "0/2")

        steps = run_with_rival(monkeypatch, step, lambda: build(source, out, *flags), rival)
        if rival_appends:
            build(more, out, *flags, "--append")
        rows = sorted(
            (sample.source["file"], sample.source["row"]) for sample in Dataset(out, split=None)
        )
        assert len(set(rows)) == len(rows) == len(records(out)) == 6 + 4 * rival_appends, step
        assert not (out / "build").exists(), step
        return steps

    steps = attempt(0)
    assert steps > 30
    for step in range(1, steps + 1):
        attempt(step)


@pytest.mark.slow
def test_a_worker_that_starts_after_the_end_writes_nothing(source, tmp_path, monkeypatch, capsys):
    build(source, tmp_path, *FLAGS)
    for name in ("write", "compare_and_swap", "delete"):
        monkeypatch.setattr(LocalStore, name, None)
    for part in ("0/1", "3/4"):
        build(source, tmp_path, *FLAGS, "--part", part)
        assert "is already finished: 117 samples" in capsys.readouterr().out


@pytest.mark.slow
def test_a_source_and_an_out_on_s3(source, unbroken, s3, s3_server):
    s3_server.put_folder(source, f"{s3}/source")
    for part in ("1/2", "0/2"):
        build(f"{s3}/source", f"{s3}/out", *FLAGS, "--part", part)
    assert contents(f"{s3}/out") == unbroken
    assert run_build(f"{s3}/source", f"{s3}/out", "--verify") == 0


@pytest.mark.slow
def test_the_manifest_has_no_path_of_this_machine(source, tmp_path):
    text = json.dumps(manifest(build(source, tmp_path, *FLAGS)))
    assert source.name not in text.replace('"sources"', "") and str(tmp_path.parent) not in text


@pytest.mark.slow
def test_children_are_given_the_template_and_its_options_as_they_are(tmp_path, capfd):
    template = tmp_path / "own.jinja"
    template.write_text(
        "{{ notes | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    for name in "ab":
        rows = [{"question": f"{name} {n}?", "answer": "é" * n} for n in range(1, 80)]
        write_parquet(tmp_path / f"rows/{name}.parquet", rows)
    flags = "--template", template, "--template-option", 'notes={"z": [1.5], "a": null}'
    alone = contents(build(tmp_path / "rows", tmp_path / "one", *flags))
    said = capfd.readouterr().err.count("question")
    assert contents(build(tmp_path / "rows", tmp_path / "two", *flags, "--device=cpu,cpu")) == alone
    assert capfd.readouterr().err.count("question") == said
