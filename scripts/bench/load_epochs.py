"""The loader beside webdataset, litdata, Zephon and a torch.load cache, from a disk and from MinIO.

    python scripts/bench_load.py epochs

It needs the packages of `scripts/requirements-bench.txt`, which `scripts/benchmark` installs.
Every epoch runs in a new process and is timed from making the loader to its last whole batch. While
settings are tried, one that outlasts `--limit` is stopped and rated by what it has delivered. One
that does not stop is ended, and reported as hung. The fast loaders then race over whole epochs, for
as many rounds as their table's share of `--minutes` allows.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from scripts.bench.limit import NoResult, limited
from scripts.bench.loaders import (
    LOADERS,
    OTHERS,
    OTHERS_MODULE,
    PEERS,
    checks,
    folder_of,
    ours,
    write_all,
)
from scripts.bench.measure import Line, peak_mib, print_table, ratios, spread
from scripts.bench.relay import Relay
from scripts.bench.workloads import BATCH, WORKLOADS
from tests.servers.s3 import s3_server
from wds_load import Loader

DEVICE = "cuda" if torch.cuda.device_count() else "meta"
# For what is no contender's epoch, and so is not expected to hang.
LONG_LIMIT = 300
# Of `--limit`, in a race. Stopping an epoch would count its start for too much.
RACE_LIMITS = 10
# Kept back for writing the next workload.
WRITING_SECONDS = 50
#: Ours over the best peer, at least. Each workload's places, in the order in which they run.
TARGETS = {
    "heavy": {"page cache": 1.0, "uncached disk": 1.5, "S3": 1.4},
    "light": {"page cache": 1.25, "S3": 1.4},
}
# The shares of the time. A light epoch takes several times as long as a heavy one.
SHARES = {"heavy": 1, "light": 3}
TRAINING_STEPS = 100


def epoch(name, root, settings, totals, limit, audit=False):
    """Seconds to the first and the last batch. An audit also adds up every tensor, untimed."""
    function, *_ = LOADERS[name]
    url = f"{root}/{folder_of(name, settings)}"
    settings = {key: value for key, value in settings.items() if key != "folder"}
    if function is ours:
        settings = settings | {"device": "cpu" if audit else DEVICE}
        torch.zeros(1).to(settings["device"])
    expected, seen, sums, first, cut = np.load(totals), [], [], None, False
    before, started = peak_mib(), time.perf_counter()
    batches = function(url, **settings)
    for numbers, *tensors in batches:
        seconds = time.perf_counter() - started
        first = first or seconds
        seen += numbers
        if audit:
            sums.append(checks(*tensors))
        if cut := seconds > limit:
            break
    seconds = time.perf_counter() - started
    if name == "raw read":
        seen = range(len(expected))
    elif len(seen) != len(set(seen)) or (not cut and len(seen) != len(expected)):
        raise ValueError(f"{len(seen)} samples, {len(set(seen))} distinct, of {len(expected)}")
    elif audit:
        numbers = [int(number, 16) for number in seen] if function is ours else seen
        if (np.sum(sums, 0) != expected[numbers].sum(0)).any():
            raise ValueError(f"the sums {np.sum(sums, 0)}, not {expected[numbers].sum(0)}")
    rate, mib = len(seen) / seconds, peak_mib() - before
    return {"rate": rate, "first": first or seconds, "mib": mib, "cut": cut}


def set_page_cache(folder, cached):
    """Have the system hold that folder's files, which it may have dropped as idle, or drop them."""
    buffer = bytearray(4 << 20)
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb", buffering=0) as file:
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cached and file.readinto(buffer):
                pass


