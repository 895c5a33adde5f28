"""The samples that the loader's benchmarks read."""

import numpy as np

from tests.synthetic import random_sample

BATCH = 8
SHARD_BYTES = 256_000_000


def heavy(number, rng):
    positions = rng.integers(256, 901, 2).tolist()
    return random_sample(number, rng, int(rng.integers(150, 601)), positions, vocabulary=151_000)


def light(number, rng):
    return random_sample(number, rng, int(rng.integers(60, 1021)), [4], vocabulary=151_000)


WORKLOADS = {"heavy": (heavy, 3000), "light": (light, 100_000)}


def samples_of(workload, scale):
    (make, count), rng = WORKLOADS[workload], np.random.default_rng(0)
    return [make(number, rng) for number in range(int(count * scale))]
