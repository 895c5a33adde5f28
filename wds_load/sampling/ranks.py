"""Dividing an epoch's batches among ranks, with equal steps.

A rank takes one contiguous stretch, so it reads only its own pools. A *phase* is some
steps taken at one world size and accumulation; after each, what is left is divided anew.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import UsageError, whole_number
from wds_load.format.spans import Ints
from wds_load.sampling.balance import Costs, balanced
from wds_load.sampling.batch_list import Batches
from wds_load.sampling.pools import generator, shuffled

TAILS = ("even", "drop", "repeat")
# A division has a cell for every batch of an update, so a larger one could exhaust memory.
LARGEST_UPDATE = 1 << 24

#: Gives what to sort batches by, or `None` to leave them in their order.
Sorting = Callable[[Batches], Costs | None]


class OverrunError(ValueError):
    """A phase has more steps than there were to take."""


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
        cells = self.batches.reduce(values)[self.grid] * ~self.repeated
        return np.asarray(cells.sum(0).reshape(-1, accumulate).sum(1))

    def step_costs(self, useful: Costs, padded: Costs) -> tuple[Costs, Costs]:
        """For each step, its samples' cost, and what the ranks spend, waiting included."""
        spent = padded[self.grid].max(0, initial=0) * len(self.grid)
        return (useful[self.grid] * ~self.repeated).sum(0), spent

    def shared_by(self, world_size: int) -> "Division":
        """The same updates on fewer ranks, each of which takes turns for several of these."""

        def regrouped(cells: NDArray[Any]) -> NDArray[Any]:
            turns = len(cells) // world_size
            by_rank = cells.reshape(world_size, turns, self.steps)
            return by_rank.transpose(0, 2, 1).reshape(world_size, turns * self.steps)

        return Division(self.batches, regrouped(self.grid), regrouped(self.repeated))


def accumulation(accumulate: int, global_batches: int | None, world_size: int) -> int:
    """The batches that each rank takes in an update."""
    accumulate = whole_number("accumulate", accumulate)
    if global_batches is None:
        return accumulate
    each, odd = divmod(whole_number("global_batches", global_batches), world_size)
    if odd or global_batches > LARGEST_UPDATE:
        raise UsageError(
            f"global_batches is {global_batches}: it must be a multiple of the world size, "
            f"{world_size}, and at most {LARGEST_UPDATE}"
        )
    if accumulate not in (1, each):
        raise UsageError(
            f"global_batches={global_batches} takes the place of accumulate={accumulate}, and "
            f"makes it {each} on {world_size} ranks: leave accumulate out"
        )
    return each


def cell_count(batches: int, update: int, tail: str) -> int:
    """How many batches the ranks take in all, when an update has that many."""
    return (batches // update if tail == "drop" else -(-batches // update)) * update


def divide(
    batches: Batches,
    world_size: int,
    accumulate: int,
    tail: str,
    key: object,
    sorting: Sorting | None = None,
) -> Division:
    """`key` seeds the choice of what `drop` drops, and the steps' levels."""
    cells = cell_count(len(batches), world_size * accumulate, tail)
    if tail == "even":
        batches = batches.split_to(cells)
    kept = np.arange(len(batches))
    if cells < len(batches):
        kept = np.sort(shuffled(len(batches), generator("drop", key))[:cells])
    # Lower ranks take the odd batches. A rank that runs out repeats its last, which it has read.
    counts = len(kept) // world_size + (np.arange(world_size) < len(kept) % world_size)
    steps, ends = np.arange(cells // world_size), np.cumsum(counts)
    grid = kept[np.minimum((ends - counts)[:, None] + steps, ends[:, None] - 1)]
    repeated = steps >= counts[:, None]
    costs = sorting(batches) if sorting else None
    own = balanced(batches, np.where(repeated, -1, grid), steps, costs, key)
    return Division(batches, np.where(repeated, grid, own), repeated)


def divide_after(
    batches: Batches,
    past: Sequence[Phase],
    world_size: int,
    accumulate: int,
    tail: str,
    key: object,
    sorting: Sorting | None = None,
) -> Division:
    """The division of what earlier phases left."""
    for phase in past:
        division = divide(batches, phase.world_size, phase.accumulate, tail, key, sorting)
        if phase.steps > division.steps:
            raise OverrunError(f"the state counts {phase.steps} steps of only {division.steps}")
        batches = division.left_after(phase.steps)
    return divide(batches, world_size, accumulate, tail, key, sorting)
