"""A row's cell to an `Image` or a `Video`: from bytes, base64, a Pillow image, a path or a URL.

An image is then given the size that its row asks for, and a file of several pages is opened up.
"""

import base64
import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeGuard
from urllib.parse import unquote

import PIL.Image

from wds_build.media.images import (
    MAX_PIXELS,
    check_size,
    decode_image,
    file_of,
    opened,
    png_bytes,
    resize,
)
from wds_build.media.paths import MediaFinder, read_media_file
from wds_build.media.video import FrameChoice, video_of_file, video_of_frames
from wds_build.readers.cells import as_list, excerpt, is_empty
from wds_build.trajectory import (
    CHAT_KINDS,
    BadRow,
    Image,
    MediaTurn,
    Part,
    Trajectory,
    Video,
    images_of,
)
from wds_load.errors import MissingFileError
from wds_load.storage import Store, open_parent, open_store, redact, scheme_of

MAX_PAGES = 1000
#: What `--ignore` calls all but the first picture of a file.
LATER_FRAMES = "later-frames"

# Not all that a store can open: other schemes reach the local disk.
_URL_SCHEMES = ("http", "https", "s3", "hf")
# A data URL, or how PNG, JPEG, GIF and WebP begin in base64.
_BASE64 = re.compile(r"data:[^,]{0,200};base64,|(?=(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[^.]{40,}$)")
_MAX_PATH = 8192
_NEVER_IN_A_PATH = re.compile("[\0-\x1f\ud800-\udfff]")
_named_files: ContextVar[dict[str, bytes]] = ContextVar("named_files")
_MAX_SIDE_ASKED = 65_535
# TIFF, GIF, and the animated forms of WebP, AVIF and PNG.
_MAY_HOLD_SEVERAL = re.compile(
    rb"II[*+]\0|MM\0[*+]|GIF8|RIFF....WEBPVP8X|....ftypavis|\x89PNG.{0,16384}acTL", re.DOTALL
)
# A TIFF's tag, whose bits mark a smaller copy or a mask of another page.
_SUBFILE_TYPE = 254
_NO_PAGE_OF_ITS_OWN = 0b101


class NamedFiles:
    """A context that hashes every file which a `MediaLoader` reads by path or URL on this thread.

    Afterwards `digest` is a hash of all those files, or empty if there was none.
    """

    digest = b""

    def __enter__(self) -> "NamedFiles":
        self._hashes: dict[str, bytes] = {}
        self._token = _named_files.set(self._hashes)
        return self

    def __exit__(self, *error: object) -> None:
        _named_files.reset(self._token)
        if self._hashes:
            self.digest = hashlib.sha256(ascii(sorted(self._hashes.items())).encode()).digest()


@dataclass(frozen=True)
class MediaLoader:
    """Loads the media of one data file's rows. `folder` is that file's, from the source root.

    In its methods, `name` is what messages call the cell, and `kind` is `image` or `video`.
    """

    finder: MediaFinder
    folder: str
    allow_urls: bool
    frame_choice: FrameChoice

    def image(self, cell: Any, name: str) -> Image:
        return Image(*self._read(cell, name, "image"))

    def video(self, cell: Any, name: str, rate: Any = None) -> Video:
        """A video from a file, a list of image cells, or a folder of images.

        `rate` is the row's own frames a second: of a file to take, or that its images are apart.
        """
        choice = self.frame_choice.for_row(rate, name)
        frames = self._frame_paths(cell) or as_list(cell)
        if not frames or frames[0] is cell:
            return video_of_file(*self._read(cell, name, "video"), choice)

        def load_frame(index: int) -> Image:
            return self.image(frames[index], f"{name}[{index}]")

        return video_of_frames(len(frames), load_frame, choice)

    def _read(self, cell: Any, name: str, kind: str) -> tuple[bytes, str]:
        """The bytes of the cell's file, and what messages call that file."""
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0]
        if isinstance(cell, dict):
            if isinstance(cell.get("bytes"), str) and cell["bytes"]:
                return _from_base64(cell["bytes"], name, kind), name
            cell = cell.get("bytes") or cell.get("path") or cell.get("url") or cell
        if is_empty(cell):
            subject = kind if name == kind else f"{kind} {name}"
            raise BadRow(f"the {subject} is missing", f"missing {kind}")
        if isinstance(cell, bytes):
            return cell, name
        if isinstance(cell, PIL.Image.Image):
            return file_of(cell, name), name
        if isinstance(cell, os.PathLike):
            cell = os.fspath(cell)
        if not isinstance(cell, str):
            raise BadRow(f"{name} is not one {kind}'s bytes or path: it holds {excerpt(cell)}")
        if prefix := _BASE64.match(cell):
            return _from_base64(cell[prefix.end() :], name, kind), name
        path = _as_path(cell, kind)
        named = _named_files.get({})
        named[cell] = b""  # a missing file counts too, since it may come back
        if path is None:
            data, shown = self._download(cell, kind)
        else:
            data, shown = self.finder.read(self.folder, path, kind), path
        named[cell] = hashlib.sha256(data).digest()
        return data, shown

    def _frame_paths(self, cell: Any) -> list[str]:
        """The paths of the images in the folder that a cell names. Empty if it names none."""
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0]
        if isinstance(cell, dict) and not cell.get("bytes"):
            cell = cell.get("path")
        if not isinstance(cell, str) or not cell or _BASE64.match(cell):
            return []
        path = _as_path(cell, "video")
        return self.finder.list_frames(self.folder, path) if path else []

    def _download(self, url: str, kind: str) -> tuple[bytes, str]:
        url = url.partition("#")[0]
        shown = redact(url)[:300]
        if scheme_of(url) not in _URL_SCHEMES:
            raise BadRow(f"{shown} is not a URL of {', '.join(_URL_SCHEMES)}", "URL not allowed")
        if not self.allow_urls:
            raise BadRow(f"{shown} is a URL: give --allow-urls to fetch it", "URL not allowed")
        try:
            store, path = open_parent(url)
        except ValueError:
            raise BadRow(f"{shown} is not a well-formed URL") from None
        if "?" not in url:
            store = _shared_store(url.rpartition("/")[0])
        try:
            return read_media_file(store, path, shown, kind), shown
        except MissingFileError:
            raise BadRow(f"the {kind} {shown} does not exist", f"missing {kind}") from None


