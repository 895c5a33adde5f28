"""One batch from samples, which may be preference pairs."""

from collections.abc import Iterable, Sequence

import numpy as np

from wds_load.batch.batch import Batch, batches_of
from wds_load.batch.grids import needed_widths
from wds_load.errors import DatasetError, UsageError
from wds_load.format.bundle import bundle_samples
from wds_load.format.sample import Sample
from wds_load.sampling.limits import Limits

_NO_LIMITS = Limits()


def collate(samples: Iterable[Sample]) -> Batch:
    """Rows padded on the right. As a webdataset stage: `.batched(8, collation_fn=collate)`."""
    samples = list(samples)
    if not samples:
        raise UsageError("a batch needs at least one sample")
    if len({(s.code_spec, s.record["pad_id"]) for s in samples}) > 1:
        raise DatasetError("samples with different tokenizers or codes cannot share a batch")
    batch = shape_batch(samples, _NO_LIMITS)
    if dataset := samples[0]._dataset:
        batch._read_from(dataset).geometry = dataset[1].vision.geometry
    return batch


def shape_batch(samples: Sequence[Sample], limits: Limits) -> Batch:
    """A batch in the shape that `limits` ask for."""
    rejected = [sample.rejected for sample in samples if sample.rejected is not None]
    if not rejected:
        return next(batches_of(bundle_samples(samples), limits))
    if len(rejected) < len(samples):
        raise DatasetError("preference pairs and other samples cannot share a batch")
    sides = bundle_samples(samples), bundle_samples(rejected)
    widths = np.maximum(*(needed_widths(side, limits) for side in sides))
    batch, batch.rejected = (next(batches_of(side, limits, pair_widths=widths)) for side in sides)
    return batch
