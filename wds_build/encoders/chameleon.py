"""Chameleon's quantiser, which Anole uses too: one index for each 16x16 pixels."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from wds_build.encoders.checkpoint import Checkpoint, hash_files
from wds_build.encoders.indices import stored_codes
from wds_build.encoders.protocol import Encoder, Pixels, Vision
from wds_load.errors import DatasetError
from wds_load.format.codes import CodeSpec
from wds_load.format.manifest import Geometry

# In a whole model's checkpoint, a bare `ChameleonModel`'s, and the quantiser's own.
_PREFIXES = ("model.vqmodel.", "vqmodel.")
_OWN_NAMES = ("encoder.", "quantize.", "quant_conv.", "post_quant_conv.")
_SCALING = {"rescale_factor": 0.0078, "image_mean": [1.0] * 3, "image_std": [1.0] * 3}


def chameleon_vision(model: Checkpoint) -> Vision:
    from transformers import ChameleonVQVAEConfig

    whole = model.json("config.json") or {}
    alone = whole.get("model_type") == "chameleon_vqgan"
    stated, prefixes = (whole, _OWN_NAMES) if alone else (whole.get("vq_config") or {}, _PREFIXES)
    config = ChameleonVQVAEConfig.from_dict(dict(stated))
    processor = model.json("preprocessor_config.json") or {}
    scaling = {name: processor.get(name, usual) for name, usual in _SCALING.items()}
    step = 2 ** (len(config.channel_multiplier) - 1)
    spec = CodeSpec.for_indices(config.num_embeddings)

    def hash_weights() -> str:
        return hash_files(model.weight_files("", prefixes), json.dumps(scaling).encode())

    def load(device: str, dtype: str) -> Encoder:
        import torch
        from transformers import ChameleonVQVAE

        from wds_build.encoders.weights import read_weights

        # `from_pretrained` on a whole model's checkpoint leaves every weight random, and is silent.
        weights = read_weights(model.weight_files("", prefixes), prefixes)
        network: Any = ChameleonVQVAE(config)
        try:
            network.load_state_dict({k.split("vqmodel.", 1)[-1]: v for k, v in weights.items()})
        except RuntimeError as error:
            raise DatasetError(f"{model.location} has no sound quantiser: {error}") from None
        network.to(device, getattr(torch, dtype)).eval()
        # Distances to 8,192 entries are too close together for bfloat16 to rank.
        network.quantize.float()
        factor, mean, std = (torch.tensor(value, device=device) for value in scaling.values())

        @torch.inference_mode()
        def encode(images: Sequence[Pixels]) -> Any:
            results: list[Any] = []
            for _, same in groupby(images, np.shape):
                batch = torch.from_numpy(np.stack(list(same))).to(device)
                pixels = ((batch * factor - mean) / std).permute(0, 3, 1, 2).contiguous()
                hidden = network.quant_conv(network.encoder(pixels.to(getattr(torch, dtype))))
                results += network.quantize(hidden.float())[2].view(len(batch), -1)
            return stored_codes(images, results, spec, step, config.num_embeddings)

        return encode

    geometry = Geometry(patch=step, merge=1, min_pixels=step * step)
    return Vision("chameleon", spec, geometry, hash_weights, load, config.num_embeddings)