def _as_path(text: str, kind: str) -> str | None:
    """The path that a cell spells, with forward slashes. `None` for the URL of another host."""
    if len(text) > _MAX_PATH or _NEVER_IN_A_PATH.search(text):
        raise BadRow(f"{excerpt(text)} is not a path to any {kind}", f"missing {kind}")
    if text.startswith(("['", '["', "[{")) and text.endswith("]"):
        raise BadRow(f"{excerpt(text)} is a list saved as a string, not one {kind}'s path")
    if scheme_of(text) == "file":
        text = unquote(text.partition("://")[2]).replace("\0", "%00")
    elif scheme_of(text):
        return None
    return text.replace("\\", "/")


@lru_cache(maxsize=64)
def _shared_store(folder: str) -> Store:
    """The store of a URL's folder. Rows mostly share a few, and a store keeps its connections."""
    return open_store(folder)


def _from_base64(text: str, name: str, kind: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRow(f"{name} is not valid base64", f"damaged {kind}") from None


def at_size(image: Image, sizes: Mapping[str, int]) -> Image:
    """The image at `resized_width` x `resized_height`, or within `min_pixels` and `max_pixels`."""
    if not sizes:
        return image
    picture = decode_image(image.data, image.name).picture
    if "resized_width" in sizes and "resized_height" in sizes:
        size = sizes["resized_width"], sizes["resized_height"]
    else:
        area = picture.width * picture.height
        wanted = min(max(area, sizes.get("min_pixels", 1)), sizes.get("max_pixels", MAX_PIXELS))
        scale = math.sqrt(wanted / area)
        size = max(1, int(picture.width * scale)), max(1, int(picture.height * scale))
    if size == picture.size:
        return image
    if max(size) > _MAX_SIDE_ASKED or size[0] * size[1] > MAX_PIXELS:
        raise BadRow(f"{image.name} is to have {size[0]} x {size[1]} pixels", "image too large")
    return Image(png_bytes(resize(picture, size)), image.name)


# Files of several pictures, of which decoding takes only the first: TIFFs and animations


def with_all_pages(trajectory: Trajectory) -> Trajectory:
    """The trajectory with an image for each page of a TIFF.

    Raises `BadRow` for an animation, and for pages in a record, which has room for one image.
    """
    images = images_of([*trajectory.turns, *trajectory.rejected])
    if not any(_may_hold_several(image) for image, _ in images):
        return trajectory
    has_room = trajectory.kind in (*CHAT_KINDS, "document")
    turns = _turns_with_pages(trajectory.turns, has_room)
    rejected = _turns_with_pages(trajectory.rejected, has_room)
    return replace(trajectory, turns=turns, rejected=rejected)


def _may_hold_several(part: object) -> TypeGuard[Image]:
    return isinstance(part, Image) and _MAY_HOLD_SEVERAL.match(part.data) is not None


def _turns_with_pages(turns: Sequence[MediaTurn], has_room: bool) -> tuple[MediaTurn, ...]:
    new_turns = []
    for turn in turns:
        parts: list[Part] = []
        for part in turn.parts:
            parts += _pages(part, has_room) if _may_hold_several(part) else [part]
        new_turns.append(replace(turn, parts=tuple(parts)))
    return tuple(new_turns)


def _pages(image: Image, has_room: bool) -> list[Image]:
    """The file's pages. The first is the file itself."""

    def refusal(cause: str) -> BadRow:
        remedy = f"--ignore {LATER_FRAMES} takes the first alone"
        return BadRow(f"{image.name} {cause}: {remedy}", "image of several frames")

    pages = [image]
    with opened(image.data, image.name) as file:
        if not getattr(file, "is_animated", False):
            return pages
        is_tiff = file.format == "TIFF"
        pixels = file.width * file.height
        first_frame = b"" if is_tiff else file.convert("RGBA").tobytes()
        for number in range(1, MAX_PAGES + 1):
            try:
                file.seek(number)
            except EOFError:
                return pages
            if is_tiff and file.tag_v2.get(_SUBFILE_TYPE, 0) & _NO_PAGE_OF_ITS_OWN:
                continue
            check_size(file.size, image.name)
            pixels += file.width * file.height
            if pixels > MAX_PIXELS:
                break
            if is_tiff and not has_room:
                raise refusal("has several pages, and only a chat or a document can hold them")
            if is_tiff:
                name = f"page {len(pages) + 1} of {image.name}"
                pages.append(Image(file_of(file, name), name))
            elif file.convert("RGBA").tobytes() != first_frame:
                raise refusal("is an animation, which belongs in a column of videos")
    raise refusal(f"has over {MAX_PAGES:,} pages, or over {MAX_PIXELS:,} pixels in all")
