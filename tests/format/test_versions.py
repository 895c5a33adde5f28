"""A dataset names the release that built it, and nothing else depends on that."""

import json

import pytest

from tests.format.test_stored import STORED
from tests.making import build, thinkmorph_source
from wds_load import Loader
from wds_load.format import PACKAGE_VERSION
from wds_load.inspect.cli import main as inspect


@pytest.fixture
def dataset(tmp_path):
    return build(thinkmorph_source(tmp_path / "rows", Mazes=2), tmp_path / "out")


def summary(dataset, capsys, *flags):
    capsys.readouterr()
    assert inspect(["summary", str(dataset), *flags]) == 0
    return capsys.readouterr().out


def test_a_new_dataset_names_this_release(dataset, capsys):
    assert json.loads((dataset / "dataset.json").read_text())["package_version"] == PACKAGE_VERSION
    assert f"built by wds-interleaved {PACKAGE_VERSION}\n" in summary(dataset, capsys)


@pytest.mark.parametrize(
    ("folder", "release"),
    [("v1/dataset", "0.1.0"), ("v2/dataset", "0.2.0"), ("v2/unfinished", None)],
)
def test_an_earlier_release_is_told_by_its_format(folder, release, capsys):
    assert json.loads(summary(STORED / folder, capsys, "--json"))["package_version"] == release


def test_a_state_does_not_depend_on_the_release(dataset):
    before = Loader(dataset).state_dict()
    manifest = json.loads((dataset / "dataset.json").read_text())
    del manifest["checksum"]
    (dataset / "dataset.json").write_text(json.dumps(manifest | {"package_version": "9.0.0"}))
    assert Loader(dataset).state_dict() == before


def test_the_command_prints_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        inspect(["--version"])
    assert capsys.readouterr().out == f"wds-inspect {PACKAGE_VERSION}\n"
