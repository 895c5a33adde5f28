"""Codes that a row brings: as arrays, and checked against the model in the form that is stored."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_build.encoders.protocol import Vision, finished
from wds_build.encoders.stored import stored_image
from wds_build.trajectory import BadRow, Codes, Image, Still
from wds_load.errors import DatasetError
from wds_load.format.sample import Grid

_KIND = "wrong codes"


@dataclass(frozen=True, eq=False)
class StoredCodes(Codes):
    """An image of a built dataset. `array` is its stored bytes, which need no check."""

    grid: Grid


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy array from an array, a tensor or nested lists."""
    try:
        return finished(value)
    except ValueError:
        raise BadRow("the codes are lists of unequal lengths", _KIND) from None


def content_of(image: Still) -> bytes:
    """What identifies an image: its file if the row has that, and else its codes."""
    if isinstance(image, Image):
        return image.data
    if image.image:
        return image.image.data
    # In one type, so that the same codes are equal whichever type a cache has kept them in.
    array = as_array(image.array)
    return array.astype("<f4").tobytes() if array.dtype.kind in "biuf" else b""


def grid_size(codes: Codes) -> tuple[int, int]:
    """Its rows and columns, which a cache often holds as numpy's or torch's integers."""
    sides = [as_array(side) for side in (codes.rows, codes.cols)]
    if any(side.size != 1 or side.dtype.kind not in "iu" or side.item() < 1 for side in sides):
        raise BadRow(f"Codes has {codes.rows!r:.40} rows and {codes.cols!r:.40} columns", _KIND)
    return sides[0].item(), sides[1].item()


def stored_form(codes: Codes, vision: Vision) -> bytes | memoryview:
    """The codes as a shard stores them.

    Raises `BadRow` if this model's encoder could not have given them.
    """
    if isinstance(codes, StoredCodes):
        return memoryview(codes.array)
    array, (rows, cols), spec = as_array(codes.array), grid_size(codes), vision.codes
    packed = ((rows, cols, *spec.packed_shape), (rows * cols, *spec.packed_shape))
    if spec.packed_shape != spec.shape and array.shape in packed and array.dtype == np.uint8:
        array = spec.unpack(array)
    try:
        return stored_image(array, rows, cols, spec, vision.codebook_size, "the format").tobytes()
    except DatasetError as error:
        raise BadRow(str(error), _KIND) from None
