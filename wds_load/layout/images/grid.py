"""An image as a plain grid of positions between two markers: UniAR's form, and Qwen-VL's."""

import math
from collections.abc import Iterator

from wds_load.errors import DatasetError
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import Configs, ImageRule, Size, Spelling
from wds_load.layout.settings import IMAGE_PAD, IMAGE_TOKENS, VISION_END, VISION_START

SMALLEST_CAP = 256


class GridRule(ImageRule):
    placeholder = f"{VISION_START}{IMAGE_PAD}{VISION_END}"
    token = IMAGE_PAD
    tokens: tuple[str, ...] = IMAGE_TOKENS

    @classmethod
    def read(cls, configs: Configs) -> Geometry:
        """The checkpoint's geometry, with Qwen3-VL's values for the settings that it omits."""
        config = configs["image"]
        if not config:
            raise DatasetError("it has no preprocessor_config.json")
        if "merge_size" not in config and "crop_size" in config:
            raise DatasetError("its processor crops images, which Qwen-VL's does not")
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

    def fit(self, size: Size, cap: int | None) -> Grid:
        return fit_grid(*size, cap, self.geometry)

    def spell(self, grid: Grid) -> Spelling:
        return VISION_START, grid.positions, VISION_END

    def stored_size(self, size: Size, cap: int) -> Size:
        """The size of the image's grid, so that the image is resampled only once."""
        return self.fit(size, cap).size

    def fit_square(self, side: int) -> Grid:
        count = side // self.geometry.step
        return Grid(count, count, self.geometry.merge, self.geometry.patch)


def fit_grid(width: int, height: int, cap: int | None, geometry: Geometry) -> Grid:
    """Whole positions, near the image's own size, within the cap and the model's pixel range."""
    step, long_edge = geometry.step, max(width, height)
    kept = min(cap or long_edge, long_edge)
    # One division each, so that an exact half is seen as one and goes to the even side.
    sides = [side * kept / long_edge for side in (height, width)]
    counts = [round(side * kept / (long_edge * step)) for side in (height, width)]
    # With no cap the size must be that of Qwen's processor, which lets a thin side reach 0 here.
    if cap or not geometry.min_pixels:
        counts = [max(1, count) for count in counts]
    area = counts[0] * counts[1] * step * step
    if area > geometry.max_pixels:
        shrink = math.sqrt(sides[0] * sides[1] / geometry.max_pixels)
        counts = [max(1, math.floor(side / shrink / step)) for side in sides]
    elif area < geometry.min_pixels:
        grow = math.sqrt(geometry.min_pixels / (sides[0] * sides[1]))
        counts = [math.ceil(side * grow / step) for side in sides]
        if cap:
            counts = [min(count, max(1, cap // step)) for count in counts]
    return Grid(counts[0], counts[1], geometry.merge, geometry.patch)


def smaller_caps(cap: int, step: int) -> Iterator[int]:
    """The caps at which a sample that is too long is tried again."""
    while cap > SMALLEST_CAP:
        cap = max(SMALLEST_CAP, cap * 4 // 5 // step * step)
        yield cap
