"""Families whose vision tower takes square tiles of one size, each a fixed number of tokens.

Their pixels are made by transformers' own image processor, from the settings that `read` keeps.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import (
    BICUBIC,
    BILINEAR,
    CLIP,
    HALVES,
    LANCZOS,
    Configs,
    Expansion,
    ImageRule,
    Normalisation,
    Size,
    class_named,
    normalisation,
    require,
    side_of,
    stated,
)

_WIDEST_POSITION = 1024
_SMOL_MARKER = "<fake_token_around_image>"
# SmolVLM's processor has this limit, whatever its settings say.
_SMOL_LONGEST_EDGE = 4096
_LLAVA_PADDING = "LlavaImageProcessor"
_LLAVA_SQUEEZING = "SiglipImageProcessor"


class TileRule(ImageRule):
    """An image's grid is that of its tiles side by side, without any overview of the whole."""

    #: The names of transformers' image processors that such a model may have.
    image_processors: ClassVar[tuple[str, ...]]

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self.arguments: Mapping[str, Any] = geometry.processor["arguments"]
        self.tile: int = geometry.processor["tile"]
        self.tile_tokens: int = geometry.processor["tile_tokens"]

    @classmethod
    def geometry_of(
        cls, config: Mapping[str, Any], usual: Normalisation, tile: int, tokens: int, **kept: Any
    ) -> Geometry:
        """For tiles of `tile` pixels a side. `kept` are the image processor's arguments."""
        if type(tokens) is not int or tokens < 1:
            raise DatasetError(f"its processor gives an image {tokens!r} tokens")
        mean, std = normalisation(config, usual)
        name = class_named(config, "image", cls.image_processors)
        return Geometry(
            patch=min(max(1, tile // math.isqrt(tokens)), _WIDEST_POSITION),
            merge=1,
            temporal_patch=1,
            mean=mean,
            std=std,
            processor={"class": name, "arguments": kept, "tile": tile, "tile_tokens": tokens},
        )

    def tiling(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tiles into which an image of that size is cut."""
        return 1, 1

    def fit(self, size: Size, cap: int | None) -> Grid:
        rows, cols = self.tiling(self.size_under(size, cap))
        side = math.isqrt(self.tile_tokens)
        return Grid(rows * side, cols * side, self.geometry.merge, self.geometry.patch)

    def tiling_of(self, grid: Grid) -> tuple[int, int]:
        side = math.isqrt(self.tile_tokens)
        return grid.rows // side, grid.cols // side

    def count_tiles(self, grid: Grid) -> int:
        """The number of tiles. An image that is cut up has one more, which shows all of it."""
        count = math.prod(self.tiling_of(grid))
        return count + 1 if count > 1 else count


class Gemma3Rule(TileRule):
    """Gemma 3: every image is one square, in a paragraph of its own."""

    placeholder = "<start_of_image>"
    token = "<image_soft_token>"
    tokens = (placeholder, "<end_of_image>", token)
    image_processors = ("Gemma3ImageProcessor",)

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        config = configs["image"]
        require(config, do_pan_and_scan=False)
        kept = stated(config, size={"height": 224, "width": 224}, resample=BILINEAR)
        tile = side_of(kept["size"], "size", "height", "width")
        tokens = configs["processor"].get("image_seq_length", 256)
        return cls.geometry_of(config, HALVES, tile, tokens, **kept)

    def expand(self, grid: Grid) -> Expansion:
        return "\n\n<start_of_image>", self.tile_tokens, "<end_of_image>\n\n"


class InternVLRule(TileRule):
    """InternVL: the tiles whose shape is nearest the image's, then the whole image."""

    placeholder = token = "<IMG_CONTEXT>"
    tokens = ("<img>", "</img>", token)
    image_processors = ("GotOcr2ImageProcessor",)

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        config = configs["image"]
        require(config)
        size = {"height": 384, "width": 384}
        kept = stated(config, size=size, min_patches=1, max_patches=12, resample=BICUBIC)
        tile = side_of(kept["size"], "size", "height", "width")
        tokens = configs["processor"].get("image_seq_length", 256)
        # The processor always asks for tiles, whatever its image processor's settings say.
        return cls.geometry_of(config, CLIP, tile, tokens, crop_to_patches=True, **kept)

    def tiling(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tiles whose aspect ratio is nearest the image's.

        On a tie, the larger tiling wins if the image fills over half of it.
        """
        width, height = size
        best = 1, 1
        least = math.inf
        for count in range(self.arguments["min_patches"], self.arguments["max_patches"] + 1):
            for cols in (cols for cols in range(1, count + 1) if count % cols == 0):
                error = abs(width / height - cols / (count // cols))
                if error < least or (error == least and 2 * width * height > count * self.tile**2):
                    best = count // cols, cols
                    least = error
        return best

    def expand(self, grid: Grid) -> Expansion:
        return "<img>", self.count_tiles(grid) * self.tile_tokens, "</img>"


class LlavaRule(TileRule):
    """LLaVA 1.5 and its kin: every image is one square, a token a patch, with no markers."""

    placeholder = token = "<image>"
    tokens = (token,)
    image_processors = ("CLIPImageProcessor", _LLAVA_PADDING, _LLAVA_SQUEEZING)

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        config, processor = configs["image"], configs["processor"]
        name = class_named(config, "image", cls.image_processors)
        square = ("height", "width")
        require(config, do_center_crop=name != _LLAVA_SQUEEZING)
        if name == _LLAVA_SQUEEZING:
            kept = stated(config, size=dict.fromkeys(square, 224), resample=BICUBIC)
            tile = side_of(kept["size"], "size", *square)
        else:
            kept = stated(config, size={"shortest_edge": 224}, crop_size=224, resample=BICUBIC)
            tile = side_of(kept["crop_size"], "crop_size", *square)
            kept["crop_size"] = dict.fromkeys(square, tile)
            if name == _LLAVA_PADDING:
                kept |= stated(config, do_pad=False)
        if not processor.get("patch_size"):
            raise DatasetError("its processor_config.json has no patch_size")
        tokens = (tile // processor["patch_size"]) ** 2
        tokens += processor.get("num_additional_image_tokens") or 0
        if processor.get("vision_feature_select_strategy") == "default":
            tokens -= 1  # It drops the vision tower's class token.
        usual = HALVES if name == _LLAVA_SQUEEZING else CLIP
        return cls.geometry_of(config, usual, tile, tokens, **kept)

    def expand(self, grid: Grid) -> Expansion:
        return (self.tile_tokens,)


class SmolVLMRule(TileRule):
    """SmolVLM and Idefics3: each tile after its row and column, then the whole image."""

    placeholder = token = "<image>"
    # The labels of the tiles are plain text to some of these models' tokenizers.
    tokens = (_SMOL_MARKER, token)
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

    def scaled_size(self, size: Size) -> Size:
        """The size of an image at the processor's long edge, before it is fitted to whole tiles."""
        size = _with_long_edge(size, self.arguments["size"]["longest_edge"], even=True)
        if max(size) > _SMOL_LONGEST_EDGE:
            size = _with_long_edge(size, _SMOL_LONGEST_EDGE)
        return size

    def tiling(self, size: Size) -> tuple[int, int]:
        """Every image is scaled to one long edge, and then to whole tiles.

        Each step divides and rounds as the processor does, since a pixel can decide a row of tiles.
        """
        if not self.arguments["do_image_splitting"]:
            return 1, 1
        size = self.scaled_size(size)
        size = _with_long_edge(size, math.ceil(max(size) / self.tile) * self.tile)
        cols, rows = (math.ceil(side / self.tile) for side in size)
        return rows, cols

    def expand(self, grid: Grid) -> Expansion:
        rows, cols = self.tiling_of(grid)
        expansion: list[str | int] = []
        gap = ""
        if rows * cols > 1:
            for row in range(1, rows + 1):
                for col in range(1, cols + 1):
                    expansion += [f"{gap}{_SMOL_MARKER}<row_{row}_col_{col}>", self.tile_tokens]
                    gap = "\n" if col == cols else ""
            gap += "\n"
        return [*expansion, f"{gap}{_SMOL_MARKER}<global-img>", self.tile_tokens, _SMOL_MARKER]


def _with_long_edge(size: Size, edge: int, even: bool = False) -> Size:
    ratio = size[0] / size[1]
    short = int(edge / ratio if ratio >= 1 else edge * ratio)
    short = max(1, short + short % 2 if even else short)
    return (edge, short) if ratio >= 1 else (short, edge)
