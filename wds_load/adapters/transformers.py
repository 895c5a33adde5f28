"""A batch as the keyword arguments of a transformers model, with a vision tower or without."""

from typing import Any

import torch

from wds_load.adapters.packing import FOUR_ROWS, model_type, packing_inputs
from wds_load.adapters.patches import patch_inputs
from wds_load.adapters.pictures import rule_for
from wds_load.adapters.tiles import tile_inputs
from wds_load.batch.batch import Batch
from wds_load.format.sample import IGNORE_INDEX
from wds_load.layout.images.tiles import TileRule


def transformers_inputs(
    batch: Batch, *, text_only: bool = False, model: Any = None
) -> dict[str, Any]:
    """For `model(**inputs)` or, from `batch.prompts()`, for `model.generate(**inputs)`.

    Tensors are on the batch's device. A repeated batch has no labels, and a loss of 0.
    `text_only` is for images whose codes are in `input_ids`. `model` is the one being trained, or
    its config: a packed row is then refused unless that model is known to keep its samples apart.
    """
    inputs: dict[str, Any] = {"input_ids": batch.input_ids}
    three_axes = False
    if batch.packed:
        kind = model_type(batch, model)
        inputs |= packing_inputs(batch, kind, is_certain=model is not None)
        three_axes = kind in FOUR_ROWS
    if not text_only and any(sample.images for sample in batch.samples):
        rule = rule_for(batch.samples, batch.geometry)
        if isinstance(rule, TileRule):
            inputs |= tile_inputs(batch, rule)
        else:
            inputs |= patch_inputs(batch, rule)
            three_axes = True
    if batch.for_generation:
        return inputs | {"attention_mask": batch.attention_mask}

    positions = batch.text_position_ids
    if three_axes:
        axes = positions.expand(3, -1, -1) if text_only else batch.position_ids
        positions = torch.cat([positions[None], axes])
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
