"""Prefetching: a stream's items, made ahead of the loop that takes them, and how long that waits.

A stream is a plain iterator that can be opened at any item. It hands its requests to the *reader*
threads, and is itself advanced by one *prefetch* thread while the loop is busy with a step. A loop
that is never busy advances the stream itself, which is faster than a hand-over.

Some work is too costly to do for a loop that may not want it, such as decoding images. When a loop
first does want it of a batch, it leaves a `Demand`. The stream's `Lookahead` then does that work
for the batches that follow, on a pool of threads.
"""

import math
import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from wds_load.errors import DatasetError, UsageError
from wds_load.index.catalog import Catalog
from wds_load.reading.ranges import reader_threads
from wds_load.storage import CancellableExecutor
from wds_load.storage.concurrency import PerProcess
from wds_load.storage.store import COUNTERS, Traffic

if TYPE_CHECKING:
    from wds_load.batch.batch import Batch

T = TypeVar("T")

# So many items are made ahead, or fewer if that many batches would pass the bytes.
PREFETCH_DEPTH = 8
PREFETCH_BYTES = 256 << 20
# The most that a lookahead's results take, but for a single batch that needs more.
LOOKAHEAD_BYTES = 512 << 20
TRANSFORM_THREADS = 4
SLOW_STEP_SECONDS = 0.005
# After a slow step, prefetching waits so long. It would take the GIL as the loop moves its batch.
HEAD_START_SECONDS = 0.001
# A loop that takes a lookahead's results needs longer, and gets a twentieth of its step up to this.
TASKS_HEAD_START_SECONDS = 0.02
_MOST_TASK_THREADS = 16
_END: Any = object()
# Cheaper to look at for every item than the process id, which is a system call.
_forks = 0


class Readings:
    """One process's counts. Only the thread that takes the batches adds to them."""

    def __init__(self, traffic: list[Traffic]) -> None:
        self._traffic = traffic
        self._before = self._totals()
        self._batches = self._samples = self._skipped = 0
        self._waited = self._useful = self._spent = 0.0

    def add(self, batch: "Batch", waited: float) -> None:
        self._batches += 1
        self._waited += waited
        self._skipped += len(batch.skipped_ids)
        if not batch.repeated:
            self._samples += len(batch.sample_ids)
        if cost := batch.step_cost:
            self._useful += cost[0]
            self._spent += cost[1]

    def stats(self) -> dict[str, float]:
        totals = self._totals()
        return {
            "batches": self._batches,
            "samples": self._samples,
            "skipped_samples": self._skipped,
            "waited_seconds": self._waited,
            **{name: totals[name] - self._before[name] for name in COUNTERS},
            **({"useful_share": float(self._useful / self._spent)} if self._spent else {}),
        }

    def _totals(self) -> Counter[str]:
        return sum((Counter(traffic.totals()) for traffic in self._traffic), Counter())


class Meter:
    """A loader's readings. Like the stores' counters, they start anew after a fork or pickling."""

    def __init__(self, catalogs: Iterable[Catalog]) -> None:
        stores = (store for catalog in catalogs for store, _ in catalog.datasets)
        distinct = {id(store.traffic): store.traffic for store in stores}
        self.readings = PerProcess(partial(Readings, list(distinct.values())))

    def stats(self) -> dict[str, float]:
        return self.readings.get().stats()


@dataclass(frozen=True)
class Task:
    """A piece of a batch's work. Tasks with equal keys have the same result, of `nbytes` bytes."""

    key: Hashable
    nbytes: int
    run: Callable[[], Any]


@dataclass
class Demand:
    """What a loop has asked of a loader's batches. It lasts from one epoch to the next."""

    #: The GPU that they are moved to, for which they are pinned.
    device: Any = None
    #: Gives a batch's tasks.
    list_tasks: Callable[[Any], Sequence[Task]] | None = None


# By a meter's readings, which are one loader's in one process: a forked child may not use the GPU.
_demands: weakref.WeakKeyDictionary[object, Demand] = weakref.WeakKeyDictionary()


