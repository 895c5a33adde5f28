"""Named tensors from safetensors files."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from wds_load.errors import DatasetError


def read_weights(paths: Iterable[Path], prefixes: tuple[str, ...]) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                weights |= {n: file.get_tensor(n) for n in names if n.startswith(prefixes)}
        except SafetensorError as error:
            raise DatasetError(f"{path} is damaged ({error}): download it again") from None
    return weights
