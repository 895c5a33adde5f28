"""Which key has each micro-step of a mixture, and which of its batches each rank then takes.

Both are closed forms, so any step is found without passing through the ones before it. A key's
*turn* is a micro-step that it has.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import numpy as np

from wds_load.format.spans import Ints
from wds_load.order.epoch import generator
from wds_load.order.ranks import Phase

_ONE = 1 << 64


@dataclass(frozen=True)
class Turns:
    """Some turns of one key, in each of which `world_size` batches were taken."""

    world_size: int
    count: int

    @property
    def batches(self) -> int:
        return self.world_size * self.count


@dataclass(frozen=True)
class _Fork:
    """Of the first `n` micro-steps that come here, `floor(n * share + offset)` go left."""

    share: int
    offset: int
    left: "_Fork | str"
    right: "_Fork | str"

    def gone_left(self, count: int) -> int:
        return (count * self.share + self.offset) // _ONE


class Schedule:
    """Keys at the leaves of a balanced tree, each of whose forks deals as evenly as it can.

    So a key is never further from its share than the tree is deep, where independent draws would
    stray by the square root of the number of steps.
    """

    def __init__(self, weights: Mapping[str, float], seed: int) -> None:
        def grow(keys: list[str]) -> _Fork | str:
            if len(keys) == 1:
                return keys[0]
            left, right = keys[: len(keys) // 2], keys[len(keys) // 2 :]
            part, whole = (sum(Fraction(weights[key]) for key in side) for side in (left, keys))
            offset = generator("schedule", seed, keys).random()
            return _Fork(int(_ONE * part / whole), int(_ONE * offset), grow(left), grow(right))

        self._root = grow(sorted(weights))

    def key_at(self, micro_steps: int) -> str:
        """The key that comes after that many micro-steps."""
        node, count = self._root, micro_steps
        while isinstance(node, _Fork):
            left = node.gone_left(count)
            goes_left = node.gone_left(count + 1) > left
            node, count = (node.left, left) if goes_left else (node.right, count - left)
        return node

    def turns(self, micro_steps: int) -> dict[str, int]:
        """How many of the first micro-steps each key has."""
        turns, waiting = {}, [(self._root, micro_steps)]
        while waiting:
            node, count = waiting.pop()
            if isinstance(node, _Fork):
                left = node.gone_left(count)
                waiting += [(node.left, left), (node.right, count - left)]
            else:
                turns[node] = count
        return turns

    def history(self, phases: Sequence[Phase]) -> dict[str, list[Turns]]:
        """Each key's turns in each of those phases."""
        edges = [self.turns(n) for n in accumulate((phase.steps for phase in phases), initial=0)]
        return {
            key: [
                Turns(s.world_size, edges[i + 1][key] - edges[i][key]) for i, s in enumerate(phases)
            ]
            for key in edges[0]
        }


def stretches(count: int, taken: Sequence[Turns], rank: int) -> Iterator[tuple[int, Ints]]:
    """For ever, an epoch of `count` batches and the places in it that this rank takes, in order.

    `taken` is the key's history, and ends with the present world size. Epochs lie end to end, so a
    turn may finish one and start the next, or hold many: no rank waits and no batch is filler.
    """
    world_size = taken[-1].world_size
    dealt = sum(turns.batches for turns in taken) + rank
    while True:
        epoch = dealt // count
        left, start, end = np.arange(count), epoch * count, 0
        for turns in taken[:-1]:
            end += turns.batches
            if end > start:
                gone = _places(np.arange(end - start), len(left), turns.world_size)
                left, start = np.delete(left, gone), end
        mine = np.arange(dealt - start, len(left), world_size)
        yield epoch, left[_places(mine, len(left), world_size)]
        dealt += len(mine) * world_size


def _places(dealt: Ints, count: int, world_size: int) -> Ints:
    """Where the batches dealt round the ranks lie, when each rank has one contiguous stretch."""
    within, stretch = np.divmod(dealt, world_size)
    each, odd = divmod(count, world_size)
    return np.asarray(stretch * each + np.minimum(stretch, odd) + within)


def share_out(total: int, needs: Mapping[str, int]) -> dict[str, int]:
    """Equal parts of `total`, except that what a small key does not need goes to the others."""
    parts = {}
    for done, key in enumerate(sorted(needs, key=lambda key: (needs[key], key))):
        parts[key] = max(1, min(needs[key], total // (len(needs) - done)))
        total -= parts[key]
    return parts
