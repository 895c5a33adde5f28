"""Stored records: read in large forward ranges on threads, checked, and decoded or batched.

Records are taken out of their ranges a *group* of batches at a time. A group shares the cost of
each call to numpy. What is kept of it holds on to no buffer that is used again.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, StoreError
from wds_load.format import tar
from wds_load.format.batch_arrays import BatchArrays, RecordHeaders, slices_of
from wds_load.format.record import decode_record
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.selection import Damage, name_fault
from wds_load.storage.concurrency import CancellableExecutor
from wds_load.storage.store import Resident, lazy_buffer

# Every request costs the store and its client some CPU.
RANGE_BYTES = 16 << 20
# Reading through a smaller gap costs less than another request.
GAP_BYTES = 256 << 10
# Requests under way hide a store's latency. Long bodies are mostly TLS, which takes the GIL for
# every record, so more of those at once would only queue for it.
MAX_REQUESTS, MAX_LONG_BODIES = 6, 3
# Of a group's members, without the codes of large ones.
GROUP_BYTES = 3 << 20
# Padded to a fixed shape, a batch may be far larger than its samples.
MAX_GROUP_BATCHES = 128
# From here on, copying a sample's codes twice costs more than reading it in two pieces.
LARGE_CODE_BYTES = 24 << 10

#: In place of a spare buffer, where there is none.
NO_BUFFER = memoryview(b"")
# In place of a cached file's descriptor, for a range that was read into the buffer.
_IN_BUFFER = -1


class ChecksumError(DatasetError):
    """Some record of a group is damaged. `Records.samples` finds out which, and what to do."""


def reader_threads(catalogs: Iterable[Catalog]) -> CancellableExecutor:
    """One set for all of a stream's datasets. Each thread starts when it is first needed."""
    most = max(store.concurrency for catalog in catalogs for store, _ in catalog.datasets)
    return CancellableExecutor(min(MAX_REQUESTS, most), long_bodies=MAX_LONG_BODIES)


class _Ranges(dict[int, int]):
    """The byte ranges that hold `rows`, requested in the order in which those are needed.

    Row `i` is in range `numbers[i]`, at `in_file[i]` of its shard and `in_buffer[i]` of `buffer`.
    Looking a range up waits for it. A range of a local file that the system has cached is not read:
    it gives that file's descriptor, and its part of the buffer is never touched.
    """

    def __init__(
        self, catalog: Catalog, rows: Ints, threads: CancellableExecutor, spare: memoryview
    ) -> None:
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
        self.numbers = numbers[inverse]
        self.in_file = starts[inverse]
        self.in_buffer = edges[inverse]

        first_uses = np.full(len(firsts), len(rows))
        np.minimum.at(first_uses, self.numbers, np.arange(len(rows)))
        # Their results keep cached files open for as long as this object lives.
        self._requests: dict[int, Future[Resident | None]] = {}
        for number in np.argsort(first_uses).tolist():
            own = slice(firsts[number], lasts[number])
            into = self.buffer[edges[own.start] : edges[own.stop]]
            shard = int(shards[own.start])
            self._requests[number] = threads.submit(
                _read_range, catalog, shard, starts[own], ends[own], into
            )

    def __missing__(self, number: int) -> int:
        file = self._requests[number].result()
        self[number] = file.descriptor if file else _IN_BUFFER
        return self[number]


