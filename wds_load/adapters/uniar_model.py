"""UniAR's model as the adapters need it: found in its wrappers, and reading codes for pixels."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wds_load.adapters.transitions import additive
from wds_load.batch.batch import Batch
from wds_load.errors import DatasetError, UsageError

# The parts of the vision tower that make codes from pixels. The rest make features from codes.
_ENCODER = ("blocks", "patch_embed", "pos_embed", "bsq_input_proj")


def find_uniar(model: nn.Module) -> Any:
    """The model itself, inside any of DDP, FSDP, PEFT and `torch.compile`."""
    for module in model.modules():
        if "output_layer_vistok" in dict(module.named_children()):
            return module
    raise UsageError(
        f"the model is a {type(model).__name__} with no head for codes: give a "
        "UniARForConditionalGeneration whose config has vistok_pred"
    )


def uses_flash(uniar: Any) -> bool:
    """Whether the model uses flash attention, which takes no mask but one of padding."""
    return "flash" in uniar.model.language_model.config._attn_implementation


def check_codes(uniar: Any, batch: Batch) -> None:
    """Refuse codes of another shape than the model's, which it might reshape unnoticed."""
    config, spec = uniar.config.vision_config, batch.code_spec
    shape = 1 + len(config.deepstack_visual_indexes), config.spatial_merge_size**2, config.bsq_dim
    if (spec.type, tuple(spec.shape)) != ("bits", shape):
        raise DatasetError(
            f"this model takes bits of shape {shape}, and the codes are {spec.type} of shape "
            f"{spec.shape}: build with its checkpoint as --model, and without --vision pixels"
        )


def encoder_parameters(uniar: Any) -> list[nn.Parameter]:
    return [p for name, p in uniar.model.visual.named_parameters() if name.startswith(_ENCODER)]


def uniar_freeze_encoder(model: nn.Module) -> None:
    """Freeze what makes codes from pixels. It gets no gradient, for which DDP would wait."""
    for parameter in encoder_parameters(find_uniar(model)):
        parameter.requires_grad_(False)


@contextmanager
def uniar_from_codes(model: nn.Module) -> Iterator[None]:
    """Within this, UniAR's own methods take `visual_codes` as their `pixel_values`.

    They also work in float32, and `generate_visual` works without flash attention.
    """
    uniar = find_uniar(model)
    tower, predict = uniar.model.visual, uniar.visual_transformer_pred

    def features(bits: Tensor, *_: Any, **__: Any) -> Any:
        return tower.bsq_indices_to_features(bits, with_merger=True)

    def predict_causally(
        hidden: Tensor, attention_mask: Tensor | None = None, *more: Any, **named: Any
    ) -> Any:
        # UniAR hands a mask of padding to its layers as it is, which only flash attention reads.
        if attention_mask is not None and attention_mask.ndim == 2 and not uses_flash(uniar):
            itself = torch.eye(attention_mask.shape[1], dtype=torch.bool, device=hidden.device)
            allowed = (attention_mask.bool()[:, None, None] | itself).tril()
            attention_mask = additive(allowed, hidden.dtype)
        return predict(hidden, attention_mask, *more, **named)

    with ExitStack() as stack:
        stack.enter_context(replaced(tower, "forward", features))
        stack.enter_context(replaced(uniar, "visual_transformer_pred", predict_causally))
        for name, module in tower.named_modules():
            if name.rpartition(".")[2].startswith("bsq_output_proj"):
                stack.enter_context(module.register_forward_pre_hook(_in_own_dtype))
        yield


@contextmanager
def replaced(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give one module another method for a while. Its hooks and wrappers stay in effect."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = method
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _in_own_dtype(projection: Any, given: tuple[Tensor]) -> Tensor:
    """Cast codes to a projection's dtype. UniAR casts them to bfloat16, whatever that is."""
    return given[0].to(projection.norm.weight.dtype)
