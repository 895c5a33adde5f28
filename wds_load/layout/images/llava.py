"""LLaVA 1.5 and its kin: every image is one square, a token for each patch, with no markers."""

from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import Configs, Spelling
from wds_load.layout.images.settings import (
    BICUBIC,
    CLIP,
    HALVES,
    class_named,
    require,
    side_of,
    stated,
)
from wds_load.layout.images.tiles import TileRule

_PADDING, _SQUEEZING = "LlavaImageProcessor", "SiglipImageProcessor"


class LlavaRule(TileRule):
    placeholder = token = "<image>"
    tokens = (token,)
    image_processors = ("CLIPImageProcessor", _PADDING, _SQUEEZING)

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        config, processor = configs["image"], configs["processor"]
        name, square = class_named(config, "image", cls.image_processors), ("height", "width")
        require(config, do_center_crop=name != _SQUEEZING)
        if name == _SQUEEZING:
            kept = stated(config, size=dict.fromkeys(square, 224), resample=BICUBIC)
            tile = side_of(kept["size"], "size", *square)
        else:
            kept = stated(config, size={"shortest_edge": 224}, crop_size=224, resample=BICUBIC)
            tile = side_of(kept["crop_size"], "crop_size", *square)
            kept["crop_size"] = dict.fromkeys(square, tile)
            kept |= stated(config, do_pad=False) if name == _PADDING else {}
        if not processor.get("patch_size"):
            raise DatasetError("its processor_config.json has no patch_size")
        tokens = (tile // processor["patch_size"]) ** 2
        tokens += processor.get("num_additional_image_tokens") or 0
        # That strategy drops the vision tower's class token.
        tokens -= processor.get("vision_feature_select_strategy") == "default"
        return cls.geometry_of(config, HALVES if name == _SQUEEZING else CLIP, tile, tokens, **kept)

    def spell(self, grid: Grid) -> Spelling:
        return (self.tile_tokens,)
