"""What batches cost, and an order in which all ranks meet their dear ones at the same steps.

A step lasts as long as its dearest batch. So every step has a *level* between 0 and 1, the same on
all ranks, and each pool's dearest batches go to those of its steps that have the highest levels.
That needs no communication, and changes no batch, nor which pools a rank reads.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wds_load.format.spans import Ints
from wds_load.sampling.batch_list import Batches
from wds_load.sampling.limits import Limits
from wds_load.sampling.pools import Items, generator

Costs = NDArray[np.float64]

# Steps of this size round a circle spread evenly over it, from wherever and however long they run.
GOLDEN = (math.sqrt(5) - 1) / 2
# In a transformer of about 7B weights, attention costs as much as all the rest at this length.
ATTENTION_LENGTH = 24576


def sequence_cost(lengths: ArrayLike) -> Costs:
    tokens = np.asarray(lengths, np.float64)
    return tokens + tokens * tokens / ATTENTION_LENGTH


def item_costs(items: Items, which: Ints | slice = slice(None)) -> Costs:
    if items.costs is not None:
        return items.costs[which].astype(np.float64)
    return sequence_cost(items.lengths[which]) * items.sides


def batch_costs(batches: Batches, items: Items, limits: Limits) -> tuple[Costs, Costs]:
    """Each batch's cost without its padding, and with it. A user's costs have none."""
    useful, sides = batches.reduce(item_costs(items)), items.sides
    if items.costs is not None:
        return useful, useful
    budget = (limits.token_budget or 0) // sides
    if limits.pack:
        padding = np.maximum(0, budget - batches.reduce(items.lengths))
        return useful, useful + padding * sides
    rows, widths = batches.sizes, limits.padded(batches.reduce(items.lengths, np.maximum), sides)
    if limits.buckets:
        rows = np.maximum(rows, np.minimum(budget // widths, limits.batch_size or budget))
    return useful, rows * sequence_cost(widths) * sides


def balanced(batches: Batches, places: Ints, steps: Ints, costs: Costs | None, key: object) -> Ints:
    """`places` in `batches`, which are taken at those steps, put in order within each pool.

    They are one rank's or, in two dimensions, a row for each rank. A place of -1 stays where it is.
    """
    if costs is None or not places.size:
        return places
    levels = (generator("levels", key).random() + steps * GOLDEN) % 1
    grid = np.atleast_2d(places)
    ranks, columns = np.nonzero(grid >= 0)
    taken = grid[ranks, columns]
    pools = batches.pool_numbers[taken]
    by_level, by_cost = np.lexsort((levels[columns], pools)), np.lexsort((costs[taken], pools))
    arranged = grid.copy()
    arranged[ranks[by_level], columns[by_level]] = taken[by_cost]
    return arranged.reshape(places.shape)
