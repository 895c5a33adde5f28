"""A preference pair must be the two samples that its continuations would be alone."""

import numpy as np
import pytest
import torch

from tests.batch.drafting import IM_END, drafted, image, talk
from tests.batch.test_shapes import every_shape
from tests.synthetic import write_dataset
from wds_load import Loader, collate
from wds_load.batch.batch import shape_batch
from wds_load.format.record import encode_sample
from wds_load.layout.turns import Thought

ROWS = [
    ([image(2, 2, 1), "Which?"], [Thought("see"), image(1, 2, 2), "this"], ["that"]),
    (["Draw", image(1, 1, 3)], ["no"], [image(3, 1, 4), Thought("more"), image(1, 1, 5), "there"]),
    (["Again"], [image(2, 1, 6)], [image(1, 2, 7)]),
    (["Say it"], ["yes"], ["yes and no, at much greater length"]),
]
#: For a model that only reads, to which no answer may be a picture alone.
WORDED = [*ROWS[:2], (["Again"], [image(2, 1, 6), "so"], [image(1, 2, 7), "no"]), ROWS[3]]


def sides(**settings):
    return (
        drafted(*(talk(*row) for row in ROWS), **settings),
        drafted(*(talk(prompt, chosen) for prompt, chosen, _ in ROWS), **settings),
        drafted(*(talk(prompt, rejected) for prompt, _, rejected in ROWS), **settings),
    )


@every_shape
@pytest.mark.parametrize(
    "settings",
    [{}, {"keep_images": True}, {"overflow": "truncate", "max_sequence_length": 64}],
    ids=["codes", "pixels too", "truncated"],
)
@pytest.mark.slow
def test_both_sides_are_aligned_and_equal_their_own_samples(limits, settings):
    pairs, *alone = sides(**settings)
    batch = shape_batch(pairs, limits)
    assert batch.rejected.input_ids.shape == batch.input_ids.shape
    assert batch.rejected.sample_ids == batch.sample_ids
    assert batch.rejected.rejected is None
    for side, samples in zip((batch, batch.rejected), alone, strict=True):
        expected = collate(samples)
        real, wanted = side.token_mask.bool(), expected.token_mask.bool()
        for name in ("input_ids", "labels", "generated_sequence_mask", "position_ids"):
            assert torch.equal(getattr(side, name)[..., real], getattr(expected, name)[..., wanted])
        for name in ("visual_codes", "image_grid_thw", "generated_flat_mask"):
            assert torch.equal(getattr(side, name), getattr(expected, name))
        for name in ("image_bytes", "transitions", "parts", "answer", "truncated_tokens"):
            assert [getattr(s, name) for s in side.samples] == [getattr(s, name) for s in samples]


def test_each_side_is_cut_by_itself_and_gets_no_end_token():
    (pair,) = drafted(talk(*ROWS[3]), overflow="truncate", max_sequence_length=32)
    batch = collate([pair])
    assert batch.labels[0, 25:].tolist() == [*b"yes", IM_END, -100, -100, -100]
    assert batch.rejected.labels[0, 25:].tolist() == [*b"yes and"]
    assert (pair.truncated_tokens, pair.rejected.truncated_tokens) == (0, 28)


def test_the_prompts_image_is_stored_once():
    (pair,) = drafted(talk(*ROWS[1]), keep_images=True)
    stored = encode_sample(pair)
    assert stored.count(ROWS[1][0][1].data) == 1
    assert stored.count(pair.visual_codes_packed[0].tobytes()) == 1
    assert np.array_equal(pair.rejected.visual_codes[0], pair.visual_codes[0])


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"buckets": [64, 128]}])
@pytest.mark.slow
def test_the_budget_and_the_targets_count_both_sides(tmp_path, options):
    lengths = np.random.default_rng(0).integers(1, 100, (60, 2))
    pairs = drafted(*(talk([image(), "?"], ["a" * a], ["b" * b]) for a, b in lengths))
    batches = list(Loader(write_dataset(tmp_path, pairs), token_budget=1024, **options))
    assert sorted(i for b in batches for i in b.sample_ids) == [pair.sample_id for pair in pairs]
    sizes = [batch.input_ids.numel() + batch.rejected.input_ids.numel() for batch in batches]
    assert 900 < max(sizes) <= 1024
    for batch in batches:
        targets = sum((side.labels != -100).sum() for side in (batch, batch.rejected))
        assert targets == batch.update_text_targets


def test_the_rejected_side_and_the_prompts_know_what_the_loader_said(tmp_path):
    dataset = write_dataset(tmp_path, drafted(talk(*ROWS[0])))
    for rank in range(2):
        (batch,) = Loader(dataset, rank=rank, world_size=2)
        for other in (batch.rejected, batch.to("meta").rejected, batch.prompts()):
            assert (other.repeated, other.epoch, other.step) == (bool(rank), 0, 0)
            assert other.geometry is not None
            assert other.update_text_targets == batch.update_text_targets
