import os
from pathlib import Path

import pytest

from tests.making import build

# No test may reach beyond this machine by default.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    TOKENIZERS_PARALLELISM="false",
    # Tests start many small processes, whose thread pools would only fight.
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session")
def shared():
    """Third parties' files, which are kept beside the repository and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the outside test data is not at {folder}")
    return folder


@pytest.fixture(scope="session")
def checkpoint(shared):
    """UniAR's layout with small random weights, and Qwen3-VL's real tokenizer."""
    return shared / "uniar-tiny" / "checkpoint"


@pytest.fixture(scope="session")
def photo_dataset(shared, checkpoint, tmp_path_factory):
    """44 real photographs in ThinkMorph's columns, through the tiny checkpoint. Read only."""
    out = tmp_path_factory.mktemp("photos") / "dataset"
    source = shared / "data" / "thinkmorph-like"
    return build(source, out, "--max-long-edge", 320, "--shard-size", "150KB", model=checkpoint)
