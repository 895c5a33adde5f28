"""Image encoders, each described by a `Vision`.

this file     choosing one; the built-in code, libraries' autoencoders, and pixels with no encoder
protocol      `Vision` and `Encoder`: what a build asks of any encoder, and a user's own
processors    a checkpoint's own processor, for pixels
uniar         UniAR's encoder

The autoencoders themselves are in `wds_load/codecs/`, beside their decoders.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from wds_build.encoders.processors import janus_geometry, processor_geometry
from wds_build.encoders.protocol import Encoder, Pixels, Vision, custom_vision, pack_pass_codes
from wds_build.encoders.uniar import FOLDER as UNIAR_FOLDER
from wds_build.encoders.uniar import uniar_vision
from wds_load.codecs.autoencoders import QUANTISERS, Autoencoder, autoencoder_of
from wds_load.codecs.checkpoint import Checkpoint, family_of, read_geometry
from wds_load.errors import DatasetError
from wds_load.format.manifest import NO_CODES, Geometry
from wds_load.layout.codes import BUILTIN, CELL, encode_cells
from wds_load.layout.images import FAMILIES, TEXT_ONLY
from wds_load.layout.images.processors import explained

if TYPE_CHECKING:  # The config imports the row formats, which import `encoders.protocol`.
    from wds_build.config import BuildConfig

__all__ = ["Encoder", "Pixels", "Vision", "choose_vision", "pixels_vision", "vision_mode"]


def vision_mode(model: Checkpoint | None, encoder: str | None) -> str:
    """The default of `--vision`. A `model` of `None` is the built-in one."""
    if model is None or encoder:
        return "codes"
    family = family_of(model)
    has_encoder = family == "uniar" or family.removesuffix("_vqgan") in QUANTISERS
    if has_encoder or model.find(f"{UNIAR_FOLDER}config.json"):
        return "codes"
    return "pixels" if family in FAMILIES or model.configs["image"] else "none"


def choose_vision(
    checkpoint: Checkpoint | None, encoder: str | None, config: "BuildConfig"
) -> Vision:
    """The vision side for `--model` and `--encoder`."""
    model = checkpoint.location if checkpoint else "builtin"
    if config.vision == "codes":
        vision = _encoder(encoder or model, config.code_type)
        if checkpoint and family_of(checkpoint) == vision.name == "janus":
            vision = replace(vision, geometry=janus_geometry(checkpoint, vision.geometry.step))
    elif encoder:
        raise DatasetError(
            f"--vision {config.vision} makes no codes: use --keep-images with --encoder"
        )
    elif config.vision == "none":
        family = family_of(checkpoint) if checkpoint else model
        vision = pixels_vision(Geometry(family=family + TEXT_ONLY))
    elif checkpoint:
        vision = _own_tower_vision(checkpoint, config)
    else:
        vision = pixels_vision(Geometry())
    if config.code_type not in (None, vision.codes.type):
        raise DatasetError(f"--code-type is for floats, and these codes are {vision.codes.type}")
    check_code_offset(config.code_offset, vision)
    return vision


def check_code_offset(offset: int | None, vision: Vision) -> None:
    if offset is None:
        return
    if vision.codes.shape or not vision.codebook_size:
        raise DatasetError("--code-offset needs an encoder that gives one index a position")
    if offset + vision.codebook_size > 1 << 31:
        raise DatasetError("--code-offset puts codes past the highest id, 2**31 - 1")


def _encoder(name: str, code_type: str | None) -> Vision:
    checkpoint = Checkpoint(name)
    if name == "builtin":
        return _builtin_vision()
    if ":" in name and not checkpoint.is_local:
        return custom_vision(name, code_type)
    if autoencoder := autoencoder_of(checkpoint):
        return _autoencoder_vision(autoencoder, code_type)
    # A fine-tuned UniAR may have another type; this also says what else to try.
    return uniar_vision(checkpoint)


def _autoencoder_vision(autoencoder: Autoencoder, code_type: str | None) -> Vision:
    spec, size, geometry = autoencoder.codes, autoencoder.codebook_size, autoencoder.geometry
    if code_type and not size:
        spec = replace(spec, type=code_type)

    def load(device: str, dtype: str) -> Encoder:
        import torch

        network = autoencoder.load(device, dtype)

        @torch.inference_mode()
        def encode(images: Sequence[Pixels]) -> Any:
            results: list[torch.Tensor] = []
            # Only neighbours of one size are stacked, since padding would change their codes.
            for _, same_size in groupby(images, np.shape):
                batch = torch.from_numpy(np.stack(list(same_size))).to(device)
                results.extend(autoencoder.encode(network, batch))
            return pack_pass_codes(images, results, spec, geometry.step, size)

        return encode

    return Vision(autoencoder.name, spec, geometry, autoencoder.hash_weights, load, size)


def _builtin_vision() -> Vision:
    """The built-in code, for the demo, the tests and trying a pipeline with no download."""

    def encode(images: Sequence[Pixels]) -> Pixels:
        reduced = (np.asarray(Image.fromarray(image).reduce(CELL)) for image in images)
        return np.concatenate([encode_cells(cells) for cells in reduced])

    return Vision(
        BUILTIN.encoder,
        BUILTIN.codes,
        BUILTIN.geometry,
        hash_weights=lambda: BUILTIN.weights,
        load=lambda device, dtype: encode,
        uses_torch=False,
    )


def _own_tower_vision(checkpoint: Checkpoint, config: "BuildConfig") -> Vision:
    """By our rule if one follows the processor's settings, and else by the processor itself.

    If that cannot serve, rows of text can still be built.
    """
    family = family_of(checkpoint)
    options = dict(config.processor_options)
    if family in FAMILIES and not options:
        with suppress(DatasetError):
            return pixels_vision(read_geometry(checkpoint, family))
    try:
        return pixels_vision(processor_geometry(checkpoint, options))
    except Exception as error:  # A processor can raise anything.
        reason = explained(error)
        if not isinstance(error, DatasetError | ImportError):
            reason = f"its processor fails on images in a chat ({reason})"
    refusal = f"{checkpoint.name}, a {family} model, cannot be given images: {reason}"
    if options or "vision" in config.given:
        raise DatasetError(refusal)
    return pixels_vision(Geometry(family=family + TEXT_ONLY), refusal)


def pixels_vision(geometry: Geometry, refusal: str = "") -> Vision:
    """No encoder: images are stored for a model's own vision tower, or the model takes none."""
    name = "none" if geometry.family.endswith(TEXT_ONLY) else "pixels"
    return Vision(name, NO_CODES, geometry, lambda: "", None, uses_torch=False, refusal=refusal)