def _range_starts(shards: Ints, starts: Ints, ends: Ints) -> Ints:
    """For members in stored order, the indices at which a new request begins."""
    apart = np.append(True, (np.diff(shards) != 0) | (starts[1:] - ends[:-1] > GAP_BYTES))
    within_run = starts - starts[np.flatnonzero(apart)][np.cumsum(apart) - 1]
    return np.flatnonzero(apart | (np.diff(within_run // RANGE_BYTES, prepend=0) != 0))


def _read_range(
    catalog: Catalog, shard: int, starts: Ints, ends: Ints, into: memoryview
) -> Resident | None:
    """Read one range, unless it is cached. A shorter `into` takes the members without the gaps."""
    store, path = catalog.shard_stores[shard], catalog.path(shard)
    expected_size = catalog.shards[shard].tar.size
    first, span = int(starts[0]), int(ends[-1] - starts[0])
    resident = store.resident(path, first, first + span)
    if resident and resident.size == expected_size:
        return resident
    data = into if len(into) == span else lazy_buffer(span)
    size = store.read_into(path, first, data)
    if size != expected_size:
        name = catalog.describe(shard)
        raise DatasetError(f"{name} is cut or replaced: it has {size} bytes, not {expected_size}")
    if data is not into:
        spans = zip((starts - first).tolist(), (ends - first).tolist(), strict=True)
        into[:] = b"".join([data[start:end] for start, end in spans])
    return None


class Records:
    """The records at `rows`, of which batch `i` has `rows[bounds[i]:bounds[i + 1]]`.

    Reading begins at once, into `spare` if that fits. Taking a group waits for its bytes.
    """

    def __init__(
        self,
        catalog: Catalog,
        rows: Ints,
        bounds: Ints,
        threads: CancellableExecutor,
        damage: Damage,
        spare: memoryview = NO_BUFFER,
    ) -> None:
        self._catalog = catalog
        self.rows = rows
        self._damage = damage
        self._spec = catalog.manifest.vision.codes
        self._ranges = _Ranges(catalog, rows, threads, spare)
        self.buffer = self._ranges.buffer

        sizes = catalog.counts.column("size", rows)
        positions = catalog.counts.column("positions", rows)
        # An index that claims more codes than a sample has bytes must not size an allocation.
        if self._spec.position_bytes:
            positions = np.minimum(positions, sizes // self._spec.position_bytes)
        self._code_bytes = positions * self._spec.position_bytes
        self._checksums = catalog.counts.column("checksum", rows)
        self._positions = positions
        self._position_edges = np.append(0, positions.cumsum())
        # These three count from the start of each tar member.
        self._member_ends = tar.member_bytes(sizes)
        self._record_ends = tar.BLOCK + sizes
        self._code_starts = self._record_ends - self._code_bytes

        self._is_large = self._code_bytes.sum() >= LARGE_CODE_BYTES * len(rows)
        # The bytes of each member that are taken with its group.
        self._taken = self._code_starts if self._is_large else self._member_ends
        costs = np.append(0, self._taken.cumsum())[bounds]
        #: Each is the edges of some batches in `rows`.
        self.groups = [bounds[first : last + 1] for first, last in pairwise(_group_edges(costs))]

    def samples(self, groups: Iterable[Ints] | None = None) -> Iterator[list[Sample | str]]:
        """The decoded samples of each batch in those groups, or in all.

        In place of a sample that is left out stands its id. An error comes in its batch's turn.
        """
        for group in self.groups if groups is None else groups:
            samples = self._decode(slice(int(group[0]), int(group[-1])))
            for start, end in pairwise(group.tolist()):
                yield list(islice(samples, end - start))

    def arrays(self, group: Ints) -> BatchArrays | None:
        """A group's arrays with no record decoded, or `None` if its records do not allow that.

        A small member is copied whole, in one call. A large one is read in two parts, so that its
        codes go straight into the batch. Either way is markedly slower for the other size.
        """
        own = slice(int(group[0]), int(group[-1]))
        edges = (group - group[0]).tolist()
        members = self._members(own, self._taken)
        if not self._is_large:
            self._check(own.start, list(map(tar.member_checksum, members)))
        data = b"".join(members)
        starts = self._taken[own].cumsum() - self._taken[own]
        ends = starts + self._code_starts[own]
        if self._is_large:
            read_codes = partial(self._read_codes, own.start, members)
        else:
            read_codes = partial(_joined, slices_of(data, ends, ends + self._code_bytes[own]))
        spec = self._spec
        dtype, position_shape = spec.dtype, spec.packed_shape
        positions = np.diff(self._position_edges[group]).tolist()

        def codes(batch: int) -> NDArray[Any]:
            joined = read_codes(edges[batch], edges[batch + 1])
            return np.ndarray((positions[batch], *position_shape), dtype, joined)

        headers = RecordHeaders(data, starts, ends, edges, self._positions[own])
        return headers.arrays(codes, spec, self._catalog.manifest.tokenizer.pad_id)

    def _decode(self, own: slice) -> Iterator[Sample | str]:
        skip = self._damage.skip
        members = self._members(own, self._member_ends)
        columns = members, self._record_ends[own].tolist(), self._checksums[own].tolist()
        for number, (member, end, checksum) in enumerate(zip(*columns, strict=True), own.start):
            row = self.rows.item(number)
            if tar.member_checksum(member) != checksum:
                member = self._read_past_cache(number) or member
                if tar.member_checksum(member) != checksum:
                    sample_id, fault = self._fault(number, "it does not match its checksum")
                    self._damage.leave_out(row, sample_id, fault)
                    yield sample_id.partition("@")[0]
                    continue
            try:
                record = decode_record(member[tar.BLOCK : end], "it")
            except DatasetError as error:
                _, fault = self._fault(number, str(error))
                raise DatasetError(fault) from None
            dataset = self._catalog.dataset_for(row)
            yield record["id"] if row in skip else Sample(record)._read_from(dataset)

    def _read_past_cache(self, number: int) -> memoryview | None:
        """A member anew, if a cache held it: its store may since have been mended."""
        shard, start, end = self._locate(number)
        store, path = self._catalog.shard_stores[shard], self._catalog.path(shard)
        was_cached = store.forget(path, start, end)
        return memoryview(store.read_range(path, start, end)) if was_cached else None

    def _members(self, own: slice, lengths: Ints) -> list[bytes | memoryview]:
        """The first `lengths[own]` bytes of those members, unchecked. It waits for their ranges.

        Those in the buffer are views of it.
        """
        descriptors = list(map(self._ranges.__getitem__, self._ranges.numbers[own].tolist()))
        sizes = lengths[own].tolist()
        in_file = self._ranges.in_file[own].tolist()
        members: list[bytes | memoryview] = []
        try:
            if _IN_BUFFER not in descriptors:
                members.extend(map(os.pread, descriptors, sizes, in_file))
                return members
            buffer, in_buffer = self.buffer, self._ranges.in_buffer[own].tolist()
            members.extend(
                buffer[held : held + size] if file == _IN_BUFFER else os.pread(file, size, stored)
                for file, size, held, stored in zip(
                    descriptors, sizes, in_buffer, in_file, strict=True
                )
            )
        except OSError as error:
            raise self._failure(own.start + len(members), error) from None
        return members

    def _read_codes(
        self, origin: int, headers: list[bytes | memoryview], first: int, end: int
    ) -> memoryview:
        """The codes of some of the members from `origin` on, which are checked with those headers.

        A short read fails the checksum.
        """
        own = slice(origin + first, origin + end)
        ranges, sizes = self._ranges, self._code_bytes[own].tolist()
        joined = np.empty(sum(sizes), np.uint8).data
        checksums = []
        filled = 0
        for number, header, size in zip(count(own.start), headers[first:end], sizes):
            codes = joined[filled : filled + size]
            filled += size
            padding = bytearray(-(len(header) + size) % tar.BLOCK)
            descriptor = ranges[ranges.numbers.item(number)]
            if descriptor == _IN_BUFFER:
                start = ranges.in_buffer.item(number) + len(header)
                codes[:] = self.buffer[start : start + size]
                padding[:] = self.buffer[start + size : start + size + len(padding)]
            else:
                start = ranges.in_file.item(number) + len(header)
                try:
                    os.preadv(descriptor, (codes, padding), start)
                except OSError as error:
                    raise self._failure(number, error) from None
            checksums.append(tar.pieces_checksum(header, codes, padding))
        self._check(own.start, checksums)
        return joined

    def _check(self, first: int, checksums: list[int]) -> None:
        if checksums != self._checksums[first : first + len(checksums)].tolist():
            raise ChecksumError("a sample does not match its checksum")

    def _locate(self, number: int) -> tuple[int, int, int]:
        """A member's shard, and where it starts and ends in it."""
        shard, start, end = self._catalog.members(self.rows[number : number + 1])
        return shard.item(), start.item(), end.item()

    def _fault(self, number: int, cause: str) -> tuple[str, str]:
        shard, start, _ = self._locate(number)
        return name_fault(self._catalog, shard, start, cause)

    def _failure(self, number: int, error: OSError) -> StoreError:
        shard, _, _ = self._locate(number)
        return StoreError(f"{self._catalog.describe(shard)}: {error.strerror}")


def _joined(pieces: list[bytes], first: int, end: int) -> bytearray:
    return bytearray().join(pieces[first:end])


def _group_edges(costs: Ints) -> list[int]:
    """The batches at which groups begin. The first are small, so they wait for few ranges."""
    edges = [0]
    while edges[-1] < len(costs) - 1:
        first = edges[-1]
        fitting = int(costs.searchsorted(costs[first] + GROUP_BYTES, "right")) - 1
        edges.append(max(first + 1, min(fitting, 2 * first, first + MAX_GROUP_BATCHES)))
    return edges
