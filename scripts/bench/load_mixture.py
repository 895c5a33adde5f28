"""How long a `Mixture` takes to enter at a late step, and how fast it then runs.

    python scripts/bench_load.py mixture
    python scripts/bench_load.py mixture --records 100000 --step 5000

The clock runs from before the datasets are opened until every key has given a batch. A few real
shards are listed many times, so the index has its full size and the reads come from the page cache.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tests.synthetic import random_sample, repeat_shards, write_dataset
from wds_load import Mixture, Sample
from wds_load.format.record import Origin, make_sample
from wds_load.format.sample import Grid, Part
from wds_load.format.spans import Span
from wds_load.layout.assemble import Layout, assemble, assemble_document
from wds_load.layout.codes import BUILTIN
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.turns import Chat, Slot, Turn
from wds_load.layout.vocabulary import builtin_vocabulary

WEIGHTS = {
    "cot": 2,
    "docs/text": 2,
    "photos/t2i": 3,
    "photos/i2t": 1,
    "clips/t2v": 1,
    "clips/v2t": 1,
}
# Each source's records, as a share of the sum over all keys. Two of them serve two keys.
RECORDS = {"cot": 0.2, "docs": 0.2, "photos": 0.25, "clips": 0.05}
DISTINCT = 500
SHAPES: dict[str, dict[str, Any]] = {
    "padded": {},
    "buckets": {"buckets": True},
    "packed": {"pack": True},
}


def records(source: str) -> Iterator[Sample]:
    rng, words, layout = np.random.default_rng(0), builtin_vocabulary(), LayoutSettings()
    for number in range(DISTINCT):
        if source == "cot":
            yield random_sample(number, rng, int(rng.integers(150, 600)), (256, 256))
            continue
        caption, kind = "word " * int(rng.integers(2, 30)) + "end", "text"
        if source == "docs":
            laid = assemble_document(caption * 12, Layout(words, layout))
        else:
            kind, frames = ("video", 4) if source == "clips" else ("caption", 1)
            slot = Slot(Grid(*rng.integers(12, 21, 2).tolist()), frame=kind == "video")
            laid = assemble(Chat([Turn("user", [slot] * frames)]), Layout(words, layout))
            laid = replace(
                laid, parts=(*laid.parts, Part(0, "none", "caption", Span(0, 0), caption))
            )
        positions = sum(image.grid.positions for image in laid.images)
        yield make_sample(
            Origin(f"{number:024x}"),
            laid,
            pad_id=words.pad_id,
            code_spec=BUILTIN.codes,
            codes=rng.bytes(positions * BUILTIN.codes.position_bytes),
            kind=kind,
            caption_tokens=len(caption) if positions else 0,
        )


def measure(sources: dict[str, Path], step: int, shape: dict[str, Any]) -> tuple[float, float]:
    """Seconds to enter, and then tokens a second."""
    start = time.perf_counter()
    mixture = Mixture(
        sources, WEIGHTS, token_budget=32768, start_step=step, rank=3, world_size=8, **shape
    )
    batches, waiting = iter(mixture), set(WEIGHTS)
    while waiting:
        waiting.discard(next(batches).key)
    entered = time.perf_counter()
    tokens = sum(len(sample) for batch in islice(batches, 100) for sample in batch.samples)
    rate = tokens / (time.perf_counter() - entered)
    batches.close()
    return entered - start, rate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=int, default=2_000_000, help="summed over all keys")
    parser.add_argument("--step", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3, help="the median is shown")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sources, sizes = {}, {}
        for name, share in RECORDS.items():
            times = max(1, round(flags.records * share / DISTINCT))
            dataset = write_dataset(Path(folder, name), records(name), 256 << 20)
            sources[name], sizes[name] = repeat_shards(dataset, times), times * DISTINCT
        total = sum(sizes[key.partition("/")[0]] for key in WEIGHTS)
        print(f"{total:,} records over {len(WEIGHTS)} keys, step {flags.step:,}, rank 3 of 8")
        for name, shape in SHAPES.items():
            runs = [measure(sources, flags.step, shape) for _ in range(flags.runs)]
            seconds, rate = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:8} entered in {seconds:5.2f} s, then {rate:12,.0f} tokens a second")
