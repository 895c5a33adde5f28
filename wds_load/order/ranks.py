"""Dividing an epoch's batches among ranks, with equal steps.

A rank takes one contiguous stretch, so it reads only its own run of shards. A *phase* is some
steps taken at one world size and accumulation; after each, what is left is divided anew.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wds_load.format.spans import Ints
from wds_load.order.epoch import Batches, generator
from wds_load.order.pools import shuffled

TAILS = ("even", "drop", "repeat")


@dataclass(frozen=True)
class Phase:
    world_size: int
    accumulate: int
    steps: int


@dataclass(frozen=True)
class Division:
    """`grid[rank, step]` is a place in `batches`. Those in no cell were dropped."""

    batches: Batches
    grid: Ints
    repeated: NDArray[np.bool_]

    @property
    def steps(self) -> int:
        return int(self.grid.shape[1])

    def left_after(self, steps: int) -> Batches:
        left = np.ones(len(self.batches), np.bool_)
        left[self.grid[:, :steps][~self.repeated[:, :steps]]] = False
        return self.batches.take(np.flatnonzero(left))

    def update_totals(self, values: Ints, accumulate: int) -> Ints:
        """For each update, the sum of its items' values over all ranks, repeats left out."""
        batches = self.batches
        # Every other stretch between these edges is a batch, and the rest were taken earlier.
        edges = np.stack((batches.starts, batches.ends), 1).ravel()
        edges = edges[edges < len(batches.order)]
        sums = np.add.reduceat(values[batches.order], edges, dtype=np.int64)[::2]
        cells = sums[self.grid] * ~self.repeated
        return np.asarray(cells.sum(0).reshape(-1, accumulate).sum(1))


def divide(batches: Batches, world_size: int, accumulate: int, tail: str, key: object) -> Division:
    """`key` seeds the choice of what `drop` drops."""
    update = world_size * accumulate
    cells = (
        len(batches) // update * update if tail == "drop" else -(-len(batches) // update) * update
    )
    if tail == "even":
        batches = batches.split_to(cells)
    kept = np.arange(len(batches))
    if cells < len(batches):
        kept = np.sort(shuffled(len(batches), generator("drop", key))[:cells])
    # Lower ranks take the odd batches. A rank that runs out repeats its last, which it has read.
    counts = len(kept) // world_size + (np.arange(world_size) < len(kept) % world_size)
    steps, ends = np.arange(cells // world_size), np.cumsum(counts)
    places = np.minimum((ends - counts)[:, None] + steps, ends[:, None] - 1)
    return Division(batches, kept[places], steps >= counts[:, None])


def divide_after(
    batches: Batches,
    past: Sequence[Phase],
    world_size: int,
    accumulate: int,
    tail: str,
    key: object,
) -> Division:
    """The division of what earlier phases left."""
    for phase in past:
        division = divide(batches, phase.world_size, phase.accumulate, tail, key)
        if phase.steps > division.steps:
            raise ValueError(f"the state counts {phase.steps} steps of only {division.steps}")
        batches = division.left_after(phase.steps)
    return divide(batches, world_size, accumulate, tail, key)
