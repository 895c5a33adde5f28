"""Files whose checksums are right, and whose content no build wrote."""

import json

import pytest

from tests.making import build, thinkmorph_source
from wds_load import Dataset, DatasetError
from wds_load.layout.vocabulary import Vocabulary, builtin_vocabulary


def test_settings_nested_too_deep_are_refused(tmp_path):
    path = build(thinkmorph_source(tmp_path / "rows", Mazes=1), tmp_path / "out") / "dataset.json"
    manifest = json.loads(path.read_text())
    manifest["settings"]["x"] = json.loads("[" * 600 + "]" * 600)
    path.write_text(json.dumps(manifest))
    with pytest.raises(DatasetError, match="settings is nested more than 32 deep"):
        Dataset(path.parent)


def test_a_tokenizer_that_makes_its_library_panic_is_refused():
    definition = json.loads(builtin_vocabulary().definition)
    definition["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": "AAAA"}
    with pytest.raises(DatasetError, match="tokenizer cannot be read"):
        Vocabulary(json.dumps(definition), pad_id=0, eos_id=0)
