"""A batch's visual codes: joined as they are stored, and unpacked on the device that holds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wds_load.format.codes import CodeSpec
from wds_load.format.sample import Sample

_LARGE_BYTES = 32 << 10


def joined_codes(samples: Sequence[Sample], spec: CodeSpec) -> NDArray[Any]:
    pieces = [sample._codes for sample in samples]
    # numpy takes longer to start, and copies without the GIL.
    if len(pieces[0]) > _LARGE_BYTES:
        codes = np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data
    else:
        codes = memoryview(bytearray().join(pieces))
    if size := spec.position_bytes:
        return spec.view(codes, len(codes) // size)
    return spec.view(codes, sum([s.positions for s in samples if s._record["images"]]))


def unpack_codes(packed: Tensor, spec: CodeSpec) -> Tensor:
    """Bits as uint8 zeros and ones, indices as int64."""
    if spec.type != "bits":
        return packed.to(torch.int64)
    if packed.is_cpu:
        return torch.from_numpy(spec.unpack(packed.numpy()))
    return unpack_bits(packed, spec.shape[-1])


def unpack_bits(packed: Tensor, width: int) -> Tensor:
    """numpy's `unpackbits`, for any device. The result is contiguous, as numpy's is."""
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts).bitwise_and_(1).flatten(-2)[..., :width].contiguous()
