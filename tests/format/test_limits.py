"""Files whose checksums are right, and whose content no build wrote."""

import json
import tracemalloc

import msgpack
import pytest

from tests.inspector.datasets import sealed
from tests.making import build, thinkmorph_source
from wds_load import Dataset, DatasetError
from wds_load.format.tables import decode_table
from wds_load.layout.vocabulary import Vocabulary, builtin_vocabulary


def test_settings_nested_too_deep_are_refused(tmp_path):
    path = build(thinkmorph_source(tmp_path / "rows", Mazes=1), tmp_path / "out") / "dataset.json"
    manifest = json.loads(path.read_text())
    manifest["settings"]["x"] = json.loads("[" * 600 + "]" * 600)
    path.write_text(json.dumps(manifest))
    with pytest.raises(DatasetError, match="settings is nested more than 32 deep"):
        Dataset(path.parent, split=None)


def test_a_tokenizer_that_makes_its_library_panic_is_refused():
    definition = json.loads(builtin_vocabulary().definition)
    definition["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": "AAAA"}
    with pytest.raises(DatasetError, match="tokenizer cannot be read"):
        Vocabulary(json.dumps(definition), pad_id=0, eos_id=0)


@pytest.mark.parametrize("key", [None, "version", "files", "columns", "kept", "unknown"])
def test_an_index_of_lists_that_claim_to_be_long_takes_no_more_memory_than_its_size(key):
    opening = b"\x82\xa5count\x00" + msgpack.packb(key) if key else b""
    data = sealed(opening + b"\xdc\xff\xff" * 30_000)
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match="the index"):
            decode_table(data, ["size"], "the index")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(data)


def test_an_index_of_a_later_version_is_named_so_whatever_its_shape():
    with pytest.raises(DatasetError, match="format version 99"):
        decode_table(sealed(msgpack.packb({"columns": [], "version": 99})), [], "the index")


@pytest.mark.parametrize(("key", "value"), [("pad_id", 1 << 63), ("bos_ids", [1 << 63])])
def test_a_token_id_that_numpy_cannot_hold_is_refused(tmp_path, key, value):
    path = build(thinkmorph_source(tmp_path / "rows", Mazes=1), tmp_path / "out") / "dataset.json"
    manifest = json.loads(path.read_text())
    manifest["tokenizer"][key] = value
    path.write_text(json.dumps(manifest))
    with pytest.raises(DatasetError, match=f"damaged.*{key}"):
        Dataset(path.parent, split=None)
