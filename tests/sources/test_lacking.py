"""A row that lacks what its answer depends on is refused, and a remedy that is offered is right."""

import base64
import io
import json
import re
import shlex

import numpy as np
import PIL.Image
import pytest

from tests.making import build, picture, run_build
from tests.sources.reading import (
    A,
    B,
    assert_bad,
    assert_stops,
    noticed,
    read,
    read_one,
    said,
    spelt,
    write_jsonl,
)
from tests.sources.test_right_rows import write
from wds_build import Thought
from wds_load import Dataset, DatasetError

ASKED = {"question": "Who won?", "answer": "Ann"}
PROSE = "Ann won the race."


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (ASKED | {"background": PROSE}, "background"),
        (ASKED | {"Article": "Ann first"}, "Article"),
        (ASKED | {"beijing": "安在比赛中获得了第一名的好成绩"}, "beijing"),
        (ASKED | {"table": [["Ann", 1], ["Bo", 2]]}, "table"),
        (ASKED | {"retrieved": [{"rank": 1, "body": PROSE}]}, "retrieved"),
        (ASKED | {"meta": {"passage": PROSE}}, "meta"),
        (ASKED | {"figure": "a.png"}, "figure"),
        (ASKED | {"numbers": [1, 2]}, "numbers"),
        (ASKED | {"code": "print(1+2)"}, "code"),
        (ASKED | {"text": "Ann first"}, "text"),
        ({"prompt": "Be brief.", "question": "2+2?", "answer": "4"}, "question"),
        (ASKED | {"image_id": 17}, "image_id"),
        (ASKED | {"hint": "tallest"}, "hint"),
        (ASKED | {"clue_1": 7}, "clue_1"),
        (ASKED | {"extra": {"distractors": ["Bo", "Cy"]}}, "extra"),
        (ASKED | {"pdf": "race.pdf"}, "pdf"),
        (ASKED | {"hinweis": "Bo fiel"}, "hinweis"),
        (ASKED | {"images": ["a.png"], "image": "b.png"}, "image"),
        ({"messages": said("Who won?", "Ann"), "context": PROSE}, "context"),
        ({"messages": [m | {"photo": "a.png"} for m in said("Q", "A")]}, "messages.photo"),
        ({"image": "a.png", "caption": "A race.", "longer": PROSE}, "longer"),
        ({"TEXT": "A race.", "URL": "https://example.org/a.jpg"}, "URL"),
        (ASKED | {"source": PROSE}, "source"),
        (ASKED | {"location": PROSE}, "location"),
        (ASKED | {"hint": "Runs, pp. 1-2"}, "hint"),
    ],
)
def test_unread_prose_or_media_stops_the_build(tmp_path, row, name):
    assert_stops(tmp_path, row, name)


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("values", "is_content"),
    [
        (["Bo", "Cy", "Di", "Ed"], True),
        (["x=1", "x=2", "x=3", "x=4"], True),
        (["", "", "", "3 kg"], True),
        (["New York", "Rome", "New York", "Rome"], False),
        (["Chapter 3: Linear Equations in Two Variables"] * 4, False),
        ([f"The {name} Family of New South Wales" for name in ("Ott", "Li", "Roy", "Diaz")], True),
        (["Answer as Ann from New York would do"] * 4, True),
        (["1 + 2", "2 + 2", "3 * 4", "(5)"], True),
        (["r-1", "who-won-it", "a/b", "0.5"], False),
        (["Jan 5, 2020", "5 May 1999", "2020-01-01 10:00:00 UTC", "My notes.pdf"], False),
    ],
)
def test_under_an_unknown_name_labels_repeat_and_content_does_not(
    tmp_path, values, is_content, ending
):
    rows = [ASKED | {"zusatz": value} for value in values]
    write(tmp_path, {f"rows.{ending}": rows})
    if is_content:
        with pytest.raises(DatasetError, match="--column context=zusatz"):
            read(tmp_path)
        last = read(tmp_path, "--column", "context=zusatz")[-1]
        assert spelt(last.turns)[0] == ("user", f"Who won?\n{values[-1]}")
    else:
        assert [spelt(row.turns)[0] for row in read(tmp_path)] == [("user", "Who won?")] * 4


