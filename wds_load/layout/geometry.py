"""The size at which an image is encoded."""

import math
from collections.abc import Iterator

from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid

SMALLEST_CAP = 256


def fit_grid(width: int, height: int, cap: int | None, geometry: Geometry) -> Grid:
    """Whole positions, near the image's own size, within the cap and the model's pixel range."""
    step, long_edge = geometry.step, max(width, height)
    kept = min(cap or long_edge, long_edge)
    # One division each, so that an exact half is seen as one and goes to the even side.
    sides = [side * kept / long_edge for side in (height, width)]
    counts = [round(side * kept / (long_edge * step)) for side in (height, width)]
    # With no cap the size must be that of Qwen's processor, which lets a thin side reach 0 here.
    if cap or not geometry.min_pixels:
        counts = [max(1, count) for count in counts]
    area = counts[0] * counts[1] * step * step
    if area > geometry.max_pixels:
        shrink = math.sqrt(sides[0] * sides[1] / geometry.max_pixels)
        counts = [max(1, math.floor(side / shrink / step)) for side in sides]
    elif area < geometry.min_pixels:
        grow = math.sqrt(geometry.min_pixels / (sides[0] * sides[1]))
        counts = [math.ceil(side * grow / step) for side in sides]
        if cap:
            counts = [min(count, max(1, cap // step)) for count in counts]
    return Grid(counts[0], counts[1], geometry.merge, geometry.patch)


def smaller_caps(cap: int, step: int) -> Iterator[int]:
    """The caps at which a sample that is too long is tried again."""
    while cap > SMALLEST_CAP:
        cap = max(SMALLEST_CAP, cap * 4 // 5 // step * step)
        yield cap
