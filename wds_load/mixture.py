"""`Mixture`: one rank's endless stream of batches from several sources and views."""

import hashlib
import json
import warnings
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from wds_load.batch.batch import Batch
from wds_load.batch.collation import shape_batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.frameworks.wrappers import refuse_wrappers
from wds_load.index.selection import Names
from wds_load.order.epoch import DEFAULT_LANES, DEFAULT_POOL_BYTES, OrderSettings
from wds_load.order.limits import Limits, whole_number
from wds_load.order.mixture import Schedule, share_out
from wds_load.order.position import Position, load_position, order_identity, save_position
from wds_load.order.ranks import Stint, divide
from wds_load.read.world import check_rank, find_rank
from wds_load.terminal import table
from wds_load.views.feed import Feed, items_for
from wds_load.views.keys import Opened, find_keys, shares_of
from wds_load.views.view import ViewSettings


class Mixture(IterableDataset[Batch]):
    """Each batch is of one key of `weights`, and all ranks have the same key at a micro-step.

    A key is a source (`"cot"`) or a source and a view (`"photos/t2i"`), and its weight is its share
    of the batches. A `step` is one update, of `accumulate` batches. The stream never ends, and each
    iteration goes on from the last batch handed out: see `docs/mixtures.md`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        weights: Mapping[str, float],
        *,
        token_budget: int | None = None,
        batch_size: int | None = None,
        pack: bool = False,
        buckets: bool | Sequence[int] = False,
        seed: int = 0,
        start_step: int = 0,
        accumulate: int = 1,
        split: Names = "train",
        caption_dropout: float = 0.1,
        window: int | None = None,
        wordings: Mapping[str, Sequence[str]] | None = None,
        lanes: int = DEFAULT_LANES,
        pool_bytes: int = DEFAULT_POOL_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.rank, self.world_size = find_rank(rank, world_size)
        self._asked = rank, world_size
        self.accumulate = whole_number("accumulate", accumulate)
        self._position = Position(steps=whole_number("start_step", start_step, 0) * self.accumulate)
        self._limits = Limits.of(batch_size, token_budget, pack, buckets)
        self._viewing = ViewSettings.of(
            window, caption_dropout, wordings, self._limits.token_budget
        )
        order = OrderSettings.of(self._limits, seed, True, lanes, pool_bytes)
        self._shares = shares_of(weights)
        if not isinstance(sources, Mapping):
            raise ValueError("sources maps names to datasets, as in {'cot': 's3://bucket/cot'}")
        datasets = {n: Dataset(s, storage_options=storage_options) for n, s in sources.items()}
        opened = {name: Opened(data._catalog, data._rows) for name, data in datasets.items()}
        split = split if split is None or isinstance(split, str) else list(split)
        self._keys = find_keys(opened, list(weights), split)
        self._schedule = Schedule(self._shares, order.seed)
        self._feeds = self._feed(split, self._viewing, order, share_pool=True)
        self._identity = self._describe(order)
        self._stamp = f"{self.world_size}x{self.accumulate} {self._identity}"
        self._warn_of_long_examples()

    def __iter__(self) -> Generator[Batch, None, None]:
        refuse_wrappers(self)
        if get_worker_info() is not None:
            raise ValueError(
                "a Mixture cannot run in a DataLoader's workers, which would each repeat its "
                "batches. It reads ahead on threads: iterate it directly, or pass num_workers=0"
            )
        return self._follow()

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank. It counts the batches that were handed out.

        Where something reads ahead of the training loop, pass the last batch trained on.
        """
        stamp, position = getattr(after, "_origin", (None, self._position))
        if after is not None and stamp != self._stamp:
            raise ValueError(f"after is {after!r}, which did not come from this mixture")
        return save_position(position, self.world_size, self.accumulate, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation."""
        self._position = load_position(state, self.world_size, self.accumulate, self._identity)

    def fixed_batches(self, count: int, *, split: Names = "validation") -> dict[str, list[Batch]]:
        """For each key, this rank's `count` held-out batches, or fewer if the split runs out.

        They do not depend on the seed, the weights or the step, and no caption is dropped.
        """
        wanted = whole_number("count", count) * self.world_size
        split = split if split is None or isinstance(split, str) else list(split)
        viewing = replace(self._viewing, caption_dropout=0.0)
        feeds = self._feed(split, viewing, OrderSettings(self._limits), share_pool=False)
        if missing := [key for key in self._shares if key not in feeds]:
            message = (
                f"there is nothing in the split {split!r} for {', '.join(missing)}: build with "
                "--validation-fraction, and give the mixture sources that keep that split"
            )
            if not feeds:
                raise DatasetError(message)
            warnings.warn(message, stacklevel=2)
        fixed: dict[str, list[Batch]] = {key: [] for key in feeds}
        for key, feed in feeds.items():
            batches = feed.planner.epoch(0)
            first = batches.take(np.arange(min(wanted, len(batches))))
            division = divide(first, self.world_size, 1, "even", key)
            mine = division.batches.take(division.grid[self.rank])
            for step, (_, samples) in enumerate(feed.stream([(0, mine)])):
                batch = self._batch(key, samples)
                batch.repeated = bool(division.repeated[self.rank, step])
                fixed[key].append(batch)
        return fixed

    def token_shares(self) -> dict[str, float]:
        """The share of all tokens, padding aside, that follows from each key's share of batches."""
        tokens = {k: self._shares[k] * feed.tokens_per_batch() for k, feed in self._feeds.items()}
        return {key: count / sum(tokens.values()) for key, count in tokens.items()}

    def report(self) -> str:
        """A table of each key's shares, its examples, and the steps after which it repeats."""
        tokens = self.token_shares()
        rows = [["key", "batches", "tokens", "examples", "steps an epoch"]]
        for key, feed in self._feeds.items():
            share, examples = self._shares[key], len(feed.examples.rows)
            steps = feed.planner.count / (share * self.world_size * self.accumulate)
            rows.append(
                [key, f"{share:.1%}", f"{tokens[key]:.1%}", f"{examples:,}", f"{steps:,.1f}"]
            )
        return "\n".join(table(rows))

    def _follow(self) -> Generator[Batch, None, None]:
        """Enters anew when a loaded state or another iterator moves the position."""
        check_rank((self.rank, self.world_size), *self._asked)
        while True:
            position = self._position
            with closing(self._batches(position)) as batches:
                while self._position is position:
                    batch = next(batches)
                    position = self._position = replace(position, steps=position.steps + 1)
                    vars(batch)["_origin"] = self._stamp, position
                    yield batch

    def _batches(self, start: Position) -> Generator[Batch, None, None]:
        stints = (*start.past, Stint(self.world_size, self.accumulate, start.steps))
        taken, micro_steps = self._schedule.history(stints), start.steps_before + start.steps
        # An update that a change of world size cut short keeps its number.
        updates = sum(-(-stint.steps // stint.accumulate) for stint in start.past)
        done = updates * self.accumulate + start.steps
        with ExitStack() as stack:
            streams = {
                key: stack.enter_context(closing(feed.endless(taken[key], self.rank)))
                for key, feed in self._feeds.items()
            }
            while True:
                key = self._schedule.key_at(micro_steps)
                epoch, samples = next(streams[key])
                batch = self._batch(key, samples)
                batch.epoch, (batch.step, batch.micro_step) = epoch, divmod(done, self.accumulate)
                yield batch
                micro_steps, done = micro_steps + 1, done + 1

    def _batch(self, key: str, samples: Sequence[Sample]) -> Batch:
        batch = shape_batch(samples, self._limits)
        batch.key, batch.geometry = key, self._keys[key].source.catalog.manifest.vision.geometry
        return batch

    def _feed(
        self, split: Names, viewing: ViewSettings, order: OrderSettings, share_pool: bool
    ) -> dict[str, Feed]:
        """A feed for each key that has a weight, and examples in that split."""
        found = {
            key: (self._keys[key].source.catalog, examples)
            for key in self._shares
            if (examples := self._keys[key].examples(split, viewing))
        }
        items = {key: items_for(*found[key]) for key in found}
        needs = {key: int(items[key].sizes.sum()) for key in found}
        pools = share_out(order.pool_bytes, needs) if share_pool else {}
        orders = {key: replace(order, pool_bytes=size) for key, size in pools.items()}
        return {key: Feed(key, *found[key], items[key], orders.get(key, order)) for key in found}

    def _warn_of_long_examples(self) -> None:
        budget = self._limits.token_budget
        for key, feed in self._feeds.items():
            lengths = feed.planner.items.lengths * feed.planner.items.sides
            if budget and (over := np.count_nonzero(lengths > budget)):
                warnings.warn(
                    f"{over} examples of {key} may be longer than token_budget={budget}, with up "
                    f"to {lengths.max()} tokens: each will be a batch of its own",
                    stacklevel=3,
                )

    def _describe(self, order: OrderSettings) -> dict[str, Any]:
        """All that decides the batches. Another value for any makes a state meaningless."""

        def digest(data: bytes | memoryview) -> str:
            return hashlib.sha256(data).hexdigest()[:12]

        viewing = self._viewing
        return {
            "weights": self._shares.copy(),
            "datasets": {
                key: f"{feed.catalog.fingerprint}:{digest(feed.examples.rows.data)}"
                for key, feed in self._feeds.items()
            },
            **order_identity(order),
            "window": viewing.window,
            "caption_dropout": viewing.caption_dropout,
            "wordings": digest(json.dumps(viewing.wordings).encode()),
        }
