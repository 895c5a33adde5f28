"""Held-out rows stay out, training rows stay in, and every file of rows is built once."""

import csv
import gzip
import io
import json
import random
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

from tests.making import build, picture, run_build, write_parquet
from tests.sources.reading import A, B, assert_bad, open_source, read, spelt, write_jsonl
from tests.sources.test_containers import PAIRS, write_tar
from tests.sources.test_files import noticed, paths
from tests.sources.test_media import write_zip
from wds_load import Dataset
from wds_load.errors import DatasetError


def asked(*names, **more):
    return [{"question": f"What is {name}?", "answer": str(name)} | more for name in names]


def write(folder, files):
    """Each file by its ending. A value of `None` is one row, whose answer is the file's path."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = asked(name) if content is None else content
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".parquet":
            write_parquet(path, content)
        elif path.suffix == ".feather":
            pa.feather.write_feather(pa.Table.from_pylist(content), path)
        elif path.suffix == ".tar":
            write_tar(path, content)
        elif path.suffix == ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([content[0], *(row.values() for row in content)])
        else:
            write_jsonl(path, content)
    return folder


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def splits(location, *flags):
    """Each row's split, by its last text."""
    return {spelt(row.turns)[-1][-1]: row.split for row in read(location, *flags)}


def offered(error, flag):
    words = shlex.split(str(error.value).replace("\n", " "))
    return flag, words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("cells", "split"),
    [
        ({"split": "test"}, "test"),
        ({"Split": " Dev "}, "validation"),
        ({"data_split": "val_unseen"}, "validation"),
        ({"split": "testA"}, "test"),
        ({"split": "held-out"}, "test"),
        ({"split": "restval"}, "train"),
        ({"split": None}, "train"),
        ({"Usage": "PublicTest"}, "test"),
        ({"subset": "validation"}, "validation"),
        ({"subset": "unit_test_generation"}, "train"),
        ({"partition": 3}, "train"),
        ({"is_test": True}, "test"),
        ({"is_train": "0"}, "test"),
        ({"is_valid": True}, "train"),
        ({"extra_info": {"split": "test"}}, "test"),
        ({"meta": '{"split": "test"}'}, "test"),
        ({"splits": ["val"]}, "validation"),
        ({"held_out": True}, "test"),
        ({"test": True}, "test"),
        ({"train_test": "test"}, "test"),
        ({"topic": "test"}, "train"),
    ],
)
def test_a_row_says_its_split(tmp_path, cells, split):
    source = write(tmp_path, {"rows.jsonl": asked("a", **cells)})
    assert splits(source) == {"a": split}
    assert splits(source, "--split", "train") == {"a": "train"}


def test_a_split_that_is_unclear_is_a_bad_row(tmp_path):
    write(
        tmp_path, {"a/rows.jsonl": asked("a", split=2), "b/test.jsonl": asked("b", split="train")}
    )
    number, contradiction = read(tmp_path)
    assert_bad(number, "unclear split", "--split-of 2=train")
    assert_bad(contradiction, "unclear split", "--split-of b/test.jsonl=train")
    flags = ("--split-of", "2=test", "--split-of", "b/*=train")
    assert splits(tmp_path, *flags) == {"a": "test", "b": "train"}


def test_a_label_that_may_be_a_split_or_a_topic_is_a_bad_row(tmp_path):
    write(tmp_path, {"rows.jsonl": asked("a", type="test") + asked("b", type="math")})
    assert_bad(read(tmp_path)[0], "unclear split", "--split-of test=train")
    assert splits(tmp_path, "--split-of", "test=test") == {"a": "test", "b": "train"}
    assert splits(tmp_path, "--split-of", "test=train") == {"a": "train", "b": "train"}


