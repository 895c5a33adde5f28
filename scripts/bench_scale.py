"""How `wds-build` grows with its source, in time and in memory.

    python scripts/bench_scale.py
    python scripts/bench_scale.py --rows 300 --row-group 50MB --repeats 1

Each build is a new process that uses the built-in model. Its memory is its peak resident size, as
Linux reports it. The exit status is 1 if a target is missed.
"""

import argparse
import io
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.making import cell, picture, thinkmorph_row, write_parquet
from wds_load.terminal import format_size, parse_size, positive

TASKS = ("Charts", "Jigsaws", "Mazes", "Search")
# Timed from after the imports, whose fixed cost would flatter the ratio.
MEASURED = """
import re, sys, time
from wds_build.cli import main
started = time.perf_counter()
assert main(sys.argv[1:]) == 0
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - started, int(peak) * 1024)
"""


def measure(source, out, *flags):
    """Seconds, peak bytes and the manifest of a fresh build."""
    shutil.rmtree(out, ignore_errors=True)
    arguments = [source, out, "--model", "builtin", "--device", "cpu", *flags]
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds, peak = output.split()[-2:]
    return float(seconds), int(peak), json.loads((out / "dataset.json").read_text())


def distinct(image, number):
    """Bytes after a PNG's end change its group, and not its picture."""
    return cell(image + number.to_bytes(8, "big"))


def write_tasks(folder, rows):
    problem = picture(96, 96)
    for task in TASKS:
        model = thinkmorph_row(0, task)
        numbers = range(TASKS.index(task), rows, len(TASKS))
        made = [model | {"pid": str(n), "problem_image_0": distinct(problem, n)} for n in numbers]
        write_parquet(folder / task / "train.parquet", made, row_group_size=100)
    return folder


def write_one_row_group(path, size):
    buffer = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (258, 258, 3), np.uint8)
    Image.fromarray(noise).save(buffer, "PNG")
    count = -(-size // buffer.tell())
    rows = [{"image": distinct(buffer.getvalue(), n), "caption": str(n)} for n in range(count)]
    return write_parquet(path, rows, row_group_size=count), count


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=positive, default=2500, help="of the smaller build")
    parser.add_argument("--row-group", type=parse_size, default="2GB")
    parser.add_argument("--repeats", type=positive, default=3)
    flags = parser.parse_args()
    met = []

    def report(name, value, limit, show="{:.2f}".format):
        met.append(value <= limit)
        print(f"{name}: {show(value)}, at most {show(limit)}: {'met' if met[-1] else 'MISSED'}")

    with tempfile.TemporaryDirectory() as scratch:
        folder, medians = Path(scratch), []
        for rows in (flags.rows, 10 * flags.rows):
            source = write_tasks(folder / str(rows), rows)
            runs = [
                measure(source, folder / "out", "--validation-fraction", 0.01)
                for _ in range(flags.repeats)
            ]
            seconds, peak = (statistics.median(run[i] for run in runs) for i in (0, 1))
            medians.append((seconds, peak))
            manifest = runs[-1][2]
            assert manifest["statistics"]["samples"] == rows
            print(f"{rows:,} rows: {seconds:.1f} s, {format_size(peak)}", flush=True)
        report("time for ten times the rows", medians[1][0] / medians[0][0], 11)
        report("memory for ten times the rows", medians[1][1] / medians[0][1], 1.3)
        held = [shard["task"] for shard in manifest["shards"] if shard["split"] == "validation"]
        report("a task's validation shards", max(map(held.count, TASKS)), 1, str)

        path, count = write_one_row_group(folder / "large/a.parquet", flags.row_group)
        seconds, peak, manifest = measure(path, folder / "out")
        assert manifest["statistics"]["samples"] == count
        print(f"one row group of {format_size(path.stat().st_size)}: {seconds:.1f} s")
        report("memory for that row group", peak, 1.5e9, format_size)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
