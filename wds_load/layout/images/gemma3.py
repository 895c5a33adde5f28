"""Gemma 3: every image is one square, in a paragraph of its own."""

from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import Configs, Spelling
from wds_load.layout.images.settings import BILINEAR, HALVES, require, side_of, stated
from wds_load.layout.images.tiles import TileRule

_START, _END = "<start_of_image>", "<end_of_image>"


class Gemma3Rule(TileRule):
    placeholder = _START
    token = "<image_soft_token>"
    tokens = (_START, _END, token)
    image_processors = ("Gemma3ImageProcessor",)

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        config = configs["image"]
        require(config, do_pan_and_scan=False)
        kept = stated(config, size={"height": 224, "width": 224}, resample=BILINEAR)
        tile = side_of(kept["size"], "size", "height", "width")
        tokens = configs["processor"].get("image_seq_length", 256)
        return cls.geometry_of(config, HALVES, tile, tokens, **kept)

    def spell(self, grid: Grid) -> Spelling:
        return f"\n\n{_START}", self.tile_tokens, f"{_END}\n\n"
