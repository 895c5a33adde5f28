"""`Sample.messages`, against the rows and against `apply_chat_template`."""

import io
import json
import pickle
import shlex
from contextlib import redirect_stdout

import pytest
from torch.utils.data import DataLoader

from tests.making import build, thinkmorph_source
from tests.templates.chats import STOCK, TOOLS, assistant, built, call, result, user
from wds_load import Dataset, DatasetError, Loader, Sample
from wds_load.inspect.cli import main as inspect

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [user("One?"), assistant("1"), user("Two?"), assistant("2")]
THINKING = [
    user("One?"),
    assistant("1", reasoning_content="Count."),
    user("Two?"),
    assistant("2", reasoning_content="Count on."),
]
CALLING = [user("Rain?"), assistant("", tool_calls=[call("Oslo")]), result("wet"), assistant("Yes")]


def text(words, **more):
    return {"type": "text", "text": words, **more}


ROWS = [
    TALK,
    [SYSTEM, *TALK],
    [{"role": "system", "content": ""}, *TALK],
    THINKING,
    [user("Why?"), assistant("<think>\nHm.\n</think>\n\nSo.")],
    [user([text("Two "), text("parts")]), assistant([text("And "), text("two")])],
    [user("One?"), assistant("3", weight=0), user("No."), assistant("1")],
    [user("Half?"), assistant([text("Given, ", weight=0), text("learnt.")])],
    [user("Why?"), assistant([text("So.", weight=1)], reasoning_content="Given.", weight=0)],
    {"messages": CALLING, "tools": TOOLS},
    {"messages": [*CALLING[:2], result({"sky": "wet"}), CALLING[3]], "tools": TOOLS},
    {"messages": TALK[:2], "chat_template_kwargs": {"enable_thinking": False}},
    {"prompt": TALK[:3], "chosen": [assistant("2")], "rejected": [assistant("3")]},
]
# Strings and typed parts, each key of a thought, a date, and results as objects.
BUILDS = {
    "a wrapper": ("qwen3", "--answer-wrapper", "<answer>{answer}</answer>"),
    "the last answer": ("qwen3_vl", "--loss-on", "last", "--system-prompt", "Count."),
    "gptoss": ("gptoss", "--template-option", "today=2020-02-02"),
    "llama3_2": ("llama3_2",),
    "prompts": ("qwen3", "--prompts-only", "--template-option", "enable_thinking=false"),
}


def flags_of(name):
    template, *flags = BUILDS[name]
    return "--template", STOCK[template], "--ignore", "thoughts that the template drops", *flags


def ids_of(tokenizer, sample, prompt=False):
    return tokenizer.apply_chat_template(
        sample.messages(prompt=prompt),
        tools=sample.tools,
        add_generation_prompt=prompt or sample.kind == "prompt",
        return_dict=True,
        **sample.template_options,
    )["input_ids"]


def content(dataset):
    """Each sample's split, task, columns, answer, and both sides' ids, labels and files."""
    return sorted(
        (
            [(s.input_ids.tolist(), s.labels.tolist(), s.image_bytes) for s in sample.sequences],
            sample.generated_sequence_mask.tolist(),
            (sample.split, sample.task, sample.kind, sample.answer, sorted(sample.columns.items())),
        )
        for sample in Dataset(dataset, split=None)
    )


def build_again(dataset, model, *flags, form="chats"):
    """Export a dataset as chats, build those, and assert that nothing has changed."""
    chats = dataset.with_name("chats")
    with redirect_stdout(io.StringIO()) as printed:
        assert inspect(["export", str(dataset), "-o", str(chats), "--format", form, "--json"]) == 0
    flags = (*flags, *shlex.split(json.loads(printed.getvalue())["build_flags"]))
    assert content(build(chats, dataset.with_name("again"), *flags, model=model)) == content(
        dataset
    )


@pytest.mark.parametrize("name", BUILDS)
def test_the_template_and_an_export_give_the_ids_again(name, tagged, tmp_path):
    folder, tokenizer = tagged
    samples = built(tmp_path, ROWS, folder, *flags_of(name))
    assert len(samples) >= len(ROWS)
    for sample in samples:
        for side in sample.sequences:
            assert ids_of(tokenizer, side) == side.input_ids.tolist(), sample.source
        assert ids_of(tokenizer, sample, prompt=True) == sample.prompt().input_ids.tolist()
    build_again(tmp_path / "out", folder, *flags_of(name), form="weighted")


def test_the_messages_are_the_rows(tagged, tmp_path):
    rows = [TALK, THINKING, {"messages": CALLING, "tools": TOOLS}, ROWS[-1]]
    talk, *thinking, calling, pair = built(tmp_path, rows, tagged[0], "--template", STOCK["qwen3"])
    assert (talk.messages(), talk.tools) == (TALK, None)
    assert (talk.messages(prompt=True), talk.answer) == (TALK[:1], "1")
    first, second = sorted(thinking, key=len)
    assert (first.messages(), second.messages()) == (THINKING[:2], THINKING)
    assert (second.messages(prompt=True), second.answer) == (THINKING[:3], "2")
    assert (calling.messages(), calling.tools) == (CALLING, TOOLS)
    assert pair.messages() == TALK and pair.rejected.messages() == [*TALK[:3], assistant("3")]
    assert pair.messages(prompt=True) == pair.rejected.messages(prompt=True) == TALK[:3]


def test_a_fixed_template_gives_the_usual_form(tmp_path):
    (sample,) = built(tmp_path, [THINKING], "builtin")
    assert (sample.messages(), sample.template_options) == (THINKING, {})


def test_samples_keep_their_own_datasets_style_in_lists_and_workers(tmp_path):
    wrappers = {"a": "{answer}", "b": "[{answer}]"}
    for name, wrapper in wrappers.items():
        built(tmp_path / name, [TALK[:2]], "builtin", "--answer-wrapper", wrapper, "--task", name)
    with pytest.warns(UserWarning, match="laid out differently"):
        both = Dataset([tmp_path / name / "out" for name in wrappers])
    loader = Loader(both, batch_size=2)
    from_worker = DataLoader(Loader(both, batch_size=2), batch_size=None, num_workers=1)
    loaded = [[s for batch in each for s in batch.samples] for each in (loader, from_worker)]
    for samples in (both, pickle.loads(pickle.dumps(list(both))), *loaded):
        assert {s.task: s.messages()[-1]["content"] for s in samples} == {"a": "1", "b": "[1]"}


def test_what_cannot_be_known_is_refused(tmp_path):
    long = [user("Go."), assistant("on " * 100)]
    flags = ("--max-sequence-length", 100, "--overflow", "truncate")
    cut, whole = built(tmp_path / "chats", [long, TALK], "builtin", *flags)
    (document,) = built(tmp_path / "texts", [{"text": "Once."}], "builtin")
    (codes,) = Dataset(build(thinkmorph_source(tmp_path / "rows", Mazes=1), tmp_path / "codes"))
    refused = [
        (cut, "higher --max-sequence-length"),
        (whole.prompt(), "only its prompt"),
        (Sample(whole.record), "without its dataset"),
        (document, "is a document"),
        (codes, "--keep-images"),
    ]
    for sample, words in refused:
        with pytest.raises(DatasetError, match=words):
            sample.messages()
    assert cut.messages(prompt=True) == long[:1]
