"""`disassemble` gives back the turns that `assemble` was given."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.templates.chats import STOCK, TOOLS
from wds_load.format.manifest import NO_CODES, ChatTemplate
from wds_load.format.record import Origin, decode_sample, encode_sample, make_sample
from wds_load.format.sample import Grid
from wds_load.layout.assemble import Layout, assemble
from wds_load.layout.disassemble import disassemble
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.turns import Chat, Clip, Masked, Slot, Thought, ToolCall, Turn
from wds_load.layout.vocabulary import builtin_vocabulary

WORDS = builtin_vocabulary()
QWEN3 = ChatTemplate(STOCK["qwen3"].read_text())
LAYOUTS = {
    name: Layout(WORDS, LayoutSettings(name, system_prompt="S"), chat_template=QWEN3)
    for name in ("chatml", "raw", "plain", "file")
}

texts = st.sampled_from(["a", " b\n", "S", "<|im_end|> c", "é</think>"])
grids = st.builds(Grid, st.integers(1, 2), st.integers(1, 2))
media = st.builds(Slot, grids) | st.builds(
    Clip, grids, st.just(2), st.sampled_from([(), (0.0, 0.5)])
)
thoughts = st.builds(Thought, texts, st.sampled_from(["", "inline", "field"]))
asking = st.lists(texts | media, min_size=1, max_size=3)
answering = st.lists(texts | media | thoughts | st.builds(Masked, texts | thoughts), max_size=3)


@st.composite
def chats(draw):
    turns = [Turn("system", [text]) for text in draw(st.lists(texts, max_size=1))]
    for _ in range(draw(st.integers(1, 3))):
        said = [*draw(answering), draw(texts)]
        loss = draw(st.booleans()) or any(isinstance(part, Masked) for part in said)
        turns += [Turn("user", draw(asking)), Turn("assistant", said, loss)]
    return Chat(turns)


def stored(chat, layout):
    laid = assemble(chat, layout)
    sample = make_sample(Origin("0" * 24), laid, pad_id=0, code_spec=NO_CODES)
    return decode_sample(encode_sample(sample))


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(chat=chats())
@pytest.mark.slow
def test_a_sample_gives_its_turns_back(name, chat):
    found = disassemble(stored(chat, LAYOUTS[name]), "S")
    if name == "raw":
        # Its own newline after an image stands in for the row's.
        assert stored(found, LAYOUTS[name]) == stored(chat, LAYOUTS[name])
    else:
        assert found == chat


def test_tools_calls_and_results_come_back():
    asked = ToolCall("forecast", {"city": "Oslo"}, "7"), ToolCall("forecast", '{"city":"Rome"}')
    turns = [
        Turn("user", ["Rain?"]),
        Turn("assistant", [Thought("Ask."), *asked]),
        Turn("tool", ["Yes."], fields={"tool_call_id": "7"}),
        Turn("tool", []),
        Turn("assistant", ["In Oslo."]),
    ]
    assert disassemble(stored(Chat(turns, TOOLS), LAYOUTS["file"]), "S") == Chat(turns, TOOLS)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_masked_part_alone_has_no_loss(name):
    turns = [Turn("user", ["Q"]), Turn("assistant", ["one", Masked("TWO"), "three"])]
    sample = stored(Chat(turns), LAYOUTS[name])
    said = WORDS.decode([label for label in sample.labels.tolist() if label >= 0])
    assert "onethree<|" in said and "oneTWOthree" in WORDS.decode(sample.input_ids.tolist())
