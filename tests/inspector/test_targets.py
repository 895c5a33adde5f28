"""Every subcommand on every kind of location, with hostile text, and with no torch."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.inspector.datasets import HOSTILE_TEXTS, manifest_of
from tests.making import cell, run_build, thinkmorph_row, thinkmorph_source, write_parquet
from wds_load.format.tar import END, make_member
from wds_load.inspect.cli import COMMANDS, main

TERMINAL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def every_command(location, out):
    more = {
        "report": ["-o", out / "report.html"],
        "export": ["-o", out / "exported"],
        "subset": ["--per-task", 2, "-o", out / "subset.json"],
    }
    return [[name, location, *more.get(name, [])] for name in COMMANDS]


def run_all(inspect, location, out):
    for words in every_command(location, out / "text"):
        assert inspect(*words)
    return {words[0]: inspect.json(*words) for words in every_command(location, out / "json")}


def assert_counts(answers, samples):
    assert [answers[n]["samples"] for n in ("summary", "verify", "export")] == [samples] * 3


@pytest.mark.slow
def test_on_s3(inspect, cot, s3, s3_server, tmp_path):
    s3_server.put_folder(cot, s3)
    answers = run_all(inspect, s3, tmp_path)
    assert_counts(answers, 47)
    assert answers["show"] == inspect.json("show", cot)
    shard = manifest_of(cot)["shards"][0]
    assert inspect("show", f"{s3}/{shard['tar']['path']}") == inspect("show", cot)
    key = f"{s3.removeprefix('s3://bucket/')}/{shard['index']['path']}"
    s3_server.client.delete_object(Bucket="bucket", Key=key)
    assert inspect.json("verify", s3, "--repair-index")["repaired"] == [shard["index"]["path"]]


@pytest.mark.slow
def test_over_http(inspect, cot, faulty_http, tmp_path):
    url = faulty_http.serve(cot)
    assert_counts(run_all(inspect, url, tmp_path), 47)


@pytest.mark.parametrize("company", ["dataset", "sidecar", "nothing"])
def test_one_tar(inspect, cot, tmp_path, company):
    shard = manifest_of(cot)["shards"][-1]
    tar = cot / shard["tar"]["path"]
    if company != "dataset":
        tar = shutil.copy(tar, tmp_path / "a shard.tar")
    if company == "sidecar":
        shutil.copy(cot / shard["index"]["path"], tmp_path / "a shard.index")
    answers = run_all(inspect, tar, tmp_path)
    assert_counts(answers, shard["samples"])
    assert answers["summary"]["splits"] == {"validation": shard["samples"]}
    assert answers["summary"]["tokens"] == shard["tokens"]
    assert answers["show"]["decoded"] == (company == "dataset")


def test_lone_tars_of_every_kind_are_sound(inspect, kinds, tmp_path):
    for dataset in kinds.values():
        for tar in dataset.rglob("*.tar"):
            lone = shutil.copy(tar, tmp_path)
            assert inspect.json("verify", lone)["ok"] and inspect("show", lone)


def test_a_tar_beside_anothers_sidecar(inspect, cot, tmp_path):
    first, second = manifest_of(cot)["shards"][:2]
    shutil.copy(cot / first["tar"]["path"], tmp_path / "a.tar")
    shutil.copy(cot / second["index"]["path"], tmp_path / "a.index")
    assert "does not match a.index" in inspect.error("summary", tmp_path / "a.tar")
    assert "none of the samples" in inspect("verify", tmp_path / "a.tar", status=1)


def stopped_build(folder, **sound):
    """A build that a bad row in its last file has stopped."""
    source = thinkmorph_source(folder / "rows", **sound)
    bad = thinkmorph_row(0, "Zebras", problem_image_0=cell(b"no picture"))
    write_parquet(source / "Zebras" / "data" / "train-00000.parquet", [bad])
    assert run_build(source, folder / "out", "--workers", 1, "--shard-size", "40KB") == 1
    return folder / "out"


@pytest.mark.slow
def test_an_unfinished_build(inspect, tmp_path):
    out = stopped_build(tmp_path, Charts=6, Mazes=9)
    assert any(out.rglob("*.pile")) and any(out.rglob("*.tar"))
    answers = run_all(inspect, out, tmp_path)
    assert_counts(answers, 15)
    assert answers["summary"]["units"] == {"done": 2, "total": 3}
    assert answers["show"]["decoded"]
    assert "UNFINISHED" in inspect("summary", out) and "unfinished" in inspect("verify", out)
    assert inspect.json("verify", out, "--quick")["ok"]
    tar = next(out.rglob("*.tar"))
    assert inspect.json("show", tar)["decoded"]
    tar.write_bytes(tar.read_bytes().replace(b"closer", b"closed"))
    assert tar.name in inspect("verify", out, status=1)


def test_a_build_with_no_sample_yet(inspect, tmp_path):
    out = stopped_build(tmp_path)
    assert "0 of 1 unit done" in inspect("summary", out)
    assert inspect.json("verify", out)["samples"] == 0
    assert "not yet finished any sample" in inspect.error("show", out)


def test_a_place_with_no_dataset(inspect, tmp_path):
    for location, message in ((tmp_path, "no dataset.json"), (tmp_path / "a.tar", "not exist")):
        for words in every_command(location, tmp_path):
            assert message in inspect.error(*words)


def test_hostile_text_stays_text_in_the_terminal_and_in_file_names(inspect, hostile, tmp_path):
    out = tmp_path / "deep" / "er" / "out"
    printed = [inspect(*words) for words in every_command(hostile, out)]
    printed += [inspect("show", hostile, "--position", n) for n in range(len(HOSTILE_TEXTS))]
    printed += [inspect("show", hostile, "--position", n, "--json") for n in range(5)]
    printed += [inspect.error("show", hostile, "--task", "\x1b[2J")]
    printed += [inspect.error("show", hostile, "--row", 0, "--file", "\x1b[2J")]
    assert not TERMINAL_CODES.search("".join(printed))
    assert r"\x1b[31mred\x1b]0;title\x07\r\x9b2J\u202eback" in printed[0]
    assert set(inspect.json("summary", hostile)["tasks"]) == set(HOSTILE_TEXTS)
    written = [path.relative_to(out).as_posix() for path in tmp_path.rglob("*.*")]
    images = [path for path in written if re.fullmatch(r"exported/images/[0-9a-f]+-\d\.png", path)]
    assert len(images) == len(written) - 3 == 2 * len(HOSTILE_TEXTS)


def test_a_hostile_name_in_a_tar_stays_text(inspect, cot, tmp_path):
    (tmp_path / "a.tar").write_bytes(make_member("\x1b[2J\nOK", b"junk") + END)
    assert r"sample \x1b[2J\nOK: " in inspect("verify", tmp_path / "a.tar", status=1)


@pytest.mark.slow
def test_every_subcommand_runs_where_the_heavy_packages_cannot_be_imported(cot, tmp_path):
    script = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "pyarrow", "webdataset", "wds_build"]))
from wds_load.inspect.cli import main
sys.exit(sum(main(words) for words in json.loads(sys.argv[1])))
"""
    commands = json.dumps([list(map(str, words)) for words in every_command(cot, tmp_path)])
    done = subprocess.run([sys.executable, "-c", script, commands], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "OK: 47 samples" in done.stdout and (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_a_terminal_that_knows_only_ascii(kinds):
    script = "from wds_load.inspect.cli import main; raise SystemExit(main())"
    command = [sys.executable, "-c", script, "show", kinds["bits"], "--task", "text"]
    done = subprocess.run(command, capture_output=True, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"na\xefve" in done.stdout


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_help_has_examples(capsys, words):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert "examples:\n  wds-inspect " in capsys.readouterr().out


@pytest.mark.slow
def test_an_unfinished_build_has_its_notices_so_far(inspect, tmp_path):
    for task in ("a", "b"):
        write_parquet(tmp_path / "rows" / task / "rows.parquet", [{"text": "fine", "mood": 1}] * 2)
    write_parquet(tmp_path / "rows" / "c" / "rows.parquet", [{"text": " "}])
    assert run_build(tmp_path / "rows", tmp_path / "out", "--workers", 1) == 1
    (notice,) = inspect.json("summary", tmp_path / "out")["notices"]
    assert (notice["kind"], notice["count"]) == ("unused column mood", 4)
