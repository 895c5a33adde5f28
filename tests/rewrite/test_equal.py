"""A rewrite equals a fresh build with the same flags, in every stored field."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.builder.encoders import NAME
from tests.builder.running import contents, manifest, start, succeed
from tests.encoders.tiny import write_emu3
from tests.format.test_stored import STORED
from tests.making import cell, picture, thinkmorph_row, write_parquet
from tests.models.families import write_checkpoint
from tests.rewrite.conftest import JINJA, OLD, jsonl, records
from tests.templates.chats import STOCK, TOOLS, assistant, call, result, user
from wds_build import Codes, Trajectory, Turn, build
from wds_load import Dataset
from wds_load.errors import DatasetError, UsageError
from wds_load.inspect.cli import main as inspect


def compare(rows, folder, first, then, model="builtin"):
    """Build with `first`, rewrite with `then`, and compare with a build that had both."""
    build(rows, folder / "old", model, **first)
    report = build(folder / "old", folder / "new", **then)
    build(rows, folder / "fresh", **{"model": model} | first | then)
    assert records(folder / "new") == records(folder / "fresh")
    return report


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"test_fraction": 0.4, "split_seed": 5, "task": "All"},
        {"system_prompt": "New.", "template": "raw", "validation_fraction": 0.5, "split_seed": 3},
        {"system_prompt": "", "template": "plain", "test_fraction": 0.3, "shard_size": "1MB"},
        {"template": "FILE", "scaffold": "draw {rows}", "answer_wrapper": "[{answer}]"},
        {"split": "train", "separator": "\n", "task": "All", "allow_token": "<|im_end|>"},
        {"max_sequence_length": 180, "overflow": "truncate", "on_error": "skip"},
        {
            "image_start": "<a>",
            "row_end": "<b>",
            "image_end_loss": True,
            "add_control_tokens": True,
        },
    ],
    ids=lambda flags: "-".join(flags) or "nothing",
)
def test_every_kind_of_sample(flags, rows, old, tmp_path):
    if flags.get("template") == "FILE":
        (tmp_path / "t.jinja").write_text(JINJA)
        flags = flags | {"template": tmp_path / "t.jinja"}
    before = contents(old)
    report = build(old, tmp_path / "new", **flags)
    build(rows, tmp_path / "fresh", "builtin", **OLD | flags)
    assert records(tmp_path / "new") == records(tmp_path / "fresh")
    assert (records(tmp_path / "new") == records(old)) == (not flags)
    assert len({sample.kind for sample in Dataset(tmp_path / "new", split=None)}) == 7
    assert report.samples + sum(report.rejects.values()) == len(Dataset(old, split=None))
    ours, theirs = manifest(tmp_path / "new"), manifest(tmp_path / "fresh")
    for key in ("tokenizer", "vision", "layout", "chat_template", "model"):
        assert ours[key] == theirs[key]
    assert theirs["settings"].items() <= ours["settings"].items()
    assert contents(old) == before and inspect(["verify", str(tmp_path / "new")]) == 0


def test_a_dataset_of_the_released_format(tmp_path):
    flags = {"system_prompt": "New.", "template": "raw", "test_fraction": 0.3, "split_seed": 1}
    build(STORED / "v1/dataset", tmp_path / "new", **flags)
    first = {"max_long_edge": 64, "keep_images": True, "validation_fraction": 0.25}
    # The release trimmed every text, so the dataset no longer has the space that ends these.
    rows = shutil.copytree(STORED / "v1/rows", tmp_path / "rows")
    books = pq.read_table(rows / "Books/train.parquet").to_pylist()
    write_parquet(rows / "Books/train.parquet", [{"text": row["text"].strip()} for row in books])
    build(rows, tmp_path / "fresh", "builtin", on_error="skip", **first, **flags)
    wanted, stored = records(tmp_path / "fresh"), records(STORED / "v1/dataset")
    for name, record in wanted.items():
        record |= {"row_hash": stored[name]["row_hash"]} if record["task"] == "Books" else {}
        # The release kept no hashes of its images.
        record |= {"image_hashes": b"", "code_keys": b""}
    assert records(tmp_path / "new") == wanted


@pytest.mark.slow
def test_with_the_model_deleted(shared, checkpoint, tmp_path):
    """The model's own template, which the first build did not use, comes from the dataset."""
    rows, model = tmp_path / "rows.parquet", shutil.copytree(checkpoint, tmp_path / "checkpoint")
    write_parquet(rows, [thinkmorph_row(number) for number in range(6)])
    flags = {"system_prompt": "New.", "template": "model", "validation_fraction": 0.5}
    build(rows, tmp_path / "old", model)
    build(rows, tmp_path / "fresh", model, **flags)
    shutil.rmtree(model)
    rows.unlink()
    build(tmp_path / "old", tmp_path / "new", **flags)
    assert records(tmp_path / "new") == records(tmp_path / "fresh") != records(tmp_path / "old")
    assert len(Dataset([tmp_path / "new", tmp_path / "fresh"], split=None)) == 12


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    write_checkpoint("qwen3_vl", folder)
    return folder


