"""One rank of 1,024 on a synthetic index of a billion samples: its start, a resume, and stalls.

    python scripts/bench_load.py billion

Two real shards of 256 MB, with samples of about 156 KB, are listed some 600,000 times. Each start
is a new process, timed from after its imports; its memory is its whole peak, with torch's.
"""

import argparse
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np

from scripts.bench.measure import alone, peak_mib
from tests.synthetic import random_sample, repeat_pieces, write_dataset

SETTINGS = {
    "batch_size=8": {"batch_size": 8},
    "token_budget=32768, balance=True": {"token_budget": 32768, "balance": True},
    "token_budget=32768, pack=True": {"token_budget": 32768, "pack": True},
}
STEP_SECONDS = 0.1


def make_dataset(folder, samples):
    rng = np.random.default_rng(0)
    made = (
        random_sample(n, rng, 250, rng.integers(75, 1075, 2).tolist(), f"task{n % 2}")
        for n in range(3334)
    )
    repeat_pieces(write_dataset(folder, made, 300 << 20), samples)


def run(folder, name, share, steps_before=0, steps=0):
    """Start that many steps before that share of an epoch, and then take `steps` slow ones."""
    from wds_load import Loader

    started = time.perf_counter()
    loader = Loader(folder, rank=512, world_size=1024, **SETTINGS[name])
    if share:
        taken = int(len(loader) * share) - steps_before
        loader.load_state_dict(loader.state_dict() | {"taken": f"1024:{taken}"})
    batches = chain(loader, loader)
    batch = next(batches)
    line = f"first batch at {time.perf_counter() - started:.1f} s"
    waits = {}
    for _ in range(steps):
        time.sleep(STEP_SECONDS)
        started = time.perf_counter()
        batch = next(batches)
        waits[batch.epoch, batch.step] = time.perf_counter() - started
    if waits:
        line += f"; the longest of {steps} waits {max(waits.values()) * 1000:.0f} ms"
        line += f", the next epoch's first {waits[1, 0] * 1000:.0f} ms"
    return f"{line}; {peak_mib() * 2**20 / 1e9:.2f} GB; {len(loader):,} steps an epoch"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1_000_000_000)
    parser.add_argument("--keep", type=Path, help="a folder for the dataset, to use it again")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.keep or Path(scratch)
        if not (folder / "dataset.json").exists():
            alone(make_dataset, folder, flags.samples)
        for name in SETTINGS:
            print(name)
            print("  a new run:", alone(run, folder, name, 0))
            print("  resumed at 90%:", alone(run, folder, name, 0.9))
        print("  over a partition's end and the epoch's:", alone(run, folder, name, 1, 300, 320))
