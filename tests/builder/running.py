"""Running builds in other processes, and looking at what builds leave."""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import msgpack

from wds_load.storage import open_store

ROOT = Path(__file__).resolve().parents[2]
# With these, some of a unit's shards are kept as they are and some are joined.
FLAGS = ("--shard-size", "40KB", "--validation-fraction", "0.15", "--on-error", "skip")


def command(source, out, *flags):
    return ["-m", "wds_build", *map(str, (source, out, "--model", "builtin", *flags))]


def start(arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def succeed(*processes):
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def contents(out):
    """Every file's hash by its path, but for the timings. A folder may have no empty folder."""
    if isinstance(out, Path):
        assert not [path for path in out.rglob("*") if path.is_dir() and not any(path.iterdir())]
    store = open_store(out)
    paths = [file.path for file in store.list() if file.path != "timings.json"]
    return {path: hashlib.sha256(store.read(path)).hexdigest() for path in paths}


def manifest(out):
    return json.loads(Path(out, "dataset.json").read_text())


def rejects(out):
    return [json.loads(line) for line in Path(out, "rejects.jsonl").read_text().splitlines()]


def records(out):
    """Every sample of every tar in the folder, read with none of our code."""
    found = []
    for path in sorted(Path(out).rglob("*.tar")):
        with tarfile.open(path) as archive:
            found += [msgpack.unpackb(archive.extractfile(member).read()) for member in archive]
    return found
