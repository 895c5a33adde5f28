"""From planned rows to checked samples: large forward ranges, fetched ahead on threads.

A *window* is a run of batches whose samples lie close together, about a pool of them. While one
window is consumed the next is fetched, into two buffers that take turns. The threads only move
bytes, which needs no GIL. The consumer checks each sample and copies it out, a batch at a time, so
a sample that is kept holds on to nothing else. A range of a local file that the system has cached
is not fetched: its samples are copied straight from the cache, and its part of the buffer is never
touched.
"""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np

from wds_load.catalog import Catalog, Ints
from wds_load.errors import DatasetError, StoreError
from wds_load.format import tar
from wds_load.format.encoding import decode_lazily
from wds_load.format.sample import Sample
from wds_load.storage.store import Resident
from wds_load.storage.threads import PerProcess, Transfers

# Short enough that a store does not close an idle connection under a slow consumer.
RANGE_BYTES = 4 << 20
# Reading through a smaller gap costs less than another request.
GAP_BYTES = 256 << 10
# A cached range is fetched all the same if it is short, since each keeps its file open, or if its
# samples are, since each would cost a system call.
RESIDENT_RANGE_BYTES = 2 << 20
RESIDENT_SAMPLE_BYTES = 32 << 10
# Enough to hide a store's latency. More only queue for the GIL, which TLS takes for every record.
MAX_THREADS = 8

_Read = Callable[[], Resident | None]


@dataclass(frozen=True)
class Window:
    """Batch `i` is `rows[bounds[i]:bounds[i + 1]]`. A row may come more than once."""

    rows: Ints
    bounds: Ints


def read_batches(
    catalog: Catalog, windows: Iterable[Window]
) -> Generator[list[Sample], None, None]:
    """Each batch's samples, in order. It goes on after a fork. Closing it stops the threads."""
    threads = min(MAX_THREADS, max(store.concurrency for store, _ in catalog.datasets))
    executor = PerProcess(partial(Transfers, threads))
    try:
        fetching: deque[_Fetch] = deque()
        spare = memoryview(b"")
        for window in windows:
            fetching.append(_Fetch(catalog, window, executor, spare))
            if len(fetching) == 2:
                yield from fetching[0].batches()
                spare = fetching.popleft().buffer
        while fetching:
            yield from fetching.popleft().batches()
    finally:
        executor.get().shutdown(wait=False, cancel_futures=True)


def read_samples(catalog: Catalog, rows: Ints, window_bytes: int = 32 << 20) -> Iterator[Sample]:
    """Those rows, in the order given."""
    held = np.cumsum(catalog.counts.column("size", rows)) // window_bytes
    runs = np.split(rows, np.flatnonzero(np.diff(held)) + 1) if len(rows) else []
    for batch in read_batches(catalog, (Window(run, np.arange(len(run) + 1)) for run in runs)):
        yield from batch


