"""How a build grows with its source, in time and in memory.

Each build is one new process. It is timed from after its imports, whose fixed cost would flatter
the ratio, and its memory is its peak resident size.
"""

import io
import json
import random
import shutil
import tarfile
import time
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np
from PIL import Image

from scripts.bench.build_jobs import distinct, file_bytes, tell, text_chats, text_model
from scripts.bench.measure import Line, alone, peak_mib
from tests.making import picture, thinkmorph_row, write_parquet
from wds_build import build

TASKS = ("Charts", "Jigsaws", "Mazes", "Search")
SAMPLES_A_TAR = 50


class Cost(NamedTuple):
    seconds: float
    mib: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.mib:.0f} MiB"


def growth(trial):
    sources = [
        ("text chats", write_chats, trial.scaled(5000), text_model()),
        ("rows with images", write_tasks, trial.scaled(2500), "builtin"),
        ("samples in tars", write_tars, trial.scaled(20) * SAMPLES_A_TAR, "builtin"),
    ]
    out = trial.folder / "out"
    for name, write, rows, model in sources:
        by_size = {n: write(trial.folder / f"{name} {n}", n) for n in (rows, 10 * rows)}
        runs = [
            [alone(cost_of, source, out, model, n) for n, source in by_size.items()]
            for _ in trial.rounds()
        ]
        title = f"{10 * rows:,} {name} against {rows:,}"
        last = str(runs[-1][1]), str(runs[-1][0])
        tell(f"{title}: {' against '.join(last)}")
        yield Line(f"{title}: time", [b.seconds / a.seconds for a, b in runs], *last, at_most=11)
        yield Line(f"{title}: memory", [b.mib / a.mib for a, b in runs], at_most=1.3)

    path = trial.folder / "large/a.parquet"
    rows = write_one_row_group(path, trial.scaled(2e9))
    cost = alone(cost_of, path, out, "builtin", rows)
    title = f"One row group of {path.stat().st_size / 1e6:,.0f} MB: MiB of memory"
    yield Line(title, [cost.mib], str(cost), at_most=1430, form=".0f")


def cost_of(source, out, model, rows):
    shutil.rmtree(out, ignore_errors=True)
    if model != "builtin":
        from transformers import AutoTokenizer  # noqa: F401
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        report = build(source, out, model, device="cpu", validation_fraction=0.01)
    cost = Cost(time.perf_counter() - started, peak_mib())
    assert report.statistics["samples"] == rows
    shards = json.loads((out / "dataset.json").read_text())["shards"]
    held_out = [shard["task"] for shard in shards if shard["split"] == "validation"]
    assert len(held_out) == len(set(held_out)), "a task's few held-out samples are in many shards"
    return cost


def write_chats(folder, rows):
    return write_parquet(folder / "chats.parquet", text_chats(random.Random(0), rows), 1000)


def write_tasks(folder, rows):
    problem = picture(96, 96)
    for task in TASKS:
        model = thinkmorph_row(0, task)
        numbers = range(TASKS.index(task), rows, len(TASKS))
        made = [model | {"pid": str(n), "problem_image_0": distinct(problem, n)} for n in numbers]
        write_parquet(folder / task / "train.parquet", made, row_group_size=100)
    return folder


def write_tars(folder, rows):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for first in range(0, rows, SAMPLES_A_TAR):
        with tarfile.open(folder / f"{first:09}.tar", "w") as archive:
            for number in range(first, first + SAMPLES_A_TAR):
                key = f"{number:09}"
                coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
                members = {
                    "jpg": file_bytes(coarse.resize((128, 128))),
                    "json": json.dumps({"key": key, "status": "success"}).encode(),
                    "txt": f"Picture {key}.".encode(),
                }
                for ending, data in members.items():
                    info = tarfile.TarInfo(f"{key}.{ending}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return folder


def write_one_row_group(path, size):
    """Returns its number of rows."""
    noise = np.random.default_rng(0).integers(0, 256, (258, 258, 3), np.uint8)
    file = file_bytes(Image.fromarray(noise), "PNG")
    count = -(-size // len(file))
    rows = [{"image": distinct(file, n), "caption": str(n)} for n in range(count)]
    write_parquet(path, rows, row_group_size=count)
    return count
