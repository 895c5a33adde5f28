"""From planned rows to batches, with the reading done ahead in bounded memory.

A *window* is a run of batches whose samples lie close together, about a pool of them. While one
window is consumed the next is fetched, into two buffers that take turns. Threads fetch, and one
makes the next batches while the consumer is busy with a step. A consumer that is never busy makes
them itself, which is faster than a hand-over.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.read.fetch import Fetch, Window
from wds_load.read.ranges import make_readers
from wds_load.storage.threads import PerProcess, Transfers

T = TypeVar("T")

SLOW_STEP_SECONDS = 0.005
_WINDOW_BYTES = 32 << 20


def read_batches(
    catalog: Catalog, windows: Iterable[Window], make: Callable[[Fetch, int], Iterable[T]]
) -> Generator[T, None, None]:
    """The batches of `make(fetch, group)`, such as `Fetch.samples`, for each window's groups.

    The generator survives a fork, and closing it ends the threads.
    """
    readers, maker = make_readers(catalog), PerProcess(partial(Transfers, 1))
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
            for threads in (maker, readers):
                threads.get().shutdown(wait=False, cancel_futures=True)


def read_samples(catalog: Catalog, rows: Ints) -> Iterator[Sample]:
    """Those rows, in the order given."""
    held = np.cumsum(catalog.counts.column("size", rows)) // _WINDOW_BYTES
    runs = np.split(rows, np.flatnonzero(np.diff(held)) + 1) if len(rows) else []
    windows = (Window(run, np.arange(len(run) + 1)) for run in runs)
    return read_batches(catalog, windows, lambda fetch, group: chain(*fetch.samples(group)))


def _batches(
    fetch: Fetch, make: Callable[[Fetch, int], Iterable[T]], maker: PerProcess[Transfers]
) -> Iterator[T]:
    ahead: Future[list[T]] | None = None
    process, slow = os.getpid(), False
    for group in range(len(fetch)):
        batches = ahead.result() if ahead and process == os.getpid() else make(fetch, group)
        ahead, process = None, os.getpid()
        if slow and group + 1 < len(fetch):
            ahead = maker.get().submit(lambda later: list(make(fetch, later)), group + 1)
        started, count = time.monotonic(), 0
        for batch in batches:
            count += 1
            yield batch
        slow = time.monotonic() - started > count * SLOW_STEP_SECONDS
