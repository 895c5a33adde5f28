"""Image encoders, one a file, each described by a `Vision`."""

from wds_build.checkpoint import Checkpoint
from wds_build.settings import SampleSettings
from wds_build.vision.builtin import builtin_vision
from wds_build.vision.pixels import pixels_vision
from wds_build.vision.protocol import Encoder, Pixels, Vision
from wds_build.vision.uniar import uniar_vision
from wds_load.errors import DatasetError

__all__ = ["Encoder", "Pixels", "Vision", "choose_vision"]


def choose_vision(
    model: Checkpoint | None, encoder: str | None, settings: SampleSettings
) -> Vision:
    """The vision side for `--model` (`None` is the built-in one) and `--encoder`."""
    if settings.vision == "pixels":
        vision = pixels_vision(model)
    else:
        vision = uniar_vision(model) if model else builtin_vision()
    if settings.layout.code_offset is not None and (vision.codes.shape or not vision.codebook_size):
        raise DatasetError("--code-offset needs an encoder that gives one index a position")
    return vision
