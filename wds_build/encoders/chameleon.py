"""Chameleon's quantiser, which Anole uses too: one index for each 16x16 pixels."""

from collections.abc import Sequence
from typing import Any

from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.protocol import Encoder, Pixels, Vision
from wds_build.encoders.quantiser import Quantiser, batches_of_one_size
from wds_build.encoders.stored import stored_codes
from wds_load.format.codes import CodeSpec
from wds_load.format.manifest import Geometry
from wds_load.layout.images.settings import LANCZOS, stated

_SCALING = {"rescale_factor": 0.0078, "image_mean": [1.0] * 3, "image_std": [1.0] * 3}


def chameleon_vision(model: Checkpoint) -> Vision:
    from transformers import ChameleonVQVAEConfig

    quantiser, processor = Quantiser(model), model.configs["image"]
    config = ChameleonVQVAEConfig.from_dict(quantiser.config)
    scaling = {name: processor.get(name, usual) for name, usual in _SCALING.items()}
    step = 2 ** (len(config.channel_multiplier) - 1)
    spec = CodeSpec.for_indices(config.num_embeddings)

    def load(device: str, dtype: str) -> Encoder:
        import torch
        from transformers import ChameleonVQVAE

        network = quantiser.load(ChameleonVQVAE(config), device, dtype)
        factor, mean, std = (torch.tensor(value, device=device) for value in scaling.values())

        @torch.inference_mode()
        def encode(images: Sequence[Pixels]) -> Any:
            results: list[Any] = []
            for batch in batches_of_one_size(images, device):
                pixels = ((batch * factor - mean) / std).permute(0, 3, 1, 2).contiguous()
                hidden = network.quant_conv(network.encoder(pixels.to(getattr(torch, dtype))))
                results += network.quantize(hidden.float())[2].view(len(batch), -1)
            return stored_codes(images, results, spec, step, config.num_embeddings)

        return encode

    geometry = Geometry(step, 1, step * step, processor=stated(processor, resample=LANCZOS))
    return Vision(
        "chameleon", spec, geometry, lambda: quantiser.hash(scaling), load, config.num_embeddings
    )
