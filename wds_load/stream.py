"""From planned rows to checked samples: large forward ranges, fetched ahead on threads.

A *window* is a run of batches whose samples lie close together, about a pool of them. While one
window is consumed the next is fetched, so at most two are in memory. The threads only move bytes,
which needs no GIL; checking and decoding are the consumer's, a batch at a time.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from wds_load.catalog import Catalog, Ints
from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.record import decode_lazily
from wds_load.format.sample import Sample
from wds_load.storage import Transfers

# Short enough that a store does not close an idle connection under a slow consumer.
RANGE_BYTES = 4 << 20
# Reading through a smaller gap costs less than another request.
GAP_BYTES = 256 << 10


@dataclass(frozen=True)
class Window:
    """Batch `i` is `rows[bounds[i]:bounds[i + 1]]`. A row may come more than once."""

    rows: Ints
    bounds: Ints


def read_batches(
    catalog: Catalog, windows: Iterable[Window]
) -> Generator[list[Sample], None, None]:
    """Each batch's samples, in order. Closing the generator stops the threads."""
    threads = max((store.concurrency for store, _ in catalog.datasets), default=1)
    executor = Transfers(threads)
    try:
        fetching: deque[_Fetch] = deque()
        for window in windows:
            fetching.append(_Fetch(catalog, window, executor))
            if len(fetching) == 2:
                yield from fetching.popleft().batches()
        while fetching:
            yield from fetching.popleft().batches()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def read_samples(catalog: Catalog, rows: Ints, window_bytes: int = 32 << 20) -> Iterator[Sample]:
    """Those rows, in the order given."""
    held = np.cumsum(catalog.counts.column("size", rows)) // window_bytes
    runs = np.split(rows, np.flatnonzero(np.diff(held)) + 1) if len(rows) else []
    for batch in read_batches(catalog, (Window(run, np.arange(len(run) + 1)) for run in runs)):
        yield from batch


class _Fetch:
    """One window's ranges, requested in the order in which its batches need them."""

    def __init__(self, catalog: Catalog, window: Window, executor: Transfers) -> None:
        self._catalog, self._window = catalog, window
        rows, first_use, self._places = np.unique(window.rows, True, True)
        self._shards, starts, ends = catalog.members(rows)
        self._starts = starts
        apart = (np.diff(self._shards) != 0) | (starts[1:] - ends[:-1] > GAP_BYTES)
        runs = np.concatenate(([0], np.cumsum(apart)))
        within_run = starts - starts[np.searchsorted(runs, runs)]
        opens = np.concatenate(([True], apart | (np.diff(within_run // RANGE_BYTES) != 0)))
        firsts = np.flatnonzero(opens)
        lasts = np.append(firsts[1:], len(rows))
        self._ranges = np.cumsum(opens) - 1

        # Where a range is mostly gaps, only its members are kept, back to back.
        self._lengths = ends - starts
        before = np.cumsum(self._lengths) - self._lengths
        spans = ends[lasts - 1] - starts[firsts]
        sparse = np.add.reduceat(self._lengths, firsts) < 0.9 * spans
        opener = firsts[self._ranges]
        self._offsets = np.where(
            sparse[self._ranges], before - before[opener], starts - starts[opener]
        )

        self._futures: dict[int, Future[memoryview]] = {}
        for number in np.argsort(np.minimum.reduceat(first_use, firsts)).tolist():
            inside = slice(firsts[number], lasts[number])
            shard = int(self._shards[inside.start])
            self._futures[number] = executor.submit(
                _read_range, catalog, shard, starts[inside], ends[inside], sparse[number]
            )

    def batches(self) -> Iterator[list[Sample]]:
        counts, rows, places = self._catalog.counts, self._window.rows, self._places
        columns = (self._ranges[places], self._offsets[places], self._lengths[places])
        ranges, offsets, lengths = (column.tolist() for column in columns)
        sizes, checksums = (counts.column(name, rows).tolist() for name in ("size", "checksum"))
        ready: dict[int, memoryview] = {}
        for first, last in pairwise(self._window.bounds.tolist()):
            batch = []
            for i in range(first, last):
                data = ready.get(ranges[i])
                if data is None:
                    data = ready[ranges[i]] = self._futures[ranges[i]].result()
                member = data[offsets[i] : offsets[i] + lengths[i]]
                if tar.member_checksum(member) != checksums[i]:
                    raise self._damaged(i, "does not match its checksum")
                try:
                    batch.append(decode_lazily(member[tar.BLOCK : tar.BLOCK + sizes[i]], "it"))
                except DatasetError as error:
                    raise self._damaged(i, f"cannot be read ({error})") from None
            yield batch

    def _damaged(self, i: int, fault: str) -> DatasetError:
        place = self._places[i]
        return DatasetError(
            f"{self._catalog.describe(self._shards[place])} is altered or replaced: the sample at "
            f"byte {self._starts[place]} {fault}. `wds-inspect verify` lists all the damage."
        )


def _read_range(catalog: Catalog, shard: int, starts: Ints, ends: Ints, sparse: bool) -> memoryview:
    file, start = catalog.shards[shard].tar, int(starts[0])
    data = np.empty(ends[-1] - start, np.uint8).data
    size = catalog.shard_stores[shard].read_into(file.path, start, data)
    if size != file.size:
        raise DatasetError(
            f"{catalog.describe(shard)} is cut or replaced: it has {size} bytes, not {file.size}"
        )
    if sparse:
        spans = zip((starts - start).tolist(), (ends - start).tolist(), strict=True)
        return memoryview(b"".join([data[a:b] for a, b in spans]))
    return data
