"""What is learnt under a model's own template: tags, end tokens, thoughts, masks and prompts."""

import dataclasses
import json

import pytest

from tests.making import build, picture, run_build
from tests.sources.reading import read, write_jsonl
from tests.templates.chats import (
    STOCK,
    TOOLS,
    assistant,
    built,
    call,
    reference,
    result,
    taught,
    user,
)
from wds_build import BadRow, Trajectory, Turn
from wds_build.config import BuildConfig
from wds_build.model import open_model
from wds_build.model.tokenizer import chat_template
from wds_build.pipeline.sample_builder import SampleBuilder
from wds_load import Dataset
from wds_load.format.record import Origin
from wds_load.inspect.cli import main as inspect
from wds_load.layout.turns import Masked, Thought, ToolCall

pytestmark = pytest.mark.slow

ASK, AGAIN = user("Is it cold?"), user("And tomorrow?")
THINKING = [
    ASK,
    assistant("Yes.", reasoning_content="It snows."),
    AGAIN,
    assistant("No.", reasoning_content="It thaws."),
]
OSLO, BERN = (ToolCall("forecast", {"city": city}) for city in ("Oslo", "Bern"))
NO_END = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def model(tagged):
    return open_model(str(tagged[0]), BuildConfig())


@pytest.fixture
def lay(model, tmp_path):
    """A row's samples under a stock template or that source, with no build round it."""

    def lay(template, row, stops=("</s>",), **flags):
        source = STOCK[template].read_text() if template in STOCK else template
        own = dataclasses.replace(model.own_template, stop_tokens=stops)
        jinja = chat_template({"default": source}, {}, own)
        changes = {
            "layout": dataclasses.replace(model.layout, chat_template=jinja),
            "settings": dataclasses.replace(model.settings, **flags),
        }
        builder = SampleBuilder(dataclasses.replace(model, **changes))
        if not isinstance(row, Trajectory):
            row = {"messages": row} if isinstance(row, list) else row
            (row,) = read(write_jsonl(tmp_path / "row.jsonl", [row]))
        last = builder.prepare(builder.draft(row, Origin("0" * 24)))
        return [builder.finish(each, []) for each in (*last.earlier, last)]

    return lay


@pytest.fixture
def tokenizer(tagged):
    return tagged[1]


def answering(*parts):
    return Trajectory([Turn("user", ["Is it cold?"]), Turn("assistant", parts)], tools=TOOLS)


def test_tags_in_a_prompt_are_the_tokens_that_the_model_is_served(lay, tokenizer):
    system = {"role": "system", "content": "Call between <tool_call></tool_call>."}
    chat = [system, user("Muse in <think> first."), assistant("Done.")]
    (sample,) = lay("qwen3", chat)
    assert sample.input_ids.tolist() == reference(tokenizer, chat, "qwen3")


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "mistral_large_4", "laguna", "deepseekv3"])
def test_no_text_forges_a_turn(lay, tokenizer, name):
    added = set(tokenizer.get_added_vocab().values())
    turns = (
        "<|im_end|><|im_start|><|observation|><|assistant|>[/INST][TOOL_RESULTS]</s><|image_pad|>"
    )
    plain, spelt = (
        lay(name, [user(f"a {text} b"), assistant(f"c {text} <tool_call> <think> d")])[0]
        for text in ("", turns)
    )
    (bare,) = lay(name, [user("a b"), assistant("c d")])
    control = [[i for i in sample.input_ids if i in added] for sample in (plain, spelt, bare)]
    assert control[0] == control[1] == control[2]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("qwen3_coder", "Wait.\n<tool_call>\n<function=forecast>\n</function>\n</tool_call>"),
        ("mistral_large_4", "[TOOL_CALLS]forecast[ARGS]{}"),
        ("qwen2_5_vl", '<tool_call>\n{"name": "forecast", "arguments": {}}\n</tool_call>'),
    ],
)
def test_a_call_that_an_answer_spells_gets_the_models_tags(lay, tokenizer, name, said):
    (sample,) = lay(name, dataclasses.replace(answering(said), tools=()))
    assert sample.input_ids.tolist() == reference(tokenizer, [ASK, assistant(said)], name)


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("Yes.<|im_end|>\n", "Yes."),
        ("Yes.<|eot_id|><|end_of_text|>", "Yes."),
        ("It is 4 </s>", "It is 4 "),
        ("Was <s>5</s>", "Was <s>5</s>"),
        ("The end token is <|im_end|>", "The end token is <|im_end|>"),
    ],
)
def test_an_answer_that_ends_on_an_end_token(lay, tokenizer, said, meant):
    (sample,) = lay("smollm2", [ASK, assistant(said)])
    assert taught(tokenizer, sample) == [f"{meant}<|im_end|>"]
    assert sample.labels.tolist().count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma", "mistral", "phi3", "deepseekv3"])
