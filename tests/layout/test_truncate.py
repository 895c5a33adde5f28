import pytest

from tests.making import build, lay_out, run_build, thinkmorph_row, write_parquet
from wds_load import Dataset
from wds_load.format.record import Origin, make_sample
from wds_load.format.sample import Grid
from wds_load.layout.codes import BUILTIN
from wds_load.layout.cutting import truncate
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.turns import Slot, Thought, Turn
from wds_load.layout.vocabulary import builtin_vocabulary

WORDS, IMAGE = builtin_vocabulary(), Slot(Grid(1, 2))
TURNS = [
    Turn("user", ["q", IMAGE]),
    Turn("assistant", [Thought("ab"), IMAGE, "c"]),
    Turn("user", [IMAGE, "r"]),
    Turn("assistant", [IMAGE]),
]
WHOLE = lay_out(TURNS, WORDS, LayoutSettings(scaffold="[]"))
DRAWN = "[]<|vision_start|><|image_pad|><|image_pad|><|vision_end|>"


def test_every_limit_ends_on_something_learnt_and_keeps_images_whole():
    endings = {}
    for limit in range(1, len(WHOLE.input_ids) + 1):
        cut = truncate(WHOLE, limit, WORDS)
        assert (cut is None) == (limit <= WHOLE.prefix_length)
        if cut is None:
            continue
        ids = cut.input_ids.tolist()
        assert ids == WHOLE.input_ids[: len(ids)].tolist()
        assert len(ids) <= limit and len(ids) + cut.cut == len(WHOLE.input_ids)
        codes = bytes(128 * ids.count(261))
        make_sample(Origin("0"), cut, pad_id=256, code_spec=BUILTIN.codes, codes=codes).check()
        endings[WORDS.decode(ids[cut.prefix_length :])] = len(cut.transitions)
    first = f"<think>ab</think>{DRAWN}"
    second = WORDS.decode(WHOLE.input_ids[WHOLE.prefix_length : -1].tolist())
    assert endings == {
        "<think>": 0,
        "<think>a": 0,
        "<think>ab": 0,
        "<think>ab</think>": 0,
        first: 1,
        f"{first}c": 2,
        f"{first}c<|im_end|>": 2,
        second: 2,
        f"{second}<|im_end|>": 2,
    }


def test_a_build_records_the_cut(tmp_path):
    source = write_parquet(tmp_path / "rows.parquet", [thinkmorph_row(0, answer="z" * 500)])
    (whole,) = Dataset(build(source, tmp_path / "whole"), split=None)
    flags = "--overflow", "truncate", "--max-sequence-length", len(whole) - 101
    (cut,) = Dataset(build(source, tmp_path / "cut", *flags), split=None)
    assert cut.labels.tolist() == whole.labels[:-101].tolist()
    assert (cut.truncated_tokens, whole.truncated_tokens, cut.answer) == (101, 0, "z" * 400)


@pytest.mark.parametrize("overflow", ["shrink", "truncate"])
def test_a_prompt_is_never_cut(tmp_path, capsys, overflow):
    source = write_parquet(tmp_path / "rows.parquet", [thinkmorph_row(0, question="q" * 500)])
    flags = "--overflow", overflow, "--max-sequence-length", 500
    assert run_build(source, tmp_path / "out", *flags) == 1
    assert "too long" in capsys.readouterr().err
