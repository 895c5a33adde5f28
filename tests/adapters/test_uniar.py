"""The pieces from which users make a step of their own for UniAR."""

import numpy as np
import pytest
import torch

from tests.batch.drafting import IMAGE_PAD, VISION_START, drafted, talk, varied
from tests.batch.test_shapes import every_shape
from wds_load import DatasetError, collate
from wds_load.adapters import uniar_inputs
from wds_load.batch.batch import shape_batch
from wds_load.format.manifest import CodeSpec

# The first column and the positions of each generated image of `varied`, counted by hand.
GENERATED = [[(66, 6)], [], [(66, 1), (99, 6), (140, 4)], []]
# Their rows among the 21 of all images' codes.
GENERATED_CODES = [*range(2, 8), *range(10, 21)]


@every_shape
def test_rows_with_one_zero_and_three_generated_images(limits):
    samples = varied()
    batch = shape_batch(samples, limits)
    inputs = uniar_inputs(batch)
    places = [
        (row, column + start + step - 1)
        for (row, column), images in zip(batch.places, GENERATED, strict=True)
        for start, count in images
        for step in range(count)
    ]
    assert list(zip(inputs.rows.tolist(), inputs.columns.tolist(), strict=True)) == places
    predicting = [t for n in (6, 1, 6, 4) for t in [VISION_START] + [IMAGE_PAD] * (n - 1)]
    assert batch.input_ids[inputs.rows, inputs.columns].tolist() == predicting
    assert torch.equal(inputs.image_mask, batch.input_ids == IMAGE_PAD)

    stored = b"".join(sample.record["codes"] for sample in samples)
    bits = np.unpackbits(np.frombuffer(stored, np.uint8)).reshape(21, 4, 4, 64)
    assert np.array_equal(inputs.code_bits, bits)
    assert np.array_equal(inputs.target_bits, bits[GENERATED_CODES])
    assert np.array_equal(inputs.code_indices, np.frombuffer(stored, ">i8").reshape(21, 4, 4))
    assert inputs.code_indices.dtype == inputs.target_bits.dtype == torch.int64
    assert inputs.code_indices.min() < 0 < inputs.code_indices.max()
    assert inputs.weight == 1


@pytest.mark.parametrize("width", [1, 12, 32, 63])
def test_narrower_codes_are_numbers_with_the_first_bit_highest(width):
    inputs = uniar_inputs(collate(varied(codes=CodeSpec("bits", (2, width)))))
    words = inputs.code_bits.flatten(0, 1).tolist()
    assert inputs.code_indices.flatten().tolist() == [int("".join(map(str, w)), 2) for w in words]


def test_a_batch_with_no_image_has_no_targets():
    inputs = uniar_inputs(collate(drafted(talk(["a"], ["b"]))))
    assert inputs.code_indices.shape == (0, 4, 4) and inputs.target_bits.shape == (0, 4, 4, 64)
    assert inputs.rows.shape == inputs.columns.shape == (0,)


@pytest.mark.parametrize("settings", [{"vision": "pixels"}, {"codes": CodeSpec("uint16", ())}])
def test_other_codes_are_refused(settings):
    with pytest.raises(DatasetError, match="UniAR checkpoint as --model"):
        uniar_inputs(collate(varied(**settings)))
