import sys

import pytest

from tests.making import run_build
from tests.sources.reading import (
    A,
    B,
    assert_bad,
    noticed,
    open_source,
    read_one,
    spelt,
    write_jsonl,
)
from wds_build import Thought
from wds_load.errors import DatasetError

FLAGS = ("--format", "own_rows:convert")


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the body of `convert` to a module in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(body):
        sys.modules.pop("own_rows", None)
        (tmp_path / "own_rows.py").write_text(
            f"from wds_build import *\ndef convert(row):\n {body}"
        )

    yield write
    sys.modules.pop("own_rows", None)


def test_a_function_of_ones_own(tmp_path, define):
    define(
        "return Trajectory([Turn('user', [Image(row['p']), Video(row['v']), row['q']]),"
        "Turn('assistant', [Thought(' t '), Image(open('b.png', 'rb').read())])], task='Own')"
    )
    row = {"p": "a.png", "v": ["b.png", "a.png"], "ask": "Q ", "id": 5}
    made = read_one(tmp_path, row, *FLAGS, "--column", "q=ask")
    assert spelt(made.turns) == [("user", A, [B, A], "Q "), ("assistant", Thought(" t "), B)]
    assert (made.task, made.id) == ("Own", "5")
    source = open_source("rows.jsonl", *FLAGS, "--column", "q=ask")
    assert (source.task(*source.files), source.task(*source.files, row)) == (None, "Own")


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("raise BadRow('too easy', 'filtered')", "filtered", "too easy"),
        ("row['absent']", "error in the format function", "'absent' (own_rows.py, line 3)"),
        ("open('absent.png')", "missing file", "absent.png"),
        ("import io, PIL.Image as I; I.open(io.BytesIO())", "error in the format function", "Unid"),
        ("pass", "malformed row", "returned NoneType"),
        ("return Trajectory(['text'])", "malformed row", "Turn was expected"),
        ("return Trajectory([Turn('assistant', [1])])", "malformed row", "int"),
        ("return Trajectory([Turn('user', 'x')], kind='edit')", "malformed row", "one Image"),
        (
            "return Trajectory([Turn('assistant', Image('../x'))])",
            "path outside the media root",
            "",
        ),
    ],
)
def test_its_mistakes_are_bad_rows(tmp_path, define, body, kind, words):
    define(body)
    result = read_one(tmp_path, {"a": 1}, *FLAGS)
    assert_bad(result, kind, words)
    assert "0x" not in str(result)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise OSError(5, 'disk')", DatasetError),
        ("raise TimeoutError()", DatasetError),
        ("import absent_package", DatasetError),
        ("raise MemoryError()", MemoryError),
        ("(", DatasetError),
    ],
)
def test_faults_that_are_not_the_rows_stop_the_build(tmp_path, define, body, error):
    define(body)
    with pytest.raises(error):
        read_one(tmp_path, {"a": 1}, *FLAGS)


def test_it_cannot_change_the_row(tmp_path, define):
    define("return Trajectory([Turn('assistant', row['says'].pop())])")
    row = {"says": ["A"]}
    read_one(tmp_path, row, *FLAGS)
    source = open_source("rows.jsonl", *FLAGS)
    assert spelt(source.trajectory(*source.files, row).turns) == [("assistant", "A")]
    assert row == {"says": ["A"]}


def test_its_code_is_recorded(tmp_path, define):
    (tmp_path / "x.jsonl").write_text("{}")
    recorded = []
    for body in ("pass", "pass", "return 1"):
        define(body)
        recorded.append(
            open_source(tmp_path, *FLAGS, "--media-root", tmp_path).settings.stored_settings()
        )
    assert recorded[0] == recorded[1] != recorded[2]
    assert str(tmp_path) not in str(recorded)


@pytest.mark.parametrize(
    ("text", "unused"),
    [
        ("row['q']", ["loss_mask", "meta"]),
        ("row.get('meta')['a'][0]['b']", ["loss_mask", "meta.a.c", "meta.d", "q"]),
        ("row.pop('q') + row.setdefault('loss_mask')", ["meta"]),
        ("str(row['meta'])", ["loss_mask", "q"]),
        ("__import__('json').dumps(row)", []),
        ("'{q}'.format(**row)", ["meta.a", "meta.d"]),
        ("row.copy()['meta']['d']", ["meta.a"]),
        ("str('meta' in row and sorted(row))", ["loss_mask", "meta", "q"]),
    ],
)
def test_what_it_does_not_read_is_a_notice(tmp_path, define, text, unused):
    define(f"return Trajectory([Turn('assistant', 'Is: ' + {text})])")
    row = {"q": "Q", "meta": {"a": [{"b": "B", "c": 0}], "d": "D"}, "loss_mask": "0", "e": None}
    assert noticed(tmp_path, row, *FLAGS) == [f"unused column {name}" for name in unused]


def test_a_column_that_a_mapping_covers_is_a_notice(tmp_path, define):
    define("return Trajectory([Turn('assistant', row['q'])])")
    kinds = noticed(tmp_path, {"q": "old", "ask": "Q"}, *FLAGS, "--column", "q=ask")
    assert kinds == ["unused column q"]


@pytest.mark.parametrize("flags", [[], ["--on-error", "skip"], ["--dry-run"]])
def test_an_exit_fails_the_build_and_names_the_row(tmp_path, define, capsys, flags):
    define("row['n'] == 2 and __import__('sys').exit(); return Trajectory(Turn('assistant', 'A'))")
    source = write_jsonl(tmp_path / "x.jsonl", [{"n": n} for n in range(4)])
    assert run_build(source, tmp_path / "out", *FLAGS, *flags) == 1
    assert "x.jsonl, row 2: own_rows:convert called sys.exit(None)" in capsys.readouterr().err
    assert not (tmp_path / "out" / "dataset.json").exists()


def test_an_exit_on_import_fails_the_build(tmp_path, define, capsys):
    define("pass\nraise SystemExit(0)")
    assert run_build(write_jsonl(tmp_path / "x.jsonl", [{"n": 0}]), tmp_path / "out", *FLAGS) == 1
    assert "sys.exit(0) while it was imported" in capsys.readouterr().err
