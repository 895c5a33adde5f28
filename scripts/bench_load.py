"""The loader beside webdataset, litdata and a torch.load cache, from disk and from MinIO over TLS.

    pip install --no-deps litdata==0.2.76 lightning-utilities tifffile requests filelock obstore
    python scripts/bench_load.py

Every epoch runs in a new process and is timed from making the loader to its last batch.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", OMP_NUM_THREADS="1")

from scripts.bench.loaders import BATCH, LOADERS, WORKLOADS, write_all
from scripts.bench.measure import alone, peak_mib, ratios, spread
from scripts.bench.relay import Relay
from tests.servers.s3 import s3_server
from wds_load import Loader


def fresh(function, *arguments, **environment):
    return alone(_with, dict(os.environ) | environment, function, arguments, context="forkserver")


def _with(environment, function, arguments):
    os.environ.update(environment)
    # Until it has freed one large block, as any trainer has, glibc maps and unmaps every batch.
    # That costs some loaders more than all their own work.
    bytes(30 << 20)
    # Or the full collection that the imports have made due, 0.2 s, falls on whoever trips it.
    gc.collect()
    return function(*arguments)


def epoch(name, root, settings, totals, audit=False):
    """Seconds to the first and the last batch. An audit also adds up every tensor, untimed."""
    function, folder, *_ = LOADERS[name]
    seen, sums, first = [], [0, 0, 0], None
    before, started = peak_mib(), time.perf_counter()
    for numbers, _, labels, mask, codes in function(f"{root}/{folder}", **settings):
        first = first or time.perf_counter() - started
        seen += numbers
        if audit:
            found = int(mask.sum()), int((labels != -100).sum()), codes.numel()
            sums = [a + b for a, b in zip(sums, found, strict=True)]
    seconds = time.perf_counter() - started
    whole = len(seen) == len(set(seen)) == totals[0] and (not audit or sums == list(totals[1:]))
    if name != "raw read" and not whole:
        raise SystemExit(f"{name} {settings} delivered {len(seen)} samples and {sums}: {totals}")
    return {"rate": totals[0] / seconds, "first": first or seconds, "mib": peak_mib() - before}


def best_settings(name, root, totals, choices):
    """A run may be slow by chance or from a cold cache. Each gets two, and close ones three."""
    if len(choices) == 1:
        fresh(epoch, name, root, choices[0], totals)
        return choices[0]
    rates = [max(fresh(epoch, name, root, c, totals)["rate"] for _ in range(2)) for c in choices]
    for place, choice in enumerate(choices):
        if rates[place] > max(rates) / 1.5:
            rates[place] = max(rates[place], fresh(epoch, name, root, choice, totals)["rate"])
    return choices[rates.index(max(rates))]


def compare(title, root, totals, names, rounds, relay):
    remote, best = "://" in root, {}
    for name in names:
        if choices := LOADERS[name][3 if remote else 2]:
            best[name] = best_settings(name, root, totals, choices)
    runs = {name: [] for name in best}
    for _ in range(rounds):
        for name, settings in best.items():
            runs[name].append(fresh(epoch, name, root, settings, totals))
    rates = {name: [run["rate"] for run in found] for name, found in runs.items()}
    print(f"\n{title}\n| loader | samples/s | ours / it | first batch, s | peak MiB | requests |")
    for name, found in runs.items():
        relay.requests.clear()
        fresh(epoch, name, root, best[name], totals, True, AWS_ENDPOINT_URL=relay.endpoint)
        first, mib = (statistics.median(run[key] for run in found) for key in ("first", "mib"))
        print(
            f"| {name} {best[name] or ''} | {statistics.median(rates[name]):,.0f} "
            f"| {spread(ratios(rates['ours'], rates[name]))} | {first:.2f} | {mib:.0f} "
            f"| {len(relay.requests) if remote else ''} |"
        )
    if peers := [rates[name] for name in ("webdataset", "litdata") if name in rates]:
        better = [max(found) for found in zip(*peers, strict=True)]
        for name in (name for name in rates if name.startswith("ours")):
            print(f"{name}, against the better peer:", spread(ratios(rates[name], better)))


def latency(root, totals, rounds, relay):
    rates = {0.05: [], 0: []}
    for _ in range(rounds):
        for relay.delay, found in rates.items():
            run = fresh(epoch, "ours", root, {}, totals, AWS_ENDPOINT_URL=relay.endpoint)
            found.append(run["rate"])
    return spread(ratios(*rates.values()))


def waiting_share(url):
    """Over an epoch of 100 ms steps, the share of time spent getting batches after the first."""
    batches, waited, steps = iter(Loader(url, batch_size=BATCH)), 0.0, 0
    batch = next(batches)
    while batch is not None:
        time.sleep(0.1)
        started = time.perf_counter()
        batch = next(batches, None)
        waited, steps = waited + time.perf_counter() - started, steps + 1
    return waited / (0.1 * steps)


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

    beside = [work() for _ in Loader(url, batch_size=BATCH)]
    return sum(beside) / sum(work() for _ in beside)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of samples")
    parser.add_argument("--loaders", nargs="+", default=list(LOADERS), choices=list(LOADERS))
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS], choices=[*WORKLOADS])
    parser.add_argument("--no-training", action="store_true", help="skip the slow training loops")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    rounds, names = flags.rounds, dict.fromkeys(["ours", *flags.loaders])
    multiprocessing.set_forkserver_preload(["scripts.bench.loaders"])
    with tempfile.TemporaryDirectory() as scratch, s3_server(tls=True) as server:
        # obstore, under litdata, finds its certificates by the second name.
        os.environ.update(server.environment, SSL_CERT_FILE=server.ca_bundle)
        bucket, relay = server.create_bucket(), Relay(int(server.endpoint.rsplit(":")[-1]))
        for workload in flags.workloads:
            make, count = WORKLOADS[workload]
            folder, root = Path(scratch, workload), f"{bucket}/{workload}"
            totals = fresh(write_all, folder, make, int(count * flags.scale))
            for own in sorted(folder.iterdir()):
                size = sum(file.stat().st_size for file in own.rglob("*") if file.is_file())
                print(f"{workload}, {own.name}: {size / 1e6:,.0f} MB on disk")
                if own.name != "torch.load":
                    server.put_folder(own, f"{root}/{own.name}")
            os.sync()
            compare(f"{workload}, disk", str(folder), totals, names, rounds, relay)
            compare(f"{workload}, S3", root, totals, names, rounds, relay)
            print("with 50 ms a request, against none:", latency(root, totals, rounds, relay))
            url = f"{root}/ours"
            states = fresh(state_at_90_percent, url), None
            times = [[fresh(first_batch, url, state) for state in states] for _ in range(rounds)]
            print("first batch at 90%, against a new epoch's:", spread(a / b for a, b in times))
            if workload == "heavy" and not flags.no_training:
                shares = [fresh(waiting_share, url) for _ in range(min(rounds, 3))]
                print("share of 100 ms steps spent waiting:", spread(shares, ".2%"))
                slowed = [fresh(python_slowdown, url) for _ in range(min(rounds, 3))]
                print("a Python-bound step's time, against no loader:", spread(slowed))


if __name__ == "__main__":
    main()
