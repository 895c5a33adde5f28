"""The tokens, labels and mask of a batch. This runs at every step, so it reads records raw."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.format.spans import INT32


def token_grids(
    samples: Sequence[Sample],
    places: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    packed: bool,
) -> NDArray[np.int64]:
    """`[3, rows, length]`. A record that contradicts itself gives a `ValueError`."""
    grids = np.empty((3, shape[0] * shape[1]), np.int64)
    ids, labels, mask = grids[0], grids[1], grids[2]
    ids.fill(samples[0]._record["pad_id"])
    labels.fill(IGNORE_INDEX)
    mask.fill(0)
    for sample, (row, column) in zip(samples, places, strict=True):
        tokens = np.frombuffer(sample._record["input_ids"], INT32)
        start, length = row * shape[1] + column, len(tokens)
        ids[start : start + length] = tokens
        mask[start : start + length] = 1
        edges = iter(np.frombuffer(sample._record["loss_spans"], INT32).tolist())
        for first, last in zip(edges, edges, strict=True):
            if not 0 <= first <= last <= length:
                raise ValueError("a loss span leaves its sample")
            # The token before a packed sample's first belongs to another.
            first = start + (first or packed)
            labels[first : start + last] = ids[first : start + last]
    return grids.reshape(3, *shape)
