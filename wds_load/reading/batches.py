"""A pool's stored samples as batches, and what becomes of a batch that loses some."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from wds_load.batch.batch import Batch, batches_of
from wds_load.batch.collation import shape_batch
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.reading.fetch import ChecksumError, Fetch
from wds_load.sampling.limits import Limits


def stored_batches(
    fetch: Fetch, limits: Limits, sides: int, stand_in: Callable[[], Sample]
) -> Iterator[Batch]:
    """Records are decoded only for pairs, another writer's shards, and batches that lose some."""

    def decoded(bounds: Ints) -> Iterator[Batch]:
        for own in fetch.samples([bounds]):
            yield batch_without_lost(own, limits, stand_in)._read_from(fetch.dataset)

    skip = fetch.damage.skip
    for group in fetch.groups:
        done = 0
        with suppress(ChecksumError):
            if sides == 1 and (bundle := fetch.bundle(group)):
                for batch in batches_of(bundle, limits):
                    if skip and not skip.isdisjoint(batch.sample_ids):
                        (batch,) = decoded(group[done : done + 2])
                    yield batch._read_from(fetch.dataset)
                    done += 1
        if done < len(group) - 1:
            yield from decoded(group[done:])


def batch_without_lost(
    samples: Sequence[Sample | str], limits: Limits, stand_in: Callable[[], Sample]
) -> Batch:
    """The batch of those samples, among which an id stands for one that is left out.

    With none left, the rank must still take its step: it gets a copy of a sound sample.
    """
    kept = [sample for sample in samples if not isinstance(sample, str)]
    batch = shape_batch(kept or [stand_in()], limits)
    if len(kept) < len(samples):
        batch.skipped_ids = tuple(lost for lost in samples if isinstance(lost, str))
        if not kept:
            batch.mark_repeated()
    return batch
