"""Cells to images and videos: bytes in the row, a path that stays in its folder, or a URL."""

import base64
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import PIL.Image

from wds_build.media.images import file_of
from wds_build.media.media_files import MediaFiles, read_file
from wds_build.media.video import FrameChoice, video_of_file, video_of_frames
from wds_build.readers.cells import as_list, excerpt, is_empty
from wds_build.trajectory import BadRow, Image, Video
from wds_load.errors import MissingFileError
from wds_load.storage import Store, open_parent, open_store, redact, scheme_of

MAX_FILE_BYTES = 2 << 30

# Not all that a store can open: other schemes reach the local disk.
_FETCHED = ("http", "https", "s3", "hf")
# A data URL, or how PNG, JPEG, GIF and WebP begin in base64.
_BASE64 = re.compile(r"data:[^,]{0,200};base64,|(?=(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[^.]{40,}$)")
_MAX_PATH = 8192
_NEVER_IN_A_PATH = re.compile("[\0-\x1f\ud800-\udfff]")


@dataclass(frozen=True)
class Media:
    """The media of one data file's rows. `folder` is that file's, from the source root."""

    files: MediaFiles
    folder: str
    allow_urls: bool
    choice: FrameChoice

    def image(self, cell: Any, name: str) -> Image:
        return Image(*self._content(cell, name, "image"))

    def video(self, cell: Any, name: str) -> Video:
        """A video from a file, a list of image cells, or a folder of images."""
        cells = self._frames_in(cell) or as_list(cell)
        if cells and cells[0] is not cell:
            return video_of_frames(
                len(cells), lambda n: self.image(cells[n], f"{name}[{n}]"), self.choice
            )
        return video_of_file(*self._content(cell, name, "video"), self.choice)

    def _content(self, cell: Any, name: str, noun: str) -> tuple[bytes, str]:
        """A file's bytes, and what messages call it."""
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0]
        if isinstance(cell, dict):
            if isinstance(cell.get("bytes"), str) and cell["bytes"]:
                return _decoded(cell["bytes"], name, noun), name
            cell = cell.get("bytes") or cell.get("path") or cell.get("url") or cell
        if is_empty(cell):
            raise BadRow(f"the {noun}{f' {name}' * (name != noun)} is missing", f"missing {noun}")
        if isinstance(cell, bytes):
            return cell, name
        if isinstance(cell, PIL.Image.Image):
            return file_of(cell, name), name
        if isinstance(cell, os.PathLike):
            cell = os.fspath(cell)
        if not isinstance(cell, str):
            raise BadRow(f"{name} is not one {noun}'s bytes or path: it holds {excerpt(cell)}")
        if encoded := _BASE64.match(cell):
            return _decoded(cell[encoded.end() :], name, noun), name
        if (path := _path(cell, noun)) is not None:
            return self.files.read(self.folder, path, noun, MAX_FILE_BYTES), path
        store, path, shown = self._remote(cell)
        try:
            return read_file(store, path, shown, noun, MAX_FILE_BYTES), shown
        except MissingFileError:
            raise BadRow(f"the {noun} {shown} does not exist", f"missing {noun}") from None

    def _frames_in(self, cell: Any) -> list[str]:
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0]
        if isinstance(cell, dict) and not cell.get("bytes"):
            cell = cell.get("path")
        if not isinstance(cell, str) or not cell or _BASE64.match(cell):
            return []
        path = _path(cell, "video")
        return self.files.frames(self.folder, path) if path else []

    def _remote(self, url: str) -> tuple[Store, str, str]:
        url = url.partition("#")[0]
        shown = redact(url)[:300]
        if scheme_of(url) not in _FETCHED:
            raise BadRow(f"{shown} is not a URL of {', '.join(_FETCHED)}", "URL not allowed")
        if not self.allow_urls:
            raise BadRow(f"{shown} is a URL: give --allow-urls to fetch it", "URL not allowed")
        try:
            store, name = open_parent(url)
        except ValueError:
            raise BadRow(f"{shown} is not a well-formed URL") from None
        return store if "?" in url else _kept_open(url.rpartition("/")[0]), name, shown


def _path(named: str, noun: str) -> str | None:
    """The path that a cell spells, with forward slashes. `None` for the URL of another host."""
    if len(named) > _MAX_PATH or _NEVER_IN_A_PATH.search(named):
        raise BadRow(f"{excerpt(named)} is not a path to any {noun}", f"missing {noun}")
    if named.startswith(("['", '["', "[{")) and named.endswith("]"):
        raise BadRow(f"{excerpt(named)} is a list saved as a string, not one {noun}'s path")
    if scheme_of(named) == "file":
        named = unquote(named.partition("://")[2]).replace("\0", "%00")
    elif scheme_of(named):
        return None
    return named.replace("\\", "/")


@lru_cache(maxsize=64)
def _kept_open(folder: str) -> Store:
    """The store of a URL's folder. Rows mostly share a few, and a store keeps its connections."""
    return open_store(folder)


def _decoded(text: str, name: str, noun: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRow(f"{name} is not sound base64", f"damaged {noun}") from None
