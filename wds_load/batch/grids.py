"""The tokens, labels and mask of a batch. This runs at every step, so it reads records raw."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.format.spans import INT32

_SPAN = struct.Struct("<II")
_ONE = (1).to_bytes(4, "little")


def token_grids(
    samples: Sequence[Sample],
    places: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    packed: bool,
) -> NDArray[np.int64]:
    """`[3, rows, length]`. A record that contradicts itself gives a `ValueError`."""
    # Slices of bytes cost a tenth of numpy's, so all three are filled as int32 and widened once.
    grids = np.empty((3, *shape), INT32)
    grids[0], grids[1], grids[2] = samples[0]._pad_id, IGNORE_INDEX, 0
    cells, ones = grids.data.cast("B"), memoryview(_ONE * shape[1])
    width, plane = 4 * shape[1], 4 * shape[0] * shape[1]
    for sample, (row, column) in zip(samples, places, strict=True):
        tokens, start = sample._tokens, row * width + 4 * column
        size = len(tokens)
        if size % 4 or len(sample._loss) % 8:
            raise ValueError("an array is not whole integers")
        cells[start : start + size] = tokens
        start += plane
        for first, last in _SPAN.iter_unpack(sample._loss):
            if not first <= last <= size // 4:
                raise ValueError("a loss span leaves its sample")
            # The token before a packed sample's first belongs to another.
            first = 4 * (first or (packed and last > 0))
            cells[start + first : start + 4 * last] = tokens[first : 4 * last]
        start += plane
        cells[start : start + size] = ones[:size]
    return grids.astype(np.int64)
