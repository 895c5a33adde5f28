"""Still images: decoding files to upright 8-bit RGB, resizing and saving the result, and checking
the codes that a row may bring in place of a file."""

import io
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from wds_build.encoders import protocol
from wds_build.trajectory import BadRow, Codes, RejectKind, Still
from wds_load.errors import DatasetError
from wds_load.format.sample import Grid

MAX_PIXELS = 250_000_000
# Not every format that Pillow knows: EPS, for one, runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_JPEG_QUALITY = 95
_MAX_JPEG_SIDE = 65_500
# What makes an image upright, by its EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


# Decoding


class _PillowLimits:
    """Sets Pillow's limits to ours while any thread is decoding, and then restores them.

    They are module variables, which its decoders read at many points, with no setting per image.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                # Pillow only warns up to twice this, so `decode_image` checks the size too.
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
                # Editors and generators store whole workflows in a PNG's text.
                PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
            self._threads += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._before


_our_limits = _PillowLimits()
_copy_lock = threading.Lock()


@dataclass(frozen=True)
class Decoded:
    """`plain` says that any PNG or JPEG reader gets this picture from the file as it is."""

    picture: Image.Image
    plain: bool


def decode_image(data: bytes, name: str = "an image") -> Decoded:
    """The first frame, upright, with transparency on white and 16-bit samples scaled down."""
    too_large = BadRow(f"{name} has more than {MAX_PIXELS:,} pixels", "image too large")
    try:
        with _our_limits:
            image = _open(data)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            # Loading forgets how deep a PNG's samples were, which its transparent colour needs.
            raw_mode = image.tile[0][3] if image.format == "PNG" and image.tile else None
            image.load()
            orientation = _orientation(image)
        picture = _to_rgb(image, raw_mode)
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
        and orientation == 1
        and not image.has_transparency_data
        and not getattr(image, "is_animated", False)
    )
    if orientation in _TRANSPOSES:
        picture = picture.transpose(_TRANSPOSES[orientation])
    return Decoded(picture, plain)


def header_size(data: bytes, name: str) -> tuple[int, int]:
    """An image's (width, height) from its header, and so before any EXIF rotation."""
    with suppress(Exception), _our_limits:
        width, height = _open(data).size
        if 0 < width * height <= MAX_PIXELS:
            return width, height
    # Decoding says what is wrong with the file.
    return decode_image(data, name).picture.size


def _open(data: bytes) -> Any:
    Image.init()
    installed = [name for name in FORMATS if name in Image.OPEN]
    return Image.open(io.BytesIO(data), formats=installed)


def _orientation(image: Image.Image) -> int | None:
    """The EXIF orientation, 1 to 8. `None` if the EXIF is damaged, which viewers ignore too."""
    try:
        found = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None
    return found if found in _TRANSPOSES else 1


def _to_rgb(image: Image.Image, raw_mode: object) -> Image.Image:
    transparent = image.info.get("transparency")
    if image.mode.startswith("I") or image.mode == "F":
        samples = np.asarray(image)
        brightest = 65535
        if image.mode == "F":
            brightest = 1 if samples.max() <= 1 else 255
        scaled = np.clip(samples, 0, brightest) * np.float32(255 / brightest)
        grey = (scaled + 0.5).astype(np.uint8)
        if transparent is not None:
            grey[samples == transparent] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Pillow rescales a PNG's samples to 8 bits, and leaves its transparent colour as it was.
    if raw_mode == "RGB;16B" and isinstance(transparent, tuple):
        image.info["transparency"] = tuple(value >> 8 for value in transparent)
    elif raw_mode in ("L;2", "L;4") and isinstance(transparent, int):
        brightest = 3 if raw_mode == "L;2" else 15
        if transparent <= brightest:
            image.info["transparency"] = transparent * 255 // brightest
    rgba = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


# Resizing and saving


def resize(picture: Image.Image, size: tuple[int, int], resample: int | None = None) -> Image.Image:
    """Resize with `resample`, the filter of the encoder's own processor, or else bicubic."""
    return picture if picture.size == size else picture.resize(size, resample)


