"""A chat of white space alone has no part that sentinels could locate."""

import pytest

from tests.templates.chats import assistant, reference, user
from wds_build import BadRow, Trajectory, Turn
from wds_build.config import BuildConfig
from wds_build.model import open_model
from wds_build.rows.normalise import normalise
from wds_load.layout.assemble import assemble
from wds_load.layout.turns import Chat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("messages", [[user(" ")], [user("\n"), assistant(" ")]])
def test_it_has_the_templates_ids_and_no_loss(smollm2, smol_tokenizer, messages):
    is_prompt = len(messages) == 1
    turns = [Turn(message["role"], [message["content"]]) for message in messages]
    layout = open_model(smollm2, BuildConfig()).layout
    sequence = assemble(Chat(turns, awaits_answer=is_prompt), layout)
    own = reference(smol_tokenizer, messages, add_generation_prompt=is_prompt)
    assert sequence.input_ids.tolist() == own
    assert sequence.loss_spans == ()

    # So that no dataset holds one, a build refuses its row first.
    with pytest.raises(BadRow, match="empty"):
        normalise(Trajectory(turns, kind="prompt" if is_prompt else "trajectory"))
