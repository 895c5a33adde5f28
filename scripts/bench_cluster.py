"""A build on a Dask cluster on loopback: how the rate grows with workers, and the driver's cost.

    python scripts/bench_cluster.py [--workers 16] [--units 1000 10000]

Scaling: the encoder only sleeps, so that two cores can stand in for many GPUs. A build is timed
from its first pass to its last completion marker, which leaves out the start and the finish.

The driver: units of one short text go to two workers as fast as they take them. Each build has a
driver in a new process, whose CPU time is counted while it submits units, and after that.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import wds_build
from scripts.bench.measure import alone, peak_mib
from tests.making import thinkmorph_row, write_parquet
from tests.servers.dask_cluster import DaskCluster
from wds_build.run import build as running
from wds_build.run import job as planning
from wds_build.run.cluster import Cluster

PASS_SECONDS = 1.0
UNITS_PER_WORKER = 20
UNITS_PER_FILE = 50


class Sleeper:
    """An encoder that notes when each pass began. A unit's images fit in one pass."""

    position_pixels = 32
    codebook_size = 4096
    version = "1"

    def load(self, device, dtype):
        return self.encode

    def encode(self, images):
        with open("passes", "a") as file:
            print(time.time(), file=file)
        time.sleep(PASS_SECONDS)
        return [image[::32, ::32, 0].astype(np.int64) for image in images]


def drive(folder, address, scheduler_pid, **options):
    """Build `folder/rows`, a unit to a row group. Returns the clocks at the ends of the stages."""
    os.chdir(folder)
    planning.WANTED_UNITS = 10**9
    scheduler = psutil.Process(scheduler_pid)
    clocks = {}

    def note(moment):
        clocks[moment] = {
            "cpu": time.process_time(),
            "scheduler": sum(scheduler.cpu_times()[:2]),
            "mib": peak_mib(),
        }

    def timed_build(*arguments, build=Cluster.build):
        note("planned")
        build(*arguments)
        note("built")

    def timed_finish(*arguments, finish=running.finish):
        markers = [*Path("out").glob("build/0/units/*/*.json")]
        clocks["units"] = len(markers)
        clocks["last marker"] = max(marker.stat().st_mtime for marker in markers)
        finish(*arguments)

    Cluster.build = timed_build
    running.finish = timed_finish
    with contextlib.redirect_stdout(io.StringIO()):
        wds_build.build("rows", "out", "builtin", scheduler=address, device="cpu", **options)
    note("finished")
    return clocks


def run_build(cluster, workers, rows, **options):
    """The driver's clocks and its folder, for a build of those rows on that many workers."""
    for name in [*cluster.workers][workers:]:
        cluster.remove(name)
    for number in range(len(cluster.workers), workers):
        cluster.add(f"w{number}")
    cluster.wait_for_workers()
    folder = Path(tempfile.mkdtemp(dir=cluster.folder))
    for start in range(0, len(rows), UNITS_PER_FILE):
        path = folder / f"rows/Mazes/{start:06}.parquet"
        write_parquet(path, rows[start : start + UNITS_PER_FILE], row_group_size=1)
    clocks = alone(partial(drive, folder, cluster.address, cluster.scheduler.pid, **options))
    assert clocks["units"] == len(rows)
    return clocks, folder


def units_per_second(cluster, workers, units_each):
    rows = [thinkmorph_row(number) for number in range(workers * units_each)]
    clocks, folder = run_build(cluster, workers, rows, encoder="scripts.bench_cluster:Sleeper")
    first_pass = min(map(float, (folder / "passes").read_text().split()))
    return len(rows) / (clocks["last marker"] - first_pass)


def print_driver_cost(cluster, units):
    rows = [{"text": f"Document {number}."} for number in range(units)]
    clocks, _ = run_build(cluster, 2, rows)
    planned, built, finished = clocks["planned"], clocks["built"], clocks["finished"]

    def ms_per_unit(clock, start, end):
        return f"{1000 * (end[clock] - start[clock]) / units:.2f} ms"

    print(
        f"{units:,} units, CPU for each: driver {ms_per_unit('cpu', planned, built)}, "
        f"scheduler {ms_per_unit('scheduler', planned, built)}, "
        f"the finish {ms_per_unit('cpu', built, finished)}; the driver's peak memory: "
        f"{planned['mib']:.0f} MiB planned, {built['mib']:.0f} built, "
        f"{finished['mib']:.0f} finished",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=16, help="0 leaves out the scaling")
    parser.add_argument("--units-each", type=int, default=UNITS_PER_WORKER)
    parser.add_argument("--units", type=int, nargs="*", default=[1000, 10_000])
    flags = parser.parse_args()
    # In memory, since flushing thousands of tiny files to a disk would take most of the time.
    in_memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=in_memory) as folder, DaskCluster(folder) as cluster:
        if flags.workers:
            # One worker's rate is steady, so a few units tell it.
            one = units_per_second(cluster, 1, min(flags.units_each, 8))
            many = units_per_second(cluster, flags.workers, flags.units_each)
            print(
                f"units a second: {one:.2f} on 1 worker, {many:.2f} on {flags.workers}, which is "
                f"{many / (flags.workers * one):.0%} of {flags.workers} times that (target 85%)",
                flush=True,
            )
        for units in flags.units:
            print_driver_cost(cluster, units)


if __name__ == "__main__":
    main()
