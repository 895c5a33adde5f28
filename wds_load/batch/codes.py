"""Unpacking a batch's visual codes on the device that holds them."""

import torch
from torch import Tensor

from wds_load.format.codes import CodeSpec


def unpack_codes(packed: Tensor, spec: CodeSpec) -> Tensor:
    """Bits as uint8 zeros and ones, indices as int64, floats in their stored type."""
    if spec.type == "bfloat16":
        return packed.view(torch.bfloat16)
    if spec.type != "bits":
        return packed if packed.is_floating_point() else packed.to(torch.int64)
    if packed.is_cpu:
        return torch.from_numpy(spec.unpack(packed.numpy()))
    return unpack_bits(packed, spec.shape[-1])


def unpack_bits(packed: Tensor, width: int) -> Tensor:
    """numpy's `unpackbits`, for any device. The result is contiguous, as numpy's is."""
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts).bitwise_and_(1).flatten(-2)[..., :width].contiguous()
