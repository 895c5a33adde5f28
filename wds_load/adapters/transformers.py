"""A batch as the keyword arguments of a transformers model, with a vision tower or without.

DDP waits for a gradient of every parameter, and FSDP gathers a layer's weights from all ranks each
time that it runs. So under a process group, every batch of a run with images takes the tower
exactly once. One with no image gets a *dummy*: a smallest image in its padding, which no real token
attends to and which has no loss, so that it adds zero to every gradient.
"""

import multiprocessing
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import pad

from wds_load.adapters import model_checks
from wds_load.adapters.pictures import demand_images, rule_for
from wds_load.adapters.pixels import dummy_pixel_inputs, pixel_inputs
from wds_load.batch.batch import Batch
from wds_load.batch.grids import packed_edges
from wds_load.batch.transfer import upload
from wds_load.format.sample import IGNORE_INDEX
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.images.tiles import Gemma3Rule, TileRule

Inputs = dict[str, Any]


def transformers_inputs(
    batch: Batch, *, text_only: bool = False, model: Any = None, own_mean: bool = False
) -> Inputs:
    """For `model(**inputs)` or, from `batch.prompts()`, for `model.generate(**inputs)`.

    Tensors are on the batch's device. The model's loss is the batch's share of its update's mean,
    as `Batch.loss` gives it; with `own_mean` it is the mean over this batch alone. `text_only` is
    for images whose codes are in `input_ids`. `model` is the one being trained, bare or wrapped, or
    its config: the batch is then checked against it.
    """
    config = model_checks.config_of(model)
    if model is not None and config is None:
        raise TypeError(f"model is a {type(model).__name__}: give a transformers model or config")
    model_checks.check_model(batch, model, text_only=text_only)
    packed_type = model_checks.check_packing(batch, config) if batch.packed else None

    has_pixels = not text_only and batch.has_images
    in_step = not text_only and batch.run_has_images and _must_stay_in_step(batch, model)
    if not text_only and (has_pixels or batch.run_has_images):
        demand_images(batch)
    rule = rule_for(batch.held_samples, batch.geometry) if has_pixels or in_step else None
    if isinstance(rule, Gemma3Rule):
        model_checks.check_gemma3_images(batch, config)
    has_tiles = isinstance(rule, TileRule)

    if batch.for_generation:
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    else:
        has_patches = rule is not None and not has_tiles
        four_rows = has_patches or packed_type in model_checks.FOUR_ROWS
        inputs = _training_inputs(batch, four_rows, spread_images=has_patches)
        if not own_mean:
            model_checks.check_loss_divisor(batch, model)
            inputs["num_items_in_batch"] = batch.loss_divisor()

    if rule is not None:
        image_token = _image_token(batch, rule, config) if in_step else None
        if has_pixels:
            inputs |= pixel_inputs(batch, rule, None if batch.for_generation else image_token)
        elif image_token is not None:
            inputs = _with_dummy_image(inputs, batch, rule, image_token)
    # Under flash attention, LLaVA and its kin would hand the text's edges to their tower's kernel.
    needs_edges = packed_type in model_checks.RECURRENT or not has_tiles
    if batch.packed and needs_edges and model_checks.takes_edges():
        inputs |= _packed_edges(batch, inputs["input_ids"].shape[1])
    return inputs


def _training_inputs(batch: Batch, four_rows: bool, spread_images: bool) -> Inputs:
    """With `four_rows`, positions are Qwen-VL's: the plain ones, and then its three axes."""
    positions = batch.text_position_ids
    if four_rows:
        axes = batch.position_ids if spread_images else positions.expand(3, -1, -1)
        positions = torch.cat([positions[None], axes])
    # A transform may have given a repeated batch labels again.
    labels = torch.full_like(batch.labels, IGNORE_INDEX) if batch.repeated else batch.labels
    inputs = {
        "input_ids": batch.input_ids,
        "labels": batch.within_samples(labels),
        "position_ids": positions,
        "use_cache": False,
    }
    if not batch.packed:
        mask = batch.attention_mask.clone()
        # A filler row that attends to nothing is 0 / 0 in some kernels.
        mask[len(batch) :, 0].fill_(1)
        inputs["attention_mask"] = mask
    return inputs


def _packed_edges(batch: Batch, width: int) -> Inputs:
    """The edges of a packed row's samples, which recurrent layers and flash attention take."""
    edges = packed_edges(batch.held_samples, width)
    lengths = np.diff(edges)
    numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    cu_seq_lens = upload(torch.from_numpy(edges), batch.device)
    return {
        "seq_idx": upload(torch.from_numpy(numbers)[None], batch.device),
        "cu_seq_lens_q": cu_seq_lens,
        "cu_seq_lens_k": cu_seq_lens,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
    }


def _must_stay_in_step(batch: Batch, model: Any) -> bool:
    """Whether other ranks may wait for this batch's pass through the vision tower."""
    if not dist.is_available():
        return False
    if batch.for_generation:
        # With no backward pass, only sharded weights make ranks wait for each other.
        return dist.is_initialized() and _is_sharded(model)
    # A DataLoader's worker that was not forked has no process group, though its rank has.
    is_worker = multiprocessing.parent_process() is not None
    return dist.is_initialized() or (is_worker and "WORLD_SIZE" in os.environ)


def _is_sharded(model: Any) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in modules)


def _image_token(batch: Batch, rule: ImageRule, config: Any) -> int | None:
    """The id that stands for an image's position. `None` for a model with no vision tower."""
    if config is not None:
        return model_checks.image_token_id(config)
    return None if batch.built_for is None else batch.built_for.control_ids.get(rule.token)


def _with_dummy_image(inputs: Inputs, batch: Batch, rule: ImageRule, token: int) -> Inputs:
    """The inputs with a dummy in the shortest row's padding, which is widened if it is too short.

    Rows are never added, since TRL takes the two halves of the rows for the two sides of pairs.
    """
    count = rule.tile_tokens if isinstance(rule, TileRule) else 1
    rows, width = batch.input_ids.shape
    # A filler row's first token is attended to.
    used = [1] * rows
    for sample, (row, column) in zip(batch.held_samples, batch.held_places, strict=True):
        used[row] = column + len(sample)
    row = used.index(min(used))

    if batch.for_generation:
        # A prompt must end its row, so the new columns go on the left.
        inputs = {name: pad(tensor, (count, 0)) for name, tensor in inputs.items()}
        inputs["input_ids"][:, :count].fill_(batch.held_samples[0].record["pad_id"])
        first = 0
    else:
        first = used[row]
        inputs = _widened(inputs, batch, max(0, first + count - width), first)
    inputs["input_ids"][row, first : first + count].fill_(token)
    if isinstance(rule, Gemma3Rule):
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return inputs | dummy_pixel_inputs(batch, rule, row)


def _widened(inputs: Inputs, batch: Batch, extra: int, used: int) -> Inputs:
    """Copies of the inputs with `extra` columns of padding. A packed row has `used` real tokens."""
    fillers = {
        "input_ids": batch.held_samples[0].record["pad_id"],
        "labels": IGNORE_INDEX,
        "attention_mask": 0,
        "position_ids": 0,
    }
    wider = {
        name: pad(inputs[name], (0, extra), value=value)
        for name, value in fillers.items()
        if name in inputs
    }
    if batch.packed:
        # Its padding counts up from 0, as one more sequence.
        padding = wider["position_ids"][..., used:]
        padding.copy_(torch.arange(padding.shape[-1], device=batch.device))
    return inputs | wider
