"""Build from N tars and from ten times as many, which should take at most eleven times as long.

    python scripts/bench_tars.py [--tars 20] [--samples 50] [--repeats 3]

The builds run in this process after a warm-up, so that imports do not flatter the ratio. On a busy
machine, trust the CPU time. The exit status is 1 if its ratio is over eleven.
"""

import argparse
import io
import json
import shutil
import sys
import tarfile
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

from wds_build.cli import main as wds_build
from wds_load import Dataset

MOST = 11


def write_tars(folder: Path, tars: int, samples: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(tars):
        with tarfile.open(folder / f"{number:05}.tar", "w") as archive:
            for place in range(samples):
                key, photo = f"{number:05}{place:04}", io.BytesIO()
                coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
                coarse.resize((128, 128), Image.Resampling.BICUBIC).save(photo, "JPEG")
                members = {
                    "jpg": photo.getvalue(),
                    "json": json.dumps({"key": key, "status": "success"}).encode(),
                    "txt": f"Picture {key}.".encode(),
                }
                for ending, data in members.items():
                    info = tarfile.TarInfo(f"{key}.{ending}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


def timed_build(source: Path, rows: int) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    out, said = source.with_name("out"), io.StringIO()
    wall, cpu = time.perf_counter(), time.process_time()
    with redirect_stdout(said), redirect_stderr(said):
        status = wds_build([str(source), str(out), "--model", "builtin", "--device", "cpu"])
    spent = time.perf_counter() - wall, time.process_time() - cpu
    if status or len(Dataset(out, split=None)) != rows:
        sys.exit(f"the build did not give {rows} samples:\n{said.getvalue()}")
    shutil.rmtree(out)
    return spent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tars", type=int, default=20, help="in the smaller build")
    parser.add_argument("--samples", type=int, default=50, help="in each tar")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sources = {tars: Path(scratch, str(tars)) for tars in (flags.tars, 10 * flags.tars)}
        for tars, source in sources.items():
            write_tars(source, tars, flags.samples)
        timed_build(sources[flags.tars], flags.tars * flags.samples)
        runs = [
            [timed_build(source, tars * flags.samples) for tars, source in sources.items()]
            for _ in range(flags.repeats)
        ]
    medians = np.median(runs, axis=0)
    for tars, (wall, cpu) in zip(sources, medians, strict=True):
        print(
            f"{tars:6} tars, {tars * flags.samples:7} samples: {wall:6.2f} s, {cpu:6.2f} s of CPU"
        )
    wall, cpu = medians[1] / medians[0]
    print(f"ten times the tars: {wall:.1f} times as long, {cpu:.1f} times the CPU")
    return int(cpu > MOST)


if __name__ == "__main__":
    sys.exit(main())
