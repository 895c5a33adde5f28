"""A transformer's linear layers and norms, as functions of a weight and a bias."""

import torch
from torch import Tensor
from torch.nn import functional

#: A weight and a bias.
Layer = tuple[Tensor, Tensor]
_EPSILON = 1e-6
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, layer: Layer, gelu: str = "") -> Tensor:
    """A linear layer, followed by a GELU if `gelu` names its approximation: `tanh` or `none`."""
    if x.is_cpu and x.dtype == torch.float32 and _HAS_ONEDNN:
        # The operator that `torch.compile` uses. On AMD's cores it takes a quarter less time.
        fused: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, *layer, "gelu" if gelu else "none", [], gelu
        )
        return fused
    y = functional.linear(x, *layer)
    return functional.gelu(y, approximate=gelu) if gelu else y


def norm(x: Tensor, layer: Layer) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], *layer, _EPSILON)
