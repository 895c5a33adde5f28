import numpy as np
import pytest

from tests.synthetic import random_sample, write_dataset
from wds_build.upload.cli import main


def small_dataset(out, count=40, seed=0, shard_size=30_000):
    rng = np.random.default_rng(seed)
    samples = [random_sample(n, rng, 30, (4, 9), task="ab"[n % 2]) for n in range(count)]
    return write_dataset(out, samples, shard_size)


def files_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def upload(*words):
    return main([str(word) for word in words])


@pytest.fixture
def dataset(tmp_path):
    return small_dataset(tmp_path / "dataset")