@pytest.mark.parametrize("name", ["TestData.jsonl", "tests/a.jsonl", "benchmark.jsonl"])
def test_a_name_that_hints_at_held_out_rows_is_refused(tmp_path, name):
    write(tmp_path, {"train.jsonl": None, name: None})
    with pytest.raises(DatasetError, match="may be named for the test split"):
        read(tmp_path)
    assert splits(tmp_path, "--split-of", f"{name}=test") == {"train.jsonl": "train", name: "test"}


def test_what_an_object_says_beside_its_rows_is_said_of_each(tmp_path):
    content = {"dataset_type": "val", "system": "Be brief.", "data": asked("a")}
    (row,) = read(write(tmp_path, {"rows.json": content}))
    assert (row.split, spelt(row.turns)[0]) == ("validation", ("system", "Be brief."))


def test_a_key_in_a_tar_that_is_a_split_and_a_number(tmp_path):
    members = [(f"{key}.txt", key.encode()) for key in ("test", "test_001", "test_tube_1")]
    found = splits(write(tmp_path, {"all.tar": members}))
    assert found == {"test": "train", "test_001": "test", "test_tube_1": "train"}


@pytest.mark.parametrize(
    "expected",
    [
        {"dev.jsonl": "validation", "x/Eval-0.jsonl": "test", "val2017/a.jsonl": "validation"},
        {"train/dev.jsonl": "validation", "test/train-00000-of-00001.jsonl": "test"},
        {"data/test-00000-of-00001-6bf3a0.jsonl": "test", "split=test/0.jsonl": "test"},
        {"mathvista_testmini.jsonl": "test", "mix.jsonl": "train", "holdout.jsonl": "test"},
        {"squad_dev_v2.jsonl": "validation", "squad_train_v2.jsonl": "train", "x.jsonl": "train"},
        {"gsm8k_test.jsonl": "test"},
        {"test_cases_training.jsonl": "train", "test_suite/train.jsonl": "train"},
        {"train/test_cases.jsonl": "train", "latest/devices_retrieval.jsonl": "train"},
        {"train_test_split/train.jsonl": "train", "train_test_split/test.jsonl": "test"},
    ],
)
def test_names_that_are_clear(tmp_path, expected):
    assert splits(write(tmp_path, dict.fromkeys(expected))) == expected


@pytest.mark.parametrize(
    "name",
    ["web_dev_questions", "unit_test", "software_testing", "self evaluation/a", "train_val"],
)
def test_an_ambiguous_name_is_refused_with_the_flag_that_decides(tmp_path, name):
    write(tmp_path, {f"{name}.jsonl": None, "test.jsonl": None})
    with pytest.raises(DatasetError, match="not clear") as error:
        open_source(tmp_path)
    flag = offered(error, "--split-of")
    assert splits(tmp_path, *flag) == {f"{name}.jsonl": "train", "test.jsonl": "test"}


def test_a_document_that_only_mentions_a_split_is_refused(tmp_path):
    write(tmp_path, {"blood_test_results.txt": "High.", "other.txt": "Low."})
    with pytest.raises(DatasetError, match="not clear") as error:
        open_source(tmp_path)
    assert set(splits(tmp_path, *offered(error, "--split-of")).values()) == {"train"}


def test_the_folders_at_and_above_source(tmp_path, monkeypatch):
    names = ["set/train/a/x.jsonl", "set/test/a/x.jsonl", "val/x.jsonl", "dev/mine/x.jsonl"]
    write(tmp_path, dict.fromkeys(names))
    for location in ("set/test", "set/test/a", "set/test/a/x.jsonl", "set/test/*/*.jsonl"):
        assert [*splits(tmp_path / location).values()] == ["test"]
    assert [*splits(tmp_path / "val/x.jsonl").values()] == ["validation"]
    assert [*splits(tmp_path / "dev/mine").values()] == ["train"]
    monkeypatch.chdir(tmp_path / "val")
    with pytest.raises(DatasetError, match="lies in a folder named val"):
        open_source("x.jsonl")


