"""A batch as the keyword arguments of a transformers model, with a vision tower or without."""

from typing import Any

import numpy as np
import torch

from wds_load.adapters import model_checks
from wds_load.adapters.patches import patch_inputs
from wds_load.adapters.pictures import rule_for
from wds_load.adapters.tiles import tile_inputs
from wds_load.batch.batch import Batch
from wds_load.format.sample import IGNORE_INDEX
from wds_load.layout.images.tiles import TileRule


def transformers_inputs(
    batch: Batch, *, text_only: bool = False, model: Any = None, own_mean: bool = False
) -> dict[str, Any]:
    """For `model(**inputs)` or, from `batch.prompts()`, for `model.generate(**inputs)`."""
    config = None
    if model is not None:
        config = model_checks.config_of(model)
        if config is None:
            raise TypeError(
                f"model is a {type(model).__name__}: give a transformers model or config"
            )
        model_checks.check_model(batch, model, text_only=text_only)
    inputs: dict[str, Any] = {"input_ids": batch.input_ids}
    three_axes = False
    if batch.packed:
        kind = model_checks.check_packing(batch, config)
        three_axes = kind in model_checks.FOUR_ROWS
        if model_checks.takes_edges():
            lengths = np.diff(batch.cu_seqlens.cpu().numpy())
            numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
            inputs |= {
                "seq_idx": torch.from_numpy(numbers)[None].to(batch.device),
                **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.cu_seqlens),
                **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
            }
    if not text_only and batch.has_images:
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
    if not own_mean:
        model_checks.check_loss_divisor(batch, model)
        inputs["num_items_in_batch"] = batch.loss_divisor()
    return inputs | {"position_ids": positions, "labels": labels, "use_cache": False}
