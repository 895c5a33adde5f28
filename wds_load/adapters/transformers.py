"""A batch as the keyword arguments of a transformers model: Qwen3-VL, or one for text alone."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wds_load.adapters.pictures import decode_picture, geometry_for, stored_images
from wds_load.batch.batch import Batch
from wds_load.format.sample import IGNORE_INDEX, Grid

_DECODING_THREADS = 8
_INLINE_CODES = "; if --code-offset put the codes in input_ids, pass text_only=True"


def transformers_inputs(batch: Batch, *, text_only: bool = False) -> dict[str, Any]:
    """For `model(**inputs)` or, from `batch.prompts()`, for `model.generate(**inputs)`.

    Tensors are on the batch's device. A repeated batch has no labels, and a loss of 0.
    `text_only` is for images whose codes are in `input_ids`.
    """
    pictured = not text_only and any(sample.images for sample in batch.samples)
    inputs: dict[str, Any] = {"input_ids": batch.input_ids}
    if pictured:
        inputs |= {"pixel_values": _pixel_values(batch), "image_grid_thw": batch.image_grid_thw}
    if batch.for_generation:
        # `generate` counts positions by itself, and must know where the images are to do it.
        if pictured and _takes_token_types():
            inputs["mm_token_type_ids"] = batch.image_sequence_mask.long()
        return inputs | {"attention_mask": batch.attention_mask}

    # Samples in one row are kept apart only where plain positions restart, and only if there is
    # neither a mask nor a cache.
    positions = batch.text_position_ids
    if pictured:
        positions = torch.cat([positions[None], batch.position_ids])
    if not batch.packed:
        inputs["attention_mask"] = batch.attention_mask.clone()
        # A filler row that attends to nothing is 0 / 0 in some kernels.
        inputs["attention_mask"][len(batch) :, 0] = 1
    labels = torch.full_like(batch.labels, IGNORE_INDEX) if batch.repeated else batch.labels
    return inputs | {
        "position_ids": positions,
        "labels": labels,
        # The loss is still the mean, except that over no labels it is 0 and not NaN.
        "num_items_in_batch": (labels[:, 1:] != IGNORE_INDEX).sum().clamp(min=1),
        "use_cache": False,
    }


@cache
def _takes_token_types() -> bool:
    """transformers 4.57 refuses the argument that later versions need."""
    from transformers import Qwen3VLForConditionalGeneration

    forward = inspect.signature(Qwen3VLForConditionalGeneration.forward)
    return "mm_token_type_ids" in forward.parameters


def _pixel_values(batch: Batch) -> Tensor:
    """Patches cross to the device as bytes, an eighth of their final size."""
    geometry = geometry_for(batch.samples, batch.geometry)
    images = [image for sample in batch.samples for image in stored_images(sample, _INLINE_CODES)]
    with ThreadPoolExecutor(_DECODING_THREADS, "wds-decode") as threads:
        patches = np.concatenate(list(threads.map(lambda image: _patches(*image), images)))
    mean, std = torch.tensor([geometry.mean, geometry.std]).to(batch.device)[..., None, None]
    values = torch.from_numpy(patches).to(batch.device).float().div_(255).sub_(mean).div_(std)
    return values.expand(-1, -1, geometry.temporal_patch, -1).flatten(1)


def _patches(data: bytes, grid: Grid) -> NDArray[np.uint8]:
    """`[patches, channel, 1, pixel]`: position by position, and row by row inside one."""
    pixels = np.asarray(decode_picture(data, grid.size))
    cut = pixels.reshape(grid.rows, grid.merge, grid.patch, grid.cols, grid.merge, grid.patch, 3)
    return cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, grid.patch**2)
