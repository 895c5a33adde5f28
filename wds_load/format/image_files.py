"""Opening the PNG and JPEG files that a sample stores."""

import io

from PIL import Image, JpegImagePlugin, PngImagePlugin

from wds_load.errors import DatasetError

_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpg": b"\xff\xd8\xff"}

# A PNG is stored as it came, with whatever workflow an editor left in its text.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def extension_of(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if data.startswith(start)), None)


def open_picture(data: bytes) -> Image.Image:
    """Reads the header alone. `Image.open` would refuse large images that the build accepts."""
    png = extension_of(data) == "png"
    try:
        reader = PngImagePlugin.PngImageFile if png else JpegImagePlugin.JpegImageFile
        return reader(io.BytesIO(data))
    except (OSError, SyntaxError, ValueError) as error:
        raise DatasetError(f"a stored image is not a sound PNG or JPEG: {error}") from None
