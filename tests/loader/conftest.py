import pytest

from tests.loader.looking import made_here as made_here
from tests.loader.looking import requested as requested
from tests.making import build, thinkmorph_source
from wds_load import Dataset


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return thinkmorph_source(tmp_path_factory.mktemp("source"), Mazes=50, Charts=26)


@pytest.fixture(scope="session")
def cot(source, tmp_path_factory):
    """Two tasks and two splits in many small shards. Read only."""
    out = tmp_path_factory.mktemp("cot") / "dataset"
    return build(source, out, "--shard-size", "20KB", "--validation-fraction", 0.2)


@pytest.fixture(scope="session")
def train_ids(cot):
    return sorted(sample.sample_id for sample in Dataset(cot) if sample.split == "train")