@pytest.mark.slow
def test_another_tokenizer_keeps_the_codes(rows, qwen, tmp_path):
    first = {"encoder": NAME, "device": "cpu", "code_offset": 300}
    build(rows, tmp_path / "old", "builtin", **first)
    with pytest.raises(UsageError, match="--code-offset was 300, for another tokenizer"):
        build(tmp_path / "old", tmp_path / "new", qwen, add_control_tokens=True)
    flags = {"model": qwen, "add_control_tokens": True, "code_offset": 500}
    build(tmp_path / "old", tmp_path / "new", **flags)
    build(rows, tmp_path / "fresh", **first | flags)
    assert records(tmp_path / "new") == records(tmp_path / "fresh")


@pytest.mark.slow
def test_pixels_and_videos_under_a_models_own_template(rows, qwen, tmp_path):
    first = {"on_error": "skip", "add_control_tokens": True, "fps": 2}
    compare(rows, tmp_path / "a", first, {"system_prompt": "New."}, qwen)
    compare(rows, tmp_path / "b", first | {"template": "chatml"}, {"template": "model"}, qwen)
    assert "video" in {sample.kind for sample in Dataset(tmp_path / "b/new", split=None)}


@pytest.mark.slow
def test_emu3s_own_layout_stays(tmp_path):
    (tmp_path / "emu3").mkdir()
    write_emu3(tmp_path / "emu3")
    row = {"question": "What is it?", "image": cell(picture(48, 32)), "answer": "A blur."}
    rows = write_parquet(tmp_path / "rows.parquet", [row])
    compare(rows, tmp_path, {}, {"template": "plain", "system_prompt": "S"}, tmp_path / "emu3")


class Floats:
    position_pixels, code_type, code_shape, version, load = 8, "bfloat16", (2,), "1", None


def test_floats_stay(tmp_path):
    values = np.array([[0.5, -3.0], [2.0**100, 0.0]])
    turns = [Turn("user", ["Draw."]), Turn("assistant", [Codes(values, 1, 2)])]
    first = {"encoder": Floats, "device": "cpu", "format": lambda row: Trajectory(turns)}
    compare([{"n": 0}], tmp_path, first, {"template": "raw"})
    assert np.array_equal(Dataset(tmp_path / "new", split=None)[0].visual_codes, values)
    with pytest.raises(UsageError, match="--code-type would need other codes"):
        build(tmp_path / "old", tmp_path / "other", code_type="float16")


def test_a_lost_shard_of_a_rewrite_is_repaired(old, tmp_path):
    build(old, tmp_path / "new", template="raw")
    whole = contents(tmp_path / "new")
    max((tmp_path / "new").rglob("*.tar")).unlink()
    build(old, tmp_path / "new", template="raw", repair=True)
    assert contents(tmp_path / "new") == whole


def test_tools_and_thoughts_that_a_template_dropped(tmp_path):
    thought = assistant("One.", reasoning_content="First.")
    asked = assistant("", tool_calls=[call("Oslo")])
    chat = [user("Rain?"), thought, user("Oslo?"), asked, result("Yes."), assistant("Yes.")]
    rows = jsonl(tmp_path / "rows.jsonl", [{"messages": chat, "tools": TOOLS}])
    first = {"template": STOCK["qwen3"], "template_option": {"enable_thinking": False}}
    compare(rows, tmp_path, first, {"system_prompt": "New."})
    assert "First." in Dataset(tmp_path / "new", split=None)[0].record["texts"]
    assert manifest(tmp_path / "new")["chat_template"]["variables"]["enable_thinking"] is False


@pytest.mark.parametrize("first", [True, False])
def test_prompts_keep_their_answers(first, rows, tmp_path):
    source = rows / "Chats"
    compare(source, tmp_path, {"prompts_only": first}, {"prompts_only": True, "template": "raw"})
    assert "learnt" in [sample.answer for sample in Dataset(tmp_path / "new", split=None)]


@pytest.mark.parametrize("limit", (37, 43, 50, 65, 67, 72, 79, 80, 100))
def test_a_truncated_sample_gains_no_end_token(limit, tmp_path):
    images = dict.fromkeys(("problem_image_0", "reasoning_image_0"), cell(picture(64, 32)))
    row = thinkmorph_row(0, question="Q", resoning_thought_0="look", answer="said " * 9, **images)
    rows = write_parquet(tmp_path / "rows.parquet", [row])
    first = {"max_sequence_length": limit, "overflow": "truncate"}
    build(rows, tmp_path / "old", "builtin", **first)
    report = build(tmp_path / "old", tmp_path / "new", max_sequence_length=999)
    assert records(tmp_path / "new") == records(tmp_path / "old")
    assert report.notices == {"samples that an earlier build cut short": 1}
    compare(rows, tmp_path / "longer", first, {"system_prompt": "S"})


