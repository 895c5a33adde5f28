"""`Loader`: one rank's batches, an epoch at a time. `BaseLoader` is what `Mixture` shares of it."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, Self
from weakref import WeakSet

from torch.utils.data import IterableDataset

from wds_load.batch.batch import Batch
from wds_load.dataset import NOT_NAMED, Dataset, DatasetSource, Splits
from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.frameworks import distributed, totals
from wds_load.frameworks.distributed import Rank, is_spawning
from wds_load.frameworks.workers import WorkerCursor
from wds_load.index.catalog import Catalog
from wds_load.index.filters import Subset
from wds_load.index.selection import Names
from wds_load.reading.augmentation import ImageTransform, ImageWorkers, check_image_transform
from wds_load.reading.prefetch import Meter, check_transform, stream
from wds_load.reading.reader import read_batches
from wds_load.sampling.batching import Limits
from wds_load.sampling.cursor import P, Sampler
from wds_load.sampling.epochs import EpochPosition, EpochSampler
from wds_load.sampling.ranks import UpdateShape
from wds_load.sampling.shuffle import DEFAULT_BUFFER_BYTES, CostFunction, OrderSettings
from wds_load.sampling.source import Source, length_limits
from wds_load.storage import CancellableExecutor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_LAST_EPOCH = 1 << 62
#: Those of this process's loaders. A batch from a DataLoader's worker comes without its own.
loaded_catalogs: WeakSet[Catalog] = WeakSet()


class BaseLoader(IterableDataset[Batch], Generic[P]):
    """A sampler, a cursor on it, and the reader: all that `Loader` and `Mixture` have in common.

    A subclass checks its arguments, and says how to make its sampler from the order's settings.
    """

    def __init__(
        self,
        rank: Rank,
        shape: UpdateShape,
        order: OrderSettings,
        *,
        is_seed_given: bool,
        max_sequence_tokens: int | None,
        transform: Callable[[Batch], Any] | None,
        image_transform: ImageTransform | None,
        is_held_out: bool = False,
    ) -> None:
        self.rank = rank.rank
        self.world_size = rank.world_size
        self.accumulate = shape.accumulate
        self._rank = rank
        self._shape = shape
        self._is_seed_given = is_seed_given
        self._is_held_out = is_held_out
        self._is_for_prompts = False
        self._transform = check_transform(transform)
        if max_sequence_tokens is not None:
            max_sequence_tokens = whole_number("max_sequence_tokens", max_sequence_tokens)
        self._max_sequence_tokens = max_sequence_tokens
        # A spawned worker cannot see the framework, so its copy is told.
        self._known_loss_scale: int | None = None
        self._plan(order)
        #: The index of each source that it trains on.
        self.catalogs = [source.selection.catalog for source in self._sampler.sources]
        loaded_catalogs.update(self.catalogs)
        self._meter = Meter(self.catalogs)
        self._image_transform = image_transform
        if image_transform is not None:
            check_image_transform(image_transform, self._sampler.sources)

    def _make_sampler(self, order: OrderSettings) -> Sampler[P]:
        raise NotImplementedError

    def _plan(self, order: OrderSettings) -> None:
        self._order = order
        self._sampler = self._make_sampler(order)
        self._cursor = WorkerCursor(self._sampler, self._is_held_out)

    @property
    def seed(self) -> int:
        return self._order.seed

    @property
    def totals_from_index(self) -> bool:
        """Whether an update's totals come from the index, and not from counting its batches."""
        return self._transform is None and self._sampler.knows_totals

    def reseed(self, seed: int) -> None:
        """Take a framework's seed, such as Trainer's `data_seed`, before the first step."""
        if whole_number("seed", seed, -(1 << 63)) == self.seed:
            return
        if self._is_seed_given or self._cursor.current() != self._sampler.start:
            cause = "was given" if self._is_seed_given else "has already moved with"
            raise UsageError(
                f"the {type(self).__name__} {cause} seed={self.seed}, and the trainer's data_seed "
                f"is {seed}: give the same to both, or leave one out"
            )
        self._plan(replace(self._order, seed=int(seed)))

    def _sample_by_sample(self, accumulate: int, shuffle: bool) -> Self:
        """A new loader for a trainer that batches prompts itself: every rank gets all the samples.

        Each is a batch, and so many make an update. This loader stays as it is.
        """
        if self._transform is not None:
            raise UsageError("this trainer makes its own batches: give the loader no transform")
        whole = copy.copy(self)
        whole.rank, whole.world_size, whole.accumulate = 0, 1, accumulate
        whole._rank = Rank(0, 1)
        whole._is_for_prompts = True
        whole._shape = UpdateShape(1, accumulate)
        order = self._order
        shuffle = shuffle and order.shuffle
        whole._plan(OrderSettings(Limits(1), order.seed, shuffle, order.blocks, order.buffer_bytes))
        return whole

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain JSON, the same on every rank, from which `load_state_dict` goes on.

        Where something reads ahead of the training loop, pass the last batch trained on.
        """
        if after is None:
            return self._cursor.save()
        fingerprint, start, steps = getattr(after, "origin", None) or (None, None, 0)
        if start is None or fingerprint != self._sampler.fingerprint:
            name = type(self).__name__.lower()
            raise UsageError(f"after is {after!r:.200}, which did not come from this {name}")
        return self._sampler.save(start.after(steps))

    def evaluation_sources(self) -> Mapping[Any, Source]:
        """The examples to evaluate on, by a mixture's key. A `Loader` has the one key `None`."""
        return {None: self._sampler.sources[0]}

    def evaluation_batches(self) -> Iterator[Batch]:
        """This rank's batches of those, the same at every call. The position does not move."""
        return self._batches_from(self._sampler.start, stride=1)

    def stats(self) -> dict[str, float]:
        """Plain numbers to log, of this process's batches: see `docs/reference/loading.md`."""
        return self._meter.stats()

    def __iter__(self) -> Iterator[Batch]:
        """Nothing is read before the first step: frameworks make iterators just to try them."""
        distributed.refuse_wrappers(self)
        return self._cursor.batches(self._batches_from)

    def __getstate__(self) -> dict[str, Any]:
        if not is_spawning():
            return vars(self)
        # The worker has no process group to check against.
        self._rank.check()
        return vars(self) | {"_known_loss_scale": self._loss_scale()}

    def _loss_scale(self) -> int:
        if self._known_loss_scale is not None:
            return self._known_loss_scale
        if self.accumulate > 1 and distributed.averages_accumulation(self.accumulate):
            return self.world_size * self.accumulate
        return self.world_size

    def _batches_from(self, start: P, stride: int) -> Generator[Batch, None, None]:
        """What the loop gets for every `stride`-th step, from `start` to its epoch's end."""
        self._rank.check()
        loss_scale = self._loss_scale()
        if self.totals_from_index:
            read = partial(self._read, start, stride, loss_scale)
            return self._stream(read, None)
        return self._counted_batches(start, stride, loss_scale)

    def _counted_batches(
        self, start: P, stride: int, loss_scale: int
    ) -> Generator[Batch, None, None]:
        # A loop that enters an update midway needs the targets of its earlier steps too.
        earlier = self._sampler.steps_into_update(start) if stride == 1 else 0
        read = partial(self._read, start.after(-earlier), stride, loss_scale)
        transform = self._transform and partial(totals.transformed, self._transform, self._shape)
        with closing(self._stream(read, transform)) as made:
            counted = made if transform else totals.counted(made)
            yield from totals.with_counted_totals(counted, self._shape, stride == 1, earlier)

    def _stream(
        self, read: Callable[..., Iterator[Batch]], transform: Callable[[Batch], Any] | None
    ) -> Generator[Any, None, None]:
        """What `read` gives, prefetched, and through the user's two transforms."""
        with ExitStack() as stack:
            if self._image_transform is not None and not self._is_held_out:
                workers = ImageWorkers(self._image_transform, self.seed)
                stack.callback(workers.close)
                read = partial(workers.augmented, read)
            yield from stream(self.catalogs, read, Batch.prepare, transform, self._meter)

    def _read(
        self, start: P, stride: int, loss_scale: int, skipped: int, threads: CancellableExecutor
    ) -> Iterator[Batch]:
        """Every `stride`-th batch from `start` on, less the first `skipped`."""
        sampler = self._sampler
        fingerprint = sampler.fingerprint
        has_images = any(source.has_images for source in sampler.sources)
        steps = sampler.steps(start.after(skipped * stride), self.rank, stride)
        for taken, batch in enumerate(read_batches(steps, threads), skipped):
            batch.origin = fingerprint, start, taken * stride + 1
            batch.loss_scale = loss_scale
            batch.run_has_images = has_images
            batch.max_sequence_tokens = self._max_sequence_tokens
            yield batch