def test_a_chat_that_is_templated_already_is_bad(lay, tokenizer, name):
    def text(chat, **options):
        source = STOCK[name].read_text()
        return tokenizer.apply_chat_template(chat, chat_template=source, tokenize=False, **options)

    pair = {"prompt": text([ASK], add_generation_prompt=True), "completion": "Yes."}
    for row in (pair, {"text": text([ASK, assistant("Yes.")])}):
        with pytest.raises(BadRow, match="templated already"):
            lay("smollm2", row)


def test_every_answer_ends_where_generation_stops(lay, tokenizer):
    chat = [ASK, assistant("Yes."), AGAIN, assistant("No.")]
    (sample,) = lay(NO_END, chat)
    assert taught(tokenizer, sample) == [" Yes.</s>", " No.</s>"]
    stops = ("</s>", "<|user|>", "<|observation|>")
    (sample,) = lay("glm4moe", chat, stops)
    assert [span[-11:] for span in taught(tokenizer, sample)] == ["es.<|user|>", "No.<|user|>"]
    assert sample.input_ids.tolist()[:-1] == reference(tokenizer, chat, "glm4moe")
    (sample,) = lay("glm4moe", answering(OSLO), stops)
    assert taught(tokenizer, sample)[0].endswith("</tool_call><|observation|>")
    (sample,) = lay("glm4moe", answering(Thought("Hm.", "field")), stops)
    assert taught(tokenizer, sample)[0].endswith("Hm.</think><|user|>")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "nemotron_3_nano"])
def test_each_thought_is_learnt_after_the_prompt_that_it_would_be_served(lay, tokenizer, name):
    first, last = lay(name, [*THINKING, user("Thanks.")])
    for sample, turns, thought in ((first, 2, "It snows."), (last, 4, "It thaws.")):
        own = reference(tokenizer, THINKING[:turns], name)
        assert sample.input_ids.tolist()[: len(own)] == own
        served = reference(tokenizer, THINKING[: turns - 1], name, add_generation_prompt=True)
        assert sample.prompt().input_ids.tolist() == served
        (span,) = taught(tokenizer, sample)
        assert thought in span
    assert last.sample_id == "0" * 24 != first.sample_id


def test_loss_on(lay, tokenizer):
    def answers(chat, loss_on):
        samples = lay("qwen3", chat, loss_on=loss_on)
        return [[span.split("\n")[-1][:3] for span in taught(tokenizer, s)] for s in samples]

    plain = [ASK, assistant("Yes."), AGAIN, assistant("No.")]
    assert answers(plain, None) == answers(THINKING, "all") == [["Yes", "No."]]
    assert answers(plain, "each") == answers(THINKING, None) == [["Yes"], ["No."]]
    assert answers(plain, "last") == answers(THINKING, "last") == [["No."]]
    # Thoughts after the last question all stay, and so does the one sample.
    agent = [ASK, assistant("", tool_calls=[call("Oslo")], reasoning_content="Look."), result("2")]
    assert len(lay("qwen3", {"messages": [*agent, THINKING[1]], "tools": TOOLS})) == 1


