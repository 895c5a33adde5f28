"""Wordings of the assistant's side, and keeping to the first caption."""

import json

import numpy as np
import pytest

from tests.mixture.records import build_rows, examples, written
from tests.mixture.test_lengths import rows, saved, sentence_piece
from wds_load import Dataset, Mixture
from wds_load.errors import UsageError
from wds_load.views.registry import VIEWS
from wds_load.views.view import Draw, ViewContext, ViewSettings

USER, REPLY = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
START, END = "<|vision_start|>", "<|vision_end|>"
BOTH_SIDES = {
    "t2i": [{"user": "Paint {caption}", "assistant": "Here: {image} Done <think>"}],
    "i2t": [{"user": "What?", "assistant": "I see {caption}!"}],
    "t2v": [{"user": "Film {caption}", "assistant": "Here: {image}"}],
    "v2t": [{"user": "", "assistant": "A clip of{caption}, I think"}, "What?"],
    "chat_text": [{"user": "Finish {text}", "assistant": "Sure: {text}."}],
}


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    row = {"image": (32, 32), "caption": ["a cat", "pet", "fur"]}
    return build_rows(tmp_path_factory.mktemp("photo"), [row], "--scaffold", "")


def seen(dataset, view, **options):
    return {written(sample) for sample in examples(dataset, view, 24, **options)}


def test_the_assistants_words_have_loss(tmp_path):
    flags = "--scaffold", "", "--answer-wrapper", "<a>{answer}</a>"
    photo = build_rows(tmp_path / "photo", [{"image": (32, 32), "caption": "a cat"}], *flags)
    assert seen(photo, "chat_mm", wordings=BOTH_SIDES) == {
        f"{USER}Paint a cat{REPLY}[Here: {START}]{{1}}{END}[<a> Done <think></a><|im_end|>]",
        f"{USER}{START}(1){END}What?{REPLY}[<a>I see a cat!</a><|im_end|>]",
    }
    assert all(262 not in s.input_ids for s in examples(photo, "chat_mm", 8, wordings=BOTH_SIDES))
    document = build_rows(tmp_path / "document", [{"text": "abcd"}], *flags)
    assert seen(document, "chat_text", wordings=BOTH_SIDES) == {
        f"{USER}Finish ab{REPLY}[<a>Sure: cd.</a><|im_end|>]"
    }


def test_a_dropped_caption_takes_both_sides_of_its_wording(photo):
    drawn = {t for t in seen(photo, "chat_mm", wordings=BOTH_SIDES, caption_dropout=1) if "{" in t}
    assert drawn == {f"{USER}{REPLY}[{START}]{{1}}{END}[<|im_end|>]"}


def test_first_caption_binds_answers_and_not_prompts(photo):
    assert len(seen(photo, "i2t")) == len(seen(photo, "t2i", first_caption=True)) == 3
    assert seen(photo, "i2t", first_caption=True) == {
        f"{USER}{START}(1){END}{REPLY}[a cat<|im_end|>]"
    }


@pytest.mark.parametrize("change", [{"first_caption": True}, {"wordings": BOTH_SIDES}])
def test_a_state_knows_of_both(photo, change):
    def mixture(**options):
        return Mixture({"p": photo}, {"p/chat_mm": 1}, batch_size=1, **options)

    state = json.loads(json.dumps(mixture(**change).state_dict()))
    mixture(**change).load_state_dict(state)
    with pytest.raises(ValueError, match=next(iter(change))):
        mixture().load_state_dict(state)
    with pytest.raises(ValueError, match=next(iter(change))):
        mixture(**change).load_state_dict(mixture().state_dict())


@pytest.mark.parametrize(
    ("wordings", "message"),
    [
        ({"i2t": [{"user": "What?", "assistant": "A cat."}]}, "needs {caption} once"),
        ({"t2i": [{"user": "{caption}", "assistant": "Here."}]}, "needs {image} once"),
        ({"t2i": [{"user": "{caption}", "assistant": "{caption}{image}"}]}, "cannot hold"),
        ({"i2t": [{"assistant": "{caption}"}]}, "give a list of strings, or of"),
    ],
)
def test_a_wording_that_would_lose_the_answer_is_refused(wordings, message):
    with pytest.raises(UsageError, match=message):
        ViewSettings.of(None, 0, wordings, None)


@pytest.mark.slow
@pytest.mark.parametrize("marker", [("--row-end", "<nl>"), ("--image-start", "<i>{rows}*{cols}")])
@pytest.mark.parametrize("tokenizer", [None, sentence_piece])
def test_no_example_passes_its_bound(tmp_path, tokenizer, marker):
    model = saved(tmp_path / "model", tokenizer()) if tokenizer else "builtin"
    flags = "--encoder", "builtin", "--add-control-tokens", "--separator", "\n", *marker
    settings, rng = ViewSettings.of(128, 0.2, BOTH_SIDES, None), np.random.default_rng(0)
    for kind, view in {"photos": "chat_mm", "clips": "chat_mm", "docs": "chat_text"}.items():
        some = [row for name, row in rows() if name == kind]
        dataset = Dataset(build_rows(tmp_path / kind, some, *flags, model=model))
        context, records = ViewContext(dataset.catalog, dataset.catalog, settings), list(dataset)
        planned = VIEWS[view].examples(context, dataset.rows)
        for number, (row, bound) in enumerate(zip(planned.rows, planned.lengths, strict=True)):
            for _ in range(1 if kind == "docs" else 12):
                assert len(planned.make([(records[row], number, Draw(*rng.random(5)))])[0]) <= bound
