"""Tokenizers as transformers loads them, and the templates for base models."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.making import build, run_build
from tests.templates.chats import STOCK, assistant, built, reference, taught, user
from wds_load import Dataset, Mixture

pytestmark = pytest.mark.slow

WORDS = "def add(a, b):\n    return a + b and the table of them <b> is here"


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Of SentencePiece's kind. It adds a BOS, has tokens that swallow white space as Phi-3's do,
    and words among its added tokens as Gemma's has."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    core = Tokenizer(models.BPE(byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps])
    alphabet = ["<s>", "</s>", "<b>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=310, special_tokens=alphabet, show_progress=False)
    core.train_from_iterator([WORDS.replace("<b>", "")] * 3, trainer)
    definition = json.loads(core.to_str())
    core = Tokenizer.from_str(json.dumps(definition | {"added_tokens": []}))
    assert "▁▁" in core.get_vocab()
    core.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "<b>")])
    roles = ("<|user|>", "<|assistant|>", "<|system|>", "<|end|>")
    core.add_special_tokens([AddedToken(r, rstrip=True, lstrip=r == "<|end|>") for r in roles])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("pieces")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    return folder, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", ["phi3", "mistral"])
def test_spaces_and_added_words_come_out_as_the_tokenizers_own(tmp_path, pieces, name):
    folder, tokenizer = pieces
    chat = [user(f" {WORDS} "), assistant(f"{WORDS}\n"), user("the"), assistant("  table ")]
    (sample,) = built(tmp_path, [chat], folder, "--template", STOCK[name])
    assert sample.input_ids.tolist() == reference(tokenizer, chat, name)
    assert [text.split("<|")[0].split("</s")[0].strip() for text in taught(tokenizer, sample)] == [
        WORDS,
        "table",
    ]


def test_a_document_has_the_bos_that_the_tokenizer_adds(tmp_path, pieces, smollm2, smol_tokenizer):
    folder, tokenizer = pieces
    (sample,) = built(tmp_path / "a", [{"text": f"  {WORDS}\n"}], folder)
    assert sample.input_ids.tolist() == [*tokenizer(f"  {WORDS}\n").input_ids, 1]
    assert sample.labels.tolist() == [-100, *sample.input_ids[1:]] and sample.input_ids[0] == 0
    mixture = Mixture({"d": tmp_path / "a" / "out"}, {"d/chat_text": 1}, batch_size=1)
    assert next(iter(mixture)).input_ids.tolist()[0].count(0) == 1
    # This tokenizer names a BOS, and writes none.
    (sample,) = built(tmp_path / "b", [{"text": WORDS}], smollm2)
    assert sample.input_ids.tolist() == [*smol_tokenizer(WORDS).input_ids, 2]


def test_a_base_model_gets_raw_and_can_have_plain(tmp_path, pieces):
    folder, tokenizer = pieces
    row = {"prompt": "def add(a, b):\n", "completion": "    return a + b\n"}
    (raw,) = built(tmp_path / "a", [row], folder)
    assert raw.input_ids[0] == 0 and taught(tokenizer, raw) == ["    return a + b\n</s>"]
    (plain,) = built(tmp_path / "b", [row], folder, "--template", "plain")
    whole = tokenizer(row["prompt"] + row["completion"]).input_ids
    assert plain.input_ids.tolist() == [*whole, 1]
    (text,) = taught(tokenizer, plain)
    assert text.endswith("    return a + b\n</s>") and "def" not in text


def test_the_models_type_corrects_the_tokenizers_class(tmp_path, checkpoint):
    from transformers import CONFIG_MAPPING, AutoTokenizer

    if "qwen3_5" not in CONFIG_MAPPING:
        pytest.skip("this version of transformers has no Qwen3.5")
    model = shutil.copytree(checkpoint, tmp_path / "model", ignore=lambda *_: ["bsq_encoder"])
    (model / "config.json").write_text('{"model_type": "qwen3_5"}')
    text = "नमस्ते दुनिया สวัสดีครับ"
    (sample,) = built(tmp_path, [{"text": text}], model, "--vision", "none")
    right, hidden = (AutoTokenizer.from_pretrained(m).encode(text) for m in (model, checkpoint))
    assert sample.input_ids.tolist()[:-1] == right != hidden


def test_a_build_says_if_transformers_strays_from_the_tokenizers_file(
    tmp_path, smollm2, pieces, capsys
):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer, __version__

    text = "Steps:\n\n1. Mix"
    loaded = AutoTokenizer.from_pretrained(smollm2).encode(text)
    saved = Tokenizer.from_file(hf_hub_download(smollm2, "tokenizer.json")).encode(text).ids
    (sample,) = built(tmp_path / "a", [{"text": text}], smollm2)
    assert sample.input_ids.tolist()[:-1] == loaded
    said = f"notice: transformers {__version__} splits" in capsys.readouterr().out
    assert said == (loaded != saved)
    built(tmp_path / "b", [{"text": text}], pieces[0])
    assert "tokenizer.json does" not in capsys.readouterr().out


def test_a_tokenizer_saved_by_another_version_is_the_same_one(tmp_path, pieces, capsys):
    def copy(name, change):
        folder = shutil.copytree(pieces[0], tmp_path / f"model-{name}")
        definition = json.loads((folder / "tokenizer.json").read_text())
        change(definition)
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
        return tmp_path / f"{name}.jsonl", folder

    def wrap(definition):
        definition["post_processor"] = {
            "type": "Sequence",
            "processors": [definition["post_processor"]],
        }

    first, same = copy("first", len), copy("same", wrap)
    other = copy("other", lambda definition: definition["model"]["merges"].pop())
    outs = [build(rows, tmp_path / rows.stem, model=model) for rows, model in (first, same)]
    assert len({(out / "tokenizer.json").read_text() for out in outs}) == 2
    assert len(Dataset(outs, split=None)) == 2
    assert len(Dataset(build(same[0], outs[0], "--append", model=same[1]), split=None)) == 2
    assert run_build(other[0], outs[0], "--append", model=other[1]) == 1
    assert "the tokenizer was" in capsys.readouterr().err


def test_a_cached_model_builds_offline(tmp_path, smollm2, smol_tokenizer):
    chat = [user("Hi"), assistant("Hello.")]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))

    def run(model):
        command = ["-m", "wds_build", tmp_path / "rows.jsonl", tmp_path / "out", "--model", model]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.run(
            [sys.executable, *command], env=environment, capture_output=True, text=True
        )

    assert "check the name, the network" in run("nobody/never-cached").stderr
    done = run(smollm2)
    assert done.returncode == 0, done.stderr
    (sample,) = Dataset(tmp_path / "out", split=None)
    assert sample.input_ids.tolist() == reference(smol_tokenizer, chat)


def test_a_base_model_writes_a_thoughts_tags_as_text(tmp_path, pieces):
    row = {"prompt": "the", "completion": "<think>a</think>b"}
    (sample,) = built(tmp_path, [row], pieces[0])
    assert taught(pieces[1], sample) == ["<think>a</think>b</s>"]
