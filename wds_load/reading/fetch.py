"""One pool's samples, checked and copied out of their ranges a *group* of batches at a time.

A group shares the cost of each call to numpy, and is small enough to stay in a core's cache. What
is kept of it holds on to no buffer that is used again.

A small member is copied whole, in one call. A large one is read in two parts, so that its codes go
straight to their place in the batch. Either way is markedly slower for the other size.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, StoreError
from wds_load.format import tar
from wds_load.format.bundle import Bundle, Heads
from wds_load.format.encoding import decode_record
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.reading.damage import STRICT, Damage, name_fault
from wds_load.reading.ranges import BUFFER, Ranges
from wds_load.sampling.pools import Pool
from wds_load.storage import Transfers

P = TypeVar("P", bound=Pool)

# A group's heads. Codes count for much less, since they are only copied, and a batch at a time.
GROUP_BYTES, _CODES_DISCOUNT = 1280 << 10, 32
# Padded to a fixed shape, a batch may be far larger than its samples.
MAX_GROUP_BATCHES = 64
# From here on, copying a sample's codes twice costs more than reading it in two pieces.
LARGE_SAMPLE_BYTES = 32 << 10
#: The `spare` of a fetch that has no earlier buffer to use again.
NO_BUFFER = memoryview(b"")

# Members or their heads, end to end; the bytes of each; and the codes of a stretch of them.
_Taken = tuple[bytes | bytearray, Ints, Callable[[int, int], bytearray | memoryview]]


class ChecksumError(DatasetError):
    """Some member of a bundle is damaged. `Fetch.samples` finds out which, and what to do."""


def fetch_pools(
    catalog: Catalog,
    pools: Iterable[P],
    readers: Transfers,
    damage: Damage = STRICT,
) -> Iterator[tuple[P, "Fetch"]]:
    """While one pool is used the next is read. Asking for that one gives up the first's buffer."""
    before: tuple[P, Fetch] | None = None
    spare = NO_BUFFER
    for pool in pools:
        fetch = Fetch(catalog, pool, readers, spare, damage)
        if before:
            yield before
            spare = before[1].ranges.buffer
        before = pool, fetch
    if before:
        yield before