def on_canvas(
    picture: Image.Image, side: int, background: tuple[int, int, int], resample: int | None = None
) -> Image.Image:
    """The whole picture, fitted into the centre of a square of the background colour."""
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
    left = (width - side) // 2
    top = (height - side) // 2
    return resize(picture, (width, height), resample).crop((left, top, left + side, top + side))


def png_bytes(picture: Image.Image) -> bytes:
    return _saved(picture, "PNG", compress_level=3)


def jpeg_bytes(picture: Image.Image) -> bytes:
    """The picture as a JPEG file, or as a PNG if a side is longer than JPEG allows."""
    if max(picture.size) > _MAX_JPEG_SIDE:
        return png_bytes(picture)
    return _saved(picture, "JPEG", quality=_JPEG_QUALITY)


def _saved(picture: Image.Image, file_format: str, **options: int) -> bytes:
    # The source's profile and transparent colour describe pixels that are no longer there.
    picture.info = {}
    buffer = io.BytesIO()
    picture.save(buffer, file_format, **options)
    return buffer.getvalue()


def file_of(image: Image.Image, name: str) -> bytes:
    """A user's Pillow image as a file that loses nothing, not even its EXIF orientation."""
    buffer = io.BytesIO()
    file_format = "PNG" if image.mode in _PNG_MODES else "TIFF"
    try:
        # Rows may share an image, and Pillow neither loads nor saves one safely on two threads.
        with _copy_lock:
            copy = image.copy()
            exif = image.getexif().tobytes()
        copy.save(buffer, file_format, compress_level=1, exif=exif)
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f"{name} is cut or damaged: {error}", "damaged image") from None
    return buffer.getvalue()


# Images that are encoded already


@dataclass(frozen=True, eq=False)
class StoredCodes(Codes):
    """An image of a built dataset. `array` is its stored bytes, which need no check."""

    grid: Grid


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy array from an array, a tensor or nested lists."""
    try:
        return protocol.as_array(value)
    except ValueError:
        raise BadRow("the codes are lists of unequal lengths", RejectKind.WRONG_CODES) from None


def content_of(image: Still) -> bytes:
    """The bytes that identify an image: its file if the row has that, and else its codes."""
    if not isinstance(image, Codes):
        return image.data
    if image.image:
        return image.image.data
    # In one type, so that the same codes are equal whichever type a cache has kept them in.
    array = as_array(image.array)
    return array.astype("<f4").tobytes() if array.dtype.kind in "biuf" else b""


def grid_size(codes: Codes) -> tuple[int, int]:
    """`(rows, cols)` as Python's integers. A cache often holds them as NumPy's or torch's."""
    sides = [as_array(side) for side in (codes.rows, codes.cols)]
    if any(side.size != 1 or side.dtype.kind not in "iu" or side.item() < 1 for side in sides):
        cause = f"Codes has {codes.rows!r:.40} rows and {codes.cols!r:.40} columns"
        raise BadRow(cause, RejectKind.WRONG_CODES)
    return sides[0].item(), sides[1].item()


def stored_form(codes: Codes, vision: protocol.Vision) -> bytes | memoryview:
    """The codes as a shard stores them. Raises `BadRow` if the encoder could not give them."""
    if isinstance(codes, StoredCodes):
        return memoryview(codes.array)
    array = as_array(codes.array)
    rows, cols = grid_size(codes)
    spec = vision.codes
    codebook_size = vision.codebook_size
    packed_shapes = ((rows, cols, *spec.packed_shape), (rows * cols, *spec.packed_shape))
    if spec.packed_shape != spec.shape and array.shape in packed_shapes and array.dtype == np.uint8:
        array = spec.unpack(array)
    try:
        stored = protocol.pack_image_codes(array, rows, cols, spec, codebook_size, "the format")
    except DatasetError as error:
        raise BadRow(str(error), RejectKind.WRONG_CODES) from None
    return stored.tobytes()