class Work:
    """One batch's tasks and their results. Its copies, its prompts and its other side share it."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.tasks = {task.key: task for task in tasks}
        self.nbytes = sum(task.nbytes for task in self.tasks.values())
        self.futures: dict[Hashable, Future[Any]] = {}
        self.started = False


class Lookahead:
    """Runs the demanded tasks of one stream's batches, in their order, within `LOOKAHEAD_BYTES`.

    A batch's results count until they are taken or the batch is dropped, and not just until it is
    handed out: a trainer takes a whole update's batches before it uses one. Any thread may call.
    """

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self._forks = _forks
        # Reentrant, since the garbage collector may close a stream from within any of these calls.
        self._lock = threading.RLock()
        self._pool: ThreadPoolExecutor | None = _task_threads()
        # An ordered set, which a batch's work leaves when the batch is dropped.
        self._untaken: weakref.WeakKeyDictionary[Work, None] = weakref.WeakKeyDictionary()
        self._last_taken: Callable[[], Work | None] = lambda: None

    def add(self, batch: Any) -> None:
        """Queue a batch's tasks, if any are demanded, and start those for which there is room."""
        if self.demand.list_tasks is None:
            return
        with self._lock:
            if batch.lookahead_work is None:
                batch.lookahead_work = Work(self.demand.list_tasks(batch))
                if batch.lookahead_work.tasks:
                    self._untaken[batch.lookahead_work] = None
            self._start_tasks()

    def take(self, work: Work | None) -> dict[Hashable, Future[Any]]:
        """A batch's futures by key. It keeps them, to be used again, until another is taken."""
        # A forked child has none of the threads that would finish them.
        if work is None or self._forks != _forks:
            return {}
        with self._lock:
            previous = self._last_taken()
            if previous is not None and previous is not work:
                previous.futures = {}
            self._last_taken = weakref.ref(work)
            self._untaken.pop(work, None)
            self._start_tasks()
            return work.futures

    def close(self, cancel: bool) -> None:
        """Start no more tasks, so that the threads end. `cancel` drops those that are queued."""
        if self._forks != _forks:
            return
        with self._lock:
            self._pool = None
            for work in list(self._untaken) if cancel else ():
                for future in work.futures.values():
                    future.cancel()

    def _start_tasks(self) -> None:
        pool = self._pool
        held = 0
        for work in self._untaken:
            is_full = held > 0 and held + work.nbytes > LOOKAHEAD_BYTES
            if pool is None or is_full:
                return
            held += work.nbytes
            if not work.started:
                work.started = True
                work.futures = {key: pool.submit(task.run) for key, task in work.tasks.items()}


def run_tasks(batch: Any, tasks: Sequence[Task]) -> list[Any]:
    """The results of a batch's tasks. Those that its lookahead has not begun are run now."""
    futures = {} if batch.lookahead is None else batch.lookahead.take(batch.lookahead_work)
    with _task_threads() as pool:
        for key, task in {task.key: task for task in tasks}.items():
            if key not in futures or futures[key].cancel():
                futures[key] = pool.submit(task.run)
        return [futures[task.key].result() for task in tasks]


def spare_cores() -> int:
    """This rank's share of the cores, less one for the loop, and at least two."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(2, share - 1)


def _task_threads() -> ThreadPoolExecutor:
    """Its threads are no daemons, because one that is inside torch when Python ends aborts it."""
    return ThreadPoolExecutor(min(spare_cores(), _MOST_TASK_THREADS), "wds-lookahead")


def stream(
    catalogs: Iterable[Catalog],
    open_at: Callable[[int, CancellableExecutor], Iterator[T]],
    prepare: Callable[[T], None] | None = None,
    transform: Callable[[T], Any] | None = None,
    meter: Meter | None = None,
) -> Generator[Any, None, None]:
    """The items of `open_at(items to skip, reader threads)`, or what `transform` makes of them.

    `prepare` does an item's lazy work, and is called only where that is ahead of the loop. An error
    is raised in its item's turn. Closing the generator ends the threads. With a `meter` the items
    are batches: it counts them as they are handed out, and they get a `Lookahead`.
    """
    catalogs = list(catalogs)
    taken = 0
    # A generator that lives until Python ends is closed when modules are already empty.
    is_finalizing = sys.is_finalizing
    while True:
        forks = _forks
        asked_at = time.monotonic()
        readings = meter.readings.get() if meter else None
        lookahead = Lookahead(_demands.setdefault(readings, Demand())) if readings else None
        readers = reader_threads(catalogs)
        ahead = _Prefetcher(prepare, transform, lookahead)
        has_ended = False
        try:
            items: Iterator[Any] = open_at(taken, readers)
            prefetch_until = 0.0 if transform is None else math.inf
            not_before = 0.0
            # A forked child has none of these threads, so it opens the stream again.
            while forks == _forks:
                has_tasks = lookahead is not None and lookahead.demand.list_tasks is not None
                if has_tasks or taken < prefetch_until:
                    ahead.refill(items, not_before, has_tasks)
                if ahead.queue:
                    item, result = ahead.pop()
                else:
                    item = result = next(items, _END)
                    if lookahead is not None and item is not _END:
                        item.lookahead = lookahead
                if item is _END:
                    has_ended = True
                    return
                taken += 1
                handed_out_at = time.monotonic()
                if readings:
                    readings.add(item, handed_out_at - asked_at)
                yield result
                asked_at = time.monotonic()
                busy = asked_at - handed_out_at
                # Trainers may take a whole update's batches at once, and only then be busy.
                if busy > SLOW_STEP_SECONDS:
                    prefetch_until = max(prefetch_until, taken + busy / SLOW_STEP_SECONDS)
                    head_start = HEAD_START_SECONDS
                    if has_tasks:
                        head_start = max(head_start, min(busy / 20, TASKS_HEAD_START_SECONDS))
                    not_before = asked_at + head_start if ahead.queue else 0.0
        finally:
            if not is_finalizing():
                ahead.close()
                readers.shutdown(wait=False, cancel_futures=True)
                if lookahead is not None:
                    # At the end, a trainer may not have used the last batches yet.
                    lookahead.close(cancel=not has_ended)


def check_transform(transform: Callable[[T], Any] | None) -> Callable[[T], Any] | None:
    if transform is not None and not callable(transform):
        raise UsageError(f"transform is {transform!r}: it must be a function of a batch")
    return transform


class _Prefetcher(Generic[T]):
    """A queue of items that the prefetch thread makes, each with its transform's result."""

    def __init__(
        self,
        prepare: Callable[[T], None] | None,
        transform: Callable[[T], Any] | None,
        lookahead: Lookahead | None,
    ) -> None:
        self.queue: deque[tuple[Future[T], Future[Any]]] = deque()
        self._prepare = prepare
        self._transform = transform
        self._lookahead = lookahead
        self._thread = CancellableExecutor(1)
        self._transform_threads = CancellableExecutor(TRANSFORM_THREADS)
        # It is short until a batch's size is known.
        self._depth = PREFETCH_DEPTH if lookahead is None else 2
        self._had_tasks = False

    def refill(self, items: Iterator[T], not_before: float, has_tasks: bool) -> None:
        if has_tasks and not self._had_tasks:
            self._had_tasks = True
            self._add_earlier_batches()
        # Waking a thread is most of what a light step costs the loop, so it is done seldom.
        is_light = self._transform is None and not has_tasks
        if is_light and len(self.queue) > self._depth // 2:
            return
        # The first is handed out at once, so two are needed for one to be ahead.
        while len(self.queue) < max(2, self._depth):
            made = result = self._thread.submit(self._make, items, not_before)
            if self._transform is not None:
                result = self._transform_threads.submit(_transformed, self._transform, made)
            self.queue.append((made, result))

    def pop(self) -> tuple[Any, Any]:
        """The next item, and what is handed out for it."""
        made, result = self.queue.popleft()
        item = made.result()
        if self._lookahead is not None and item is not _END:
            self._lookahead.add(item)
        return item, item if result is made else result.result()

    def close(self) -> None:
        self._transform_threads.shutdown(wait=False, cancel_futures=True)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _make(self, items: Iterator[T], not_before: float) -> T:
        early = not_before - time.monotonic()
        if early > 0:
            time.sleep(early)
        item: Any = next(items, _END)
        if item is _END:
            return cast(T, item)
        if self._lookahead is not None:
            item.lookahead = self._lookahead
        if self._prepare is not None:
            self._prepare(item)
        if self._lookahead is not None:
            self._lookahead.add(item)
            with suppress(DatasetError):
                self._depth = min(PREFETCH_DEPTH, PREFETCH_BYTES // max(1, item.nbytes))
        return cast(T, item)

    def _add_earlier_batches(self) -> None:
        """Queue the tasks of the batches that were made before any were demanded."""
        for made, _ in self.queue:
            is_batch = made.done() and made.exception() is None and made.result() is not _END
            if is_batch and self._lookahead is not None:
                self._lookahead.add(made.result())


def _transformed(transform: Callable[[T], Any], made: Future[T]) -> Any:
    item = made.result()
    return item if item is _END else transform(item)


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
