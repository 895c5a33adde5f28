"""A catalog reads its counts in pieces."""

import shutil

import numpy as np
import pytest

from tests.synthetic import random_sample, write_dataset
from wds_load import Dataset, DatasetError
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import read_manifest
from wds_load.inspect.target import Inspected
from wds_load.storage import open_store


def test_making_a_catalog_reads_nothing(cot, tmp_path):
    manifest = read_manifest(open_store(cot))
    catalog = Catalog([(open_store(tmp_path), manifest)])
    assert len(catalog) == len(Dataset(cot, split=None))
    with pytest.raises(DatasetError, match="does not exist"):
        catalog.counts.column("tokens", np.arange(3))


def test_only_the_pieces_that_hold_the_rows_are_read(tmp_path):
    rng = np.random.default_rng(0)
    other = write_dataset(tmp_path, [random_sample(n, rng, 9, task="Other") for n in range(3)])
    copy = shutil.copytree(other, tmp_path / "copy")
    (copy / read_manifest(open_store(copy)).index[0].counts.path).unlink()
    both = Catalog([(store, read_manifest(store)) for store in map(open_store, (other, copy))])
    assert both.counts.column("tokens", np.array([2, 0])).tolist() == [9, 9]
    with pytest.raises(DatasetError, match=r"counts.* does not exist"):
        Dataset([other, copy])


def test_pieces_give_what_one_table_gives_for_rows_in_any_order(cot):
    whole = Dataset(cot).catalog
    pieces = Inspected("", "unfinished", *whole.datasets[0]).catalog
    assert len(pieces.shards) > 8
    rng = np.random.default_rng(0)
    for rows in (rng.integers(0, len(whole), 200), np.arange(len(whole)), np.arange(0)):
        np.testing.assert_array_equal(pieces.members(rows), whole.members(rows))
        for name in ("tokens", "checksum"):
            assert (
                pieces.counts.column(name, rows).tolist()
                == whole.counts.column(name, rows).tolist()
            )
    assert (
        pieces.counts.column("size", slice(5, 40)).tolist()
        == whole.counts.column("size")[5:40].tolist()
    )
