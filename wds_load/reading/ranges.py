"""Members of shards, read into one buffer in large forward ranges, on threads.

A range of a local file that the system has cached is not read: its members can be copied straight
from the cache, and its part of the buffer is never touched.
"""

from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.storage.buffers import untouched
from wds_load.storage.store import Resident
from wds_load.storage.threads import Transfers

# A lane's slice of a default pool. Every request costs the store and its client some CPU.
RANGE_BYTES = 16 << 20
# Reading through a smaller gap costs less than another request.
GAP_BYTES = 256 << 10
# Requests under way hide a store's latency. Long bodies are mostly TLS, which takes the GIL for
# every record, so more of those at once would only queue for it.
MAX_REQUESTS, MAX_LONG_BODIES = 6, 3
#: In place of a file's descriptor, for a range that was read.
BUFFER = -1


def reader_threads(catalogs: Iterable[Catalog]) -> Transfers:
    """One set for all of a stream's datasets. Each thread starts when it is first needed."""
    most = max(store.concurrency for catalog in catalogs for store, _ in catalog.datasets)
    return Transfers(min(MAX_REQUESTS, most), long_bodies=MAX_LONG_BODIES)


class Ranges(dict[int, int]):
    """The ranges that hold `rows`, requested in the order in which those are needed.

    Row `i` is in range `numbers[i]`, at `in_file[i]` of its shard and `in_buffer[i]` of `buffer`.
    Looking a range up waits for it, and gives `BUFFER` or the descriptor of its cached file.
    `spare` is used as the buffer if it is large enough.
    """

    def __init__(self, catalog: Catalog, rows: Ints, readers: Transfers, spare: memoryview) -> None:
        stored, places = np.unique(rows, return_inverse=True)
        shards, starts, ends = catalog.members(stored)
        firsts = _range_starts(shards, starts, ends)
        lasts = np.append(firsts[1:], len(stored))
        numbers = np.repeat(np.arange(len(firsts)), lasts - firsts)

        # A range is read in place. Of one with many gaps, only the members are kept.
        lengths, spans = ends - starts, ends[lasts - 1] - starts[firsts]
        sparse = np.add.reduceat(lengths, firsts) < 0.9 * spans
        strides = np.where(sparse[numbers], lengths, np.diff(starts, append=0))
        strides[lasts - 1] = lengths[lasts - 1]
        edges = np.append(0, np.cumsum(strides))
        needed = int(edges[-1])
        # Pools differ a little. Memory that is never written costs nothing.
        self.buffer = spare if len(spare) >= needed else untouched(needed * 9 // 8)
        self.numbers, self.in_file, self.in_buffer = numbers[places], starts[places], edges[places]

        first_uses = np.full(len(firsts), len(rows))
        np.minimum.at(first_uses, self.numbers, np.arange(len(rows)))
        # Their results keep cached files open for as long as this object lives.
        self._requests: dict[int, Future[Resident | None]] = {}
        for number in np.argsort(first_uses).tolist():
            own = slice(firsts[number], lasts[number])
            into = self.buffer[edges[own.start] : edges[own.stop]]
            shard = int(shards[own.start])
            read = readers.submit(_read, catalog, shard, starts[own], ends[own], into)
            self._requests[number] = read

    def __missing__(self, number: int) -> int:
        file = self._requests[number].result()
        self[number] = source = file.descriptor if file else BUFFER
        return source


def _range_starts(shards: Ints, starts: Ints, ends: Ints) -> Ints:
    """For members in stored order, the indices at which a new request begins."""
    apart = np.append(True, (np.diff(shards) != 0) | (starts[1:] - ends[:-1] > GAP_BYTES))
    within_run = starts - starts[np.flatnonzero(apart)][np.cumsum(apart) - 1]
    return np.flatnonzero(apart | (np.diff(within_run // RANGE_BYTES, prepend=0) != 0))


def _read(
    catalog: Catalog, shard: int, starts: Ints, ends: Ints, into: memoryview
) -> Resident | None:
    """Read one range, unless it is cached. A shorter `into` takes the members without the gaps."""
    store, path = catalog.shard_stores[shard], catalog.path(shard)
    file = catalog.shards[shard].tar
    first, span = int(starts[0]), int(ends[-1] - starts[0])
    resident = store.resident(path, first, first + span)
    if resident and resident.size == file.size:
        return resident
    data = into if len(into) == span else untouched(span)
    size = store.read_into(path, first, data)
    if size != file.size:
        raise DatasetError(
            f"{catalog.describe(shard)} is cut or replaced: it has {size} bytes, not {file.size}"
        )
    if data is not into:
        spans = zip((starts - first).tolist(), (ends - first).tolist(), strict=True)
        into[:] = b"".join([data[start:end] for start, end in spans])
    return None
