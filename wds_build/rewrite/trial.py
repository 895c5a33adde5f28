"""Trying today's rules on an earlier release's samples, before new ones are added to them."""

import numpy as np

from wds_build.pipeline.sample_builder import SampleBuilder
from wds_build.rewrite.inputs import InputDataset, trajectory_of
from wds_build.trajectory import BadRow
from wds_load.format.record import origin_of
from wds_load.format.sample import Sample
from wds_load.reading.samples import read_samples

_TRIED_SAMPLES = 1000


def find_other_layout(dataset: InputDataset, builder: SampleBuilder) -> Sample | None:
    """A stored sample that `builder` gives other tokens or another loss, if a trial finds one."""
    count = dataset.manifest.samples
    rows = np.linspace(0, count - 1, min(count, _TRIED_SAMPLES)).astype(np.int64)
    for stored in read_samples(dataset.catalog, rows):
        try:
            rendered = builder.render(
                trajectory_of(stored, dataset), origin_of(stored), before=stored
            )
            today = builder.finish(builder.prepare(rendered), [])
        except BadRow:
            return stored
        if _tokens_and_loss(today) != _tokens_and_loss(stored):
            return stored
    return None


def _tokens_and_loss(sample: Sample) -> list[tuple[bytes, bytes]]:
    return [(side.stored_ids.tobytes(), side.labels.tobytes()) for side in sample.sequences]
