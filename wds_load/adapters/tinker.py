"""Samples as the `Datum`s of Tinker's supervised and preference training."""

import io
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wds_load.adapters.model_checks import check_targets_are_tokens
from wds_load.adapters.pictures import geometry_for, rule_for, stored_images
from wds_load.batch.batch import Batch
from wds_load.dataset import Dataset, DatasetSource
from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import (
    IGNORE_INDEX,
    Grid,
    Sample,
    decode_picture,
    extension_of,
    open_picture,
)
from wds_load.layout.disassemble import own_videos
from wds_load.layout.images.grids import GridRule, fit_grid

if TYPE_CHECKING:
    from tinker.types import Datum, ImageChunk, ModelInputChunk

# Qwen's image processor refuses anything thinner.
_MAX_ASPECT = 200
# The service refuses a larger file.
_MAX_IMAGE_BYTES = 2 << 20
# From the most faithful to the smallest. `subsampling=0` keeps the colours at full resolution.
_ENCODINGS: tuple[dict[str, Any], ...] = (
    {"format": "PNG", "compress_level": 3},
    {"format": "JPEG", "quality": 95, "subsampling": 0},
    *({"format": "JPEG", "quality": quality} for quality in (90, 80, 60, 40, 20, 5)),
)

#: What has a weight of 1: each token with loss, or all of an example's together.
Weights = Literal["token", "example"]


@dataclass(frozen=True)
class TinkerTotals:
    """An epoch's totals. `tokens` is the length of all inputs, including `image_tokens`."""

    datums: int
    tokens: int
    image_tokens: int
    weighted_tokens: int


def tinker_datum(sample: Sample, *, weights: Weights = "token") -> "Datum":
    """The datum of one sequence. A pair's other one is `tinker_datum(sample.rejected)`."""
    return _datum(sample, geometry_for([sample], None), _token_weights(sample, weights))


def tinker_datums(batch: Batch, *, weights: Weights = "token") -> "list[Datum]":
    """Each sample's datum, then any rejected side's. A repeated batch has weight 0."""
    check_targets_are_tokens(batch, "Tinker")
    sequences = [sequence for sample in batch.held_samples for sequence in sample.sequences]
    geometry = geometry_for(sequences, batch.geometry)
    datums = []
    for sequence in sequences:
        token_weights = _token_weights(sequence, weights)
        if batch.repeated:
            token_weights = np.zeros_like(token_weights)
        datums.append(_datum(sequence, geometry, token_weights))
    return datums


def tinker_totals(dataset: DatasetSource) -> TinkerTotals:
    """What an epoch would send to Tinker, counted from the index alone."""
    opened = Dataset(dataset)
    column = partial(opened.catalog.counts.column, rows=opened.rows)
    rejected_tokens = column("rejected_tokens")
    datums = len(opened) + int(np.count_nonzero(rejected_tokens))
    return TinkerTotals(
        datums=datums,
        # A datum's input lacks its last token.
        tokens=int(column("tokens").sum() + rejected_tokens.sum()) - datums,
        image_tokens=int(column("positions").sum()),
        weighted_tokens=int(column("text_targets").sum()),
    )


def _token_weights(sample: Sample, weights: Weights) -> NDArray[np.float64]:
    """The weight of each of a sample's tokens as a target, not shifted."""
    if weights not in ("token", "example"):
        raise UsageError(f'weights is {weights!r}: choose "token" or "example"')
    has_loss = np.asarray(sample.labels != IGNORE_INDEX, np.float64)
    if weights == "token":
        return has_loss
    # Nothing predicts the first token, so it is no target.
    return has_loss / max(1, int(has_loss[1:].sum()))


