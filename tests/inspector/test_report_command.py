"""The report's command builds the same dataset again."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.builder.running import contents
from tests.inspector.test_report import embedded
from tests.making import picture
from tests.rewrite.conftest import jsonl
from wds_build import build
from wds_build.cli import main
from wds_build.upload.cli import main as upload

PROMPT = 'https://a.example/? It\'s "$HOME" `here`;\n\\ é </script> ' + "Be brief. " * 300


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my photos").mkdir()
    Path("my photos/a.png").write_bytes(picture(32, 32, 0))
    rows = [{"question": f"Q{n}", "answer": "A" * n, "image": "a.png", "n": n} for n in range(4)]
    jsonl(Path("my rows/first.jsonl"), rows)
    jsonl(Path("more.jsonl"), [{"question": "Q", "answer": "A", "n": 9}])


def first_build(source="my rows", **flags):
    flags |= {"on_error": "skip", "system_prompt": PROMPT, "keep_column": "n", "workers": 1}
    build(source, "old", "builtin", media_root="my photos", **flags)


def command_of(inspect, dataset):
    inspect("report", dataset, "-o", "report.html")
    return json.loads(embedded(Path("report.html")))["command"]


def run(command):
    """A real shell splits it into words, and this process builds."""
    echo = r"""wds-build() { printf '%s\0' "$@"; printf '\1'; }; """
    printed = subprocess.run(["bash", "-c", echo + command], capture_output=True, check=True)
    for line in printed.stdout.decode().split("\1")[:-1]:
        assert main(line.split("\0")[:-1]) == 0


@pytest.mark.slow
def test_the_copied_command_repeats_a_build_and_its_append(open_report):
    first_build()
    build("more.jsonl", "old", append=True, split="test")
    page = open_report("old")
    page.click("#command")
    command = page.evaluate("getSelection().toString()")
    assert "--workers" not in command and not page.locator("#settings").is_visible()
    assert not page.locator("#no-command").is_visible()
    run(command)
    assert contents("NEW") == contents("old")


@pytest.mark.slow
def test_an_uploaded_copy_says_where_its_command_is_and_names_no_folder(open_report):
    first_build()
    assert upload(["old", "sent"]) == 0
    page = open_report("sent")
    assert "timings.json" in page.inner_text("#no-command") and page.is_visible("#no-command")
    assert page.inner_text("#sources").split() == ["first.jsonl", "4"]
    assert page.is_visible("#settings") and not page.is_visible("#command")
    assert "my rows" not in page.content() and "my photos" not in page.content()


def test_a_rewrite_names_its_sources(inspect):
    first_build()
    build("more.jsonl", "other", "builtin", keep_column="n")
    build(["old", "other"], "both", where="n>=2", system_prompt="")
    run(command_of(inspect, "both"))
    assert contents("NEW") == contents("both")


def test_a_url_loses_its_secrets(inspect, faulty_http):
    url = faulty_http.serve(Path.cwd()) + "/more.jsonl"
    build(url.replace("://", "://me:SECRET@") + "?signature=SECRET", "old", "builtin")
    assert url in command_of(inspect, "old")
    assert "SECRET" not in Path("report.html").read_text() + Path("old/timings.json").read_text()


def test_no_command_is_shown_that_would_give_another_dataset(inspect):
    first_build()
    command = command_of(inspect, "old")
    shutil.copytree("old", "killed")
    build("more.jsonl", "old", append=True)
    shutil.copy("old/timings.json", "killed")
    assert command_of(inspect, "killed") == command != command_of(inspect, "old")

    build([{"question": "Q", "answer": "A", "n": 1}], "old", append=True)
    build(jsonl(Path("last.jsonl"), [{"text": "T", "n": 1}]), "old", append=True)
    assert command_of(inspect, "old") == ""
    assert upload(["old", "killed", "--replace"]) == 0
    assert command_of(inspect, "killed") == ""
