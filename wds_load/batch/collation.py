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


def shape_batch(samples: Sequence[Sample], limits: Limits, length: int = 0) -> Batch:
    """A batch in the shape that `limits` ask for, at least `length` long before that."""
    pairs = sum([sample._paired for sample in samples])
    if 0 < pairs < len(samples):
        raise DatasetError("preference pairs and other samples cannot share a batch")
    sides = [samples, [s.rejected for s in samples if s.rejected]] if pairs else [samples]
    if limits.pack:
        starts = [list(accumulate(map(len, side), initial=0)) for side in sides]
        shape = limits.shape(1, max(length, *(edges.pop() for edges in starts)), len(sides))
        places = [[(0, start) for start in edges] for edges in starts]
    else:
        longest = max([len(sample._tokens) for side in sides for sample in side]) // INT32.itemsize
        shape = limits.shape(len(samples), max(length, longest), len(sides))
        places = [[(row, 0) for row in range(len(samples))]] * len(sides)
    batch = Batch(samples, places[0], shape, limits.pack)
    if pairs:
        batch.rejected = Batch(sides[1], places[1], shape, limits.pack)
    return batch
