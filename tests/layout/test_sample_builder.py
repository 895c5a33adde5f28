"""Rows that are prepared together come out as each does alone, and each in its place."""

import pytest

from tests.making import picture
from wds_build import BadRow, Image, Trajectory, Turn
from wds_build.config import BuildConfig
from wds_build.model import open_model
from wds_build.pipeline.sample_builder import SampleBuilder
from wds_load.format.record import Origin, encode_sample

ORIGIN = Origin("0" * 24)


@pytest.fixture(scope="module")
def builder():
    settings = BuildConfig(vision="pixels", max_sequence_length=5000)
    return SampleBuilder(open_model("builtin", settings))


def chat(*question, answer="A"):
    return Trajectory([Turn("user", question), Turn("assistant", [answer])])


def test_together_as_alone(builder):
    pair = Trajectory(chat("Q").turns, [Turn("assistant", ["No"])], kind="pair")
    document = Trajectory([Turn("user", ["word " * 10_000])], kind="text")
    # More text than one call of the tokenizer is given.
    rows = [pair, document, chat("What?", Image(picture(64, 32))), chat("Q", answer="é" * 2000)] * 4
    together = builder.prepare_all([builder.draft(row, ORIGIN) for row in rows])
    for row, pending in zip(rows, together, strict=True):
        alone = builder.prepare(builder.draft(row, ORIGIN))
        assert encode_sample(builder.finish(pending, [])) == encode_sample(
            builder.finish(alone, [])
        )


def test_a_bad_row_gives_its_error_in_its_place(builder):
    long, short = (builder.draft(chat(text), ORIGIN) for text in ("Q" * 6000, "Q"))
    error, other, pending = builder.prepare_all([long, "passes through", short])
    assert isinstance(error, BadRow) and error.kind == "too long"
    assert other == "passes through"
    assert builder.finish(pending, []).answer == "A"


def test_the_fallback_stands_in_for_a_row_that_is_too_long(builder):
    def prepared(question):
        options = {"columns": {"n": 1}, "fallback": lambda: chat("Q", answer="other")}
        pending = builder.prepare(builder.draft(chat(question), ORIGIN, **options))
        return builder.finish(pending, [])

    assert prepared("Q").answer == "A"
    replaced = prepared("Q" * 6000)
    assert (replaced.answer, replaced.columns) == ("other", {"n": 1})
