"""A mixture's weights: each key's share at any step, and the order in which keys take turns.

A *slot* is what a key is given: a micro-step on all ranks or, with `global_batches`, one batch.
"""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any

from wds_load.errors import UsageError, whole_number
from wds_load.format.lazy import cached_property
from wds_load.sampling.batching import generator

Shares = dict[str, float]

WEIGHED = ("batches", "tokens")
# A ramp is followed in this many level pieces, so a share is never a point off its line.
_RAMP_PIECES = 64
# The interleaver's fractions are whole numbers of 1 / _ONE, so that it is exact at any slot.
_ONE = 1 << 64


@dataclass(frozen=True)
class Weights:
    """`stages[i]` holds from `steps[i]` on or, with `ramp`, moves to the next in a straight line.

    `named` are all keys that the user gave, even those that never have a weight.
    """

    steps: tuple[int, ...]
    stages: tuple[Shares, ...]
    ramp: bool
    weigh: str
    max_epochs: Mapping[str, int]
    named: tuple[str, ...]

    @classmethod
    def of(
        cls,
        weights: Mapping[Any, Any],
        ramp: bool = False,
        weigh: str = "batches",
        max_epochs: int | Mapping[str, int] | None = None,
    ) -> "Weights":
        """Check a user's arguments, and make the weights from them."""
        if weigh not in WEIGHED:
            raise UsageError(f"weigh is {weigh!r}: choose from {', '.join(WEIGHED)}")
        values = weights.values() if isinstance(weights, Mapping) else ()
        by_step = weights if any(isinstance(value, Mapping) for value in values) else {0: weights}
        steps = tuple(sorted(whole_number("a step of the weights", step, 0) for step in by_step))
        if ramp and len(steps) < 2:
            raise UsageError(
                "ramp=True needs weights at two steps or more, as in "
                "{0: {'cot': 1, 'books': 3}, 1000: {'cot': 3, 'books': 1}}"
            )
        stages = tuple(_checked_shares(by_step[step]) for step in steps)
        named = tuple(dict.fromkeys(key for step in steps for key in by_step[step]))
        if not isinstance(max_epochs, Mapping):
            max_epochs = {} if max_epochs is None else dict.fromkeys(named, max_epochs)
        if unknown := [key for key in max_epochs if key not in named]:
            raise UsageError(f"max_epochs names {unknown[0]!r}: the keys are {list(named)}")
        limits = {key: whole_number(f"max_epochs of {key!r}", n) for key, n in max_epochs.items()}
        return cls(steps, stages, bool(ramp), weigh, limits, named)

    @cached_property
    def keys(self) -> list[str]:
        """The keys that have a weight at some step."""
        return [key for key in self.named if any(key in stage for stage in self.stages)]

    def describe(self) -> dict[str, Any]:
        """The weights as a state holds them. A schedule may be long, so only its hash is given."""
        schedule = json.dumps([self.steps, self.stages, self.ramp], sort_keys=True).encode()
        hashed = f"{len(self.steps)} stages:{hashlib.sha256(schedule).hexdigest()[:12]}"
        max_epochs = {key: n for key, n in self.max_epochs.items() if key in self.keys}
        return {
            "weights": dict(self.stages[0]) if len(self.steps) == 1 else hashed,
            "weigh": None if self.weigh == "batches" else self.weigh,
            "max_epochs": max_epochs or None,
        }

    def changes(self) -> list[int]:
        """Step 0, and the steps at which the shares change."""
        steps = {0, *self.steps}
        for start, end in pairwise(self.steps if self.ramp else ()):
            steps.update(start + (end - start) * n // _RAMP_PIECES for n in range(_RAMP_PIECES))
        return sorted(steps)

    def at(self, step: float, retired: Collection[str]) -> Shares:
        """The weights of the keys that are not retired. If they have none, a later stage's hold."""
        number = max(0, bisect_right(self.steps, step) - 1)
        now, *later = self.stages[number:]
        if self.ramp and later and step > self.steps[number]:
            start, end = self.steps[number : number + 2]
            way = (step - start) / (end - start)
            goal = later[0]
            now = {key: now.get(key, 0) * (1 - way) + goal.get(key, 0) * way for key in now | goal}
        for stage in (now, *later):
            if left := {key: weight for key, weight in stage.items() if key not in retired}:
                return left
        return {}


def normalised(weights: Mapping[str, float]) -> Shares:
    total = math.fsum(weights.values())
    return {key: float(weight) / total for key, weight in weights.items() if weight}


def _checked_shares(weights: Mapping[str, float]) -> Shares:
    """The weights above 0, as shares. Rounded, so that their scale and order do not matter."""
    if not isinstance(weights, Mapping):
        raise UsageError(
            "weights maps keys to numbers, as in {'cot': 1, 'photos/t2i': 3}, or else maps steps "
            f"to such weights: {weights!r:.100} is neither"
        )
    for key, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise UsageError(f"the weight of {key!r} is {weight!r}: it must be a number, 0 or more")
    if not any(weights.values()):
        raise UsageError("no key has a weight above 0")
    return {key: float(f"{share:.12g}") for key, share in normalised(weights).items()}


@dataclass(frozen=True)
class _Fork:
    """Of the first `n` slots that come here, `floor(n * share + offset)` go left."""

    share: int
    offset: int
    left: "_Fork | str"
    right: "_Fork | str"

    def gone_left(self, slots: int) -> int:
        return (slots * self.share + self.offset) // _ONE


class Interleaver:
    """Which key has each slot while the weights stay the same, in closed form.

    The keys are the leaves of a balanced tree, each of whose forks deals as evenly as it can. So a
    key is never further from its share than the tree is deep, where independent draws would stray
    by the square root of the number of slots. A fork's offset is the part of a slot that it owes
    to its left. An interleaver that takes over another's offsets keeps that evenness.
    """

    def __init__(self, weights: Mapping[str, float], offsets: Sequence[int]) -> None:
        exact = {key: Fraction(weight) for key, weight in weights.items()}
        unused_offsets = iter(offsets)

        def tree_of(keys: list[str]) -> _Fork | str:
            if len(keys) == 1:
                return keys[0]
            left, right = _halves(keys)
            left_weight = sum(exact[key] for key in left)
            weight = sum(exact[key] for key in keys)
            share = int(_ONE * left_weight / (weight or 1))
            return _Fork(share, next(unused_offsets), tree_of(left), tree_of(right))

        self._root = tree_of(sorted(weights))

    def key_at(self, slot: int) -> str:
        node = self._root
        while isinstance(node, _Fork):
            gone_left = node.gone_left(slot)
            if node.gone_left(slot + 1) > gone_left:
                node, slot = node.left, gone_left
            else:
                node, slot = node.right, slot - gone_left
        return node

    def counts(self, slots: int) -> dict[str, int]:
        """How many of the first slots each key has."""
        return {node: n for node, n in _visits(self._root, slots) if isinstance(node, str)}

    def offsets(self, slots: int) -> tuple[int, ...]:
        """The offsets with which another interleaver goes on after that many slots."""
        forks = ((node, n) for node, n in _visits(self._root, slots) if isinstance(node, _Fork))
        return tuple((n * fork.share + fork.offset) % _ONE for fork, n in forks)


def random_offsets(keys: Collection[str], *seed: object) -> tuple[int, ...]:
    """The offsets of an interleaver of those keys that follows no other."""
    keys = sorted(keys)
    if len(keys) == 1:
        return ()
    left, right = _halves(keys)
    own = int(_ONE * generator("schedule", *seed, keys).random())
    return own, *random_offsets(left, *seed), *random_offsets(right, *seed)


def _halves(keys: list[str]) -> tuple[list[str], list[str]]:
    return keys[: len(keys) // 2], keys[len(keys) // 2 :]


def _visits(node: _Fork | str, slots: int) -> Iterator[tuple[_Fork | str, int]]:
    """Each node from this one down, and how many of those slots come to it."""
    yield node, slots
    if isinstance(node, _Fork):
        gone_left = node.gone_left(slots)
        yield from _visits(node.left, gone_left)
        yield from _visits(node.right, slots - gone_left)
