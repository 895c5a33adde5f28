"""The tokens, labels and mask of a batch. This runs at every step, so it reads records raw."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wds_load.format.bundle import Bundle
from wds_load.format.sample import IGNORE_INDEX
from wds_load.format.spans import INT32

_SPAN = struct.Struct("<II")
_INT64 = np.dtype(np.int64)
_ONE, _IGNORE = (value.to_bytes(4, "little", signed=True) for value in (1, IGNORE_INDEX))


def token_grids(
    bundle: Bundle, places: Sequence[tuple[int, int]], shape: tuple[int, int], packed: bool
) -> NDArray[np.int64]:
    """`[3, rows, length]`. A damaged record gives a `ValueError` or a `struct.error`."""
    # Slices of bytes cost a tenth of numpy's, so all three are filled as int32 and widened once.
    count, width = shape[0] * shape[1], 4 * shape[1]
    plane, ones = 4 * count, _ONE * shape[1]
    cells = bytearray(bundle.pad_id.to_bytes(4, "little", signed=True)) * count
    cells += _IGNORE * count
    cells += bytes(plane)
    view = memoryview(cells)
    for tokens, loss, (row, column) in zip(bundle.tokens, bundle.loss_spans, places, strict=True):
        start, size = row * width + 4 * column, len(tokens)
        if size & 3:
            raise ValueError("the tokens are not whole integers")
        labels, mask = start + plane, start + 2 * plane
        view[start : start + size] = tokens
        view[mask : mask + size] = ones[:size]
        for first, last in _SPAN.iter_unpack(loss):
            first, last = 4 * first, 4 * last
            if not first <= last <= size:
                raise ValueError("a loss span leaves its sample")
            # The token before a packed sample's first belongs to another.
            if packed and last and not first:
                first = 4
            view[labels + first : labels + last] = tokens[first:last]
    return np.ndarray((3, *shape), INT32, cells).astype(_INT64)