class Cell:
    """One workload in one place. `runs` are each contender's, at its `best` settings."""

    def __init__(self, root, totals, limit, relay, cached):
        self.root, self.totals, self.limit, self.relay = root, totals, limit, relay
        self.cached = cached
        self.remote, self.best, self.runs, self.requests = "://" in root, {}, {}, {}

    def run(self, name, settings, audit=False, in_race=False, **environment):
        """An epoch's figures, or `None` once it has said why there are none."""
        limit = self.limit * RACE_LIMITS if in_race else self.limit
        arguments = name, self.root, settings, self.totals, limit, audit
        if not self.remote:
            set_page_cache(f"{self.root}/{folder_of(name, settings)}", self.cached)
        try:
            return limited(limit + self.limit + 3, epoch, *arguments, **environment)
        except NoResult as reason:
            print(f"{name} {settings or ''} {reason}")
            if name.startswith("ours"):
                raise SystemExit(1) from None
            return None

    def enter(self, name):
        """Find a contender's best settings, and check what it delivers with those.

        A run may be slow by chance, so settings that come close to the best get a second.
        """
        choices = LOADERS[name][3 if self.remote else 2]
        tried = [(found, choice) for choice in choices if (found := self.run(name, choice))]
        top = max((found["rate"] for found, _ in tried), default=0)
        close = [c for found, c in tried if found["rate"] > top / 1.3 and not found["cut"]]
        if len(close) > 1:
            tried += [(found, choice) for choice in close if (found := self.run(name, choice))]
        if tried:
            found, choice = max(tried, key=lambda pair: pair[0]["rate"])
            self.relay.requests.clear()
            if audited := self.run(name, choice, True, AWS_ENDPOINT_URL=self.relay.endpoint):
                self.best[name], self.runs[name] = choice, [found]
                whole = self.remote and not audited["cut"]
                self.requests[name] = len(self.relay.requests) if whole else ""

    def race(self, rounds, deadline):
        """Three rounds at least. A peer with under half the best one's rate keeps its one run."""
        rates = {name: runs[0]["rate"] for name, runs in self.runs.items()}
        top = max((rates[name] for name in PEERS if name in rates), default=0)
        racing = {name: [] for name in rates if name not in PEERS or rates[name] > top / 2}
        for done in range(rounds):
            if done >= 3 and time.monotonic() > deadline:
                break
            for name, runs in list(racing.items()):
                if found := self.run(name, self.best[name], in_race=True):
                    runs.append(found)
                    self.runs[name] = runs
                else:
                    del racing[name]

    def report(self, title, target):
        """Print every contender, and return the line of ours against the best peer."""
        rates = {name: [run["rate"] for run in runs] for name, runs in self.runs.items()}

        def against(name, other):
            rounds = min(len(rates[name]), len(rates[other]))
            return ratios(rates[name][:rounds], rates[other][:rounds])

        print("| loader | samples/s | ours / it | runs | first batch, s | peak MiB | requests |")
        for name, runs in self.runs.items():
            first, mib = (statistics.median(run[key] for run in runs) for key in ("first", "mib"))
            cut = ", stopped early" if any(run["cut"] for run in runs) else ""
            print(
                f"| {name} {self.best[name] or ''} | {statistics.median(rates[name]):,.0f} "
                f"| {spread(against('ours', name))} | {len(runs)}{cut} | {first:.2f} | {mib:.0f} "
                f"| {self.requests[name]} |"
            )
        peers = [name for name in PEERS if name in rates] or ["ours"]
        best = max(peers, key=lambda name: statistics.median(rates[name]))
        own, other = (f"{statistics.median(rates[name]):,.0f}/s" for name in ("ours", best))
        return Line(title, against("ours", best), own, f"{best}, {other}", at_least=target)

    def latency(self, rounds):
        rates = {0.05: [], 0: []}
        for _ in range(rounds):
            for self.relay.delay, found in rates.items():
                found.append(self.run("ours", {}, AWS_ENDPOINT_URL=self.relay.endpoint)["rate"])
        return spread(ratios(*rates.values()))


def own_milliseconds(url):
    """In 100 ms steps, the training thread's time for each batch after the first two, moved."""
    batches, times = iter(Loader(url, batch_size=BATCH)), []
    for _ in range(TRAINING_STEPS):
        started = time.perf_counter()
        if (batch := next(batches, None)) is None:
            break
        batch = batch.to(DEVICE)
        times.append(1000 * (time.perf_counter() - started))
        time.sleep(0.1)
    # The second is made on this thread too: only then has the loader seen that steps are slow.
    return times[2:]


