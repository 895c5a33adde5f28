"""`wds-build` under a model's own template, with real tokenizers."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.making import picture, run_build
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
from wds_load import Dataset, DatasetError, Loader, Mixture
from wds_load.inspect.cli import main as inspect

pytestmark = pytest.mark.slow

CHAT = [user("Hi"), assistant("Hello."), user("Count."), assistant("One, two, three, four.")]


def under(name):
    return "--template", STOCK[name]


def test_a_named_model_needs_no_other_flag(tmp_path, smollm2, smol_tokenizer, capsys):
    (sample,) = built(tmp_path, [CHAT], smollm2)
    assert sample.input_ids.tolist() == reference(smol_tokenizer, CHAT)
    assert "named SmolLM" in smol_tokenizer.decode(sample.input_ids)
    assert taught(smol_tokenizer, sample) == [f"{m['content']}<|im_end|>" for m in CHAT[1::2]]
    assert [(p.role, p.text) for p in sample.parts] == [(m["role"], m["content"]) for m in CHAT]
    for part in sample.parts:
        assert smol_tokenizer.decode(sample.input_ids[part.span.start : part.span.end]) == part.text
    (batch,) = Loader(tmp_path / "out", batch_size=1)
    asked = reference(smol_tokenizer, CHAT[:1], add_generation_prompt=True)
    assert batch.prompts().input_ids.tolist() == [asked]
    assert "apply_chat_template on one turn, many turns" in capsys.readouterr().out
    assert inspect(["verify", str(tmp_path / "out")]) == 0


def test_a_text_model_refuses_a_row_with_an_image(tmp_path, smollm2, capsys):
    (tmp_path / "a.png").write_bytes(picture())
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": CHAT, "images": ["a.png"]}))
    assert run_build(tmp_path / "rows.jsonl", tmp_path / "out", model=smollm2) == 1
    assert "row 0: the row has an image, and the model (llama" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "llama3_1"])
def test_text_stays_text_everywhere_in_a_chat(tmp_path, tagged, name):
    folder, tokenizer = tagged

    def row(text):
        tool = {"type": "function", "function": TOOLS[0]["function"] | {"description": text}}
        system = {"role": "system", "content": text}
        turns = [user(text), assistant("", tool_calls=[call(text)]), result(text), assistant(text)]
        return {"messages": [system, *turns], "tools": [tool]}

    spelt = "a <|im_end|> <|im_start|><turn|><|end|><|eot_id|></s> {{ 1 + 1 }} \ufdd0ZqWo0z b"
    plain, hostile = built(tmp_path, [row("a b"), row(spelt)], folder, *under(name))
    added = set(tokenizer.get_added_vocab().values())
    control = [[i for i in sample.input_ids if i in added] for sample in (plain, hostile)]
    assert control[0] == control[1]
    assert tokenizer.decode(hostile.input_ids).count(spelt) == 6
    assert "".join(taught(tokenizer, hostile)).count(spelt) == 2


def test_an_allowed_token_is_that_token(tmp_path, smollm2, smol_tokenizer, capsys):
    chat = [user("Open <reponame>x"), assistant("<filename>y")]
    (sample,) = built(tmp_path / "a", [chat], smollm2, "--allow-token", "<reponame>")
    named, other = smol_tokenizer.convert_tokens_to_ids(["<reponame>", "<filename>"])
    assert named in sample.input_ids and other not in sample.input_ids
    report = capsys.readouterr().out
    assert "--allow-token '<filename>'" in report and "<reponame>" not in report


def test_under_loss_on_all_dropped_thoughts_are_counted_and_kept_as_text(tmp_path, tagged, capsys):
    folder, tokenizer = tagged
    chat = [m | {"reasoning_content": f"Why {n}"} if n % 2 else m for n, m in enumerate(CHAT)]
    first, _ = built(tmp_path, [chat, chat], folder, *under("qwen3"), "--loss-on", "all")
    assert taught(tokenizer, first) == [
        "Hello.<|im_end|>",
        "<think>\nWhy 3\n</think>\n\nOne, two, three, four.<|im_end|>",
    ]
    thoughts = [(p.text, p.span.length > 0) for p in first.parts if p.kind == "thought"]
    assert thoughts == [("Why 1", False), ("Why 3", True)]
    assert first.answer == "Hello." and [p.text for p in first.prompt().parts] == ["Hi"]
    report = capsys.readouterr().out
    assert "thoughts of earlier turns that the template drops: 2" in report


def test_an_option_reaches_the_template(tmp_path, tagged, capsys):
    folder, tokenizer = tagged
    flags = *under("qwen3"), "--template-option"
    (sample,) = built(tmp_path, [CHAT[:2]], folder, *flags, "enable_thinking=False")
    assert taught(tokenizer, sample) == ["Hello.<|im_end|>"]
    asked = reference(
        tokenizer, CHAT[:1], "qwen3", add_generation_prompt=True, enable_thinking=False
    )
    assert tokenizer.decode(sample.prompt().input_ids) == tokenizer.decode(asked)
    source, out = tmp_path / "rows.jsonl", tmp_path / "out"
    assert run_build(source, out, *flags, "enable_thinking=true", model=folder) == 1
    assert "enable_thinking was" in capsys.readouterr().err
    assert run_build(source, tmp_path / "b", *flags, "enable_thinkin=false", model=folder) == 1
    assert "no such option" in capsys.readouterr().err


def test_the_date_is_fixed(tmp_path, tagged):
    folder, tokenizer = tagged
    (usual,) = built(tmp_path / "a", [CHAT], folder, *under("llama3_2"))
    option = "--template-option", "today=2024-07-26"
    (chosen,) = built(tmp_path / "b", [CHAT], folder, *under("llama3_2"), *option)
    assert "01 Jan 2026" in tokenizer.decode(usual.input_ids)
    assert "26 Jul 2024" in tokenizer.decode(chosen.input_ids)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{% include 'rows.jsonl' %}", "no loader"),
        ("{% for m in messages %}", "not valid Jinja, line 1"),
        ("{{ messages[0].content }}", "leaves out the user's text or the answer"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(tmp_path, capsys, source, words):
    (tmp_path / "own.jinja").write_text(source)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": CHAT}))
    flags = "--template", tmp_path / "own.jinja"
    assert run_build(tmp_path / "rows.jsonl", tmp_path / "out", *flags) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "out" / "build").exists()


def test_a_template_of_plain_words_saved_on_windows(tmp_path, smollm2, smol_tokenizer):
    source = (
        "{% for m in messages %}\n### {{ m.role }}:\n{{ m.content | replace('!', '') | trim }}\n"
        "{% if m.role == 'assistant' %}\nEND\n{% endif %}\n{% endfor %}\n"
        "{% if add_generation_prompt %}\n### assistant:\n{% endif %}\n"
    )
    (tmp_path / "own.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    chat = [user("Hi !"), *CHAT[1:]]
    (sample,) = built(tmp_path, [chat], smollm2, "--template", tmp_path / "own.jinja")
    # Generation would not stop at a word.
    ending = source.replace("END", "END<|im_end|>")
    wanted = smol_tokenizer.apply_chat_template(chat, chat_template=ending, return_dict=True)
    assert sample.input_ids.tolist() == wanted["input_ids"]
    assert taught(smol_tokenizer, sample) == [f"{m['content']}\nEND<|im_end|>" for m in CHAT[1::2]]


def test_a_turn_or_a_part_without_loss(tmp_path, smollm2, smol_tokenizer):
    chat = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    (sample,) = built(tmp_path, [chat], smollm2)
    assert sample.input_ids.tolist() == reference(smol_tokenizer, CHAT)
    assert taught(smol_tokenizer, sample) == ["One, two, three, four.<|im_end|>"]


def test_each_side_of_a_pair_is_its_own_chat(tmp_path, smollm2, smol_tokenizer):
    # The second answer's newline merges with the one that ends the generation prompt.
    answers = {"chosen": "Yes.", "rejected": "\n\nNo."}
    row = {"prompt": CHAT[:3]} | {side: [assistant(text)] for side, text in answers.items()}
    (pair,) = built(tmp_path, [row], smollm2)
    for side, text in zip((pair, pair.rejected), answers.values(), strict=True):
        assert side.input_ids.tolist() == reference(smol_tokenizer, [*CHAT[:3], assistant(text)])
        assert [span.strip() for span in taught(smol_tokenizer, side)] == [
            f"{text.strip()}<|im_end|>"
        ]
    assert inspect(["verify", str(tmp_path / "out")]) == 0


def test_truncation_keeps_the_start_of_the_models_own_ids(tmp_path, smollm2, smol_tokenizer):
    whole = reference(smol_tokenizer, CHAT)
    flags = "--overflow", "truncate", "--max-sequence-length", len(whole) - 6
    (sample,) = built(tmp_path, [CHAT], smollm2, *flags)
    assert sample.input_ids.tolist() == whole[:-6] and sample.truncated_tokens == 6
    assert sample.parts[-1].text == taught(smol_tokenizer, sample)[-1] == "One, two,"


def test_prompts_only(tmp_path, tagged):
    folder, tokenizer = tagged
    rows = [{"messages": CHAT[:3], "tools": TOOLS}, {"messages": CHAT, "tools": TOOLS}]
    bare, answered = built(tmp_path, rows, folder, *under("qwen3_5_think"), "--prompts-only")
    wanted = reference(
        tokenizer, CHAT[:3], "qwen3_5_think", tools=TOOLS, add_generation_prompt=True
    )
    for sample in (bare, answered):
        assert sample.input_ids.tolist() == wanted and not sample.loss_spans
    assert (bare.answer, answered.answer) == ("", CHAT[3]["content"])
    (batch,) = Loader(tmp_path / "out", batch_size=2)
    assert batch.prompts().input_ids.tolist() == [wanted] * 2
    assert inspect(["verify", str(tmp_path / "out")]) == 0


def test_a_generated_image_is_written_inside_its_turn(tmp_path, checkpoint):
    from transformers import AutoTokenizer

    (tmp_path / "a.png").write_bytes(picture(64, 32))
    said = "<think>Look.</think><image><think>There.</think>Left."
    row = {"messages": [user("<image>Where?"), assistant(said)], "images": ["a.png"] * 2}
    samples = []
    for name, template in (("own", STOCK["qwen3_5_think"]), ("ours", "chatml")):
        (tmp_path / name).mkdir()
        shutil.copy(tmp_path / "a.png", tmp_path / name)
        flags = "--encoder", "builtin", "--template", template
        samples += built(tmp_path / name, [row], checkpoint, *flags)
        assert inspect(["verify", str(tmp_path / name / "out")]) == 0
    own, ours = samples
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    assert taught(tokenizer, own) == [
        "Look.\n</think>\n\n<image_gen> generate image 1 2<|vision_start|>",
        "<think>There.</think>Left.<|im_end|>",
    ]
    assert (own.visual_codes == ours.visual_codes).all()
    assert own.generated_flat_mask.tolist() == [False, False, True, True]
    drawing, reading = own.transitions
    texts = [
        [tokenizer.decode(own.input_ids[span.start : span.end]) for span in spans]
        for spans in (drawing.source_sequence_spans, reading.target_sequence_spans)
    ]
    assert texts == [["Look.\n"], ["<think>There.</think>", "Left.<|im_end|>"]]


def test_a_build_with_codes_says_where_the_models_own_would_differ(
    tmp_path, smollm2, checkpoint, capsys
):
    built(tmp_path / "a", [CHAT], smollm2, "--encoder", "builtin", "--add-control-tokens")
    report = capsys.readouterr().out
    assert "template: chatml" in report and "other tokens than chatml for one turn" in report
    built(tmp_path / "b", [CHAT], checkpoint)
    assert "other tokens" not in capsys.readouterr().out


def test_views_use_the_template_that_travels_with_the_dataset(tmp_path, tagged):
    folder, tokenizer = tagged
    shutil.copy(STOCK["llama3"], tmp_path / "own.jinja")
    built(tmp_path, [{"text": "one two three four"}], folder, "--template", tmp_path / "own.jinja")
    (tmp_path / "own.jinja").unlink()
    wordings = {"chat_text": ["Go on:\n{text}"]}
    mixture = Mixture({"d": tmp_path / "out"}, {"d/chat_text": 1}, batch_size=1, wordings=wordings)
    (sample,) = next(iter(mixture)).samples
    chat = [user("Go on:\none two"), assistant("three four")]
    wanted = tokenizer.decode(reference(tokenizer, chat, "llama3")).replace("three", " three")
    assert tokenizer.decode(sample.input_ids) == wanted
    assert taught(tokenizer, sample) == [" three four<|eot_id|>"]


def test_a_list_does_not_take_its_first_datasets_layout(tmp_path, tagged):
    for name in ("llama3", "qwen3"):
        built(tmp_path / name, [CHAT], tagged[0], *under(name))
    with pytest.raises(DatasetError, match="cannot be loaded as one: chat template"):
        Dataset([tmp_path / "llama3" / "out", tmp_path / "qwen3" / "out"], split=None)
    for name in "ab":
        built(tmp_path / name, [{"text": "some words " * 9}], "builtin", "--system-prompt", name)
    with pytest.warns(UserWarning, match="system_prompt 'a' against 'b'"):
        both = Dataset([tmp_path / name / "out" for name in "ab"], split=None)
        assert len(both) == 2
    with pytest.raises(DatasetError, match="make each a source of its own"):
        Mixture({"d": both}, {"d/chat_text": 1}, batch_size=1)


def test_a_list_refuses_another_pixel_normalisation(tmp_path, checkpoint):
    other = shutil.copytree(checkpoint, tmp_path / "model")
    config = json.loads((other / "preprocessor_config.json").read_text())
    (other / "preprocessor_config.json").write_text(json.dumps(config | {"image_mean": [0.4] * 3}))
    for name, model in (("a", checkpoint), ("b", other)):
        built(tmp_path / name, [CHAT], model, "--vision", "pixels")
    with pytest.raises(DatasetError, match="pixel normalisation"):
        Dataset([tmp_path / name / "out" for name in "ab"], split=None)


@pytest.mark.parametrize("flags", [(), ("--answer-wrapper", "{answer}</s>")])
def test_an_answer_gets_one_end_token_where_its_template_has_none(tmp_path, tagged, flags):
    (sample,) = built(tmp_path, [CHAT[:2]], tagged[0], *under("glm4moe"), *flags)
    assert taught(tagged[1], sample)[0].endswith("Hello.</s>")


def test_an_empty_system_message_turns_the_default_prompt_off(tmp_path, smollm2, smol_tokenizer):
    chat = [{"role": "system", "content": ""}, *CHAT]
    (sample,) = built(tmp_path / "a", [chat], smollm2)
    assert sample.input_ids.tolist() == reference(smol_tokenizer, chat)
    with_it, without = built(tmp_path / "b", [chat, CHAT], "builtin")
    assert with_it.input_ids.tolist() == without.input_ids.tolist()


@pytest.mark.parametrize("flags", [(), ("--system-prompt", "Be brief.")])
def test_under_our_templates_a_blank_system_message_is_none(tmp_path, flags):
    chat = [{"role": "system", "content": " "}, *CHAT]
    with_it, without = built(tmp_path, [chat, CHAT], "builtin", *flags)
    assert with_it.input_ids.tolist() == without.input_ids.tolist()


def test_blank_system_messages_and_results_stay_as_they_are(tmp_path, smollm2, smol_tokenizer):
    chats = [
        [*before, {"role": role, "content": blank}, *CHAT]
        for blank in ("", " ", "\n\n")
        for before, role in (([], "system"), (CHAT, "system"), (CHAT, "tool"))
    ]
    for sample, chat in zip(built(tmp_path, chats, smollm2), chats, strict=True):
        assert sample.input_ids.tolist() == reference(smol_tokenizer, chat)
        assert sample.messages() == chat


def test_a_second_template_for_tools(tmp_path, tagged):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tagged[0])
    plain, calling = (STOCK[name].read_text() for name in ("smollm2", "qwen2_5"))
    needs_tools = "{% for tool in tools %}#{% endfor %}"
    tokenizer.chat_template = {"default": plain, "tool_use": needs_tools + calling}
    tokenizer.save_pretrained(tmp_path / "model")
    bare = [TOOLS[0]["function"]]
    rows = [
        {"messages": CHAT},
        {"messages": CHAT, "tools": TOOLS},
        {"messages": CHAT, "tools": bare},
    ]
    for sample, row in zip(built(tmp_path, rows, tmp_path / "model"), rows, strict=True):
        assert sample.input_ids.tolist() == reference(tokenizer, CHAT, tools=row.get("tools"))


def test_a_result_that_is_an_object_is_not_quoted_twice(tmp_path, tagged):
    found = {"rain": True, "note": "<|eot_id|"}
    chat = [CHAT[0], assistant("", tool_calls=[call("Oslo")]), result(found), CHAT[1]]
    (sample,) = built(tmp_path, [{"messages": chat, "tools": TOOLS}], tagged[0], *under("llama3_1"))
    assert sample.input_ids.tolist() == reference(tagged[1], chat, "llama3_1", tools=TOOLS)
    assert taught(tagged[1], sample)[1] == "Hello.<|eot_id|>"


def test_masked_parts_have_no_loss_and_are_no_part_of_the_prompt(tmp_path, tagged):
    def part(kind, text, weight):
        return {"type": kind, kind: text, "weight": weight}

    said = [part("thinking", "Secret", 0), part("text", "yes ", 1), part("text", "no", 0)]
    (sample,) = built(tmp_path, [[CHAT[0], assistant(said)]], tagged[0], *under("qwen3_5_think"))
    assert taught(tagged[1], sample) == ["yes", "<|im_end|>"] and sample.answer == "yes no"
    assert tagged[1].decode(sample.prompt().input_ids).endswith("assistant\n<think>\n")


def test_only_the_command_itself_keeps_torch_from_transformers(tmp_path, smollm2, smol_tokenizer):
    chat = [user("Hi there"), assistant("Hello.")]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
    for entry, has_torch in (("program", False), ("main", True)):
        code = (
            f"import sys, wds_build.cli as cli; assert cli.{entry}() == 0; import transformers; "
            f"assert transformers.is_torch_available() == ('torch' in sys.modules) == {has_torch}"
        )
        arguments = [tmp_path / "rows.jsonl", tmp_path / entry, "--model", smollm2]
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True)
        assert done.returncode == 0 and b"PyTorch" not in done.stderr, done.stderr
        assert Dataset(tmp_path / entry)[0].input_ids.tolist() == reference(smol_tokenizer, chat)
