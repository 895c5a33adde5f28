"""The tokens, labels and mask of a batch. This runs at every step, so it reads records raw."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.format.spans import INT32

_SPAN = struct.Struct("<II")
_ONE, _IGNORE = (value.to_bytes(4, "little", signed=True) for value in (1, IGNORE_INDEX))


def token_grids(
    samples: Sequence[Sample],
    places: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    packed: bool,
) -> NDArray[np.int64]:
    """`[3, rows, length]`. A damaged record gives a `ValueError` or a `struct.error`."""
    # Slices of bytes cost a tenth of numpy's, so all three are filled as int32 and widened once.
    count, width = shape[0] * shape[1], 4 * shape[1]
    plane, ones = 4 * count, memoryview(_ONE * shape[1])
    pad = samples[0]._pad_id.to_bytes(4, "little", signed=True)
    cells = memoryview(bytearray().join((pad * count, _IGNORE * count, bytes(plane))))
    ids, labels, mask = cells[:plane], cells[plane : 2 * plane], cells[2 * plane :]
    for sample, (row, column) in zip(samples, places, strict=True):
        tokens, start = sample._tokens, row * width + 4 * column
        size = len(tokens)
        if size & 3:
            raise ValueError("the tokens are not whole integers")
        own = slice(start, start + size)
        ids[own], mask[own] = tokens, ones[:size]
        for first, last in _SPAN.iter_unpack(sample._loss):
            first, last = 4 * first, 4 * last
            if not first <= last <= size:
                raise ValueError("a loss span leaves its sample")
            # The token before a packed sample's first belongs to another.
            if packed and last and not first:
                first = 4
            labels[start + first : start + last] = tokens[first:last]
    return np.ndarray((3, *shape), INT32, cells).astype(np.int64)