def state_at_90_percent(url):
    loader = Loader(url, batch_size=BATCH)
    for _ in islice(loader, len(loader) * 9 // 10):
        pass
    return loader.state_dict()


def first_batch(url, state):
    started = time.perf_counter()
    loader = Loader(url, batch_size=BATCH)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - started


def python_slowdown(url):
    """How much longer steps of pure Python take beside the loader than with none."""

    def work():
        started = time.perf_counter()
        sum(i * i for i in range(300_000))
        return time.perf_counter() - started

    beside = [work() for _ in islice(Loader(url, batch_size=BATCH), TRAINING_STEPS)]
    return sum(beside) / sum(work() for _ in beside)


def under_training(cell, rounds):
    url = f"{cell.root}/ours"
    print("with 50 ms a request, against none:", cell.latency(rounds))
    states = limited(LONG_LIMIT, state_at_90_percent, url), None
    times = [[limited(LONG_LIMIT, first_batch, url, s) for s in states] for _ in range(rounds)]
    print("first batch at 90%, against a new epoch's:", spread(a / b for a, b in times))
    own = limited(LONG_LIMIT, own_milliseconds, url)
    print(f"the training thread's ms a batch: {spread(own)}, mean {statistics.mean(own):.2f}")
    slowed = limited(LONG_LIMIT, python_slowdown, url)
    print(f"a Python-bound step's time, against no loader: {slowed:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, help="at most")
    parser.add_argument("--minutes", type=float, default=10, help="for the whole run")
    parser.add_argument("--limit", type=float, default=4, help="seconds for trying one epoch")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of samples")
    usual = [name for name in LOADERS if name not in OTHERS and not name.startswith("ours,")]
    parser.add_argument("--loaders", nargs="+", default=usual, choices=list(LOADERS))
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS], choices=[*WORKLOADS])
    parser.add_argument("--training", action="store_true", help="add latency, resumes, slow steps")
    flags, began = parser.parse_args(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    others = [OTHERS_MODULE] if {*OTHERS} & {*flags.loaders} else []
    multiprocessing.set_forkserver_preload([__name__, *others])
    shares = sum(SHARES[name] * len(TARGETS[name]) for name in flags.workloads)
    lines = []
    with tempfile.TemporaryDirectory() as scratch, s3_server(tls=True) as server:
        # obstore, under litdata and Zephon, finds its certificates by the second name.
        os.environ.update(server.environment, SSL_CERT_FILE=server.ca_bundle)
        bucket, relay = server.create_bucket(), Relay(int(server.endpoint.rsplit(":")[-1]))
        for place, workload in enumerate(flags.workloads):
            folder, root = Path(scratch, workload), f"{bucket}/{workload}"
            limited(LONG_LIMIT, write_all, folder, workload, flags.scale, bool(others))
            for own in sorted(folder.iterdir()):
                size = sum(file.stat().st_size for file in own.rglob("*") if file.is_file())
                print(f"{workload}, {own.name}: {size / 1e6:,.0f} MB on disk")
                if own.name not in ("torch.load", *OTHERS):
                    server.put_folder(own, f"{root}/{own.name}")
            os.sync()
            later = len(flags.workloads) - place - 1
            end = began + 60 * flags.minutes - later * WRITING_SECONDS
            for where, target in TARGETS[workload].items():
                title = f"Whole batches, {workload}, {where}"
                print(f"\n{title}")
                deadline = time.monotonic() + (end - time.monotonic()) * SHARES[workload] / shares
                shares -= SHARES[workload]
                url = root if where == "S3" else str(folder)
                cell = Cell(url, f"{folder}.npy", flags.limit, relay, where == "page cache")
                for name in dict.fromkeys(["ours", *flags.loaders]):
                    cell.enter(name)
                cell.race(flags.rounds, deadline)
                lines.append(cell.report(title, target))
            if flags.training:
                under_training(cell, min(flags.rounds, 3))
    return print_table(lines)
