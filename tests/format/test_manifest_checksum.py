"""`dataset.json` holds every other file's checksum, and its own."""

import hashlib
import json
from contextlib import suppress

import pytest

from tests.making import build, thinkmorph_source
from wds_load import Dataset, DatasetError
from wds_load.index.dataset_files import decode_manifest
from wds_load.inspect.cli import main as inspect
from wds_load.storage import open_store


@pytest.fixture
def path(tmp_path):
    return build(thinkmorph_source(tmp_path / "rows", Mazes=1), tmp_path / "out") / "dataset.json"


def test_the_checksum_is_of_the_bytes_before_it(path):
    body, _, _ = path.read_bytes().rpartition(b",")
    assert json.loads(path.read_text())["checksum"] == hashlib.sha256(body).hexdigest()


def test_no_flipped_bit_changes_what_is_read(path):
    store, data = open_store(path.parent), path.read_bytes()
    sound = decode_manifest(store, data)
    for at in range(len(data)):
        with suppress(DatasetError):
            flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            assert decode_manifest(store, flipped) == sound


def test_an_edit_is_refused_until_the_checksum_is_removed(path, capsys):
    path.write_text(path.read_text().replace("generate image", "generate imagd"))
    with pytest.raises(DatasetError, match=r"dataset\.json is damaged: .* its own checksum"):
        Dataset(path.parent, split=None, on_damage="skip")
    assert inspect(["verify", str(path.parent)]) != 0
    assert "its own checksum" in "".join(capsys.readouterr())
    path.write_text(path.read_text().rpartition(",")[0] + "\n}\n")
    assert len(Dataset(path.parent, split=None)) == 1
