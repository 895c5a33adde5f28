"""Changes to a dataset, one after another: each hits the sample that was meant, and lasts."""

import io
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.making import cell, picture, write_parquet
from tests.rewrite.conftest import answers, jsonl, records
from wds_build import Trajectory, Turn, build
from wds_build.cli import main
from wds_build.rows.kept_columns import JoinedFile
from wds_load import Dataset, Loader
from wds_load.errors import DatasetError
from wds_load.inspect.cli import main as inspect

ROWS = {"model": "builtin", "keep_column": "level"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(path, numbers):
    rows = [{"question": f"Q{n}", "answer": f"A{n}", "level": n % 10} for n in numbers]
    return jsonl(Path(path), rows)


def made(name, numbers, **flags):
    build(written(f"{name}-rows/train.jsonl", numbers).parent, name, **ROWS, **flags)
    return name


def by_number(dataset):
    return {int(sample.answer[1:]): sample for sample in Dataset(dataset, split=None)}


def column(dataset, name):
    return {number: sample.columns.get(name) for number, sample in by_number(dataset).items()}


def table(name, rows):
    pq.write_table(pa.Table.from_pylist(rows), name)
    return name


def scores(dataset, key, numbers=None):
    samples = by_number(dataset)
    rows = [{key: getattr(samples[n], key), "score": n} for n in numbers or samples]
    return table(f"{dataset}-{key}-{len(rows)}.parquet", rows)


def cut_short(dataset):
    for shard in Path(dataset).rglob("*.tar"):
        shard.write_bytes(b"")


@pytest.fixture
def merged():
    """X and Y share ids, and their samples have equal lengths."""
    build([made("X", range(10, 13)), made("Y", range(20, 24))], "XY", new_ids=True)
    return records("XY")


def test_a_repair_from_one_part_gives_the_right_samples_or_none(merged):
    shard = next(Path("XY").rglob("*.tar"))
    sound = shard.read_bytes()
    for text, right, wrong in ((b"A10", "X", "Y"), (b"A20", "Y", "X")):
        shard.write_bytes(damaged := sound.replace(text, b"A99"))
        with pytest.raises(DatasetError, match="all the datasets that it was made from"):
            build(wrong, "XY", new_ids=True, repair=True)
        assert shard.read_bytes() == damaged
        build(right, "XY", repair=True)
        assert shard.read_bytes() == sound
        shard.write_bytes(damaged)
        build(f"{right}-rows", "XY", repair=True, **ROWS)
        assert shard.read_bytes() == sound


def test_a_merge_joins_scores_to_the_samples_that_they_are_of(merged):
    with pytest.raises(DatasetError, match=r"2 of the datasets have a sample .*bound_id"):
        build(["X", "Y"], "wrong", new_ids=True, join=scores("Y", "sample_id"))
    expected = dict.fromkeys(range(10, 13)) | {n: n for n in range(20, 24)}
    build(["X", "Y"], "during", new_ids=True, join=scores("Y", "bound_id"))
    build("XY", "after", join=scores("Y", "bound_id"))
    assert column("during", "score") == column("after", "score") == expected
    # The ids that the merge has made are hashes of their samples' content.
    renamed = [10, 11, 12, 20, 21, 22]
    build("XY", "own", join=scores("XY", "sample_id", renamed))
    assert column("own", "score") == {n: n for n in renamed} | {23: None}


def test_an_exclusion_from_a_merge_hits_the_sample_that_was_meant(merged):
    meant = by_number("Y")[21]
    with pytest.raises(DatasetError, match="is not in the dataset"):
        build("XY", "wrong", exclude=[meant.sample_id])
    for name, given in (("bound", meant.bound_id), ("own", by_number("XY")[21].sample_id)):
        build("XY", name, exclude=[given])
        assert answers(name) == [10, 11, 12, 20, 22, 23]
    # Nor does an id stay with one sample because the other that had it was left out.
    build(["X", "Y"], "some", new_ids=True, exclude=[meant.bound_id])
    assert meant.sample_id not in Dataset("some")


def test_an_id_that_a_stored_sample_has_kept_is_not_taken_for_the_appended_ones(merged):
    build("Y", "X", append=True, new_ids=True)
    meant = by_number("Y")[21]
    for flags in ({"exclude": [meant.sample_id]}, {"join": scores("Y", "sample_id")}):
        with pytest.raises(DatasetError, match=r"by their places.*bound_id"):
            build("X", "wrong", **flags)
    build("X", "right", exclude=[meant.bound_id], join=scores("X", "bound_id"))
    assert column("right", "score") == {n: n for n in (10, 11, 12, 20, 22, 23)}


def test_a_bound_id_is_checked_where_the_index_has_no_content():
    old = Path(__file__).parents[1] / "format/stored/v2/dataset"
    first, second, *rest = Dataset(old, split=None)
    assert Dataset(old, split=None).bound_ids[0] == first.bound_id
    assert build(old, "new", exclude=[first.bound_id]).samples == len(rest) + 1
    assert first.bound_id not in Dataset("new", split=None)
    with pytest.raises(DatasetError, match="is not in the dataset"):
        build(old, "wrong", exclude=[first.sample_id + second.bound_id[24:]])
    assert inspect(["subset", str(old), "-n", "1", "-o", "few.json"]) == 0
    listed = json.loads(Path("few.json").read_text())
    bound = {*map("{}@{}".format, listed["sample_ids"], listed["contents"])}
    assert bound == {each.bound_id for each in Dataset(old, subset="few.json")}


def test_a_merge_can_be_merged_with_its_own_part_again_and_again(merged):
    build(["XY", "X"], "twice", new_ids=True)
    build(["twice", "X"], "thrice", new_ids=True)
    assert len(records("thrice")) == 4 + 3 * 3


def test_skip_in_a_list_of_datasets_leaves_out_one_sample(merged):
    meant = by_number("Y")[21]
    with pytest.raises(DatasetError, match=meant.bound_id):
        Dataset(["X", "Y"], skip=[meant.sample_id])
    both = Dataset(["X", "Y"], skip=[meant.bound_id])
    loaded = [sample for batch in Loader(both, batch_size=2) for sample in batch.samples]
    for samples in (both, loaded):
        assert sorted(int(each.answer[1:]) for each in samples) == [10, 11, 12, 20, 22, 23]
    assert Dataset(["X", "Y"])[meant.bound_id] == meant


def test_bound_lists_follow_rows_that_have_moved():
    made("old", [1, 2, 3, 3, 4])
    made("new", [2, 3, 3, 4])
    samples = list(Dataset("old"))
    assert Dataset("old").bound_ids == [each.bound_id for each in samples]
    rows = [{"sample_id": each.bound_id, "score": int(each.answer[1:])} for each in samples]
    report = build("new", "scored", join=table("scores.parquet", rows))
    assert column("scored", "score") == {2: 2, 3: 3, 4: 4}
    assert report.notices["joined rows that name no sample"] >= 1
    build("new-rows", "direct", join="scores.parquet", **ROWS)
    assert records("direct") == records("scored")
    build("new", "fewer", exclude=[each.bound_id for each in samples[1:4]])
    assert answers("fewer") == [4]

    assert inspect(["subset", "old", "-n", "5", "-o", "all.json"]) == 0
    with pytest.raises(DatasetError, match="its row was edited or deleted"):
        build("new", "wrong", subset="all.json")
    assert inspect(["subset", "new", "-n", "5", "-o", "later.json"]) == 0
    assert sorted(each.answer for each in Dataset("old", subset="later.json")) == [
        *("A2", "A3", "A3", "A4")
    ]


def test_of_two_twins_the_held_out_one_stays():
    written("rows/test.jsonl", [1, 2, 7, 8])
    build(written("rows/train.jsonl", range(4)).parent, "old", **ROWS)
    build("old", "new", dedupe=True)
    splits = {number: sample.split for number, sample in by_number("new").items()}
    assert splits == {0: "train", 1: "test", 2: "test", 3: "train", 7: "test", 8: "test"}
    with pytest.raises(DatasetError, match=r"holds out what the dataset trains on.*wds-build"):
        build(written("rows/test-2.jsonl", [3]).parent, "new", append=True, **ROWS)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_deduplicating_append_adds_no_twin(as_dataset):
    made("old", range(3))
    source, flags = written("more.jsonl", [2, 3, 3]), ROWS
    if as_dataset:
        build(source, "more", **ROWS)
        source, flags = "more", {}
    report = build(source, "old", dedupe=True, append=True, **flags)
    assert answers("old") == [0, 1, 2, 3] and report.left_out == {"--dedupe": 2}
    build(written("later.jsonl", [0, 3, 4]), "old", append=True, **ROWS)
    assert answers("old") == [0, 1, 2, 3, 4]


def test_a_deduplicated_dataset_takes_a_file_that_mostly_repeats_another():
    build(made("all", range(8)), "once", dedupe=True)
    rows = written("all-rows/extra.jsonl", [*range(1, 8), 20]).parent
    assert build(rows, "once", append=True).left_out == {"--dedupe": 7}
    assert answers("once") == [*range(8), 20]
    build(rows, "once", verify=True)
    build(rows, "again", reuse="once")
    assert answers("again") == answers("once")


def pictured(name, rows, **flags):
    """A dataset of rows that are each some images' seeds, and the user's turns."""
    cells = []
    for number, (seeds, *questions) in enumerate(rows):
        questions[0] = "<image>" * len(seeds) + questions[0]
        turns = [(("user", text), ("assistant", f"A{number}")) for text in questions]
        messages = [{"role": role, "content": text} for pair in turns for role, text in pair]
        images = [saved(seed, 1 if name == "bench" else 9) for seed in seeds]
        cells.append({"messages": messages, "images": images, "book": f"{name}{number}"})
    build(write_parquet(Path(f"{name}.parquet"), cells), name, "builtin", **flags)
    return name


def saved(seed, compression):
    image = PIL.Image.open(io.BytesIO(picture(64, 64, seed)))
    image.save(file := io.BytesIO(), "PNG", compress_level=compression)
    return cell(file.getvalue())


@pytest.mark.parametrize("other", [{"split_seed": 1}, {"group_by": "book"}])
def test_a_merge_has_no_image_on_both_sides(other):
    rows = [([seed], "Q") for seed in range(20)]
    parts = [
        pictured("a", rows, test_fraction=0.4),
        pictured("b", rows, test_fraction=0.4, **other),
    ]
    report = build(parts, "both")

    def images(source, split):
        return Counter(bytes(each.record["codes"]) for each in Dataset(source, split=split))

    held_out = images(parts, "test")
    leaks = held_out.keys() & images(parts, "train").keys()
    assert images("both", "test") == held_out
    assert images("both", "train").keys() == images(parts, "train").keys() - leaks
    assert sum(report.left_out.values()) == len(leaks) > 0


def test_the_report_counts_the_samples_that_change_splits():
    made("old", range(40), test_fraction=0.4)
    report = build("old", "new", split_seed=1)
    old, new = by_number("old"), by_number("new")
    moves = Counter((old[n].split, new[n].split) for n in old if old[n].split != new[n].split)
    assert report.notices == {
        f"samples that move from {a} to {b}": n for (a, b), n in moves.items()
    }
    assert len(moves) == 2 and "move from test to train" in str(report)


def test_a_column_can_be_joined_in_halves():
    made("old", range(5))
    first, second = scores("old", "bound_id", [0, 1]), scores("old", "bound_id", [2, 3, 4])
    build("old", "half", join=first)
    build("half", "whole", join=second)
    build("old", "at-once", join=[first, second])
    assert column("whole", "score") == column("at-once", "score") == {n: n for n in range(5)}
    build("half", "high", join=second, where="score>=1")
    assert answers("high") == [1, 2, 3, 4]


@pytest.mark.parametrize("on", ["pid", "id", "level"])
def test_a_join_on_another_column_with_nested_lists(on):
    keys = [7, 8, 8, None]
    rows = [{"question": "Q", "answer": f"A{n}", "level": 1} | {on: k} for n, k in enumerate(keys)]
    build(source := jsonl(Path("rows.jsonl"), rows), "old", **ROWS)
    top = [[[3, 4], [5, 6]], [[1], []]]
    file = table("top.parquet", [{on: 7.0 + n, "top": top[n], "rank": n} for n in (1, 0)])
    build("old", "new", join=file, join_on=on)
    assert column("new", "top") == {0: top[0], 1: top[1], 2: top[1], 3: None}
    build(source, "direct", join=file, join_on=on, **ROWS)
    assert records("direct") == records("new")
    build("old", "second", join=file, join_on=on, where="rank==1")
    assert answers("second") == [1, 2]
    with pytest.raises(DatasetError, match="--join-on"):
        build("old", "wrong", join=file)


@pytest.mark.parametrize("repeat_flags", [False, True])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_what_was_left_out_stays_out(as_dataset, repeat_flags):
    made("all", [0, 1, 2, 3, 4, 4, 5])
    made("bench", [3, 13])
    rules = {"where": "level>=1", "dedupe": True, "decontaminate": "bench"}
    build("all", "chosen", exclude=[by_number("all")[2].bound_id], **rules)
    build("chosen", "new", shard_size="5KB")
    flags = {"append": True, "shard_size": "5KB"} | (rules if repeat_flags else {})
    if not repeat_flags:
        shutil.rmtree("bench")
    source = "all" if as_dataset else "all-rows"
    flags |= {} if as_dataset else ROWS

    before = Path("new/dataset.json").read_bytes()
    build(source, "new", **flags)
    assert Path("new/dataset.json").read_bytes() == before
    build(written("all-rows/more.jsonl", [2, 10, 13, 5, 6, 6]).parent, "all", append=True, **ROWS)
    for _ in range(2):
        Path("all-rows/more.jsonl").touch()
        report = build(source, "new", **flags)
        assert answers("new") == [1, 4, 5, 6] and sum(report.left_out.values()) == 5
    build("all-rows", "new", verify=True)

    sound = records("new")
    cut_short("new")
    next(Path("new/index").glob("lineage-*")).write_bytes(b"")
    build("all-rows", "new", repair=True, shard_size="5KB", **ROWS)
    assert records("new") == sound and inspect(["verify", "new"]) == 0


def test_an_append_refuses_a_choice_that_the_stored_samples_did_not_pass():
    ids = Dataset(made("all", range(4))).bound_ids
    build("all", "some", subset=ids[:2])
    for flags in ({"subset": ids[:3]}, {"exclude": ids[:1]}, {"where": "level>0"}):
        with pytest.raises(DatasetError, match="an append"):
            build("all", "some", append=True, **flags)
    build("all", "again", system_prompt="", shard_size="2KB")
    build("again", "some", append=True, shard_size="256MB")
    assert answers("some") == [0, 1]


def test_rows_need_the_joined_column_that_the_dataset_was_chosen_by():
    build(made("all", range(3)), "good", join=scores("all", "bound_id"), where="score>0")
    source = written("more.jsonl", [0, 7])
    with pytest.raises(DatasetError, match=r"chosen by the column score.*--join"):
        build(source, "good", append=True, **ROWS)
    build(source, "more", **ROWS)
    build(source, "good", append=True, join=scores("more", "bound_id"), **ROWS)
    assert column("good", "score") == {1: 1, 2: 2, 7: 7}


def test_rows_and_datasets_can_be_appended_to_a_merge(merged):
    assert main(["X", "Y", "XY", "--append"]) == 0
    build(written("Y-rows/more.jsonl", [24]).parent, "XY", append=True, **ROWS)
    build("Y-rows", "Y", append=True, **ROWS)
    build(written("X-rows/later.jsonl", [13]).parent, "X", append=True, **ROWS)
    build(["X", "Y", made("Z", range(30, 35))], "XY", append=True)
    assert answers("XY") == [*range(10, 14), *range(20, 25), *range(30, 35)]
    assert records("XY").items() >= merged.items()


def test_a_mended_source_does_not_bring_back_what_was_taken_down():
    made("all", range(4))
    build("all", "chosen", exclude=[by_number("all")[2].bound_id], where="level>0")
    written("all-rows/train.jsonl", [5, 2, 0, 1, 3])
    build("all-rows", "mended", reuse="chosen")
    assert answers("mended") == [1, 3, 5]
    build("all-rows", "with-model", reuse="mended", **ROWS)
    assert answers("with-model") == [1, 3, 5]
    build("all-rows", "unfiltered", reuse="mended", drop_filters=True)
    assert answers("unfiltered") == [0, 1, 3, 5]
    build("all-rows", "mended", verify=True)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_take_down_outlasts_a_new_column_and_a_renamed_image(as_dataset):
    def source(file, numbers, stem, **more):
        rows = [{"question": "Q", "answer": f"A{n}", "image": f"{stem}{n}.png"} for n in numbers]
        for number in numbers:
            Path(f"{stem}{number}.png").write_bytes(picture(32, 32, number))
        return jsonl(Path(file), [row | more for row in rows])

    build(source("rows.jsonl", range(3), "old"), "all", "builtin")
    build("all", "chosen", exclude=[by_number("all")[1].bound_id])
    build(source("rows.jsonl", range(3), "new", licence="CC0"), "mended", reuse="chosen")
    assert answers("mended") == [0, 2]
    more = source("more.jsonl", [1, 3], "copy")
    if as_dataset:
        build(more, more := "more", "builtin")
    build(more, "mended", append=True)
    assert answers("mended") == [0, 2, 3]


@pytest.mark.parametrize("group_by", [None, "id"])
def test_excluding_a_duplicate_does_not_take_down_the_twin_that_stays(group_by):
    rows = [{"question": "Q", "answer": "A1", "id": name} for name in "ab"]
    build(source := jsonl(Path("rows.jsonl"), rows), "all", "builtin", group_by=group_by)
    build("all", "chosen", exclude=Dataset("all").bound_ids[1:])
    build(source, "mended", reuse="chosen")
    assert [sample.source["id"] for sample in Dataset("mended")] == ["a"]


@pytest.mark.parametrize(("flag", "left"), [("exclude", [2, 3]), ("subset", [1]), ("rows", [2, 3])])
def test_a_list_of_places_never_hits_the_row_that_has_moved_there(flag, left):
    listed = [by_number(made("old", range(4)))[1].sample_id]
    if flag == "rows":
        task = {"name": "default", "selected_rows": [{"file": "train.jsonl", "row": 1}]}
        flag, listed = "exclude", {"format": "zebra_cot_raw_parquet_subset_v1", "configs": [task]}
    Path("list.json").write_text(json.dumps(listed))
    made("new", range(1, 4))
    with pytest.raises(DatasetError, match=r"Dataset\(OLD, split=None, subset=LIST\).bound_ids"):
        build("new", "chosen", **{flag: "list.json"})
    build("new", "chosen", **{flag: Dataset("old", split=None, subset="list.json").bound_ids})
    assert answers("chosen") == left


def test_a_plain_id_that_is_not_a_place_is_taken():
    def with_own_id(row):
        turns = [Turn("user", [row["question"]]), Turn("assistant", [row["answer"]])]
        return Trajectory(turns, sample_id=row["question"])

    build(written("rows.jsonl", range(3)), "own", "builtin", format=with_own_id)
    build("own", "fewer", exclude=["Q1"])
    build([{"question": "Q", "answer": f"A{n}"} for n in range(3)], "listed", "builtin")
    build("listed", "less", exclude=Dataset("listed").sample_ids[1:2])
    assert answers("fewer") == answers("less") == [0, 2]


def test_a_take_down_holds_for_another_datasets_copy():
    build(made("all", range(3)), "clean", exclude=[by_number("all")[1].bound_id])
    # Another column gives the copy another row, and only its turns are the same.
    rows = [{"question": f"Q{n}", "answer": f"A{n}", "level": 7} for n in (1, 9)]
    build(jsonl(Path("other.jsonl"), rows), "other", **ROWS)
    for name, parts in (("after", ["clean", "other"]), ("before", ["other", "clean"])):
        assert build(parts, name).left_out == {"--exclude": 1}
        assert answers(name) == [0, 2, 9]
    build(["clean", "other"], made("third", [5, 6, 7]), append=True, new_ids=True)
    assert answers("third") == [0, 2, 5, 6, 7, 9]
    with pytest.raises(DatasetError, match="has excluded what the dataset holds") as refusal:
        build("clean", "other", append=True)
    assert main(str(refusal.value).rpartition("wds-build ")[2].split()) == 0
    assert answers("NEW") == [0, 2, 9]


def test_a_merge_keeps_the_twin_that_a_list_has_spared():
    build(made("all", [1, 1, 2]), "once", exclude=Dataset("all").bound_ids[1:2])
    build(["once", "once"], "twice", new_ids=True)
    assert answers("twice") == [1, 1, 2, 2]


def test_reuse_keeps_the_copy_that_a_list_has_spared():
    written("all-rows/test.jsonl", [3])
    samples = Dataset(made("all", [0, 1, 1, 3]))
    build("all", "once", exclude=[samples[2].bound_id, samples[3].bound_id])
    build("all-rows", "same", reuse="once")
    assert records("same") == records("once")
    build(written("all-rows/train.jsonl", [3, 1, 1, 1]).parent, "moved", reuse="same")
    build(written("more.jsonl", [1, 5]), "moved", append=True)
    assert answers("moved") == [1, 3, 5] and by_number("moved")[3].split == "test"


@pytest.fixture
def chats():
    build(pictured("whole", [([], f"Q{n}", "More") for n in range(2)]), "each", loss_on="each")


@pytest.mark.parametrize(("dataset", "number"), [("whole", 0), ("each", 0), ("each", 1)])
def test_a_take_down_takes_every_answer_of_its_chat(chats, dataset, number):
    report = build("each", "clean", exclude=[Dataset(dataset)[number].bound_id])
    assert answers("clean") == [1, 1] and report.left_out == {"--exclude": 2}
    build("whole.parquet", "again", reuse="clean")
    assert Dataset("again").bound_ids == Dataset("clean").bound_ids


def test_a_merge_with_dedupe_is_told_why_that_is_not_enough(chats):
    with pytest.raises(DatasetError, match=r"Add --new-ids.* only those with equal turns and loss"):
        build(["whole", "each"], "both", loss_on="each", dedupe=True)


@pytest.mark.parametrize("was_prompts", [False, True])
def test_a_take_down_holds_between_chats_and_their_prompts(was_prompts):
    def source(seeds, **more):
        row = {"question": "Q", "answer": "<think>Hm.</think>A1"} | more
        return write_parquet(Path("rows.parquet"), [row | {"image": saved(n, 1)} for n in seeds])

    build(source(range(3)), "all", "builtin", prompts_only=was_prompts)
    build("all", "clean", exclude=[Dataset("all")[1].bound_id])
    build(source([1, 2], score=1), "new", "builtin", reuse="clean", prompts_only=not was_prompts)
    (left,) = Dataset("new")
    assert left.source["row"] == 1 and (left.kind == "prompt") != was_prompts


@pytest.mark.parametrize("name", ["clean", "rewritten"])
def test_what_version_2_has_excluded_does_not_come_back(name, monkeypatch):
    gone = [by_number(made("all", range(3)))[1].bound_id]
    with monkeypatch.context() as release:
        release.setattr("wds_build.rewrite.datasets.Lineage.write", lambda *_: ())
        build("all", "clean", exclude=gone)
        build("clean", "rewritten")
        build("all", "whole")
    build(rows := written("more.jsonl", [1, 8]), "more", **ROWS)
    build(name, "later")
    for source, out, flags in (
        (rows, name, {"append": True}),
        (rows, "later", {"append": True}),
        ("more", name, {"append": True}),
        ([name, "more"], "merged", {}),
        ("more", "lent", {"reuse": name}),
    ):
        with pytest.raises(DatasetError, match=r"could come back.*--exclude.*--drop-filters"):
            build(source, out, **flags)
    assert build("all-rows", name, append=True).samples == 2
    build(written("other.jsonl", [9]), name, append=True, drop_filters=True)
    build(rows, "whole", append=True)
    assert (answers(name), answers("whole")) == ([0, 2, 9], [0, 1, 1, 2, 8])


def test_a_list_of_take_downs_may_grow():
    ids = Dataset(made("all", range(4))).bound_ids
    build("all", "first", exclude=ids[:1])
    build("first", "same", exclude=ids[:1])
    build("first", "second", exclude=ids[:2])
    assert (answers("same"), answers("second")) == ([1, 2, 3], [2, 3])


def test_the_samples_of_a_lost_shard_can_be_excluded():
    made("all", range(2), shard_size=1)
    ids = Dataset("all").bound_ids
    for shard in Path("all").rglob("*.tar"):
        if b"A0" in shard.read_bytes():
            shard.unlink()
    build("all", "rest", exclude=ids[:1])
    assert answers("rest") == [1]


def test_reuse_does_not_undo_a_subset_unless_told_to():
    build(made("all", range(4)), "some", subset=Dataset("all").bound_ids[:2])
    build("some", "later", system_prompt="Hi.")
    with pytest.raises(DatasetError, match=r"chosen by --subset.*Add --drop-filters"):
        build("all-rows", "new", reuse="later")
    build("all-rows", "new", reuse="later", drop_filters=True)
    assert answers("new") == [0, 1, 2, 3]


def test_reuse_says_how_to_add_the_rows_that_lie_elsewhere(capsys):
    build(written("more.jsonl", [7]), made("old", range(2), system_prompt="Hi."), append=True)
    build("old-rows", "new", reuse="old")
    offered = capsys.readouterr().err.rpartition("wds-build ")[2]
    assert main(offered.replace("OTHER", "more.jsonl").split()) == 0
    assert records("new") == records("old")


def test_an_append_with_no_model_takes_the_flags_but_not_the_earlier_files_split():
    made("old", [1], split="test", system_prompt="Hi.")
    build(written("more.jsonl", [2]), "old", append=True)
    added = by_number("old")[2]
    assert (added.split, added.columns, added.parts[0].text) == ("train", {"level": 2}, "Hi.")


def unnamed_row(row):
    return Trajectory([Turn("user", [row["question"]]), Turn("assistant", [row["answer"]])])


@pytest.mark.parametrize("numbers", [[9, 0, 1, 2], [2, 1, 0], [1, 2]], ids=str)
def test_scores_by_plain_ids_never_land_on_the_rows_that_took_their_places(numbers):
    file = scores(made("old", range(3)), "sample_id")
    made("new", numbers)
    sources = [("new", {}), ("new-rows", ROWS), ("new-rows", ROWS | {"task_column": "level"})]
    for source, flags in [*sources, ("new-rows", ROWS | {"format": unnamed_row})]:
        with pytest.raises(DatasetError, match=r"by their places.*column bound_id"):
            build(source, "wrong", join=file, **flags)
    old, rows = Dataset("old", split=None), pq.read_table(file).to_pylist()
    table(file, [row | {"bound_id": old[row["sample_id"]].bound_id} for row in rows])
    for number, (source, flags) in enumerate(sources[:2]):
        build(source, f"right{number}", join=file, **flags)
        assert column(f"right{number}", "score") == {n: n if n < 3 else None for n in numbers}


def test_plain_ids_that_cannot_go_stale_are_joined():
    def named_row(row):
        return replace(unnamed_row(row), sample_id=row["question"])

    file = table("named.parquet", [{"sample_id": f"Q{n}", "score": n} for n in range(3)])
    build(made("named", [2, 0, 1], format=named_row), "rewritten", join=file)
    made("direct", [1, 2, 0], format=named_row, join=file)
    rows = [{"question": f"Q{n}", "answer": f"A{n}"} for n in range(3)]
    build(rows, "memory", "builtin")
    build(rows, "again", "builtin", join=scores("memory", "sample_id"))
    build("memory", "copy", join=scores("memory", "sample_id"))
    for name in ("rewritten", "direct", "again", "copy"):
        assert column(name, "score") == {0: 0, 1: 1, 2: 2}


def test_a_build_that_began_with_plain_ids_is_still_rerun_and_repaired(monkeypatch):
    file = scores(made("old", range(3)), "sample_id")
    with monkeypatch.context() as as_in_0_2:
        as_in_0_2.setattr(JoinedFile, "refuse_plain_ids", lambda _: None)
        made("scored", range(3), join=file)
    made("scored", range(3), join=file)
    cut_short("scored")
    made("scored", range(3), join=file, repair=True)
    assert column("scored", "score") == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_dry_run_of_an_append_counts_what_the_append_adds(as_dataset):
    build(made("all", range(3)), "chosen", where="level>0", dedupe=True)
    source = written("all-rows/more.jsonl", [2, 10, 3, 4]).parent
    if as_dataset:
        build(source, source := "all", append=True)
    report = build(source, "chosen", append=True, dry_run=True)
    assert (report.samples, report.left_out) == (2, {"--where": 1, "--dedupe": 1})
    assert answers("chosen") == [1, 2]
    assert build(source, "chosen", append=True).samples == 4
    assert build(source, "chosen", append=True, dry_run=True).samples == 0


def test_a_lost_shard_of_a_merge_is_repaired_as_the_refusal_says(merged, capsys):
    cut_short("XY")
    assert main(["X-rows", "XY", "--repair"]) == 1
    offered = capsys.readouterr().err.rpartition("wds-build ")[2]
    assert main(offered.replace("DATASET...", "X Y").split()) == 0
    assert records("XY") == merged


def test_each_part_of_a_merge_can_be_verified(merged, capsys):
    build(written("other.jsonl", [30]), "Z", **ROWS)
    build(["XY", "Z"], "all")
    for source, count in (("X-rows", 3), ("Y-rows", 4), ("other.jsonl", 1)):
        build(source, "all", verify=True)
        assert f"verified: {count} samples came from" in capsys.readouterr().out
    written("X-rows/train.jsonl", [10, 11, 19])
    for source in ("X-rows", written("unknown.jsonl", [30])):
        with pytest.raises(DatasetError):
            build(source, "all", verify=True)


@pytest.mark.parametrize("flags", [{}, {"max_long_edge": 32, "group_by": "book"}])
def test_decontamination_finds_what_leaks_and_nothing_else(flags):
    riddle = "Which of the two ladders reaches the red roof?"
    stock = "Please describe this image in as much detail as you can."
    held = [([1, 2], "Compare."), ([3], "Describe the image."), ([], "What is 6 * 7?")]
    held += [([4], riddle), ([5], stock), ([], "Name a bird.", "Why?", "And who wrote Emma?")]
    leaks = [([10, 1], "Q"), ([2], "Q"), ([3], "Q"), ([], "Hello.", "what is  6 * 7?")]
    leaks += [([11], "Look.", riddle), ([], "And who wrote Emma?")]
    sound = [([12], "Describe the image."), ([], "Is it late?", "Why?")]
    sound += [([seed], stock) for seed in (13, 14, 15)]
    old = pictured("old", sound + leaks, loss_on="all")
    build(old, "new", decontaminate=pictured("bench", held, **flags))
    assert answers("new") == list(range(len(sound)))


def test_the_samples_of_one_row_are_told_apart():
    chats = [([], f"First {n}", "Second") for n in range(3)]
    old = pictured("old", chats, loss_on="each")
    new = pictured("new", chats[1:], loss_on="each")
    samples = list(Dataset(old))
    rows = [{"bound_id": each.bound_id, "length": len(each)} for each in samples]
    build(old, "same", join=table("lengths.parquet", rows))
    assert [each.columns["length"] for each in Dataset("same")] == [*map(len, samples)]
    listed = {"name": "default", "selected_rows": [{"file": "new.parquet", "row": 1}]}
    subset = {"format": "zebra_cot_raw_parquet_subset_v1", "configs": [listed]}
    Path("rows.json").write_text(json.dumps(subset))
    assert [each.source["row"] for each in Dataset(new, subset="rows.json")] == [1, 1]
