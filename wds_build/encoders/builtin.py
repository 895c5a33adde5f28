"""The weight-free code, for the demo, the tests and trying a pipeline with no download."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from wds_build.encoders.protocol import Pixels, Vision
from wds_load.layout.builtin_code import BUILTIN, CELL, encode_cells


def builtin_vision() -> Vision:
    return Vision(
        BUILTIN.encoder,
        BUILTIN.codes,
        BUILTIN.geometry,
        hash_weights=lambda: BUILTIN.weights,
        load=lambda device, dtype: _encode,
        uses_torch=False,
    )


def _encode(images: Sequence[Pixels]) -> Pixels:
    reduced = (np.asarray(Image.fromarray(image).reduce(CELL)) for image in images)
    return np.concatenate([encode_cells(cells) for cells in reduced])
