"""A record may have keys that we do not know, lack optional ones, and hold codes of any type."""

import copy

import msgpack
import msgspec
import numpy as np
import pytest
import torch

from tests.format.test_stored import STORED
from wds_load import Dataset, DatasetError, Loader, collate, decode
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import CodeSpec
from wds_load.format.record import Origin, TokenSequence, encode_sample, make_sample
from wds_load.format.sample import Grid, Part, PlacedImage
from wds_load.format.spans import Span
from wds_load.layout.codes import inline_codes

# Two rows of two positions, with a marker after each row.
IMAGE = PlacedImage.of(Grid(2, 2), [Span(1, 3), Span(4, 6)], 0, True)
PART = Part(0, "assistant", "image", IMAGE.span)
LAID = TokenSequence(np.array([9, 7, 7, 8, 7, 7, 8], np.int32), 0, (Span(0, 1),), (IMAGE,), (PART,))


def stored(spec, codes, **more):
    sample = make_sample(Origin("0" * 24), LAID, pad_id=0, code_spec=spec, codes=codes, **more)
    return decode(encode_sample(sample))


def test_an_image_in_several_spans():
    spec, codes = CodeSpec("uint8", ()), bytes([1, 2, 3, 4])
    batch = collate([stored(spec, codes)])
    assert batch.samples[0].images == (IMAGE,)
    wanted = [[False, True, True, False, True, True, False]]
    assert batch.generated_sequence_mask.tolist() == batch.image_sequence_mask.tolist() == wanted
    assert batch.visual_codes.tolist() == [1, 2, 3, 4]
    assert inline_codes(LAID, codes, spec, 10).input_ids.tolist() == [9, 11, 12, 8, 13, 14, 8]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_float_codes_come_back_exactly(name):
    values = torch.randn(4, 3, generator=torch.manual_seed(0)).to(getattr(torch, name))
    sample = stored(CodeSpec(name, (3,)), values.view(torch.uint8).numpy().tobytes())
    assert sample.visual_codes.tolist() == values.tolist()
    codes = collate([sample]).visual_codes
    assert codes.dtype == values.dtype and codes.equal(values)


def test_columns_and_unknown_keys():
    columns = {"score": 0.5, "tags": ["a", "b"], "hard": True}
    sample = stored(CodeSpec("uint8", ()), bytes(4), columns=columns)
    record = msgpack.unpackb(encode_sample(sample))
    assert sample.columns == columns
    assert decode(msgpack.packb({"note": [1, {"a": None}]} | record)) == sample
    del record["columns"]
    assert decode(msgpack.packb(record)).columns == {}
    del record["loss_spans"]
    with pytest.raises(DatasetError, match=r"damaged.*loss_spans"):
        decode(msgpack.packb(record))


@pytest.mark.parametrize("version", sorted(folder.name for folder in STORED.iterdir()))
def test_every_version_loads_without_decoding_a_record(version, monkeypatch):
    dataset = STORED / version / "dataset"
    wanted = {sample.sample_id: sample.labels.tolist() for sample in Dataset(dataset, split=None)}
    decoded = []
    monkeypatch.setattr(msgspec.structs, "asdict", decoded.append)
    batches = list(Loader(dataset, tasks="Mazes", batch_size=1))
    assert not decoded
    assert batches and all(b.labels[0].tolist() == wanted[b.sample_ids[0]] for b in batches)


def test_a_lazy_field_may_be_added_while_its_object_is_copied():
    class Intruder:
        def __deepcopy__(self, memo):
            assert lazy.late == 1

    class Lazy:
        @cached_property
        def late(self):
            return 1

    lazy = Lazy()
    lazy.first, lazy.second = Intruder(), 2
    assert copy.deepcopy(lazy).second == 2
