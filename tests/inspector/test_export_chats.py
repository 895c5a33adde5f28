"""`export --format chats` and `sharegpt`: built again, and as TRL and LLaMA-Factory read them."""

import contextlib
import json

import pytest

from tests.making import build, picture, run_build, thinkmorph_source
from tests.models import clips
from tests.models.chats import IMAGE, about, turn, write_chats, write_images, write_rows
from tests.models.families import write_checkpoint
from tests.templates.chats import STOCK, TOOLS, assistant, built, call, result, user
from tests.templates.test_messages import CALLING, SYSTEM, TALK, build_again, text
from wds_load import Dataset

pytestmark = pytest.mark.slow


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    return folder, write_checkpoint("qwen3_vl", folder)


def test_splits_tasks_and_columns_stay_whatever_the_columns_are_called(tmp_path):
    kept = {
        "answer": 4,
        "solution": "2+2",
        "thought": "Add.",
        "choices": ["4", "5"],
        "label": False,
    }
    rows = [
        {"messages": [user(f"{n}?"), assistant("4")], "task": "ab"[n % 2], "meta": {"level": n}}
        | kept
        for n in range(12)
    ]
    flags = [word for name in kept for word in ("--keep-column", name, "--ignore", name)]
    flags += ["--keep-column", "meta.level", "--task-column", "task", "--validation-fraction", 0.5]
    assert {each.split for each in built(tmp_path, rows, "builtin", *flags)} == {
        "train",
        "validation",
    }
    build_again(tmp_path / "out", "builtin")
    assert {file.name for file in (tmp_path / "chats").iterdir()} == {
        "train.jsonl",
        "validation.jsonl",
    }


def test_a_prompts_reference_stays_apart_from_a_kept_answer(tmp_path):
    row = {"problem": "2+2?", "solution": "It is 4.", "answer": "4"}
    flags = ("--column", "answer=solution", "--keep-column", "answer", "--keep-column", "solution")
    built(tmp_path, [row], "builtin", "--prompts-only", *flags)
    build_again(tmp_path / "out", "builtin", "--prompts-only")


def test_thoughts_between_generated_images_build_the_same(tmp_path):
    flags = ("--keep-images", "--separator", "\n", "--answer-wrapper", "<answer>{answer}</answer>")
    source = thinkmorph_source(tmp_path / "rows", Mazes=3)
    build_again(build(source, tmp_path / "out", *flags), "builtin", *flags)


def test_images_and_videos_build_the_same(vlm, tmp_path):
    pytest.importorskip("av")
    clips.write_file(tmp_path, "odd.mp4")
    asked, answered = about((70, 45))[0]
    images = write_images(tmp_path, [(70, 45), (64, 64), (300, 33)])
    rows = [
        {"messages": clips.MESSAGES, "videos": ["odd.mp4"]},
        {"messages": [turn("user", "A", IMAGE, "B", IMAGE), answered], "images": images[1:]},
        {"messages": about()[0]},
        {
            "prompt": [asked],
            "chosen": [answered, asked, answered],
            "rejected": [turn("assistant", "No."), asked, answered],
            "images": images,
        },
    ]
    flags = ("--max-long-edge", 256, "--frames", 5)
    build_again(
        build(write_rows(tmp_path, rows), tmp_path / "out", *flags, model=vlm[0]), vlm[0], *flags
    )


def test_trl_makes_the_same_ids_of_them(vlm, inspect, tmp_path):
    import datasets
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    chats = [about(), about((70, 45)), about((64, 64), (33, 90))]
    samples = Dataset(build(write_chats(tmp_path, chats), tmp_path / "out", model=vlm[0]))
    inspect("export", tmp_path / "out", "-o", tmp_path / "chats", "--format", "chats")
    collate = DataCollatorForVisionLanguageModeling(vlm[1])
    with contextlib.chdir(tmp_path / "chats"):
        rows = datasets.Dataset.from_json("train.jsonl", cache_dir=tmp_path / "cache")
        rows = rows.cast_column("images", datasets.List(datasets.Image()))
        ids = [collate([row])["input_ids"][0].tolist() for row in rows]
    assert ids == [sample.input_ids.tolist() for sample in samples]


