"""What tests want to know of batches."""

import json
import threading

import pytest

from wds_load import Batch, Loader, Sample
from wds_load.reading.records import Records


@pytest.fixture
def made_here(monkeypatch):
    """The class of each batch and each sample that the test's own thread makes."""
    made, here = [], threading.get_ident()
    for kind in (Batch, Sample):

        def watched(self, *arguments, init=kind.__init__):
            made.extend([type(self)] * (threading.get_ident() == here))
            init(self, *arguments)

        monkeypatch.setattr(kind, "__init__", watched)
    return made


@pytest.fixture
def requested(monkeypatch):
    """The bytes of the records of each fetch, as it is requested."""
    sizes, init = [], Records.__init__

    def watched(self, catalog, rows, *others):
        sizes.append(int(catalog.counts.column("size", rows).sum()))
        init(self, catalog, rows, *others)

    monkeypatch.setattr(Records, "__init__", watched)
    return sizes


def ranks(source, world_size, state=None, **settings):
    """Every rank's loader, each restored from `state` by way of JSON."""
    loaders = [Loader(source, rank=r, world_size=world_size, **settings) for r in range(world_size)]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def seen(*runs):
    """The sorted ids of all that is trained on."""
    return sorted(i for run in runs for b in run if not b.repeated for i in b.sample_ids)


def summary(batches):
    """Everything by which two runs could differ."""
    return [
        (
            (b.epoch, b.step, b.micro_step, b.repeated, b.sample_ids),
            (b.update_text_targets, b.update_visual_targets),
            hash((b.input_ids.shape, *b.input_ids.flatten().tolist())),
        )
        for b in batches
    ]


def targets(batch):
    """Text and visual targets, counted from the tensors as a loss would."""
    return int((batch.labels[:, 1:] != -100).sum()), int(batch.generated_sequence_mask.sum())
