"""What a build does for each unit must not grow with the number of units."""

import pyarrow.parquet as pq
import pytest

import wds_build
from tests.builder.running import contents
from tests.making import write_parquet
from wds_build.run import job, shards
from wds_load import Dataset
from wds_load.storage import CancellableExecutor


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A unit for each row. Their lengths and columns need ever wider types."""
    monkeypatch.setattr(job, "WANTED_UNITS", 10**9)
    rows = [{"text": "word " * 9 * n + "end", "level": n if n > 4 else None} for n in range(12)]
    return write_parquet(tmp_path / "rows.parquet", rows, row_group_size=1)


def test_a_parquet_footer_is_not_parsed_for_each_unit(source, tmp_path, monkeypatch):
    parsed = []

    class Watched(pq.ParquetFile):
        def __init__(self, *arguments, metadata=None, **options):
            parsed.append(metadata is None)
            super().__init__(*arguments, metadata=metadata, **options)

    monkeypatch.setattr(pq, "ParquetFile", Watched)
    wds_build.build(source, tmp_path / "out", "builtin", keep_columns=["level"])
    assert len(parsed) > 12 and sum(parsed) == 2
    assert [sample.source["row"] for sample in Dataset(tmp_path / "out")] == list(range(12))


def test_sidecars_that_are_joined_a_few_at_a_time_give_the_same_files(
    source, tmp_path, monkeypatch
):
    wds_build.build(source, tmp_path / "at once", "builtin", keep_columns=["level"])
    monkeypatch.setattr(shards, "_HELD", 3)
    wds_build.build(source, tmp_path / "by threes", "builtin", keep_columns=["level"])
    assert contents(tmp_path / "by threes") == contents(tmp_path / "at once")


def test_map_ahead_holds_only_a_few_calls():
    items = iter(range(100))
    with CancellableExecutor(2) as pool:
        results = pool.map_ahead(str, items, 4)
        assert next(results) == "0" and next(items) == 4
        assert list(results) == [str(n) for n in range(1, 100) if n != 4]
