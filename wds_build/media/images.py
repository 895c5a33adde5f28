"""Decoding users' image files to upright 8-bit RGB, and resizing the result."""

import io
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from wds_build.trajectory import BadRow

MAX_PIXELS = 250_000_000
# Not every format that Pillow knows: EPS, for one, runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_JPEG_QUALITY, _MAX_JPEG_SIDE = 95, 65_500

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _PillowLimits:
    """Sets Pillow's limits to ours while any thread is decoding, and then puts them back.

    They are module variables, which its decoders read at many points, with no setting per image.
    """

    def __init__(self) -> None:
        self._lock, self._decoding = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._decoding:
                self._before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                # Pillow only warns up to twice this, so `decode_image` checks the size too.
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
                # Editors and generators store whole workflows in a PNG's text.
                PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
            self._decoding += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._decoding -= 1
            if not self._decoding:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._before


_our_limits = _PillowLimits()
_copying = threading.Lock()


@dataclass(frozen=True)
class Decoded:
    """`plain` says that any PNG or JPEG reader gets this picture from the file as it is."""

    picture: Image.Image
    plain: bool


def decode_image(data: bytes, name: str = "an image") -> Decoded:
    """The first frame, upright, with transparency on white and 16-bit samples scaled down."""
    too_large = BadRow(f"{name} has more than {MAX_PIXELS:,} pixels", "image too large")
    Image.init()
    try:
        with _our_limits:
            image = Image.open(io.BytesIO(data), formats=[f for f in FORMATS if f in Image.OPEN])
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            # Loading forgets how deep a PNG's samples were, which its transparent colour needs.
            raw_mode = image.tile[0][3] if image.format == "PNG" and image.tile else None
            image.load()
            orientation = _orientation(image)
        turn = _UPRIGHT.get(orientation or 1)
        picture = _flatten(image, raw_mode)
    except (BadRow, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRow(f"{name} is not one of {', '.join(FORMATS)}", "damaged image") from None
    except Exception as error:  # Pillow's decoders raise a dozen types for a damaged file
        if "out of memory" in str(error):
            raise MemoryError(str(error)) from None
        raise BadRow(f"{name} is cut or damaged: {error}", "damaged image") from None
    plain = (
        image.format in ("JPEG", "PNG")
        and image.mode in ("RGB", "L", "P", "1")
        and orientation is not None
        and not (turn is not None or image.has_transparency_data)
        and not getattr(image, "is_animated", False)
    )
    return Decoded(picture if turn is None else picture.transpose(turn), plain)


def header_size(data: bytes, name: str) -> tuple[int, int]:
    """An image's size from its header, without decoding, and so before any EXIF rotation."""
    Image.init()
    with suppress(Exception), _our_limits:
        size = Image.open(io.BytesIO(data), formats=[f for f in FORMATS if f in Image.OPEN]).size
        if 0 < size[0] * size[1] <= MAX_PIXELS:
            return size
    # This says what is wrong with the file.
    return decode_image(data, name).picture.size


def resize(picture: Image.Image, size: tuple[int, int], resample: int | None = None) -> Image.Image:
    """Resize with `resample`, the filter of the encoder's own processor, or else bicubic."""
    return picture if picture.size == size else picture.resize(size, resample)


def on_canvas(
    picture: Image.Image, side: int, background: tuple[int, int, int], resample: int | None = None
) -> Image.Image:
    width, height = (max(1, round(edge * side / max(picture.size))) for edge in picture.size)
    canvas = Image.new("RGB", (side, side), background)
    fitted = resize(picture, (width, height), resample)
    canvas.paste(fitted, ((side - width) // 2, (side - height) // 2))
    return canvas


def centre_square(picture: Image.Image, side: int, resample: int | None = None) -> Image.Image:
    """Crop the centre square.

    Given a processor's filter, it follows that processor: the whole image is resized, then cut.
    """
    width, height = (int(side * edge / min(picture.size)) for edge in picture.size)
    if resample is None or width * height > MAX_PIXELS:
        method = Image.Resampling.BICUBIC if resample is None else Image.Resampling(resample)
        return ImageOps.fit(picture, (side, side), method)
    left, top = (width - side) // 2, (height - side) // 2
    return resize(picture, (width, height), resample).crop((left, top, left + side, top + side))


def png_bytes(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    # The source's profile and transparent colour describe pixels that are no longer there.
    picture.info = {}
    picture.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def file_of(image: Image.Image, name: str) -> bytes:
    """A Pillow image as a file that loses nothing, not even its EXIF orientation."""
    buffer, form = io.BytesIO(), "PNG" if image.mode in _PNG_MODES else "TIFF"
    try:
        # Rows may share an image, and Pillow neither loads nor saves one safely on two threads.
        with _copying:
            copy, exif = image.copy(), image.getexif().tobytes()
        copy.save(buffer, form, compress_level=1, exif=exif)
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f"{name} is cut or damaged: {error}", "damaged image") from None
    return buffer.getvalue()


def _orientation(image: Image.Image) -> int | None:
    """The EXIF orientation, or `None` if the EXIF is damaged: viewers then show it as stored."""
    try:
        found = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None
    return found if found in _UPRIGHT else 1


def jpeg_bytes(picture: Image.Image) -> bytes:
    if max(picture.size) > _MAX_JPEG_SIDE:
        return png_bytes(picture)
    buffer = io.BytesIO()
    picture.info = {}
    picture.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()


def _flatten(image: Image.Image, raw_mode: object) -> Image.Image:
    key = image.info.get("transparency")
    if image.mode.startswith("I") or image.mode == "F":
        samples = np.asarray(image)
        top = 65535 if image.mode != "F" else 1 if samples.max() <= 1 else 255
        grey = (np.clip(samples, 0, top) * np.float32(255 / top) + 0.5).astype(np.uint8)
        if key is not None:
            grey[samples == key] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Pillow rescales a PNG's samples to 8 bits, and leaves its transparent colour as it was.
    if raw_mode == "RGB;16B" and isinstance(key, tuple):
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif raw_mode in ("L;2", "L;4") and isinstance(key, int):
        highest = 3 if raw_mode == "L;2" else 15
        image.info["transparency"] = key * 255 // highest if key <= highest else key
    layered = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layered, mask=layered)
    return white
