"""Codes on their way to storage, where an index would wrap round or a float overflow unseen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_build.encoders.protocol import Pixels, finished
from wds_load.errors import DatasetError
from wds_load.format.codes import FLOAT_TYPES, CodeSpec


def stored_codes(
    images: Sequence[Pixels],
    results: Sequence[Any],
    spec: CodeSpec,
    step: int,
    codebook_size: int | None = None,
) -> NDArray[Any]:
    """An encoder's array or tensor for each image, checked, joined and in the stored form."""
    if len(results) != len(images):
        raise DatasetError(f"the encoder gave {len(results)} results for {len(images)} images")
    return np.concatenate(
        [
            stored_image(codes, image.shape[0] // step, image.shape[1] // step, spec, codebook_size)
            for image, codes in zip(images, results, strict=True)
        ]
    )


def stored_image(
    values: Any,
    rows: int,
    cols: int,
    spec: CodeSpec,
    codebook_size: int | None,
    giver: str = "the encoder",
) -> NDArray[Any]:
    """One image's codes, checked and in the stored form. Messages name their `giver`."""
    codes = finished(values)
    if codes.shape not in ((rows, cols, *spec.shape), (rows * cols, *spec.shape)):
        raise DatasetError(
            f"{giver} gave codes of shape {list(codes.shape)} for an image of {rows} rows and "
            f"{cols} columns, not {[rows, cols, *spec.shape]}"
        )
    codes, are_floats = codes.reshape(-1, *spec.shape), spec.type in FLOAT_TYPES
    if codes.dtype.kind not in ("f" if are_floats else "biu"):
        wanted = "floats" if are_floats else "integers"
        raise DatasetError(f"{giver} gave codes of type {codes.dtype}, not {wanted}")
    packed = spec.pack(codes)
    if not are_floats:
        size = codebook_size or 2
        if codes.min() < 0 or codes.max() >= size:
            raise DatasetError(
                f"{giver} gave codes from {codes.min()} to {codes.max()}, outside its codebook "
                f"of {size}"
            )
    elif not np.isfinite(codes).all():
        raise DatasetError(f"{giver} gave codes that are NaN or infinite")
    elif not np.isfinite(spec.unpack(packed)).all():
        raise DatasetError(
            f"{giver} gave codes as large as {np.abs(codes).max():.4g}, which {spec.type} cannot "
            "hold: choose another --code-type"
        )
    return packed
