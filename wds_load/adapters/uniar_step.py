"""UniAR's training step. Its own `forward` gives no loss for codes, and takes no packed row."""

from contextlib import ExitStack
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from wds_load.adapters.transitions import additive
from wds_load.adapters.uniar_model import (
    check_codes,
    encoder_parameters,
    find_uniar,
    replaced,
    uniar_from_codes,
    uses_flash,
)
from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.format.sample import IGNORE_INDEX


def uniar_loss(model: nn.Module, batch: Batch, *, code_weight: float = 1.0) -> Tensor:
    """The mean loss of a text token, plus `code_weight` times that of a generated bit.

    For a batch that has its update's totals, this is its share of the means over that update: the
    shares of all steps and ranks add up to them. So it can be `Trainer`'s `batch_loss`. In a loop
    of your own, multiply it by the world size, since DDP and FSDP average over the ranks.
    """
    log_probs = uniar_log_probs(model, batch)
    is_text, is_code = batch.labels != IGNORE_INDEX, batch.generated_sequence_mask
    if batch.update_text_targets is None or batch.update_visual_targets is None:
        tokens, positions = int(is_text[:, 1:].sum()), int(is_code.sum())
    else:
        tokens, positions = batch.update_text_targets, batch.update_visual_targets
    text = (log_probs * is_text).sum() / max(1, tokens)
    codes = (log_probs * is_code).sum() / max(1, positions * prod(batch.code_spec.shape))
    return -(text + code_weight * codes) * (not batch.repeated)


def uniar_log_probs(model: nn.Module, batch: Batch, mask: Tensor | None = None) -> Tensor:
    """float32 `[rows, length]`: the log-probability of each label and each generated position.

    It is not shifted, a position's is the sum over its bits, and other places have 0. `mask`, as
    `causal_mask` and `blinded_mask` give it, replaces the usual one.
    """
    uniar = find_uniar(model)
    check_codes(uniar, batch)
    if batch.for_generation:
        raise UsageError("prompts have nothing to score: give the batch that they came from")
    if mask is not None and uses_flash(uniar):
        raise UsageError(
            "flash attention takes no such mask: load the model with attn_implementation='sdpa'"
        )
    waits = isinstance(model, DistributedDataParallel) and not model.find_unused_parameters
    if waits and any(parameter.requires_grad for parameter in encoder_parameters(uniar)):
        raise UsageError(
            "DDP would wait for gradients of UniAR's image encoder, which codes do not pass "
            "through: call uniar_freeze_encoder(model) before wrapping the model"
        )
    # DDP and FSDP act only around a call of the model, so the step runs as its `forward`.
    step = replaced(uniar, "forward", lambda *_, **__: _log_probs(uniar, batch, mask))
    with step, uniar_from_codes(uniar):
        log_probs: Tensor = model(batch.input_ids)
    return log_probs


def _log_probs(uniar: Any, batch: Batch, mask: Tensor | None) -> Tensor:
    """The forward pass. Every module runs, if only on no positions, so ranks stay in step."""
    bits = batch.visual_codes
    for_text, for_codes = _hidden_states(uniar, batch, bits, mask)
    labels, is_code = batch.labels[:, 1:], batch.generated_sequence_mask[:, 1:]
    is_text = labels != IGNORE_INDEX
    logits = uniar.lm_head(for_text[:, :-1][is_text])
    text = cross_entropy(logits.float(), labels[is_text], reduction="none")

    targets = bits[batch.generated_flat_mask].flatten(1).long()
    logits = uniar.output_layer_vistok(for_codes[:, :-1][is_code]).reshape(-1, 2)
    codes = cross_entropy(logits.float(), targets.flatten(), reduction="none")

    log_probs = text.new_zeros(batch.input_ids.shape)
    log_probs[:, 1:][is_text] = -text
    log_probs[:, 1:][is_code] = -codes.view_as(targets).sum(1)
    return log_probs


def _hidden_states(
    uniar: Any, batch: Batch, bits: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What the head for text reads, and what the head for codes reads."""
    backbone, is_image = uniar.model.language_model, batch.image_sequence_mask
    features, deepstack = uniar.model.visual(bits)
    embeds = backbone.embed_tokens(batch.input_ids)
    embeds = embeds.masked_scatter(is_image[..., None], features.to(embeds.dtype))
    if mask is not None:
        mask = additive(mask, embeds.dtype) if mask.dtype == torch.bool else mask.to(embeds.dtype)
    elif not batch.packed:
        # No token sees padding on its right, and a mask of ones keeps the fastest kernels.
        mask = torch.ones_like(batch.attention_mask)

    seen: dict[str, Any] = {}
    hooks = [
        (backbone.layers[0], lambda _, given, named: seen.update(layer_arguments=named)),
        (backbone.norm, lambda _, given, named: seen.update(before_norm=given[0])),
    ]
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for_text = backbone(
            inputs_embeds=embeds,
            attention_mask=mask,
            # With no mask, samples are kept apart where the plain positions restart.
            position_ids=torch.cat([batch.text_position_ids[None], batch.position_ids]),
            visual_pos_masks=is_image,
            deepstack_visual_embeds=deepstack,
            use_cache=False,
        ).last_hidden_state

    # These layers are of the backbone's class, so the mask and positions that transformers made
    # for its kernel serve them too. `visual_transformer_pred` would let packed samples mix.
    for_codes = seen["before_norm"]
    for layer in getattr(uniar, "visual_decoder", ()):
        for_codes = layer(for_codes, **seen["layer_arguments"])
    return for_text, for_codes
