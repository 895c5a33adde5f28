"""Resuming, reusing, appending to and repairing what earlier releases built."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.builder import running
from tests.builder.test_reuse import (  # noqa: F401 (fixtures)
    FAKE,
    assert_equals_a_new_build,
    chat,
    draw,
    meter,
    offered,
    source,
)
from tests.format.freeze import FLAGS, contents, shard_names
from tests.format.test_stored import STORED, expected, versions
from tests.making import build, run_build
from tests.sources.reading import write_jsonl
from wds_build import encoders
from wds_build.cli import main
from wds_build.config import BuildConfig
from wds_build.media.cells import NamedFiles
from wds_load import Dataset
from wds_load.index.build_files import read_partial_sidecar, read_progress
from wds_load.inspect.cli import main as inspect
from wds_load.storage import open_store
from wds_load.storage.local import LocalStore

# ruff: noqa: F811


@pytest.fixture
def encoded(monkeypatch):
    """Counts, in `call_count`, the images that the built-in encoder is given."""
    counter = mock.Mock(wraps=encoders.encode_cells)
    monkeypatch.setattr(encoders, "encode_cells", counter)
    return counter


def build_as_released(source, out, *flags):
    """A build that stores what version 0.2 did: no hash of an image or of a named file."""
    layout = BuildConfig.layout.func
    with (
        mock.patch.object(BuildConfig, "layout", property(lambda c: replace(layout(c), version=2))),
        mock.patch("wds_build.rewrite.datasets.LAYOUT_VERSION", 2),
        mock.patch("wds_build.pipeline.sample_builder.with_hashes", lambda sample, **_: sample),
        mock.patch("wds_build.rows.source.NamedFiles", lambda: nullcontext(NamedFiles())),
    ):
        return build(source, out, *flags)


def images_done(out):
    shards = read_progress(open_store(out)).partial_shards
    return sum(read_partial_sidecar(open_store(out), s).column("images").sum() for s in shards)


@pytest.mark.parametrize("folder", ["v1", "v2"])
def test_a_resumed_build_encodes_nothing_twice(folder, tmp_path, encoded):
    new = build(STORED / folder / "rows", tmp_path / "new", *FLAGS)
    in_all = encoded.call_count
    out = shutil.copytree(STORED / folder / "unfinished", tmp_path / "out")
    done = images_done(out)
    encoded.reset_mock()
    build(STORED / folder / "rows", out, *FLAGS)
    assert done > 0 and encoded.call_count <= max(0, in_all - done)
    assert running.contents(out) == running.contents(new)


@pytest.mark.slow
def test_a_kill_while_old_units_are_made_again_loses_nothing(tmp_path, encoded):
    rows, unfinished = STORED / "v2/rows", STORED / "v2/unfinished"
    wanted = running.contents(build(rows, tmp_path / "new", *FLAGS))
    encoded.reset_mock()
    build(rows, shutil.copytree(unfinished, tmp_path / "whole"), *FLAGS)
    left = encoded.call_count

    def killing(method, changes):
        def change(*arguments):
            if next(changes) <= 0:
                raise KeyboardInterrupt
            return method(*arguments)

        return change

    for allowed in range(0, 1000, 3):
        out = shutil.copytree(unfinished, tmp_path / str(allowed))
        changes = iter(range(allowed, -1000, -1))
        names = ("write", "compare_and_swap", "delete")
        stops = {name: killing(getattr(LocalStore, name), changes) for name in names}
        with mock.patch.multiple(LocalStore, **stops):
            if run_build(rows, out, *FLAGS) == 0:
                break
        encoded.reset_mock()
        assert running.contents(build(rows, out, *FLAGS)) == wanted
        assert encoded.call_count <= left
    assert 12 < allowed < 999


@pytest.mark.parametrize(
    ("flags", "message"),
    [(FLAGS[:-2], "--validation-fraction was"), ((*FLAGS, "--crop", 32), "--crop was")],
)
def test_other_flags_do_not_replace_an_old_build(tmp_path, capsys, flags, message):
    out = shutil.copytree(STORED / "v2/unfinished", tmp_path / "out")
    before = running.contents(out)
    assert run_build(STORED / "v2/rows", out, *flags) == 1
    assert message in capsys.readouterr().err and running.contents(out) == before


def test_a_resumed_build_gains_files_and_takes_the_codes_of_named_images(source, tmp_path, meter):
    write_jsonl(source / "second.jsonl", [chat(draw(source, "12.png", 12))] * 6)
    out = build_as_released(source, tmp_path / "out", *FAKE, "--part", "0/2")
    assert meter.lap() == (1, 12)
    write_jsonl(source / "more.jsonl", [chat()])
    draw(source, "0.png", 99)
    build(source, out, *FAKE)
    # The row whose first image was replaced, and the unit that was left.
    assert meter.lap() == (1, 2 + 6)
    assert_equals_a_new_build(source, out, *FAKE)


def test_a_row_that_now_gives_several_samples_encodes_nothing_twice(source, tmp_path, meter):
    turns = chat("0.png", "1.png")["messages"] + chat("2.png")["messages"]
    write_jsonl(source / "rows.jsonl", [{"messages": turns, "images": ["0.png", "1.png", "2.png"]}])
    write_jsonl(source / "second.jsonl", [chat()])
    out = build_as_released(source, tmp_path / "out", *FAKE, "--part", "0/2")
    assert meter.lap() == (1, 3)
    build(source, out, *FAKE, "--loss-on", "each")
    assert meter.lap() == (0, 0) and len(Dataset(out)) == 3
    assert_equals_a_new_build(source, out, *FAKE, "--loss-on", "each")


@versions
def test_a_dataset_lends_the_images_that_its_rows_held(version, tmp_path, encoded):
    rows = shutil.copytree(STORED / version / "rows", tmp_path / "rows")
    (rows / "Mazes").rename(rows / "Moved")
    old = STORED / version / "dataset"
    assert main([str(rows), str(tmp_path / "out"), f"--reuse={old}", "--on-error=skip"]) == 0
    assert encoded.call_count == 0
    assert_equals_a_new_build(rows, tmp_path / "out", *FLAGS)


@pytest.mark.parametrize("change", [(), ("--crop", 32), ("--max-long-edge", 32)])
def test_of_named_files_only_a_rows_first_is_known(source, tmp_path, meter, change):
    old = build_as_released(source, tmp_path / "old", *FAKE)
    draw(source, "0.png", 98)
    draw(source, "3.png", 99)
    meter.lap()
    out = build(source, tmp_path / "out", *FAKE, *change, "--reuse", old)
    assert meter.lap() == (1, 12 if change else 6 + 1)
    assert_equals_a_new_build(source, out, *FAKE, *change)


def test_an_image_that_is_now_decoded_otherwise_is_encoded_again(tmp_path, meter):
    source = tmp_path / "source"
    write_jsonl(
        source / "rows.jsonl", [chat(name) for name in ("scan.png", "white.png", "red.png")]
    )
    ramp = np.tile(np.arange(64), (64, 1))
    Image.fromarray((ramp * 64).astype(np.uint16)).save(source / "scan.png")
    for colour in ("white", "red"):
        drawing = Image.new("RGBA", (64, 64), colour)
        drawing.putalpha(Image.fromarray((ramp * 4).astype(np.uint8)))
        drawing.save(source / f"{colour}.png")
    old = build_as_released(source, tmp_path / "old", *FAKE)
    meter.lap()
    build(source, tmp_path / "out", *FAKE, "--reuse", old)
    assert meter.lap() == (1, 2)


def test_verify_sees_that_a_rows_first_image_was_replaced(source, tmp_path, capsys):
    old = build_as_released(source, tmp_path / "old")
    assert main([str(source), str(old), "--verify"]) == 0
    assert "not verified: named files after a row's first" in capsys.readouterr().out
    draw(source, "4.png", 99)
    assert main([str(source), str(old), "--verify"]) == 1
    assert "with 1 faults. The first: rows.jsonl, row 2" in capsys.readouterr().err


def test_an_append_says_that_the_old_samples_stay_and_both_kinds_are_repaired(
    source, tmp_path, capsys
):
    out = build_as_released(source, tmp_path / "out")
    old_shards = shard_names(out)
    write_jsonl(source / "more.jsonl", [chat(draw(source, "12.png", 12))])
    build(source, out, "--append")
    assert "its samples stay as they are" in capsys.readouterr().err
    assert shard_names(out)[:-1] == old_shards
    assert running.manifest(out)["layout"]["version"] == 2
    before = running.contents(out)
    for path in shard_names(out):
        Path(out, path).unlink()
    assert running.contents(build(source, out, "--repair")) == before
    build(source, out, "--verify")


def test_an_append_never_mixes_two_layouts(source, tmp_path, capsys):
    def without_last_loss(sequence, *arguments):
        *spans, last = sequence.loss_spans
        return replace(sequence, loss_spans=(*spans, replace(last, end=last.end - 1)))

    with mock.patch("wds_build.pipeline.sample_builder.inline_codes", without_last_loss):
        out = build_as_released(source, tmp_path / "out")
    before = running.contents(out)
    write_jsonl(source / "more.jsonl", [chat()])
    assert run_build(source, out, "--append") == 1
    message = capsys.readouterr().err
    assert "cannot be mixed" in message and running.contents(out) == before
    assert main(offered(message, tmp_path / "anew")) == 0
    assert_equals_a_new_build(source, tmp_path / "anew")


def test_a_dataset_of_version_2_is_repaired_byte_for_byte(tmp_path):
    out = shutil.copytree(STORED / "v2/dataset", tmp_path / "out")
    for path in out.glob("shards/*/*/*"):
        path.unlink()
    build(STORED / "v2/rows", out, *FLAGS, "--repair")
    assert running.contents(out) == running.contents(STORED / "v2/dataset")


def test_a_repair_never_changes_a_sample_that_todays_rules_would(tmp_path, capsys):
    out = shutil.copytree(STORED / "v1/dataset", tmp_path / "out")
    for path in out.rglob("Mazes-*.tar"):
        path.unlink()
    build(STORED / "v1/rows", out, *FLAGS, "--repair")
    assert contents(out) == expected("v1")["samples"] and inspect(["verify", str(out)]) == 0
    # Version 1 trimmed these texts.
    next(out.rglob("Books-*.tar")).unlink()
    assert run_build(STORED / "v1/rows", out, *FLAGS, "--repair") == 1
    assert main(offered(capsys.readouterr().err, tmp_path / "new")) == 0
    assert len(Dataset(tmp_path / "new", split=None)) == len(expected("v1")["samples"])
