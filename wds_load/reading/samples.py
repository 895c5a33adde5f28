"""Samples by their rows in a catalog, with no sampler and no torch."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.ids import Keys, keys_in
from wds_load.index.selection import STRICT, Damage
from wds_load.reading.prefetch import stream
from wds_load.reading.ranges import NO_BUFFER
from wds_load.reading.records import Records
from wds_load.storage import CancellableExecutor

_READ_BYTES = 32 << 20


def read_records(catalog: Catalog, rows: Ints, damage: Damage) -> Iterator[Sample | str]:
    """The samples at those rows, in the order given. For one that is left out, its id."""

    def open_at(skipped: int, threads: CancellableExecutor) -> Iterator[Sample | str]:
        rest = rows[skipped:]
        if not len(rest):
            return
        parts = np.cumsum(catalog.counts.column("size", rest)) // _READ_BYTES
        current, spare = None, NO_BUFFER
        # While one part is decoded the next is read, into the buffer of the one before.
        for part in np.split(rest, np.flatnonzero(np.diff(parts)) + 1):
            following = Records(catalog, part, np.arange(len(part) + 1), threads, damage, spare)
            if current:
                yield from chain.from_iterable(current.samples())
                spare = current.buffer
            current = following
        if current:
            yield from chain.from_iterable(current.samples())

    return stream([catalog], open_at)


def read_samples(catalog: Catalog, rows: Ints, damage: Damage = STRICT) -> Iterator[Sample]:
    """The samples at those rows, in the order given, less those that `damage` leaves out."""
    return (sample for sample in read_records(catalog, rows, damage) if isinstance(sample, Sample))


def bound_keys(catalog: Catalog, rows: Ints) -> Keys:
    """Those rows' bound ids. Where the index has no content, that of an intact record."""
    keys = keys_in(catalog.keys)[rows]
    unknown = np.flatnonzero(keys["content"] == b"")
    tolerant = Damage("skip", max_damaged=len(unknown))
    records = read_records(catalog, rows[unknown], tolerant) if len(unknown) else ()
    for number, record in zip(unknown, records, strict=True):
        if isinstance(record, Sample):
            keys["content"][number] = record.content_hash
    return keys


def look_up(catalog: Catalog, rows: Ints, damage: Damage) -> list[Sample]:
    """The samples at those rows. Each was asked for by itself, so none can be left out."""
    samples = []
    for sample in read_records(catalog, rows, Damage(skip=damage.skip)):
        if isinstance(sample, str):
            raise DatasetError(f"sample {sample} is in skip=: look it up in a Dataset without that")
        samples.append(sample)
    return samples


def first_valid(catalog: Catalog, rows: Ints, damage: Damage) -> tuple[Sample, int]:
    """The first sample among those rows that is not left out, and its number among them."""
    # `skip=` may hold a whole task, which would take hours to read one by one.
    for number in np.flatnonzero(~np.isin(rows, list(damage.skip))):
        for sample in read_samples(catalog, rows[number : number + 1], damage):
            return sample, int(number)
    raise DatasetError("every sample is damaged or in skip=, so no batch can be made")
