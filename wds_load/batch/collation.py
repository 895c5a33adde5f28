"""Choosing where in a batch each sample goes."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.format.spans import INT32
from wds_load.plan.limits import Limits

_NO_LIMITS = Limits()


def collate(samples: Iterable[Sample]) -> Batch:
    """Rows padded on the right. As a webdataset stage: `.batched(8, collation_fn=collate)`."""
    samples = list(samples)
    if not samples:
        raise ValueError("a batch needs at least one sample")
    if len({(s._code_spec, s._pad_id) for s in samples}) > 1:
        raise DatasetError("samples with different tokenizers or codes cannot share a batch")
    return shape_batch(samples, _NO_LIMITS)


def shape_batch(samples: Sequence[Sample], limits: Limits) -> Batch:
    """A batch in the shape that `limits` ask for."""
    paired = [sample for sample in samples if sample._paired]
    if 0 < len(paired) < len(samples):
        raise DatasetError("preference pairs and other samples cannot share a batch")
    rejected = [sample.rejected for sample in paired if sample.rejected]
    sides = 2 if paired else 1
    if limits.pack:
        shape = limits.shape(1, max(sum(map(len, side)) for side in (samples, rejected)), sides)
    else:
        longest = max([len(sample._tokens) for sample in (*samples, *rejected)])
        shape = limits.shape(len(samples), longest // INT32.itemsize, sides)
    places = _end_to_end if limits.pack else _own_rows
    batch = Batch(samples, places(samples), shape, limits.pack)
    if paired:
        batch.rejected = Batch(rejected, places(rejected), shape, limits.pack)
    return batch


def _end_to_end(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    return [(0, start) for start in accumulate(map(len, samples[:-1]), initial=0)]


def _own_rows(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    return [(row, 0) for row in range(len(samples))]
