"""Image encoders, one a file, each described by a `Vision`."""

from dataclasses import replace

from wds_build.encoders.builtin import builtin_vision
from wds_build.encoders.chameleon import chameleon_vision
from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.custom import custom_vision
from wds_build.encoders.emu3 import emu3_vision
from wds_build.encoders.pixels import family_of, pixels_vision, read_geometry
from wds_build.encoders.protocol import Encoder, Pixels, Vision
from wds_build.encoders.uniar import FOLDER as UNIAR_FOLDER
from wds_build.encoders.uniar import uniar_vision
from wds_build.encoders.vae import vae_folder, vae_vision
from wds_build.pipeline.settings import SampleSettings
from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.layout.images import FAMILIES, TEXT_ONLY

__all__ = ["Encoder", "Pixels", "Vision", "choose_vision", "vision_mode"]

# By the `model_type` of a checkpoint's config.json.
ENCODERS = {
    "uniar": uniar_vision,
    "chameleon": chameleon_vision,
    "chameleon_vqgan": chameleon_vision,
    "emu3": emu3_vision,
    "emu3_vqgan": emu3_vision,
}


def vision_mode(model: Checkpoint | None, encoder: str | None) -> str:
    """The default of `--vision`. A `model` of `None` is the built-in one."""
    if model is None or encoder:
        return "codes"
    family = family_of(model)
    if family in ENCODERS or model.find(f"{UNIAR_FOLDER}config.json"):
        return "codes"
    return "pixels" if family in FAMILIES else "none"


def choose_vision(
    checkpoint: Checkpoint | None, encoder: str | None, settings: SampleSettings
) -> Vision:
    """The vision side for `--model` and `--encoder`."""
    model = checkpoint.location if checkpoint else "builtin"
    if settings.vision == "codes":
        vision = _encoder(encoder or model, settings.code_type)
        if settings.layout.version == 1:
            # Layout 1 resampled bicubic for every encoder, and one dataset must not mix filters.
            vision = replace(vision, geometry=replace(vision.geometry, processor={}))
    elif encoder:
        raise DatasetError(
            f"--vision {settings.vision} makes no codes: use --keep-images with --encoder"
        )
    elif settings.vision == "none":
        family = family_of(checkpoint) if checkpoint else model
        vision = pixels_vision(Geometry(family=family + TEXT_ONLY))
    elif checkpoint:
        # Layout 1 took every image processor for Qwen-VL's.
        family = family_of(checkpoint) if settings.layout.version > 1 else ""
        vision = pixels_vision(read_geometry(checkpoint, family))
    else:
        vision = pixels_vision(Geometry())
    if settings.code_type not in (None, vision.codes.type):
        raise DatasetError(f"--code-type is for floats, and these codes are {vision.codes.type}")
    check_code_offset(settings.layout.code_offset, vision)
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
        return builtin_vision()
    if ":" in name and not checkpoint.is_local:
        return custom_vision(name, code_type)
    kind = (checkpoint.json("config.json") or {}).get("model_type")
    if kind in ENCODERS:
        return ENCODERS[kind](checkpoint)
    if kind is None and (folder := vae_folder(checkpoint)) is not None:
        return vae_vision(checkpoint, folder, code_type)
    # A fine-tuned UniAR may have another type; this also says what else to try.
    return uniar_vision(checkpoint)
