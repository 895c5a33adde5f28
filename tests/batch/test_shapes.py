"""Padded, bucketed and packed batches."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from tests.batch.drafting import IMAGE_PAD, PAD, drafted, talk, varied
from tests.synthetic import random_sample, write_dataset
from wds_build.trajectory import Trajectory
from wds_load import DatasetError, Loader, Sample, collate
from wds_load.batch.batch import shape_batch
from wds_load.format.manifest import CodeSpec
from wds_load.layout.turns import Turn
from wds_load.sampling.batching import Limits

SHAPES = {
    "padded": Limits(),
    "bucketed": Limits(token_budget=2048, buckets=True),
    "packed": Limits(token_budget=512, pack=True),
}
every_shape = pytest.mark.parametrize("limits", SHAPES.values(), ids=SHAPES)


@pytest.fixture(scope="module")
def random_dataset(tmp_path_factory):
    """300 samples of 4 to 1,024 tokens."""
    rng = np.random.default_rng(0)
    lengths = [4, 128, 129, 1024, *(2 ** rng.uniform(2, 10, 296)).astype(int).tolist()]
    samples = [random_sample(n, rng, length - 2, (1, 1)) for n, length in enumerate(lengths)]
    return write_dataset(tmp_path_factory.mktemp("random"), samples)


@every_shape
def test_each_sample_is_whole_at_its_place_and_the_rest_is_padding(limits):
    samples = varied()
    batch = shape_batch(samples, limits)
    rest = torch.ones_like(batch.input_ids, dtype=torch.bool)
    for sample, (row, column), rows in zip(
        samples, batch.places, batch.visual_code_spans, strict=True
    ):
        place, codes = (row, slice(column, column + len(sample))), slice(rows.start, rows.end)
        assert rest[place].all()
        rest[place] = False
        for name in ("input_ids", "labels", "generated_sequence_mask"):
            assert getattr(batch, name)[place].tolist() == getattr(sample, name).tolist()
        assert batch.text_position_ids[place].tolist() == list(range(len(sample)))
        assert np.array_equal(batch.visual_codes[codes], sample.visual_codes)
        assert np.array_equal(batch.generated_flat_mask[codes], sample.generated_flat_mask)
    assert torch.equal(batch.token_mask == 0, rest)
    assert (batch.input_ids[rest] == PAD).all() and (batch.labels[rest] == -100).all()
    assert not batch.generated_sequence_mask[rest].any()
    assert torch.equal(batch.image_sequence_mask, batch.input_ids == IMAGE_PAD)
    assert batch.image_grid_thw[:, 1:].tolist() == [[2, 4], [6, 4], [4, 2], [2, 2], [4, 6], [8, 2]]
    assert batch.tasks == ["task0", "task1", "task2", "task3"]
    assert len(batch) == len(batch.sample_ids) == len(batch.transitions) == 4


@every_shape
def test_every_span_is_moved_to_the_same_tokens_and_codes(limits):
    samples = varied()
    batch = shape_batch(samples, limits)
    assert [len(events) for events in batch.transitions] == [2, 0, 5, 0]
    assert batch.selected_events(seed=0, update=0) == batch.transitions
    for index, (sample, (row, column)) in enumerate(zip(samples, batch.places, strict=True)):
        for own, moved in zip(sample.transitions, batch.transitions[index], strict=True):
            assert (moved.sample_id, moved.sample_index) == (sample.sample_id, index)
            for name in ("source_sequence_spans", "target_sequence_spans"):
                for a, b in zip(getattr(own, name), getattr(moved, name), strict=True):
                    assert b.start - a.start == column
                    tokens = batch.input_ids[row, b.start : b.end]
                    assert np.array_equal(tokens, sample.input_ids[a.start : a.end])
            for a, b in zip(own.target_visual_spans, moved.target_visual_spans, strict=True):
                codes = batch.visual_codes[b.start : b.end]
                assert np.array_equal(codes, sample.visual_codes[a.start : a.end])


@pytest.mark.parametrize("room", [0, 1, 40])
def test_a_packed_row_has_the_budget_and_its_padding_is_one_more_sequence(room):
    samples = varied()
    edges = [0, *accumulate(map(len, samples))]
    batch = shape_batch(samples, Limits(token_budget=edges[-1] + room, pack=True))
    assert batch.input_ids.shape == (1, edges[-1] + room)
    assert batch.cu_seqlens.dtype == torch.int32
    assert batch.cu_seqlens.tolist() == edges + [edges[-1] + room] * bool(room)
    restarts = (batch.text_position_ids[0] == 0).nonzero().flatten()
    assert restarts.tolist() == batch.cu_seqlens[:-1].tolist()
    assert not batch.position_ids[:, 0, restarts].any()
    assert collate(samples).cu_seqlens is None


def test_no_packed_document_predicts_the_first_token_of_the_next():
    documents = drafted(*(Trajectory([Turn("user", [t])], kind="text") for t in ("ab", "cde")))
    batch = shape_batch(documents, Limits(token_budget=8, pack=True))
    assert batch.input_ids.tolist() == [[97, 98, PAD, 99, 100, 101, PAD, PAD]]
    assert batch.labels.tolist() == [[-100, 98, PAD, -100, 100, 101, PAD, -100]]


@pytest.mark.parametrize("options", [{"pack": True}, {"buckets": True}])
def test_a_sample_over_the_budget_is_alone_and_whole(options):
    (sample,) = drafted(talk(["why " * 100], ["so"]))
    batch = shape_batch([sample], Limits(token_budget=256, **options))
    assert batch.input_ids.tolist() == [sample.input_ids.tolist()]


@pytest.mark.parametrize(
    ("buckets", "shapes"),
    [
        (True, {(32, 128), (16, 256), (8, 512), (4, 1024)}),
        ([300, 1024], {(13, 300), (4, 1024)}),
    ],
)
def test_an_epoch_of_buckets_has_few_shapes_and_filler_is_no_sample(
    random_dataset, buckets, shapes
):
    options = {"token_budget": 4096, "buckets": buckets, "world_size": 3}
    batches = [b for rank in range(3) for b in Loader(random_dataset, rank=rank, **options)]
    assert {tuple(batch.input_ids.shape) for batch in batches} == shapes
    assert sorted(i for b in batches for i in b.sample_ids) == [f"{n:024x}" for n in range(300)]
    assert any(len(batch) < len(batch.input_ids) for batch in batches)
    for batch in batches:
        assert batch.attention_mask.any(1).sum() == len(batch)
        assert (batch.labels[len(batch) :] == -100).all()


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"buckets": True}])
def test_the_targets_in_a_batch_are_those_that_the_loader_counted(random_dataset, options):
    for batch in Loader(random_dataset, token_budget=2048, **options):
        assert batch.input_ids.numel() <= 2048
        assert (batch.labels[:, 1:] != -100).sum() == batch.update_text_targets
        assert batch.generated_sequence_mask.sum() == batch.update_visual_targets


@every_shape
@pytest.mark.parametrize(("vision", "code"), [("codes", (4, 4, 64)), ("pixels", (0,))])
def test_a_batch_with_no_image_has_empty_tensors_of_the_usual_kind(limits, vision, code):
    batch = shape_batch(drafted(talk(["a"], ["b"]), talk(["cc"], ["d"]), vision=vision), limits)
    assert batch.visual_codes.shape == (0, *code)
    assert (batch.image_grid_thw.shape, batch.image_grid_thw.dtype) == ((0, 3), torch.int64)
    assert (batch.generated_flat_mask.shape, batch.generated_flat_mask.dtype) == ((0,), torch.bool)
    assert [span.length for span in batch.visual_code_spans] == [0, 0]
    assert torch.equal(batch.position_ids, batch.text_position_ids.expand(3, -1, -1))


def test_images_kept_as_pixels_have_positions_with_nothing_in_them():
    batch = collate(varied(vision="pixels"))
    assert batch.visual_codes.shape == (21, 0) and batch.generated_flat_mask.shape == (21,)


def test_collate_refuses_what_cannot_share_a_batch():
    plain, pair = drafted(talk(["a"], ["b"]), talk(["a"], ["b"], ["c"]))
    with pytest.raises(ValueError, match="at least one"):
        collate([])
    with pytest.raises(DatasetError, match="preference pairs"):
        collate([plain, pair])
    with pytest.raises(DatasetError, match="tokenizers or codes"):
        collate([plain, *drafted(talk(["a"], ["b"]), codes=CodeSpec("uint8", ()))])


@every_shape
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("loss_spans", np.array([0, 100], "<i4").tobytes()),
        ("loss_spans", np.array([-4, 2], "<i4").tobytes()),
        ("loss_spans", bytes(12)),
        ("input_ids", bytes(203)),
        ("codes", bytes(5)),
        ("pad_id", 1 << 63),
    ],
    ids=["long span", "negative span", "half a span", "ids", "codes", "pad"],
)
def test_a_damaged_sample_is_named_and_writes_over_no_other(limits, key, value):
    *others, short = varied()
    damaged = Sample(short.record | {key: value})
    with pytest.raises(DatasetError, match=short.sample_id):
        shape_batch([damaged, *others], limits)
