"""Emu3's quantiser: one index for each 8x8 pixels. Its tokens are in `model/own_form.py`."""

from collections.abc import Sequence
from typing import Any

from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.protocol import Encoder, Pixels, Vision
from wds_build.encoders.quantiser import Quantiser, batches_of_one_size
from wds_build.encoders.stored import stored_codes
from wds_load.errors import DatasetError
from wds_load.format.codes import CodeSpec
from wds_load.format.manifest import Geometry
from wds_load.layout.images.settings import BICUBIC, CLIP, normalisation, require, stated

# The distances from a large image's positions to the whole codebook would take gigabytes.
_POSITIONS_AT_ONCE = 1024


def emu3_vision(model: Checkpoint) -> Vision:
    from transformers import Emu3VQVAEConfig

    quantiser = Quantiser(model)
    config = Emu3VQVAEConfig.from_dict(quantiser.config)
    geometry = _geometry(model, step=2 ** (len(config.channel_multiplier) - 1))
    size, frames = config.codebook_size, config.temporal_downsample_factor
    spec, scaling = CodeSpec.for_indices(size), (geometry.mean, geometry.std)

    def load(device: str, dtype: str) -> Encoder:
        import torch
        from transformers import Emu3VQVAE

        network = quantiser.load(Emu3VQVAE(config), device, dtype)
        # It takes an image for a video of equal frames. Between these two layers, which is nearly
        # all of the work, frames do not meet, so only one goes through.
        tower = network.encoder
        tower.conv_in.register_forward_pre_hook(lambda _, given: given[0][::frames])
        tower.conv_out.register_forward_hook(lambda *call: call[2].repeat_interleave(frames, 0))
        mean, std = (torch.tensor(value, device=device) for value in scaling)

        @torch.inference_mode()
        def encode(images: Sequence[Pixels]) -> Any:
            results: list[Any] = []
            for batch in batches_of_one_size(images, device):
                pixels = ((batch / 255 - mean) / std).permute(0, 3, 1, 2).to(getattr(torch, dtype))
                hidden = tower(pixels[:, None].repeat(1, frames, 1, 1, 1))
                hidden = network.quant_conv(hidden.transpose(1, 2)).transpose(1, 2).float()
                for image in hidden.flatten(3)[..., None].split(1):
                    parts = image.split(_POSITIONS_AT_ONCE, 3)
                    results.append(torch.cat([network.quantize(part).flatten() for part in parts]))
            return stored_codes(images, results, spec, geometry.step, size)

        return encode

    return Vision("emu3", spec, geometry, lambda: quantiser.hash(scaling), load, size)


def _geometry(model: Checkpoint, step: int) -> Geometry:
    processor = model.configs["image"]
    try:
        require(processor, resample=BICUBIC, spatial_factor=step)
    except DatasetError as error:
        raise DatasetError(f"{model.location} cannot be given images: {error}") from None
    least, most = stated(processor, min_pixels=512 * 512, max_pixels=1024 * 1024).values()
    mean, std = normalisation(processor, CLIP)
    return Geometry(step, 1, least, most, mean=mean, std=std)
