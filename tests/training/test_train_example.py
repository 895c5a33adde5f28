import json
import os
import signal
import time

import pytest
import torch

from scripts import train_example
from tests.loader.launching import run, started
from wds_load import Dataset
from wds_load.storage import open_store

pytestmark = pytest.mark.slow
SCRIPT = "scripts/train_example.py"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_until(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return
    pytest.fail(output)


def test_ranks_train_from_s3_stop_and_resume(cot, train_ids, s3, tmp_path):
    store = open_store(s3)
    for path in filter(os.path.isfile, cot.rglob("*")):
        store.write(path.relative_to(cot).as_posix(), path.read_bytes())
    flags = [SCRIPT, s3, "--batch-size", 1, "--accumulate", 2, "--log-samples", "--out"]
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"

    # Far more epochs than can pass before the signal lands, however slow this process is.
    with started(*flags, broken, "--epochs", 10_000, ranks=2) as process:
        read_until(process, '"update": 2,')
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=120)
    stop = torch.load(broken / "checkpoint.pt")["update"]
    assert output.count("stopping after this update") == 2
    assert stop == len(lines(broken / "log.jsonl"))

    # Into the following epoch, wherever the signal landed.
    per_epoch = -(-len(train_ids) // 4)
    steps = (stop // per_epoch + 1) * per_epoch + 3
    run(*flags, broken, "--steps", steps, ranks=2)
    run(*flags, unbroken, "--steps", steps, ranks=2)
    ours, theirs = (torch.load(out / "checkpoint.pt") for out in (broken, unbroken))
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert lines(broken / "log.jsonl") == lines(unbroken / "log.jsonl")

    epochs = steps // per_epoch + 1
    run(*flags, broken, "--epochs", epochs, ranks=3)
    records = [record for rank in range(3) for record in lines(broken / f"samples-{rank}.jsonl")]
    trained = sorted((record["epoch"], i) for record in records for i in record["sample_ids"])
    assert trained == [(epoch, i) for epoch in range(epochs) for i in train_ids]


def test_an_interrupt_saves_and_exits(cot, tmp_path):
    with started(SCRIPT, cot, "--out", tmp_path, "--epochs", 10_000) as process:
        read_until(process, '"update": 1,')
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0 and "Traceback" not in output
    assert torch.load(tmp_path / "checkpoint.pt")["update"] == len(lines(tmp_path / "log.jsonl"))


def test_a_second_signal_ends_a_run_that_is_stuck(cot, tmp_path):
    # Opening a pipe that nobody reads stops the first update for ever.
    os.mkfifo(tmp_path / "log.jsonl")
    with started(SCRIPT, cot, "--out", tmp_path, "--log-samples") as process:
        while process.poll() is None and not (tmp_path / "samples-0.jsonl").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        read_until(process, "signal again")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    assert not (tmp_path / "checkpoint.pt").exists()


def train(out, *flags):
    assert train_example.main([*map(str, flags), "--out", str(out)]) == 0
    return lines(out / "log.jsonl")


@pytest.mark.parametrize("shape", [[], ["--pack"], ["--buckets"]], ids=str)
def test_both_losses_fall(cot, tmp_path, shape):
    log = train(tmp_path, cot, "--token-budget", 2048, "--steps", 25, *shape)
    assert log[-1]["text_loss"] < log[0]["text_loss"] / 2
    assert log[-1]["bit_loss"] < log[0]["bit_loss"]


def test_a_finished_run_trains_no_more(photo_dataset, tmp_path):
    log = train(tmp_path, photo_dataset)
    assert len(log) == -(-len(Dataset(photo_dataset, split="train")) // 8)
    assert train(tmp_path, photo_dataset) == train(tmp_path, photo_dataset, "--steps", 2) == log


def test_a_mixture_trains_and_resumes(cot, tmp_path):
    flags = ["--source", f"a={cot}", "--source", f"b={cot}", "--weight", "a=2", "--weight", "b=1"]
    flags += ["--token-budget", 1024, "--accumulate", 2, "--steps"]
    train(tmp_path / "broken", *flags, 3)
    log = train(tmp_path / "unbroken", *flags, 12)
    assert train(tmp_path / "broken", *flags, 12) == log
    assert log[-1]["text_loss"] < log[0]["text_loss"]


def test_a_users_error_is_one_message(cot, tmp_path, capsys):
    train(tmp_path, cot, "--steps", 1)
    assert train_example.main([str(cot), "--out", str(tmp_path), "--seed", "1"]) == 1
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        train_example.main(["--source", "a=b", "--out", str(tmp_path)])
    assert "--source with --weight" in capsys.readouterr().err
