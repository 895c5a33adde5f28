"""A batch as the keyword arguments of a transformers model, with a vision tower or without.

DDP waits for a gradient of every parameter, and FSDP gathers a layer's weights from all ranks each
time that it runs. So under a process group, every batch of a run with images takes the tower
exactly once. One with no image gets a *dummy*: a smallest image in its padding, which no real token
attends to and which has no loss, so that it adds zero to every gradient.
"""

import multiprocessing
import os
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from wds_load.adapters import model_checks, packing
from wds_load.adapters.pictures import demand_images, rule_for
from wds_load.adapters.pixels import dummy_pixel_inputs, pixel_inputs
from wds_load.adapters.processed import demand_processing, processor_dummy, processor_inputs
from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError
from wds_load.format.sample import IGNORE_INDEX
from wds_load.layout.images.grids import GridRule
from wds_load.layout.images.processors import STORED, ProcessorRule
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.images.tiles import SmolVLMRule

Inputs = dict[str, Any]

_TOKEN_TYPES = "mm_token_type_ids"


def transformers_inputs(
    batch: Batch, *, text_only: bool = False, model: Any = None, own_mean: bool = False
) -> Inputs:
    """For `model(**inputs)` or, from `batch.prompts()`, for `model.generate(**inputs)`.

    Tensors are on the batch's device. The model's loss is the batch's share of its update's mean,
    as `Batch.loss` gives it; with `own_mean` it is the mean over this batch alone. `text_only` is
    for images whose codes are in `input_ids`. `model` is the one being trained, bare or wrapped, or
    its config: the batch is then checked against it. A packed batch needs the model itself.
    Its generation config gains the tokens on which the dataset's answers end.
    """
    if model is not None and model_checks.config_of(model) is None:
        raise TypeError(f"model is a {type(model).__name__}: give a transformers model or config")
    if batch.geometry and batch.geometry.family == "janus" and batch.generated_flat_mask.any():
        raise DatasetError(
            "this batch has images to draw, and Janus's forward() has no loss for those: use its "
            "generation head, as docs/reference/codes.md does"
        )
    model_checks.check_model(batch, model, text_only=text_only)
    if not batch.for_generation:
        model_checks.check_targets_are_tokens(batch, "a transformers model's forward()")
        if model is not None:
            model_checks.stop_where_answers_end(model, model_checks.datasets_of(batch))
    inputs_of = partial(_model_inputs, model=model, text_only=text_only)
    if batch.packed:
        packing.check_packing(batch, model, inputs_of, text_only=text_only)
    inputs = inputs_of(batch)
    if not (batch.for_generation or own_mean):
        model_checks.check_loss_divisor(batch, model)
        model_checks.weigh_router_loss(batch, model)
        inputs["num_items_in_batch"] = batch.loss_divisor()
    return inputs


def _model_inputs(batch: Batch, model: Any, text_only: bool) -> Inputs:
    config = model_checks.config_of(model)
    has_pixels = not text_only and batch.has_images
    in_step = not text_only and batch.run_has_images and _must_stay_in_step(batch, model)
    may_have_images = not text_only and (has_pixels or batch.run_has_images)
    # A processor gives token types to a batch of text too.
    has_processor = may_have_images and batch.geometry and STORED in batch.geometry.processor
    if may_have_images:
        (demand_processing if has_processor else demand_images)(batch)

    inputs = _text_inputs(batch)
    needs_rule = has_pixels or in_step or has_processor
    rule = rule_for(batch.held_samples, batch.geometry) if needs_rule else None
    if rule is not None:
        model_checks.check_image_attention(config)
        image_token = _image_token(batch, rule, config) if in_step else None
        if image_token is not None and not has_pixels:
            inputs = _with_dummy_image(inputs, batch, rule, image_token)
        elif isinstance(rule, ProcessorRule):
            inputs |= processor_inputs(batch, rule)
        elif has_pixels:
            inputs |= pixel_inputs(batch, rule, None if batch.for_generation else image_token)
    elif _trains_on_token_types(batch, model):
        inputs[_TOKEN_TYPES] = torch.zeros_like(batch.input_ids)

    if batch.packed:
        return inputs | _packed_inputs(batch, inputs, model, rule if has_pixels else None)
    if has_pixels and _has_videos_as_images(batch, inputs):
        inputs["position_ids"] = batch.position_ids
    return inputs


def _trains_on_token_types(batch: Batch, model: Any) -> bool:
    """Molmo 2 insists on its processor's token types, even in a run that has only text."""
    forward = getattr(model_checks.unwrap(model), "forward", None)
    if batch.for_generation or not (forward and batch.geometry):
        return False
    return STORED in batch.geometry.processor and _TOKEN_TYPES in signature(forward).parameters


