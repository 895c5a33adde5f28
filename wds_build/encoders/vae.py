"""diffusers' `AutoencoderKL`. A position's code is its mean and log variance, `[2, channels]`.

Both are kept so that a trainer can sample anew each epoch. The variance itself is often too small
for float16.
"""

import json
from collections.abc import Sequence
from typing import Any

from wds_build.encoders.checkpoint import Checkpoint, hash_files
from wds_build.encoders.protocol import Encoder, Pixels, Vision
from wds_build.encoders.quantiser import batches_of_one_size
from wds_build.encoders.stored import stored_codes
from wds_load.errors import DatasetError
from wds_load.format.codes import CodeSpec
from wds_load.format.manifest import Geometry

_WEIGHTS = "diffusion_pytorch_model"


def vae_folder(model: Checkpoint) -> str | None:
    """Where in a checkpoint, or in a whole pipeline, a diffusers autoencoder is."""
    folders = (f for f in ("", "vae/") if "_class_name" in (model.json(f"{f}config.json") or {}))
    return next(folders, None)


def vae_vision(model: Checkpoint, folder: str, code_type: str | None) -> Vision:
    config = model.json(f"{folder}config.json") or {}
    kind, channels = config["_class_name"], config.get("in_channels", 3)
    if (kind, channels) != ("AutoencoderKL", 3):
        raise DatasetError(
            f"{model.location} is a {kind} of {channels} channels, and only an AutoencoderKL of 3 "
            "is known: give any other as --encoder package.module:factory"
        )
    step = 2 ** (len(config.get("block_out_channels", [64])) - 1)
    spec = CodeSpec(code_type or "float16", (2, config.get("latent_channels", 4)))

    def hash_weights() -> str:
        # The other keys say which version of diffusers saved it, and where.
        settings = {key: value for key, value in config.items() if not key.startswith("_")}
        files = model.weight_files(folder, stem=_WEIGHTS)
        return hash_files(files, json.dumps(settings, sort_keys=True).encode())

    def load(device: str, dtype: str) -> Encoder:
        import torch

        network = _read_network(model, folder).to(device, getattr(torch, dtype))

        @torch.inference_mode()
        def encode(images: Sequence[Pixels]) -> Any:
            results: list[Any] = []
            for batch in batches_of_one_size(images, device):
                pixels = (batch / 255 * 2 - 1).permute(0, 3, 1, 2).contiguous()
                latent = network.encode(pixels.to(network.dtype)).latent_dist
                results += torch.stack([latent.mean, latent.logvar], 1).permute(0, 3, 4, 1, 2)
            return stored_codes(images, results, spec, step)

        return encode

    return Vision("vae", spec, Geometry(step, 1, step * step), hash_weights, load)


def _read_network(model: Checkpoint, folder: str) -> Any:
    try:
        import diffusers
    except ImportError:
        raise DatasetError(
            "an AutoencoderKL needs diffusers: pip install 'wds-interleaved[diffusers]'"
        ) from None
    kind: Any = diffusers.AutoencoderKL
    try:
        network, found = kind.from_pretrained(
            model.location,
            subfolder=folder.rstrip("/") or None,
            use_safetensors=True,
            # Otherwise weights that are missing are an obscure error, or none.
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise DatasetError(f"{model.location} has no sound AutoencoderKL: {error}") from None
    if missing := found["missing_keys"]:
        raise DatasetError(f"{model.location} has no weight {min(missing)}, which would be random")
    return network
