"""The bytes of some tar members: read in large forward ranges on threads, and copied out of those.

A range of a local file is only brought into the page cache, which is then the shuffle buffer.
Members are copied straight from there.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import pairwise

import numpy as np

from wds_load.errors import DatasetError, StoreError
from wds_load.format.spans import Ints
from wds_load.format.tables import concatenated_ranges
from wds_load.format.tar import BLOCK
from wds_load.index.catalog import Catalog
from wds_load.storage.bulk_reads import BulkRead
from wds_load.storage.concurrency import CancellableExecutor
from wds_load.storage.store import Resident, lazy_buffer

# Every request costs the store and its client some CPU.
RANGE_BYTES = 16 << 20
# Reading through a smaller gap costs less than another request.
GAP_BYTES = 256 << 10
# Requests under way hide a store's latency, and the limit on each connection's rate.
MAX_REQUESTS = 6

#: In place of a spare buffer, where there is none.
NO_BUFFER = memoryview(b"")
# In place of a cached file's descriptor: a range that is in the buffer, or not yet waited for.
_IN_BUFFER, _UNSEEN = -1, -2
# By a stream's reader threads, so that a mixture does not have one for each key.
_helpers = weakref.WeakKeyDictionary[CancellableExecutor, CancellableExecutor]()


def reader_threads(catalogs: Iterable[Catalog]) -> CancellableExecutor:
    """One set for all of a stream's datasets. Each thread starts when it is first needed."""
    most = max(store.concurrency for catalog in catalogs for store, _ in catalog.datasets)
    return CancellableExecutor(min(MAX_REQUESTS, most), take_turns=True)


