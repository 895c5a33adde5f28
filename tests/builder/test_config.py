"""Each option is declared once: the flag, the keyword, the JSON and the comparison follow."""

import json
import os
import re
from dataclasses import dataclass

import pytest

import wds_build
from tests.builder.running import manifest
from tests.making import run_build
from tests.sources.reading import write_jsonl
from wds_build.cli import main, parse_arguments
from wds_build.config import BuildConfig
from wds_build.model import context_length_of
from wds_build.options import Affects, Group, option
from wds_load.errors import DatasetError, UsageError
from wds_load.format import PACKAGE_VERSION
from wds_load.layout.vocabulary import builtin_vocabulary

OPTIONS = BuildConfig.options()
each_option = pytest.mark.parametrize("declared", OPTIONS, ids=lambda each: each.name)
# For the options that take no plain number or name.
TEXTS = {
    "expect": "Mazes=3",
    "split": "test",
    "split_of": "*.csv=test",
    "columns": "answer=truth",
    "template_options": 'notes={"z": [1.5]}',
    "processor_options": "do_pan_and_scan=true",
    "part": "1/2",
    "answer_wrapper": "[{answer}]",
    "validation_fraction": "0.5",
    "test_fraction": "0.5",
    "format": "chat",
}


def other_value(declared):
    if declared.is_switch:
        return True
    choices = [choice for choice in declared.choices if choice != declared.default]
    return choices[0] if choices else TEXTS.get(declared.name, "64")


def help_text(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    return capsys.readouterr().out


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"question": "Q", "answer": "A"}])


def test_the_help_lists_the_options_and_no_others(capsys):
    listed = re.findall(r"^  (--[a-z-]+)", help_text(capsys), re.MULTILINE)
    assert listed == ["--version", *(declared.flag for declared in OPTIONS)]


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"wds-build {PACKAGE_VERSION}\n"


@each_option
def test_a_flag_a_keyword_and_the_json_give_one_config(declared):
    value = other_value(declared)
    words = [declared.flag] if declared.is_switch else [declared.flag, value]
    config = parse_arguments(["rows", "out", *words])
    assert getattr(config, declared.name) != declared.default and config.given == {declared.name}
    assert BuildConfig.from_options("rows", "out", {declared.name: value}) == config
    assert BuildConfig.from_json(config.to_json()) == config


@each_option
def test_an_option_is_stored_unless_it_says_why_not(declared):
    def stored(config):
        return config.stored_settings(), config.stored(Affects.SELECTION), config.layout

    changed = BuildConfig.from_options("rows", "out", {declared.name: other_value(declared)})
    if declared.affects in (Affects.INPUT, Affects.NOTHING):
        assert stored(changed) == stored(BuildConfig())
    else:
        assert declared.by_content or stored(changed) != stored(BuildConfig())


def test_a_new_option_is_one_declaration(rows, tmp_path, monkeypatch, capsys):
    @dataclass(frozen=True, kw_only=True)
    class Extended(BuildConfig):
        learn: str = option("all", Group.LAYOUT, Affects.TOKENS, "the turns to learn from")

    older, first, copy = (tmp_path / name for name in ("older", "first", "copy"))
    wds_build.build(rows, older, "builtin")
    for module in ("api", "cli", "run.agreement", "run.changes"):
        monkeypatch.setattr(f"wds_build.{module}.BuildConfig", Extended)

    assert re.search(r"--learn LEARN +the turns to learn from", help_text(capsys))
    config = parse_arguments(["rows", "out", "--learn", "last"])
    assert Extended.from_json(config.to_json()).learn == "last"
    wds_build.build(rows, first, "builtin", learn="last")
    with pytest.raises(DatasetError, match='--learn was "last", and is now "all"'):
        wds_build.build(rows, first, "builtin")
    wds_build.build(first, copy)
    assert manifest(copy)["settings"]["learn"] == "last"
    assert run_build(rows, older) == 0 and "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("limit", 0, "argument --limit: '0' is not a whole number above 0"),
        ("split_seed", 1.5, "argument --split-seed: invalid int value: '1.5'"),
        ("overflow", "cut", "argument --overflow: invalid choice: 'cut'"),
        ("task_column", "b", "argument --task-column: not allowed with argument --task"),
        ("canvas_background", "1,2", "argument --canvas-background: '1,2' is not a grey level"),
    ],
)
def test_a_flag_and_a_keyword_are_refused_in_the_same_words(name, value, message, capsys):
    with pytest.raises(UsageError, match=message):
        wds_build.build("rows", "out", "builtin", task="a", **{name: value})
    with pytest.raises(SystemExit):
        main(["rows", "out", "--task", "a", "--" + name.replace("_", "-"), str(value)])
    assert message in capsys.readouterr().err


def test_a_path_that_is_not_utf_8_reaches_a_child():
    name = os.fsdecode(b"caf\xe9")
    config = parse_arguments([name, name, "--media-root", name, "--join", name])
    assert BuildConfig.from_json(config.to_json()) == config


@pytest.mark.parametrize(
    ("more", "length"),
    [
        ({}, 4096),
        ({"max_position_embeddings": None}, None),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, 4096),
        ({"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 1024}}, 4096),
        ({"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 4096}}, None),
        ({"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8.0}}}, None),
    ],
)
def test_the_models_context(more, length):
    text = {"max_position_embeddings": 4096} | more
    assert context_length_of(text) == context_length_of({"text_config": text}) == length


@pytest.mark.slow
def test_a_dataset_records_the_context_and_keeps_it(rows, tmp_path):
    model, first, copy = (tmp_path / name for name in ("model", "first", "copy"))
    model.mkdir()
    (model / "tokenizer.json").write_text(builtin_vocabulary().definition)
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (model / "config.json").write_text(json.dumps({"max_position_embeddings": 777}))
    wds_build.build(rows, first, model)
    wds_build.build(first, copy, system_prompt="New.")
    (model / "config.json").write_text(json.dumps({"max_position_embeddings": 888}))
    more = write_jsonl(tmp_path / "more.jsonl", [{"question": "R", "answer": "B"}])
    assert wds_build.build(more, first, model, append=True).samples == 2
    assert manifest(first)["context_length"] == manifest(copy)["context_length"] == 777
