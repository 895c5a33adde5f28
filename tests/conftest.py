import gc
import os
import re
import signal
import uuid
from collections import defaultdict
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import pytest

from tests.making import build
from tests.servers.faulty_http import FaultyHttp
from tests.servers.hub import Hub
from wds_load.storage.local import LocalStore

# No test may reach beyond this machine by default.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    TOKENIZERS_PARALLELISM="false",
    # Tests start many small processes, whose thread pools would only fight.
    OMP_NUM_THREADS="1",
)
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests write many small files, and none of them crashes the machine. Child processes still flush.
os.fsync = lambda file: None
# The libraries make millions of objects that all stay, and looking for garbage among them is slow.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """The quick run need not import the trainers for files whose tests are all slow."""
    if config.option.markexpr != "not slow" or not collection_path.match("test_*.py"):
        return None
    all_slow = re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text("utf-8"), re.M)
    return True if all_slow else None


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


# What a tokenizer, a processor or a model may read beside config.json. No checkpoint has them all.
_SMALL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def downloaded(name, *files):
    """The name of a public model, once those of its files are in the Hub's cache.

    Files are fetched by name, as `from_pretrained` does: a mirror may not list a repository.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        for file in ("config.json", *files):
            hf_hub_download(name, file)
        for file in _SMALL_FILES:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, file)
    except Exception as error:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} could not be downloaded: {error!r}")
    return name


@pytest.fixture(scope="session")
def smollm2():
    """A pretrained chat model for text alone. Its weights are not fetched."""
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    """A pretrained chat model with a vision tower."""
    return downloaded("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")


@pytest.fixture(scope="session")
def photo_dataset(shared, checkpoint, tmp_path_factory):
    """44 real photographs in ThinkMorph's columns, through the tiny checkpoint. Read only."""
    out = tmp_path_factory.mktemp("photos") / "dataset"
    source = shared / "data" / "thinkmorph-like"
    return build(source, out, "--max-long-edge", 320, "--shard-size", "150KB", model=checkpoint)


@pytest.fixture
def uncached(monkeypatch):
    """Local files are read into pools, as if the page cache held none of them."""
    monkeypatch.setattr(LocalStore, "resident", lambda *_: None)


@pytest.fixture(params=["cached", "partly cached", "uncached"])
def any_cache(request, monkeypatch):
    """Every range of a local file is in the page cache, or every other one, or none."""
    resident = LocalStore.resident
    turns = cycle([request.param != "uncached", request.param == "cached"])
    answers = defaultdict(lambda: next(turns))
    monkeypatch.setattr(
        LocalStore, "resident", lambda *a: resident(*a) if answers[a[1:3]] else None
    )


@pytest.fixture(scope="session")
def s3_server():
    """One server for all tests, with a bucket named `bucket`."""
    # Imported here, so that the other tests run without boto3 and cryptography.
    from tests.servers import s3 as s3_servers

    with s3_servers.s3_server() as server:
        server.create_bucket("bucket")
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty `s3://bucket/PREFIX`, which this process and its children can reach."""
    from tests.servers.s3 import FOREIGN_VARIABLES

    for name in FOREIGN_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex[:12]}"


@pytest.fixture
def faulty_http():
    with FaultyHttp() as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub, to which this process and its children are pointed."""
    from huggingface_hub import constants

    with Hub() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        # The client has read its variables already.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
