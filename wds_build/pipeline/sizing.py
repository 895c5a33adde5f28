"""A row's images at the sizes that the model and the settings ask for."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

from wds_build.encoders import Pixels
from wds_build.media.codes import StoredCodes, grid_size, stored_form
from wds_build.media.images import (
    centre_square,
    decode_image,
    header_size,
    jpeg_bytes,
    on_canvas,
    png_bytes,
    resize,
)
from wds_build.model.model import Model
from wds_build.pipeline.sequences import Use
from wds_build.trajectory import BadRow, Codes, Image
from wds_load.format.sample import Grid
from wds_load.layout.images.rule import Size

# Of 255. A 10-bit scan read as 16 bits spans 4 levels.
_BLANK_LEVELS = 8


@dataclass(frozen=True)
class Picture:
    """One image: its upright size, its pixels if they are to be encoded, and any file to store."""

    original: Size
    pixels: Pixels | None = None
    stored: bytes | None = None
    is_blank: bool = False
    #: Its codes as they are stored, if it came with them.
    codes: bytes | memoryview = b""


def size_of(image: Use, model: Model) -> Size:
    """The image's size in pixels, without decoding it."""
    if isinstance(image.file, Codes):
        return _grid_of_codes(image.file, model).size
    return header_size(image.file.data, image.file.name)


def grid_of(image: Use, size: Size, cap: int | None, model: Model) -> Grid:
    if isinstance(image.file, Codes):
        return _grid_of_codes(image.file, model)
    square = (image.generated and model.settings.canvas) or model.settings.crop
    if image.frames and (video := model.layout.video_rule(image.role)):
        size, cap = ((square, square), None) if square else (size, cap)
        return video.fit(size, image.frames, cap)
    rule = model.layout.image_rule()
    return rule.fit_square(square) if square else rule.fit(size, cap)


def prepare(image: Use, cap: int | None, model: Model) -> Picture:
    if isinstance(image.file, Codes):
        size, kept = size_of(image, model), _kept_file(image.file, model)
        return Picture(size, stored=kept, codes=stored_form(image.file, model.vision))
    settings, encoded = model.settings, model.vision.load is not None
    decoded = decode_image(image.file.data, image.file.name)
    picture = sized = decoded.picture
    resized = True
    resample = model.vision.geometry.processor.get("resample") if encoded else None
    if image.generated and settings.canvas:
        sized = on_canvas(picture, settings.canvas, settings.canvas_background, resample)
    elif settings.crop:
        sized = centre_square(picture, settings.crop, resample)
    elif cap and max(picture.size) > cap:
        sized = resize(picture, model.layout.image_rule().stored_size(picture.size, cap), resample)
    else:
        resized = False
        if encoded:
            sized = resize(picture, grid_of(image, picture.size, cap, model).size, resample)
    stored = None
    # An image within the cap is stored at its own size, so that it is resampled once.
    if settings.stores_pixels and decoded.plain and not resized:
        stored = image.file.data
    elif settings.stores_pixels:
        save = jpeg_bytes if settings.store_as == "jpeg" else png_bytes
        stored = save(sized if resized else picture)
    # Videos fade to black.
    is_blank = not image.frames and _is_blank(picture)
    return Picture(picture.size, np.asarray(sized) if encoded else None, stored, is_blank)


def _grid_of_codes(codes: Codes, model: Model) -> Grid:
    if isinstance(codes, StoredCodes):
        return codes.grid
    if model.vision.load is None:
        cause = f"the row has Codes, and the build stores none (--vision {model.settings.vision})"
        raise BadRow(f"{cause}: name the --encoder that made them", "wrong codes")
    return Grid(*grid_size(codes), model.vision.geometry.merge, model.vision.geometry.patch)


def _kept_file(codes: Codes, model: Model) -> bytes | None:
    if not model.settings.stores_pixels:
        return None
    if not isinstance(codes.image, Image):
        raise BadRow("--keep-images needs each image: give Codes(..., image=)", "missing image")
    if isinstance(codes, StoredCodes):
        return codes.image.data
    decoded = decode_image(codes.image.data, codes.image.name)
    return codes.image.data if decoded.plain else png_bytes(decoded.picture)


def _is_blank(picture: PIL.Image.Image) -> bool:
    """Whether it is black, white or grey throughout. A few pixels clear most images at once."""
    few = picture.resize((8, 8), PIL.Image.Resampling.NEAREST)
    return all(np.ptp(np.array(each.getextrema())) <= _BLANK_LEVELS for each in (few, picture))
