"""Builds that need no encoder, beside what users would otherwise run.

    python scripts/bench_rows.py [--jobs chats documents photographs tasks] [--scale 1] [--rounds 3]

Each contender is a whole command in a new process, imports included, and its CPU time counts its
children's. Only `encode_batch` is timed alone. Contenders alternate. A peer tries each of its
settings in the first round and keeps the fastest. No round starts that would end after `--seconds`.
"""

import argparse
import compileall
import io
import json
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from PIL import Image

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parent.parent))

from scripts.bench.measure import spread
from wds_load import Dataset

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))
LONG_EDGE = 512
PHOTO_SIZES = [(640, 480), (800, 600), (1024, 768), (1500, 1000), (1200, 1600)]
# Python's own manual is English that every machine has.
SENTENCES = re.findall(r"[A-Z][^.]{20,200}\.", " ".join(" ".join(topics.values()).split()))


@dataclass
class Job:
    """`ours` are flags of `wds-build`. `peers` has a command for each of the peer's settings."""

    title: str
    source: Path
    rows: int
    ours: list
    peers: dict
    #: The ratio, from our (wall, CPU) and the peer's.
    ratio: object
    target: str
    times: dict = field(default_factory=lambda: {"ours": [], "peer": []})


def prose(rng, characters):
    text = rng.choice(SENTENCES)
    while len(text) < characters - 50:
        text += " " + rng.choice(SENTENCES)
    return text


def exchanges(rng, count):
    roles = [("user", 150), ("assistant", 450)] * count
    return [{"role": r, "content": prose(rng, size * rng.uniform(0.3, 1.7))} for r, size in roles]


def photograph(rng, size):
    """With detail at every scale, so that it compresses and decodes about as a real one does."""
    total = np.zeros((size[1], size[0], 3), np.float32)
    for side in (4, 16, 64, 256):
        layer = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
        total += (np.asarray(layer.resize(size), np.float32) - 127.5) / side**0.5
    picture, file = Image.fromarray((total * 1.5 + 127.5).clip(0, 255).astype("u1")), io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()


def table(path, rows, group=1000):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group)
    return path


def text_model():
    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    (folder,) = {Path(hf_hub_download(TEXT_MODEL, name)).parent for name in names}
    return folder


def peer(name, *arguments):
    return ["-m", "scripts.bench.builders", name, *arguments]


def faster(ours, theirs):
    return theirs[0] / ours[0]


def chats(folder, scale):
    rng, count, model = random.Random(0), round(20_000 * scale), text_model()
    rows = [{"messages": exchanges(rng, rng.randint(1, 3))} for _ in range(count)]
    settings = {
        f"datasets.map, batched={batched}, num_proc={processes}": (model, batched, processes)
        for batched, processes in ((True, 1), (True, CORES), (False, CORES))
    }
    peers = {name: peer("map_chats", *own) for name, own in settings.items()}
    source, title = table(folder / "chats.parquet", rows), f"{count:,} text chats: speed"
    return Job(title, source, count, ["--model", model], peers, faster, "at least 1.0, aim 2")


def documents(folder, scale):
    rng, count, model = random.Random(1), round(20_000 * scale), text_model()
    source = table(folder / "texts.parquet", [{"text": prose(rng, 2048)} for _ in range(count)])
    title, peers = f"{count:,} documents of 2 KB: CPU", {"encode_batch": peer("encode", model)}
    flags, target = ["--model", model], "at most 1.6, aim 1.2"
    return Job(title, source, count, flags, peers, lambda a, b: a[1] / b[1], target)


def photographs(folder, scale):
    rng, words, count = np.random.default_rng(2), random.Random(2), round(600 * scale)
    files = [photograph(rng, size) for size in PHOTO_SIZES]
    rows = [
        # A byte after the picture's end makes each file differ.
        {"image": {"bytes": files[n % len(files)] + b"%d" % n}, "caption": prose(words, 100)}
        for n in range(count)
    ]
    flags = ["--model", "builtin", "--vision", "pixels", "--max-long-edge", LONG_EDGE]
    peers = {
        f"ShardWriter, {CORES} {kind}": peer("write_shards", LONG_EDGE, kind, CORES)
        for kind in ("threads", "processes")
    }
    source, title = table(folder / "photos.parquet", rows, 50), f"{count:,} photographs: speed"
    flags += ["--store-as", "jpeg"]
    return Job(title, source, count, flags, peers, faster, "at least 1.0, aim 1.5")


def tasks(folder, scale):
    rng, count = random.Random(3), round(20_000 * scale)
    kinds = count // 4
    rows = [{"messages": exchanges(rng, 1), "kind": f"task{n % kinds}"} for n in range(count)]
    source, flags = table(folder / "tasks.parquet", rows), ["--model", "builtin"]
    peers = {"one task": ["-m", "wds_build", *flags, "--ignore", "kind"]}
    title, target = f"{kinds:,} tasks in {count:,} rows: time", "at most 2, aim 1.3"
    flags += ["--task-column", "kind"]
    return Job(title, source, count, flags, peers, lambda a, b: a[0] / b[0], target)


JOBS = {job.__name__: job for job in (chats, documents, photographs, tasks)}


def timed(command, job):
    """Seconds on the clock and of CPU. The command is checked to have made every row."""
    out = job.source.with_name("out")
    split = 3 if command[1] != "wds_build" else 2
    whole = [sys.executable, *command[:split], job.source, out, *command[split:]]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([*map(str, whole)], cwd=ROOT, capture_output=True, text=True, check=False)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    said = (
        {"rows": len(Dataset(out, split=None))}
        if split == 2
        else json.loads(done.stdout.splitlines()[-1])
    )
    if said["rows"] != job.rows:
        sys.exit(f"{command} made {said['rows']} rows of {job.rows}")
    shutil.rmtree(out, ignore_errors=True)
    return said.get("wall", wall), said.get("cpu", cpu)


def run_round(job):
    job.times["ours"].append(timed(["-m", "wds_build", *job.ours], job))
    tried = {name: timed(command, job) for name, command in job.peers.items()}
    best = min(tried, key=tried.get)
    job.peers = {best: job.peers[best]}
    job.times["peer"].append(tried[best])
    for name, (wall, cpu) in {"ours": job.times["ours"][-1], **tried}.items():
        print(f"{job.title}, {name}: {wall:.1f} s, {cpu:.1f} s of CPU", file=sys.stderr)
    return job.times["ours"][-1][0] + tried[best][0]


def show(jobs):
    print("| Measure | Ours: wall, CPU (s) | Peer | Its wall, CPU (s) | Ratio | Target |")
    print("| --- " * 6 + "|")
    for job in jobs:
        ours, theirs = (
            ", ".join(f"{statistics.median(each):.1f}" for each in zip(*runs, strict=True))
            for runs in job.times.values()
        )
        ratio = spread(map(job.ratio, *job.times.values()))
        print(f"| {job.title} | {ours} | {min(job.peers)} | {theirs} | {ratio} | {job.target} |")
    print(f"\n{len(jobs[0].times['ours'])} rounds on {CORES} cores")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=285)
    flags, started = parser.parse_args(), time.perf_counter()
    # As an install does.
    for package in ("wds_build", "wds_load"):
        compileall.compile_dir(ROOT / package, quiet=2)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [JOBS[name](Path(scratch), flags.scale) for name in flags.jobs]
        for _ in range(flags.rounds):
            needed = 1.1 * sum(map(run_round, jobs))
            if time.perf_counter() - started + needed > flags.seconds:
                break
    show(jobs)


if __name__ == "__main__":
    main()
