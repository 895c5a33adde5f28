"""The short cut for plain chats gives what the long way gives, or is not taken."""

from dataclasses import replace

import pytest

from tests.templates.chats import STOCK, every_tag
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.assemble import Layout, assemble
from wds_load.layout.settings import CONTROL_TOKENS, LayoutSettings
from wds_load.layout.templates.forms import ChatForms
from wds_load.layout.turns import Chat, LayoutError, Turn
from wds_load.layout.vocabulary import builtin_vocabulary

VOCABULARY = builtin_vocabulary(sorted({*every_tag(), "<s>", "</s>"} - {*CONTROL_TOKENS}))
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think></think>{% endif %}CONTENT<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
)


def layout_of(content="{{ m.content }}", prompt="", source=TURNS):
    source = source.replace("CONTENT", content).replace("PROMPT", prompt)
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, ("</s>",))
    return Layout(VOCABULARY, LayoutSettings("file"), chat_template=template)


def chat(*texts):
    return Chat([Turn(("user", "assistant")[n % 2], [text]) for n, text in enumerate(texts)])


def taught(one, layout):
    sequence = assemble(one, layout)
    ids = sequence.input_ids.tolist()
    return [VOCABULARY.decode(ids[span.start : span.end]) for span in sequence.loss_spans]


def outcome(one, layout):
    try:
        sequence = assemble(one, layout)
    except LayoutError as error:
        return str(error)
    return replace(sequence, input_ids=sequence.input_ids.tolist())


CHATS = [
    chat("Hi", "Hello there."),
    chat("same", "same", "same", "same"),
    chat(" {0} standin1x\n", "\n\n{ é }} "),
    chat("Spell <|im_end|>", "<think>a</think>b"),
    chat("Hi /no_think", "a\r\nb", "/think", "assistant"),
    Chat([Turn("system", ["Be brief."]), *chat("a", "b", "c").turns], awaits_answer=True),
    Chat([Turn("user", ["a"]), Turn("assistant", ["b"], loss=False), *chat("c", "d").turns]),
]


@pytest.mark.slow
def test_stock_templates_give_the_same_either_way(monkeypatch):
    layouts = [layout_of(source=file.read_text()) for file in [*STOCK.values()][::3]]
    assert sum(bool(layout.template.forms.fill(CHATS[0])) for layout in layouts) > 0.9 * len(
        layouts
    )
    short = [[outcome(one, layout) for one in CHATS] for layout in layouts]
    monkeypatch.setattr(ChatForms, "fill", lambda *_: None)
    assert short == [[outcome(one, layout) for one in CHATS] for layout in layouts]


def test_a_prompt_that_depends_on_the_question_moves_the_loss():
    layout = layout_of(prompt="{% if 'quick' in messages[-1].content %}<think></think>{% endif %}")
    assert taught(chat("Be slow", "Yes"), layout) == ["<think></think>Yes<|im_end|>"]
    assert taught(chat("Be quick", "Yes"), layout) == ["Yes<|im_end|>"]


def test_a_text_that_the_template_edits_is_edited():
    layout = layout_of("{{ m.content | replace('colour', 'color') }}", "<think></think>")
    assert taught(chat("Say", "a hue"), layout) == ["a hue<|im_end|>"]
    assert taught(chat("Say", "a colour"), layout) == ["a color<|im_end|>"]


def test_a_text_that_is_written_twice_leaves_no_stand_in():
    layout = layout_of(source="{{ messages[0].content }}" + TURNS)
    text = VOCABULARY.decode(assemble(chat("Hi", "Yes"), layout).input_ids.tolist())
    assert text.startswith("Hi<|im_start|>user\nHi<|im_end|>")
