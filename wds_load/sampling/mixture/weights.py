"""A mixture's weights, as each key's share at any step."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

from wds_load.errors import UsageError, whole_number
from wds_load.format.lazy import cached_property

Shares = dict[str, float]
WEIGHED = ("batches", "tokens")
# A straight line is followed in this many level pieces, so a share is never a point off it.
_PIECES = 64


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
        given = weights if any(isinstance(value, Mapping) for value in values) else {0: weights}
        steps = tuple(sorted(whole_number("a step of the weights", step, 0) for step in given))
        if ramp and len(steps) < 2:
            raise UsageError(
                "ramp=True needs weights at two steps or more, as in "
                "{0: {'cot': 1, 'books': 3}, 1000: {'cot': 3, 'books': 1}}"
            )
        stages = tuple(_shares(given[step]) for step in steps)
        named = tuple(dict.fromkeys(key for step in steps for key in given[step]))
        if not isinstance(max_epochs, Mapping):
            max_epochs = {} if max_epochs is None else dict.fromkeys(named, max_epochs)
        if unknown := [key for key in max_epochs if key not in named]:
            raise UsageError(f"max_epochs names {unknown[0]!r}: the keys are {list(named)}")
        limits = {k: whole_number(f"max_epochs of {k!r}", n) for k, n in max_epochs.items()}
        return cls(steps, stages, bool(ramp), weigh, limits, named)

    @cached_property
    def keys(self) -> list[str]:
        """The keys that have a weight at some step."""
        return [key for key in self.named if any(key in stage for stage in self.stages)]

    def describe(self) -> dict[str, Any]:
        """For a state. A schedule may be long, so only its hash is given."""
        schedule = json.dumps([self.steps, self.stages, self.ramp], sort_keys=True).encode()
        hashed = f"{len(self.steps)} stages:{hashlib.sha256(schedule).hexdigest()[:12]}"
        return {
            "weights": dict(self.stages[0]) if len(self.steps) == 1 else hashed,
            # A state of order 1 lacks these two, which then count as `None`.
            "weigh": None if self.weigh == "batches" else self.weigh,
            "max_epochs": {k: n for k, n in self.max_epochs.items() if k in self.keys} or None,
        }

    def edges(self) -> list[int]:
        """Step 0, and the steps at which the shares change."""
        lines = pairwise(self.steps) if self.ramp else ()
        cuts = (a + (b - a) * piece // _PIECES for a, b in lines for piece in range(_PIECES))
        return sorted({0, *self.steps, *cuts})

    def at(self, step: float, retired: Collection[str]) -> Shares:
        """The weights of the keys that are left. If they have none, a later stage's hold."""
        number = max(0, bisect_right(self.steps, step) - 1)
        now, *later = self.stages[number:]
        if self.ramp and later and step > self.steps[number]:
            way = (step - self.steps[number]) / (self.steps[number + 1] - self.steps[number])
            now = {k: now.get(k, 0) * (1 - way) + later[0].get(k, 0) * way for k in now | later[0]}
        found = (
            {key: stage[key] for key in stage if key not in retired} for stage in (now, *later)
        )
        return next(filter(None, found), {})


def normalised(weights: Mapping[str, float]) -> Shares:
    total = math.fsum(weights.values())
    return {key: float(weight) / total for key, weight in weights.items() if weight}


def _shares(weights: Mapping[str, float]) -> Shares:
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