class _Fetch:
    """One window's ranges, requested in the order in which its batches need them."""

    def __init__(
        self, catalog: Catalog, window: Window, executor: PerProcess[Transfers], spare: memoryview
    ) -> None:
        self._catalog, self._window = catalog, window
        rows, self._places = np.unique(window.rows, return_inverse=True)
        shards, starts, ends = catalog.members(rows)
        self._starts = starts
        firsts = _range_openers(shards, starts, ends)
        lasts = np.append(firsts[1:], len(rows))
        self._ranges = np.repeat(np.arange(len(firsts)), lasts - firsts)

        # A range is read in place. Of one with many gaps, only the members are kept.
        self._lengths = ends - starts
        sparse = np.add.reduceat(self._lengths, firsts) < 0.9 * (ends[lasts - 1] - starts[firsts])
        strides = np.where(sparse[self._ranges], self._lengths, np.diff(starts, append=0))
        strides[lasts - 1] = self._lengths[lasts - 1]
        self._edges = np.append(0, np.cumsum(strides))
        needed = int(self._edges[-1])
        # Pools differ a little. Memory that is never written costs nothing.
        self.buffer = spare if len(spare) >= needed else _untouched(needed * 9 // 8)

        first_uses = np.full(len(firsts), len(window.rows))
        np.minimum.at(first_uses, self._ranges[self._places], np.arange(len(window.rows)))
        self._unread: dict[int, _Read] = {}
        for number in np.argsort(first_uses).tolist():
            first, last = firsts[number], lasts[number]
            into = self.buffer[self._edges[first] : self._edges[last]]
            self._unread[number] = partial(
                _read_range, catalog, int(shards[first]), starts[first:last], ends[first:last], into
            )
        # A forked child has none of its parent's threads, so it asks again for what is unread.
        self._requests = PerProcess(partial(_submit, executor, self._unread))
        self._requests.get()

    def batches(self) -> Iterator[list[Sample]]:
        catalog, rows, places = self._catalog, self._window.rows, self._places
        starts, lengths = self._edges[places], self._lengths[places]
        sizes, checksums = (catalog.counts.column(name, rows) for name in ("size", "checksum"))
        entries = _entries(
            [self._ranges[places], starts, starts + lengths, sizes + tar.BLOCK, checksums]
        )
        pad_id, spec = catalog.manifest.tokenizer.pad_id, catalog.manifest.vision.codes
        buffer, checksum, header = self.buffer, tar.member_checksum, tar.BLOCK
        fetched: set[int] = set()
        for first, last in pairwise(self._window.bounds.tolist()):
            batch: list[Sample] = []
            try:
                for number, start, end, content_end, expected in islice(entries, last - first):
                    if number in fetched or not (file := self._wait_for(number, fetched)):
                        member = buffer[start:end].tobytes()
                    else:
                        offset = int(self._starts[places[first + len(batch)]])
                        member = os.pread(file.descriptor, end - start, offset)
                    if checksum(member) != expected:
                        raise ValueError("it does not match its checksum")
                    batch.append(decode_lazily(member, header, content_end, pad_id, spec))
            except (ValueError, OSError) as error:
                raise self._failure(first + len(batch), error) from None
            yield batch

    def _wait_for(self, number: int, fetched: set[int]) -> Resident | None:
        """The open file of a cached range. One that is in the buffer is added to `fetched`."""
        file = self._requests.get()[number].result()
        if file is None:
            fetched.add(number)
            del self._unread[number]
        return file

    def _failure(self, place: int, error: Exception) -> DatasetError:
        (shard,), (start,), _ = self._catalog.members(self._window.rows[place : place + 1])
        name = self._catalog.describe(shard)
        if isinstance(error, OSError):
            return StoreError(f"{name}: {error.strerror}")
        return DatasetError(
            f"{name} is altered or replaced: of the sample at byte {start}, {error}. "
            "`wds-inspect verify` lists all the damage."
        )


def _untouched(size: int) -> memoryview:
    """Memory that the reading threads are the first to write to.

    A `bytearray` is zeroed here, under the GIL. numpy asks for huge pages, whose first use can take
    three times as long in a virtual machine.
    """
    return io.BytesIO(bytes(size)).getbuffer()


def _submit(
    executor: PerProcess[Transfers], reads: dict[int, _Read]
) -> dict[int, Future[Resident | None]]:
    return {number: executor.get().submit(read) for number, read in reads.items()}


def _entries(columns: Sequence[Ints]) -> Iterator[tuple[int, ...]]:
    """Rows of Python integers, made a stretch at a time so that no step pays for a whole pool."""
    stretches = (slice(at, at + 2048) for at in range(0, len(columns[0]), 2048))
    return chain.from_iterable(
        zip(*(column[stretch].tolist() for column in columns), strict=True) for stretch in stretches
    )


def _range_openers(shards: Ints, starts: Ints, ends: Ints) -> Ints:
    """The members, of some in stored order, with which a new request begins."""
    apart = np.append(True, (np.diff(shards) != 0) | (starts[1:] - ends[:-1] > GAP_BYTES))
    within_run = starts - starts[np.flatnonzero(apart)][np.cumsum(apart) - 1]
    return np.flatnonzero(apart | (np.diff(within_run // RANGE_BYTES, prepend=0) != 0))


def _read_range(
    catalog: Catalog, shard: int, starts: Ints, ends: Ints, into: memoryview
) -> Resident | None:
    """If `into` is shorter than the range, it takes the members back to back."""
    store, file = catalog.shard_stores[shard], catalog.shards[shard].tar
    first, span = int(starts[0]), int(ends[-1] - starts[0])
    large = span >= max(RESIDENT_RANGE_BYTES, RESIDENT_SAMPLE_BYTES * len(starts))
    resident = store.resident(file.path, first, first + span) if large else None
    if resident and resident.size == file.size:
        return resident
    data = into if len(into) == span else _untouched(span)
    size = store.read_into(file.path, first, data)
    if size != file.size:
        raise DatasetError(
            f"{catalog.describe(shard)} is cut or replaced: it has {size} bytes, not {file.size}"
        )
    if data is not into:
        spans = zip((starts - first).tolist(), (ends - first).tolist(), strict=True)
        into[:] = b"".join([data[start:end] for start, end in spans])
    return None
