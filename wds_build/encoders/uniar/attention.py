"""Rotary positions, and attention within each of several images whose patches lie end to end.

Attention has a form that works anywhere, and one for a GPU that is used if it passes a trial.
`qkv` is `[patches, 3, heads, head size]` throughout.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate, groupby

import torch
from torch import Tensor
from torch.nn import functional

#: From `qkv` to the heads' outputs, `[patches, hidden size]`.
Attend = Callable[[Tensor], Tensor]
#: Makes the attention of one pass, from the number of patches in each of its images.
Attention = Callable[[list[int], torch.device], Attend]

_TRIAL_LENGTHS = [324, 4, 128]
# Several times the error of rounding to bfloat16.
_TRIAL_TOLERANCE = 0.03


def rotate(qkv: Tensor, rotations: Tensor) -> Tensor:
    """Apply rotary positions to the queries and keys, in place and in float32.

    Each two neighbouring values are one complex number, and are multiplied by their patch's entry
    of `rotations`, which is `[patches, head size / 2]`.
    """
    pairs = qkv[:, :2].float()
    torch.view_as_complex(pairs.unflatten(-1, (-1, 2))).mul_(rotations[:, None, None])
    if qkv.dtype != torch.float32:
        qkv[:, :2] = pairs
    return qkv


def grouped_attention(lengths: list[int], device: torch.device) -> Attend:
    """One call for each run of images of equal size. It works on any device, in any dtype."""

    def attend(qkv: Tensor) -> Tensor:
        outputs = []
        start = 0
        for length, same_size in groupby(lengths):
            end = start + length * len(list(same_size))
            # `[3, images, heads, patches, head size]`
            by_head = qkv[start:end].unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4)
            # The CPU kernel gains more from contiguous heads than the copy costs.
            query, key, value = by_head.contiguous() if qkv.is_cpu else by_head
            heads = functional.scaled_dot_product_attention(query, key, value)
            outputs.append(heads.transpose(1, 2).reshape(end - start, -1))
            start = end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    return attend


def varlen_attention(lengths: list[int], device: torch.device) -> Attend:
    """One FlashAttention call for all images. It needs a recent torch and GPU, and 16-bit input."""
    from torch.nn.attention.varlen import varlen_attn

    longest = max(lengths)
    edges = [0, *accumulate(lengths)]
    staged = torch.tensor(edges, dtype=torch.int32, pin_memory=device.type == "cuda")
    cu_seqlens = staged.to(device, non_blocking=True)

    def attend(qkv: Tensor) -> Tensor:
        query, key, value = qkv.unbind(1)
        heads = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, longest, longest)
        assert isinstance(heads, Tensor)
        return heads.flatten(1)

    return attend


def choose_attention(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> Attention:
    """`varlen_attention` where torch has it and it passes a trial, else `grouped_attention`."""
    if device.type != "cuda" or dtype == torch.float32:
        return grouped_attention
    if find_spec("torch.nn.attention.varlen") is None:
        return grouped_attention
    if fault := varlen_fault(device, dtype, heads, size):
        print(f"warning: varlen_attn {fault}: attention takes a call an image", file=sys.stderr)
        return grouped_attention
    return varlen_attention


def varlen_fault(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> str | None:
    """What goes wrong on a small input, if anything. Support varies by GPU, build and head size."""
    # The global generator belongs to the caller's script.
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(sum(_TRIAL_LENGTHS), 3, heads, size, generator=generator).to(device, dtype)
    expected = grouped_attention(_TRIAL_LENGTHS, device)(qkv.float())
    try:
        errors = varlen_attention(_TRIAL_LENGTHS, device)(qkv) - expected
    except (RuntimeError, TypeError) as error:
        return f"fails ({error})".replace("\n", " ")
    agrees = errors.norm(dim=1) < _TRIAL_TOLERANCE * expected.norm(dim=1)
    return None if agrees.all() else "gives wrong results"
