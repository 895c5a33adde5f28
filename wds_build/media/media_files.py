"""Finding the file that a row names by path: in its folder or a zip there, and nowhere else."""

import copy
import errno
import os
import posixpath
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from wds_build.media.zips import Zips
from wds_build.readers.files import is_url, media_kind
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage import Store, open_parent, open_store
from wds_load.storage.local import LocalStore
from wds_load.storage.web import WebStore

T = TypeVar("T")

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_SNAPSHOT = re.compile(r"((.*)/(?:datasets|models|spaces)--[^/]+)/snapshots/[^/]+(?:/.*)?")


class _Outside(Exception):
    """A path leads out of the folders in which it must stay."""


@dataclass(frozen=True)
class _Start:
    """A folder at which paths start. On a disk they may also lead into the folder `also`."""

    store: Store
    folder: str
    also: str | None = None

    def resolve(self, named: str, is_wanted: Callable[[int], bool] = stat.S_ISREG) -> str:
        """The path in the store. On a disk, one that is there and of the wanted type."""
        if not isinstance(self.store, LocalStore):
            path = posixpath.normpath(named)
            if path.split("/")[0] in ("", ".."):
                raise _Outside
            return posixpath.join(self.folder, path)
        root = os.path.realpath(self.store.root / self.folder)
        real = Path(os.path.realpath(os.path.join(root, named)))
        allowed = [root, *([self.also] if self.also else ())]
        # Every file of a snapshot in the Hub's cache is a link to a blob.
        snapshots = filter(None, map(_SNAPSHOT.fullmatch, allowed))
        allowed += [f"{folder}/blobs" for found in snapshots for folder in found.groups()]
        if not any(map(real.is_relative_to, allowed)):
            raise _Outside
        path = os.path.join(self.folder, os.path.relpath(real, root))
        try:
            # By the name as given: resolving gives up at a circle of links.
            # And of a regular file only, since opening a pipe would wait for ever.
            if is_wanted(os.stat(os.path.join(root, named)).st_mode):
                return path
        except OSError as error:
            if error.errno not in _NO_SUCH_FILE:
                raise StoreError(f"{self.store.describe(path)}: {error.strerror}") from error
        raise MissingFileError(named)


