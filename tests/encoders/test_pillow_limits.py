"""Pillow's limits belong to the program that imports us, and do not decide what we can read."""

import io
import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, PngImagePlugin

from wds_build.media.images import decode_image
from wds_build.trajectory import BadRow
from wds_load.format.sample import open_picture

PICTURE = Image.radial_gradient("L").convert("RGB")
LONG = zlib.compress(b"node " * 1_000_000)


def saved(form):
    buffer = io.BytesIO()
    PICTURE.save(buffer, form)
    return buffer.getvalue()


def limits():
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, list(warnings.filters)


@pytest.mark.slow
def test_importing_changes_nothing():
    script = """
import warnings
from PIL import Image, PngImagePlugin
before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
import wds_build.media.images, wds_load.format.sample
assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == before
assert Image.DecompressionBombWarning not in [rule[2] for rule in warnings.filters]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_threads_decode_past_the_programs_limit_and_leave_it_as_it_was(monkeypatch, form):
    data = saved(form)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    before = limits()
    with ThreadPoolExecutor(4) as threads:
        assert {d.picture.size for d in threads.map(decode_image, [data] * 40)} == {PICTURE.size}
    with pytest.raises(BadRow):
        decode_image(data[:10])
    assert limits() == before


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "start", [b"zTXtkey\0\0", b"iTXtkey\0\1\0\0\0", b"iCCPname\0\0"], ids=lambda s: s[:4].decode()
)
def test_a_png_with_megabytes_of_metadata_builds_and_loads(start, at):
    plain, body = saved("PNG"), start + LONG
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    data = plain[:at] + chunk * 2 + plain[at:]
    assert decode_image(data).picture.tobytes() == PICTURE.tobytes()
    assert open_picture(data).tobytes() == PICTURE.tobytes()
    with pytest.raises(ValueError, match=r"(?i)too large"):
        Image.open(io.BytesIO(data)).load()
