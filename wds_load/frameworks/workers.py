"""A loader's cursor in and around `DataLoader` workers, each of which takes every n-th step.

A *pass* is one iteration of a DataLoader. Its workers read from where the cursor was as it began,
and move nothing. In the training process, the cursor moves by the receipts of the batches that the
loop is handed, under the same rule as without workers. `worker_channels` carries both directions.
"""

import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from wds_load.errors import StateError
from wds_load.frameworks.distributed import calling_iterators, in_worker, is_spawning, worker_place
from wds_load.frameworks.worker_channels import (
    BatchReceipt,
    Fetcher,
    Record,
    RecordFile,
    Restore,
    SharedCursor,
    cursors,
    note_source,
)
from wds_load.sampling.cursor import Cursor, P, Sampler
from wds_load.sampling.state import worker_mark

T = TypeVar("T")
#: From a position and a stride to those steps' batches, up to the epoch's end.
Read = Callable[[P, int], Generator[T, None, None]]

# A slow worker may join its pass after those of other DataLoaders have begun.
_PASSES_KEPT = 8


@dataclass
class _Share:
    """A worker's part of a pass. Its next batch is `offset` steps after `start`."""

    #: How many fetchers the worker had made. Each pass has one of its own.
    fetcher: int
    #: For the latest batch or, before the first, for the start.
    latest: BatchReceipt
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
        self._key = os.getpid(), id(self)
        cursors[self._key] = self
        # It is made only when a child process is started.
        self._file: RecordFile | None = None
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
        self._tell_iterators()
        yield from self.loop(lambda position: read(position, 1))

    def _tell_iterators(self) -> None:
        """This is a call of its own, so that no variable of a loop keeps an iterator alive."""
        for iterator in calling_iterators():
            note_source(iterator, self._key)

    @property
    def has_open_look(self) -> bool:
        """Whether a loop's first batch is out, which counts only if that loop goes on."""
        return self._may_be_look or bool(self._first_batches)

    def end_look(self) -> None:
        """That loop has been left, though a DataLoader or a wrapper still holds its iterator."""
        self._may_be_look = False
        self._first_batches = []

    def receive(
        self, receipt: BatchReceipt, loops: dict[object, _Loop], is_iterator_kept: bool
    ) -> None:
        """Count a batch that an iterator hands out. A DataLoader may keep one that a loop left."""
        loop = loops.get(self._key)
        if loop is None or loop.pass_number != receipt.pass_number:
            loop = loops[self._key] = _Loop(receipt.pass_number, receipt.moves)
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

    def finish(self, workers: list[int], loops: dict[object, _Loop]) -> None:
        """A DataLoader with those processes has ended. What a wrapper left out counts too."""
        with self._adopted() as record:
            ends = [record.ends.pop(worker) for worker in workers if worker in record.ends]
        if len(ends) < len(workers):
            return
        number, taken, end = min(ends, key=lambda end: end[:2])
        loop = loops.get(self._key) or _Loop(number, end.moves)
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
        is_own = self.own_file().owner == os.getpid()
        self._has_gaps = is_own

        offset = share.offset
        with closing(read(share.start.after(offset), workers)) as batches:
            for made, batch in enumerate(batches):
                share.latest = _receipt_after(share, offset + 1)
                share.next_worker = (worker + 1) % workers
                if not is_own:
                    Fetcher.receipts.append(share.latest)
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
        at_end = SharedCursor(moves=end.moves, position=self._sampler.save(end.position))
        with self.own_file().locked() as record:
            _keep(record.ends, os.getpid(), (end.pass_number, end.taken, at_end), workers)

    def _join(self) -> _Share:
        """This worker's part of the pass that is under way."""
        if self._share is not None and self._share.fetcher == Fetcher.count:
            return self._share
        worker, workers = worker_place()
        name = self._siblings_name()
        with self.own_file().locked() as record:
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
        latest = BatchReceipt(self._key, number, self.moves, 0, start)
        offset = (worker - first_worker) % workers
        self._share = _Share(Fetcher.count, latest, first_worker, start, offset)
        return self._share

    def _load_in_worker(self, position: P, saved: Mapping[str, Any]) -> None:
        """Restore the most recent of the states that this worker and its siblings are given."""
        worker, _ = worker_place()
        mark = worker_mark(saved, worker)
        name = self._siblings_name()
        with self._adopted() as record:
            if record.restore.siblings != name or worker in record.restore.members:
                record.restore, record.passes = Restore(name), {}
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
        return f"{self._siblings} {Fetcher.count}"

    # The shared record

    def share(self) -> None:
        """Tell persistent workers what this cursor has become."""
        with self._adopted() as record:
            self._revision += 1
            record.cursor = self._shared()

    def own_file(self) -> RecordFile:
        """A worker shares its parent's. A copy in any other process is a loader of its own."""
        if self._file is None or (self._file.owner != os.getpid() and not in_worker()):
            self._file = RecordFile()
        return self._file

    def _shared(self) -> SharedCursor:
        position = self._sampler.save(self._position) if self.moves else None
        chosen_epoch = None if self._chosen is None else self._chosen.epoch
        return SharedCursor(
            self._revision, self.moves, position, chosen_epoch, self._is_restored, self._has_gaps
        )

    def _position_of(self, shared: SharedCursor) -> P:
        return self._sampler.load(shared.position) if shared.position else self._sampler.start

    def _adopt(self, shared: SharedCursor) -> None:
        self._move(self._position_of(shared))
        self._revision, self.moves = shared.revision, shared.moves
        self._is_restored, self._has_gaps = shared.is_restored, shared.has_gaps
        self._chosen = None
        if shared.chosen_epoch is not None:
            self._chosen = self._position.start_of(shared.chosen_epoch)
            self._is_choice_latest = True

    @contextmanager
    def _adopted(self) -> Iterator[Record]:
        """The locked record, once this cursor has taken over what other processes wrote there."""
        if in_worker():
            self._siblings_name()
        with self.own_file().locked() as record:
            if record.cursor.revision > self._revision:
                self._adopt(record.cursor)
            yield record

    def _sync(self) -> None:
        if self._file is not None:
            with self._adopted():
                pass

    def __getstate__(self) -> dict[str, Any]:
        if is_spawning():
            self.own_file()
            return vars(self) | {"_first_batches": []}
        # Any other copy is a loader of its own, which goes on where `state_dict` says.
        self._sync()
        state: dict[str, Any] = dict(vars(self), _file=None, _first_batches=[])
        if self._first_batches:
            state |= {"_position": self.position, "_chosen": None, "_is_choice_latest": False}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._file is None:
            self._key = os.getpid(), id(self)
        cursors[self._key] = self


def _receipt_after(share: _Share, steps: int) -> BatchReceipt:
    latest, position = share.latest, share.start.after(steps)
    return BatchReceipt(
        latest.cursor, latest.pass_number, latest.moves, share.earlier + steps, position
    )


def _keep(latest: dict[Any, T], key: object, value: T, each_pass: int = 1) -> None:
    """Add an entry to a dict that holds only those of the latest passes."""
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > _PASSES_KEPT * each_pass:
        del latest[next(iter(latest))]
