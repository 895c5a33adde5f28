import json
import shutil

import pytest

from tests.inspector.browsing import chromium, watched_page
from tests.inspector.datasets import INDEX_CODES, build_kinds, build_rows, hostile_rows
from tests.making import build, thinkmorph_row, thinkmorph_source, write_parquet
from wds_load.inspect.cli import main


class Inspector:
    """`wds-inspect` in this process. Each call asserts the exit status."""

    def __init__(self, capsys):
        self._capsys = capsys

    def _run(self, words, status):
        self._capsys.readouterr()
        returned = main([str(word) for word in words])
        printed = self._capsys.readouterr()
        assert returned == status, printed
        return printed

    def __call__(self, *words, status=0):
        return self._run(words, status).out

    def json(self, *words, status=0):
        return json.loads(self(*words, "--json", status=status))

    def error(self, *words):
        return self._run(words, 1).err


@pytest.fixture
def inspect(capsys):
    return Inspector(capsys)


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def open_file(browser):
    """Opens a local file. The test fails on any console message, error or request."""
    page, noise = watched_page(browser)

    def load(file):
        page.goto(file.as_uri())
        return page

    load.noise = noise
    yield load
    page.close()
    assert noise == []


@pytest.fixture
def open_report(open_file, inspect, tmp_path):
    def load(dataset, *flags):
        inspect("report", dataset, "-o", tmp_path / "report.html", *flags)
        return open_file(tmp_path / "report.html")

    load.noise = open_file.noise
    return load


@pytest.fixture(scope="session")
def cot(tmp_path_factory):
    """Mazes (30 train, 5 validation) and Charts (12 train), in several shards. Read only."""
    folder = tmp_path_factory.mktemp("cot")
    source = thinkmorph_source(folder / "rows", Mazes=30, Charts=12)
    held_out = [thinkmorph_row(number) for number in range(100, 105)]
    write_parquet(source / "Mazes" / "data" / "validation-00000.parquet", held_out)
    return build(source, folder / "cot", "--shard-size", "40KB")


@pytest.fixture
def copy(cot, tmp_path):
    return shutil.copytree(cot, tmp_path / "copy")


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    """A dataset for each way of storing images, with a task for each kind of sample."""
    flags = {
        "bits": (),
        "kept": ("--keep-images", "--template", "raw", "--separator", "\n"),
        "pixels": ("--vision", "pixels"),
        "indices": INDEX_CODES,
        "inline": (*INDEX_CODES, "--code-offset", 1000),
    }
    return {name: build_kinds(tmp_path_factory.mktemp(name), *own) for name, own in flags.items()}


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    flags = ("--task-column", "topic", "--system-prompt", "</script><i>\x1b[2J")
    return build_rows(folder, {"<img src=x onerror=alert(1)>\x1b[5m": hostile_rows()}, *flags)
