"""The two kinds of `Vision` that need no weights: the built-in code, and no encoder at all."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from wds_build.encoders.protocol import Pixels, Vision
from wds_load.format.manifest import NO_CODES, Geometry
from wds_load.layout.codes import BUILTIN, CELL, encode_cells
from wds_load.layout.images import TEXT_ONLY


def builtin_vision() -> Vision:
    """The built-in code, for the demo, the tests and trying a pipeline with no download."""

    def encode(images: Sequence[Pixels]) -> Pixels:
        reduced = (np.asarray(Image.fromarray(image).reduce(CELL)) for image in images)
        return np.concatenate([encode_cells(cells) for cells in reduced])

    return Vision(
        BUILTIN.encoder,
        BUILTIN.codes,
        BUILTIN.geometry,
        hash_weights=lambda: BUILTIN.weights,
        load=lambda device, dtype: encode,
        uses_torch=False,
    )


def pixels_vision(geometry: Geometry) -> Vision:
    """No encoder: images are stored for a model's own vision tower, or the model takes none."""
    name = "none" if geometry.family.endswith(TEXT_ONLY) else "pixels"
    return Vision(name, NO_CODES, geometry, hash_weights=lambda: "", load=None, uses_torch=False)
