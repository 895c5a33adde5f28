"""A loader in `DataLoader` workers, each of which takes every n-th step.

Workers read ahead, so only the training process knows which batches its loop has taken. Each item
that a worker makes therefore travels with *receipts* for the batches that went into it, and the
cursor moves when the DataLoader hands that item out. torch has no hooks for this, so the end of
this module wraps its fetcher and its iterators. Other datasets' items pass through as they are.

Persistent workers never get another copy of the loader, so before each *pass*, which is one
iteration of a DataLoader, the cursor is written to a shared *record*. There too the workers agree
on where their pass begins, and on which of a StatefulDataLoader's states is the most recent.
"""

import fcntl
import itertools
import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import msgspec
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from wds_load.errors import StateError
from wds_load.sampling.cursor import Cursor, P, Sampler
from wds_load.sampling.state import worker_mark

T = TypeVar("T")
#: From a position and a stride to those steps' batches, up to the epoch's end.
Read = Callable[[P, int], Generator[T, None, None]]

# A slow worker may join its pass after those of other DataLoaders have begun.
_PASSES_KEPT = 8
# The room for each record in its process's file. Only what is written takes space.
_RECORD_BYTES = 1 << 24
_record_numbers = itertools.count()
_cursors: "WeakValueDictionary[tuple[int, int], WorkerCursor[Any]]" = WeakValueDictionary()


def worker_place() -> tuple[int, int]:
    """This process's number among a rank's DataLoader workers, and how many there are."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def in_worker() -> bool:
    return get_worker_info() is not None


def is_spawning() -> bool:
    """Whether what is being pickled is for a process that is being started, such as a worker."""
    return get_spawning_popen() is not None


@cache
def _descriptor_of(process: int) -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _SharedCursor(msgspec.Struct):
    """A cursor's fields. `revision` counts their writings. No position is the sampler's start."""

    revision: int = 0
    moves: int = 0
    position: dict[str, Any] | None = None
    chosen_epoch: int | None = None
    is_restored: bool = False
    has_gaps: bool = False


class _Restore(msgspec.Struct):
    """The workers that have loaded a state, and the mark of the most recent of those states."""

    siblings: str = ""
    members: set[int] = set()
    mark: tuple[int, int, int] = (0, 0, 0)


class _Record(msgspec.Struct):
    cursor: _SharedCursor = msgspec.field(default_factory=_SharedCursor)
    last_pass: int = 0
    #: By its workers' name, each recent pass's number and the cursor as it began.
    passes: dict[str, tuple[int, _SharedCursor]] = {}
    #: By a worker's process, the pass that it came to the end of, and the steps and cursor there.
    ends: dict[int, tuple[int, int, _SharedCursor]] = {}
    restore: _Restore = msgspec.field(default_factory=_Restore)


class _RecordFile:
    """One record, in a nameless file that workers inherit. A lock on it ends with its holder."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.offset = next(_record_numbers) * _RECORD_BYTES
        self._descriptor = _descriptor_of(self.owner)

    @contextmanager
    def locked(self) -> Iterator[_Record]:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, self.offset)
        try:
            size = int.from_bytes(os.pread(self._descriptor, 4, self.offset))
            before = os.pread(self._descriptor, size, self.offset + 4)
            record = msgspec.json.decode(before or b"{}", type=_Record)
            yield record
            if size or record != _Record():
                data = msgspec.json.encode(record)
                os.pwrite(self._descriptor, len(data).to_bytes(4) + data, self.offset)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self.offset)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _descriptor=state["_descriptor"].detach())


@dataclass
class _Receipt:
    """Batch number `taken` of a pass ends at `position`. The pass began at the cursor's `moves`."""

    cursor: tuple[int, int]
    pass_number: int
    moves: int
    taken: int
    position: Any


