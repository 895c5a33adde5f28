"""Convolutional autoencoders that run on their own libraries' classes.

Chameleon's and Emu3's quantisers come from transformers, and give each position an index. An
`AutoencoderKL` comes from diffusers, and gives floats. Only `Vision.load` imports torch.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from wds_build.encoders.checkpoint import Checkpoint, hash_files
from wds_build.encoders.protocol import Encoder, Pixels, Vision, pack_pass_codes
from wds_load.errors import DatasetError
from wds_load.format.manifest import CodeSpec, Geometry
from wds_load.layout.images.rule import BICUBIC, CLIP, LANCZOS, normalisation, require, stated

if TYPE_CHECKING:
    from torch import Tensor

# How a quantiser's weights are named in a whole model's checkpoint, and in one of its own.
_PREFIXES_IN_MODEL = ("model.vqmodel.", "vqmodel.")
_PREFIXES_ALONE = ("encoder.", "decoder.", "quantize.", "quant_conv.", "post_quant_conv.")
_CHAMELEON_SCALING = {"rescale_factor": 0.0078, "image_mean": [1.0] * 3, "image_std": [1.0] * 3}
# The distances from all of a large image's positions to Emu3's codebook would take gigabytes.
_EMU3_POSITIONS_AT_ONCE = 1024


def chameleon_vision(model: Checkpoint) -> Vision:
    """Chameleon's quantiser, which Anole uses too: one index for each 16x16 pixels."""
    from transformers import ChameleonVQVAEConfig

    quantiser = _QuantiserFiles(model)
    config = ChameleonVQVAEConfig.from_dict(quantiser.config)
    processor = model.configs["image"]
    scaling = {name: processor.get(name, default) for name, default in _CHAMELEON_SCALING.items()}
    step = _stride(config.channel_multiplier)
    geometry = Geometry(step, 1, step * step, processor=stated(processor, resample=LANCZOS))
    size = config.num_embeddings
    spec = CodeSpec.for_indices(size)

    def load(device: str, dtype: str) -> Encoder:
        import torch
        from transformers import ChameleonVQVAE

        network = quantiser.load_into(ChameleonVQVAE(config), device, dtype)
        factor, mean, std = (torch.tensor(value, device=device) for value in scaling.values())

        def encode_batch(batch: "Tensor") -> Any:
            pixels = ((batch * factor - mean) / std).permute(0, 3, 1, 2).contiguous()
            hidden = network.quant_conv(network.encoder(pixels.to(getattr(torch, dtype))))
            _, _, indices = network.quantize(hidden.float())
            return indices.view(len(batch), -1)

        return _batched_by_size(encode_batch, device, spec, step, size)

    return Vision("chameleon", spec, geometry, lambda: quantiser.hash(scaling), load, size)


def emu3_vision(model: Checkpoint) -> Vision:
    """Emu3's quantiser: one index for each 8x8 pixels."""
    from transformers import Emu3VQVAEConfig

    quantiser = _QuantiserFiles(model)
    config = Emu3VQVAEConfig.from_dict(quantiser.config)
    geometry = _emu3_geometry(model, _stride(config.channel_multiplier))
    scaling = (geometry.mean, geometry.std)
    frames = config.temporal_downsample_factor
    size = config.codebook_size
    spec = CodeSpec.for_indices(size)

    def load(device: str, dtype: str) -> Encoder:
        import torch
        from transformers import Emu3VQVAE

        network = quantiser.load_into(Emu3VQVAE(config), device, dtype)
        mean, std = (torch.tensor(value, device=device) for value in scaling)
        # Emu3 takes an image for a video of equal frames. Between these two layers, which is nearly
        # all of the work, frames do not meet, so only one goes through.
        network.encoder.conv_in.register_forward_pre_hook(lambda _, inputs: inputs[0][::frames])
        network.encoder.conv_out.register_forward_hook(
            lambda _, inputs, output: output.repeat_interleave(frames, 0)
        )

        def encode_batch(batch: "Tensor") -> Iterable["Tensor"]:
            pixels = ((batch / 255 - mean) / std).permute(0, 3, 1, 2).to(getattr(torch, dtype))
            hidden = network.encoder(pixels[:, None].repeat(1, frames, 1, 1, 1))
            hidden = network.quant_conv(hidden.transpose(1, 2)).transpose(1, 2).float()
            # As one column, `[images, time, channels, positions, 1]`, it can be cut anywhere.
            for image in hidden.flatten(3)[..., None].split(1):
                parts = image.split(_EMU3_POSITIONS_AT_ONCE, dim=3)
                yield torch.cat([network.quantize(part).flatten() for part in parts])

        return _batched_by_size(encode_batch, device, spec, geometry.step, size)

    return Vision("emu3", spec, geometry, lambda: quantiser.hash(scaling), load, size)


def _emu3_geometry(model: Checkpoint, step: int) -> Geometry:
    processor = model.configs["image"]
    try:
        require(processor, resample=BICUBIC, spatial_factor=step)
    except DatasetError as error:
        raise DatasetError(f"{model.location} cannot be given images: {error}") from None
    area = stated(processor, min_pixels=512 * 512, max_pixels=1024 * 1024)
    mean, std = normalisation(processor, CLIP)
    return Geometry(step, 1, area["min_pixels"], area["max_pixels"], mean=mean, std=std)


