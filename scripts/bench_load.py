"""The benchmarks of loading. `JOB --help` gives a job's method and flags.

    python scripts/bench_load.py [JOB] [FLAGS]

epochs    whole batches against other loaders: from the page cache, a disk and S3 (the default)
pixels    photographs to a model's inputs, against its processor
mixture   a mixture's start at a late step, and its rate
billion   one rank of 1,024 on the index of a billion samples

The exit status is 1 if a target is missed.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

# Before torch and litdata are imported.
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", OMP_NUM_THREADS="1")

JOBS = ("epochs", "pixels", "mixture", "billion")

if __name__ == "__main__":
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(__doc__)
        sys.exit()
    job = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in JOBS else JOBS[0]
    sys.exit(import_module(f"scripts.bench.load_{job}").main())
