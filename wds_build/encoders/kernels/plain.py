"""The steps of a vision transformer's block, in torch's own operators, for any device.

`fused` has `add_norm` and `attention` in Triton, for CUDA.
"""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

#: A weight and a bias.
Layer = tuple[Tensor, Tensor]
EPSILON = 1e-6
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, layer: Layer, gelu: str = "") -> Tensor:
    """Then, if `gelu` is `tanh` or `none`, a GELU with that approximation."""
    if x.is_cpu and x.dtype == torch.float32 and _HAS_ONEDNN:
        # The operator that `torch.compile` uses. On AMD's cores it takes a quarter less time.
        fused: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, *layer, "gelu" if gelu else "none", [], gelu
        )
        return fused
    if x.is_cuda and gelu == "tanh":
        # cuBLAS applies the tanh form as it writes the product.
        return torch._addmm_activation(layer[1], x, layer[0].T, use_gelu=True)
    y = functional.linear(x, *layer)
    return functional.gelu(y, approximate=gelu) if gelu else y


def norm(x: Tensor, layer: Layer) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], *layer, EPSILON)


def add_norm(x: Tensor, change: Tensor, layer: Layer) -> Tensor:
    """Adds to `x` in place, and returns its norm."""
    return norm(x.add_(change), layer)


def attention(turns: Tensor, lengths: list[int]) -> Callable[[Tensor], Tensor]:
    """Within each of some images that lie end to end, from `[patches, 3, heads, head size]`.

    Each two neighbouring values of a query or a key are first multiplied, as a complex number and
    in place, by their patch's `turns`.
    """

    def attend(mixed: Tensor) -> Tensor:
        turning = mixed[:, :2].float()
        torch.view_as_complex(turning.unflatten(-1, (-1, 2))).mul_(turns[:, None, None])
        if mixed.dtype != torch.float32:
            mixed[:, :2] = turning
        attended, start = [], 0
        # Neighbours of one size share a call. With no mask, every call is a fused kernel.
        for length, same in groupby(lengths):
            end = start + length * len(list(same))
            by_head = mixed[start:end].unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4)
            # The CPU kernel gains more from contiguous heads than the copy costs.
            query, key, value = by_head.contiguous() if mixed.is_cpu else by_head
            heads = functional.scaled_dot_product_attention(query, key, value)
            attended.append(heads.transpose(1, 2).reshape(end - start, -1))
            start = end
        return attended[0] if len(attended) == 1 else torch.cat(attended)

    return attend
