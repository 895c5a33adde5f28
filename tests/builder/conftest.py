import os

import pytest

from tests.builder.running import FLAGS, contents
from tests.making import build, thinkmorph_row, write_parquet


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in [*os.environ]:
        if name.startswith("SLURM_") or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """120 rows in three files and 15 row groups, with three bad rows. Read only."""
    folder = tmp_path_factory.mktemp("source")
    for task, name, numbers in (
        ("Charts", "a", range(24)),
        ("Mazes", "a", range(64)),
        ("Mazes", "b", range(64, 96)),
    ):
        rows = [thinkmorph_row(n, task, **{"answer": ""} if n % 80 == 13 else {}) for n in numbers]
        write_parquet(folder / task / f"{name}.parquet", rows, row_group_size=8)
    return folder


@pytest.fixture(scope="session")
def unbroken(source, tmp_path_factory):
    """The files of `source` built with `FLAGS`, in one go."""
    return contents(build(source, tmp_path_factory.mktemp("unbroken") / "out", *FLAGS))