@dataclass
class _Share:
    """A worker's part of a pass. Its next batch is `offset` steps after `start`."""

    #: How many fetchers the worker had made. Each pass has one of its own.
    fetcher: int
    #: For the latest batch or, before the first, for the start.
    latest: _Receipt
    next_worker: int
    start: Any
    offset: int
    #: The steps of the pass before `start`, where a wrapper goes through several epochs.
    earlier: int = 0
    has_ended: bool = False


@dataclass
class _Loop:
    """A pass in the training process, which has taken all its batches up to number `taken`."""

    pass_number: int
    moves: int
    taken: int = 0
    position: Any = None
    #: The positions of later batches, which came before their turn.
    early: dict[int, Any] = field(default_factory=dict)
    choice: Any = None
    #: Open for as long as the loop has only its first batch.
    look: Iterator[None] | None = None

    @property
    def furthest(self) -> int:
        return max(self.early, default=self.taken)


class WorkerCursor(Cursor[P]):
    """A cursor that also works in and around DataLoader workers."""

    def __init__(self, sampler: Sampler[P], is_held_out: bool) -> None:
        super().__init__(sampler, is_held_out)
        self._make_file()
        self._revision = 0
        # Whether the batches that were taken are not all those up to some position.
        self._has_gaps = False
        # Whether a first batch is out, and nothing can tell if its loop has been left.
        self._may_be_look = False
        # These are set only in a worker: the name that it has in common with its siblings, its
        # part of a pass, and what it was given and has not yet gone on from.
        self._siblings: str | None = None
        self._share: _Share | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._own_epoch: int | None = None

    def current(self) -> P:
        self._sync()
        return super().current()

    def next_start(self) -> P:
        if self._has_gaps and self._chosen is not None:
            return self._chosen
        return super().next_start()

    def choose(self, epoch: int) -> None:
        if in_worker():
            self._own_epoch = epoch
            return
        self._sync()
        super().choose(epoch)
        self._may_be_look = False

    def save(self) -> dict[str, Any]:
        """The state of this process. A worker's has a *mark*, which says how recent it is.

        StatefulDataLoader saves one for each worker, as of the last batch that the loop took from
        it. So the most recent of them is the rank's position. A mark is the pass's number, the
        steps taken in it, and the worker whose batch is next.
        """
        if self._loaded is not None:
            return dict(self._loaded)
        if in_worker():
            share = self._join()
            mark = [share.latest.pass_number, share.latest.taken, share.next_worker]
            return self._sampler.save(share.latest.position) | {"worker": mark}
        self._sync()
        self._refuse_gaps()
        if self._may_be_look:
            raise StateError(
                "the DataLoader has given one batch and no optimizer has stepped, which may be a "
                "look or a loop: save loader.state_dict(after=batch) if you trained on it"
            )
        return self._sampler.save(self.position)

    def load(self, position: P, saved: Mapping[str, Any]) -> None:
        """Restore the position of that state."""
        if in_worker():
            self._load_in_worker(position, saved)
            return
        if "worker" in saved:
            raise StateError(
                "the saved state is of one DataLoader worker: load the StatefulDataLoader's state "
                "into a StatefulDataLoader with as many, or save loader.state_dict(after=batch)"
            )
        self._sync()
        self.restore(position)

    def batches(self, read: Read[P, T]) -> Iterator[T]:
        """One loop's batches or, in a worker, its share of them."""
        return self._loop_in_worker(read) if in_worker() else self._loop_in_main(read)

    # In the training process

    def _loop_in_main(self, read: Read[P, T]) -> Generator[T, None, None]:
        self._sync()
        self._refuse_gaps()
        yield from self.loop(lambda position: read(position, 1))

    def receive(self, loop: _Loop, receipt: _Receipt, is_iterator_kept: bool) -> None:
        """Count a batch that a DataLoader hands out. Some keep an iterator that a loop has left."""
        if not self._is_current(loop, receipt.position):
            raise StateError(
                "the loader was given a state or an epoch, or moved by another loop, while the "
                "DataLoader's workers were reading: leave the loop, and enter it again"
            )
        if receipt.taken == 1 and not loop.furthest:
            loop.taken, loop.position = 1, receipt.position
            loop.look = self._offer_first(None, loop.position, loop.choice, is_iterator_kept)
            next(loop.look)
            self._may_be_look = is_iterator_kept
        elif receipt.taken > loop.taken:
            loop.early[receipt.taken] = receipt.position
            while loop.taken + 1 in loop.early:
                loop.taken += 1
                loop.position = loop.early.pop(loop.taken)
            loop.moves = self._begin(loop.position or self._position, loop.choice)
            loop.look = None
            self._has_gaps = bool(loop.early)

    def finish(self, loop: _Loop | None, workers: list[int]) -> None:
        """A DataLoader with those processes has ended. What a wrapper left out counts too."""
        with self._adopted() as record:
            ends = [record.ends.pop(worker) for worker in workers if worker in record.ends]
        if len(ends) < len(workers):
            return
        number, taken, end = min(ends, key=lambda end: end[:2])
        loop = loop or _Loop(number, end.moves)
        if (number, taken) >= (loop.pass_number, loop.furthest):
            position = loop.position if 0 < loop.taken == taken else self._position_of(end)
            if self._is_current(loop, position):
                self._begin(position, loop.choice)

    def _is_current(self, loop: _Loop, position: P) -> bool:
        """Whether a loop whose workers have come to that position is where this cursor is."""
        if not loop.furthest:
            self._sync()
            loop.choice = self._chosen
            if self._chosen is not None and self._chosen.epoch != position.epoch:
                return False
        return self.moves == loop.moves or self._position == loop.position

    def _on_optimizer_step(self, note: Callable[[], None]) -> AbstractContextManager[object]:
        return register_optimizer_step_post_hook(lambda *_: note())

    def _refuse_gaps(self) -> None:
        if self._has_gaps and self._chosen is None and not self._is_held_out:
            raise StateError(
                "the DataLoader's workers were left at different points, as after a filter, an "
                "error or in_order=False, so there is no one step to go on from. Keep its iterator "
                "and go on with that, load a state, or call set_epoch to begin an epoch anew"
            )

    def _move(self, position: P) -> int:
        self._has_gaps = self._may_be_look = False
        return super()._move(position)

    # In a worker

    def _loop_in_worker(self, read: Read[P, T]) -> Generator[T, None, None]:
        worker, workers = worker_place()
        share = self._join()
        if share.has_ended:
            share.start = self._sampler.following(share.start)
        if self._own_epoch not in (None, share.start.epoch):
            share.start = share.start.start_of(self._own_epoch)
        share.has_ended = False
        self._own_epoch = None
        # The training process has no cursor for a loader that was made in this worker.
        is_own = self._file.owner == os.getpid()
        self._has_gaps = is_own

        offset = share.offset
        with closing(read(share.start.after(offset), workers)) as batches:
            for made, batch in enumerate(batches):
                share.latest = _receipt_after(share, offset + 1)
                share.next_worker = (worker + 1) % workers
                if not is_own:
                    _Fetcher.receipts.append(share.latest)
                offset += workers
                # A wrapper may look at the first batch too.
                if made:
                    share.offset = offset
                yield batch

        lengths = itertools.count(max(0, offset - workers + 1))
        steps = next(n for n in lengths if self._sampler.is_end(share.start.after(n)))
        end = _receipt_after(share, steps)
        share.start, share.earlier = end.position, end.taken
        share.offset = offset - steps
        share.has_ended = True
        if is_own:
            self._move(end.position)
            return
        at_end = _SharedCursor(moves=end.moves, position=self._sampler.save(end.position))
        with self._file.locked() as record:
            _keep(record.ends, os.getpid(), (end.pass_number, end.taken, at_end), workers)

    def _join(self) -> _Share:
        """This worker's part of the pass that is under way."""
        if self._share is not None and self._share.fetcher == _Fetcher.count:
            return self._share
        worker, workers = worker_place()
        name = self._siblings_name()
        with self._file.locked() as record:
            if name not in record.passes:
                if record.cursor.revision > self._revision:
                    self._adopt(record.cursor)
                record.last_pass += 1
                _keep(record.passes, name, (record.last_pass, self._shared()))
        number, cursor = record.passes[name]
        if cursor.revision != self._revision:
            self._adopt(cursor)
        first_worker = 0 if self._loaded is None else record.restore.mark[2]
        if self._own_epoch is not None:
            super().choose(self._own_epoch)
        self._refuse_gaps()
        start = self.next_start()
        is_inside = self._loaded is not None and not self._sampler.is_end(self._position)
        if is_inside and start.epoch != self._position.epoch:
            raise StateError(
                f"set_epoch({start.epoch}) was called, and the restored workers are in epoch "
                f"{self._position.epoch}: go on from that epoch"
            )
        self._loaded = None
        latest = _Receipt(self._key, number, self.moves, 0, start)
        offset = (worker - first_worker) % workers
        self._share = _Share(_Fetcher.count, latest, first_worker, start, offset)
        return self._share

    def _load_in_worker(self, position: P, saved: Mapping[str, Any]) -> None:
        """Restore the most recent of the states that this worker and its siblings are given."""
        worker, _ = worker_place()
        mark = worker_mark(saved, worker)
        name = self._siblings_name()
        with self._adopted() as record:
            if record.restore.siblings != name or worker in record.restore.members:
                record.restore, record.passes = _Restore(name), {}
            restore = record.restore
            if not restore.members or mark[:2] > restore.mark[:2]:
                restore.mark = mark
                record.last_pass = max(record.last_pass, mark[0])
                choice = self._chosen
                self.restore(position)
                self._chosen = choice
                self._revision += 1
                record.cursor = self._shared()
            restore.members.add(worker)
        self._loaded, self._share = saved, None

    def _siblings_name(self) -> str:
        """Tells this DataLoader's workers from others', and this pass from its earlier ones."""
        worker = get_worker_info()
        assert worker is not None
        if self._siblings is None:
            chosen = self._chosen and self._chosen.epoch
            self._siblings = f"{worker.seed - worker.id} {self._revision} {self.moves} {chosen}"
        return f"{self._siblings} {_Fetcher.count}"

    # The shared record

    def share(self) -> None:
        """Tell persistent workers what this cursor has become."""
        with self._adopted() as record:
            self._revision += 1
            record.cursor = self._shared()

    def leave_parent(self) -> None:
        """A copy in any other child process than a worker is a loader of its own."""
        if self._file.owner != os.getpid() and not in_worker():
            self._make_file()

    def _make_file(self) -> None:
        self._file = _RecordFile()
        self._key = self._file.owner, self._file.offset
        _cursors[self._key] = self

    def _shared(self) -> _SharedCursor:
        position = self._sampler.save(self._position) if self.moves else None
        chosen_epoch = None if self._chosen is None else self._chosen.epoch
        return _SharedCursor(
            self._revision, self.moves, position, chosen_epoch, self._is_restored, self._has_gaps
        )

    def _position_of(self, shared: _SharedCursor) -> P:
        return self._sampler.load(shared.position) if shared.position else self._sampler.start

    def _adopt(self, shared: _SharedCursor) -> None:
        self._move(self._position_of(shared))
        self._revision, self.moves = shared.revision, shared.moves
        self._is_restored, self._has_gaps = shared.is_restored, shared.has_gaps
        self._chosen = None
        if shared.chosen_epoch is not None:
            self._chosen = self._position.start_of(shared.chosen_epoch)
            self._is_choice_latest = True

    @contextmanager
    def _adopted(self) -> Iterator[_Record]:
        """The locked record, once this cursor has taken over what other processes wrote there."""
        self.leave_parent()
        if in_worker():
            self._siblings_name()
        with self._file.locked() as record:
            if record.cursor.revision > self._revision:
                self._adopt(record.cursor)
            yield record

    def _sync(self) -> None:
        with self._adopted():
            pass

    def __getstate__(self) -> dict[str, Any]:
        if is_spawning():
            self.leave_parent()
            return vars(self) | {"_first_batches": []}
        # Any other copy is a loader of its own, which goes on where `state_dict` says.
        self._sync()
        state: dict[str, Any] = dict(vars(self), _file=None, _first_batches=[])
        if self._first_batches:
            state |= {"_position": self.position, "_chosen": None, "_is_choice_latest": False}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_file"] is None:
            self._make_file()
        _cursors[self._key] = self


