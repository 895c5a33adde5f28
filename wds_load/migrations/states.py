"""Loader and mixture states of earlier releases, and the order that version 0.1 shuffled by.

`torch.distributed.checkpoint` loads exactly the keys that a new loader's state has. It would refuse
an older checkpoint for lacking one. So every state keeps the keys of version 0.1, and all that was
added since is JSON text under the key `plan`.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator

from wds_load.errors import DatasetError, StateError
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.selection import Selection
from wds_load.sampling.batching import BatchList
from wds_load.sampling.ranks import read_segments
from wds_load.sampling.shuffle import OrderSettings, Planner, ShuffleRule
from wds_load.sampling.source import Source, may_be_estimated

if TYPE_CHECKING:
    from wds_load.sampling.keys import MixtureDatasets

#: A mixture's settings that the fingerprint in a state of version 0.2 does not cover.
LATER_SETTINGS = ("same_grid", "fill", "text_dropout", "image_dropout")
_LOADER_KEYS_ADDED = (
    *("balance", "global_batches", "shards", "era", "earlier", "since"),
    *("same_grid", "checked"),
)
_MIXTURE_KEYS_ADDED = (
    *("weights", "weigh", "max_epochs", "balance", "global_batches"),
    *("first_caption", "stamp", "standing", "weighed", *LATER_SETTINGS),
)


@dataclass(frozen=True)
class FirstRule(ShuffleRule):
    """The order of version 0.1: a fixed number of sequences, each going on through its shards."""

    version: int = 1
    stride_batches: int | None = None
    partitioned: bool = False

    def applied_to(self, settings: OrderSettings) -> OrderSettings:
        blocks = settings.blocks or 16
        return replace(
            settings, blocks=blocks, balance=False, global_batches=None, cost=None, rule=self
        )

    def cut_ring(self, ring: Ints, blocks: int, buffers: int, rng: Generator) -> list[Ints]:
        return np.array_split(ring, blocks)


@dataclass(frozen=True)
class WideningRule(ShuffleRule):
    """Version 0.2's order where it estimated too few batches: it let them pass the budget.

    Elsewhere that order is today's, whose number it had. So a state is given this one as it loads.
    """

    version: int = -2
    checks_estimates: bool = False

    def overfull(self, planner: Planner, epoch: int, needed: int) -> BatchList:
        limits = planner.settings.limits
        budget = limits.token_budget or 0
        while needed > planner.count:
            budget = math.ceil(budget * (needed / planner.count) * 1.01)
            batches = planner.shuffled(epoch, 0, replace(limits, token_budget=budget))
            needed = len(batches)
        return batches


EARLIER_RULES = [FirstRule(), WideningRule()]


def in_checkpoint_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """A state's values under the keys of version 0.1."""
    state = dict(values)
    is_mixture = "standing" in state
    added = _MIXTURE_KEYS_ADDED if is_mixture else _LOADER_KEYS_ADDED
    inner = {name: state.pop(name, None) for name in ("plan", *added)}
    state["plan"] = json.dumps({name: value for name, value in inner.items() if value})
    if is_mixture:
        # Nothing reads these, unless a checkpoint of version 0.1 has loaded its own into them.
        keys = {key: own for key, own in values["standing"]["keys"].items() if "removed" not in own}
        weights = values["weights"] if isinstance(values["weights"], Mapping) else {}
        state["weights"] = {key: weights.get(key, 0) for key in keys}
        state["datasets"] = {key: own["samples"] for key, own in keys.items()}
        state |= {"epoch": 0, "taken": ""}
    return state