class Ranges:
    """The ranges that hold the members at `rows`, requested in the order in which those are needed.

    Reading begins at once, into `spare` if that fits. Member `i` is in range `_numbers[i]`, at
    `_in_file[i]` of its shard and `_in_buffer[i]` of `buffer`.
    """

    def __init__(
        self, catalog: Catalog, rows: Ints, threads: CancellableExecutor, spare: memoryview
    ) -> None:
        self._catalog = catalog
        self._rows = rows
        self._threads = threads
        stored, inverse = np.unique(rows, return_inverse=True)
        shards, starts, ends = catalog.members(stored)
        firsts = _range_starts(shards, starts, ends)
        lasts = np.append(firsts[1:], len(stored))
        numbers = np.repeat(np.arange(len(firsts)), lasts - firsts)

        # A range is read in place. Of one with many gaps, only the members are kept.
        lengths = ends - starts
        is_sparse = np.add.reduceat(lengths, firsts) < 0.9 * (ends[lasts - 1] - starts[firsts])
        strides = np.where(is_sparse[numbers], lengths, np.diff(starts, append=0))
        strides[lasts - 1] = lengths[lasts - 1]
        edges = np.append(0, np.cumsum(strides))
        needed = int(edges[-1])
        # Fetches differ a little in size. Memory that is never written costs nothing.
        self.buffer = spare if needed <= len(spare) <= 2 * needed else lazy_buffer(needed * 9 // 8)
        self._numbers = numbers[inverse]
        self._in_file = starts[inverse]
        self._in_buffer = edges[inverse]

        self._descriptors = np.full(len(firsts), _UNSEEN)

        first_uses = np.full(len(firsts), len(rows))
        np.minimum.at(first_uses, self._numbers, np.arange(len(rows)))
        # Cached files stay open for as long as this object lives, here or in a request's result.
        self._files: list[Resident] = []
        self._requests: dict[int, Future[Resident | None]] = {}
        range_shards, range_starts = shards[firsts].tolist(), starts[firsts].tolist()
        range_ends = ends[lasts - 1].tolist()
        for number in np.argsort(first_uses).tolist():
            shard, span = range_shards[number], (range_starts[number], range_ends[number])
            # Asking takes less time than handing the question to a thread.
            if file := _cached_file(catalog, shard, *span, may_load=False):
                self._files.append(file)
                self._descriptors[number] = file.descriptor
                continue
            own = slice(firsts[number], lasts[number])
            into = self.buffer[edges[own.start] : edges[own.stop]]
            self._requests[number] = threads.submit(
                _read_range, catalog, shard, starts[own], ends[own], into
            )

    @property
    def were_cached(self) -> bool:
        """Whether none of them had to be requested."""
        return not self._requests

    def joined(self, own: slice, sizes: Ints) -> memoryview:
        """The first `sizes` bytes of each of those members, end to end in new memory."""
        read_into = self.reader(own, 0)
        edges = [0, *sizes.cumsum().tolist()]
        data = np.empty(edges[-1], np.uint8).data
        for i, (start, end) in enumerate(pairwise(edges)):
            read_into(i, data[start:end])
        return data

    def join_ahead(self, own: slice, sizes: Ints) -> Callable[[], memoryview | None]:
        """Have the helper make `joined`, for sizes of whole blocks. Returns a function to wait.

        That gives `None` where it could not be done in one call, which is all that spares the GIL.
        """
        # A range that is late, or has failed, must not hold up the batches before it.
        if not self.have_arrived(own):
            return lambda: None
        descriptors = self._wait_for(own)
        if descriptors.max() == _IN_BUFFER:
            blocks = np.ndarray((len(self.buffer) // BLOCK, BLOCK), np.uint8, self.buffer)
            firsts = self._in_buffer[own] // BLOCK
            wanted = concatenated_ranges(firsts, firsts + sizes // BLOCK)
            return self.helper.submit(lambda: blocks.take(wanted, 0).ravel().data).result
        if descriptors.min() == _IN_BUFFER:
            return lambda: None
        reads = BulkRead(descriptors, self._in_file[own], sizes)
        # The thread holds the files, so that they stay open.
        return self.helper.submit(lambda *_: reads.run(), self._files, self._requests).result

    def reader(self, own: slice, starts: Ints | int) -> Callable[[int, memoryview], None]:
        """A function that fills a buffer from the `i`-th of those members, from `starts[i]` on.

        A short read fails the checksum later.
        """
        found = self._wait_for(own)
        places = np.where(found == _IN_BUFFER, self._in_buffer[own], self._in_file[own])
        descriptors, offsets = found.tolist(), (places + starts).tolist()

        def read_into(i: int, into: memoryview) -> None:
            if descriptors[i] == _IN_BUFFER:
                into[:] = self.buffer[offsets[i] : offsets[i] + len(into)]
                return
            try:
                os.preadv(descriptors[i], (into,), offsets[i])
            except OSError as error:
                raise self._failure(own.start + i, error) from None

        return read_into

    def have_arrived(self, members: slice) -> bool:
        return all(_has_result(self._requests[number]) for number in self._unseen(members))

    @property
    def helper(self) -> CancellableExecutor:
        """One more thread beside the readers, which may be busy with the next shuffle buffer."""
        if self._threads not in _helpers:
            thread = _helpers[self._threads] = CancellableExecutor(1)
            weakref.finalize(self._threads, thread.shutdown, wait=False)
        return _helpers[self._threads]

    def _wait_for(self, members: slice) -> Ints:
        """Each member's cached file, or `_IN_BUFFER`."""
        for number in self._unseen(members):
            file = self._requests[number].result()
            self._descriptors[number] = file.descriptor if file else _IN_BUFFER
        return self._descriptors[self._numbers[members]]

    def _unseen(self, members: slice) -> Iterable[int]:
        numbers = self._numbers[members]
        return dict.fromkeys(numbers[self._descriptors[numbers] == _UNSEEN].tolist())

    def _failure(self, member: int, error: OSError) -> StoreError:
        shard, _, _ = self._catalog.members(self._rows[member : member + 1])
        return StoreError(f"{self._catalog.describe(shard.item())}: {error.strerror}")


def _has_result(future: Future[Resident | None]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _range_starts(shards: Ints, starts: Ints, ends: Ints) -> Ints:
    """For members in stored order, the indices at which a new request begins."""
    apart = np.append(True, (np.diff(shards) != 0) | (starts[1:] - ends[:-1] > GAP_BYTES))
    within_run = starts - starts[np.flatnonzero(apart)][np.cumsum(apart) - 1]
    return np.flatnonzero(apart | (np.diff(within_run // RANGE_BYTES, prepend=0) != 0))


def _cached_file(
    catalog: Catalog, shard: int, start: int, end: int, may_load: bool
) -> Resident | None:
    """As `Store.resident`. A file of the wrong size is left to a plain read, which refuses it."""
    file = catalog.shard_stores[shard].resident(catalog.path(shard), start, end, may_load)
    return file if file and file.size == catalog.shards[shard].tar.size else None


def _read_range(
    catalog: Catalog, shard: int, starts: Ints, ends: Ints, into: memoryview
) -> Resident | None:
    """Read one range, or have it cached. A shorter `into` takes the members without the gaps."""
    store, path = catalog.shard_stores[shard], catalog.path(shard)
    expected_size = catalog.shards[shard].tar.size
    first, span = int(starts[0]), int(ends[-1] - starts[0])
    if file := _cached_file(catalog, shard, first, first + span, may_load=True):
        return file
    data = into if len(into) == span else lazy_buffer(span)
    size = store.read_into(path, first, data)
    if size != expected_size:
        name = catalog.describe(shard)
        raise DatasetError(f"{name} is cut or replaced: it has {size} bytes, not {expected_size}")
    if data is not into:
        spans = zip((starts - first).tolist(), (ends - first).tolist(), strict=True)
        into[:] = b"".join([data[start:end] for start, end in spans])
    return None