def _receipt_after(share: _Share, steps: int) -> _Receipt:
    latest, position = share.latest, share.start.after(steps)
    return _Receipt(
        latest.cursor, latest.pass_number, latest.moves, share.earlier + steps, position
    )


def _keep(latest: dict[Any, T], key: object, value: T, each_pass: int = 1) -> None:
    """Add an entry to a dict that holds only those of the latest passes."""
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > _PASSES_KEPT * each_pass:
        del latest[next(iter(latest))]


# Inside torch's DataLoader


class _Delivery(NamedTuple):
    """It is a tuple so that `pin_memory=True` finds the item."""

    item: Any
    receipts: list[_Receipt]


class _Fetcher(fetch._IterableDatasetFetcher):
    """A worker makes one for each pass, and calls `fetch` for each item."""

    count = 0
    receipts: list[_Receipt] = []  # noqa: RUF012 (one list for the whole worker)

    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        worker = get_worker_info()
        self._is_workers = worker is not None and dataset is worker.dataset
        if self._is_workers:
            _Fetcher.count += 1
            _Fetcher.receipts = []
        super().__init__(dataset, *args, **kwargs)

    def fetch(self, possibly_batched_index: Any) -> Any:
        item = super().fetch(possibly_batched_index)
        if not (self._is_workers and _Fetcher.receipts):
            return item
        receipts, _Fetcher.receipts = _Fetcher.receipts, []
        return _Delivery(item, receipts)


