"""InternVL: the tiles whose shape is nearest the image's, then the whole image as one more."""

from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import Configs, Size, Spelling
from wds_load.layout.images.settings import BICUBIC, CLIP, require, side_of, stated
from wds_load.layout.images.tiles import TileRule

_START, _END = "<img>", "</img>"


class InternVLRule(TileRule):
    placeholder = token = "<IMG_CONTEXT>"
    tokens = (_START, _END, token)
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
        (width, height), arguments = size, self.arguments
        counts = range(arguments["min_patches"], arguments["max_patches"] + 1)
        best, least = (1, 1), float("inf")
        for count in counts:
            for cols in (cols for cols in range(1, count + 1) if count % cols == 0):
                error = abs(width / height - cols / (count // cols))
                if error < least or (error == least and 2 * width * height > count * self.tile**2):
                    best, least = (count // cols, cols), error
        return best

    def spell(self, grid: Grid) -> Spelling:
        return _START, self.count_tiles(grid) * self.tile_tokens, _END
