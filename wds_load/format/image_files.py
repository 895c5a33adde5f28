"""Opening the PNG and JPEG files that a sample stores."""

import io

from PIL import Image, JpegImagePlugin, PngImagePlugin

from wds_load.errors import DatasetError

_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpg": b"\xff\xd8\xff"}
_COMPRESSED_METADATA = (b"zTXt", b"iTXt", b"iCCP")


def extension_of(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if data.startswith(start)), None)


def open_picture(data: bytes) -> Image.Image:
    """Open a stored image lazily. `Image.open` would refuse large ones that the build accepts."""
    try:
        if extension_of(data) == "png":
            return PngImagePlugin.PngImageFile(io.BytesIO(_without_metadata(data)))
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    except (OSError, SyntaxError, ValueError) as error:
        raise DatasetError(f"a stored image is not a sound PNG or JPEG: {error}") from None


def _without_metadata(png: bytes) -> bytes:
    """Drop the text and profile chunks, of which Pillow refuses any that inflates past 1 MB.

    A PNG is stored as it came, perhaps with an editor's whole workflow. No pixel depends on them.
    """
    kept, start, at = [], 0, len(_SIGNATURES["png"])
    while at < len(png):
        # A chunk is its length, its type, its content and a checksum.
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        if png[at + 4 : at + 8] in _COMPRESSED_METADATA:
            kept.append(png[start:at])
            start = end
        at = end
    return b"".join([*kept, png[start:]])
