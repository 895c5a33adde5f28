"""The benchmarks of building. Each job adds its lines to one table.

    python scripts/bench_build.py [JOB ...]

chats         text chats, against `datasets.map`
documents     plain texts, against the tokenizer alone
photographs   resizing and storing them, against webdataset's `ShardWriter`
tasks         5,000 tasks, against one
rewrite       a new split or layout for heavy samples, against `wds-upload`
encoder       images to codes, against a row-by-row cache and the encoder alone; on a GPU, if any
growth        time and memory for ten times the rows, and for one huge row group
cluster       many workers on Dask against one, and what a unit costs the driver

With no JOB, the first four run. The exit status is 1 if a target is missed.
"""

import argparse
import compileall
import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parent.parent))

from scripts.bench.build_jobs import Trial
from scripts.bench.measure import print_table

HEADLINE = ("chats", "documents", "photographs", "tasks")
#: The module in `scripts/bench/` that has each job's function. Some import torch or Dask.
JOBS = dict.fromkeys((*HEADLINE, "rewrite"), "build_commands") | {
    "encoder": "build_encoder",
    "growth": "build_growth",
    "cluster": "build_cluster",
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", metavar="JOB", nargs="*", default=HEADLINE)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=220, help="no job repeats a round past its share of these"
    )
    parser.add_argument("--photos", type=Path, help="for `encoder`: photographs, or parquet files")
    flags = parser.parse_args()
    if unknown := set(flags.jobs).difference(JOBS):
        parser.error(f"{min(unknown)} is no job: choose from {', '.join(JOBS)}")
    return flags


def main():
    flags = parse_arguments()
    end = time.monotonic() + flags.seconds
    # Every contender may use all the cores.
    os.environ.pop("TOKENIZERS_PARALLELISM", None)
    # As an install does.
    for package in ("wds_build", "wds_load"):
        compileall.compile_dir(ROOT / package, quiet=2)
    lines = []
    for done, name in enumerate(flags.jobs):
        job = getattr(import_module(f"scripts.bench.{JOBS[name]}"), name)
        share = (end - time.monotonic()) / (len(flags.jobs) - done)
        with tempfile.TemporaryDirectory() as folder:
            deadline = time.monotonic() + share
            lines += job(Trial(Path(folder), flags.scale, flags.rounds, deadline, flags.photos))
    return print_table(lines)


if __name__ == "__main__":
    sys.exit(main())
