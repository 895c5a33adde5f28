"""Choosing where in a batch each sample goes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError
from wds_load.format.bundle import Bundle, bundle_samples
from wds_load.format.sample import Sample
from wds_load.format.spans import INT32
from wds_load.plan.limits import Limits

_NO_LIMITS = Limits()


def collate(samples: Iterable[Sample]) -> Batch:
    """Rows padded on the right. As a webdataset stage: `.batched(8, collation_fn=collate)`."""
    samples = list(samples)
    if not samples:
        raise ValueError("a batch needs at least one sample")
    if len({(s._code_spec, s._record["pad_id"]) for s in samples}) > 1:
        raise DatasetError("samples with different tokenizers or codes cannot share a batch")
    return shape_batch(samples, _NO_LIMITS)


def shape_batch(samples: Sequence[Sample], limits: Limits) -> Batch:
    """A batch in the shape that `limits` ask for."""
    rejected = [sample.rejected for sample in samples if sample.rejected is not None]
    if not rejected:
        return shape_bundle(bundle_samples(samples), limits)
    if len(rejected) < len(samples):
        raise DatasetError("preference pairs and other samples cannot share a batch")
    sides = bundle_samples(samples), bundle_samples(rejected)
    shape = limits.shape(len(samples), max(_width(side, limits) for side in sides), 2)
    batch, batch.rejected = (Batch(s, _places(s, limits), shape, limits.pack) for s in sides)
    return batch


def shape_bundle(bundle: Bundle, limits: Limits) -> Batch:
    """The same, for samples that are not pairs."""
    shape = limits.shape(len(bundle.ids), _width(bundle, limits))
    return Batch(bundle, _places(bundle, limits), shape, limits.pack)


def _width(bundle: Bundle, limits: Limits) -> int:
    sizes = map(len, bundle.tokens)
    return (sum(sizes) if limits.pack else max(sizes)) // INT32.itemsize


def _places(bundle: Bundle, limits: Limits) -> Sequence[tuple[int, int]]:
    if not limits.pack:
        return _own_rows(len(bundle.ids))
    starts = accumulate(map(len, bundle.tokens[:-1]), initial=0)
    return [(0, start // INT32.itemsize) for start in starts]


@lru_cache(maxsize=256)
def _own_rows(count: int) -> Sequence[tuple[int, int]]:
    return tuple((row, 0) for row in range(count))
