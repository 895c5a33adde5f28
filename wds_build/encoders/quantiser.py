"""A transformers quantiser, which may be part of a whole model's checkpoint or saved alone."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from wds_build.encoders.checkpoint import Checkpoint, hash_files
from wds_build.encoders.protocol import Pixels
from wds_load.errors import DatasetError

# In the checkpoint of a model with a head or without one, and in the quantiser's own.
_PREFIXES = ("model.vqmodel.", "vqmodel.")
_OWN_NAMES = ("encoder.", "decoder.", "quantize.", "quant_conv.", "post_quant_conv.")


class Quantiser:
    def __init__(self, model: Checkpoint) -> None:
        whole = model.json("config.json") or {}
        alone = str(whole.get("model_type")).endswith("_vqgan")
        self._model, self._prefixes = model, _OWN_NAMES if alone else _PREFIXES
        self.config = dict(whole if alone else whole.get("vq_config") or {})

    def hash(self, scaling: Any) -> str:
        """A hash of the quantiser's weights, and of how pixels are scaled for it."""
        files = self._model.weight_files("", self._prefixes)
        return hash_files(files, json.dumps(scaling).encode())

    def load(self, network: Any, device: str, dtype: str) -> Any:
        """Load the weights into `network`.

        `from_pretrained` on a whole model's checkpoint would silently leave it random.
        """
        import torch

        from wds_build.encoders.weights import read_weights

        weights = read_weights(self._model.weight_files("", self._prefixes), self._prefixes)
        try:
            network.load_state_dict({k.split("vqmodel.", 1)[-1]: v for k, v in weights.items()})
        except RuntimeError as error:
            raise DatasetError(f"{self._model.location} has no sound quantiser: {error}") from None
        for layers in network.children():
            # Distances to thousands of entries are too close together for bfloat16 to rank.
            is_codebook = layers is network.quantize
            layers.to(device, torch.float32 if is_codebook else getattr(torch, dtype))
        return network.eval()


def batches_of_one_size(images: Sequence[Pixels], device: str) -> Iterator[Any]:
    """Each run of equal images as a `uint8` tensor. Padding would change a convolution's codes."""
    import torch

    for _, same in groupby(images, np.shape):
        yield torch.from_numpy(np.stack(list(same))).to(device)
