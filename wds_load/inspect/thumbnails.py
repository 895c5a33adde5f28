"""A sample's images: as they were stored, or else decoded from built-in codes."""

import io

from PIL import Image

from wds_load.errors import DatasetError
from wds_load.format.image_files import extension_of, open_picture
from wds_load.format.manifest import Manifest
from wds_load.format.sample import Sample
from wds_load.layout.builtin_code import BUILTIN, decode_cells

# A thumbnail is not worth more than a few hundred MB of decoded pixels.
MAX_THUMBNAIL_PIXELS = 50_000_000
THUMBNAIL_SIDES = (1280, 896, 640, 384)


def image_file(sample: Sample, number: int, manifest: Manifest | None) -> tuple[str, bytes] | None:
    """An extension and the file's bytes. Decoded codes are scaled to the size that was encoded."""
    if sample.image_bytes:
        data = sample.image_bytes[number]
        return extension_of(data) or "bin", data
    if (picture := _from_codes(sample, number, manifest)) is None:
        return None
    whole = picture.resize(sample.images[number].grid.size, Image.Resampling.NEAREST)
    return "png", _saved(whole, "PNG")


def thumbnail(sample: Sample, number: int, manifest: Manifest | None, room: int) -> bytes | None:
    """A WebP file, at the largest of the sides that fits in `room` bytes, or else at the least.

    It is made anew, so that no byte of a stored file reaches a browser.
    """
    if sample.image_bytes:
        picture = _from_file(sample.image_bytes[number], THUMBNAIL_SIDES[0])
    else:
        picture = _from_codes(sample, number, manifest)
    if picture is None:
        return None
    picture.info.clear()
    data = b""
    for side in THUMBNAIL_SIDES:
        if not data or (len(data) > room and side < max(picture.size)):
            picture.thumbnail((side, side))
            data = _saved(picture, "WEBP", quality=80, lossless=picture.getcolors(256) is not None)
    return data


def _from_codes(sample: Sample, number: int, manifest: Manifest | None) -> Image.Image | None:
    image, geometry = sample.images[number], BUILTIN.geometry
    if (
        manifest is None
        or manifest.vision.encoder != BUILTIN.encoder
        or sample.code_spec != BUILTIN.codes
        or (image.grid.merge, image.grid.patch) != (geometry.merge, geometry.patch)
    ):
        return None
    codes = sample.visual_codes_packed[image.code_span.start : image.code_span.end]
    return Image.fromarray(decode_cells(codes, image.grid))


def _from_file(data: bytes, side: int) -> Image.Image | None:
    try:
        picture = open_picture(data)
        picture.draft("RGB", (side, side))
        if picture.width * picture.height > MAX_THUMBNAIL_PIXELS:
            return None
        return picture.convert("RGB")
    except (DatasetError, OSError, ValueError, SyntaxError):
        return None


def _saved(picture: Image.Image, form: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, form, **options)
    return buffer.getvalue()
