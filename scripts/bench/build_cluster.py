"""A build on a Dask cluster on loopback: how the rate grows with workers, and the driver's cost.

Scaling: the encoder only sleeps, so that two cores can stand in for many GPUs. A build is timed
from its first pass to its last completion marker, which leaves out the start and the finish.

The driver: units of one short text go to two workers as fast as they take them. Each build has a
driver in a new process, whose CPU time is counted while it submits units, and after that.
"""

import contextlib
import io
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

import wds_build
from scripts.bench.measure import Line, alone, peak_mib
from tests.builder.encoders import Fake
from tests.making import thinkmorph_row, write_parquet
from tests.servers.dask_cluster import DaskCluster
from wds_build.run import build as running
from wds_build.run import job as planning
from wds_build.run.cluster import Cluster

PASS_SECONDS = 1.0
WORKERS = 16
UNITS_PER_WORKER = 20
UNITS_PER_FILE = 50


class Sleeper(Fake):
    """An encoder that notes when each pass began. A unit's images fit in one pass."""

    def encode(self, images):
        with open("passes", "a") as file:
            print(time.time(), file=file)
        time.sleep(PASS_SECONDS)
        return super().encode(images)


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
    clocks, folder = run_build(
        cluster, workers, rows, encoder="scripts.bench.build_cluster:Sleeper"
    )
    first_pass = min(map(float, (folder / "passes").read_text().split()))
    return len(rows) / (clocks["last marker"] - first_pass)


def driver_cost(cluster, units):
    rows = [{"text": f"Document {number}."} for number in range(units)]
    clocks, _ = run_build(cluster, 2, rows)
    planned, built, finished = clocks["planned"], clocks["built"], clocks["finished"]

    def ms_per_unit(clock, start, end):
        return 1000 * (end[clock] - start[clock]) / units

    return Line(
        f"{units:,} units: the driver's ms of CPU for each",
        [ms_per_unit("cpu", planned, built)],
        f"{ms_per_unit('cpu', built, finished):.2f} more to finish; {planned['mib']:.0f} MiB "
        f"planned, {built['mib']:.0f} built, {finished['mib']:.0f} finished",
        f"the scheduler: {ms_per_unit('scheduler', planned, built):.2f}",
    )


def cluster(trial):
    workers = max(2, trial.scaled(WORKERS))
    units_each = trial.scaled(UNITS_PER_WORKER)
    # In memory, since flushing thousands of tiny files to a disk would take most of the time.
    parent = "/dev/shm" if os.path.isdir("/dev/shm") else trial.folder
    with tempfile.TemporaryDirectory(dir=parent) as folder, DaskCluster(folder) as dask:
        # One worker's rate is steady, so a few units tell it.
        one = units_per_second(dask, 1, min(units_each, 8))
        many = units_per_second(dask, workers, units_each)
        title = f"{workers} workers: the share of {workers} times one's rate"
        rates = f"{many:.2f} units/s", f"one worker: {one:.2f}"
        yield Line(title, [many / (workers * one)], *rates, at_least=0.85, form=".0%")
        for units in (1000, 10_000):
            yield driver_cost(dask, trial.scaled(units))
