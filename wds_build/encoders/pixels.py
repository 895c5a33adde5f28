"""No encoder: images are stored, and sized as the model's image processor would size them."""

from wds_build.encoders.checkpoint import Checkpoint
from wds_build.encoders.protocol import Vision
from wds_load.errors import DatasetError
from wds_load.format.codes import NO_CODES
from wds_load.format.manifest import Geometry


def pixels_vision(model: Checkpoint | None) -> Vision:
    geometry = read_geometry(model) if model else Geometry()
    return Vision("pixels", NO_CODES, geometry, lambda: "", None, uses_torch=False)


def read_geometry(model: Checkpoint) -> Geometry:
    """From a Qwen-style image processor's settings, with Qwen3-VL's values where it is silent."""
    config = model.json("preprocessor_config.json")
    if config is None:
        config = (model.json("processor_config.json") or {}).get("image_processor")
    if config is None:
        raise DatasetError(f"{model.location} has no preprocessor_config.json")
    if "merge_size" not in config and "crop_size" in config:
        raise DatasetError(f"{model.location} crops its images: only Qwen-VL processors are known")
    size, usual = config.get("size") or {}, Geometry()
    return Geometry(
        patch=config.get("patch_size", usual.patch),
        merge=config.get("merge_size", usual.merge),
        min_pixels=config.get("min_pixels") or size.get("shortest_edge", 65536),
        max_pixels=config.get("max_pixels") or size.get("longest_edge", usual.max_pixels),
        temporal_patch=config.get("temporal_patch_size", usual.temporal_patch),
        mean=tuple(config.get("image_mean", usual.mean)),
        std=tuple(config.get("image_std", usual.std)),
    )
