"""Qwen3-VL's rotary positions: text advances three axes together, an image spreads over two."""

import numpy as np
from numpy.typing import NDArray

from wds_load.format.sample import Sample


def three_axis_positions(sample: Sample) -> NDArray[np.int64]:
    """`[3, length]`, from 0."""
    positions = np.empty((3, len(sample)), np.int64)
    token = following = 0
    for image in sample.images:
        span, grid = image.span, image.grid
        first = following + span.start - token
        positions[:, token : span.start] = np.arange(following, first)
        positions[:, span.start : span.end] = (
            np.indices((1, grid.rows, grid.cols)).reshape(3, -1) + first
        )
        token, following = span.end, first + max(grid.rows, grid.cols)
    positions[:, token:] = np.arange(following, following + len(sample) - token)
    return positions