def flattened(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `in_checkpoint_keys`."""
    text = saved.get("plan")
    try:
        return {**saved, **json.loads(text)} if isinstance(text, str) else dict(saved)
    except (ValueError, TypeError, RecursionError):
        raise StateError(f"the saved state is damaged: plan is {text!r:.200}") from None


def upgrade_loader_state(saved: Mapping[str, Any], selection: Selection) -> dict[str, Any]:
    state = flattened(saved)
    if state.get("plan") == 2 and not state.get("checked") and may_be_estimated(selection):
        state["plan"] = WideningRule.version
    if state.get("plan") != 1:
        return state
    catalog = selection.catalog
    counts = state.setdefault("shards", _first_shard_counts(catalog))
    if not isinstance(counts, list) or [*map(type, counts)] != [int] * len(catalog.datasets):
        return state
    # Version 0.1 named every shard, and the rows as they were numbered then.
    then = selection.within(catalog.shards_within(counts))
    dataset, rows = _first_names(catalog, then.rows, counts)
    if state.get("dataset") == dataset:
        state["dataset"] = then.fingerprint
        if state.get("samples") == f"{len(then)}:{rows}":
            state["samples"] = then.digest
    return state


def upgrade_mixture_state(saved: Mapping[str, Any], datasets: "MixtureDatasets") -> dict[str, Any]:
    """Version 0.1 saved only the steps taken, so each key is led through them to its position."""
    from wds_load.sampling.keys import share_buffer, snapshot_of
    from wds_load.sampling.schedule import KeyPosition
    from wds_load.sampling.weights import Interleaver, random_offsets

    state = flattened(saved)
    if "standing" in state or state.get("plan") != 1 or "weights" not in state:
        return state
    sources = share_buffer(_first_sources(state, datasets))
    snapshots = {key: snapshot_of(source) for key, source in sources.items()}
    positions = {key: KeyPosition(snapshot, snapshot) for key, snapshot in snapshots.items()}
    interleaver = Interleaver(state["weights"], random_offsets(sources, state.get("seed")))
    world_size = accumulate = 1
    slots = micro_steps = 0
    for new_world_size, new_accumulate, steps in read_segments(state.get("taken")):
        before = interleaver.counts(slots)
        slots += steps
        for key, count in interleaver.counts(slots).items():
            position = positions[key].cut_anew(new_world_size)
            positions[key] = position.after_slots(count - before[key], new_world_size)
        micro_steps = -(-micro_steps // accumulate) * new_accumulate + steps
        world_size, accumulate = new_world_size, new_accumulate

    keys = {}
    for key, position in positions.items():
        snapshot = position.snapshot
        keys[key] = {
            "samples": snapshot.samples,
            "extent": list(snapshot.shard_counts),
            "plan": 1,
            "pool_bytes": snapshot.buffer_bytes,
            "batches": snapshot.batch_counts[0],
            "epoch": position.epoch,
            "taken": " ".join(f"{max(1, width)}:{dealt}" for width, dealt in position.segments),
            "turns": position.slots,
        }
    state["standing"] = {
        "world_size": world_size,
        "accumulate": accumulate,
        "step": micro_steps // accumulate,
        "micro_step": micro_steps % accumulate,
        "offsets": " ".join(f"{offset:x}" for offset in interleaver.offsets(slots)),
        "keys": keys,
    }
    return state


def worker_mark(saved: Mapping[str, Any], worker: int) -> Any:
    """The `worker` entry of a state that a DataLoader worker loads: see `frameworks.workers`.

    Up to version 0.2, each worker saved its own next step. The earliest of those is the rank's.
    """
    mark = saved.get("worker")
    if mark is None:
        return [-(1 << 63), 0, 0]
    if not isinstance(mark, str):
        return mark
    state = flattened(saved)
    steps = state.get("earlier", 0) + sum(
        steps for _, _, steps in read_segments(state.get("taken"))
    )
    return [-1 - state.get("epoch", 0), -steps, worker]


def _first_sources(state: Mapping[str, Any], datasets: "MixtureDatasets") -> dict[str, Source]:
    """The sources that a mixture's state of version 0.1 was saved with."""
    names, weights = state.get("datasets"), state["weights"]
    shares = list(weights.values()) if isinstance(weights, Mapping) else []
    are_shares = all(isinstance(share, Real) and 0 < float(share) <= 1 for share in shares)
    # A distributed checkpoint loads only the keys that today's mixture has too.
    is_whole = are_shares and abs(sum(shares) - 1) < 1e-9
    if not (is_whole and isinstance(names, Mapping) and names.keys() == weights.keys()):
        raise StateError(f"the saved state is damaged or lacks keys: it has {weights} of {names}")
    try:
        datasets.check(names)
    except DatasetError as error:
        raise StateError(
            "the saved state is of an earlier release, and needs the sources of all its keys "
            f"this once, even of those that now have no weight: {error}"
        ) from None
    sources = {}
    for key, source in datasets.sources(names).items():
        catalog = source.selection.catalog
        has_grown = not str(names[key]).startswith(catalog.fingerprint)
        counts = _first_shard_counts(catalog) if has_grown else list(source.shard_counts)
        sources[key] = source.as_of(counts, FirstRule().applied_to(source.settings))
        name = ":".join(_first_names(catalog, sources[key].partition(0).rows, counts))
        if name != names[key]:
            raise StateError(
                f"the saved state is of another dataset: what {key!r} takes from its datasets was "
                f"{names[key]!r} and is now {name!r}, and no append explains that. Use the saved "
                "dataset and split."
            )
    return sources


def _first_shard_counts(catalog: Catalog) -> list[int]:
    """A dataset of version 0.1 had one index chunk, and an append adds others."""
    return [manifest.index[0].shards for _, manifest in catalog.datasets]


def _first_names(catalog: Catalog, rows: Ints, shard_counts: list[int]) -> tuple[str, str]:
    """Version 0.1's hashes of the datasets at that size, and of those rows' numbers then."""
    shards = catalog.shards_within(shard_counts)
    appended_before = np.cumsum(np.where(shards, 0, np.diff(catalog.shard_starts)))
    rows_then = rows - appended_before[catalog.shard_of(rows)]
    return catalog.fingerprint_of(shards), hashlib.sha256(rows_then.data).hexdigest()[:12]
