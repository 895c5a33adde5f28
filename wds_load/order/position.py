"""A loader's place in its epoch, and the plain JSON that it is saved as."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wds_load.errors import DatasetError
from wds_load.format import STATE_VERSION, check_version
from wds_load.order.epoch import PLAN_VERSION, OrderSettings
from wds_load.order.limits import whole_number
from wds_load.order.ranks import Stint

_STINT = re.compile(r"([1-9]\d{0,6})(?:x([1-9]\d{0,6}))?:(\d{1,12})")
# A division has a cell for every batch of an update, so a damaged state could exhaust memory.
_LARGEST_UPDATE = 1 << 24
_LAST_EPOCH = 1 << 62


class StateError(DatasetError, ValueError):
    """A saved state is damaged, or belongs to another dataset or other settings."""


@dataclass(frozen=True)
class Position:
    """`past` stints of this epoch had another world size or accumulation than the one under way."""

    epoch: int = 0
    past: tuple[Stint, ...] = ()
    steps: int = 0

    @property
    def steps_before(self) -> int:
        return sum(stint.steps for stint in self.past)


def epoch_number(name: str, value: object) -> int:
    if (epoch := whole_number(name, value, 0)) > _LAST_EPOCH:
        raise ValueError(f"{name} is {epoch}: it must be at most {_LAST_EPOCH}")
    return epoch


def order_identity(settings: OrderSettings) -> dict[str, Any]:
    """The part of a state that names the planner's version and settings."""
    limits = settings.limits
    return {
        "plan": PLAN_VERSION,
        "batch_size": limits.batch_size,
        "token_budget": limits.token_budget,
        "pack": limits.pack,
        "buckets": limits.buckets if isinstance(limits.buckets, bool) else [*limits.buckets],
        "seed": settings.seed,
        "shuffle": settings.shuffle,
        "lanes": settings.lanes,
        "pool_bytes": settings.pool_bytes,
    }


def save_position(
    position: Position, world_size: int, accumulate: int, identity: Mapping[str, Any]
) -> dict[str, Any]:
    """Stints are words such as `8x2:120`, which keeps a hundred of them under 2 KB."""
    stints = (*position.past, Stint(world_size, accumulate, position.steps))
    words = [
        f"{s.world_size}{f'x{s.accumulate}' if s.accumulate > 1 else ''}:{s.steps}"
        for s in stints
        if s.steps
    ]
    return {
        "version": STATE_VERSION,
        **identity,
        "epoch": position.epoch,
        "taken": " ".join(words),
    }


def check_identity(state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"a state is a mapping, not {type(state).__name__}")
    check_version(state.get("version"), STATE_VERSION, "the saved state")
    differing = [
        f"{name} was {state.get(name)!r} and is now {value!r}"
        for name, value in identity.items()
        if state.get(name) != value
    ]
    if differing:
        raise StateError(
            f"the saved state is of another dataset or other settings: {'; '.join(differing)}. "
            "Use the saved values, or start without the state."
        )


def load_position(
    state: Mapping[str, Any], world_size: int, accumulate: int, identity: Mapping[str, Any]
) -> Position:
    check_identity(state, identity)
    taken = state.get("taken")
    matches = (
        [_STINT.fullmatch(word) for word in taken.split()] if isinstance(taken, str) else [None]
    )
    stints = [Stint(int(m[1]), int(m[2] or 1), int(m[3])) for m in matches if m]
    if len(stints) < len(matches) or any(
        s.world_size * s.accumulate > _LARGEST_UPDATE for s in stints
    ):
        raise StateError(f"the saved state is damaged: taken is {taken!r}")
    epoch = epoch_number("the saved epoch", state.get("epoch"))
    if stints and (stints[-1].world_size, stints[-1].accumulate) == (world_size, accumulate):
        return Position(epoch, tuple(stints[:-1]), stints[-1].steps)
    return Position(epoch, tuple(stints))
