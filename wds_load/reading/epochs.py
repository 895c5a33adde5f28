"""A loader's epochs: which sampler plans each, and the saved form of a position in one.

An epoch ends as it began. So a state that was saved before an append, or by a release with another
order, brings back that *edition* until its epoch is over. The next epoch is of the present one.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wds_load.errors import UsageError, whole_number
from wds_load.index.items import costs_of
from wds_load.index.selection import Selection
from wds_load.reading.sampler import Sampler
from wds_load.sampling.epoch import PLAN_VERSION, CostFunction, OrderSettings
from wds_load.sampling.position import Edition, Position, StateFormat, fold, order_identity, unfold

# The samples whose costs stand for a `balance` function in a state.
_COSTS_COMPARED = 1 << 14
_ADDED_KEYS = ("balance", "global_batches", "shards", "era", "earlier", "since")


class History(NamedTuple):
    """What a loaded state says of earlier epochs: those from `since` on were of `edition`."""

    loaded: Position = Position()
    edition: Edition | None = None
    since: int = 0

    @property
    def first_present(self) -> int:
        """The first epoch that is known to be of the present samples and order."""
        return self.loaded.epoch + bool(self.loaded.edition) if self.edition else self.since

    def position_in(self, epoch: int) -> Position:
        """A position in that epoch as the run took it, or is going to."""
        if epoch < self.since:
            raise UsageError(
                f"epoch {epoch} came before an append or a change of the order, and the loaded "
                f"state knows only the epochs from {self.since} on: load a state that was saved "
                f"in epoch {epoch}"
            )
        if epoch == self.loaded.epoch:
            return self.loaded
        return Position(epoch, edition=self.edition if epoch < self.loaded.epoch else None)

    def since_for(self, position: Position) -> int:
        """The first of the epochs up to that position's which were all of its edition."""
        if position.edition == self.edition:
            return min(position.epoch, self.since)
        return position.epoch if position.edition else min(position.epoch, self.first_present)


class Epochs:
    def __init__(
        self,
        selection: Selection,
        settings: OrderSettings,
        world_size: int,
        accumulate: int,
        tail: str,
        cost: CostFunction | None,
    ) -> None:
        self._shape, self._cost = (world_size, accumulate, tail), cost
        self.present = Sampler(selection, settings, *self._shape, cost)
        self.states = self._states_of(selection, settings, selection.catalog.extent)
        self._editions: dict[Edition | None, tuple[Sampler, StateFormat]] = {
            None: (self.present, self.states)
        }

    def sampler(self, position: Position) -> Sampler:
        return self._edition(position.edition)[0]

    def is_end(self, position: Position) -> bool:
        return position.begun and position.steps >= self.sampler(position).steps(position)

    def is_resized(self, position: Position) -> bool:
        """Whether some of its epoch's steps were taken on another world size or accumulation."""
        sampler = self.sampler(position)
        return (
            bool(position.past) or position.earlier + sampler.steps(position) != sampler.epoch_steps
        )

    def changes_length(self, position: Position) -> bool:
        """Whether its epoch may have another number of steps than the next ones."""
        usual = self.sampler(position).epoch_steps == self.present.epoch_steps
        return self.is_resized(position) or not usual

    def save(self, position: Position, history: History) -> dict[str, Any]:
        sampler, states = self._edition(position.edition)
        # Those updates do not depend on the world size, so no era is ever divided anew.
        if not sampler.settings.global_batches:
            position = sampler.in_its_era(position)
        extent = position.edition.extent if position.edition else sampler.selection.catalog.extent
        added = {"shards": list(extent), "since": history.since_for(position)}
        return fold(states.save(position) | added, _ADDED_KEYS)

    def load(self, state: Mapping[str, Any]) -> History:
        edition = self._edition_of(state := unfold(state))
        position = self._position_of(state, edition)
        return History(position, edition, whole_number("the saved since", state.get("since", 0), 0))

    def _position_of(self, state: Mapping[str, Any], edition: Edition | None) -> Position:
        if edition is None:
            return self.states.load(state)
        states = self._states_of(*self._as_of(edition), edition.extent)
        # The state of quite another dataset is refused with the present values.
        if edition.version == PLAN_VERSION and state.get("dataset") != states.identity["dataset"]:
            states = self.states
        position = states.load(state)
        # Workers' states must agree, and the first worker's may count no step.
        if edition.version == PLAN_VERSION and not (position.begun or "worker" in state):
            return position
        return position._replace(edition=edition)

    def _edition_of(self, state: Mapping[str, Any]) -> Edition | None:
        """`None` for the present one, and for a state that `StateFormat` is going to refuse."""
        catalog = self.present.selection.catalog
        if not isinstance(state, Mapping) or state.get("plan") not in range(1, PLAN_VERSION + 1):
            return None
        # The first release saved no extent. Its datasets had one piece, which appends keep.
        extent = state.get("shards", [manifest.index[0].shards for _, manifest in catalog.datasets])
        if not isinstance(extent, list) or [*map(type, extent)] != [int] * len(catalog.extent):
            return None
        edition = Edition(state["plan"], tuple(extent))
        selection, _ = self._as_of(edition)
        if not len(selection) or (edition.version, len(selection)) == (
            PLAN_VERSION,
            len(self.present.selection),
        ):
            return None
        return edition

    def _as_of(self, edition: Edition) -> tuple[Selection, OrderSettings]:
        selection, settings = self.present.selection, self.present.settings
        shards = selection.catalog.shards_within(edition.extent)
        return selection.within(shards), settings.in_version(edition.version)

    def _edition(self, edition: Edition | None) -> tuple[Sampler, StateFormat]:
        if edition and edition not in self._editions:
            selection, settings = self._as_of(edition)
            sampler = Sampler(selection, settings, *self._shape, self._cost)
            self._editions[edition] = sampler, self._states_of(selection, settings, edition.extent)
        return self._editions[edition]

    def _states_of(
        self, selection: Selection, settings: OrderSettings, extent: tuple[int, ...]
    ) -> StateFormat:
        """With all that decides the order. Another value for any makes a state meaningless."""
        catalog, (world_size, accumulate, tail) = selection.catalog, self._shape
        splits, tasks = (
            ", ".join(catalog.names(k, selection.sizes > 0)) for k in ("split", "task")
        )
        identity = {
            **(_samples(selection) if settings.version > 1 else _samples_1(selection, extent)),
            # These two only make a refusal readable, so one may be cut: `samples` decides.
            "split": splits,
            "tasks": tasks.encode()[:80].decode(errors="ignore"),
            **order_identity(settings),
            "tail": tail,
        }
        if self._cost and settings.balance:
            rows = selection.rows_at(np.arange(min(len(selection), _COSTS_COMPARED)))
            identity["balance"] = f"costs {_digest(costs_of(catalog, rows, self._cost).data)}"
        return StateFormat(world_size, accumulate, identity)


def _samples(selection: Selection) -> dict[str, str]:
    return {"dataset": selection.fingerprint, "samples": selection.digest}


def _samples_1(selection: Selection, extent: tuple[int, ...]) -> dict[str, str]:
    """Version 1 named every shard, and the rows as they were numbered then."""
    catalog = selection.catalog
    shards = catalog.shards_within(extent)
    added = np.cumsum(np.diff(catalog.shard_starts) * ~shards)
    rows = selection.rows - np.repeat(added, selection.sizes)
    return {
        "dataset": catalog.fingerprint_of(shards),
        "samples": f"{len(rows)}:{_digest(rows.data)}",
    }


def _digest(data: memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
