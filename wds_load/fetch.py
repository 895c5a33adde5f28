"""One window's samples, checked and copied out of their ranges when they are taken.

So a sample or a batch that is kept holds on to no buffer that is used again.
"""

import os
from dataclasses import dataclass

import numpy as np

from wds_load.catalog import Catalog, Ints
from wds_load.errors import DatasetError, StoreError
from wds_load.format import tar
from wds_load.format.bundle import Bundle, bundle_fronts
from wds_load.format.encoding import decode_record
from wds_load.format.sample import Sample
from wds_load.ranges import Ranges, Readers

_MISMATCH = "it does not match its checksum"


@dataclass(frozen=True)
class Window:
    """Batch `i` is `rows[bounds[i]:bounds[i + 1]]`. A row may come more than once."""

    rows: Ints
    bounds: Ints


class Fetch:
    """Reading begins at once. Any thread may take a batch, and waits until its bytes are here."""

    def __init__(
        self, catalog: Catalog, window: Window, readers: Readers, spare: memoryview
    ) -> None:
        self._catalog, self._rows, self._bounds = catalog, window.rows, window.bounds.tolist()
        self._spec, self._pad_id = catalog.manifest.vision.codes, catalog.manifest.tokenizer.pad_id
        self.ranges = ranges = Ranges(catalog, window.rows, readers, spare)

        sizes, positions, checksums = (
            catalog.counts.column(name, window.rows) for name in ("size", "positions", "checksum")
        )
        # An index that claims more codes than a sample has bytes must not size an allocation.
        if width := self._spec.position_bytes:
            positions = positions.clip(0, sizes // width)
        self._positions = np.diff(np.append(0, np.cumsum(positions))[window.bounds]).tolist()
        start = ranges.in_buffer
        content_end = start + tar.BLOCK + sizes
        codes_start = content_end - positions * width
        edges = start, codes_start, content_end, start + tar.member_bytes(sizes)
        columns = (ranges.numbers, ranges.in_file, *edges, checksums)
        self._members = np.stack(columns, 1, dtype=np.uint64, casting="unsafe")
        self.mean_batch_bytes = int(sizes.sum()) // len(self)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def samples(self, batch: int) -> list[Sample]:
        first, last = self._bounds[batch : batch + 2]
        members, ranges = self._members[first:last].tolist(), self.ranges
        samples: list[Sample] = []
        for number, in_file, start, _, content_end, end, expected in members:
            file = None if number in ranges.fetched else ranges.wait_for(number)
            try:
                member = ranges.buffer[start:end]
                if file:
                    member = memoryview(os.pread(file.descriptor, end - start, in_file))
                if tar.member_checksum(member) != expected:
                    raise DatasetError(_MISMATCH)
                samples.append(Sample(decode_record(member[tar.BLOCK : content_end - start], "it")))
            except (DatasetError, OSError) as error:
                raise self._failure(first + len(samples), error) from None
        return samples

    def bundle(self, batch: int) -> Bundle | None:
        """The batch with no record decoded, and its codes copied once. `None` if it needs those."""
        first, last = self._bounds[batch : batch + 2]
        members, ranges, spec = self._members[first:last].tolist(), self.ranges, self._spec
        buffer, fetched, checksum = ranges.buffer, ranges.fetched, tar.member_checksum
        positions = self._positions[batch]
        codes = np.empty(positions * spec.position_bytes, np.uint8)
        into, filled = codes.data, 0
        fronts: list[bytes] = []
        for number, in_file, start, codes_start, content_end, end, expected in members:
            place, filled = filled, filled + content_end - codes_start
            if number in fetched or not (file := ranges.wait_for(number)):
                found = checksum(buffer[start:end])
                front = buffer[start:codes_start].tobytes()
                into[place:filled] = buffer[codes_start:content_end]
            else:
                head, padding = bytearray(codes_start - start), bytearray(end - content_end)
                pieces = head, into[place:filled], padding
                try:
                    os.preadv(file.descriptor, pieces, in_file)
                except OSError as error:
                    raise self._failure(first + len(fronts), error) from None
                found, front = tar.pieces_checksum(pieces), bytes(head)
            if found != expected:
                raise self._failure(first + len(fronts), DatasetError(_MISMATCH))
            fronts.append(front)
        return bundle_fronts(fronts, spec.view(into, positions), spec, self._pad_id)

    def _failure(self, place: int, error: Exception) -> DatasetError:
        (shard,), (start,), _ = self._catalog.members(self._rows[place : place + 1])
        name = self._catalog.describe(shard)
        if isinstance(error, OSError):
            return StoreError(f"{name}: {error.strerror}")
        return DatasetError(
            f"{name} is altered or replaced: of the sample at byte {start}, {error}. "
            "`wds-inspect verify` lists all the damage."
        )
