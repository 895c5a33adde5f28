"""One window's bytes: large forward ranges, fetched on threads, and the samples in them.

A sample is checked and copied out when it is taken, so one that is kept holds on to nothing else.
A range of a local file that the system has cached is not fetched: its samples are copied straight
from the cache, and its part of the buffer is never touched.
"""

import io
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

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
# Smaller samples are fetched even if they are cached, since each would cost a system call.
RESIDENT_SAMPLE_BYTES = 32 << 10

_Read = Callable[[], Resident | None]


@dataclass(frozen=True)
class Window:
    """Batch `i` is `rows[bounds[i]:bounds[i + 1]]`. A row may come more than once."""

    rows: Ints
    bounds: Ints


class Fetch:
    """One window's ranges, requested in the order in which its batches need them."""

    def __init__(
        self, catalog: Catalog, window: Window, executor: PerProcess[Transfers], spare: memoryview
    ) -> None:
        self._catalog, self.window = catalog, window
        rows, places = np.unique(window.rows, return_inverse=True)
        shards, starts, ends = catalog.members(rows)
        firsts = _range_openers(shards, starts, ends)
        lasts = np.append(firsts[1:], len(rows))
        ranges = np.repeat(np.arange(len(firsts)), lasts - firsts)

        # A range is read in place. Of one with many gaps, only the members are kept.
        lengths = ends - starts
        sparse = np.add.reduceat(lengths, firsts) < 0.9 * (ends[lasts - 1] - starts[firsts])
        strides = np.where(sparse[ranges], lengths, np.diff(starts, append=0))
        strides[lasts - 1] = lengths[lasts - 1]
        edges = np.append(0, np.cumsum(strides))
        needed = int(edges[-1])
        # Pools differ a little. Memory that is never written costs nothing.
        self.buffer = spare if len(spare) >= needed else _untouched(needed * 9 // 8)

        sizes, checksums = (catalog.counts.column(name, rows) for name in ("size", "checksum"))
        columns = (ranges, starts, edges[:-1], edges[:-1] + lengths, sizes + tar.BLOCK, checksums)
        self._members = np.stack([column.astype(np.uint64) for column in columns], 1)[places]
        self.mean_batch_bytes = int(lengths[places].sum()) // (len(window.bounds) - 1)
        self._fetched: set[int] = set()

        first_uses = np.full(len(firsts), len(window.rows))
        np.minimum.at(first_uses, ranges[places], np.arange(len(window.rows)))
        self._unread: dict[int, _Read] = {}
        for number in np.argsort(first_uses).tolist():
            first, last = firsts[number], lasts[number]
            into = self.buffer[edges[first] : edges[last]]
            self._unread[number] = partial(
                _read_range, catalog, int(shards[first]), starts[first:last], ends[first:last], into
            )
        # A forked child has none of its parent's threads, so it asks again for what is unread.
        self._requests = PerProcess(partial(_submit, executor, self._unread))
        self._requests.get()

    def take(self, first: int, last: int) -> list[Sample]:
        """The window's samples `[first, last)`, once they are here. Any thread may call it."""
        manifest, buffer, fetched = self._catalog.manifest, self.buffer, self._fetched
        pad_id, spec = manifest.tokenizer.pad_id, manifest.vision.codes
        members, checksum = self._members[first:last].tolist(), tar.member_checksum
        samples: list[Sample] = []
        try:
            for number, in_file, start, end, content_end, expected in members:
                if number in fetched or not (file := self._wait_for(number)):
                    member = buffer[start:end].tobytes()
                else:
                    member = os.pread(file.descriptor, end - start, in_file)
                if checksum(member) != expected:
                    raise ValueError("it does not match its checksum")
                samples.append(decode_lazily(member, tar.BLOCK, content_end, pad_id, spec))
        except (ValueError, OSError) as error:
            raise self._failure(first + len(samples), error) from None
        return samples

    def _wait_for(self, number: int) -> Resident | None:
        """The open file of a cached range, or `None` for one that is now in the buffer."""
        request = self._requests.get().get(number)
        file = request.result() if request else None
        if file is None:
            self._fetched.add(number)
            self._unread.pop(number, None)
        return file

    def _failure(self, place: int, error: Exception) -> DatasetError:
        (shard,), (start,), _ = self._catalog.members(self.window.rows[place : place + 1])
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
    large = len(into) >= RESIDENT_SAMPLE_BYTES * len(starts)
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
