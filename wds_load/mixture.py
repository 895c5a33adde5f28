"""`Mixture`: one rank's stream of batches from several sources and views."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.batch.batch import Batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.frameworks.distributed import Rank
from wds_load.frameworks.wrappers import refuse_workers, refuse_wrappers
from wds_load.index.selection import Names
from wds_load.reading.meter import Meter
from wds_load.reading.mixture.feed import Feed
from wds_load.reading.mixture.mixing import Mixing
from wds_load.reading.mixture.streams import first_batches, rank_batches, sample_ids
from wds_load.reading.mixture.supply import Supply
from wds_load.reading.prefetch import check_transform, stream
from wds_load.reading.ranges import reader_threads
from wds_load.sampling.epoch import DEFAULT_POOL_BYTES, CostFunction, OrderSettings
from wds_load.sampling.limits import Limits
from wds_load.sampling.mixture.course import Shape
from wds_load.sampling.mixture.stages import shares_at, stages
from wds_load.sampling.mixture.weights import Shares, Weights, normalised
from wds_load.sampling.ranks import accumulation
from wds_load.storage import Transfers
from wds_load.terminal import table
from wds_load.views.keys import find_keys
from wds_load.views.view import ViewSettings
from wds_load.views.wordings import Wordings

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class _Position(NamedTuple):
    mixing: Mixing
    micro_steps: int


class Mixture(IterableDataset[Batch]):
    """Each batch is of one key of `weights`: a source (`"cot"`) or a view of one (`"photos/t2i"`).

    A key's weight is its share of the batches, or with `weigh="tokens"` of the tokens. `weights`
    may also map steps to weights. A `step` is one update. The stream ends only when `max_epochs`
    has retired every key, and each iteration goes on from the last batch: see `docs/mixtures.md`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]],
        *,
        ramp: bool = False,
        weigh: str = "batches",
        max_epochs: int | Mapping[str, int] | None = None,
        reweight: bool = False,
        token_budget: int | None = None,
        batch_size: int | None = None,
        pack: bool = False,
        buckets: bool | Sequence[int] = False,
        balance: bool | CostFunction | None = None,
        seed: int = 0,
        start_step: int = 0,
        accumulate: int = 1,
        global_batches: int | None = None,
        split: Names = "train",
        caption_dropout: float = 0.1,
        window: int | None = None,
        wordings: Mapping[str, Wordings] | None = None,
        first_caption: bool = False,
        lanes: int | None = None,
        pool_bytes: int = DEFAULT_POOL_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: "DeviceMesh | None" = None,
        transform: Callable[[Batch], Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._rank, self._transform = Rank(rank, world_size, mesh), check_transform(transform)
        self.rank, self.world_size = self._rank.found
        self.accumulate = accumulation(accumulate, global_batches, self.world_size)
        micro_steps = whole_number("start_step", start_step, 0) * self.accumulate
        limits = Limits.of(batch_size, token_budget, pack, buckets)
        viewing = ViewSettings.of(
            window, caption_dropout, wordings, limits.token_budget, first_caption
        )
        order = OrderSettings.of(limits, seed, True, lanes, pool_bytes, balance, global_batches)
        checked = Weights.of(weights, ramp, weigh, max_epochs)
        if not isinstance(sources, Mapping):
            raise UsageError("sources maps names to datasets, as in {'cot': 's3://bucket/cot'}")
        datasets = {n: Dataset(s, storage_options=storage_options) for n, s in sources.items()}
        opened = {name: (data.catalog, data.rows) for name, data in datasets.items()}
        damage = {name: data.damage for name, data in datasets.items()}
        keys = find_keys(opened, list(checked.named), split := _listed(split))
        supply = Supply(
            opened, damage, keys, split, viewing, balance if callable(balance) else None
        )
        shape = Shape(self.world_size, self.accumulate, order.global_batches)
        # As the arguments give it. A loaded state makes another from this one.
        self._fresh = Mixing(supply, checked, order, shape, supply.feeds(checked.keys, order))
        self._position = _Position(self._fresh, micro_steps)
        self._catalogs = [feed.catalog for feed in self._fresh.feeds.values()]
        self._meter, self._reweight = Meter(self._catalogs), bool(reweight)
        _warn_of_long_examples(self._fresh.feeds, limits.token_budget)

    def __iter__(self) -> Generator[Batch, None, None]:
        refuse_wrappers(self)
        refuse_workers(self)
        return self._follow()

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank. It counts the batches that were handed out.

        Where something reads ahead of the training loop, pass the last batch trained on.
        """
        mixing, micro_steps = self._position
        return mixing.save(micro_steps) if after is None else mixing.save_after(after)

    def load_state_dict(self, state: Mapping[str, Any], *, reweight: bool = False) -> None:
        """Go on with the next batch, on this or any other world size and accumulation.

        With `reweight` the state may be of other weights and keys. Each key goes on where it stood.
        """
        self._position = _Position(*self._fresh.load(state, reweight or self._reweight))

    def samples_at(self, step: int) -> dict[str, list[str]]:
        """For each key in that update, the ids of its samples on all ranks, from the index."""
        return sample_ids(self._position.mixing, whole_number("step", step, 0))

    def stats(self) -> dict[str, float]:
        """Plain numbers to log, as a `Loader` gives them."""
        return self._meter.stats()

    def fixed_batches(self, count: int, *, split: Names = "validation") -> dict[str, list[Batch]]:
        """For each key, this rank's `count` held-out batches, or fewer if the split runs out.

        They do not depend on the seed, the weights or the step. No caption is dropped, and no
        transform is applied.
        """
        count, mixing = whole_number("count", count), self._fresh
        viewing = replace(mixing.supply.viewing, caption_dropout=0.0)
        supply = replace(mixing.supply, split=(split := _listed(split)), viewing=viewing, cost=None)
        # Always the first order, so that a held-out loss compares with those of earlier releases.
        order = OrderSettings(mixing.order.limits).in_version(1)
        feeds = {stock.key: Feed(stock, order) for stock in supply.stocks(mixing.feeds)}
        if missing := [key for key in mixing.feeds if key not in feeds]:
            message = (
                f"there is nothing in the split {split!r} for {', '.join(missing)}: build with "
                "--validation-fraction, and give the mixture sources that keep that split"
            )
            if not feeds:
                raise DatasetError(message)
            warnings.warn(message, stacklevel=2)
        with reader_threads(self._catalogs) as readers:
            place = self.rank, self.world_size
            return {key: first_batches(feed, count, *place, readers) for key, feed in feeds.items()}

    def token_shares(self, step: int | None = None) -> dict[str, float]:
        """Each key's share of all tokens, padding aside, at that step or at the next."""
        mixing, micro_steps = self._position
        step = micro_steps // self.accumulate if step is None else whole_number("step", step, 0)
        return self._in_tokens(shares_at(mixing.course, step))

    def report(self) -> str:
        """For each stage, a table of the keys' shares, examples, and steps until they repeat."""
        mixing, parts = self._position.mixing, []
        found = list(stages(mixing.course))
        for heading, shares in found:
            tokens = self._in_tokens(shares)
            rows = [["key", "batches", "tokens", "examples", "steps an epoch"]] if shares else []
            for key, share in shares.items():
                feed = mixing.feeds[key]
                steps = feed.planner.count / (share * self.world_size * self.accumulate)
                cells = (
                    f"{share:.1%}",
                    f"{tokens[key]:.1%}",
                    f"{len(feed.items):,}",
                    f"{steps:,.1f}",
                )
                rows.append([key, *cells])
            parts.append("\n".join([*([heading] if len(found) > 1 else []), *table(rows)]))
        return "\n\n".join(parts)

    def _in_tokens(self, shares: Shares) -> Shares:
        mixing = self._position.mixing
        return normalised({key: share * mixing.batch_tokens(key) for key, share in shares.items()})

    def _follow(self) -> Generator[Batch, None, None]:
        """Yield batches, reopening the stream if a state or another iterator moves the position."""
        self._rank.check()
        while True:
            position = self._position
            open_at = partial(self._batches, position)
            opened = stream(self._catalogs, open_at, Batch.prepare, self._transform, self._meter)
            with closing(opened) as batches:
                for batch in batches:
                    position = self._position = _Position(position.mixing, position.micro_steps + 1)
                    yield batch
                    if self._position is not position:
                        break
                else:
                    return

    def _batches(self, start: _Position, skipped: int, readers: Transfers) -> Iterator[Batch]:
        return rank_batches(start.mixing, self.rank, start.micro_steps + skipped, readers)


def _listed(split: Names) -> Names:
    """The splits in a form that can be read twice, as an iterator of names cannot."""
    return split if split is None or isinstance(split, str) else list(split)


def _warn_of_long_examples(feeds: Mapping[str, Feed], budget: int | None) -> None:
    for key, feed in feeds.items():
        lengths = feed.items.lengths * feed.items.sides
        if budget and (over := np.count_nonzero(lengths > budget)):
            warnings.warn(
                f"{over} examples of {key} may be longer than token_budget={budget}, with up "
                f"to {lengths.max()} tokens: each will be a batch of its own",
                stacklevel=3,
            )
