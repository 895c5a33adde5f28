"""The planner: the quality of its order, and its cost at ten million samples on 1,024 ranks.

python scripts/bench_plan.py
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.bench.measure import alone, peak_mib
from tests.order.figures import figures
from tests.synthetic import random_sample, repeat_shards, thinkmorph_items, write_dataset
from wds_load.order.epoch import OrderSettings, Planner
from wds_load.order.limits import Limits

LIMITS = {
    "batch_size=8, token_budget=32768": {"batch_size": 8, "token_budget": 32768},
    "token_budget=32768": {"token_budget": 32768},
    "token_budget=32768, pack=True": {"token_budget": 32768, "pack": True},
}


def quality() -> None:
    print("25,000 samples shaped like ThinkMorph on 8 ranks; the worst of five seeds")
    for name, limits in LIMITS.items():
        planners = [
            Planner(thinkmorph_items(seed), OrderSettings(Limits(**limits), seed))
            for seed in range(5)
        ]
        runs = [figures(planner) for planner in planners]
        print(f"  {name}:", ", ".join(f"{k} {max(run[k] for run in runs):.3f}" for k in runs[0]))


def make_dataset(folder: Path, samples: int) -> None:
    rng, real = np.random.default_rng(0), 2000
    made = (
        random_sample(n, rng, 250, rng.integers(75, 1075, 2).tolist(), f"task{n % 4}")
        for n in range(real)
    )
    repeat_shards(write_dataset(folder, made, 256 << 20), samples // real)


def first_batch(folder: Path, name: str, epoch: int) -> None:
    from wds_load import Loader

    before, started = peak_mib(), time.perf_counter()
    loader = Loader(folder, rank=512, world_size=1024, **LIMITS[name])
    loader.set_epoch(epoch)
    next(iter(loader))
    seconds, held = time.perf_counter() - started, peak_mib() - before
    print(f"  {name}, epoch {epoch}: first batch at {seconds:.1f} s, {held:.0f} MiB above imports")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10_000_000)
    samples = parser.parse_args().samples
    alone(quality)
    print(f"{samples:,} samples on 1,024 ranks: one rank's Loader, from opening the dataset")
    with tempfile.TemporaryDirectory() as folder:
        alone(make_dataset, Path(folder), samples)
        for name in LIMITS:
            for epoch in (0, 1):
                alone(first_batch, Path(folder), name, epoch)
