"""Every template that trl ships, against `apply_chat_template`."""

import dataclasses
import json
from datetime import date

import pytest

from tests.sources.reading import read, write_jsonl
from tests.templates.chats import STOCK, TOOLS, assistant, call, result, taught, user
from wds_build import BadRow
from wds_build.config import BuildConfig
from wds_build.model import open_model
from wds_build.model.tokenizer import chat_template
from wds_build.pipeline.answers import DROPPED
from wds_build.pipeline.sample_builder import SampleBuilder
from wds_load import Sample
from wds_load.format.manifest import ChatStyle
from wds_load.format.record import Origin
from wds_load.inspect.chat_rows import chat_rows

pytestmark = pytest.mark.slow

# What the assistant says has the word `mine`, and what anyone else says `theirs`.
ASK, AGAIN = user("Is it theirs?\n\n  Say so."), user("And theirs now?")
CHATS = {
    "one turn": [ASK, assistant("It is mine.")],
    "white space": [user("  theirs \n"), assistant("\n  mine:\n\n\tyes \n")],
    "many turns": [ASK, assistant("First mine."), AGAIN, assistant("Second mine.")],
    "system": [{"role": "system", "content": "Rules of theirs."}, ASK, assistant("Mine, mine.")],
    "thinking": [
        ASK,
        assistant("First mine.", reasoning_content="A thought of mine."),
        AGAIN,
        assistant("Second mine.", reasoning_content="Another of mine."),
    ],
    "think tags": [ASK, assistant("<think>\nA thought of mine.\n</think>\n\nIt is mine.")],
    "tools": [ASK, assistant("", tool_calls=[call("mine")]), result("theirs"), assistant("mine!")],
    "two calls": [
        ASK,
        assistant("", tool_calls=[call("mine"), call("mine too", 2)]),
        result("theirs"),
        result("theirs too", 2),
        assistant("Both are mine."),
    ],
}
# From the models' documentation. GLM's templates write none, and the build adds `</s>`.
ENDS = (
    *("<|im_end|>", "</s>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|return|>"),
    *("<|call|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "<|eot|>"),
    *("</assistant>", "<|content_model_end_sampling|>", "<\uff5cend▁of▁sentence\uff5c>"),
)


@pytest.fixture(scope="module")
def trajectories(tmp_path_factory):
    rows = [{"messages": m, "tools": TOOLS if has_calls(m) else None} for m in CHATS.values()]
    path = write_jsonl(tmp_path_factory.mktemp("chats") / "rows.jsonl", rows)
    return dict(zip(CHATS, read(path), strict=True))


@pytest.fixture(scope="module", params=["added tokens", "tags spelt out"])
def opened(request, tagged, smollm2):
    location = str(tagged[0]) if request.param == "added tokens" else smollm2
    # With these, a chat is one sample, and lacks only what its template leaves out.
    config = BuildConfig(loss_on="all", ignore=tuple(notice.kind for notice in DROPPED.values()))
    return open_model(location, config), request.param == "added tokens"


def has_calls(messages):
    return any("tool_calls" in message for message in messages)


def forms(messages):
    """As given, and then in each other form that some templates need."""

    def rewritten(typed, spelt):
        for message in json.loads(json.dumps(messages)):
            for each in message.get("tool_calls", ()) if spelt else ():
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            # Before version 5, transformers passed a thought only under the key that it had.
            message |= {"thinking": text} if (text := message.get("reasoning_content")) else {}
            if typed:
                message["content"] = [{"type": "text", "text": message["content"]}]
            yield message

    return [[*rewritten(typed, spelt)] for typed in (False, True) for spelt in (False, True)]


def accepted(tokenizer, source, messages):
    """The first form of the chat of which the template writes everything but the thoughts."""
    needed = [m["content"].split("</think>")[-1].split()[:1] for m in messages]
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    for form in forms(messages):
        try:
            text = render(tokenizer, source, form, has_calls(messages))
        except Exception:
            continue
        whole = all(word in text for words in needed for word in words)
        whole &= text.count("mine") > calls and "'text'" not in text and '\\"city' not in text
        if whole and ("mine too" in text or calls < 2):
            return form
    return None


def render(tokenizer, source, messages, tools, prompt=False):
    return tokenizer.apply_chat_template(
        messages,
        tools=TOOLS if tools else None,
        chat_template=source,
        tokenize=False,
        add_generation_prompt=prompt,
    )


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def with_template(model, source):
    template = chat_template({"default": source}, {}, model.own_template)
    variables = template.variables | {"today": date.today().isoformat()}
    layout = dataclasses.replace(
        model.layout, chat_template=dataclasses.replace(template, variables=variables)
    )
    return SampleBuilder(dataclasses.replace(model, layout=layout))


def check_loss(tokenizer, source, form, sample, exact_ends):
    spans, tools = taught(tokenizer, sample), has_calls(form)
    turns = [n for n, message in enumerate(form) if message["role"] == "assistant"]
    text = render(tokenizer, source, form, tools)
    assert len(spans) == len(turns)
    assert "".join(spans).count("mine") == text.count("mine")
    assert "theirs" not in "".join(spans)
    for span, number, edges in zip(spans, turns, sample.loss_spans, strict=True):
        prompt = render(tokenizer, source, form[:number], tools, prompt=True)
        if number == turns[0] and text.startswith(prompt[: prompt.rindex("theirs")]):
            assert sample.prompt().input_ids.tolist() == encode(tokenizer, prompt)
        if tokenizer.decode(sample.input_ids).startswith(prompt):
            # The first token with loss is the one that holds the first character after the prompt.
            ids = sample.input_ids.tolist()
            before, through = (len(tokenizer.decode(ids[: edges.start + n])) for n in (0, 1))
            assert before <= len(prompt) < through
        ends = span.endswith(ENDS) if exact_ends else any(end in span[-60:] for end in ENDS)
        assert ends, span


def check_messages(tokenizer, builder, sample, name, folder):
    """The sample's own messages give its ids again, and so does its exported row."""
    style = ChatStyle(builder.model.layout.chat_template, True, "", "{answer}", {})
    sample = Sample(sample.record, style)
    (row,) = read(write_jsonl(folder / "rows.jsonl", [*chat_rows(sample, "weighted", [])]))
    again = builder.finish(builder.prepare(builder.draft(row, Origin("0" * 24))), [])
    assert (again.input_ids.tolist(), again.loss_spans) == (
        sample.input_ids.tolist(),
        sample.loss_spans,
    )
    text = tokenizer.apply_chat_template(
        sample.messages(), tools=sample.tools, tokenize=False, **sample.template_options
    )
    if name.startswith("glm"):
        ids = [token for token in sample.input_ids.tolist() if token != tokenizer.eos_token_id]
        assert tokenizer.decode(ids) == text
    else:
        assert sample.input_ids.tolist() == encode(tokenizer, text)


def test_the_whole_set_is_there():
    assert len(STOCK) > 100


@pytest.mark.parametrize("name", STOCK)
def test_ids_and_loss(name, opened, trajectories, tmp_path):
    (model, has_tags), source = opened, STOCK[name].read_text()
    tokenizer, builder, compared = model.reference, with_template(model, source), []
    for chat, messages in CHATS.items():
        if chat == "think tags" and builder.model.layout.template._usual.ignores_think_tags:
            messages = [ASK, assistant("It is mine.", reasoning_content="A thought of mine.")]
        form = accepted(tokenizer, source, messages)
        try:
            pending = builder.prepare(builder.draft(trajectories[chat], Origin("0" * 24)))
        except BadRow as error:
            assert form is None, f"{chat}: {error}"
            assert "chat template" in str(error)
            continue
        sample = builder.finish(pending, [])
        sample.check()
        if has_tags:
            check_messages(tokenizer, builder, sample, name, tmp_path)
        if form is None:
            # It builds only if the template loses no more than a system prompt, and that is said.
            assert any("system prompts" in notice.kind for notice in pending.notices), chat
            continue
        text = render(tokenizer, source, form, has_calls(form))
        ids = sample.input_ids.tolist()
        if name.startswith("glm"):
            added = [span.end - 1 for span in sample.loss_spans]
            assert {ids[place] for place in added} == {tokenizer.eos_token_id}, chat
            kept = [token for place, token in enumerate(ids) if place not in added]
            assert tokenizer.decode(kept) == text, chat
        else:
            assert ids == encode(tokenizer, text), chat
        check_loss(tokenizer, source, form, sample, has_tags)
        compared.append(chat)
    assert {"one turn", "many turns", "thinking"} <= {*compared}
