"""SmolVLM and Idefics3: each tile after its row and column, then the whole image as one more."""

import math

from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import Configs, Size, Spelling
from wds_load.layout.images.settings import HALVES, LANCZOS, require, side_of, stated
from wds_load.layout.images.tiles import TileRule

_AROUND = "<fake_token_around_image>"
# The processor's own limit, whatever its settings say.
_LONGEST_EDGE = 4096


class SmolVLMRule(TileRule):
    placeholder = token = "<image>"
    # The labels of the tiles are plain text to some of these models' tokenizers.
    tokens = (_AROUND, token)
    fixed_markers = False
    image_processors = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        config = configs["image"]
        require(config)
        kept = stated(
            config,
            size={"longest_edge": 1456},
            max_image_size={"longest_edge": 364},
            do_image_splitting=True,
            resample=LANCZOS,
        )
        side_of(kept["size"], "size", "longest_edge")
        tile = side_of(kept["max_image_size"], "max_image_size", "longest_edge")
        tokens = configs["processor"].get("image_seq_len", 169)
        return cls.geometry_of(config, HALVES, tile, tokens, **kept)

    def tiling(self, size: Size) -> tuple[int, int]:
        """Every image is scaled to one long edge, and then to whole tiles.

        Each step divides and rounds as the processor does, since a pixel can decide a row of tiles.
        """
        if not self.arguments["do_image_splitting"]:
            return 1, 1
        size = _with_long_edge(size, self.arguments["size"]["longest_edge"], even=True)
        if max(size) > _LONGEST_EDGE:
            size = _with_long_edge(size, _LONGEST_EDGE)
        size = _with_long_edge(size, math.ceil(max(size) / self.tile) * self.tile)
        cols, rows = (math.ceil(side / self.tile) for side in size)
        return rows, cols

    def spell(self, grid: Grid) -> Spelling:
        rows, cols = self.tiling_of(grid)
        spelling: list[str | int] = []
        gap = ""
        if rows * cols > 1:
            for row in range(1, rows + 1):
                for col in range(1, cols + 1):
                    spelling += [f"{gap}{_AROUND}<row_{row}_col_{col}>", self.tile_tokens]
                    gap = "\n" if col == cols else ""
            gap += "\n"
        return [*spelling, f"{gap}{_AROUND}<global-img>", self.tile_tokens, _AROUND]


def _with_long_edge(size: Size, edge: int, even: bool = False) -> Size:
    ratio = size[0] / size[1]
    short = int(edge / ratio if ratio >= 1 else edge * ratio)
    short = max(1, short + short % 2 if even else short)
    return (edge, short) if ratio >= 1 else (short, edge)
