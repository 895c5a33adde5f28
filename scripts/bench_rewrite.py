"""Rewriting heavy samples, which should run at a third or more of the speed of `wds-upload`.

    python scripts/bench_rewrite.py [--samples 12000] [--repeats 5] [--folder DIR]

A sample has two images and about 156 KB. Each command runs in a new process, from a folder to a
folder, and is timed whole. The exit status is 1 if either ratio is under a third.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.bench.measure import ratios, spread
from wds_build import Codes, Thought, Trajectory, Turn, build
from wds_load import Dataset

LEAST = 1 / 3
REWRITE = ("--system-prompt", "Think in pictures.", "--template", "raw", "--test-fraction", "0.02")
COMMANDS = {
    "wds-upload": ("wds_build.upload.cli", ()),
    "new layout": ("wds_build", REWRITE),
    "new split": ("wds_build", REWRITE[-2:]),
}


def heavy(row):
    rng = np.random.default_rng(row["number"])

    def image():
        rows, cols = rng.integers(18, 31, 2).tolist()
        return Codes(rng.integers(0, 256, (rows, cols, 4, 4, 8), np.uint8), rows, cols)

    def text():
        return "look closer " * int(rng.integers(5, 15))

    said = [Thought(text()), image(), Thought(text()), "There."]
    return Trajectory([Turn("user", [text(), image()]), Turn("assistant", said)])


def timed(name, source, samples):
    """Seconds on the clock, and of CPU."""
    (module, flags), out = COMMANDS[name], source.with_name("out")
    wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", module, source, out, *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    spent = time.perf_counter() - wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    if len(Dataset(out, split=None)) != samples:
        sys.exit(f"{name} did not give {samples} samples")
    shutil.rmtree(out)
    return spent


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=12_000)
    parser.add_argument("--repeats", type=int, default=5, help="the median is shown")
    parser.add_argument("--folder", help="where the datasets go (default: TMPDIR)")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.folder) as scratch:
        source, rows = Path(scratch, "old"), [{"number": n} for n in range(flags.samples)]
        with redirect_stdout(StringIO()):
            size = build(rows, source, "builtin", format=heavy).statistics["bytes"]
        runs = [{n: timed(n, source, len(rows)) for n in COMMANDS} for _ in range(flags.repeats)]
    print(f"{len(rows):,} samples of {size / len(rows) / 1e3:.0f} KB")
    for name in COMMANDS:
        rates = (size / 1e6 / run[name][0] for run in runs)
        cpu = spread(run[name][1] for run in runs)
        print(f"{name:10} {spread(rates, '.0f')} MB/s, {cpu} s of CPU")
    seconds = {name: [run[name][0] for run in runs] for name in COMMANDS}
    upload, medians = seconds.pop("wds-upload"), []
    for name, own in seconds.items():
        medians.append(np.median(speeds := ratios(upload, own)))
        print(f"{name} / wds-upload: {spread(speeds)}")
    return int(min(medians) < LEAST)


if __name__ == "__main__":
    sys.exit(main())
