"""Cutting a large dataset into *eras*, each of which is read and planned as a small one is.

Each task's pieces of the index are shuffled into a ring, and every era takes an equal slice of
every ring. So an era has the tasks' proportions, and needs few pieces. It holds the same samples
in every epoch, which keeps its number of batches the same; the eras' order is what changes.
"""

from typing import NamedTuple

import numpy as np

from wds_load.format.spans import Ints
from wds_load.sampling.pools import generator, shuffled

# Part of the order: another value gives other batches.
ERA_SAMPLES = 1 << 22
# Each ring may cost an era two more pieces, so beyond this many the smallest tasks share one.
_MAX_RINGS = 16


class Era(NamedTuple):
    """Runs `[starts[i], ends[i])` of places in rising order. Run `i` lies in `shards[i]`."""

    starts: Ints
    ends: Ints
    shards: Ints

    @property
    def samples(self) -> int:
        return int((self.ends - self.starts).sum())


def whole_era(sizes: Ints) -> Era:
    shards, ends = np.flatnonzero(sizes), np.cumsum(sizes)
    return Era((ends - sizes)[shards], ends[shards], shards)


def cut_eras(sizes: Ints, tasks: Ints, piece_shards: Ints, seed: int | None) -> list[Era]:
    """`sizes` and `tasks` are the shards'. With no `seed`, the eras are in stored order."""
    whole = whole_era(sizes)
    if (count := -(-whole.samples // ERA_SAMPLES)) <= 1:
        return [whole]
    rings = [np.arange(len(whole.shards))]
    if seed is not None:
        # Numbered among those selected, so that shards which are not selected change nothing.
        _, tasks = np.unique(tasks[whole.shards], return_inverse=True)
        _, pieces = np.unique(piece_shards.searchsorted(whole.shards, "right"), return_inverse=True)
        by_size = np.argsort(-np.bincount(tasks, whole.ends - whole.starts), kind="stable")
        ring_of = np.minimum(np.argsort(by_size), _MAX_RINGS - 1)[tasks]
        turns = shuffled(int(pieces.max()) + 1, generator("eras", seed))[pieces]
        order = np.lexsort((turns, ring_of))
        rings = np.split(order, np.flatnonzero(np.diff(ring_of[order])) + 1)
    runs = np.concatenate([_slices(whole, ring, count) for ring in rings], axis=1)
    runs = runs[:, np.lexsort((runs[1], runs[0]))]
    return [Era(*own[1:]) for own in np.split(runs, np.flatnonzero(np.diff(runs[0])) + 1, axis=1)]


def _slices(whole: Era, ring: Ints, count: int) -> Ints:
    """A ring of runs cut into `count` slices: each shorter run's slice, start, end and shard."""
    lengths = (whole.ends - whole.starts)[ring]
    ends = np.cumsum(lengths)
    cuts = np.arange(1, count + 1) * ends[-1] // count
    edges = np.union1d(np.append(0, ends), cuts)
    runs = ends.searchsorted(edges[:-1], "right")
    starts = whole.starts[ring][runs] + edges[:-1] - (ends - lengths)[runs]
    slices = cuts.searchsorted(edges[:-1], "right")
    return np.stack((slices, starts, starts + np.diff(edges), whole.shards[ring][runs]))
