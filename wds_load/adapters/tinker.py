"""Samples as the `Datum`s of Tinker's supervised and preference training."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from wds_load.adapters.pictures import decode_picture, geometry_for, rule_for, stored_images
from wds_load.batch.batch import Batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError, UsageError
from wds_load.format.image_files import open_picture
from wds_load.format.manifest import Geometry
from wds_load.format.sample import IGNORE_INDEX, Grid, Sample
from wds_load.layout.images.grid import GridRule, fit_grid
from wds_load.layout.images.videos import own_videos

if TYPE_CHECKING:
    from tinker.types import Datum, ImageChunk, ModelInputChunk

# Qwen's image processor refuses anything thinner.
_MAX_ASPECT = 200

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
    sequences = [sequence for sample in batch.samples for sequence in sample.sequences]
    geometry = geometry_for(sequences, batch.geometry)
    return [
        _datum(sequence, geometry, _token_weights(sequence, weights) * (not batch.repeated))
        for sequence in sequences
    ]


def tinker_totals(dataset: Source) -> TinkerTotals:
    """What an epoch would send to Tinker, counted from the index alone."""
    dataset = Dataset(dataset)
    tokens, rejected, positions, targets = (
        dataset.catalog.counts.column(name, dataset.rows)
        for name in ("tokens", "rejected_tokens", "positions", "text_targets")
    )
    datums = len(dataset) + int(np.count_nonzero(rejected))
    length = int(tokens.sum() + rejected.sum()) - datums
    return TinkerTotals(datums, length, int(positions.sum()), int(targets.sum()))


def _token_weights(sample: Sample, weights: Weights) -> NDArray[np.float64]:
    if weights not in ("token", "example"):
        raise UsageError(f'weights is {weights!r}: choose "token" or "example"')
    trained = np.asarray(sample.labels != IGNORE_INDEX, np.float64)
    # Nothing predicts the first token, so it is no target.
    return trained / max(1, int(trained[1:].sum())) if weights == "example" else trained


def _datum(sample: Sample, geometry: Geometry, token_weights: NDArray[np.float64]) -> "Datum":
    from tinker import types

    _check_media(sample, geometry)
    ids, trained = sample.input_ids.tolist(), token_weights.tolist()
    chunks: list[ModelInputChunk] = []
    targets: list[int] = []
    weights: list[float] = []
    start = 0
    for image, (data, grid) in zip(sample.images, stored_images(sample), strict=True):
        text, chunk = slice(start, image.span.start), _image_chunk(sample, data, grid, geometry)
        chunks += [types.EncodedTextChunk(tokens=ids[text]), chunk]
        targets += ids[text] + [0] * chunk.length
        weights += trained[text] + [0.0] * chunk.length
        start = image.span.end
    # An image is never last: `<|vision_end|>` follows it.
    if ids[start:-1]:
        chunks.append(types.EncodedTextChunk(tokens=ids[start:-1]))
    targets, weights = (targets + ids[start:])[1:], (weights + trained[start:])[1:]
    return types.Datum(
        model_input=types.ModelInput(chunks=chunks),
        loss_fn_inputs={
            "target_tokens": types.TensorData(data=targets, dtype="int64", shape=[len(targets)]),
            "weights": types.TensorData(data=weights, dtype="float32", shape=[len(weights)]),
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

    The stored file goes as it is, unless only a resampled one would come out at `grid`. Neither
    does where a cap held the image under the model's minimum, and it then counts more tokens.
    """
    from tinker import types

    def found_for(size: tuple[int, int]) -> Grid | None:
        return fit_grid(*size, None, geometry) if max(size) <= _MAX_ASPECT * min(size) else None

    picture = open_picture(data)
    found, png = found_for(picture.size), picture.format == "PNG"
    if found != grid and (found is None or found_for(grid.size) == grid):
        buffer = io.BytesIO()
        decode_picture(data, grid.size).save(buffer, "PNG", compress_level=3)
        data, found, png = buffer.getvalue(), found_for(grid.size), True
    if found is None:
        raise DatasetError(
            f"sample {sample.sample_id} has an image of {picture.width}x{picture.height} pixels, "
            f"thinner than the {_MAX_ASPECT} to 1 that the model takes: build with --max-long-edge "
            f"{_MAX_ASPECT * geometry.step} or less"
        )
    return types.ImageChunk(
        data=data, format="png" if png else "jpeg", expected_tokens=found.positions
    )
