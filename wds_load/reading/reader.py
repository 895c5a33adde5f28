"""The reader: a sampler's steps as batches, for `Loader`, `Mixture` and `BagelDataset`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from wds_load.batch.batch import Batch, batches_of, shape_batch
from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.reading.ranges import NO_BUFFER
from wds_load.reading.records import ChecksumError, Records
from wds_load.reading.samples import first_valid
from wds_load.sampling.source import Fetch, Partition, Step
from wds_load.storage import CancellableExecutor


def read_batches(steps: Iterable[Step], threads: CancellableExecutor) -> Iterator[Batch]:
    """Each step's batch, with all that the step says of it."""
    for step, fetched in _with_records(steps, threads):
        batch = fetched.batch(step)
        batch.epoch = step.epoch
        batch.step = step.step
        batch.micro_step = step.micro_step
        batch.step_cost = step.cost
        batch.totals = step.totals
        if step.repeated:
            batch.mark_repeated()
        yield batch


def read_stored_samples(
    steps: Iterable[Step], threads: CancellableExecutor
) -> Iterator[list[Sample | str]]:
    """Each step's samples. The id of one that is left out stands in its place."""
    return (next(fetched.samples) for _, fetched in _with_records(steps, threads))


def _with_records(
    steps: Iterable[Step], threads: CancellableExecutor
) -> Iterator[tuple[Step, "_Fetched"]]:
    """Each step with its fetch's records, which are requested as early as the steps say."""
    requested: dict[Fetch, _Fetched] = {}
    documents: dict[str, _SharedRecords] = {}
    spare = NO_BUFFER
    for step in steps:
        for fetch in step.read_ahead:
            shared = None
            if fetch.source.view and fetch.partition.examples:
                shared = documents.get(fetch.source.view.key)
                if shared is None or shared.partition is not fetch.partition:
                    shared = documents[fetch.source.view.key] = _SharedRecords(fetch.partition)
            requested[fetch] = _Fetched(fetch, threads, spare, shared)
            spare = NO_BUFFER
        fetched = requested[step.fetch]
        yield step, fetched
        if step.number == fetched.last:
            spare = requested.pop(step.fetch).records.buffer


class _SharedRecords:
    """Records that give many examples, such as documents, in one partition.

    Such a record is read for its first example, and held while the next fetch needs it too.
    """

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.held: dict[int, Sample | str] = {}
        self._in_last_fetch: set[int] = set()

    def plan(self, examples: Ints) -> tuple[NDArray[np.bool_], set[int]]:
        """For the next fetch: which examples need their records read, and the rows to keep."""
        rows = self.partition.rows[examples]
        must_read = ~self.partition.shares_record[examples]
        seen: set[int] = set()
        for number in np.flatnonzero(~must_read).tolist():
            row = int(rows[number])
            must_read[number] = row not in seen and row not in self._in_last_fetch
            seen.add(row)
        # A request cannot be empty.
        if not must_read.any():
            must_read[0] = True
        kept = seen & self._in_last_fetch
        self._in_last_fetch = seen
        return must_read, kept


class _Fetched:
    """One fetch that is being read. Its batches must be asked for in their order."""

    def __init__(
        self,
        fetch: Fetch,
        threads: CancellableExecutor,
        spare: memoryview,
        shared: _SharedRecords | None,
    ) -> None:
        self._source = fetch.source
        self._partition = partition = fetch.partition
        self._batches = fetch.batches
        self._shared = shared
        self._dataset = partition.catalog.datasets[0]
        self._geometry = partition.catalog.manifest.vision.geometry
        self._key = fetch.source.view.key if fetch.source.view else None
        self.last = len(fetch.batches) - 1

        examples = fetch.batches.examples()
        rows = partition.rows[examples]
        self._bounds = bounds = np.append(0, np.cumsum(fetch.batches.sizes))
        if shared:
            self._must_read, self._kept_rows = shared.plan(examples)
            rows = rows[self._must_read]
            bounds = np.searchsorted(np.flatnonzero(self._must_read), bounds)
        self.records = Records(partition.catalog, rows, bounds, threads, fetch.source.damage, spare)
        self.samples = self.records.samples()
        self._stored = _stored_batches(fetch, self.records)

    def batch(self, step: Step) -> Batch:
        batch = self._viewed_batch(step, self._shared) if self._shared else next(self._stored)
        batch.key = self._key
        batch.geometry = self._geometry
        return batch._read_from(self._dataset)

    def _viewed_batch(self, step: Step, shared: _SharedRecords) -> Batch:
        source, partition = self._source, self._partition
        if step.number == 0:
            shared.held = {row: shared.held[row] for row in self._kept_rows}
        read = iter(next(self.samples))
        examples = self._batches.examples_of(step.number).tolist()
        must_read = self._must_read[self._bounds[step.number] :]
        records: list[tuple[Sample, int]] = []
        lost: list[str] = []
        for example, is_read in zip(examples, must_read, strict=False):
            row = int(partition.rows[example])
            record = next(read) if is_read else shared.held[row]
            if partition.shares_record[example]:
                shared.held[row] = record
            if isinstance(record, str):
                lost.append(record)
            else:
                records.append((record, example))
        assert source.view is not None
        kept = records or [first_valid(partition.catalog, partition.rows, source.damage)]
        made = source.view.make(partition, kept, step.epoch or 0, step.slot)
        return _batch_of(made, lost, step.fetch, is_stand_in=not records)


def _stored_batches(fetch: Fetch, records: Records) -> Iterator[Batch]:
    """Records are decoded only for pairs, mixed styles, others' shards, and batches with losses."""
    source, partition = fetch.source, fetch.partition
    skip = source.damage.skip
    needs_no_records = partition.index.sides == 1 and partition.catalog.has_one_style

    def decoded(bounds: Ints) -> Iterator[Batch]:
        for samples in records.samples(bounds):
            kept = [sample for sample in samples if isinstance(sample, Sample)]
            lost = [sample for sample in samples if isinstance(sample, str)]
            if kept:
                yield _batch_of(kept, lost, fetch)
            else:
                stand_in, _ = first_valid(partition.catalog, partition.rows, source.damage)
                yield _batch_of([stand_in], lost, fetch, is_stand_in=True)

    def begin(number: int) -> Iterator[Batch]:
        arrays = records.arrays(number) if needs_no_records else None
        limits = source.settings.limits
        return batches_of(arrays, limits, thread=records.filler) if arrays else iter(())

    begun: dict[int, Iterator[Batch]] = {}
    for number, group in enumerate(records.groups):
        done = 0
        with suppress(ChecksumError):
            for batch in begun.pop(number, None) or begin(number):
                if skip and not skip.isdisjoint(records.rows[group[done] : group[done + 1]]):
                    (batch,) = decoded(group[done : done + 2])
                yield batch
                done += 1
                if done == 1 and records.is_due(number + 1):
                    # An error comes again, in its batch's turn.
                    with suppress(DatasetError):
                        begun[number + 1] = begin(number + 1)
        if done < len(group) - 1:
            yield from decoded(group[done:])


def _batch_of(
    samples: Sequence[Sample], lost: list[str], fetch: Fetch, is_stand_in: bool = False
) -> Batch:
    """A rank whose batch has lost all its samples must still take its step, with a stand-in."""
    batch = shape_batch(samples, fetch.limits)
    batch.skipped_ids = tuple(lost)
    if is_stand_in:
        batch.mark_repeated()
    return batch
