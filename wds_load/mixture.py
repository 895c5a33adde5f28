"""`Mixture`: one rank's endless stream of batches from several sources and views."""

import hashlib
import itertools
import json
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.batch.batch import Batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError, UsageError
from wds_load.frameworks.distributed import Rank
from wds_load.frameworks.wrappers import refuse_workers, refuse_wrappers
from wds_load.index.selection import Names
from wds_load.order.epoch import DEFAULT_LANES, DEFAULT_POOL_BYTES, OrderSettings
from wds_load.order.limits import Limits, whole_number
from wds_load.order.mixture import Schedule, share_out
from wds_load.order.position import Position, StateFormat, order_identity
from wds_load.order.ranks import Phase, divide
from wds_load.read.feed import Feed, items_for
from wds_load.read.ranges import reader_threads
from wds_load.read.stream import check_transform, stream
from wds_load.storage import Transfers
from wds_load.terminal import table
from wds_load.views.keys import find_keys, shares_of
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
        transform: Callable[[Batch], Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._rank, self._transform = Rank(rank, world_size), check_transform(transform)
        self.rank, self.world_size = self._rank.found
        self.accumulate = whole_number("accumulate", accumulate)
        self._position = Position(steps=whole_number("start_step", start_step, 0) * self.accumulate)
        self._limits = Limits.of(batch_size, token_budget, pack, buckets)
        self._viewing = ViewSettings.of(
            window, caption_dropout, wordings, self._limits.token_budget
        )
        order = OrderSettings.of(self._limits, seed, True, lanes, pool_bytes)
        self._shares = shares_of(weights)
        if not isinstance(sources, Mapping):
            raise UsageError("sources maps names to datasets, as in {'cot': 's3://bucket/cot'}")
        datasets = {n: Dataset(s, storage_options=storage_options) for n, s in sources.items()}
        opened = {name: (data.catalog, data.rows) for name, data in datasets.items()}
        split = split if split is None or isinstance(split, str) else list(split)
        self._keys = find_keys(opened, list(weights), split)
        self._schedule = Schedule(self._shares, order.seed)
        self._feeds = self._feed(split, self._viewing, order, share_pool=True)
        self._states = StateFormat(self.world_size, self.accumulate, self._describe(order))
        self._warn_of_long_examples()

    def __iter__(self) -> Generator[Batch, None, None]:
        refuse_wrappers(self)
        refuse_workers(self)
        return self._follow()

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank. It counts the batches that were handed out.

        Where something reads ahead of the training loop, pass the last batch trained on.
        """
        states = self._states
        return states.save(
            self._position if after is None else states.position_after(after, "mixture")
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation."""
        self._position = self._states.load(state)

    def fixed_batches(self, count: int, *, split: Names = "validation") -> dict[str, list[Batch]]:
        """For each key, this rank's `count` held-out batches, or fewer if the split runs out.

        They do not depend on the seed, the weights or the step. No caption is dropped, and no
        transform is applied.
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
        fixed: dict[str, list[Batch]] = {}
        with reader_threads(feed.catalog for feed in feeds.values()) as readers:
            for key, feed in feeds.items():
                batches = feed.planner.epoch(0)
                first = batches.take(np.arange(min(wanted, len(batches))))
                division = divide(first, self.world_size, 1, "even", key)
                mine = division.batches.take(division.grid[self.rank])
                fixed[key] = list(feed.batches([(0, mine)], 0, readers))
                for step, batch in enumerate(fixed[key]):
                    batch.epoch, batch.repeated = None, bool(division.repeated[self.rank, step])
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
        """The stream is opened again when a loaded state or another iterator moves the position."""
        self._rank.check()
        catalogs = [feed.catalog for feed in self._feeds.values()]
        while True:
            position = self._position
            open_at = partial(self._batches, position)
            with closing(stream(catalogs, open_at, Batch.prepare, self._transform)) as batches:
                while self._position is position:
                    batch = next(batches)
                    position = self._position = position.after(1)
                    yield batch

    def _batches(self, start: Position, skipped: int, readers: Transfers) -> Iterator[Batch]:
        first, before = start.steps + skipped, start.steps_before
        taken = self._schedule.history(
            (*start.past, Phase(self.world_size, self.accumulate, first))
        )
        feeds = {k: feed.endless(taken[k], self.rank, readers) for k, feed in self._feeds.items()}
        # An update that a change of world size cut short keeps its number.
        updates = sum(-(-phase.steps // phase.accumulate) for phase in start.past)
        for step in itertools.count(first):
            batch = next(feeds[self._schedule.key_at(before + step)])
            update, batch.micro_step = divmod(step, self.accumulate)
            batch.step = updates + update
            batch.origin = self._states, start, step + 1 - start.steps
            yield batch

    def _feed(
        self, split: Names, viewing: ViewSettings, order: OrderSettings, share_pool: bool
    ) -> dict[str, Feed]:
        """A feed for each key that has a weight, and examples in that split."""
        found = {
            key: (self._keys[key].catalog, examples)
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