def test_sharegpt_is_as_llama_factory_documents_it(vlm, inspect, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    calls = assistant("", tool_calls=[call("A"), call("B", 2)], reasoning_content="Ask.")
    rows = [
        {"messages": [SYSTEM, user("See <image>!"), assistant("1")], "images": ["a.png"]},
        {"messages": [CALLING[0], calls, result("a"), result("b", 2), CALLING[3]], "tools": TOOLS},
        {"prompt": TALK[:1], "chosen": [assistant("1")], "rejected": [assistant("2")]},
    ]
    built(tmp_path, rows, vlm[0], "--template", STOCK["qwen3_5_think"], "--loss-on", "all")
    folder = tmp_path / "chats"
    inspect("export", tmp_path / "out", "-o", folder, "--format", "sharegpt")
    seeing, calling = rows_of(folder / "train.jsonl")
    (pair,) = rows_of(folder / "train-pairs.jsonl")

    def said(row):
        return [(each["from"], each["value"]) for each in row["conversations"]]

    assert said(seeing) == [("system", "Be brief."), ("human", "See <image>!"), ("gpt", "1")]
    assert [(folder / name).read_bytes() for name in seeing["images"]] == [picture()]
    functions = json.dumps([{"name": "forecast", "arguments": {"city": city}} for city in "AB"])
    assert said(calling)[1:3] == [
        ("function_call", f"<think>\nAsk.\n</think>\n\n<tool_call>{functions}</tool_call>"),
        ("observation", "a\n</tool_response>\n<tool_response>\nb"),
    ]
    assert json.loads(calling["tools"]) == TOOLS
    assert (said(pair), pair["rejected"]) == ([("human", "One?")], {"from": "gpt", "value": "2"})
    listed = json.loads((folder / "dataset_info.json").read_text())
    assert [listed[name]["ranking"] for name in ("train", "train-pairs")] == [False, True]
    for entry in listed.values():
        for row in rows_of(folder / entry["file_name"]):
            assert row.keys() >= {*entry["columns"].values()}


def test_what_sharegpt_cannot_order_is_refused_and_no_export_is_replaced(inspect, tmp_path):
    built(tmp_path, [[user("Hi."), *TALK]], "builtin")
    export = ("export", tmp_path / "out", "-o", tmp_path / "chats", "--format")
    assert "by turns" in inspect.error(*export, "sharegpt")
    inspect(*export, "chats")
    assert "exists" in inspect.error(*export, "chats")


RETRY = [user("One?"), assistant("3", weight=0), user("No."), assistant("1")]
IN_PART = [user("Half?"), assistant([text("Given, ", weight=0), text("learnt.")])]


def test_trl_learns_the_same_tokens_where_answers_are_masked(vlm, inspect, tmp_path):
    import datasets
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    asked, answered = about((70, 45))[0]
    wrong = turn("assistant", "Wrong.") | {"weight": 0}
    again = turn("user", "Again?")
    images = write_images(tmp_path, [(70, 45), (64, 64)])
    rows = [
        {"messages": [again, answered]},
        {"messages": [asked, answered, again, wrong, asked, answered], "images": images},
    ]
    plain, masked = Dataset(build(write_rows(tmp_path, rows), tmp_path / "out", model=vlm[0]))
    answer = inspect.json("export", tmp_path / "out", "-o", tmp_path / "chats", "--format", "chats")
    assert (answer["samples"], answer["rows"], answer["build_flags"]) == (2, 3, None)
    collate = DataCollatorForVisionLanguageModeling(vlm[1], completion_only_loss=True)
    with contextlib.chdir(tmp_path / "chats"):
        rows = datasets.Dataset.from_json("train.jsonl", cache_dir=tmp_path / "cache")
        rows = rows.cast_column("images", datasets.List(datasets.Image()))
        batches = [collate([row]) for row in rows]

    def learnt(labels):
        """Each target with its place, but for the line end that TRL learns after a turn."""
        (line_end,) = vlm[1].tokenizer.encode("\n")
        return [(n, id_) for n, id_ in enumerate(labels.tolist()) if id_ not in (-100, line_end)]

    theirs = [learnt(batch["labels"][0]) for batch in batches]
    assert theirs[0] == learnt(plain.labels)
    assert theirs[1] + theirs[2] == learnt(masked.labels)
    assert batches[2]["input_ids"][0].tolist() == masked.input_ids.tolist()


def test_an_answer_that_the_tokenizer_drops_keeps_its_loss(inspect, smollm2, tmp_path):
    chat = [user("One?"), assistant("\x04", weight=0), user("Two?"), assistant("\x04")]
    built(tmp_path, [chat], smollm2)
    inspect("export", tmp_path / "out", "-o", tmp_path / "chats", "--format", "weighted")
    assert rows_of(tmp_path / "chats/train.jsonl")[0]["messages"] == chat


def test_a_masked_history_builds_the_same_from_its_completion(tmp_path):
    built(tmp_path, [TALK[:2], RETRY], "builtin")
    build_again(tmp_path / "out", "builtin")
    assert [len(row["prompt"]) for row in rows_of(tmp_path / "chats/train.jsonl")] == [1, 3]


@pytest.mark.parametrize(
    ("row", "form", "remedy"),
    [
        (RETRY, "sharegpt", "chats"),
        (IN_PART, "sharegpt", "weighted"),
        (IN_PART, "chats", "weighted"),
        (
            {"prompt": IN_PART[:1], "chosen": TALK[1:2], "rejected": IN_PART[1:]},
            "chats",
            "weighted",
        ),
    ],
)
def test_a_mask_that_the_trainer_would_lose_is_refused(inspect, tmp_path, row, form, remedy):
    built(tmp_path, [row], "builtin")
    error = inspect.error("export", tmp_path / "out", "-o", tmp_path / "chats", "--format", form)
    assert "would learn" in error and f"--format {remedy}" in error
    assert not list(tmp_path.glob("chats/*.jsonl"))
    build_again(tmp_path / "out", "builtin", form=remedy)


@pytest.mark.parametrize("times", [[0.0], [0.0, "late"]])
def test_frame_times_must_be_a_number_for_each_frame(times, tmp_path, capsys):
    frames = write_images(tmp_path, [(64, 64)]) * 2
    row = {"messages": clips.MESSAGES, "videos": [frames], "frame_times": times}
    assert run_build(write_rows(tmp_path, [row]), tmp_path / "out") == 1
    assert "not a number for each" in capsys.readouterr().err
