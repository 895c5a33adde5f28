"""A loader's place in its epoch, and the plain JSON that it is saved as."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from wds_load.errors import StateError, UsageError, whole_number
from wds_load.format import STATE_VERSION, check_version
from wds_load.sampling.epoch import OrderSettings
from wds_load.sampling.ranks import LARGEST_UPDATE, Phase

_PHASE = re.compile(r"([1-9]\d{0,6})(?:x([1-9]\d{0,6}))?:(\d{1,12})")
_LAST_EPOCH = 1 << 62


class Edition(NamedTuple):
    """An earlier version of the order or extent of the datasets, in which an epoch was begun."""

    version: int
    extent: tuple[int, ...]


class Position(NamedTuple):
    """`steps` into an epoch, after `past` phases of it on another world size or accumulation.

    Both count from the start of its `era`-th era, before which `earlier` steps were taken.
    """

    epoch: int = 0
    past: tuple[Phase, ...] = ()
    steps: int = 0
    era: int = 0
    earlier: int = 0
    edition: Edition | None = None

    @property
    def steps_before(self) -> int:
        return self.earlier + sum(phase.steps for phase in self.past)

    @property
    def begun(self) -> bool:
        return bool(self.steps or self.past or self.era)

    def after(self, steps: int) -> "Position":
        return Position(self.epoch, self.past, self.steps + steps, *self[3:])


def epoch_number(name: str, value: object) -> int:
    if (epoch := whole_number(name, value, 0)) > _LAST_EPOCH:
        raise UsageError(f"{name} is {epoch}: it must be at most {_LAST_EPOCH}")
    return epoch


def order_identity(settings: OrderSettings) -> dict[str, Any]:
    """The part of a state that names the planner's version and settings."""
    limits = settings.limits
    # A state of version 1 lacks these two, which then count as `None`.
    added = {"balance": settings.balance or None, "global_batches": settings.global_batches}
    return {
        "plan": settings.version,
        "batch_size": limits.batch_size,
        "token_budget": limits.token_budget,
        "pack": limits.pack,
        "buckets": limits.buckets if isinstance(limits.buckets, bool) else [*limits.buckets],
        "seed": settings.seed,
        "shuffle": settings.shuffle,
        "lanes": settings.lanes,
        "pool_bytes": settings.pool_bytes,
        **added,
    }


def fold(state: Mapping[str, Any], added: Iterable[str]) -> dict[str, Any]:
    """A state with the keys of the first release: `plan` holds those `added` since, as JSON text.

    `torch.distributed.checkpoint` loads exactly the keys of a new loader's state. It would refuse
    an older checkpoint for lacking one, and pass over any that only some states have.
    """
    rest = dict(state)
    inner = {name: value for name in ("plan", *added) if (value := rest.pop(name, None))}
    return rest | {"plan": json.dumps(inner)}


def unfold(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or not isinstance(text := state.get("plan"), str):
        return state
    try:
        return {**state, **json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise StateError(f"the saved state is damaged: plan is {text!r:.200}") from None


@dataclass(frozen=True)
class StateFormat:
    """How one loader saves positions. `identity` is all else that decides its batches."""

    world_size: int
    accumulate: int
    identity: Mapping[str, Any]

    def save(self, position: Position) -> dict[str, Any]:
        """Phases are words such as `8x2:120`, which keeps a hundred of them under 2 KB."""
        phases = (*position.past, Phase(self.world_size, self.accumulate, position.steps))
        words = [
            f"{p.world_size}{f'x{p.accumulate}' if p.accumulate > 1 else ''}:{p.steps}"
            for p in phases
            if p.steps
        ]
        place = {"epoch": position.epoch, "taken": " ".join(words)}
        eras = {"era": position.era, "earlier": position.earlier} if position.era else {}
        return {"version": STATE_VERSION, **self.identity, **place, **eras}

    def load(self, state: Mapping[str, Any]) -> Position:
        self._check_identity(state)
        taken = state.get("taken")
        matches = [*map(_PHASE.fullmatch, taken.split())] if isinstance(taken, str) else [None]
        phases = [Phase(int(m[1]), int(m[2] or 1), int(m[3])) for m in matches if m]
        if len(phases) < len(matches) or any(
            p.world_size * p.accumulate > LARGEST_UPDATE for p in phases
        ):
            raise StateError(f"the saved state is damaged: taken is {taken!r}")
        epoch = epoch_number("the saved epoch", state.get("epoch"))
        eras = [whole_number(f"the saved {n}", state.get(n, 0), 0) for n in ("era", "earlier")]
        steps = 0
        if phases and phases[-1] == Phase(self.world_size, self.accumulate, phases[-1].steps):
            steps = phases.pop().steps
        elif phases and self.identity.get("global_batches"):
            # The updates are the same on any world size. One that was half taken begins again.
            last = phases.pop()
            steps = last.steps // last.accumulate * self.accumulate
        return Position(epoch, tuple(phases), steps, eras[0], eras[1])

    def position_after(self, batch: object, maker: str) -> Position:
        """The position after that batch, which a `maker` with this format must have made."""
        origin: tuple[StateFormat, Position, int] | None = getattr(batch, "origin", None)
        if origin is None or origin[0] != self:
            raise UsageError(f"after is {batch!r:.200}, which did not come from this {maker}")
        return origin[1].after(origin[2])

    def _check_identity(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise StateError(f"a state is a mapping, not {type(state).__name__}")
        check_version(state.get("version"), STATE_VERSION, "the saved state")
        differing = [
            f"{name} was {state.get(name)!r} and is now {value!r}"
            for name, value in self.identity.items()
            if state.get(name) != value
        ]
        if differing:
            raise StateError(
                f"the saved state is of another dataset or other settings: {'; '.join(differing)}. "
                "Use the saved values, or start without the state."
            )
