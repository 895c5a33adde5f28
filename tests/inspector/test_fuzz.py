import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.inspector.datasets import manifest_of, save
from wds_load import Dataset, DatasetError
from wds_load.inspect.cli import main


@pytest.mark.parametrize("store", ["bits", "inline"])
@pytest.mark.slow
def test_damage_gives_dataset_errors_quickly_and_in_bounded_memory(kinds, store):
    command = [sys.executable, "-m", "tests.inspector.fuzzing", kinds[store], "12", store]
    root = Path(__file__).parents[2]
    found = json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)
    assert found["escapes"] == []
    assert found["slowest"] < 10 and found["grown_megabytes"] < 300
    for kind in ("sample", "manifest", "gathered"):
        assert all(found["refused"][f"{kind} {by}"] for by in ("Dataset", "Loader", "verify"))
    assert found["refused"]["sidecar verify"] and found["refused"]["sidecar lone show"]


@pytest.mark.parametrize(
    "path",
    ["../outside", "a/../../outside", "{root}/outside", "..\\outside", "file://{root}/outside", ""],
)
@pytest.mark.parametrize("which", ["tar", "index", "counts", "keys", "file"])
def test_a_manifest_cannot_name_a_path_outside_its_dataset(inspect, copy, which, path):
    manifest = manifest_of(copy)
    file = (manifest["index"][0] | manifest["shards"][0] | manifest["tokenizer"])[which]
    (copy / file["path"]).rename(copy.parent / "outside")
    file["path"] = path.format(root=copy.parent)
    save(copy, manifest)
    with pytest.raises(DatasetError, match="not a path inside"):
        Dataset(copy, split=None)
    assert "not a path inside" in inspect.error("verify", copy, "--repair-index")


def test_deep_nesting_in_a_manifest_overflows_no_stack(copy, capsys):
    manifest = manifest_of(copy)
    manifest["settings"]["deep"] = json.loads("[" * 600 + "]" * 600)
    save(copy, manifest)
    for location in (copy, copy / manifest["shards"][0]["tar"]["path"]):
        status = main(["summary", str(location)])
        assert status == 0 or "dataset.json" in capsys.readouterr().err