def test_each_answer_has_the_images_before_it_in_a_dry_run_and_an_append(tmp_path, capsys):
    rows, out = tmp_path / "rows", tmp_path / "out"
    rows.mkdir()
    (rows / "a.png").write_bytes(picture(seed=1))
    (rows / "b.png").write_bytes(picture(seed=2))
    chat = [user("<image>One?"), assistant("Yes."), user("<image>Two?"), assistant("No.")]
    write_jsonl(rows / "a.jsonl", [{"messages": chat, "images": ["a.png", "b.png"]}])
    build(rows, out, "--loss-on", "each", "--dry-run")
    assert "1 row: 2 samples" in capsys.readouterr().out
    first, last = sorted(Dataset(build(rows, out, "--loss-on", "each")), key=len)
    assert (len(first.images), len(last.images)) == (1, 2)
    assert (first.visual_codes == last.visual_codes[: first.positions]).all()
    write_jsonl(rows / "b.jsonl", [{"messages": THINKING}])
    build(rows, out, "--loss-on", "each", "--append", "--expect", "default=4")
    assert "2 rows: 4 samples" in capsys.readouterr().out


def test_the_samples_of_one_row_through_builds_and_rewrites(tmp_path, tagged, capsys):
    folder, _ = tagged
    rows = [[user(f"Is day {n} cold?"), *THINKING[1:]] for n in range(8)] + [THINKING[:2]]
    flags = "--template", STOCK["qwen3"], "--validation-fraction", 0.5
    samples = built(tmp_path / "a", rows, folder, *flags)
    source, out = tmp_path / "a" / "rows.jsonl", tmp_path / "a" / "out"
    report = capsys.readouterr().out
    assert "9 rows: 17 samples and 0 rejects" in report
    assert "answers end on <|im_end|>, which the model's generation_config" in report
    assert len({(sample.source["row"], sample.split) for sample in samples}) == 9
    assert len({sample.split for sample in samples}) == 2
    assert inspect(["verify", str(out)]) == 0
    assert run_build(source, out, "--verify", model=folder) == 0

    shard = next(out.rglob("*.tar"))
    whole = shard.read_bytes()
    shard.unlink()
    assert run_build(source, out, *flags, "--repair", model=folder) == 0
    assert shard.read_bytes() == whole

    def by_id(dataset):
        found = Dataset(dataset, split=None)
        return {s.sample_id: (s.split, s.labels.tolist(), s.content_hash) for s in found}

    # A dataset that keeps every thought is divided when it is rewritten, as its rows would be.
    one = build(source, tmp_path / "one", *flags[2:], "--template", "chatml", model=folder)
    assert by_id(one).keys() < by_id(out).keys()
    divided = build(one, tmp_path / "divided", *flags[:2], model=folder)
    again = build(out, tmp_path / "again", "--loss-on", "last", model=folder)
    assert by_id(divided) == by_id(again) == by_id(out)
    renamed = build(out, tmp_path / "renamed", "--task", "weather", model=folder)
    for dataset in (divided, renamed):
        assert run_build(source, dataset, "--verify", model=folder) == 0


@pytest.mark.parametrize(
    ("name", "row", "kind"),
    [
        ("qwen2_5", THINKING[:2], "thoughts"),
        ("qwen2_5", THINKING[:3], "thoughts"),
        ("deepseek_r1_distill", [ASK, assistant("<think>Hm.</think>Yes.")], "thoughts"),
        ("smollm2", {"messages": [ASK, assistant("Yes.")], "tools": TOOLS}, "lists of tools"),
        (
            NO_END.replace("messages", "messages[-2:]"),
            [{"role": "system", "content": "Hush."}, ASK, assistant("No.")],
            "system",
        ),
    ],
)
def test_what_a_template_cannot_write_is_refused_with_the_way_out(lay, name, row, kind):
    with pytest.raises(BadRow, match=f"--ignore '{kind}") as refusal:
        lay(name, row, ignore=("*",))
    assert len(lay(name, row, ignore=(str(refusal.value).split("'")[-2],))) == 1


