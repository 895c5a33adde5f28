"""What passes between the training process and its `DataLoader` workers.

Workers read ahead, so only the training process knows which batches its loop has taken. Each item
that a worker makes therefore travels with *receipts* for the batches that went into it, which are
given to their cursors when the DataLoader hands that item out. torch has no hooks for this, so this
module wraps its fetcher and its iterators, and torchdata's `state_dict`. Other datasets' items and
states pass through as they are.

Persistent workers never get another copy of the loader, so before each pass its cursor is written
to a shared *record*. There too the workers agree on where their pass begins, and on which of a
StatefulDataLoader's states is the most recent.
"""

import fcntl
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partialmethod
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from wds_load.errors import StateError

# The room for each record in its process's file. Only what is written takes space.
_RECORD_BYTES = 1 << 24
_record_numbers = itertools.count()
#: The `WorkerCursor` of each loader, by the process that made it and its `id` there.
cursors: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()


@cache
def _descriptor_of(process: int) -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedCursor(msgspec.Struct):
    """A cursor's fields. `revision` counts their writings. No position is the sampler's start."""

    revision: int = 0
    moves: int = 0
    position: dict[str, Any] | None = None
    chosen_epoch: int | None = None
    is_restored: bool = False
    has_gaps: bool = False


class Restore(msgspec.Struct):
    """The workers that have loaded a state, and the mark of the most recent of those states."""

    siblings: str = ""
    members: set[int] = set()
    mark: tuple[int, int, int] = (0, 0, 0)


class Record(msgspec.Struct):
    cursor: SharedCursor = msgspec.field(default_factory=SharedCursor)
    last_pass: int = 0
    #: By its workers' name, each recent pass's number and the cursor as it began.
    passes: dict[str, tuple[int, SharedCursor]] = {}
    #: By a worker's process, the pass that it came to the end of, and the steps and cursor there.
    ends: dict[int, tuple[int, int, SharedCursor]] = {}
    restore: Restore = msgspec.field(default_factory=Restore)


class RecordFile:
    """One record, in a nameless file that workers inherit. A lock on it ends with its holder."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._offset = next(_record_numbers) * _RECORD_BYTES
        self._descriptor = _descriptor_of(self.owner)

    @contextmanager
    def locked(self) -> Iterator[Record]:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, self._offset)
        try:
            size = int.from_bytes(os.pread(self._descriptor, 4, self._offset))
            before = os.pread(self._descriptor, size, self._offset + 4)
            record = msgspec.json.decode(before or b"{}", type=Record)
            yield record
            if size or record != Record():
                data = msgspec.json.encode(record)
                os.pwrite(self._descriptor, len(data).to_bytes(4) + data, self._offset)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self._offset)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _descriptor=state["_descriptor"].detach())


@dataclass
class BatchReceipt:
    """Batch number `taken` of a pass ends at `position`. The pass began at the cursor's `moves`."""

    cursor: tuple[int, int]
    pass_number: int
    moves: int
    taken: int
    position: Any


# Inside torch's DataLoader


class _Delivery(NamedTuple):
    """It is a tuple so that `pin_memory=True` finds the item."""

    item: Any
    receipts: list[BatchReceipt]


class Fetcher(fetch._IterableDatasetFetcher):
    """A worker makes one for each pass, and calls `fetch` for each item."""

    count = 0
    receipts: list[BatchReceipt] = []  # noqa: RUF012 (one list for the whole worker)

    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        worker = get_worker_info()
        self._is_workers = worker is not None and dataset is worker.dataset
        if self._is_workers:
            Fetcher.count += 1
            Fetcher.receipts = []
        super().__init__(dataset, *args, **kwargs)

    def fetch(self, possibly_batched_index: Any) -> Any:
        item = super().fetch(possibly_batched_index)  # type: ignore[no-untyped-call]
        if not (self._is_workers and Fetcher.receipts):
            return item
        receipts, Fetcher.receipts = Fetcher.receipts, []
        return _Delivery(item, receipts)


def _next_item(iterator: Any, next_delivery: Any = _BaseDataLoaderIter.__next__) -> Any:
    """torch's `__next__`, which also tells the cursors. Loops live as long as their iterator."""
    # By each cursor that has fed it, the loop that is under way, or `None`.
    loops = vars(iterator).setdefault("_wds_loops", {})
    try:
        delivery = next_delivery(iterator)
    except StopIteration:
        if workers := [worker.pid for worker in getattr(iterator, "_workers", ())]:
            for cursor in list(cursors.values()):
                cursor.finish(workers, loops)
            loops.update(dict.fromkeys(loops))
        raise
    if not isinstance(delivery, _Delivery):
        return delivery
    is_kept = iterator._persistent_workers or hasattr(iterator, "state_dict")
    for receipt in delivery.receipts:
        cursors[receipt.cursor].receive(receipt, loops, is_kept)
    return delivery.item


def _begin_pass(
    iterator: Any, loader: Any, first_iter: bool = False, reset: Any = _BaseDataLoaderIter._reset
) -> None:
    """torch's `_reset`, which is called again for each later pass of persistent workers."""
    if hasattr(iterator, "state_dict"):
        _wrap_stateful_dataloader()
    for cursor in () if first_iter else list(cursors.values()):
        cursor.share()
    reset(iterator, loader, first_iter)


def note_source(iterator: Any, cursor: tuple[int, int]) -> None:
    """Without workers there are no receipts, so a cursor tells an iterator that it feeds it."""
    vars(iterator).setdefault("_wds_loops", {}).setdefault(cursor)
    if hasattr(iterator, "state_dict"):
        _wrap_stateful_dataloader()


@cache
def _wrap_stateful_dataloader() -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]

    StatefulDataLoader.state_dict = partialmethod(_checked_state, StatefulDataLoader.state_dict)


def _checked_state(batches: Any, state_dict: Any) -> Any:
    """torchdata's `state_dict`, which then says where the next loop would go on."""
    sources = [*getattr(batches._iterator, "_wds_loops", ())]
    looking = [cursors[key] for key in sources if key in cursors and cursors[key].has_open_look]
    # It keeps its latest iterator, so only this count, of that attribute and the call's argument,
    # shows that the loop has dropped it.
    if looking and sys.getrefcount(batches._iterator) == 2:
        for cursor in looking:
            cursor.end_look()
        iter(batches)
    state = state_dict(batches)
    own = state["_snapshot"]["_worker_snapshots"]["worker_0"] if batches.num_workers else state
    if sources and own["dataset_state"] is own["fetcher_state"]["dataset_iter_state"] is None:
        raise StateError(
            f"a {type(batches.dataset).__name__} has no state, so this StatefulDataLoader would "
            "resume in another epoch than its loader is in. Give that class a state_dict and a "
            "load_state_dict that call the loader's"
        )
    return state


def _before_fork() -> None:
    for cursor in list(cursors.values()):
        cursor.own_file()


fetch._IterableDatasetFetcher = Fetcher  # type: ignore[misc]
_BaseDataLoaderIter.__next__ = _next_item  # type: ignore[method-assign, assignment]
_BaseDataLoaderIter._reset = _begin_pass  # type: ignore[method-assign, assignment]
os.register_at_fork(before=_before_fork)
