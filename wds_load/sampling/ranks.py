"""Dividing a list of batches among the ranks, so that all take the same number of steps.

A rank takes one contiguous stretch, so it reads only its own shuffle buffers. After a resume on
another world size or accumulation, what is left is divided anew.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import StateError, UsageError, whole_number
from wds_load.format.spans import Ints
from wds_load.sampling.batching import GOLDEN, BatchList, Costs, generator, permutation

TAILS = ("even", "drop", "repeat")
# An assignment has a cell for every batch of an update, so a larger one could exhaust memory.
LARGEST_UPDATE = 1 << 24
_SEGMENT = re.compile(r"([1-9]\d{0,6})(?:x([1-9]\d{0,6}))?:(\d{1,12})")

#: Gives what to sort batches by, or `None` to leave them in their order.
Balancing = Callable[[BatchList], Costs | None]


class OverrunError(ValueError):
    """A resume segment has more steps than there were to take."""


class UpdateShape(NamedTuple):
    """How the ranks take an update: each takes `accumulate` batches."""

    world_size: int
    accumulate: int
    global_batches: int | None = None

    @classmethod
    def of(cls, world_size: int, accumulate: int, global_batches: int | None) -> "UpdateShape":
        """Check a user's arguments, and make the shape from them."""
        accumulate = whole_number("accumulate", accumulate)
        if global_batches is None:
            return cls(world_size, accumulate)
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
        return cls(world_size, each, int(global_batches))

    @property
    def batches(self) -> int:
        """The batches of one update, on all ranks."""
        return self.world_size * self.accumulate


class ResumeSegment(NamedTuple):
    """Some steps of an epoch that were taken at one world size and accumulation."""

    world_size: int
    accumulate: int
    steps: int


def write_segments(segments: list[ResumeSegment]) -> str:
    """Words such as `8x2:120`, for 120 steps on 8 ranks that accumulate 2. They keep it short."""
    words = []
    for world_size, accumulate, steps in segments:
        shape = f"{world_size}x{accumulate}" if accumulate > 1 else f"{world_size}"
        if steps:
            words.append(f"{shape}:{steps}")
    return " ".join(words)


def read_segments(text: object) -> list[ResumeSegment]:
    segments = []
    for word in str(text).split():
        match = _SEGMENT.fullmatch(word)
        segment = match and ResumeSegment(int(match[1]), int(match[2] or 1), int(match[3]))
        if not segment or segment.world_size * segment.accumulate > LARGEST_UPDATE:
            raise StateError(f"the saved state is damaged: taken is {text!r:.200}")
        segments.append(segment)
    return segments


@dataclass(frozen=True)
class Assignment:
    """`grid[rank, step]` is a batch's number in `batches`. Those in no cell were dropped.

    `repeated[rank, step]` marks a copy that only keeps its rank in step.
    """

    batches: BatchList
    grid: Ints
    repeated: NDArray[np.bool_]

    @property
    def steps(self) -> int:
        return int(self.grid.shape[1])

    def taken_in(self, steps: slice) -> Ints:
        """The numbers of all ranks' batches in those steps, without the repeats."""
        return np.asarray(self.grid[:, steps][~self.repeated[:, steps]])

    def left_after(self, steps: int) -> BatchList:
        left = np.ones(len(self.batches), np.bool_)
        left[self.taken_in(slice(steps))] = False
        return self.batches.take(np.flatnonzero(left))

    def update_totals(self, values: Ints, accumulate: int) -> Ints:
        """For each update, the sum of its examples' values over all ranks, without the repeats."""
        cells = np.where(self.repeated, 0, self.batches.reduce(values)[self.grid])
        return np.asarray(cells.sum(0).reshape(-1, accumulate).sum(1))

    def step_costs(self, useful: Costs, padded: Costs) -> tuple[Costs, Costs]:
        """For each step, its examples' cost, and what all ranks spend, waiting included."""
        spent = padded[self.grid].max(0, initial=0) * len(self.grid)
        return np.where(self.repeated, 0, useful[self.grid]).sum(0), spent

    def shared_by(self, world_size: int) -> "Assignment":
        """The same updates on fewer ranks, each of which stands for several of these in turn."""
        each = len(self.grid) // world_size

        def regrouped(cells: NDArray[Any]) -> NDArray[Any]:
            by_rank = cells.reshape(world_size, each, self.steps)
            return by_rank.transpose(0, 2, 1).reshape(world_size, each * self.steps)

        return Assignment(self.batches, regrouped(self.grid), regrouped(self.repeated))


def steps_for(batches: int, shape: UpdateShape, tail: str) -> int:
    """The steps in which the ranks take that many batches, in whole updates."""
    rounded = math.floor if tail == "drop" else math.ceil
    return rounded(batches / shape.batches) * shape.accumulate


def assign(
    batches: BatchList,
    shape: UpdateShape,
    tail: str,
    seed: object,
    balancing: Balancing | None = None,
    earlier: Sequence[ResumeSegment] = (),
) -> Assignment:
    """The ranks' shares of the batches that the `earlier` segments left.

    `seed` decides what `tail="drop"` drops, and at which steps the costly batches come.
    """
    for segment in earlier:
        then = UpdateShape(segment.world_size, segment.accumulate)
        assignment = assign(batches, then, tail, seed, balancing)
        if segment.steps > assignment.steps:
            raise OverrunError(f"the state counts {segment.steps} steps of {assignment.steps}")
        batches = assignment.left_after(segment.steps)

    world_size = shape.world_size
    steps = np.arange(steps_for(len(batches), shape, tail))
    cells = len(steps) * world_size
    if tail == "even":
        batches = batches.split_to(cells)
    kept = np.arange(len(batches))
    if cells < len(batches):
        kept = np.sort(permutation(len(batches), generator("drop", seed))[:cells])

    # Lower ranks take the odd batches. A rank that runs out repeats its last, which it has read.
    counts = len(kept) // world_size + (np.arange(world_size) < len(kept) % world_size)
    ends = np.cumsum(counts)
    starts = ends - counts
    grid = kept[np.minimum(starts[:, None] + steps, ends[:, None] - 1)]
    repeated = steps >= counts[:, None]
    costs = balancing(batches) if balancing else None
    own = balanced(batches, np.where(repeated, -1, grid), steps, costs, seed)
    return Assignment(batches, np.where(repeated, grid, own), repeated)


def balanced(
    batches: BatchList, grid: Ints, steps: Ints, costs: Costs | None, seed: object
) -> Ints:
    """`grid[rank, column]`, reordered so that all ranks have their costly batches at once.

    A step lasts as long as its costliest batch. So each of `steps`, one for each column, gets a
    level between 0 and 1, and a buffer's costliest batches go to those of its cells that have the
    highest levels. That needs no communication, and changes no batch, nor which buffers a rank
    reads. A cell of -1 is empty, and stays so.
    """
    if costs is None or not grid.size:
        return grid
    levels = (generator("levels", seed).random() + steps * GOLDEN) % 1
    ranks, columns = np.nonzero(grid >= 0)
    taken = grid[ranks, columns]
    buffers = batches.buffer_numbers[taken]
    by_level = np.lexsort((levels[columns], buffers))
    by_cost = np.lexsort((costs[taken], buffers))
    arranged = grid.copy()
    arranged[ranks[by_level], columns[by_level]] = taken[by_cost]
    return arranged
