"""`Loader`: one rank's batches, an epoch at a time."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.batch.batch import Batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError, UsageError
from wds_load.frameworks.distributed import Rank
from wds_load.frameworks.workers import WorkerCursor
from wds_load.frameworks.wrappers import refuse_resize_by_lightning, refuse_wrappers
from wds_load.index.items import items_of
from wds_load.index.selection import Names
from wds_load.index.subset import Subset
from wds_load.order.epoch import DEFAULT_LANES, DEFAULT_POOL_BYTES, OrderSettings, Planner
from wds_load.order.limits import Limits, whole_number
from wds_load.order.position import Position, StateFormat, epoch_number, order_identity
from wds_load.order.ranks import TAILS
from wds_load.order.sampler import Sampler
from wds_load.read.batches import stored_batches
from wds_load.read.fetch import fetch_pools
from wds_load.read.stream import check_transform, stream
from wds_load.storage import Transfers


class Loader(IterableDataset[Batch]):
    """Every rank takes the same number of steps, and together they see every sample once.

    Each iteration is the next epoch, unless `set_epoch` or `load_state_dict` has said otherwise.
    The order is a pure function of the dataset and these arguments: see `docs/loading.md`.
    """

    def __init__(
        self,
        source: Source,
        *,
        split: Names = "train",
        tasks: Names = None,
        subset: Subset | None = None,
        limit: Mapping[str, int] | None = None,
        batch_size: int | None = None,
        token_budget: int | None = None,
        pack: bool = False,
        buckets: bool | Sequence[int] = False,
        seed: int = 0,
        shuffle: bool = True,
        tail: str = "even",
        lanes: int = DEFAULT_LANES,
        pool_bytes: int = DEFAULT_POOL_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        max_sequence_tokens: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if tail not in TAILS:
            raise UsageError(f"tail is {tail!r}: choose from {', '.join(TAILS)}")
        self._rank = Rank(rank, world_size)
        self.rank, self.world_size = self._rank.found
        self.accumulate, self.tail = whole_number("accumulate", accumulate), tail
        self._transform = check_transform(transform)
        limits = Limits.of(batch_size, token_budget, pack, buckets)
        settings = OrderSettings.of(limits, seed, shuffle, lanes, pool_bytes)
        #: The samples that it loads.
        self.source = Dataset(
            source,
            split=split,
            tasks=tasks,
            subset=subset,
            limit=limit,
            storage_options=storage_options,
        )
        self._planner = Planner(items_of(self.source.catalog, self.source.rows), settings)
        if max_sequence_tokens is not None:
            self._refuse_longer(whole_number("max_sequence_tokens", max_sequence_tokens))
        if tail == "drop" and self._planner.count < self.world_size * self.accumulate:
            raise DatasetError(
                f'tail="drop" would drop every batch: an epoch has {self._planner.count}, and one '
                f"update takes {self.world_size * self.accumulate} (world_size={self.world_size}, "
                f'accumulate={self.accumulate}). Use tail="even", or smaller batches.'
            )
        self._states = StateFormat(self.world_size, self.accumulate, self._describe())
        self._sampler = Sampler(self._planner, self.world_size, self.accumulate, tail)
        shape = f"world_size={self.world_size} and accumulate={self.accumulate}"
        self._cursor = WorkerCursor(self._sampler, shape)

    def __len__(self) -> int:
        """The steps of a whole epoch on any rank, counting those taken before a resume."""
        current = self._cursor.current
        return current.steps_before + self._sampler.steps(current)

    @property
    def epoch_steps(self) -> int:
        """The length of every epoch but one that was resumed on another world size."""
        return self._sampler.epoch_steps

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, after its last batch, the next."""
        return self._cursor.current.epoch

    @property
    def position(self) -> Position:
        """The place that `state_dict` saves."""
        return self._cursor.position

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """For Lightning, which restores no state at an epoch's end and tells only a sampler."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._cursor.suggest))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A place in it that was just restored is kept."""
        refuse_wrappers(self)
        self._cursor.choose(epoch_number("epoch", epoch))

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank. It counts the batches that were handed out.

        Where something reads ahead of the training loop, pass the last batch trained on.
        """
        if after is not None:
            return self._states.save(self._states.position_after(after, "loader"))
        return self._states.save(self.position) | self._cursor.extra_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation.

        A loop that is running goes there too.
        """
        position = self._states.load(state)
        if position.past:
            refuse_resize_by_lightning()
        self._cursor.load(position, state)

    def __iter__(self) -> Iterator[Batch]:
        """Nothing is read before the first step: frameworks make iterators just to try them."""
        refuse_wrappers(self)
        return self._cursor.batches(self._stream)

    def _stream(self, start: Position, stride: int) -> Generator[Batch, None, None]:
        self._rank.check()
        batches = partial(self._batches, start, stride)
        return stream([self.source.catalog], batches, Batch.prepare, self._transform)

    def _batches(
        self, start: Position, stride: int, skipped: int, readers: Transfers
    ) -> Iterator[Batch]:
        """Every `stride`-th batch from `start` to the epoch's end, less the first `skipped`."""
        catalog, rows, accumulate = self.source.catalog, self.source.rows, self.accumulate
        division, first = self._sampler.division(start), start.steps + skipped * stride
        text, visual = (
            division.update_totals(catalog.counts.column(name, rows), accumulate).tolist()
            for name in ("text_targets", "visual_targets")
        )
        repeated, before = division.repeated[self.rank].tolist(), start.steps_before
        geometry = catalog.manifest.vision.geometry
        pools = division.batches.take(division.grid[self.rank, first::stride]).pools(rows)
        fetches = fetch_pools(catalog, pools, readers)
        batches = chain.from_iterable(stored_batches(fetch, self._planner) for _, fetch in fetches)
        for step, batch in zip(range(first, division.steps, stride), batches, strict=True):
            update, batch.micro_step = divmod(step, accumulate)
            batch.epoch, batch.step, batch.repeated = start.epoch, before + step, repeated[step]
            batch.update_text_targets, batch.update_visual_targets = text[update], visual[update]
            batch.geometry = geometry
            batch.origin = self._states, start, step + 1 - start.steps
            yield batch

    def _refuse_longer(self, limit: int) -> None:
        lengths = self._planner.items.lengths
        if len(over := np.flatnonzero(lengths > limit)):
            ids = self.source.catalog.keys.sample_ids(self.source.rows[over[:5]])
            raise DatasetError(
                f"{len(over)} samples are longer than max_sequence_tokens={limit}, such as "
                + ", ".join(f"{i} ({n} tokens)" for i, n in zip(ids, lengths[over], strict=False))
                + ": raise the limit, or build with a lower --max-sequence-length"
            )

    def _describe(self) -> dict[str, Any]:
        """All that decides the order. Another value for any of these makes a state meaningless."""
        catalog, rows = self.source.catalog, self.source.rows
        filled = np.diff(np.searchsorted(rows, catalog.shard_starts))
        shards = [catalog.shards[number] for number in np.flatnonzero(filled)]
        tasks = ", ".join(sorted({shard.task for shard in shards}))
        return {
            "dataset": catalog.fingerprint,
            # These two only make a refusal readable, so one may be cut: `samples` decides.
            "split": ", ".join(sorted({shard.split for shard in shards})),
            "tasks": tasks.encode()[:80].decode(errors="ignore"),
            "samples": f"{len(rows)}:{hashlib.sha256(rows.data).hexdigest()[:12]}",
            **order_identity(self._planner.settings),
            "tail": self.tail,
        }
