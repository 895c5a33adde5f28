"""An epoch from the page cache and from MinIO: this checkout's loader against another's.

    git worktree add ../release TAG
    python scripts/bench_release.py ../release

A `plain` epoch takes ids, labels and codes. A `whole` one also moves the batch, and takes the
generated masks and the grids. Each checkout writes its own dataset. Every epoch runs in a new
process, and the two alternate.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from bench.measure import alone, ratios, spread

WORKLOADS, PLACES, JOBS = ("heavy", "light"), ("disk", "S3"), ("plain", "whole")


def epoch(where, job, clock):
    from bench.workloads import BATCH

    from wds_load import Loader

    # As in bench_load.py: the allocator and the collector are as a trainer would have left them.
    bytes(30 << 20)
    gc.collect()
    started, count = getattr(time, clock)(), 0
    for batch in Loader(where, batch_size=BATCH):
        _ = batch.input_ids, batch.labels, batch.attention_mask, batch.visual_codes_packed
        if job == "whole":
            moved = batch.to("meta")
            _ = moved.generated_sequence_mask, moved.generated_flat_mask, moved.image_grid_thw
        count += len(batch.sample_ids)
    return count / (getattr(time, clock)() - started)


def serve(flags):
    """With one checkout's code, answer each line of a workload, a place and a job with a rate."""
    sys.path.insert(0, str(flags.checkout))
    import wds_load.loader
    from tests.servers.s3 import s3_server

    assert Path(wds_load.__file__).is_relative_to(flags.checkout), wds_load.__file__
    with tempfile.TemporaryDirectory() as scratch, s3_server(tls=True) as server:
        os.environ.update(server.environment)
        bucket = server.create_bucket()
        for workload, place, job in map(str.split, sys.stdin):
            folder, url = Path(scratch, workload), f"{bucket}/{workload}"
            if not folder.exists():
                alone(write, folder, flags.scale, context="fork")
                server.put_folder(folder, url)
                os.sync()
            where = url if place == "S3" else folder
            print(alone(epoch, where, job, flags.clock, context="fork"), flush=True)


def write(folder, scale):
    from bench.workloads import SHARD_BYTES, samples_of

    from tests.synthetic import write_dataset

    write_dataset(folder, samples_of(folder.name, scale), SHARD_BYTES)


def ask(server, case):
    print(case, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of samples")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--places", nargs="+", default=PLACES, choices=PLACES)
    parser.add_argument("--clock", default="perf_counter", choices=["perf_counter", "process_time"])
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        return serve(flags)
    words = [
        sys.executable,
        __file__,
        "--serve",
        f"--scale={flags.scale}",
        f"--clock={flags.clock}",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        checkouts = Path(__file__).resolve().parent.parent, flags.checkout
        servers = [stack.enter_context(subprocess.Popen([*words, c], **pipes)) for c in checkouts]
        print("| samples a second | this checkout | the other | ratio |")
        for case in map(" ".join, product(flags.workloads, flags.places, JOBS)):
            rounds = [[ask(s, case) for s in servers] for _ in range(flags.rounds + 1)]
            ours, theirs = zip(*rounds[1:], strict=True)
            medians = (f"{statistics.median(rates):,.0f}" for rates in (ours, theirs))
            print("|", " | ".join((case, *medians, spread(ratios(ours, theirs)))), "|", flush=True)


if __name__ == "__main__":
    main()