def test_a_heading_beside_a_text_is_no_prose(tmp_path):
    row = {"text": "It rained.", "chapter": "In Which Piglet Is Entirely Surrounded by Water"}
    assert noticed(tmp_path, row) == ["unused column chapter"]
    assert_stops(tmp_path, row | {"chapter": "Piglet sat in the rain all day"}, "chapter")


def test_a_page_s_address_may_end_like_a_picture_s(tmp_path):
    row = {"text": PROSE * 20, "url": "https://example.org/File:Race.jpg"}
    assert noticed(tmp_path, row) == ["unused column url"]


def test_skipping_bad_rows_does_not_skip_an_unread_column(tmp_path, capsys):
    source = write_jsonl(tmp_path / "x.jsonl", [ASKED, ASKED | {"background": PROSE}])
    assert run_build(source, tmp_path / "out", "--on-error", "skip") == 1
    assert "x.jsonl, row 1: " in capsys.readouterr().err


@pytest.mark.parametrize(
    "more",
    [
        {"uid": "a1", "score": 0.5, "level": "Level 5", "embedding": [0.5] * 9},
        {"title": "Who Won the Race of the Year?", "category": "Sports and games of the world"},
        {"created_at": "Mon, 12 Jan 2020 10:00:00 GMT", "source": "a book of races"},
        {"published": "Mon, 2 Jan 2024 10:00:00 GMT", "pubDate": "Tue, 3 Jan 2024 10:00:00 +0100"},
        {"source": "Journal of Things, vol. 1, pp. 1-1", "location": "Troy, New York"},
        {"photographer": "Jane Doe", "owner": "Wei Zhang", "attribution": "By Jo Doe on a site"},
        {"metadata": {"note": PROSE}, "first_question": "Who won?"},
        {"image": "a.png", "original_file": "race.jpg", "image_id": 17},
    ],
)
def test_ids_scores_and_labels_give_a_notice(tmp_path, more):
    assert noticed(tmp_path, ASKED | more) == sorted(
        f"unused column {n}" for n in more.keys() - {"image"}
    )


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        (ASKED | {"story": PROSE}, [f"Who won?\n{PROSE}"]),
        (ASKED | {"context": "C", "facts": ["a b", "c d"]}, ["Who won?\nC a b\nc d"]),
        (ASKED | {"input": "I", "my table": {"Ann": 1}}, ['Who won?\nI\n{"Ann": 1}']),
        ({"messages": said("Who won?", "Ann"), "story": PROSE}, [f"Who won?\n{PROSE}"]),
        (ASKED | {"figure": "a.png"}, [A, "Who won?"]),
    ],
)
def test_the_flag_that_is_offered_puts_it_in_the_prompt(tmp_path, row, asked):
    with pytest.raises(DatasetError) as caught:
        read_one(tmp_path, row)
    flags = shlex.split(re.search("--column .*", str(caught.value))[0])
    assert spelt(read_one(tmp_path, row, *flags).turns) == [("user", *asked), ("assistant", "Ann")]


def test_a_thought_and_a_file_s_name_from_columns(tmp_path):
    flags = ("--column", "thought=why", "--column", "image={image_id}.png")
    made = read_one(tmp_path, ASKED | {"why": PROSE, "image_id": "b"}, *flags)
    assert spelt(made.turns) == [("user", B, "Who won?"), ("assistant", Thought(PROSE), "Ann")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("<image>\nWhat colour?", "Red"), "image": None},
        {"messages": said("Is <image> like <image>?", "No"), "image": "a.png"},
        {"messages": said("Draw it.", "Here: <image>"), "images": []},
        {"question": "<video>What happens?", "answer": "A"},
        {"question": "See <image 3>", "answer": "A"},
        {"question": "Find <ref-object>", "answer": "A"},
        {"image": "a.png", "caption": "<image> A cat"},
    ],
)
def test_a_marker_with_nothing_to_place(tmp_path, row):
    kind = "placeholders that place nothing"
    assert_bad(read_one(tmp_path, row), kind)
    assert read_one(tmp_path, row, "--ignore", kind).turns


