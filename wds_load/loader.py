"""`Loader`: one rank's batches, an epoch at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from wds_load.batch.batch import Batch, batches_of
from wds_load.batch.collation import shape_batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError
from wds_load.frameworks.fetchers import release_replaced_fetchers
from wds_load.frameworks.wrappers import refuse_resize_by_lightning, refuse_wrappers
from wds_load.index.selection import Names
from wds_load.index.subset import Subset
from wds_load.order.epoch import DEFAULT_LANES, DEFAULT_POOL_BYTES, OrderSettings, Planner
from wds_load.order.limits import Limits, whole_number
from wds_load.order.position import (
    Position,
    StateError,
    epoch_number,
    load_position,
    order_identity,
    save_position,
)
from wds_load.order.ranks import TAILS
from wds_load.read.cursor import Cursor, Run, Timetable
from wds_load.read.fetch import Fetch
from wds_load.read.schedule import items_of, windows_of
from wds_load.read.stream import read_batches
from wds_load.read.world import check_rank, find_rank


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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if tail not in TAILS:
            raise ValueError(f"tail is {tail!r}: choose from {', '.join(TAILS)}")
        self.rank, self.world_size = find_rank(rank, world_size)
        self._asked = rank, world_size
        self.accumulate, self._tail = whole_number("accumulate", accumulate), tail
        limits = Limits.of(batch_size, token_budget, pack, buckets)
        settings = OrderSettings.of(limits, seed, shuffle, lanes, pool_bytes)
        chosen = Dataset(
            source,
            split=split,
            tasks=tasks,
            subset=subset,
            limit=limit,
            storage_options=storage_options,
        )
        self._catalog, self._rows = chosen._catalog, chosen._rows
        self._planner = Planner(items_of(self._catalog, self._rows), settings)
        if max_sequence_tokens is not None:
            self._refuse_longer(whole_number("max_sequence_tokens", max_sequence_tokens))
        if tail == "drop" and self._planner.count < self.world_size * self.accumulate:
            raise DatasetError(
                f'tail="drop" would drop every batch: an epoch has {self._planner.count}, and one '
                f"update takes {self.world_size * self.accumulate} (world_size={self.world_size}, "
                f'accumulate={self.accumulate}). Use tail="even", or smaller batches.'
            )
        self._identity = self._describe()
        self._stamp = f"{self.world_size}x{self.accumulate} {self._identity}"
        self._timetable = Timetable(self._planner, self.world_size, self.accumulate, tail)
        self._cursor = Cursor(self._timetable)

    def __len__(self) -> int:
        """The steps of a whole epoch on any rank, counting those taken before a resume."""
        current = self._cursor.current
        return current.steps_before + self._timetable.steps(current)

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, after its last batch, the next."""
        return self._cursor.current.epoch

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
        if get_worker_info() is not None:
            release_replaced_fetchers()
        position = self._cursor.position if after is None else self._position_after(after)
        state = save_position(position, self.world_size, self.accumulate, self._identity)
        if after is None and self._cursor.of_worker:
            state["worker"] = self._describe_worker()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation."""
        position = load_position(state, self.world_size, self.accumulate, self._identity)
        worker = state.get("worker")
        if worker not in (None, self._describe_worker()):
            raise StateError(
                f"the saved state is of {worker}, and this is {self._describe_worker()}: to change "
                "any of these, save loader.state_dict(after=batch) and not the DataLoader's state"
            )
        try:
            # A worker's next step may lie past the end.
            damaged = position.steps > self._timetable.division(position).steps and not worker
        except ValueError:
            damaged = True
        if damaged:
            raise StateError("the saved state is damaged: it counts more steps than an epoch has")
        if position.past:
            refuse_resize_by_lightning()
        self._cursor.restore(position, of_worker=bool(worker))

    def __iter__(self) -> Iterator[Batch]:
        refuse_wrappers(self)
        worker = get_worker_info()
        if worker is None:
            return self._whole()
        # At once, because StatefulDataLoader saves a worker's state before its first batch.
        return self._share(self._cursor.begin_share(worker.id, worker.num_workers), worker.id)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to check against.
        if get_spawning_popen():
            check_rank((self.rank, self.world_size), *self._asked)
        return vars(self)

    def _whole(self) -> Iterator[Batch]:
        """Nothing happens before the first step: frameworks make iterators just to try them."""
        check_rank((self.rank, self.world_size), *self._asked)
        run = self._cursor.begin()
        try:
            yield from self._batches(run)
        except Exception:
            self._cursor.retry(run)
            raise

    def _share(self, run: Run, worker: int) -> Iterator[Batch]:
        check_rank((self.rank, self.world_size), *self._asked)
        if run.refusal:
            raise ValueError(run.refusal)
        if worker == 0:
            self._cursor.report(run)
        try:
            yield from self._batches(run)
            self._cursor.report(run, finished=True)
        finally:
            self._cursor.leave(run)

    def _batches(self, run: Run) -> Iterator[Batch]:
        catalog, accumulate = self._catalog, self.accumulate
        division = self._timetable.division(run.start)
        text, visual = (
            division.update_totals(catalog.counts.column(name, self._rows), accumulate).tolist()
            for name in ("text_targets", "visual_targets")
        )
        repeated, before = division.repeated[self.rank].tolist(), run.start.steps_before
        constant = {
            "epoch": run.start.epoch,
            "geometry": catalog.manifest.vision.geometry,
            "_origin": (self._stamp, run.start.past),
        }
        steps = range(run.step, division.steps, run.stride)
        mine = division.batches.take(division.grid[self.rank, run.step :: run.stride])
        with closing(read_batches(catalog, windows_of(mine, self._rows), self._make)) as stream:
            for step, batch in zip(steps, stream, strict=True):
                vars(batch).update(constant)
                update, batch.micro_step = divmod(step, accumulate)
                batch.step, batch.repeated = before + step, repeated[step]
                batch.update_text_targets = text[update]
                batch.update_visual_targets = visual[update]
                run.step = step + run.stride
                yield batch

    def _make(self, fetch: Fetch, group: int) -> Iterator[Batch]:
        limits = self._planner.settings.limits
        if self._planner.items.sides == 1 and (bundle := fetch.bundle(group)):
            return batches_of(bundle, limits)
        return (shape_batch(samples, limits) for samples in fetch.samples(group))

    def _position_after(self, batch: Batch) -> Position:
        stamp, past = getattr(batch, "_origin", (None, ()))
        if stamp != self._stamp or batch.epoch is None or batch.step is None:
            raise ValueError(f"after is {batch!r}, which did not come from this loader")
        start = Position(batch.epoch, past)
        return replace(start, steps=batch.step + 1 - start.steps_before)

    def _describe_worker(self) -> str:
        worker = get_worker_info()
        process = f"worker {worker.id} of {worker.num_workers}" if worker else "the main process"
        return f"{process} with world_size={self.world_size} and accumulate={self.accumulate}"

    def _refuse_longer(self, limit: int) -> None:
        lengths = self._planner.items.lengths
        if len(over := np.flatnonzero(lengths > limit)):
            ids = self._catalog.keys.sample_ids(self._rows[over[:5]])
            raise DatasetError(
                f"{len(over)} samples are longer than max_sequence_tokens={limit}, such as "
                + ", ".join(f"{i} ({n} tokens)" for i, n in zip(ids, lengths[over], strict=False))
                + ": raise the limit, or build with a lower --max-sequence-length"
            )

    def _describe(self) -> dict[str, Any]:
        """All that decides the order. Another value for any of these makes a state meaningless."""
        filled = np.diff(np.searchsorted(self._rows, self._catalog.shard_starts))
        shards = [self._catalog.shards[number] for number in np.flatnonzero(filled)]
        tasks = ", ".join(sorted({shard.task for shard in shards}))
        return {
            "dataset": self._catalog.fingerprint,
            # These two only make a refusal readable, so one may be cut: `samples` decides.
            "split": ", ".join(sorted({shard.split for shard in shards})),
            "tasks": tasks.encode()[:80].decode(errors="ignore"),
            "samples": f"{len(self._rows)}:{hashlib.sha256(self._rows.data).hexdigest()[:12]}",
            **order_identity(self._planner.settings),
            "tail": self._tail,
        }
