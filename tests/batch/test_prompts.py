"""`prompts()` and `answer`, for evaluation by generation."""

import numpy as np
import pytest

from tests.batch.drafting import IM_START, PAD, drafted, image, talk, varied
from tests.batch.test_shapes import every_shape
from wds_build.trajectory import Trajectory
from wds_load import collate
from wds_load.batch.batch import shape_batch
from wds_load.layout.turns import Thought, Turn


@every_shape
def test_prompts_are_padded_on_the_left_and_hold_nothing_of_the_response(limits):
    samples = varied(keep_images=True)
    prompts = shape_batch(samples, limits).prompts()
    width = max(sample.prefix_length for sample in samples)
    assert prompts.input_ids.shape == (4, width) and not prompts.packed
    for row, sample in enumerate(samples):
        length = sample.prefix_length
        padding = width - length
        assert prompts.input_ids[row].tolist() == [PAD] * padding + [*sample.input_ids[:length]]
        assert prompts.input_ids[row, -11:].tolist() == [IM_START, *b"assistant\n"]
        assert prompts.attention_mask[row].tolist() == [0] * padding + [1] * length
        assert prompts.text_position_ids[row, padding:].tolist() == list(range(length))
    assert (prompts.labels == -100).all() and not prompts.generated_sequence_mask.any()
    assert prompts.transitions == [[], [], [], []]
    assert prompts.image_grid_thw.tolist() == [[1, 2, 4], [1, 4, 2]]
    given = np.concatenate([sample.visual_codes[:2] for sample in samples[:2]])
    assert np.array_equal(prompts.visual_codes, given)
    assert [len(sample.image_bytes) for sample in prompts.samples] == [1, 1, 0, 0]
    assert prompts.tasks == ["task0", "task1", "task2", "task3"]
    assert [sample.answer for sample in samples] == ["left", "a wall", "far", "four"]


def test_the_prompt_ends_and_the_answer_begins_at_the_first_turn_with_loss():
    turns = [
        Turn("user", ["one"]),
        Turn("assistant", ["given", image()], loss=False),
        Turn("user", ["two"]),
        Turn("assistant", [Thought("hm"), "wanted"]),
        Turn("user", ["three", image()]),
        Turn("assistant", ["later"]),
    ]
    (sample,) = drafted(Trajectory(turns))
    (prompt,) = collate([sample]).prompts().samples
    assert [part.text for part in prompt.parts] == ["one", "given", "", "two"]
    assert sample.answer == "wanted"


def test_a_pair_has_one_prompt_and_two_answers():
    batch = collate(drafted(talk([image(), "?"], ["good"], [image(), "bad"])))
    assert batch.prompts().rejected is None
    assert batch.prompts().samples[0].parts == batch.rejected.prompts().samples[0].parts
    assert (batch.samples[0].answer, batch.rejected.samples[0].answer) == ("good", "bad")


def test_a_document_has_no_prompt():
    batch = collate(drafted(Trajectory([Turn("user", ["text"])], kind="text")))
    with pytest.raises(ValueError, match="has no prompt"):
        batch.prompts()