def test_the_folders_of_a_row_s_media(tmp_path):
    members = [("test/0.png", A), ("test/0.txt", b"tar"), ("train/0.png", B), ("train/0.txt", b"t")]
    rows = [{"image": "images/val/0.png", "caption": "zip"}]
    rows += [{"image": "images/val2014/0.png", "caption": "mix"}]
    listed = [{"file_name": "val2017/0.png", "caption": "listed"}]
    files = {"all.tar": members, "rows.jsonl": rows, "m/metadata.csv": listed, "m/val2017/0.png": A}
    write_zip(write(tmp_path, files) / "images.zip", {"val/0.png": A, "val2014/0.png": B})
    held_out = {"tar": "test", "zip": "validation", "listed": "validation"}
    assert splits(tmp_path) == held_out | {"t": "train", "mix": "train"}


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: [data/web_dev.jsonl]}
  - {split: test_seen, path: "data/q*"}
- config_name: other
  data_dir: more
  data_files: {validation: b.jsonl}
---
"""


def test_the_dataset_s_card(tmp_path):
    expected = {
        "data/web_dev.jsonl": "train",
        "data/quiz.jsonl": "test",
        "more/b.jsonl": "validation",
    }
    write(tmp_path / "set", dict.fromkeys(expected) | {"README.md": CARD})
    for location in ("", "set", "set/*/*.jsonl"):
        assert splits(tmp_path / location) == expected
    assert splits(tmp_path / "set/data/quiz.jsonl") == {"data/quiz.jsonl": "test"}


def test_a_card_s_split_with_a_name_of_its_own(tmp_path):
    card = "---\nconfigs:\n- data_files: {%s: a.jsonl, challenge: b.jsonl}\n---\n"
    write(tmp_path, {"a.jsonl": None, "b.jsonl": None, "README.md": card % "math"})
    assert splits(tmp_path) == {"a.jsonl": "train", "b.jsonl": "train"}
    with pytest.raises(DatasetError, match=r"b\.jsonl is listed for challenge"):
        read(write(tmp_path, {"README.md": card % "train"}))


def test_what_energon_excludes_is_not_built(tmp_path):
    files = {f"s/{n}.tar": [("a.txt", b"a%d" % n), ("b.txt", b"b%d" % n)] for n in range(3)}
    lists = {"split_parts": {"train": ["s/{0..2}.tar"]}, "exclude": ["s/{1..2}.tar", "s/0.tar/b"]}
    kept, excluded = read(write(tmp_path, files | {".nv-meta/split.json": lists}))
    assert spelt(kept.turns) == [("user", "a0")]
    assert_bad(excluded, "excluded by the source")


def test_energon_s_split_file(tmp_path):
    files = {f"s/{n}.tar": [("0.txt", b"%d" % n)] for n in range(3)}
    files[".nv-meta/split.yaml"] = "split_parts:\n  train:\n  - s/{0..1}.tar\n  val: [s/2.tar]\n"
    assert splits(write(tmp_path, files)) == {"0": "train", "1": "train", "2": "validation"}


@pytest.mark.parametrize(
    "lists",
    [
        {"pid_splits.json": {"train": ["1"], "trainval": ["1", "2"], "test": [2]}},
        {"splits.json": {"1": "train", "2": "test"}},
        {"splits.yaml": "test: [b.png]"},
        {"test_ids.json": [2]},
        {"test.csv": [{"id": 2}]},
        {"test.lst": "b.png\n"},
        {"ImageSets/train.txt": "a\n", "ImageSets/test.txt": "b\n"},
        {"Flickr_8k.testImages.txt": "images/b.png 7\n"},
        {"folds.csv": [{"id": 1, "split": "train"}, {"id": 2, "split": "test"}]},
    ],
)
def test_lists_of_held_out_rows(tmp_path, lists):
    rows = [
        {"id": 1, "image": "a.png", "caption": "a"},
        {"id": 2, "image": "b.png", "caption": "b"},
    ]
    write(tmp_path, {"rows.jsonl": rows, "a.png": A, "b.png": B} | lists)
    assert splits(tmp_path) == {"a": "train", "b": "test"}


def test_a_list_takes_rows_out_of_the_training_file_beside_it(tmp_path):
    write(tmp_path, {"train.jsonl": asked("a", id=1) + asked("b", id=2), "val_ids.txt": "2\n"})
    assert splits(tmp_path) == splits(tmp_path / "train.jsonl") == {"a": "train", "b": "validation"}


def test_the_split_that_save_to_disk_notes(tmp_path):
    state = {"_data_files": [{"filename": "data.arrow"}], "_split": "test"}
    write(tmp_path, {"data.feather": asked("a"), "state.json": state})
    (tmp_path / "data.feather").rename(tmp_path / "data.arrow")
    assert splits(tmp_path) == {"a": "test"}


def test_a_list_that_names_no_row_is_refused(tmp_path):
    write(tmp_path, {"rows.jsonl": asked("a", "b"), "test_indices.json": [1]})
    with pytest.raises(DatasetError, match="no row has such an id"):
        open_source(tmp_path)


MIXED = {
    **dict.fromkeys(["a.jsonl", "b.csv", "c.parquet", "d.feather", "e.json"]),
    "f.tar": [("0.png", A), ("0.txt", b"in a tar")],
    **{"photos/0.png": B, "photos/0.txt": "beside", "books/one.md": "A book."},
    **{"cards/1.png": picture(32, 32, 9), "cards/1.json": asked("card")[0]},
    **{"NOTES.txt": "Ask Kim.", "scores.csv": [{"model": "mine", "accuracy": 0.5}]},
}


def test_every_kind_of_file_in_one_folder_is_built(tmp_path):
    source = write(tmp_path / "in", MIXED)
    built = {sample.source["file"]: sample for sample in Dataset(build(source, tmp_path / "out"))}
    assert built.keys() == {*[*MIXED][:6], "photos/*", "books/*", "cards/1.json"}
    assert len(built["cards/1.json"].images) == 1
    assert noticed(source) == {"notes or figures, and no rows": (2, "NOTES.txt")}


@pytest.mark.parametrize(
    "files",
    [
        {"b.csv": [{"frage": "Wie?", "antwort": "So."}]},
        {"b.xlsx": "rows"},
        {"b.xml": "<rows/>"},
        {"b.h5": "rows"},
        {"b.yaml": "- question: Why?\n  answer: So.\n"},
        {"part-00000": '{"question": "Why?", "answer": "So."}\n'},
        {"b.csv": [{"q": "1 + 1?", "a": 2}]},
        {"test_indices.npy": "numbers"},
        {"story.txt": "Once upon a time."},
        {"more_questions.pdf": "%PDF-1.4"},
        {f"pdfs/{name}.pdf": "%PDF-1.4" for name in "xyz"},
        {f"site/{name}.html": "<p>Words.</p>" for name in "xyz"},
        {"b.dat": b"\x01\0rows"},
        {"b.pt": b"PK\x03\x04"},
        {"b.tab": "question\tanswer\nWhy?\tSo.\n"},
        {"train.src": "Guten Tag.\n"},
        {"a.bin": b"a\0b\0"},
        {"more.npy": npy([1, 2])},
        {"texts/0.txt": "A cat.", "images/0.png": A},
    ],
)
def test_what_may_be_rows_and_cannot_be_built_is_refused(tmp_path, files):
    write(tmp_path, {"a.jsonl": None} | files)
    with pytest.raises(DatasetError, match="--skip-file") as error:
        read(tmp_path)
    assert splits(tmp_path, "--skip-file", shlex.split(str(error.value))[-1]) == {
        "a.jsonl": "train"
    }


@pytest.mark.parametrize(
    "names",
    [
        ["logs/train.txt"],
        ["docs/usage.md"],
        ["docs/usage.txt"],
        [f"docs/{n}.md" for n in range(12)],
        ["misc/meeting.md"],
        ["checkpoints/run1/eval_scores.txt"],
        [f"work/outputs/{n}/out.txt" for n in range(12)],
    ],
)
def test_stray_texts_are_refused_and_both_remedies_work(tmp_path, names):
    corpus = {f"law/{n}/act.txt": f"Act {n}." for n in range(10)}
    write(tmp_path, {"a.jsonl": asked("a")} | corpus | {name: f"In {name}." for name in names})
    with pytest.raises(DatasetError, match=f"{names[0]} may be a note.* documents/") as error:
        read(tmp_path)
    assert splits(tmp_path, *offered(error, "--skip-file")).keys() == {"a", *corpus.values()}
    (tmp_path / "documents").mkdir()
    for number, name in enumerate(names):
        (tmp_path / name).rename(tmp_path / f"documents/{number}.txt")
    assert len(read(tmp_path)) == 1 + len(corpus) + len(names)


@pytest.mark.parametrize("folder", ["docs", "raw/legal_docs"])
def test_many_plain_texts_in_docs_are_a_corpus_unless_a_manual_s_tool_is_there(tmp_path, folder):
    corpus = {f"{folder}/{n}.txt": f"Act {n}." for n in range(10)}
    write(tmp_path, {"a.jsonl": asked("a"), f"{folder}/README.md": "Acts."} | corpus)
    assert splits(tmp_path).keys() == {"a", *corpus.values()}
    with pytest.raises(DatasetError, match="may be a note"):
        read(write(tmp_path, {f"{folder}/conf.py": "pass"}))


def test_beside_a_table_of_documents_a_few_more_are_built_and_a_log_is_not(tmp_path):
    write(tmp_path, {"a.jsonl": [{"text": "One."}], "b.txt": "Two.", "law/c.txt": "Three."})
    assert splits(tmp_path).keys() == {"One.", "Two.", "Three."}
    with pytest.raises(DatasetError, match="may be a note or a log"):
        read(write(tmp_path, {"logs/monday.txt": "It began."}))


def test_what_a_training_run_leaves_is_passed_over(tmp_path):
    texts = ["outputs/stdout.txt", "run/eval_results.txt", "images/credits.txt"]
    files = dict.fromkeys([*texts, "system_prompt.txt"], "Some words.")
    files |= dict.fromkeys(["checkpoints/model_best.pth.tar", "fid_stats.npz"], b"PK\x03\x04")
    files["saves/trainer_log.jsonl"] = [{"current_steps": 1, "elapsed": "0:03", "left": "0:09"}]
    assert splits(write(tmp_path, files | {"a.jsonl": asked("a")})) == {"a": "train"}


def test_files_that_only_accompany_rows_stop_nothing(tmp_path):
    beside = {"0.xml": "<annotation/>", "load.py": "pass", "run.yaml": "rate: 1\n"}
    write(tmp_path, {"0.png": A, "0.caption": "A cat."} | beside)
    assert splits(tmp_path) == {"A cat.": "train"}


def test_an_ordinary_repository_stops_nothing(tmp_path):
    texts = ["Visual Question Answering.pdf", "2305.01234v2.pdf", "paper.pdf", "a.pdf.md5"]
    texts += [f"{name}.{end}" for name in ("train", "test", "run") for end in ("py", "yaml")]
    texts += [f"assets/{n}.pdf" for n in range(3)] + ["Makefile", "LICENSE", "index.html"]
    binary = ["train_embeddings.bin", "tokenizer.model", "a.jsonl.idx", "maps/7.npz", "named.dat"]
    files = dict.fromkeys(texts, "Words.") | dict.fromkeys(binary, b"\0\1")
    files |= {f"vae/x{n}.npy": npy([0.5]) for n in range(120)}
    files |= {"_SUCCESS": "", "a.jsonl": asked("a", id=7, raw="named.dat")}
    assert splits(write(tmp_path, files)) == {"a": "train"}


def test_a_label_an_id_or_a_full_stop_in_a_row_hides_no_file(tmp_path):
    rows = [{"question": 'Say "hi".', "answer": "hi", "id": 1, "tag": "books", "split": "train"}]
    write(tmp_path, {"a.jsonl": rows, "books/1.txt": "A book.", "p/1.png": A, "p/1.txt": "A cat."})
    assert splits(tmp_path).keys() == {"hi", "A book.", "A cat."}
    for name in ("train.bin", "story.txt"):
        with pytest.raises(DatasetError, match=f"--skip-file {name}"):
            read(write(tmp_path, {name: "words"}))


def test_a_zip_of_documents_is_refused(tmp_path):
    write_zip(write(tmp_path, {"a.jsonl": None}) / "b.zip", {f"{n}.pdf": "%PDF" for n in range(3)})
    with pytest.raises(DatasetError, match=r"b\.zip holds 0\.pdf"):
        read(tmp_path)


def test_captions_beside_a_table_of_their_images(tmp_path):
    images = {"0.png": A, "1.png": B, "metadata.csv": [{"file_name": "0.png", "text": "A cat."}]}
    write(tmp_path, images | {"0.txt": "A cat.\n", "1.txt": "0 0.5 0.5 0.1 0.1\n"})
    assert splits(tmp_path) == {"A cat.": "train"}
    for captions in ({"0.txt": "A cat.", "1.txt": "A dog."}, {"0.txt": "A tabby."}):
        with pytest.raises(DatasetError, match="a caption that is in none of the rows") as error:
            read(write(tmp_path, captions))
    assert splits(tmp_path, *(each.strip(",") for each in offered(error, "--skip-file"))) == {
        "A tabby.": "train",
        "A dog.": "train",
    }
    write(tmp_path, {"metadata.csv": [{"file_name": "0.png", "text": "A cat.", "split": "test"}]})
    with pytest.raises(DatasetError, match=r"put it in a row, or leave it out"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ({"a.csv": asked(1, 2), "a.jsonl": asked(2, 1), "a.parquet": asked(1, 2)}, ["a.parquet"]),
        (
            {"csv/x.csv": asked(1, 2, 3), "p/0.jsonl": asked(1, 2), "p/1.jsonl": asked(3)},
            ["p/0.jsonl", "p/1.jsonl"],
        ),
        (
            {"all.jsonl": asked(2, 1), "test.jsonl": asked(1), "train.jsonl": asked(2)},
            ["test.jsonl", "train.jsonl"],
        ),
        ({"a.jsonl": asked(1, 2), "a (copy).jsonl": asked(1, 2)}, ["a.jsonl"]),
        (
            {"a.jsonl.gz": gzip.compress(json.dumps(*asked(1)).encode()), "a.jsonl": asked(1)},
            ["a.jsonl"],
        ),
        ({"a.jsonl": asked(10, 20, 30), "b.jsonl": asked(30, 10, 20, fold=1)}, ["a.jsonl"]),
        ({"a_1k.jsonl": asked(3, 1), "a_10k.jsonl": asked(1, 2, 3)}, ["a_10k.jsonl"]),
        ({"v1.jsonl": asked(1, 2), "v2.jsonl": asked(1, 2, 3)}, ["v2.jsonl"]),
        (
            {"sums.jsonl": asked(*"abcd"), "test.jsonl": asked(*"ca"), "train.jsonl": asked(*"db")},
            ["test.jsonl", "train.jsonl"],
        ),
        ({"test.jsonl": asked(1, 2), "val.jsonl": asked(1, 2)}, ["test.jsonl", "val.jsonl"]),
        (
            {"a.jsonl": asked(10, 20), "b.jsonl": asked(10, 20, enable_thinking=0)},
            ["a.jsonl", "b.jsonl"],
        ),
        ({"a.csv": asked(1), "a.jsonl": asked(2)}, ["a.csv", "a.jsonl"]),
        (dict(PAIRS) | {"all.tar": PAIRS}, ["all.tar"]),
    ],
)
def test_no_row_is_built_twice(tmp_path, files, kept):
    assert paths(write(tmp_path, files)) == kept


def test_a_shuffled_copy_is_found_from_a_few_of_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("wds_build.readers.copies._GLANCE_BYTES", 0)
    rows = asked(*range(900))
    files = {"a.jsonl": rows, "b.jsonl": random.Random(0).sample(rows, len(rows))}
    assert paths(write(tmp_path, files)) == ["a.jsonl"]


def split_by_answer(out):
    return sorted((sample.answer, sample.split) for sample in Dataset(out, split=None))


@pytest.mark.parametrize("held_out", ["eb", "ebz"])
def test_a_test_file_that_was_left_in_the_training_file(tmp_path, held_out):
    files = {"train.jsonl": asked(*"abcdef"), "test.jsonl": asked(*held_out)}
    source = write(tmp_path / "in", files)
    with pytest.raises(DatasetError, match=r"held-out rows would be trained on.*--dedupe"):
        open_source(source)
    expected = dict.fromkeys("abcdef", "train") | dict.fromkeys(held_out, "test")
    for flag in ("--dedupe", "--dedupe", "--verify"):
        assert split_by_answer(build(source, tmp_path / "out", flag)) == sorted(expected.items())


@pytest.mark.slow
def test_a_dataset_that_was_once_deduplicated_takes_a_mostly_repeated_file(tmp_path):
    source = write(tmp_path / "in", {"a.jsonl": asked(1, 2, 3)})
    once = build(build(source, tmp_path / "all"), tmp_path / "once", "--dedupe")
    rewritten = build(once, tmp_path / "rewritten", "--system-prompt", "Hi.")
    write(source, {"b.jsonl": asked(1, 2, 4)})
    expected = [(answer, "train") for answer in "1234"]
    assert split_by_answer(build(source, tmp_path / "new", "--reuse", rewritten)) == expected
    build(source, rewritten, "--append", "--system-prompt", "Hi.")
    assert split_by_answer(rewritten) == expected


def test_equal_tables_of_other_images_are_no_copies(tmp_path):
    rows = [{"file_name": "0.png", "caption": "A photo."}]
    files = {"x/metadata.csv": rows, "x/0.png": A, "y/metadata.csv": rows, "y/0.png": B}
    assert len(paths(write(tmp_path, files))) == 2


def test_a_file_that_repeats_most_rows_of_another_is_refused(tmp_path):
    write(tmp_path, {"a.jsonl": asked(1, 2, 3), "a.csv": asked(1, 2, 4)})
    with pytest.raises(DatasetError, match=r"a\.csv repeats 2 of its 3 rows"):
        open_source(tmp_path)
    write(tmp_path / "b", {"all.jsonl": asked(1, 2, 3, 4), "test.jsonl": asked(3)})
    with pytest.raises(DatasetError, match=r"all\.jsonl repeats 1 of its 4 rows"):
        open_source(tmp_path / "b")


def test_appends_keep_their_splits_and_add_no_row_twice(tmp_path, capsys):
    files = {"train/a.jsonl": asked(1, 2), "test/b.jsonl": asked(3), "web_dev.jsonl": asked(4)}
    source = write(tmp_path / "in", files | {"again.parquet": asked(1, 2)})
    out = build(source / "train", tmp_path / "out")
    build(source / "test", out, "--append")
    build(source / "web_dev.jsonl", out, "--append", "--split-of", "web*=train")
    for location in (source / "again.parquet", f"{source}/tr*"):
        assert run_build(location, out, "--append") == 1
        assert "has the rows of a.jsonl" in capsys.readouterr().err
    found = split_by_answer(out)
    assert found == [("1", "train"), ("2", "train"), ("3", "test"), ("4", "train")]
