"""Which samples are in memory together.

Each task's shards are shuffled into a ring. The ring is cut into short runs, which are shuffled
too. A pool is the next runs of every task, so it has the tasks' proportions, comes from many places
in the dataset, and is read in a few dozen forward ranges.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator
from numpy.typing import NDArray

from wds_load.format.spans import Ints


@dataclass(frozen=True)
class Items:
    """What is planned, in stored order. Run `r`, `[runs[r], runs[r + 1])`, lies in one shard.

    `costs` are the user's own, where `balance` is a function.
    """

    lengths: NDArray[Any]
    sizes: NDArray[Any]
    runs: Ints
    run_tasks: Ints
    sides: int = 1
    costs: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.lengths)


@dataclass(frozen=True)
class Pool:
    """A rank's batches from one pool. Batch `i` is `rows[bounds[i]:bounds[i + 1]]`."""

    rows: Ints
    bounds: Ints


def place_type(count: int) -> type[Any]:
    """Half the memory of a plan goes on arrays of places, so they are int32 where that will do."""
    return np.int32 if count < 1 << 31 else np.int64


def concatenated_ranges(starts: Ints, ends: Ints) -> Ints:
    counts = ends - starts
    places = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    places += np.arange(len(places))
    return places


def fresh_runs(pools: int, rng: np.random.Generator, ring: Ints, runs: int) -> list[Ints]:
    """One lane, which has that many runs of the ring for each pool, in random order."""
    count = min(len(ring), pools * runs)
    edges, turns = np.arange(count + 1) * len(ring) // count, shuffled(count, rng)
    return [ring[concatenated_ranges(edges[turns], edges[turns + 1])]]


def fixed_lanes(ring: Ints, lanes: int) -> list[Ints]:
    """Version 1 of the order: each lane goes on through its shards from pool to pool."""
    return np.array_split(ring, lanes)


def interleave(
    items: Items, lanes: int, cut_ring: Callable[[Ints, int], list[Ints]], rng: np.random.Generator
) -> Ints:
    """All items, so that any stretch holds a like share of every lane of every task."""
    order, progress = np.empty(len(items), place_type(len(items))), np.empty(len(items))
    by_task = np.argsort(items.run_tasks, kind="stable")
    filled = 0
    for runs in np.split(by_task, np.flatnonzero(np.diff(items.run_tasks[by_task])) + 1):
        runs = runs[shuffled(len(runs), rng)]
        ring = concatenated_ranges(items.runs[runs], items.runs[runs + 1])
        ring = np.roll(ring, int(rng.random() * len(ring)))
        for lane in cut_ring(ring, max(1, round(lanes * len(ring) / len(items)))):
            stretch = slice(filled, filled + len(lane))
            order[stretch] = lane
            progress[stretch] = (np.arange(len(lane)) + rng.random()) / max(1, len(lane))
            filled = stretch.stop
    turns = np.argsort(progress, kind="stable")
    del progress
    return order[turns]


def pool_bounds(sizes: Ints, pool_bytes: int, multiple: int) -> Ints:
    """Edges of pools of about equal bytes. With each a `multiple` long, none ends a batch early."""
    held = np.cumsum(sizes, dtype=np.int64)
    count = min(len(sizes), max(1, -(-int(held[-1]) // pool_bytes)))
    edges = np.searchsorted(held, np.arange(1, count) * (held[-1] // count), "right")
    return np.array(sorted({0, *(edges // multiple * multiple).tolist(), len(sizes)}))


def generator(*key: object) -> Generator:
    """A random generator for each key: neighbouring seeds and epochs share nothing."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return Generator(PCG64(int.from_bytes(digest, "big")))


def shuffled(count: int, rng: np.random.Generator) -> Ints:
    """A permutation, from uniform doubles alone, which numpy keeps the same across versions."""
    return np.argsort(rng.random(count))
