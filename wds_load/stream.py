"""From planned rows to batches, with the reading done ahead in bounded memory.

A *window* is a run of batches whose samples lie close together, about a pool of them. While one
window is consumed the next is fetched, into two buffers that take turns. Threads do the work that
is mostly moving bytes, which needs no GIL: fetching, and making large batches while the consumer
is busy with a step. Otherwise the consumer makes them, which is faster than a hand-over.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np

from wds_load.catalog import Catalog, Ints
from wds_load.fetch import Fetch, Window
from wds_load.format.sample import Sample
from wds_load.storage.threads import PerProcess, Transfers

T = TypeVar("T")

# Enough to hide a store's latency. More only queue for the GIL, which TLS takes for every record.
MAX_THREADS = 8
LARGE_BATCH_BYTES = 512 << 10
SLOW_STEP_SECONDS = 0.005
_BATCHES_AHEAD = 2


def read_batches(
    catalog: Catalog, windows: Iterable[Window], make: Callable[[list[Sample]], T]
) -> Generator[T, None, None]:
    """`make` of each batch's samples, in order. It survives a fork; closing it ends the threads."""
    threads = min(MAX_THREADS, max(store.concurrency for store, _ in catalog.datasets))
    readers, maker = (PerProcess(partial(Transfers, count)) for count in (threads, 1))
    try:
        fetching: deque[Fetch] = deque()
        spare = memoryview(b"")
        for window in windows:
            fetching.append(Fetch(catalog, window, readers, spare))
            if len(fetching) == 2:
                yield from _batches(fetching[0], make, maker)
                spare = fetching.popleft().buffer
        while fetching:
            yield from _batches(fetching.popleft(), make, maker)
    finally:
        for executor in (maker, readers):
            executor.get().shutdown(wait=False, cancel_futures=True)


def read_samples(catalog: Catalog, rows: Ints, window_bytes: int = 32 << 20) -> Iterator[Sample]:
    """Those rows, in the order given."""
    held = np.cumsum(catalog.counts.column("size", rows)) // window_bytes
    runs = np.split(rows, np.flatnonzero(np.diff(held)) + 1) if len(rows) else []
    windows = (Window(run, np.arange(len(run) + 1)) for run in runs)
    return read_batches(catalog, windows, lambda samples: samples[0])


def _batches(
    fetch: Fetch, make: Callable[[list[Sample]], T], maker: PerProcess[Transfers]
) -> Iterator[T]:
    bounds, large = fetch.window.bounds.tolist(), fetch.mean_batch_bytes >= LARGE_BATCH_BYTES

    def made(number: int) -> T:
        return make(fetch.take(bounds[number], bounds[number + 1]))

    count = len(bounds) - 1
    if not large:
        yield from map(made, range(count))
        return
    ahead: dict[int, Future[T]] = {}
    process, away = os.getpid(), 0.0
    for number in range(count):
        if process != os.getpid():
            ahead, process = {}, os.getpid()
        batch = ahead.pop(number).result() if number in ahead else made(number)
        if away > SLOW_STEP_SECONDS:
            for later in range(number + 1 + len(ahead), min(count, number + 1 + _BATCHES_AHEAD)):
                ahead[later] = maker.get().submit(made, later)
        left = time.monotonic()
        yield batch
        away = time.monotonic() - left