class Loader(BaseLoader[EpochPosition]):
    """Every rank takes the same number of steps, and together they see every sample once.

    A loop goes on where `state_dict` says, to the end of that epoch. The order is a pure function
    of the dataset and these arguments: see `docs/reference/loading.md`.
    """

    _sampler: EpochSampler

    def __init__(
        self,
        source: DatasetSource,
        *,
        split: Splits = NOT_NAMED,
        tasks: Names = None,
        subset: Subset | None = None,
        limit: Mapping[str, int] | None = None,
        batch_size: int | None = None,
        token_budget: int | None = None,
        pack: bool = False,
        buckets: bool | Sequence[int] = False,
        same_grid: bool = False,
        balance: bool | CostFunction | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        tail: str = "even",
        lanes: int | None = None,
        pool_bytes: int = DEFAULT_BUFFER_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: "DeviceMesh | None" = None,
        accumulate: int = 1,
        global_batches: int | None = None,
        max_sequence_tokens: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        image_transform: ImageTransform | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        own_rank = Rank(rank, world_size, mesh)
        shape = UpdateShape.of(own_rank.world_size, accumulate, global_batches)
        limits = Limits.of(batch_size, token_budget, pack, buckets, same_grid)
        order = OrderSettings.of(limits, seed, shuffle, lanes, pool_bytes, balance, global_batches)
        self.tail = tail
        opened = Dataset(source, storage_options=storage_options)
        #: The samples that it loads.
        self.source = Dataset(
            opened, split=opened.splits_for(split), tasks=tasks, subset=subset, limit=limit
        )
        selection = self.source.selection
        super().__init__(
            own_rank,
            shape,
            order,
            is_seed_given=seed is not None,
            max_sequence_tokens=max_sequence_tokens,
            transform=transform,
            image_transform=image_transform,
            is_held_out="train" not in selection.catalog.names("split", selection.sizes > 0),
        )

    def _make_sampler(self, order: OrderSettings) -> EpochSampler:
        dataset = self.source
        limits = length_limits(
            dataset.catalog, order.limits.token_budget, self._max_sequence_tokens
        )
        source = Source(dataset.selection, order, dataset.damage, length_limits=limits)
        sampler = EpochSampler(source, self._shape, self.tail)
        if not sampler.epoch_steps:
            raise DatasetError(
                f'tail="drop" would drop every batch: an epoch has {sum(source.batch_counts)}, and '
                f"one update takes {self._shape.batches} (world_size={self.world_size}, "
                f'accumulate={self.accumulate}). Use tail="even", or smaller batches.'
            )
        if self._max_sequence_tokens is not None:
            source.check_lengths()
        return sampler

    def __len__(self) -> int:
        """The steps of a whole epoch on any rank, counting those taken before a resume."""
        return self._sampler.length(self._cursor.current())

    @property
    def epoch_steps(self) -> int:
        """The length of every epoch but one that was resumed on another world size or dataset."""
        return self._sampler.epoch_steps

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, after its last batch, the next."""
        return self._cursor.current().epoch

    @property
    def step(self) -> int:
        """The steps that `state_dict` counts in its epoch. After the last batch, that is all."""
        return self._cursor.position.step

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """For Lightning, which restores no state at an epoch's end and tells only a sampler."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._begin_lightning_epoch))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. If the loader is inside that epoch, it goes on there."""
        distributed.refuse_wrappers(self)
        self._cursor.choose(_epoch_number(epoch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation.

        A loop that is running goes there too.
        """
        position = self._sampler.load(state)
        if not self._sampler.has_usual_length(position):
            distributed.refuse_resize_by_lightning()
        self._cursor.load(position, state)

    def samples_at(self, epoch: int, update: int) -> list[str]:
        """The ids of that update's samples on all ranks, from the index alone.

        A batch's update is `batch.step // loader.accumulate`. Repeats are left out.
        """
        update = whole_number("update", update, 0)
        return self._sampler.sample_ids(self._cursor.current(), _epoch_number(epoch), update)

    def _begin_lightning_epoch(self, epoch: int) -> None:
        distributed.load_lightnings_state()
        self._cursor.begin_whole_epoch(_epoch_number(epoch))


def _epoch_number(value: object) -> int:
    epoch = whole_number("epoch", value, 0)
    if epoch > _LAST_EPOCH:
        raise UsageError(f"epoch is {epoch}: it must be at most {_LAST_EPOCH}")
    return epoch
