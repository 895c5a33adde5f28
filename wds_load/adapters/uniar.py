"""Training UniAR on a batch of codes.

UniAR's own `forward` gives no loss for images and takes no packed row, so the step is assembled
here from the model's parts. `uniar_loss` is the whole step, `uniar_log_probs` the same unreduced,
and `uniar_inputs` has the tensors for a step of your own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from wds_load.adapters.model_checks import check_model, uses_flash_attention
from wds_load.adapters.transitions import additive_mask
from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError, UsageError
from wds_load.format.sample import IGNORE_INDEX

# The parts of the vision tower that make codes from pixels. The rest make features from codes.
_ENCODER_PARTS = ("blocks", "patch_embed", "pos_embed", "bsq_input_proj")


def uniar_loss(model: nn.Module, batch: Batch, *, code_weight: float = 1.0) -> Tensor:
    """The batch's share of: a text token's mean loss, plus `code_weight` times a generated bit's.

    The shares of an update's batches, on all ranks, add up to those means. A loop calls `backward`
    on `uniar_loss(model, batch) * batch.loss_scale`; `Trainer` takes it as its `batch_loss`.
    """
    log_probs = uniar_log_probs(model, batch)
    text_sum = -(log_probs * (batch.labels != IGNORE_INDEX)).sum()
    bit_sum = -(log_probs * batch.generated_sequence_mask).sum()
    position_sum = bit_sum / prod(batch.code_spec.shape)
    return batch.loss(text_sum, code_weight * position_sum) / batch.loss_scale


def uniar_log_probs(model: nn.Module, batch: Batch, mask: Tensor | None = None) -> Tensor:
    """float32 `[rows, length]`: the log-probability of each label and each generated position.

    It is not shifted, a position's is the sum over its bits, and other places have 0. `mask`, as
    `causal_mask` and `blinded_mask` give it, replaces the usual one.
    """
    uniar = find_uniar(model)
    check_codes(uniar, batch)
    check_model(batch, uniar)
    if batch.for_generation:
        raise UsageError("prompts have nothing to score: give the batch that they came from")
    if mask is not None and uses_flash_attention(uniar.model.language_model.config):
        raise UsageError(
            "flash attention takes no such mask: load the model with attn_implementation='sdpa'"
        )
    _check_encoder_is_frozen(model, uniar)

    def forward(*_: Any, **__: Any) -> Tensor:
        with _accelerate_autocast(uniar):
            return _log_probs(uniar, batch, mask)

    # DDP and FSDP act only around a call of the model, so the step runs as its `forward`.
    with _replaced_method(uniar, "forward", forward), uniar_from_codes(uniar):
        log_probs: Tensor = model(batch.input_ids)
    return log_probs


def _accelerate_autocast(uniar: Any) -> AbstractContextManager[Any]:
    """The mixed precision that Accelerate has put round the model's own `forward`, if any."""
    if "_original_forward" not in vars(uniar):
        return nullcontext()
    from accelerate.utils import get_mixed_precision_context_manager

    autocast: AbstractContextManager[Any] = get_mixed_precision_context_manager(native_amp=True)
    return autocast


def _log_probs(uniar: Any, batch: Batch, mask: Tensor | None) -> Tensor:
    """The forward pass. Every module runs, if only on no positions, so ranks stay in step."""
    bits = batch.visual_codes
    text_hidden, code_hidden = _hidden_states(uniar, batch, bits, mask)

    # Each place is predicted from the hidden state of the place before it.
    labels = batch.labels[:, 1:]
    is_text = labels != IGNORE_INDEX
    text_logits = uniar.lm_head(text_hidden[:, :-1][is_text])
    token_losses = cross_entropy(text_logits.float(), labels[is_text], reduction="none")

    is_code = batch.generated_sequence_mask[:, 1:]
    target_bits = bits[batch.generated_flat_mask].flatten(1).long()
    bit_logits = uniar.output_layer_vistok(code_hidden[:, :-1][is_code]).reshape(-1, 2)
    bit_losses = cross_entropy(bit_logits.float(), target_bits.flatten(), reduction="none")

    log_probs = token_losses.new_zeros(batch.input_ids.shape)
    log_probs[:, 1:][is_text] = -token_losses
    log_probs[:, 1:][is_code] = -bit_losses.view_as(target_bits).sum(1)
    return log_probs


