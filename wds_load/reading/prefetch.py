"""Prefetching: a stream's items, made ahead of the loop that takes them.

A stream is a plain iterator that can be opened at any item. It hands its requests to the *reader*
threads, and is itself advanced by one *prefetch* thread while the loop is busy with a step. A loop
that is never busy advances the stream itself, which is faster than a hand-over.
"""

import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import numpy as np

from wds_load.errors import DatasetError, UsageError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.reading.damage import STRICT, Damage
from wds_load.reading.fetch import fetch_pools
from wds_load.reading.meter import Meter
from wds_load.reading.ranges import reader_threads
from wds_load.sampling.pools import Pool
from wds_load.storage import Transfers

T = TypeVar("T")

PREFETCH_DEPTH, TRANSFORM_THREADS = 8, 4
SLOW_STEP_SECONDS = 0.005
# After a slow step, prefetching waits so long. It would take the GIL as the loop moves its batch.
HEAD_START_SECONDS = 0.001
_SCAN_POOL_BYTES = 32 << 20
_IDS_AT_ONCE = 4096
_END: Any = object()
# Cheaper to look at for every item than the process id, which is a system call.
_forks = 0


def stream(
    catalogs: Iterable[Catalog],
    open_at: Callable[[int, Transfers], Iterator[T]],
    prepare: Callable[[T], None] | None = None,
    transform: Callable[[T], Any] | None = None,
    meter: Meter | None = None,
) -> Generator[Any, None, None]:
    """The items of `open_at(items to skip, reader threads)`, or what `transform` makes of them.

    `prepare` does an item's lazy work, and is called only where that is ahead of the loop. An error
    is raised in its item's turn. Closing the generator ends the threads. `meter` counts items that
    are batches, as they are handed out.
    """
    catalogs, taken = list(catalogs), 0
    # A generator that lives until Python ends is closed when modules are already empty.
    ending = sys.is_finalizing
    while True:
        forks, readers = _forks, reader_threads(catalogs)
        prefetcher, transformers = Transfers(1), Transfers(TRANSFORM_THREADS)
        try:
            readings, asked = meter.readings.get() if meter else None, time.monotonic()
            items, queue = open_at(taken, readers), deque[tuple[Future[Any], Future[Any]]]()
            prefetch_until, not_before = 0.0 if transform is None else math.inf, 0.0
            # A forked child has none of these threads, so it opens the stream again.
            while forks == _forks:
                # Waking a thread is most of what a step costs the loop, so it is done seldom.
                refill = transform is not None or len(queue) <= PREFETCH_DEPTH // 2
                while refill and taken < prefetch_until and len(queue) < PREFETCH_DEPTH:
                    made = done = prefetcher.submit(_prepared, items, prepare, not_before)
                    if transform is not None:
                        done = transformers.submit(_apply, transform, made)
                    queue.append((made, done))
                if queue:
                    made, done = queue.popleft()
                    item = made.result()
                    result = item if done is made else done.result()
                else:
                    item = result = next(items, _END)
                if item is _END:
                    return
                taken, handed_out = taken + 1, time.monotonic()
                if readings:
                    readings.add(item, handed_out - asked)
                yield result
                # Trainers may take a whole update's batches at once, and only then be busy.
                if (busy := (asked := time.monotonic()) - handed_out) > SLOW_STEP_SECONDS:
                    prefetch_until = max(prefetch_until, taken + busy / SLOW_STEP_SECONDS)
                    not_before = asked + HEAD_START_SECONDS if queue else 0.0
        finally:
            for threads in () if ending() else (transformers, prefetcher, readers):
                threads.shutdown(wait=False, cancel_futures=True)


def check_transform(transform: Callable[[T], Any] | None) -> Callable[[T], Any] | None:
    if transform is not None and not callable(transform):
        raise UsageError(f"transform is {transform!r}: it must be a function of a batch")
    return transform


def read_samples(catalog: Catalog, rows: Ints, damage: Damage = STRICT) -> Iterator[Sample]:
    """The samples at those rows, in the order given, less those that `damage` leaves out."""
    return (sample for sample in _scan(catalog, rows, damage) if not isinstance(sample, str))


def look_up(catalog: Catalog, rows: Ints, damage: Damage) -> list[Sample]:
    """The samples at those rows. Each was asked for by itself, so none can be left out."""
    samples = list(_scan(catalog, rows, Damage(skip=damage.skip)))
    if skipped := [sample for sample in samples if isinstance(sample, str)]:
        raise DatasetError(f"sample {skipped[0]} is in skip=: look it up in a Dataset without that")
    return cast(list[Sample], samples)


def first_sound(catalog: Catalog, rows: Ints, damage: Damage) -> tuple[int, Sample]:
    """The first sample among those rows that is not left out, and its place among them."""
    for start in range(0, len(rows), _IDS_AT_ONCE):
        some = rows[start : start + _IDS_AT_ONCE]
        # `skip=` may hold a whole task, which would take hours to read one by one.
        ids = catalog.keys_of(some).sample_ids() if damage.skip else [""] * len(some)
        for place in (place for place, name in enumerate(ids, start) if name not in damage.skip):
            for sample in read_samples(catalog, rows[place : place + 1], damage):
                return place, sample
    raise DatasetError("every sample is damaged or in skip=, so no batch can be made")


def _scan(catalog: Catalog, rows: Ints, damage: Damage) -> Iterator[Sample | str]:
    def open_at(skipped: int, readers: Transfers) -> Iterator[Sample | str]:
        rest = rows[skipped:]
        held = np.cumsum(catalog.counts.column("size", rest)) // _SCAN_POOL_BYTES
        runs = np.split(rest, np.flatnonzero(np.diff(held)) + 1) if len(rest) else []
        pools = (Pool(run, np.arange(len(run) + 1)) for run in runs)
        for _, fetch in fetch_pools(catalog, pools, readers, damage):
            yield from (sample for (sample,) in fetch.samples())

    return stream([catalog], open_at)


def _prepared(items: Iterator[T], prepare: Callable[[T], None] | None, not_before: float) -> T:
    if (early := not_before - time.monotonic()) > 0:
        time.sleep(early)
    item: T = next(items, _END)
    if prepare and item is not _END:
        prepare(item)
    return item


def _apply(transform: Callable[[T], Any], made: Future[T]) -> Any:
    item = made.result()
    return item if item is _END else transform(item)


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
