"""The layout against expected values that an existing trainer's code computed."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.making import lay_out
from wds_load import collate
from wds_load.format.manifest import Geometry
from wds_load.format.record import Origin, decode_sample, encode_sample, make_sample
from wds_load.layout.codes import BUILTIN
from wds_load.layout.images.grids import fit_grid, smaller_caps
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.turns import Slot, Thought, Turn
from wds_load.layout.vocabulary import builtin_vocabulary

EXPECTED = json.loads((Path(__file__).parent / "layout_cases.json").read_text())
VOCABULARY = builtin_vocabulary()


def part(entry):
    ((kind, value),) = entry.items()
    if kind == "image":
        return Slot(fit_grid(*value, 960, BUILTIN.geometry))
    return Thought(value) if kind == "thought" else value


def stored(case):
    turns = [
        Turn("user", [part(entry) for entry in case["prompt"]]),
        Turn("assistant", [part(entry) for entry in case["response"]]),
    ]
    laid = lay_out(turns, VOCABULARY, LayoutSettings())
    codes = bytes(128 * sum(image.grid.positions for image in laid.images))
    sample = make_sample(
        Origin(case["name"]), laid, pad_id=256, code_spec=BUILTIN.codes, codes=codes
    )
    return decode_sample(encode_sample(sample))


def pairs(spans):
    return [[span.start, span.end] for span in spans]


def runs(mask):
    return np.flatnonzero(np.diff([False, *mask, False])).reshape(-1, 2).tolist()


@pytest.mark.parametrize("case", EXPECTED["cases"], ids=lambda case: case["name"])
def test_case(case):
    sample = stored(case)
    transitions = [
        {
            "index": event.index,
            "direction": event.direction,
            "source_sequence_spans": pairs(event.source_sequence_spans),
            "target_sequence_spans": pairs(event.target_sequence_spans),
            "target_visual_spans": pairs(event.target_visual_spans),
            "target_steps": event.target_steps,
        }
        for event in sample.transitions
    ]
    assert case["expected"] == {
        "input_ids": sample.input_ids.tolist(),
        "prefix_length": sample.prefix_length,
        "loss_spans": runs(sample.labels == sample.input_ids),
        "generated_sequence_spans": runs(sample.generated_sequence_mask),
        "generated_flat_spans": runs(sample.generated_flat_mask),
        "image_grid_thw": sample.image_grid_thw.tolist(),
        "transitions": transitions,
    }
    assert set(sample.labels[sample.labels != sample.input_ids]) == {-100}


def test_batch_offsets_and_selections():
    expected = EXPECTED["batch"]
    samples = [sample for sample in map(stored, EXPECTED["cases"]) if sample.images]
    batch = collate(samples)
    assert batch.sample_ids == expected["sample_ids"]
    assert list(batch.input_ids.shape) == expected["shape"]
    assert pairs(batch.visual_code_spans) == expected["visual_code_spans"]
    moved = [[pairs(event.target_visual_spans) for event in row] for row in batch.transitions]
    assert moved == expected["target_visual_spans"]
    for selection in expected["selections"]:
        chosen = batch.selected_events(**{k: v for k, v in selection.items() if k != "indexes"})
        assert [[event.index for event in row] for row in chosen] == selection["indexes"]
    for row, sample in enumerate(samples):
        padding = expected["shape"][1] - len(sample)
        assert batch.input_ids[row].tolist() == [*sample.input_ids, *[256] * padding]
        assert batch.labels[row].tolist() == [*sample.labels, *[-100] * padding]
        assert batch.attention_mask[row].tolist() == [1] * len(sample) + [0] * padding
        assert runs(batch.generated_sequence_mask[row]) == runs(sample.generated_sequence_mask)
        places = {(event.sample_id, event.sample_index) for event in batch.transitions[row]}
        assert places <= {(sample.sample_id, row)}


@pytest.mark.parametrize(
    ("size", "minimum", "expected"),
    [
        ((960, 720), 65536, (960, 704)),
        ((1650, 2239), 65536, (704, 960)),
        ((200, 150), 65536, (320, 224)),
        ((31, 639), 65536, (64, 960)),
        ((5000, 9), 1024, (960, 32)),
    ],
)
def test_image_sizes(size, minimum, expected):
    assert fit_grid(*size, 960, Geometry(min_pixels=minimum)).size == expected


def test_caps_fall_by_a_fifth_and_stop_at_256():
    assert list(smaller_caps(960, 32)) == [768, 608, 480, 384, 288, 256]