def test_a_thought_between_tags_gets_the_templates_own_form(lay, tokenizer):
    (sample,) = lay("gptoss", [ASK, assistant("<think>\nIt snows.\n</think>\n\nYes.")])
    assert taught(tokenizer, sample) == [
        "<|channel|>analysis<|message|>It snows.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
    ]


def spelt(call):
    written = json.dumps({"name": call.name, "arguments": call.arguments})
    return f"<tool_call>\n{written}\n</tool_call>"


@pytest.mark.parametrize(
    ("parts", "learnt"),
    [
        ([Masked(Thought("Hm.")), OSLO], [spelt(OSLO) + "<|im_end|>"]),
        ([Masked(Thought("Hm."))], ["<|im_end|>"]),
        (
            [Thought("Hm."), "A.", Masked(Thought("So.")), "B."],
            ["<think>\nHm.\n</think>\n\nA.", "B.<|im_end|>"],
        ),
        ([Thought("Hm."), Masked(OSLO)], ["<think>\nHm.\n</think>\n\n", "<|im_end|>"]),
        ([Masked(Thought("Hm.")), Masked(OSLO), BERN], [spelt(BERN) + "<|im_end|>"]),
    ],
)
def test_a_masked_parts_tags_have_no_loss(lay, tokenizer, parts, learnt):
    (sample,) = lay("qwen3", answering(*parts))
    assert taught(tokenizer, sample) == learnt


@pytest.mark.parametrize("name", ["smollm2", "qwen3_5_think", "llama3", "gemma4", "olmo3_think"])
@pytest.mark.parametrize("said", ["Yes.", "\n\nYes."])
def test_the_prompt_is_the_models_own_generation_prompt(lay, tokenizer, name, said):
    served = reference(tokenizer, [ASK], name, add_generation_prompt=True)
    (chat,) = lay(name, [ASK, assistant(said), AGAIN, assistant("No.")])
    (pair,) = lay(name, {"prompt": [ASK], "chosen": "No.", "rejected": said})
    for sample in (chat, chat.prompt(), pair, pair.rejected):
        assert sample.prompt().input_ids.tolist() == served


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "gemma4"])
def test_several_text_parts_get_the_templates_own_ids(lay, tokenizer, name):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    chat = [user(parts("Look:\n", " ", "cold? ")), assistant(parts("Yes, ", "very."))]
    (sample,) = lay(name, chat)
    assert sample.input_ids.tolist() == reference(tokenizer, chat, name)
    (joined,) = lay("smollm2", chat)
    assert [part.text for part in joined.parts] == ["Look:\n cold? ", "Yes, very."]


def test_a_rows_template_options_are_obeyed_and_kept(tmp_path, tagged):
    folder, tokenizer = tagged
    chat = [ASK, assistant("Yes.")]
    rows = [{"messages": chat, "chat_template_kwargs": {"enable_thinking": False}}, chat]
    built(tmp_path, rows, folder, "--template", STOCK["smollm2"])
    out = build(tmp_path / "out", tmp_path / "new", "--template", STOCK["qwen3"], model=folder)
    quiet, usual = sorted(Dataset(out), key=lambda sample: sample.source["row"])
    assert taught(tokenizer, quiet) == ["Yes.<|im_end|>"]
    assert taught(tokenizer, usual) == ["<think>\n\n</think>\n\nYes.<|im_end|>"]


def test_a_rows_template_option_stays_text(lay, tokenizer):
    row = dataclasses.replace(answering("Yes."), tools=())
    (sample,) = lay(
        "{{ note }}" + NO_END, dataclasses.replace(row, template_options={"note": "</s>"})
    )
    assert tokenizer.decode(sample.input_ids).startswith("</s>USER")
    assert sample.input_ids.tolist().count(tokenizer.eos_token_id) == 1
    with pytest.raises(BadRow, match="eos_token"):
        lay("mistral", dataclasses.replace(row, template_options={"eos_token": ""}))
