"""Cells to images and videos: bytes in the row, a path that stays in its folder, or a URL."""

import base64
import errno
import os
import posixpath
import re
import stat
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from wds_build.containers.cells import as_list, excerpt, is_empty
from wds_build.media.video import FrameChoice, video_of_file, video_of_frames
from wds_build.trajectory import BadRow, Image, Video
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage import Store, open_parent, open_store, redact, scheme_of
from wds_load.storage.local import LocalStore

MAX_FILE_BYTES = 2 << 30

# Not all that a store can open: other schemes reach the local disk.
_FETCHED = ("http", "https", "s3", "hf")
# A data URL, or how PNG, JPEG, GIF and WebP begin in base64.
_BASE64 = re.compile(r"data:[^,]{0,200};base64,|(?=(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[^.]{40,}$)")
_MAX_PATH = 8192
_NEVER_IN_A_PATH = re.compile("[\0-\x1f\ud800-\udfff]")
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


@dataclass(frozen=True)
class Media:
    """The media of one data file's rows. Their paths start at `folder` of `store`."""

    store: Store
    folder: str
    allow_urls: bool
    choice: FrameChoice

    def image(self, cell: Any, name: str) -> Image:
        return Image(*self._content(cell, name, "image"))

    def video(self, cell: Any, name: str) -> Video:
        """From a video file, or from a list of image cells."""
        cells = as_list(cell)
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
            raise BadRow(f"the {noun} {name} is missing", f"missing {noun}")
        if isinstance(cell, bytes):
            return cell, name
        if not isinstance(cell, str):
            raise BadRow(f"{name} is not one {noun}'s bytes or path: it holds {excerpt(cell)}")
        if encoded := _BASE64.match(cell):
            return _decoded(cell[encoded.end() :], name, noun), name
        store, path, shown = self._locate(cell, noun)
        try:
            return store.read(path, MAX_FILE_BYTES), shown
        except MissingFileError:
            raise self._missing(store, path, shown, noun) from None
        except StoreError:
            raise
        except DatasetError:
            limit = f"{MAX_FILE_BYTES >> 30} GiB"
            raise BadRow(f"{shown} is larger than {limit}", f"{noun} too large") from None

    def _locate(self, named: str, noun: str) -> tuple[Store, str, str]:
        """The store, the path in it, and the name for messages, which tells nothing of the root."""
        if len(named) > _MAX_PATH or _NEVER_IN_A_PATH.search(named):
            raise BadRow(f"{excerpt(named)} is not a path to any {noun}", f"missing {noun}")
        if scheme_of(named) == "file":
            named = unquote(named.partition("://")[2]).replace("\0", "%00")
        elif scheme_of(named):
            return self._remote(named)
        named = named.replace("\\", "/")
        if isinstance(self.store, LocalStore):
            return self.store, self._on_disk(self.store, named, noun), named
        path = posixpath.normpath(named)
        if path.split("/")[0] in ("", ".."):
            raise self._outside(named)
        return self.store, posixpath.join(self.folder, path), named

    def _on_disk(self, store: LocalStore, named: str, noun: str) -> str:
        root = os.path.realpath(store.root / self.folder)
        real = os.path.realpath(os.path.join(root, named))
        if os.path.commonpath([root, real]) != root:
            raise self._outside(named)
        path = os.path.join(self.folder, os.path.relpath(real, root))
        try:
            # Opening a pipe would wait for ever.
            if not stat.S_ISREG(os.stat(real).st_mode):
                raise BadRow(f"the {noun} {named} is not a file", f"missing {noun}")
            # Resolving gives up at a circle of links, and leaves those after it unresolved.
            os.stat(os.path.join(root, named))
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                raise self._missing(store, path, named, noun) from None
            raise StoreError(f"{store.describe(path)}: {error.strerror}") from error
        return path

    def _remote(self, url: str) -> tuple[Store, str, str]:
        url = url.partition("#")[0]
        shown = redact(url)[:300]
        if scheme_of(url) not in _FETCHED:
            raise BadRow(f"{shown} is not a URL of {', '.join(_FETCHED)}", "URL not allowed")
        if not self.allow_urls:
            raise BadRow(f"{shown} is a URL: give --allow-urls to fetch it", "URL not allowed")
        try:
            # Without the source's options: a row must not be able to send those elsewhere.
            store, name = open_parent(url)
        except ValueError:
            raise BadRow(f"{shown} is not a well-formed URL") from None
        return store if "?" in url else _kept_open(url.rpartition("/")[0]), name, shown

    def _missing(self, store: Store, path: str, shown: str, noun: str) -> BadRow:
        tried = f"Tried {store.describe(path)}; --media-root says where paths start."
        detail = tried if store is self.store else ""
        return BadRow(f"the {noun} {shown} does not exist", f"missing {noun}", detail)

    def _outside(self, named: str) -> BadRow:
        return BadRow(
            f"the path {named} leads outside the media root, by .., an absolute path or a link",
            "path outside the media root",
            f"The root is {self.store.describe(self.folder)}; --media-root names another.",
        )


@lru_cache(maxsize=64)
def _kept_open(folder: str) -> Store:
    """Rows' URLs mostly share a few folders, and a store keeps its connections."""
    return open_store(folder)


def _decoded(text: str, name: str, noun: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise BadRow(f"{name} is not sound base64", f"damaged {noun}") from None
