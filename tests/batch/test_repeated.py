"""A repeated batch has nothing to learn from or to score, and can still be run."""

import pickle

import pytest
import torch

from tests.adapters.models import qwen3_vl
from tests.batch.drafting import PAD, drafted, talk, varied
from tests.batch.test_pairs import ROWS
from tests.synthetic import write_dataset
from wds_load import Loader, collate
from wds_load.adapters import transformers_inputs


def assert_counts_for_nothing(batch):
    assert batch.repeated and batch.count_targets() == (0, 0)
    assert (batch.labels == -100).all()
    assert not batch.generated_flat_mask.any() and not batch.generated_sequence_mask.any()
    assert not len(batch.transition_spans)
    assert batch.samples == batch.places == batch.tasks == batch.transitions == []


@pytest.mark.parametrize("was_read", [False, True])
def test_it_loses_its_targets_and_keeps_its_inputs(was_read):
    batch, plain = collate(varied()), collate(varied())
    if was_read:
        assert batch.generated_flat_mask.any() and any(batch.transitions)
    batch.mark_repeated()
    for copy in (batch, batch.to("cpu"), pickle.loads(pickle.dumps(batch))):
        assert_counts_for_nothing(copy)
        assert (copy.held_samples, copy.held_places) == (plain.samples, plain.places)
        for name in ("input_ids", "attention_mask", "position_ids", "visual_codes"):
            assert torch.equal(getattr(copy, name), getattr(plain, name))
    assert batch.loss(torch.tensor(3.0), torch.tensor(5.0)) == 0
    with pytest.raises(ValueError, match="cannot be made to count"):
        batch.repeated = False


def test_so_do_its_rejected_side_and_its_prompts():
    batch = collate(drafted(*(talk(*row) for row in ROWS)))
    batch.repeated = True
    assert_counts_for_nothing(batch.rejected)
    assert_counts_for_nothing(batch.prompts())


def test_its_prompts_still_go_through_generate():
    batch = collate(varied(vision="pixels"))
    batch.mark_repeated()
    inputs = transformers_inputs(batch.prompts())
    output = qwen3_vl().generate(**inputs, max_new_tokens=2, min_new_tokens=2, pad_token_id=PAD)
    assert output.shape == (4, inputs["input_ids"].shape[1] + 2)


def test_a_batch_that_a_transform_makes_anew_is_scaled_and_repeated_as_its_source(tmp_path):
    dataset = write_dataset(tmp_path, varied(vision="pixels")[:3])
    settings = {"batch_size": 1, "rank": 1, "world_size": 2}
    loader = Loader(dataset, transform=lambda batch: collate(batch.held_samples), **settings)
    plain = list(Loader(dataset, **settings))
    assert [batch.repeated for batch in plain] == [False, True]
    for made, batch in zip(loader, plain, strict=True):
        for name in ("loss_scale", "run_has_images", "repeated", "step", "update_text_targets"):
            assert getattr(made, name) == getattr(batch, name)
        assert loader.state_dict(after=made) == loader.state_dict()
