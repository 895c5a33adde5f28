"""`Loader`: one rank's batches, an epoch at a time."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.batch.batch import Batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.frameworks.distributed import Rank
from wds_load.frameworks.workers import WorkerCursor
from wds_load.frameworks.wrappers import refuse_resize_by_lightning, refuse_wrappers
from wds_load.index.selection import Names
from wds_load.index.statistics import measure
from wds_load.index.subset import Subset
from wds_load.reading.epochs import Epochs
from wds_load.reading.meter import Meter
from wds_load.reading.prefetch import check_transform, stream
from wds_load.reading.steps import rank_batches
from wds_load.sampling.epoch import DEFAULT_POOL_BYTES, CostFunction, OrderSettings
from wds_load.sampling.limits import Limits
from wds_load.sampling.position import Position, epoch_number
from wds_load.sampling.ranks import TAILS, accumulation
from wds_load.storage import Transfers

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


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
        balance: bool | CostFunction | None = None,
        seed: int = 0,
        shuffle: bool = True,
        tail: str = "even",
        lanes: int | None = None,
        pool_bytes: int = DEFAULT_POOL_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: "DeviceMesh | None" = None,
        accumulate: int = 1,
        global_batches: int | None = None,
        max_sequence_tokens: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if tail not in TAILS:
            raise UsageError(f"tail is {tail!r}: choose from {', '.join(TAILS)}")
        self._rank = Rank(rank, world_size, mesh)
        self.rank, self.world_size = self._rank.found
        self.accumulate, self.tail = accumulation(accumulate, global_batches, self.world_size), tail
        self._transform = check_transform(transform)
        limits = Limits.of(batch_size, token_budget, pack, buckets)
        settings = OrderSettings.of(
            limits, seed, shuffle, lanes, pool_bytes, balance, global_batches
        )
        #: The samples that it loads.
        self.source = Dataset(
            source,
            split=split,
            tasks=tasks,
            subset=subset,
            limit=limit,
            storage_options=storage_options,
        )
        if max_sequence_tokens is not None:
            self._refuse_longer(whole_number("max_sequence_tokens", max_sequence_tokens))
        cost, ranks = balance if callable(balance) else None, (self.world_size, self.accumulate)
        self._epochs = Epochs(self.source.selection, settings, *ranks, tail, cost)
        if not self.epoch_steps:
            raise DatasetError(
                f'tail="drop" would drop every batch: an epoch has '
                f"{sum(self._epochs.present.batch_counts)}, and one update takes "
                f"{self.world_size * self.accumulate} (world_size={self.world_size}, "
                f'accumulate={self.accumulate}). Use tail="even", or smaller batches.'
            )
        shape = f"world_size={self.world_size} and accumulate={self.accumulate}"
        self._cursor = WorkerCursor(self._epochs, shape)
        self._meter = Meter([self.source.catalog])

    def __len__(self) -> int:
        """The steps of a whole epoch on any rank, counting those taken before a resume."""
        current = self._cursor.current
        return current.steps_before + self._epochs.sampler(current).steps(current)

    @property
    def epoch_steps(self) -> int:
        """The length of every epoch but one that was resumed on another world size or dataset."""
        return self._epochs.present.epoch_steps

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
        history = self._cursor.history
        if after is not None:
            position = self._epochs.states.position_after(after, "loader")
            return self._epochs.save(position, history)
        return self._epochs.save(self.position, history) | self._cursor.extra_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation.

        A loop that is running goes there too.
        """
        history = self._epochs.load(state)
        if self._epochs.changes_length(history.loaded):
            refuse_resize_by_lightning()
        self._cursor.load(history, state)

    def samples_at(self, epoch: int, update: int) -> list[str]:
        """The ids of that update's samples on all ranks, from the index alone.

        A batch's update is `batch.step // loader.accumulate`. Repeats are left out.
        """
        epoch, current = epoch_number("epoch", epoch), self._cursor.current
        if epoch < self._cursor.unknown_epochs:
            raise UsageError(
                f"epoch {epoch} came before an append or a change of the order, and only the "
                "DataLoader's workers have loaded the state: ask another loader, which has loaded "
                "a state_dict(after=batch) of that epoch"
            )
        start = current if epoch == current.epoch else self._cursor.history.position_in(epoch)
        if self._epochs.is_resized(start):
            raise UsageError(
                f"epoch {epoch} was resumed on another world size or accumulation, which changed "
                "its updates: they stay the same only in an epoch begun with global_batches"
            )
        start = Position(epoch, edition=start.edition)
        return self._epochs.sampler(start).sample_ids(start, whole_number("update", update, 0))

    def stats(self) -> dict[str, float]:
        """Plain numbers to log, of this process's batches so far: see `docs/damage.md`."""
        return self._meter.stats()

    def __iter__(self) -> Iterator[Batch]:
        """Nothing is read before the first step: frameworks make iterators just to try them."""
        refuse_wrappers(self)
        return self._cursor.batches(self._stream)

    def _stream(self, start: Position, stride: int) -> Generator[Batch, None, None]:
        self._rank.check()
        batches = partial(self._batches, start, stride)
        return stream([self.source.catalog], batches, Batch.prepare, self._transform, self._meter)

    def _batches(
        self, start: Position, stride: int, skipped: int, readers: Transfers
    ) -> Iterator[Batch]:
        """Every `stride`-th batch from `start` to the epoch's end, less the first `skipped`."""
        sampler, states = self._epochs.sampler(start), self._epochs.states
        position, damage = start.after(skipped * stride), self.source.damage
        batches = rank_batches(sampler, self.rank, position, stride, readers, damage)
        for taken, batch in enumerate(batches, skipped):
            batch.origin = states, start, taken * stride + 1
            yield batch

    def _refuse_longer(self, limit: int) -> None:
        count, named = 0, list[str]()
        for catalog, rows in self.source.selection.stretches():
            lengths = measure("length", partial(catalog.counts.column, rows=rows))
            count += len(over := np.flatnonzero(lengths > limit))
            if len(over := over[: 5 - len(named)]):
                ids = catalog.keys_of(rows[over]).sample_ids()
                named += [f"{i} ({n} tokens)" for i, n in zip(ids, lengths[over], strict=True)]
        if count:
            raise DatasetError(
                f"{count} samples are longer than max_sequence_tokens={limit}, such as "
                f"{', '.join(named)}: raise the limit, or build with a lower --max-sequence-length"
            )
