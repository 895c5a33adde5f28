"""A batch's attributes as they travel between processes.

Tensors go as arrays: torch cannot unpickle uint16 or uint32, and it would open a shared file for
each. The codes, which the batch and its samples both hold, go once.
"""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wds_load.format.sample import Sample


def to_state(fields: dict[str, Any]) -> dict[str, Any]:
    arrays = {
        name: value.numpy()
        for name, value in fields.items()
        if isinstance(value, Tensor) and _fits_an_array(value)
    }
    state, samples = fields | arrays | {"_arrays": [*arrays]}, fields["samples"]
    # The samples' codes are cut from the batch's again, unless someone has changed either.
    codes, packed = [s.record["codes"] for s in samples], arrays.get("visual_codes_packed")
    if packed is not None and b"".join(codes) == packed.tobytes():
        state["samples"] = [Sample(s.record | {"codes": b""}) for s in samples]
        state["_code_edges"] = [0, *accumulate(map(len, codes))]
    return state


def from_state(state: dict[str, Any]) -> dict[str, Any]:
    fields = dict(state)
    fields.update({name: torch.from_numpy(state[name]) for name in fields.pop("_arrays")})
    if edges := fields.pop("_code_edges", None):
        codes = state["visual_codes_packed"].reshape(-1).view(np.uint8).data.toreadonly()
        for sample, (start, end) in zip(fields["samples"], pairwise(edges), strict=True):
            sample.record["codes"] = codes[start:end]
    return fields


def _fits_an_array(tensor: Tensor) -> bool:
    known = not tensor.is_floating_point() or tensor.dtype in (torch.float16, torch.float32)
    return known and tensor.is_cpu and not tensor.requires_grad
