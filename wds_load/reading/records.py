"""Stored records: taken out of their ranges, checked, and decoded or batched.

They are taken a *group* of batches at a time, which shares the cost of each call to numpy. What is
kept of a group holds on to no buffer that is used again.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.batch_arrays import BatchArrays, RecordHeaders, slices_of
from wds_load.format.record import decode_record
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.selection import Damage, name_fault
from wds_load.reading.ranges import NO_BUFFER, Ranges
from wds_load.storage.concurrency import CancellableExecutor

# Of a group's members, without the codes of large ones. A few groups are held at once, so between
# these two a group is a quarter of the shuffle buffer.
MIN_GROUP_BYTES, MAX_GROUP_BYTES = 1 << 20, 4 << 20
# Padded to a fixed shape, a batch may be far larger than its samples.
MAX_GROUP_BATCHES = 128
# From here on, copying a sample's codes twice costs more than reading it in pieces.
LARGE_CODE_BYTES = 24 << 10
# Fewer members are read in less time than it takes to hand them to a thread.
FEWEST_JOINED_AHEAD = 32
# Filling batches ahead takes about as much memory as a shuffle buffer of this size.
FILLED_AHEAD_BYTES = 64 << 20
# Members that are decoded together stay in a core's cache.
DECODED_BYTES = 1 << 20
# Of a group, over all the batches before it.
_GROWTH = 8


class ChecksumError(DatasetError):
    """Some record of a group is damaged. `Records.samples` finds out which, and what to do."""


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
        self._ranges = Ranges(catalog, rows, threads, spare)
        self.buffer = self._ranges.buffer

        sizes = catalog.counts.column("size", rows)
        positions = catalog.counts.column("positions", rows)
        # An index that claims more codes than a sample has bytes must not size an allocation.
        if self._spec.position_bytes:
            positions = np.minimum(positions, sizes // self._spec.position_bytes)
        self._code_bytes = positions * self._spec.position_bytes
        self._checksums = catalog.counts.column("checksum", rows)
        self._positions = positions
        # These three count from the start of each tar member.
        self._member_ends = tar.member_bytes(sizes)
        self._record_ends = tar.BLOCK + sizes
        self._code_starts = self._record_ends - self._code_bytes

        self._is_large = self._code_bytes.sum() >= LARGE_CODE_BYTES * len(rows)
        self._bounds = bounds
        # The blocks of each member that are taken with its group, in bytes.
        up_to_codes = tar.member_bytes(sizes - self._code_bytes)
        self._taken = up_to_codes if self._is_large else self._member_ends
        total = int(self._member_ends.sum())
        group_bytes = min(max(total // 4, MIN_GROUP_BYTES), MAX_GROUP_BYTES)
        starts_small = not self._ranges.were_cached
        #: Each is the edges of some batches in `rows`.
        self.groups = _in_groups(bounds, self._taken, group_bytes, starts_small)
        # Large codes are read by the loop's own thread, which a second one then only slows.
        fills_ahead = total > FILLED_AHEAD_BYTES and not self._is_large
        #: The thread that should fill the batches' grids, if any.
        self.filler: Executor | None = self._ranges.helper if fills_ahead else None
        self._joining: dict[int, Callable[[], memoryview | None]] = {}

    def is_due(self, number: int) -> bool:
        """Whether there is such a group for the `filler`, and taking it now would not wait."""
        if self.filler is None or number == len(self.groups):
            return False
        group = self.groups[number]
        return self._ranges.have_arrived(slice(group[0], group[-1]))

    def samples(self, bounds: Ints | None = None) -> Iterator[list[Sample | str]]:
        """The decoded samples of each batch with those edges in `rows`, or of all.

        In place of a sample that is left out stands its id. An error comes in its batch's turn.
        """
        bounds = self._bounds if bounds is None else bounds
        for group in _in_groups(bounds, self._member_ends, DECODED_BYTES):
            samples = self._decode(slice(int(group[0]), int(group[-1])))
            for start, end in pairwise(group.tolist()):
                yield list(islice(samples, end - start))

    def arrays(self, number: int) -> BatchArrays | None:
        """That group's arrays with no record decoded, or `None` if its records do not allow that.

        A small member is copied whole. A large one's codes are left out, and go straight into its
        batch. Either way is markedly slower for the other size.
        """
        group = self.groups[number]
        own = slice(int(group[0]), int(group[-1]))
        edges = (group - group[0]).tolist()
        data = self._take(number)
        ends = self._taken[own].cumsum()
        starts = ends - self._taken[own]
        header_ends = starts + self._code_starts[own]
        if self._is_large:
            read_codes = self._code_reader(own, slices_of(data, starts, header_ends))
        else:
            # Each view is dropped at once: a list of them would keep the garbage collector busy.
            members = pairwise([0, *ends.tolist()])
            self._check(own.start, [tar.member_checksum(data[start:end]) for start, end in members])
            code_ends = header_ends + self._code_bytes[own]
            read_codes = partial(_joined, data, header_ends.tolist(), code_ends.tolist())
        positions = np.add.reduceat(self._positions[own], edges[:-1]).tolist()
        dtype, position_shape = self._spec.dtype, self._spec.packed_shape

        def codes(batch: int) -> NDArray[Any]:
            joined = read_codes(edges[batch], edges[batch + 1])
            return np.ndarray((positions[batch], *position_shape), dtype, joined)

        headers = RecordHeaders(data, starts, header_ends, edges, self._positions[own])
        return headers.arrays(codes, self._spec, self._catalog.manifest.tokenizer.pad_id)

    def _take(self, number: int) -> memoryview:
        """What is taken of that group's members, end to end. The next group's is begun."""
        own, *following = (slice(each[0], each[-1]) for each in self.groups[number : number + 2])
        data = self._joining.pop(number)() if number in self._joining else None
        if data is None:
            data = self._ranges.joined(own, self._taken[own])
        for members in following:
            sizes = self._taken[members]
            if len(sizes) >= FEWEST_JOINED_AHEAD:
                self._joining[number + 1] = self._ranges.join_ahead(members, sizes)
        return data

    def _code_reader(self, own: slice, headers: list[memoryview]) -> Callable[[int, int], Any]:
        """A function that reads the codes of a stretch of those members, and checks the members."""
        read_into = self._ranges.reader(own, self._code_starts[own])
        sizes = self._code_bytes[own].tolist()
        with_padding = (self._member_ends[own] - self._code_starts[own]).tolist()

        def read_codes(first: int, end: int) -> memoryview:
            joined = np.empty(sum(sizes[first:end]) + tar.BLOCK, np.uint8).data
            checksums = []
            filled = 0
            for i in range(first, end):
                # The next member's codes are written over this one's padding.
                rest = joined[filled : filled + with_padding[i]]
                read_into(i, rest)
                checksums.append(tar.split_checksum(headers[i], rest))
                filled += sizes[i]
            self._check(own.start + first, checksums)
            return joined

        return read_codes

    def _decode(self, own: slice) -> Iterator[Sample | str]:
        skip = self._damage.skip
        sizes = self._member_ends[own]
        ends = sizes.cumsum()
        members = slices_of(self._ranges.joined(own, sizes), ends - sizes, ends)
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


def _joined(
    data: memoryview, starts: list[int], ends: list[int], first: int, end: int
) -> bytearray:
    return bytearray().join([data[starts[i] : ends[i]] for i in range(first, end)])


def _in_groups(bounds: Ints, sizes: Ints, most_bytes: int, starts_small: bool = True) -> list[Ints]:
    """Those batches' edges, in groups. If the first groups are small, they wait for few ranges."""
    costs = np.append(0, sizes[bounds[0] : bounds[-1]].cumsum())[bounds - bounds[0]]
    edges = [0]
    while edges[-1] < len(costs) - 1:
        first = edges[-1]
        fitting = int(costs.searchsorted(costs[first] + most_bytes, "right")) - 1
        if starts_small:
            fitting = min(fitting, _GROWTH * first)
        edges.append(max(first + 1, min(fitting, first + MAX_GROUP_BATCHES)))
    return [bounds[first : last + 1] for first, last in pairwise(edges)]