def _text_inputs(batch: Batch) -> Inputs:
    """Only a packed row has positions. A model counts those of padded rows in its own way."""
    if batch.for_generation:
        return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    # A transform may have given a repeated batch labels again.
    labels = torch.full_like(batch.labels, IGNORE_INDEX) if batch.repeated else batch.labels
    inputs = {
        "input_ids": batch.input_ids,
        "labels": batch.within_samples(labels),
        "use_cache": False,
    }
    if batch.packed:
        return inputs | {"position_ids": batch.text_position_ids}
    mask = batch.attention_mask.clone()
    # A filler row that attends to nothing is 0 / 0 in some kernels.
    mask[len(batch) :, 0].fill_(1)
    return inputs | {"attention_mask": mask}


def _packed_inputs(batch: Batch, inputs: Inputs, model: Any, rule: ImageRule | None) -> Inputs:
    """A packed row's positions and edges. `rule` is that of its images, if it has any."""
    packed: Inputs = {}
    get_rope_index = packing.rope_index_of(model)
    if get_rope_index is not None:
        plain = inputs["position_ids"]
        if rule is None:
            axes = plain.expand(3, -1, -1)
        elif isinstance(rule, GridRule):
            # These equal Qwen-VL's own, and need no wait for the device.
            axes = batch.position_ids
        else:
            axes = packing.axis_positions(batch, inputs, get_rope_index)
        # Such models find a row's samples by plain positions, given before the axes.
        packed["position_ids"] = torch.cat([plain[None], axes])

    # Under flash attention, LLaVA and its kin would hand the text's edges to their tower's kernel.
    is_flash = model_checks.uses_flash_attention(model_checks.config_of(model))
    tower_takes_edges = is_flash and "pixel_values" in inputs and get_rope_index is None
    if model_checks.takes_edges() and not tower_takes_edges:
        packed |= packing.edge_inputs(batch, inputs["input_ids"].shape[1])
    return packed


def _has_videos_as_images(batch: Batch, inputs: Inputs) -> bool:
    """Whether `pixel_inputs` gave Qwen-VL's videos as images, so that it cannot count positions."""
    return inputs["input_ids"] is not batch.input_ids


def _must_stay_in_step(batch: Batch, model: Any) -> bool:
    """Whether other ranks may wait for this batch's pass through the vision tower."""
    if not dist.is_available():
        return False
    if batch.for_generation:
        # With no backward pass, only sharded weights make ranks wait for each other.
        return dist.is_initialized() and model_checks.is_sharded(model)
    # A DataLoader's worker that was not forked has no process group, though its rank has.
    is_worker = multiprocessing.parent_process() is not None
    return dist.is_initialized() or (is_worker and "WORLD_SIZE" in os.environ)


def _image_token(batch: Batch, rule: ImageRule, config: Any) -> int | None:
    """The id that stands for an image's position. `None` for a model with no vision tower."""
    if isinstance(rule, ProcessorRule) and (config is None or config.sub_configs):
        return rule.stored.ids[rule.token]
    if config is not None:
        return model_checks.image_token_id(config)
    return None if batch.built_for is None else batch.built_for.control_ids.get(rule.token)


def _with_dummy_image(inputs: Inputs, batch: Batch, rule: ImageRule, token: int) -> Inputs:
    """The inputs with a dummy in the shortest row's padding, which is widened if it is too short.

    Rows are never added, since TRL takes the two halves of the rows for the two sides of pairs.
    """
    rows, width = batch.input_ids.shape
    # A filler row's first token is attended to.
    used = [1] * rows
    for sample, (row, column) in zip(batch.held_samples, batch.held_places, strict=True):
        used[row] = column + len(sample)
    row = used.index(min(used))

    token_types: Inputs = {}
    if isinstance(rule, ProcessorRule):
        ids, pixels, token_types = processor_dummy(batch, rule)
    else:
        length = rule.tile_tokens if isinstance(rule, SmolVLMRule) else 1
        ids = batch.input_ids.new_full((length,), token)
        pixels = dummy_pixel_inputs(batch, rule, row)
        if isinstance(rule, GridRule) and model_checks.takes_token_types():
            token_types = {_TOKEN_TYPES: 0}

    count = len(ids)
    if batch.for_generation:
        # A prompt must end its row, so the new columns go on the left.
        inputs = {name: pad(tensor, (count, 0)) for name, tensor in inputs.items()}
        inputs["input_ids"][:, :count].fill_(batch.held_samples[0].record["pad_id"])
        first = 0
    else:
        first = used[row]
        inputs = _widened(inputs, batch, max(0, first + count - width), first)
    inputs |= {name: torch.zeros_like(inputs["input_ids"]) for name in token_types}
    for name, values in (token_types | {"input_ids": ids}).items():
        inputs[name][row, first : first + count] = values
    return inputs | pixels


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
