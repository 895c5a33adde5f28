"""From planned rows to batches, with the reading done ahead in bounded memory.

A *window* is a run of batches whose samples lie close together, about a pool of them. While one
window is consumed the next is fetched, into two buffers that take turns. Threads do the work that
is mostly moving bytes, which needs no GIL: fetching, and making large batches while the consumer
is busy with a step. Otherwise the consumer makes them, which is faster than a hand-over.
"""

import os
import sys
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
from wds_load.ranges import Readers
from wds_load.storage.threads import PerProcess, Transfers

T = TypeVar("T")

LARGE_BATCH_BYTES = 512 << 10
SLOW_STEP_SECONDS = 0.005
_BATCHES_AHEAD = 5


def read_batches(
    catalog: Catalog, windows: Iterable[Window], make: Callable[[Fetch, int], T]
) -> Generator[T, None, None]:
    """`make(fetch, number)` for each batch of each window, such as `Fetch.samples`.

    The generator survives a fork, and closing it ends the threads.
    """
    readers, maker = Readers(catalog), PerProcess(partial(Transfers, 1))
    # A generator that lives until Python ends is closed when modules are already empty.
    ending = sys.is_finalizing
    try:
        fetching: deque[Fetch] = deque()
        spare = memoryview(b"")
        for window in windows:
            fetching.append(Fetch(catalog, window, readers, spare))
            if len(fetching) == 2:
                yield from _batches(fetching[0], make, maker)
                spare = fetching.popleft().ranges.buffer
        while fetching:
            yield from _batches(fetching.popleft(), make, maker)
    finally:
        if not ending():
            maker.get().shutdown(wait=False, cancel_futures=True)
            readers.stop()


def read_samples(catalog: Catalog, rows: Ints, window_bytes: int = 32 << 20) -> Iterator[Sample]:
    """Those rows, in the order given."""
    held = np.cumsum(catalog.counts.column("size", rows)) // window_bytes
    runs = np.split(rows, np.flatnonzero(np.diff(held)) + 1) if len(rows) else []
    windows = (Window(run, np.arange(len(run) + 1)) for run in runs)
    return read_batches(catalog, windows, lambda fetch, number: fetch.samples(number)[0])


def _batches(
    fetch: Fetch, make: Callable[[Fetch, int], T], maker: PerProcess[Transfers]
) -> Iterator[T]:
    count, made = len(fetch), partial(make, fetch)
    if fetch.mean_batch_bytes < LARGE_BATCH_BYTES:
        yield from map(made, range(count))
        return
    ahead: dict[int, Future[T]] = {}
    process, away = os.getpid(), 0.0
    for number in range(count):
        if process != os.getpid():
            ahead, process = {}, os.getpid()
        batch = ahead.pop(number).result() if number in ahead else made(number)
        # Several at a time, since waking the thread is most of what a step then waits for.
        if away > SLOW_STEP_SECONDS and len(ahead) < 2:
            for later in range(number + 1 + len(ahead), min(count, number + 1 + _BATCHES_AHEAD)):
                ahead[later] = maker.get().submit(made, later)
        left = time.monotonic()
        yield batch
        away = time.monotonic() - left