class _QuantiserFiles:
    """A transformers quantiser's config and weights, in a whole model's checkpoint or alone."""

    def __init__(self, model: Checkpoint) -> None:
        self._model = model
        config = model.json("config.json") or {}
        is_alone = str(config.get("model_type")).endswith("_vqgan")
        self._prefixes = _PREFIXES_ALONE if is_alone else _PREFIXES_IN_MODEL
        self.config = dict(config if is_alone else config.get("vq_config") or {})

    def hash(self, scaling: Any) -> str:
        """A hash of the quantiser's weights, and of how pixels are scaled for it."""
        files = self._model.weight_files("", self._prefixes)
        return hash_files(files, json.dumps(scaling).encode())

    def load_into(self, network: Any, device: str, dtype: str) -> Any:
        """Give `network` its weights, and return it on the device.

        `from_pretrained` on a whole model's checkpoint would silently leave it random.
        """
        import torch

        weights = self._model.read_weights("", self._prefixes)
        renamed = {name.split("vqmodel.", 1)[-1]: weight for name, weight in weights.items()}
        try:
            network.load_state_dict(renamed)
        except RuntimeError as error:
            raise DatasetError(f"{self._model.location} has no valid quantiser: {error}") from None
        for layers in network.children():
            # Distances to thousands of entries are too close together for bfloat16 to rank.
            is_codebook = layers is network.quantize
            layers.to(device, torch.float32 if is_codebook else getattr(torch, dtype))
        return network.eval()


def vae_folder(model: Checkpoint) -> str | None:
    """Where in a checkpoint, or in a whole pipeline, a diffusers autoencoder is."""
    for folder in ("", "vae/"):
        if "_class_name" in (model.json(f"{folder}config.json") or {}):
            return folder
    return None


def vae_vision(model: Checkpoint, folder: str, code_type: str | None) -> Vision:
    """diffusers' `AutoencoderKL`. A code is a mean and a log variance, `[2, channels]`.

    Both are kept so that a trainer can sample anew each epoch. The variance itself is often too
    small for float16.
    """
    config = model.json(f"{folder}config.json") or {}
    kind = config["_class_name"]
    channels = config.get("in_channels", 3)
    if kind != "AutoencoderKL" or channels != 3:
        raise DatasetError(
            f"{model.location} is a {kind} of {channels} channels, and only an AutoencoderKL of 3 "
            "is known: give any other as --encoder package.module:factory"
        )
    step = _stride(config.get("block_out_channels", [64]))
    spec = CodeSpec(code_type or "float16", (2, config.get("latent_channels", 4)))

    def hash_weights() -> str:
        # The other keys say which version of diffusers saved it, and where.
        settings = {key: value for key, value in config.items() if not key.startswith("_")}
        files = model.weight_files(folder, stem="diffusion_pytorch_model")
        return hash_files(files, json.dumps(settings, sort_keys=True).encode())

    def load(device: str, dtype: str) -> Encoder:
        import torch

        network = _read_vae(model, folder).to(device, getattr(torch, dtype))

        def encode_batch(batch: "Tensor") -> "Tensor":
            pixels = (batch / 255 * 2 - 1).permute(0, 3, 1, 2).contiguous()
            latent = network.encode(pixels.to(network.dtype)).latent_dist
            return torch.stack([latent.mean, latent.logvar], 1).permute(0, 3, 4, 1, 2)

        return _batched_by_size(encode_batch, device, spec, step)

    return Vision("vae", spec, Geometry(step, 1, step * step), hash_weights, load)


def _read_vae(model: Checkpoint, folder: str) -> Any:
    try:
        import diffusers
    except ImportError:
        raise DatasetError(
            "an AutoencoderKL needs diffusers: pip install 'wds-interleaved[diffusers]'"
        ) from None
    autoencoder: Any = diffusers.AutoencoderKL
    try:
        network, loading_info = autoencoder.from_pretrained(
            model.location,
            subfolder=folder.rstrip("/") or None,
            use_safetensors=True,
            # Otherwise weights that are missing are an obscure error, or none.
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise DatasetError(f"{model.location} has no valid AutoencoderKL: {error}") from None
    if missing := loading_info["missing_keys"]:
        raise DatasetError(f"{model.location} has no weight {min(missing)}, which would be random")
    return network


def _stride(stages: Sequence[int]) -> int:
    """The side of a position in pixels. Each stage but the last halves the image."""
    return 1 << (len(stages) - 1)


def _batched_by_size(
    encode_batch: Callable[["Tensor"], Iterable["Tensor"]],
    device: str,
    spec: CodeSpec,
    position_pixels: int,
    codebook_size: int | None = None,
) -> Encoder:
    """An encoder that stacks neighbouring images of one size. Padding would change their codes.

    `encode_batch` takes `uint8` `[images, height, width, 3]`, and gives each image's codes.
    """
    import torch

    @torch.inference_mode()
    def encode(images: Sequence[Pixels]) -> Any:
        results: list[Tensor] = []
        for _, same_size in groupby(images, np.shape):
            batch = torch.from_numpy(np.stack(list(same_size))).to(device)
            results.extend(encode_batch(batch))
        return pack_pass_codes(images, results, spec, position_pixels, codebook_size)

    return encode
