"""A sample's images, decoded and resized for the encoder and for the shard.

A row whose boxes or points, in pixels, do not fit the resized image is refused. They are not
rescaled: a row does not say whether its numbers are of the file, of an image that was resized for
a model already, or thousandths of the sides.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import PIL.Image

from wds_build.encoders import Pixels
from wds_build.media.images import (
    StoredCodes,
    centre_crop,
    decode_image,
    jpeg_bytes,
    on_canvas,
    png_bytes,
    resize,
    stored_form,
)
from wds_build.model import Model
from wds_build.notices import is_ignored
from wds_build.pipeline.fitting import Fitter, RowImage, fixed_size, grid_of, size_of
from wds_build.pipeline.identity import image_hash
from wds_build.trajectory import BadRow, Codes, Image
from wds_load.format.record import hashes_of
from wds_load.format.sample import Sample
from wds_load.layout.images.rule import Size
from wds_load.layout.turns import ToolCall, text_of, unmasked

# Of 255. A 10-bit scan read as 16 bits spans 4 levels.
_BLANK_LEVELS = 8

MISPLACED_BOXES = "boxes that do not fit the image"
# Other families count in thousandths of the image's sides.
_COUNT_IN_PIXELS = ("qwen2_5_vl",)
_RELATIVE_SCALE = 1000
_NUMBER = r"\d{1,6}(?:\.\d+)?"
_NAMED = re.compile(
    rf"(?:box|point|coordinate)\w{{0,9}}(?:\|?>|[\"']?\s*[:=])[\s\[(]*"
    rf"({_NUMBER}(?:[\s,()\[\]]{{1,9}}{_NUMBER}){{1,3}})"
)
_FOUR_NUMBERS = re.compile(rf"\[({_NUMBER}(?:, ?{_NUMBER}){{3}})\]")
# As `<points x1="5" y1="4">`, `click(x=5, y=4)` or `{"x": 5, "y": 4}`. Molmo's percents have a dot.
_X_AND_Y = re.compile(
    r"""(?:<points? |\w\w\(|[{,] ?["'])x1?["']? ?[:=] ?"?(\d{1,6})"?,? ?["']?y1?["']? ?[:=] ?"?"""
    r"(\d{1,6})\b(?!\.\d)"
)
_SPEAKS_OF_PLACES = re.compile(r"(?i)box|coordinate|locat|region|detect|where( is| are|\?)|click")
_SAYS_RELATIVE = re.compile(r"normali[sz]ed|\b0 ?(-|to|and|,) ?(1000|999|100)\b", re.IGNORECASE)


@dataclass(frozen=True)
class PreparedImage:
    """An image at the size that its sample needs."""

    #: Its size before any resizing, once it is turned upright.
    original: Size
    #: `[height, width, 3]`, if the encoder must make its codes.
    pixels: Pixels | None = None
    #: The file to store, if the build keeps images.
    stored: bytes | None = None
    is_blank: bool = False
    #: Its codes as they are stored, if it came with them.
    codes: bytes | memoryview = b""
    #: A hash of the decoded picture, and the key of its codes for `--reuse`. Empty if not known.
    image_hash: bytes = b""
    code_key: bytes = b""
    #: See `Decoded`.
    is_adapted: bool = False


def prepare_picture(image: RowImage, cap: int | None, model: Model) -> PreparedImage:
    """Decode an image, and make what the encoder and the shard need of it."""
    if isinstance(image.file, Codes):
        size = size_of(image, model)
        file = _file_of_codes(image.file) if model.settings.stores_pixels else None
        return PreparedImage(size, stored=file, codes=stored_form(image.file, model.vision))

    settings = model.settings
    has_encoder = model.vision.load is not None
    resample = model.vision.geometry.processor.get("resample") if has_encoder else None
    decoded = decode_image(image.file.data, image.file.name)
    original = decoded.picture

    fixed = fixed_size(image, original.size, model)
    resized = None
    if image.generated and settings.canvas:
        resized = on_canvas(original, settings.canvas, settings.canvas_background, resample)
    elif fixed and settings.crop:
        resized = centre_crop(original, fixed, resample)
    elif fixed:
        own = model.vision.geometry.processor
        background = tuple(own["background"])
        resized = on_canvas(original, own["side"], background, resample, own["min_size"])
    elif cap and max(original.size) > cap:
        size = model.layout.image_rule().stored_size(original.size, cap)
        resized = resize(original, size, resample)

    pixels = None
    if has_encoder and resized is not None:
        pixels = np.asarray(resized)
    elif has_encoder:
        size = grid_of(image, original.size, cap, model).size
        pixels = np.asarray(resize(original, size, resample))

    # An image within the cap is stored at its own size, so that it is resampled only once.
    file = None
    if settings.stores_pixels and resized is None and decoded.plain:
        file = image.file.data
    elif settings.stores_pixels:
        save = jpeg_bytes if settings.store_as == "jpeg" else png_bytes
        file = save(original if resized is None else resized)

    # Videos fade to black, so a blank frame is no fault.
    is_blank = not image.frames and _is_blank(original)
    return PreparedImage(
        original.size,
        pixels,
        file,
        is_blank,
        image_hash=image_hash(original),
        is_adapted=decoded.is_adapted,
    )


def with_stored_hashes(
    pictures: dict[int, PreparedImage], uses: Sequence[Sequence[int]], before: Sample
) -> dict[int, PreparedImage]:
    """A rewritten sample's pictures, with the hashes that its first build gave them."""
    stored = zip(hashes_of(before, "image_hashes"), hashes_of(before, "code_keys"), strict=True)
    result = dict(pictures)
    for indices, sequence in zip(uses, before.sequences, strict=False):
        own = [next(stored) for _ in sequence.images]
        for index, (picture_hash, code_key) in zip(indices, own, strict=False):
            result[index] = replace(pictures[index], image_hash=picture_hash, code_key=code_key)
    return result


def _file_of_codes(codes: Codes) -> bytes:
    """The image file to store beside codes that a row brought."""
    if not isinstance(codes.image, Image):
        cause = "--keep-images needs each image: give Codes(..., image=)"
        raise BadRow(cause, "missing image")
    if isinstance(codes, StoredCodes):
        return codes.image.data
    decoded = decode_image(codes.image.data, codes.image.name)
    return codes.image.data if decoded.plain else png_bytes(decoded.picture)


def _is_blank(picture: PIL.Image.Image) -> bool:
    """Whether it is black, white or grey throughout. A few pixels clear most images at once."""
    few = picture.resize((8, 8), PIL.Image.Resampling.NEAREST)
    return all(np.ptp(np.array(each.getextrema())) <= _BLANK_LEVELS for each in (few, picture))


def check_boxes(fitter: Fitter, model: Model) -> None:
    """Raises `BadRow` for the fitted row, unless `--ignore` names `MISPLACED_BOXES`."""
    row = fitter.trajectory
    geometry = model.vision.geometry
    parts = [unmasked(part) for turn in (*row.turns, *row.rejected) for part in turn.parts]
    texts = (str(p.arguments) if isinstance(p, ToolCall) else text_of(p) for p in parts)
    text = "\n".join(filter(None, texts))
    found = _NAMED.findall(text) + [" ".join(point) for point in _X_AND_Y.findall(text)]
    if _SPEAKS_OF_PLACES.search(text):
        found += _FOUR_NUMBERS.findall(text)
    largest = max(map(float, re.findall(_NUMBER, " ".join(found))), default=0)
    if largest <= 1 or _SAYS_RELATIVE.search(text):
        return
    if largest <= _RELATIVE_SCALE and geometry.family not in _COUNT_IN_PIXELS:
        return
    # Each given image's own size, and that at which the model sees it.
    sizes = [
        (size, grid_of(image, size, fitter.cap, model).size)
        for image, size in zip(fitter.images, fitter.sizes, strict=True)
        if isinstance(image.file, Image) and not image.generated and not image.frames
    ]
    if not sizes or is_ignored(MISPLACED_BOXES, model.settings.ignore):
        return
    # A processor rounds each side to whole positions.
    rounding = geometry.step / 2
    resized = [(own, seen) for own, seen in sizes if not np.allclose(own, seen, 0, rounding)]
    if resized or largest > max(max(seen) for _, seen in sizes) + rounding:
        own, seen = (resized or sizes)[0]
        raise BadRow(
            f"the row has coordinates in pixels, up to {largest:g}, and the model sees its image "
            f"of {own[0]} x {own[1]} at {seen[0]} x {seen[1]}: give image and coordinates at that "
            f"size. If they are not pixels of the file, add --ignore '{MISPLACED_BOXES}'",
            MISPLACED_BOXES,
        )
