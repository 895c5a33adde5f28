"""No encoder: images are stored for a model's own vision tower, or the model takes none."""

from dataclasses import replace

from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.protocol import Vision
from wds_load.errors import DatasetError
from wds_load.format.codes import NO_CODES
from wds_load.format.manifest import Geometry
from wds_load.layout.images import FAMILIES, TEXT_ONLY


def pixels_vision(geometry: Geometry) -> Vision:
    name = "none" if geometry.family.endswith(TEXT_ONLY) else "pixels"
    return Vision(name, NO_CODES, geometry, lambda: "", None, uses_torch=False)


def family_of(model: Checkpoint) -> str:
    return str(model.configs["model"].get("model_type") or "unnamed")


def read_geometry(model: Checkpoint, family: str = "") -> Geometry:
    """The checkpoint's image geometry by its family's rule. With no family, a plain grid's."""
    if family not in FAMILIES:
        known = ", ".join(filter(None, FAMILIES))
        raise DatasetError(
            f"{model.location} is of the model type {family}, whose image tokens are not known. "
            f"These are: {known}. For text alone, leave out --vision pixels."
        )
    try:
        return replace(FAMILIES[family].read(model.configs), family=family)
    except DatasetError as error:
        raise DatasetError(f"{model.location} cannot be given images: {error}") from None