def test_a_numbered_marker_with_no_image(tmp_path):
    row = {
        "question": "<image 1> or <image 2>?",
        "answer": "A",
        "image_1": "a.png",
        "image_2": None,
    }
    assert_bad(read_one(tmp_path, row), "missing image", "no image 2")


@pytest.mark.parametrize(
    "texts",
    [
        ("What does the <image> tag do in SVG?", "Write `<image>`."),
        ("How do I fetch it?", "Run docker pull <image>"),
        ("Fix this:\n<video>\n</video>", "```\n<audio>\n```"),
        ("Split it into a list.", "['a', 'b']"),
        ("Who works here?", '[{"role": "cook", "name": "Ann"}]'),
    ],
)
def test_text_that_only_looks_like_a_mistake(tmp_path, texts):
    made = read_one(tmp_path, {"messages": said(*texts)})
    assert [turn.parts for turn in made.turns] == [(text,) for text in texts]


@pytest.mark.parametrize("printed", [str, lambda items: str(np.array(items))])
def test_a_chat_that_python_printed_is_read_back(tmp_path, printed):
    chat = said('It\'s "late".\nWhy is that so, do you think?', "Because the sun has set.")
    turns = [(message["role"], message["content"]) for message in chat]
    for row in ({"messages": chat}, {"prompt": chat[:1], "completion": chat[1:]}):
        made = read_one(tmp_path, {name: printed(cell) for name, cell in row.items()})
        assert spelt(made.turns) == turns


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": str(said("Hi there"))[:-9], "completion": "Hello"},
        {"prompt": "[{'content': array([1]), 'role': 'user'}]", "completion": "Hello"},
        {"text": json.dumps(said("Q", "A"))},
        {"question": "Who won?", "answer": "['Ann']"},
        {"image": "a.png", "caption": "['a' 'b' ... 'z']"},
    ],
)
def test_a_list_that_stays_text(tmp_path, row):
    assert_bad(read_one(tmp_path, row), "lists or chats saved as a string")


def test_names_match_in_any_letter_case(tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "x.csv").write_text("Question,Image Path,a,b,ANSWER\nWhich?,a.png,x,y,B\n")
    (made,) = read(tmp_path / "x.csv")
    assert spelt(made.turns) == [("user", A, "Which?\nA. x\nB. y"), ("assistant", "B")]


@pytest.mark.parametrize(
    ("answers", "flags", "letters"),
    [
        ([1, 0], [], "BA"),
        ([1, 3], [], "AC"),
        ([1, 2], ["--column", "answer_from_0=answer"], "BC"),
        ([1, 2], ["--column", "answer_from_1=answer"], "AB"),
    ],
)
def test_answers_that_count_the_options(tmp_path, answers, flags, letters):
    rows = [{"question": "Q", "choices": ["x", "y", "z"], "answer": n} for n in answers]
    made = read(write_jsonl(tmp_path / "x.jsonl", rows), *flags)
    assert "".join(each.turns[1].parts[0] for each in made) == letters


# What a row says about itself


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"resized_width": 96, "resized_height": 64}, (96, 64)),
        ({"max_pixels": 64 * 32}, (64, 32)),
        ({"min_pixels": 256 * 128}, (256, 128)),
    ],
)
def test_an_image_s_size(tmp_path, settings, size):
    data = base64.b64encode(picture(128, 64)).decode()
    of_part = {"messages": said([{"type": "image", "image": data} | settings], "A")}
    for row in (of_part, ASKED | {"image": data} | settings):
        image = read_one(tmp_path, row).turns[0].parts[0]
        assert PIL.Image.open(io.BytesIO(image.data)).size == size
        assert noticed(tmp_path, row) == []
    assert_bad(read_one(tmp_path, row | {"max_pixels": -1}), "malformed row", "max_pixels")


def test_a_video_s_rate_and_marker(tmp_path):
    frames = ["a.png", "b.png"]
    for row in (
        {
            "messages": said(
                [{"type": "video", "video": frames, "sample_fps": 0.5}, {"text": "Q"}], "A"
            )
        },
        {"messages": said("<image>Q", "A"), "video": frames, "fps": 0.5},
    ):
        video, text = read_one(tmp_path, row).turns[0].parts
        assert (tuple(video.times), text) == ((0, 2), "Q")