@pytest.mark.slow
def test_kept_images_are_encoded_again(rows, tmp_path):
    first = {"keep_images": True}
    compare(rows, tmp_path / "a", first, {"max_long_edge": 64})
    compare(rows, tmp_path / "b", first, {"encoder": NAME, "device": "cpu"})
    compare(rows, tmp_path / "c", {"vision": "pixels"}, {"encoder": "builtin", "vision": "codes"})
    with pytest.raises(UsageError, match=r"--crop needs the images of .* name the --model"):
        build(tmp_path / "b/new", tmp_path / "d", crop=64)


def test_a_lower_limit_shrinks_kept_images_and_else_is_a_bad_row(tmp_path):
    rows = write_parquet(
        tmp_path / "r.parquet", [thinkmorph_row(0, problem_image_0=cell(picture(640, 640)))]
    )
    compare(rows, tmp_path, {"keep_images": True}, {"max_sequence_length": 500})
    assert Dataset(tmp_path / "new", split=None)[0].long_edge_cap < 640
    build(rows, tmp_path / "bare", "builtin")
    with pytest.raises(DatasetError, match=r"r.parquet, row 0: .* Codes cannot be made smaller"):
        build(tmp_path / "bare", tmp_path / "short", max_sequence_length=500)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_long_edge": 64}, "--max-long-edge would need other codes"),
        ({"crop": 64}, "--crop would need other codes"),
        ({"canvas": 64}, "--canvas would need other codes"),
        ({"encoder": NAME}, "--encoder .* would need other codes"),
        ({"vision": "pixels"}, "--vision would need other codes"),
        ({"keep_images": True}, "--keep-images would need the images"),
        ({"frames": 2}, "--frames says how rows are read"),
        ({"keep_column": "task"}, "--keep-column says how rows are read"),
        ({"verify": True}, "--verify takes the rows"),
    ],
)
def test_a_flag_that_needs_the_rows_is_refused_by_name(flags, message, old, tmp_path):
    with pytest.raises(UsageError, match=message):
        build(old, tmp_path / "new", **flags)
    assert not (tmp_path / "new").exists()


def test_a_model_with_other_codes_is_refused(old, checkpoint, tmp_path):
    with pytest.raises(UsageError, match=r"--model .* other codes.* add --encoder stored"):
        build(old, tmp_path / "new", checkpoint)


def test_the_old_dataset_is_never_out(old, tmp_path):
    (tmp_path / "link").symlink_to(old)
    for out in (old, old / "inside", tmp_path / "link"):
        with pytest.raises(UsageError, match="never changes"):
            build(old, out)


def test_a_damaged_shard_stops_it(old, tmp_path):
    copy = shutil.copytree(old, tmp_path / "old")
    shard = max(copy.rglob("*.tar"))
    data = bytearray(shard.read_bytes())
    data[700] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DatasetError, match="damaged"):
        build(copy, tmp_path / "new", on_error="skip")
    assert not (tmp_path / "new/dataset.json").exists()


def test_it_resumes_in_parts_and_refuses_other_flags(old, tmp_path):
    flags = {"system_prompt": "New.", "dedupe": True, "where": "difficulty<4"}
    build(old, tmp_path / "whole", **flags)
    assert not build(old, tmp_path / "parts", part=(1, 3), **flags).finished
    with pytest.raises(DatasetError, match="is an unfinished build"):
        build(tmp_path / "parts", tmp_path / "other")
    with pytest.raises(DatasetError, match="--where was"):
        build(old, tmp_path / "parts", **flags | {"where": "difficulty<3"})
    moved = shutil.copytree(old, tmp_path / "moved")
    assert build(moved, tmp_path / "parts", **flags).finished
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    (tmp_path / "parts/timings.json").unlink()
    assert "already finished" in str(build(old, tmp_path / "parts", **flags))


@pytest.mark.slow
def test_several_processes_and_s3(old, s3, tmp_path):
    flags = "--template", "raw", "--dedupe"
    succeed(start(["-m", "wds_build", str(old), f"{s3}/a", *flags, "--device", "cpu,cpu"]))
    build(f"{s3}/a", tmp_path / "back", template="chatml")
    assert records(tmp_path / "back") == records(old)


def test_rows_can_be_appended_to_a_rewrite_and_verified(rows, old, tmp_path):
    build(old, tmp_path / "new", system_prompt="New.")
    assert build(rows, tmp_path / "new", verify=True).samples == len(Dataset(old, split=None))
    more = jsonl(tmp_path / "more.jsonl", [{"question": "Q", "answer": "A", "difficulty": 1}])
    flags = OLD | {"system_prompt": "New."}
    assert build(more, tmp_path / "new", "builtin", append=True, **flags).samples > len(
        Dataset(old, split=None)
    )
    edited = shutil.copytree(rows, tmp_path / "rows")
    jsonl(edited / "Books/a.jsonl", [{"text": "other"}] * 3)
    shutil.copy(more, edited)
    with pytest.raises(DatasetError, match="its content is not what its sample was built from"):
        build(edited, tmp_path / "new", verify=True)
