"""Index codes on their way to storage, where one out of range would wrap round unseen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_build.encoders.protocol import Pixels, finished
from wds_load.errors import DatasetError
from wds_load.format.codes import CodeSpec


def stored_codes(
    images: Sequence[Pixels], results: Sequence[Any], spec: CodeSpec, step: int, codebook_size: int
) -> NDArray[Any]:
    """One array or tensor of integers for each image, checked and in its stored form."""
    if len(results) != len(images):
        raise DatasetError(f"the encoder gave {len(results)} results for {len(images)} images")
    checked = []
    for image, result in zip(images, results, strict=True):
        codes = finished(result)
        rows, cols = image.shape[0] // step, image.shape[1] // step
        if codes.shape not in ((rows, cols, *spec.shape), (rows * cols, *spec.shape)):
            raise DatasetError(
                f"the encoder gave codes of shape {list(codes.shape)} for an image of "
                f"{image.shape[1]}x{image.shape[0]}, not {[rows, cols, *spec.shape]}"
            )
        if codes.dtype.kind not in "biu":
            raise DatasetError(f"the encoder gave codes of type {codes.dtype}, not integers")
        if codes.min() < 0 or codes.max() >= codebook_size:
            raise DatasetError(
                f"the encoder gave codes from {codes.min()} to {codes.max()}, outside its "
                f"codebook of {codebook_size}"
            )
        checked.append(codes.reshape(-1, *spec.shape).astype(spec.dtype))
    joined = np.concatenate(checked)
    return np.packbits(joined, axis=-1) if spec.type == "bits" else joined
