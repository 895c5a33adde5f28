"""Families whose vision tower takes square tiles of one size, each a fixed number of tokens.

Their pixels are made by transformers' own image processor, from the settings that `read` keeps.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import ImageRule, Size
from wds_load.layout.images.settings import Normalisation, class_named, normalisation

_WIDEST_POSITION = 1024


class TileRule(ImageRule):
    """An image's grid is that of its tiles side by side, without any overview of the whole."""

    #: The names of transformers' image processors that such a model may have.
    image_processors: ClassVar[tuple[str, ...]]

    @classmethod
    def geometry_of(
        cls, config: Mapping[str, Any], usual: Normalisation, tile: int, tokens: int, **kept: Any
    ) -> Geometry:
        """The geometry for tiles of `tile` pixels a side.

        `kept` are the image processor's arguments.
        """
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

    @property
    def arguments(self) -> Mapping[str, Any]:
        return dict(self.geometry.processor["arguments"])

    @property
    def tile(self) -> int:
        return int(self.geometry.processor["tile"])

    @property
    def tile_tokens(self) -> int:
        return int(self.geometry.processor["tile_tokens"])

    def tiling(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tiles into which an image of that size is cut."""
        return 1, 1

    def fit(self, size: Size, cap: int | None) -> Grid:
        rows, cols = self.tiling(self.stored_size(size, cap) if cap and max(size) > cap else size)
        side = math.isqrt(self.tile_tokens)
        return Grid(rows * side, cols * side, self.geometry.merge, self.geometry.patch)

    def tiling_of(self, grid: Grid) -> tuple[int, int]:
        side = math.isqrt(self.tile_tokens)
        return grid.rows // side, grid.cols // side

    def count_tiles(self, grid: Grid) -> int:
        """The number of tiles. An image that is cut up has one more, which shows all of it."""
        count = math.prod(self.tiling_of(grid))
        return count + (count > 1)
