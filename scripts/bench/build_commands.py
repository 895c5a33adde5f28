"""Builds that need no encoder, beside what users would otherwise run.

Each contender is a whole command in a new process, imports included, and its CPU time counts its
children's. Only `encode_batch` is timed alone. Contenders alternate. A peer tries each of its
settings in the first round and keeps the fastest.
"""

import json
import random
import resource
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.bench.build_jobs import (
    distinct,
    drawn_picture,
    exchanges,
    file_bytes,
    prose,
    tell,
    text_chats,
    text_model,
)
from scripts.bench.measure import CORES, Line
from tests.making import write_parquet
from wds_build import Codes, Thought, Trajectory, Turn, build
from wds_load import Dataset

ROOT = Path(__file__).resolve().parents[2]
PEERS = "scripts.bench.build_peers"
LONG_EDGE = 512
PHOTO_SIZES = [(640, 480), (800, 600), (1024, 768), (1500, 1000), (1200, 1600)]


class Seconds(NamedTuple):
    wall: float
    cpu: float

    def __str__(self):
        return f"{self.wall:.1f} s, {self.cpu:.1f} of CPU"


def speed(ours, theirs):
    return theirs.wall / ours.wall


def chats(trial):
    count, model = trial.scaled(20_000), text_model()
    source = table(trial, text_chats(random.Random(0), count))
    peers = {
        f"datasets.map, batched, num_proc={processes}": [PEERS, "map_chats", model, processes]
        for processes in (1, CORES)
    }
    ours = ["wds_build", "--model", model]
    yield race(trial, f"{count:,} text chats: speed", source, count, ours, peers, at_least=1.1)


def documents(trial):
    rng, count, model = random.Random(1), trial.scaled(20_000), text_model()
    source = table(trial, [{"text": prose(rng, 2048)} for _ in range(count)])
    ours, peers = ["wds_build", "--model", model], {"encode_batch": [PEERS, "encode", model]}
    title = f"{count:,} documents of 2 KB: CPU time"
    yield race(trial, title, source, count, ours, peers, lambda a, b: a.cpu / b.cpu, at_most=1.6)


def photographs(trial):
    rng, words, count = np.random.default_rng(2), random.Random(2), trial.scaled(600)
    files = [file_bytes(drawn_picture(rng, size)) for size in PHOTO_SIZES]
    rows = [
        {"image": distinct(files[n % len(files)], n), "caption": prose(words, 100)}
        for n in range(count)
    ]
    ours = ["wds_build", "--model", "builtin", "--vision", "pixels", "--store-as", "jpeg"]
    ours += ["--max-long-edge", LONG_EDGE]
    peers = {
        f"ShardWriter, {CORES} {kind}": [PEERS, "write_shards", LONG_EDGE, kind, CORES]
        for kind in ("threads", "processes")
    }
    source = table(trial, rows, 50)
    yield race(trial, f"{count:,} photographs: speed", source, count, ours, peers, at_least=1)


def tasks(trial):
    rng, kinds = random.Random(3), trial.scaled(5000)
    rows = [{"messages": exchanges(rng, 1), "kind": f"task{n % kinds}"} for n in range(4 * kinds)]
    command = ["wds_build", "--model", "builtin"]
    ours, peers = [*command, "--task-column", "kind"], {"one task": [*command, "--ignore", "kind"]}
    title = f"{kinds:,} tasks in {len(rows):,} rows: time"
    yield race(trial, title, table(trial, rows), len(rows), ours, peers, lambda a, b: speed(b, a))


def rewrite(trial):
    count, source = trial.scaled(12_000), trial.folder / "old"
    with redirect_stdout(StringIO()):
        report = build([{"number": n} for n in range(count)], source, "builtin", format=heavy)
    new_split = ["wds_build", "--test-fraction", "0.02"]
    new_layout = [*new_split, "--system-prompt", "Think in pictures.", "--template", "raw"]
    peers = {"wds-upload": ["wds_build.upload.cli"]}
    for name, ours in {"split": new_split, "layout": new_layout}.items():
        title = f"A new {name} for {report.statistics['bytes'] / 1e6:,.0f} MB: speed"
        yield race(trial, title, source, count, ours, peers, at_least=1 / 3)


def heavy(row):
    """Two images, and about 156 KB."""
    rng = np.random.default_rng(row["number"])

    def image():
        rows, cols = rng.integers(18, 31, 2).tolist()
        return Codes(rng.integers(0, 256, (rows, cols, 4, 4, 8), np.uint8), rows, cols)

    def text():
        return "look closer " * int(rng.integers(5, 15))

    said = [Thought(text()), image(), Thought(text()), "There."]
    return Trajectory([Turn("user", [text(), image()]), Turn("assistant", said)])


def table(trial, rows, row_group_size=1000):
    return write_parquet(trial.folder / "rows.parquet", rows, row_group_size)


def race(trial, title, source, rows, ours, peers, ratio=speed, **target):
    """The line for our command against the best of `peers`. A command is a module and its flags."""
    our_runs, their_runs = [], []
    for _ in trial.rounds():
        our_runs.append(timed(ours, source, rows))
        tried = {name: timed(command, source, rows) for name, command in peers.items()}
        best = min(tried, key=tried.get)
        peers = {best: peers[best]}
        their_runs.append(tried[best])
        for name, seconds in {"ours": our_runs[-1], **tried}.items():
            tell(f"{title}, {name}: {seconds}")
    results = list(map(ratio, our_runs, their_runs))
    return Line(title, results, str(median(our_runs)), f"{best}: {median(their_runs)}", **target)


def median(runs):
    return Seconds(*map(statistics.median, zip(*runs, strict=True)))


def timed(command, source, rows):
    """The command's `Seconds`. It is checked to have made that many rows."""
    (module, *flags), out = command, source.with_name("out")
    arguments = [sys.executable, "-m", *map(str, [module, source, out, *flags])]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=False)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    if module == PEERS:
        said = json.loads(done.stdout.splitlines()[-1])
    else:
        said = {"rows": len(Dataset(out, split=None))}
    if said["rows"] != rows:
        sys.exit(f"{command} made {said['rows']} rows of {rows}")
    shutil.rmtree(out, ignore_errors=True)
    return Seconds(said.get("wall", wall), said.get("cpu", cpu))