def _next_item(iterator: Any, next_delivery: Any = _BaseDataLoaderIter.__next__) -> Any:
    """torch's `__next__`, which also tells the cursors. Loops live as long as their iterator."""
    try:
        delivery = next_delivery(iterator)
    except StopIteration:
        if workers := [worker.pid for worker in getattr(iterator, "_workers", ())]:
            loops = vars(iterator).pop("_wds_loops", {})
            for key, cursor in list(_cursors.items()):
                cursor.finish(loops.get(key), workers)
        raise
    if not isinstance(delivery, _Delivery):
        return delivery
    loops = vars(iterator).setdefault("_wds_loops", {})
    is_kept = iterator._persistent_workers or hasattr(iterator, "state_dict")
    for receipt in delivery.receipts:
        key = receipt.cursor
        if key not in loops or loops[key].pass_number != receipt.pass_number:
            loops[key] = _Loop(receipt.pass_number, receipt.moves)
        _cursors[key].receive(loops[key], receipt, is_kept)
    return delivery.item


def _begin_pass(
    iterator: Any, loader: Any, first_iter: bool = False, reset: Any = _BaseDataLoaderIter._reset
) -> None:
    """torch's `_reset`, which is called again for each later pass of persistent workers."""
    for cursor in () if first_iter else list(_cursors.values()):
        cursor.share()
    reset(iterator, loader, first_iter)


def _leave_parents() -> None:
    for cursor in list(_cursors.values()):
        cursor.leave_parent()


fetch._IterableDatasetFetcher = _Fetcher  # type: ignore[misc]
_BaseDataLoaderIter.__next__ = _next_item  # type: ignore[method-assign, assignment]
_BaseDataLoaderIter._reset = _begin_pass  # type: ignore[method-assign, assignment]
os.register_at_fork(before=_leave_parents)