@pytest.mark.parametrize(
    "more",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": "False"},
    ],
)
def test_template_options(tmp_path, more):
    assert read_one(tmp_path, ASKED | more).template_options == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("family", "size", "answer", "fits"),
    [
        ("", (2000, 1000), '[{"bbox_2d": [500, 400, 1500, 900]}]', False),
        ("", (2000, 1000), '[{"bbox_2d": [250, 400, 750, 900]}]', True),
        ("qwen2_5_vl", (900, 600), '[{"bbox_2d": [10, 10, 90, 90]}]', False),
        ("qwen2_5_vl", (900, 600), "The box is at [10, 10, 90, 90].", False),
        ("qwen2_5_vl", (900, 600), "The box is at [0.1, 0.1, 0.9, 0.9].", True),
        ("", (2000, 1000), '<points x1="1500" y1="400">Ann</points>', False),
        ("", (2000, 1000), "click(x=1500, y=400)", False),
        ("", (2000, 1000), '{"action": "tap", "x": 1500, "y": 400}', False),
        ("", (2000, 1000), "So x=1500, y=400.", True),
        ("qwen2_5_vl", (115, 80), '[{"point_2d": [100, 70]}]', True),
        ("qwen2_5_vl", (115, 80), '[{"point_2d": [870, 875]}]', False),
    ],
)
@pytest.mark.slow
def test_boxes_fit_the_image_that_the_model_sees(tmp_path, capsys, family, size, answer, fits):
    model = "builtin"
    if family:
        from tests.models.families import write_checkpoint

        (model := tmp_path / "model").mkdir()
        write_checkpoint(family, model)
    (tmp_path / "a.png").write_bytes(picture(*size))
    source = write_jsonl(tmp_path / "x.jsonl", [ASKED | {"image": "a.png", "answer": answer}])
    assert run_build(source, tmp_path / "out", model=model) == (0 if fits else 1)
    if not fits:
        assert "coordinates in pixels" in capsys.readouterr().err
        out = build(source, tmp_path / "out", "--ignore", "boxes*", model=model)
        assert len(Dataset(out)) == 1


def test_a_response_that_is_marked_wrong_is_a_bad_row(tmp_path):
    assert "undesirable" in str(read_one(tmp_path, ASKED | {"is_correct": False}))
    assert noticed(tmp_path, ASKED | {"is_correct": True}) == ["unused column is_correct"]


def test_the_paths_of_an_edit_are_no_chat(tmp_path):
    row = {"instruction": "Add a hat.", "input": "a.png", "output": "b.png"}
    assert_bad(read_one(tmp_path, row), "paths in place of texts", "--format edit")
    flags = ("--format", "edit", "--column", "source=input", "--column", "target=output")
    turns = spelt(read_one(tmp_path, row, *flags).turns)
    assert turns == [("user", A, "Add a hat."), ("assistant", B)]


def test_a_csv_made_of_two_that_pandas_wrote(tmp_path):
    table = "question,choices,answer\nWho?,['Ann' 'Bo'],B\n"
    (tmp_path / "rows.csv").write_text(table * 2)
    row, names, _ = read(tmp_path)
    assert spelt(row.turns) == [("user", "Who?\nA. Ann\nB. Bo"), ("assistant", "B")]
    assert_bad(names, "broken CSV", "line 3 repeats the column names")


def test_squad_s_own_file(tmp_path):
    span = [{"text": "Ann", "answer_start": 0}]
    questions = [
        {"id": "1", "question": "Who?", "answers": span, "is_impossible": False},
        {"question": "Why?", "answers": [], "plausible_answers": span, "is_impossible": True},
    ]
    article = {"title": "Race", "paragraphs": [{"context": PROSE, "qas": questions}]}
    (tmp_path / "train-v2.0.json").write_text(json.dumps({"version": "v2.0", "data": [article]}))
    assert [spelt(row.turns) for row in read(tmp_path)] == [
        [("user", f"Who?\n{PROSE}"), ("assistant", "Ann")],
        [("user", f"Why?\n{PROSE}"), ("assistant", "unanswerable")],
    ]
