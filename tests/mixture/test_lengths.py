"""The plan's lengths are upper bounds, whatever the tokenizer makes of a caption in its place."""

import json
import string

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.mixture.records import build_rows, take
from wds_load import Dataset, Mixture
from wds_load.layout.settings import CONTROL_TOKENS
from wds_load.views.registry import VIEWS
from wds_load.views.view import Draw, ViewContext, ViewSettings

LONG_WORD = "Donaudampfschifffahrtsgesellschaft"
CAPTIONS = [LONG_WORD, "a", "12 cats.", "<think>x<think>", "Why?! <", "one\n\ntwo", "1" * 40]
LAYOUTS = {
    "default": (),
    "raw": ("--template", "raw", "--system-prompt", "You are No. 1", "--separator", "\n"),
    "odd": (
        *("--scaffold", "{rows}x{cols}, {rows} high", "--answer-wrapper", "<a>{answer}</a>"),
        *("--allow-token", "<think>"),
    ),
}


def sentence_piece():
    """A word is one token at the start of a string, and a letter a token anywhere else."""
    pieces = ["<unk>", "▁", f"▁{LONG_WORD}", "▁1", "▁<think>x<think>", *string.printable.strip(" ")]
    pieces = [(piece, -1.0) for piece in dict.fromkeys(pieces)]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


def unsplit_bpe():
    """Merges run across spaces, so that the smallest marker is one token and others are many."""
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(initial_alphabet=[*string.printable], show_progress=False)
    tokenizer.train_from_iterator(
        [*CAPTIONS, "<image_gen> generate image 1 1", "user\nD", "user\n1"] * 3, trainer
    )
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def saved(folder, tokenizer):
    folder.mkdir()
    tokenizer.add_special_tokens(["</s>", *CONTROL_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def rows():
    sizes = [(32, 32), (352, 320), (32, 352), (96, 64)]
    for number, caption in enumerate(CAPTIONS):
        size = sizes[number % 4]
        yield "photos", {"image": size, "caption": [caption]}
        yield "edits", {"source": sizes[number % 3], "instruction": caption, "target": size}
        yield "clips", {"video": [size] * (1 + number), "caption": [caption, "b"]}
        yield "docs", {"text": f"{caption} and " * (1 + 9 * number)}


def spare_tokens(dataset, view):
    """Each example's bound less its length, under many draws."""
    dataset = Dataset(dataset)
    catalog, records = dataset.catalog, list(dataset)
    served = dataset.rows[VIEWS[view].serves(catalog.counts, dataset.rows)]
    context = ViewContext(catalog, catalog, ViewSettings.of(128, 0.2, None, None))
    planned, rng = VIEWS[view].examples(context, served), np.random.default_rng(0)
    return [
        bound - len(planned.make([(records[row], number, Draw(*rng.random(5)))])[0])
        for number, (row, bound) in enumerate(zip(planned.rows, planned.lengths, strict=True))
        for _ in range(30 if view == "chat_mm" else 4)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokenizer", [None, sentence_piece, unsplit_bpe])
@pytest.mark.slow
def test_no_example_passes_its_bound(tmp_path, tokenizer, layout):
    model = saved(tmp_path / "model", tokenizer()) if tokenizer else "builtin"
    for kind in ("photos", "edits", "clips", "docs"):
        some = [row for name, row in rows() if name == kind]
        flags = "--encoder", "builtin", *LAYOUTS[layout]
        dataset = build_rows(tmp_path / kind, some, *flags, model=model)
        for view in Dataset(dataset).available_views():
            spare = spare_tokens(dataset, view)
            assert min(spare) >= 0, view
            # Loose bounds would waste the budget.
            assert tokenizer or min(spare) <= 8, view


def test_a_caption_that_grows_in_its_place_is_kept_whole_within_the_budget(tmp_path):
    tokenizer = sentence_piece()
    model = saved(tmp_path / "model", tokenizer)
    assert len(tokenizer.encode(LONG_WORD).ids) == 1
    assert len(tokenizer.encode(f"<|im_start|>{LONG_WORD}").ids) > 30
    photos = [{"image": (32, 32), "caption": LONG_WORD}] * 40
    dataset = build_rows(tmp_path, photos, "--encoder", "builtin", model=model)
    for batch in take(Mixture({"p": dataset}, {"p/i2t": 1}, token_budget=256, pack=True), 10):
        assert batch.input_ids.shape == (1, 256)
        taught = batch.labels[batch.labels != -100].tolist()
        assert tokenizer.decode(taught).split() == [LONG_WORD] * len(batch)