def _hidden_states(
    uniar: Any, batch: Batch, bits: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The inputs of the head for text and of the head for codes, each `[rows, length, hidden]`."""
    backbone = uniar.model.language_model
    is_image = batch.image_sequence_mask
    features, deepstack_features = uniar.model.visual(bits)
    embeds = backbone.embed_tokens(batch.input_ids)
    embeds = embeds.masked_scatter(is_image[..., None], features.to(embeds.dtype))

    captured: dict[str, Any] = {}

    def capture_layer_arguments(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        captured["layer_arguments"] = kwargs

    def capture_norm_input(_: nn.Module, args: tuple[Tensor]) -> None:
        captured["before_norm"] = args[0]

    with (
        backbone.layers[0].register_forward_pre_hook(capture_layer_arguments, with_kwargs=True),
        backbone.norm.register_forward_pre_hook(capture_norm_input),
    ):
        text_hidden = backbone(
            inputs_embeds=embeds,
            attention_mask=_backbone_mask(batch, mask, embeds.dtype),
            position_ids=torch.cat([batch.text_position_ids[None], batch.position_ids]),
            visual_pos_masks=is_image,
            deepstack_visual_embeds=deepstack_features,
            use_cache=False,
        ).last_hidden_state

    # These layers are of the backbone's class, so the mask and positions that transformers made
    # for its kernel serve them too. `visual_transformer_pred` would let packed samples mix.
    code_hidden = captured["before_norm"]
    for layer in getattr(uniar, "visual_decoder", ()):
        code_hidden = layer(code_hidden, **captured["layer_arguments"])
    return text_hidden, code_hidden


def _backbone_mask(batch: Batch, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The caller's mask in additive form, or else the cheapest that keeps samples apart."""
    if mask is not None:
        return additive_mask(mask, dtype) if mask.dtype == torch.bool else mask.to(dtype)
    if batch.packed:
        # With no mask, transformers separates samples where the plain positions restart.
        return None
    # No token sees padding on its right, and a mask of ones keeps the fastest kernels.
    return torch.ones_like(batch.input_ids)


@dataclass(frozen=True)
class UniARInputs:
    """A batch's codes and bit targets: `hidden[rows, columns]` predicts `target_bits`."""

    #: int64 `[positions, 4, 4]`, of all images: what UniAR's visual decoder takes.
    code_indices: Tensor
    #: uint8 `[positions, 4, 4, 64]`, of all images: what `bsq_indices_to_features` takes.
    code_bits: Tensor
    #: bool `[rows, length]`: where those positions are, in order.
    image_mask: Tensor
    #: int64 `[generated]`: the place before each generated position.
    rows: Tensor
    columns: Tensor
    #: int64 `[generated, 4, 4, 64]`.
    target_bits: Tensor
    #: What to multiply the loss by: 0 for a repeated batch, else 1.
    weight: float


def uniar_inputs(batch: Batch) -> UniARInputs:
    """A batch's codes and targets, on its device. It may be padded, bucketed or packed."""
    spec = batch.code_spec
    if spec.type != "bits" or spec.shape[-1] > 64:
        raise DatasetError(
            f"UniAR takes codes of up to 64 bits, and these are {spec.type} of shape {spec.shape}: "
            "build the dataset with a UniAR checkpoint as --model, and without --vision pixels"
        )
    bits = batch.visual_codes
    rows, columns = batch.generated_sequence_mask.nonzero(as_tuple=True)
    return UniARInputs(
        code_indices=_bits_to_integers(batch.visual_codes_packed, spec.shape[-1]),
        code_bits=bits,
        image_mask=batch.image_sequence_mask,
        rows=rows,
        columns=columns - 1,
        target_bits=bits[batch.generated_flat_mask].long(),
        weight=0.0 if batch.repeated else 1.0,
    )


def _bits_to_integers(packed: Tensor, width: int) -> Tensor:
    """uint8 `[..., bytes]` to int64 `[...]`. The first bit is the highest: of 64, the sign."""
    integers = torch.zeros(packed.shape[:-1], dtype=torch.int64, device=packed.device)
    for index, byte in enumerate(packed.unbind(-1)):
        used_bits = min(8, width - 8 * index)
        integers = (integers << used_bits) | (byte >> (8 - used_bits))
    return integers


def find_uniar(model: nn.Module) -> Any:
    """The UniAR model itself, inside any of DDP, FSDP, PEFT and `torch.compile`."""
    for module in model.modules():
        if "output_layer_vistok" in dict(module.named_children()):
            return module
    raise UsageError(
        f"the model is a {type(model).__name__} with no head for codes: give a "
        "UniARForConditionalGeneration whose config has vistok_pred"
    )


def check_codes(uniar: Any, batch: Batch) -> None:
    """Refuse codes of another shape than the model's, which it might reshape unnoticed."""
    config = uniar.config.vision_config
    levels = 1 + len(config.deepstack_visual_indexes)
    shape = (levels, config.spatial_merge_size**2, config.bsq_dim)
    spec = batch.code_spec
    if spec.type != "bits" or tuple(spec.shape) != shape:
        raise DatasetError(
            f"this model takes bits of shape {shape}, and the codes are {spec.type} of shape "
            f"{spec.shape}: build with its checkpoint as --model, and without --vision pixels"
        )


def uniar_freeze_encoder(model: nn.Module) -> None:
    """Freeze what makes codes from pixels. It gets no gradient, for which DDP would wait."""
    for parameter in _encoder_parameters(find_uniar(model)):
        parameter.requires_grad_(False)


def _check_encoder_is_frozen(model: nn.Module, uniar: Any) -> None:
    if not isinstance(model, DistributedDataParallel) or model.find_unused_parameters:
        return
    if any(parameter.requires_grad for parameter in _encoder_parameters(uniar)):
        raise UsageError(
            "DDP would wait for gradients of UniAR's image encoder, which codes do not pass "
            "through: call uniar_freeze_encoder(model) before wrapping the model"
        )


def _encoder_parameters(uniar: Any) -> list[nn.Parameter]:
    named = uniar.model.visual.named_parameters()
    return [parameter for name, parameter in named if name.startswith(_ENCODER_PARTS)]


@contextmanager
def uniar_from_codes(model: nn.Module) -> Iterator[None]:
    """Within this, UniAR's own methods take `visual_codes` as their `pixel_values`.

    They also work in float32, and `generate_visual` works without flash attention.
    """
    uniar = find_uniar(model)
    tower = uniar.model.visual
    predict = uniar.visual_transformer_pred

    def features(bits: Tensor, *_: Any, **__: Any) -> Any:
        return tower.bsq_indices_to_features(bits, with_merger=True)

    def predict_causally(
        hidden: Tensor, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        # UniAR hands a mask of padding to its layers as it is, which only flash attention reads.
        needs_full_mask = not uses_flash_attention(uniar.model.language_model.config)
        if needs_full_mask and attention_mask is not None and attention_mask.ndim == 2:
            diagonal = torch.eye(attention_mask.shape[1], dtype=torch.bool, device=hidden.device)
            allowed = (attention_mask.bool()[:, None, None] | diagonal).tril()
            attention_mask = additive_mask(allowed, hidden.dtype)
        return predict(hidden, attention_mask, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(_replaced_method(tower, "forward", features))
        stack.enter_context(_replaced_method(uniar, "visual_transformer_pred", predict_causally))
        for name, module in tower.named_modules():
            if name.rpartition(".")[2].startswith("bsq_output_proj"):
                stack.enter_context(module.register_forward_pre_hook(_cast_to_own_dtype))
        yield


def _cast_to_own_dtype(projection: Any, args: tuple[Tensor]) -> Tensor:
    """Cast codes to a projection's dtype. UniAR casts them to bfloat16, whatever that is."""
    return args[0].to(projection.norm.weight.dtype)


@contextmanager
def _replaced_method(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give one module another method for a while. Its hooks and wrappers stay in effect."""
    attributes = vars(module)
    previous = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous
