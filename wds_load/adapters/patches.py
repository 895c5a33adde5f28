"""Qwen-VL's pixel arguments: images and videos as flat lists of patches.

A build's cap decides an image's grid as well as the model does, so the patches are cut here and
not by transformers' image processor, which would choose a size of its own.
"""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wds_load.adapters.pictures import INLINE_CODES, decode_picture, in_threads, stored_images
from wds_load.batch.batch import Batch
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.images.videos import own_videos
from wds_load.layout.turns import Clip

Stored = tuple[bytes, Grid]
# In `mm_token_type_ids`.
_IMAGE, _VIDEO = 1, 2


def patch_inputs(batch: Batch, rule: ImageRule) -> dict[str, Any]:
    geometry, device = rule.geometry, batch.device
    images: list[Stored] = []
    frames: list[Stored] = []
    clips: list[Clip] = []
    types = np.zeros(batch.input_ids.shape, np.int64)
    for sample, (row, column) in zip(batch.samples, batch.places, strict=True):
        stored, videos = stored_images(sample, INLINE_CODES), own_videos(sample)
        framed = {place for places in videos for place in places}
        images += [image for place, image in enumerate(stored) if place not in framed]
        clips += videos.values()
        for places in videos:
            frames += [stored[place] for place in places]
            frames += frames[-1:] * (-len(places) % geometry.temporal_patch)
        for place, image in enumerate(sample.images):
            span = image.span.moved(column)
            types[row, span.start : span.end] = _VIDEO if place in framed else _IMAGE

    inputs: dict[str, Any] = {}
    if images:
        inputs["pixel_values"] = pixel_values(images, 1, geometry, device)
        inputs["image_grid_thw"] = torch.tensor([grid.thw for _, grid in images]).to(device)
    if clips:
        merged = geometry.temporal_patch
        grids = [(-(-clip.frames // merged), *clip.grid.thw[1:]) for clip in clips]
        inputs["pixel_values_videos"] = pixel_values(frames, merged, geometry, device)
        inputs["video_grid_thw"] = torch.tensor(grids).to(device)
        seconds = [rule.video.seconds_per_step(clip) for clip in clips] if rule.video else [None]
        if None not in seconds:
            inputs["second_per_grid_ts"] = torch.tensor(seconds).to(device)
    # `generate` counts positions by itself, and must know where the images are to do it.
    if batch.for_generation and _takes_token_types():
        inputs["mm_token_type_ids"] = torch.from_numpy(types).to(device)
    return inputs


def pixel_values(
    frames: Sequence[Stored], merged: int, geometry: Geometry, device: torch.device
) -> Tensor:
    """Normalised patches, each of `merged` frames. They cross to the device as bytes."""
    cut = in_threads(lambda frame: _patches(*frame), frames)
    groups = [np.stack(cut[first : first + merged], 2) for first in range(0, len(cut), merged)]
    mean, std = torch.tensor([geometry.mean, geometry.std]).to(device)[..., None, None]
    values = torch.from_numpy(np.concatenate(groups)).to(device).float()
    return (
        values.div_(255).sub_(mean).div_(std).expand(-1, -1, geometry.temporal_patch, -1).flatten(1)
    )


def _patches(data: bytes, grid: Grid) -> NDArray[np.uint8]:
    """`[patches, channel, pixel]`: position by position, and row by row inside one."""
    pixels = np.asarray(decode_picture(data, grid.size))
    cut = pixels.reshape(grid.rows, grid.merge, grid.patch, grid.cols, grid.merge, grid.patch, 3)
    return cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, grid.patch**2)


@cache
def _takes_token_types() -> bool:
    """Whether Qwen-VL takes `mm_token_type_ids`, which transformers 4.57 refuses."""
    from transformers import Qwen3VLForConditionalGeneration

    forward = inspect.signature(Qwen3VLForConditionalGeneration.forward)
    return "mm_token_type_ids" in forward.parameters
