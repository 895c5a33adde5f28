"""Qwen2-VL to Qwen3.5: an image is a plain grid, and each generation has its own form of video."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from wds_load.format.manifest import Geometry
from wds_load.layout.images.grid import GridRule
from wds_load.layout.images.qwen_video import Qwen2Video, Qwen3Video, QwenVideo, pixel_range
from wds_load.layout.images.rule import Configs
from wds_load.layout.images.settings import (
    BICUBIC,
    CLIP,
    class_named,
    normalisation,
    require,
    stated,
)


class QwenRule(GridRule):
    video_rule: ClassVar[type[QwenVideo]]

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self.video = self.video_rule(self)

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        """The geometry by Qwen2-VL's image processor, whose defaults all generations share."""
        config = configs["image"]
        require(config, resample=BICUBIC)
        class_named(config, "image", ("Qwen2VLImageProcessor", "Qwen2_5_VLImageProcessor"))
        patch, merge, temporal = stated(
            config, patch_size=14, merge_size=2, temporal_patch_size=2
        ).values()
        least, most = pixel_range(config, 56 * 56, 1280 * 28 * 28)
        geometry = Geometry(patch, merge, least, most, temporal, *normalisation(config, CLIP))
        # A video processor that has no file of its own reads the image processor's.
        video = cls.video_rule.read(configs["video"] or config, geometry)
        return replace(geometry, processor={"video": video | cls._time_scale(configs["model"])})

    @classmethod
    def _time_scale(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        return {}


class Qwen2Rule(QwenRule):
    video_rule = Qwen2Video


class Qwen25Rule(Qwen2Rule):
    @classmethod
    def _time_scale(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        return stated(model.get("vision_config") or {}, tokens_per_second=4)


class Qwen3Rule(QwenRule):
    video_rule = Qwen3Video
