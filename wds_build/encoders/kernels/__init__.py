"""The steps of a vision transformer's block, and the choice between their two forms."""

import sys
from types import ModuleType

import torch
from torch import Tensor

from wds_build.encoders.kernels import plain

# Several tiles, part of one, and more than one image.
_TRIAL_LENGTHS = [324, 4, 128]
# Rounding to bfloat16 accounts for under a third of this.
_TOLERANCE = 0.03


def choose_kernels(device: torch.device, dtype: torch.dtype, width: int, heads: int) -> ModuleType:
    """The fused ones if they are seen to work here.

    They need a C compiler, and are compiled for each GPU, where a fault would spoil every code.
    """
    if device.type != "cuda" or dtype != torch.bfloat16:
        return plain
    expected = _trial(plain, device, torch.float32, width, heads)
    try:
        from wds_build.encoders.kernels import fused

        errors = (_trial(fused, device, dtype, width, heads) - expected).norm(dim=1)
        if (errors < _TOLERANCE * expected.norm(dim=1)).all():
            return fused
        cause = "its results are wrong"
    except Exception as error:  # from the import, two compilers and the driver
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    print(f"warning: Triton failed ({cause}): encoding goes on, more slowly", file=sys.stderr)
    return plain


def _trial(
    kernels: ModuleType, device: torch.device, dtype: torch.dtype, width: int, heads: int
) -> Tensor:
    patches, seeded = sum(_TRIAL_LENGTHS), torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded).to(device, dtype)

    angles = random(patches, width // heads // 2).bfloat16().float()
    attend = kernels.attention(torch.complex(angles.cos(), angles.sin()), _TRIAL_LENGTHS)
    x = attend(random(patches, 3, heads, width // heads))
    normed = kernels.add_norm(x, random(patches, width) / 16, (random(width), random(width)))
    return torch.cat((x, normed))
