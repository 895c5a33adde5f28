"""Which key has each slot while the shares stay the same.

It is a closed form, so any slot is found without passing through the ones before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from wds_load.sampling.pools import generator

_ONE = 1 << 64


@dataclass(frozen=True)
class _Fork:
    """Of the first `n` slots that come here, `floor(n * share + offset)` go left."""

    share: int
    offset: int
    left: "_Fork | str"
    right: "_Fork | str"

    def gone_left(self, count: int) -> int:
        return (count * self.share + self.offset) // _ONE


class Schedule:
    """Keys at the leaves of a balanced tree, each of whose forks deals as evenly as it can.

    So a key is never further from its share than the tree is deep, where independent draws would
    stray by the square root of the number of slots. A fork's offset is the part of a slot that it
    owes to its left. A schedule that takes over another's offsets keeps that evenness.
    """

    def __init__(self, weights: Mapping[str, float], offsets: Sequence[int]) -> None:
        exact, owed = {key: Fraction(weight) for key, weight in weights.items()}, iter(offsets)

        def grow(keys: list[str]) -> _Fork | str:
            if len(keys) == 1:
                return keys[0]
            left, right = _halves(keys)
            part, whole = (sum(exact[key] for key in side) for side in (left, keys))
            return _Fork(int(_ONE * part / (whole or 1)), next(owed), grow(left), grow(right))

        self._root = grow(sorted(weights))

    def key_at(self, slots: int) -> str:
        """The key that comes after that many slots."""
        node, count = self._root, slots
        while isinstance(node, _Fork):
            left = node.gone_left(count)
            goes_left = node.gone_left(count + 1) > left
            node, count = (node.left, left) if goes_left else (node.right, count - left)
        return node

    def turns(self, slots: int) -> dict[str, int]:
        """How many of the first slots each key has."""
        return {node: n for node, n in _visits(self._root, slots) if isinstance(node, str)}

    def offsets(self, slots: int) -> tuple[int, ...]:
        """The offsets with which a schedule goes on after that many slots."""
        forks = ((node, n) for node, n in _visits(self._root, slots) if isinstance(node, _Fork))
        return tuple((n * fork.share + fork.offset) % _ONE for fork, n in forks)


def drawn_offsets(keys: Sequence[str], *seed: object) -> tuple[int, ...]:
    """Random offsets, for a schedule of those keys that follows no other."""
    if len(keys := sorted(keys)) == 1:
        return ()
    left, right = (drawn_offsets(half, *seed) for half in _halves(keys))
    return int(_ONE * generator("schedule", *seed, keys).random()), *left, *right


def _halves(keys: list[str]) -> tuple[list[str], list[str]]:
    return keys[: len(keys) // 2], keys[len(keys) // 2 :]


def _visits(node: _Fork | str, count: int) -> Iterator[tuple[_Fork | str, int]]:
    """Each node from this one down, and how many of `count` slots come to it."""
    yield node, count
    if isinstance(node, _Fork):
        left = node.gone_left(count)
        yield from _visits(node.left, left)
        yield from _visits(node.right, count - left)
