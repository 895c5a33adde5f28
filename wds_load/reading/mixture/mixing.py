"""A mixture's feeds and their course from some standing on, and saving and loading that."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wds_load.errors import StateError, UsageError
from wds_load.format import STATE_VERSION, check_version
from wds_load.format.lazy import cached_property
from wds_load.reading.mixture.feed import Feed
from wds_load.reading.mixture.supply import Supply
from wds_load.sampling.epoch import OrderSettings
from wds_load.sampling.mixture import state as states
from wds_load.sampling.mixture.course import Course, Shape, Standing
from wds_load.sampling.mixture.places import Edition, Place
from wds_load.sampling.mixture.schedule import drawn_offsets
from wds_load.sampling.mixture.weights import Weights
from wds_load.sampling.position import fold, order_identity, unfold


@dataclass(frozen=True, eq=False)
class Mixing:
    """All keys' feeds and their course, from `start` or else from step 0.

    `feeds` are today's. A key finishes the epoch that it is in at `start` on its `earlier` one.
    `weighed` has a state's tokens a batch, by a hash of the key and its edition: damage since then
    would move a new estimate, and with it the keys' order.
    """

    supply: Supply
    weights: Weights
    order: OrderSettings
    shape: Shape
    feeds: Mapping[str, Feed]
    start: Standing | None = None
    earlier: Mapping[str, Feed] = field(default_factory=dict)
    weighed: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def course(self) -> Course:
        offsets = drawn_offsets(self.weights.keys, self.order.seed)
        places = {key: Place(edition, edition) for key, edition in self._editions.items()}
        start = self.start or Standing(0, offsets, places)
        return Course(start, self.weights, self.shape, self._batch_tokens)

    def feed(self, key: str, place: Place) -> Feed:
        return self.feeds[key] if place.edition == place.later else self.earlier[key]

    def batch_tokens(self, key: str) -> float:
        """The mean tokens of that key's batches."""
        return self.weighed.get(self._name(key)) or self.feeds[key].batch_tokens

    @cached_property
    def stamp(self) -> str:
        """A hash of all but the standing that decides the batches."""
        given = self._settings, self.weights.describe(), self._editions, self._batch_tokens
        return _digest([*given, self.shape])

    def save(self, micro_steps: int) -> dict[str, Any]:
        weights, standing = self.weights.describe(), states.save(self.course, micro_steps)
        state = {**weights, **self._settings, "stamp": self.stamp, "standing": standing}
        state["weighed"] = {self._name(key): mean for key, mean in self._batch_tokens.items()}
        added = [*weights, "balance", "global_batches", "first_caption", "stamp", "standing"]
        # Nothing reads these. They make a distributed checkpoint of the first release load its own.
        datasets = {key: feed.samples for key, feed in self.feeds.items()}
        first = {key: self.weights.stages[0].get(key, 0) for key in self.feeds}
        unread = {"weights": first, "datasets": datasets, "epoch": 0, "taken": ""}
        return {"version": STATE_VERSION, **fold(state, [*added, "weighed"]), **unread}

    def save_after(self, batch: object) -> dict[str, Any]:
        stamp, start, micro_steps = getattr(batch, "origin", None) or (None, None, 0)
        if stamp != self.stamp:
            raise UsageError(f"after is {batch!r:.200}, which did not come from this mixture")
        return (self if start == self.start else replace(self, start=start)).save(micro_steps)

    def load(self, state: Mapping[str, Any], reweight: bool) -> tuple["Mixing", int]:
        """The mixing that goes on from that state, and its micro-steps so far."""
        if not isinstance(state, Mapping):
            raise StateError(f"a state is a mapping, not {type(state).__name__}")
        check_version(state.get("version"), STATE_VERSION, "the saved state")
        state = unfold(state)
        older = self.order.in_version(1) if state.get("plan") == 1 else self.order
        replace(self, order=older)._check(state, reweight)
        mixing = self if reweight or older == self.order else self._in_order(older)
        mixing = replace(mixing, weighed=states.weighed(state))
        if "standing" in state:
            saved = states.load(state["standing"], state.get("global_batches"))
        else:
            editions = self.supply.first_release(states.first_datasets(state), older)
            saved = states.load_phases(state, editions)
        earlier = {
            key: self.supply.earlier(feed, saved.places[key].edition, mixing.order)
            for key, feed in mixing.feeds.items()
            if key in saved.places
        }
        unchanged = state.get("stamp") == mixing.stamp
        start, micro_steps = states.go_on(
            saved, mixing._editions, self.shape, self.order.seed, unchanged
        )
        return replace(mixing, start=start, earlier=earlier), micro_steps

    def _in_order(self, older: OrderSettings) -> "Mixing":
        # Packing is balanced unless the user says otherwise, which the older order overrules.
        balance = self.supply.cost or (self.order.balance and not self.order.limits.pack)
        if balance or self.order.global_batches:
            raise StateError(
                "the saved state is in an earlier order, which has neither balance nor "
                "global_batches. Leave them out, or load it with reweight=True: each key then "
                "changes to today's order when its epoch ends."
            )
        return replace(self, order=older, feeds=self.supply.feeds(self.feeds, older))

    def _check(self, state: Mapping[str, Any], reweight: bool) -> None:
        def differing(values: Mapping[str, Any]) -> list[str]:
            changed = (name for name, value in values.items() if state.get(name) != value)
            return [
                f"{name} was {state.get(name)!r} and is now {values[name]!r}" for name in changed
            ]

        weights, settings = differing(self.weights.describe()), differing(self._settings)
        if settings:
            raise StateError(
                f"the saved state is of other settings: {'; '.join(weights + settings)}. "
                "Use the saved values, or start without the state."
            )
        if weights and not reweight:
            raise StateError(
                f"the saved state is of other weights: {'; '.join(weights)}. To go on with these, "
                "each key from where it stood, call load_state_dict(state, reweight=True)."
            )

    @cached_property
    def _editions(self) -> dict[str, Edition]:
        return {key: feed.edition for key, feed in self.feeds.items()}

    @cached_property
    def _batch_tokens(self) -> dict[str, float]:
        feeds = self.feeds if self.weights.weigh == "tokens" else {}
        return {key: self.batch_tokens(key) for key in feeds}

    def _name(self, key: str) -> str:
        return _digest([key, self._editions[key]])

    @property
    def _settings(self) -> dict[str, Any]:
        """The settings that a loaded state must have been saved with."""
        viewing = self.supply.viewing
        return {
            **order_identity(self.order),
            "window": viewing.window,
            "caption_dropout": viewing.caption_dropout,
            "wordings": _digest(viewing.wordings, sort_keys=False),
            "first_caption": viewing.first_caption or None,
        }


def _digest(value: object, sort_keys: bool = True) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()[:12]