class MediaFiles:
    """The files that a source's rows may name. `zips` are those that SOURCE's listing has."""

    def __init__(self, store: Store, media_root: str | None, zips: Sequence[str]) -> None:
        self._store, self._zips = store, Zips()
        self._listed: dict[str, list[str]] = {}
        for folder, name in map(posixpath.split, zips):
            self._listed.setdefault(folder, []).append(name)
        self._root: _Start | None = None
        self._linked: str | None = None
        self._root_zip = ""
        if not media_root:
            return
        local = "" if is_url(media_root) else os.path.realpath(os.path.expanduser(media_root))
        if media_root.lower().endswith(".zip") and not os.path.isdir(local):
            parent, self._root_zip = open_parent(local or media_root)
            parent.size(self._root_zip)
            self._root = _Start(parent, "")
        elif local and not os.path.isdir(local):
            raise DatasetError(f"--media-root {media_root} is not a folder or a zip")
        else:
            self._root, self._linked = _Start(open_store(media_root), ""), local or None

    def beside(self) -> "MediaFiles":
        """A copy for folders whose files are the rows.

        `--media-root` then only says where links lead.
        """
        files = copy.copy(self)
        files._root, files._root_zip = None, ""
        return files

    def read(self, folder: str, named: str, noun: str, limit: int) -> bytes:
        """The bytes at the path `named`, in a row of a data file in `folder`. Raises `BadRow`."""

        def read_at(start: _Start) -> bytes:
            if self._root_zip:
                return self._from_zip(start, [(self._root_zip, named)], limit, resolved=True)
            try:
                return read_file(start.store, start.resolve(named), named, noun, limit)
            except MissingFileError:
                return self._from_zip(start, self._zips_for(start, named), limit)

        return self._first(folder, named, noun, read_at)

    def members(self, path: str) -> list[str]:
        """The names in a zip of SOURCE. One that is damaged, or a link out, shows none."""
        start = _Start(self._store, "", self._linked)
        try:
            return self._zips.names(self._store, start.resolve(path))
        except StoreError:
            raise
        except (DatasetError, _Outside):
            return []

    def frames(self, folder: str, named: str) -> list[str]:
        """The paths of the images in a folder, in natural order. Empty if it is no folder."""

        def list_at(start: _Start) -> list[str]:
            path = posixpath.normpath(start.resolve(named, stat.S_ISDIR))
            listed = [] if isinstance(start.store, WebStore) else start.store.list(path)
            names = [posixpath.relpath(file.path, path) for file in listed]
            names = [n for n in names if media_kind(n) == "image" and n[0] != "." and "/" not in n]
            if not names:
                raise MissingFileError(named)
            return [posixpath.join(named, name) for name in sorted(names, key=_natural)]

        try:
            return [] if media_kind(named) else self._first(folder, named, "video", list_at)
        except BadRow:
            return []

    def _first(self, folder: str, named: str, noun: str, take: Callable[[_Start], T]) -> T:
        """Apply `take` at `--media-root`, or else at the data file's folder. Raises `BadRow`."""
        beside = _Start(self._store, folder, self._linked)
        starts = [self._root or beside]
        if self._root and self._linked and isinstance(self._store, LocalStore):
            starts.append(beside)
        outside = False
        for start in starts:
            try:
                return take(start)
            except MissingFileError:
                pass
            except _Outside:
                outside = True
        root = starts[0].store.describe(starts[0].folder or self._root_zip)
        if outside:
            raise BadRow(
                f"the path {named} leads outside the media root, by .., an absolute path or a link",
                "path outside the media root",
                f"The root is {root}; give the folder to which it leads as --media-root.",
            )
        tried = f"Tried {posixpath.join(root, named)}; --media-root says where paths start."
        raise BadRow(f"the {noun} {named} does not exist", f"missing {noun}", tried)

    def _zips_for(self, start: _Start, named: str) -> list[tuple[str, str]]:
        """Each zip that could stand for a folder on the path, and the rest of the path."""
        parts = posixpath.normpath(named).split("/")
        found = [
            ("/".join(parts[:depth]).removesuffix(".zip") + ".zip", "/".join(parts[depth:]))
            for depth in range(len(parts) - 1, 0, -1)
        ]
        listed = self._listed.get(start.folder, []) if start.store is self._store else []
        return found + [(name, named) for name in dict.fromkeys(["images.zip", *listed])]

    def _from_zip(
        self, start: _Start, places: list[tuple[str, str]], limit: int, resolved: bool = False
    ) -> bytes:
        found = {}
        for name, member in places:
            with suppress(MissingFileError, _Outside):
                path = name if resolved else start.resolve(name)
                if info := self._zips.find(start.store, path, name, member):
                    found[info.CRC, info.file_size] = name, path, info
        if not found:
            raise MissingFileError("in no zip")
        (name, path, info), *others = found.values()
        if others:
            raise BadRow(
                f"{name} and {others[0][0]} hold different files for {places[-1][1]}: name the zip "
                f"in the row, as {name}/{info.filename}, or give it as --media-root",
                "ambiguous path",
            )
        return self._zips.read(start.store, path, info, limit)


def read_file(store: Store, path: str, shown: str, noun: str, limit: int) -> bytes:
    """Read a media file. One over `limit` makes a bad row; any other error is raised as it is."""
    try:
        return store.read(path, limit)
    except (MissingFileError, StoreError):
        raise
    except DatasetError:
        raise BadRow(f"{shown} is larger than {limit >> 30} GiB", f"{noun} too large") from None


def _natural(name: str) -> tuple[list[str | int], str]:
    """Puts `2.jpg` before `10.jpg`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if n % 2 else piece.lower() for n, piece in enumerate(pieces)], name