class Fetch:
    """Reading begins at once. Taking a group waits until its bytes are here."""

    def __init__(
        self, catalog: Catalog, pool: Pool, readers: Transfers, spare: memoryview, damage: Damage
    ) -> None:
        self._catalog, self._pool, self.damage = catalog, pool, damage
        self.dataset = catalog.datasets[0]
        self._spec, self._pad_id = catalog.manifest.vision.codes, catalog.manifest.tokenizer.pad_id
        self.ranges = Ranges(catalog, pool.rows, readers, spare)

        sizes, positions, self._checksums = (
            catalog.counts.column(name, pool.rows) for name in ("size", "positions", "checksum")
        )
        # An index that claims more codes than a sample has bytes must not size an allocation.
        if width := self._spec.position_bytes:
            positions = np.minimum(positions, sizes // width)
        self._positions, codes = positions, positions * width
        self._code_edges = np.append(0, positions.cumsum())
        # Within each member.
        self._content_ends, self._ends = tar.BLOCK + sizes, tar.member_bytes(sizes)
        self._code_starts = self._content_ends - codes

        costs = np.append(0, np.cumsum(self._code_starts + codes // _CODES_DISCOUNT))[pool.bounds]
        #: Each is the edges of some batches in the pool's rows.
        self.groups = [pool.bounds[a : b + 1] for a, b in pairwise(_group_edges(costs))]

    def samples(self, groups: Iterable[Ints] | None = None) -> Iterator[list[Sample | str]]:
        """The decoded samples of each batch in those groups, or in the whole pool.

        In place of a sample that is left out stands its id. An error comes in its batch's turn.
        """
        for group in self.groups if groups is None else groups:
            samples = self._decode(slice(int(group[0]), int(group[-1])))
            yield from (list(islice(samples, b - a)) for a, b in pairwise(group.tolist()))

    def bundle(self, group: Ints) -> Bundle | None:
        """A group's arrays with no record decoded, or `None` if its records do not allow that."""
        own, spec, dtype = slice(int(group[0]), int(group[-1])), self._spec, self._spec.dtype
        sources, edges = self._sources(own), (group - group[0]).tolist()
        small = self._ends[own].sum() < LARGE_SAMPLE_BYTES * edges[-1]
        data, kept, joined = (self._take_whole if small else self._take_apart)(own, sources)
        starts, positions = kept.cumsum() - kept, self._code_edges[group].tolist()

        def codes(batch: int) -> NDArray[Any]:
            shape = positions[batch + 1] - positions[batch], *spec.packed_shape
            return np.ndarray(shape, dtype, joined(edges[batch], edges[batch + 1]))

        heads = Heads(data, starts, starts + self._code_starts[own], edges, self._positions[own])
        return heads.bundle(codes, spec, self._pad_id)

    def _decode(self, own: slice) -> Iterator[Sample | str]:
        members, skip = self._members(own, self._sources(own)), self.damage.skip
        columns = self._content_ends[own].tolist(), self._checksums[own].tolist()
        for place, (member, end, checksum) in enumerate(
            zip(members, *columns, strict=True), own.start
        ):
            if tar.member_checksum(member) != checksum:
                member = self._read_past_cache(place) or member
                if tar.member_checksum(member) != checksum:
                    sample_id, fault = self._fault(place, "it does not match its checksum")
                    self.damage.leave_out(sample_id, fault)
                    yield sample_id
                    continue
            try:
                record = decode_record(member[tar.BLOCK : end], "it")
            except DatasetError as error:
                raise DatasetError(self._fault(place, str(error))[1]) from None
            yield record["id"] if record["id"] in skip else Sample(record)._read_from(self.dataset)

    def _read_past_cache(self, place: int) -> memoryview | None:
        """A member anew, if a cache held it: its store may since have been mended."""
        shard, start, end = self._where(place)
        store, path = self._catalog.shard_stores[shard], self._catalog.path(shard)
        forgotten = store.forget(path, start, end)
        return memoryview(store.read_range(path, start, end)) if forgotten else None

    def _sources(self, own: slice) -> list[int]:
        return list(map(self.ranges.__getitem__, self.ranges.numbers[own].tolist()))

    def _members(self, own: slice, sources: list[int]) -> list[bytes | memoryview]:
        """Whole members, not yet checked. Those in the buffer are views of it."""
        ranges, buffer = self.ranges, self.ranges.buffer
        sizes, members = self._ends[own].tolist(), list[bytes | memoryview]()
        try:
            if BUFFER not in sources:
                members.extend(map(os.pread, sources, sizes, ranges.in_file[own].tolist()))
                return members
            places = ranges.in_buffer[own].tolist(), ranges.in_file[own].tolist()
            members.extend(
                buffer[held : held + size] if source == BUFFER else os.pread(source, size, stored)
                for source, size, held, stored in zip(sources, sizes, *places, strict=True)
            )
        except OSError as error:
            raise self._failure(own.start + len(members), error) from None
        return members

    def _take_whole(self, own: slice, sources: list[int]) -> _Taken:
        members = self._members(own, sources)
        self._check(own.start, list(map(tar.member_checksum, members)))
        data, sizes = b"".join(members), self._ends[own]
        firsts = sizes.cumsum() - sizes
        starts, ends = (
            (firsts + at[own]).tolist() for at in (self._code_starts, self._content_ends)
        )

        def joined(first: int, last: int) -> bytearray:
            return bytearray().join([data[starts[i] : ends[i]] for i in range(first, last)])

        return data, sizes, joined

    def _take_apart(self, own: slice, sources: list[int]) -> _Taken:
        """Read the heads now, and a batch's codes when it is made. Both are checked then."""
        starts, ends = self._code_starts[own].tolist(), self._content_ends[own].tolist()
        data, spare = bytearray(sum(starts)), memoryview(bytearray(tar.BLOCK))
        view = memoryview(data)
        heads = [view[a:b] for a, b in pairwise(accumulate(starts, initial=0))]
        for i, head in enumerate(heads):
            self._read(own.start + i, sources[i], 0, head)

        def joined(first: int, last: int) -> memoryview:
            codes = room = np.empty(sum(ends[first:last]) - sum(starts[first:last]), np.uint8).data
            checksums = []
            for i in range(first, last):
                size = ends[i] - starts[i]
                mine, padding, room = room[:size], spare[: -ends[i] % tar.BLOCK], room[size:]
                self._read(own.start + i, sources[i], starts[i], mine, padding)
                checksums.append(tar.pieces_checksum(heads[i], mine, padding))
            self._check(own.start + first, checksums)
            return codes

        return data, self._code_starts[own], joined

    def _read(self, place: int, source: int, start: int, *pieces: memoryview) -> None:
        """Fill `pieces` from that byte of a member on. A short read fails the checksum later."""
        if source == BUFFER:
            start += self.ranges.in_buffer.item(place)
            for piece in pieces:
                piece[:] = self.ranges.buffer[start : (start := start + len(piece))]
            return
        try:
            os.preadv(source, pieces, self.ranges.in_file.item(place) + start)
        except OSError as error:
            raise self._failure(place, error) from None

    def _check(self, first: int, checksums: list[int]) -> None:
        if checksums != self._checksums[first : first + len(checksums)].tolist():
            raise ChecksumError("a sample does not match its checksum")

    def _where(self, place: int) -> tuple[int, int, int]:
        """A member's shard, and where it starts and ends in it."""
        shard, start, end = self._catalog.members(self._pool.rows[place : place + 1])
        return shard.item(), start.item(), end.item()

    def _fault(self, place: int, cause: str) -> tuple[str, str]:
        return name_fault(self._catalog, *self._where(place)[:2], cause)

    def _failure(self, place: int, error: OSError) -> StoreError:
        return StoreError(f"{self._catalog.describe(self._where(place)[0])}: {error.strerror}")


def _group_edges(costs: Ints) -> list[int]:
    """The batches at which groups begin. The first are small, so they wait for few ranges."""
    edges = [0]
    while (first := edges[-1]) < len(costs) - 1:
        fitting = int(costs.searchsorted(costs[first] + GROUP_BYTES, "right")) - 1
        edges.append(max(first + 1, min(fitting, 2 * first, first + MAX_GROUP_BATCHES)))
    return edges