def _datum(sample: Sample, geometry: Geometry, token_weights: NDArray[np.float64]) -> "Datum":
    """All tokens but the last, as chunks of text and images, with targets shifted by one."""
    from tinker import types

    _check_media(sample, geometry)
    ids = sample.input_ids.tolist()
    chunks: list[ModelInputChunk] = []
    targets: list[int] = []
    weights: list[float] = []
    start = 0
    for image, (data, grid) in zip(sample.images, stored_images(sample), strict=True):
        text = slice(start, image.span.start)
        image_chunk = _image_chunk(sample, data, grid, geometry)
        if ids[text]:
            chunks.append(types.EncodedTextChunk(tokens=ids[text]))
        chunks.append(image_chunk)
        targets += ids[text] + [0] * image_chunk.length
        weights += token_weights[text].tolist() + [0.0] * image_chunk.length
        start = image.span.end
    # The last token is a target, so it is no image's.
    if ids[start:-1]:
        chunks.append(types.EncodedTextChunk(tokens=ids[start:-1]))
    targets += ids[start:]
    weights += token_weights[start:].tolist()

    shape = [len(targets) - 1]
    return types.Datum(
        model_input=types.ModelInput(chunks=chunks),
        loss_fn_inputs={
            "target_tokens": types.TensorData(data=targets[1:], dtype="int64", shape=shape),
            "weights": types.TensorData(data=weights[1:], dtype="float32", shape=shape),
        },
    )


def _check_media(sample: Sample, geometry: Geometry) -> None:
    """Refuse videos, and images for any model whose count of tokens on Tinker is not known."""
    if sample.images and not isinstance(rule_for([sample], geometry), GridRule):
        raise DatasetError(
            f"sample {sample.sample_id} has images for a {geometry.family} model, and Tinker's "
            "count of tokens is known only for Qwen-VL's: build with the served model as --model"
        )
    if own_videos(sample):
        raise DatasetError(
            f"sample {sample.sample_id} has a video, and Tinker takes only images: build with "
            "--template chatml, which gives each frame as an image"
        )


def _image_chunk(sample: Sample, data: bytes, grid: Grid, geometry: Geometry) -> "ImageChunk":
    """An image's chunk, with the count of tokens that the service will find from its bytes.

    The stored file goes as it is, unless it is too large or only a resampled one would come out at
    `grid`. None does where a cap held the image under the model's minimum: it then counts more.
    """
    from tinker import types

    stored_size = open_picture(data).size
    stored_grid = _served_grid(stored_size, geometry)
    is_too_large = len(data) > _MAX_IMAGE_BYTES
    size = stored_size
    may_resample = stored_grid is None or _served_grid(grid.size, geometry) == grid
    if may_resample and (stored_grid != grid or is_too_large):
        size = grid.size
    served_grid = _served_grid(size, geometry)
    if served_grid is None:
        raise DatasetError(
            f"sample {sample.sample_id} has an image of {stored_size[0]}x{stored_size[1]} pixels, "
            f"thinner than the {_MAX_ASPECT} to 1 that the model takes: build with --max-long-edge "
            f"{_MAX_ASPECT * geometry.step} or less"
        )
    if size != stored_size or is_too_large:
        data = _within_limit(sample, decode_picture(data, size))
    return types.ImageChunk(
        data=data,
        format="png" if extension_of(data) == "png" else "jpeg",
        expected_tokens=served_grid.positions,
    )


def _within_limit(sample: Sample, picture: Image.Image) -> bytes:
    """The most faithful file of the picture that the service takes."""
    for options in _ENCODINGS:
        file = io.BytesIO()
        picture.save(file, **options)
        if file.tell() <= _MAX_IMAGE_BYTES:
            return file.getvalue()
    raise DatasetError(
        f"sample {sample.sample_id} has an image of {picture.width}x{picture.height} pixels, which "
        "does not fit in the 2 MiB that Tinker takes: build with a lower --max-long-edge"
    )


def _served_grid(size: tuple[int, int], geometry: Geometry) -> Grid | None:
    """The grid that the served model gives an image of that size, or `None` if it refuses it."""
    if max(size) > _MAX_ASPECT * min(size):
        return None
    return fit_grid(*size, None, geometry)
