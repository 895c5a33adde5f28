"""Finding the file that a row names by path: under `--media-root` or the data file's folder, or in
a zip there, and nowhere else. Zips are read by range from any store, and never unpacked to disk."""

import copy
import errno
import io
import lzma
import os
import posixpath
import re
import stat
import threading
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from wds_build.readers.cells import media_kind
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage import Store, open_parent, open_store, scheme_of
from wds_load.storage.local import LocalStore
from wds_load.storage.ranged import WebStore
from wds_load.storage.store import StoreFile

MAX_FILE_BYTES = 2 << 30

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# A folder in the Hub's cache. The groups are the repository's folder and the cache's.
_HUB_SNAPSHOT = re.compile(r"((.*)/(?:datasets|models|spaces)--[^/]+)/snapshots/[^/]+(?:/.*)?")
# A member's header and a small photograph then take one request.
_ZIP_BUFFER = 128 << 10
# A zip's directory takes about 600 bytes of memory for each member.
_MAX_OPEN_ZIPS = 64
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)


class _OutsideRoot(Exception):
    """A path leads out of the folders in which it must stay."""


@dataclass(frozen=True)
class _Root:
    """A folder at which rows' paths start. On a disk they may also lead into `also_allowed`."""

    store: Store
    folder: str
    also_allowed: str | None = None

    def resolve(self, path: str, has_type: Callable[[int], bool] = stat.S_ISREG) -> str:
        """A row's path as a path in the store. Raises `_OutsideRoot`.

        On a disk it raises `MissingFileError` too, unless the file's mode passes `has_type`.
        """
        if not isinstance(self.store, LocalStore):
            path = posixpath.normpath(path)
            if path.split("/")[0] in ("", ".."):
                raise _OutsideRoot
            return posixpath.join(self.folder, path)
        root = os.path.realpath(self.store.root / self.folder)
        target = Path(os.path.realpath(os.path.join(root, path)))
        if not any(map(target.is_relative_to, self._allowed_folders(root))):
            raise _OutsideRoot
        resolved = os.path.join(self.folder, os.path.relpath(target, root))
        try:
            # By the path as given, since `realpath` gives up at a circle of links.
            # The type matters, since opening a pipe would wait for ever.
            if has_type(os.stat(os.path.join(root, path)).st_mode):
                return resolved
        except OSError as error:
            if error.errno not in _NO_SUCH_FILE:
                raise StoreError(f"{self.store.describe(resolved)}: {error.strerror}") from error
        raise MissingFileError(path)

    def _allowed_folders(self, root: str) -> list[str]:
        folders = [root, self.also_allowed] if self.also_allowed else [root]
        # Every file of a snapshot in the Hub's cache is a link to a blob.
        snapshots = filter(None, map(_HUB_SNAPSHOT.fullmatch, folders))
        return folders + [f"{parent}/blobs" for match in snapshots for parent in match.groups()]


class MediaFinder:
    """Finds the files that a source's rows name. Safe to use from many threads.

    `zips` are the paths of the zips in SOURCE's listing. In its methods, `folder` is that of the
    row's data file, and `kind` is `image` or `video`.
    """

    def __init__(self, store: Store, media_root: str | None, zips: Sequence[str]) -> None:
        self._store = store
        # Paths with no zip are remembered apart, or the many of them would push the zips out.
        self._exists = lru_cache(1024)(lambda store, path: store.exists(path))
        self._open_zip = lru_cache(_MAX_OPEN_ZIPS)(_open_zip)
        self._zip_lock = threading.Lock()
        self._zips_by_folder: dict[str, list[str]] = {}
        for folder, name in map(posixpath.split, zips):
            self._zips_by_folder.setdefault(folder, []).append(name)
        self._media_root: _Root | None = None
        #: `--media-root`, if it is a folder on a disk.
        self._local_media_root: str | None = None
        #: The name of `--media-root`, if it is a zip.
        self._root_zip = ""
        if not media_root:
            return
        local = "" if scheme_of(media_root) else os.path.realpath(os.path.expanduser(media_root))
        if media_root.lower().endswith(".zip") and not os.path.isdir(local):
            parent, self._root_zip = open_parent(local or media_root)
            parent.size(self._root_zip)  # fails now if the zip is not there
            self._media_root = _Root(parent, "")
        elif local and not os.path.isdir(local):
            raise DatasetError(f"--media-root {media_root} is not a folder or a zip")
        else:
            self._media_root = _Root(open_store(media_root), "")
            self._local_media_root = local or None

    def for_loose_files(self) -> "MediaFinder":
        """A copy for images that are rows themselves: `--media-root` only says where links lead."""
        finder = copy.copy(self)
        finder._media_root = None
        finder._root_zip = ""
        return finder

    def read(self, folder: str, path: str, kind: str) -> bytes:
        """The bytes of the file that a row names. Raises `BadRow`."""
        roots = self._roots(folder)
        leads_outside = False
        for root in roots:
            try:
                return self._read_under(root, path, kind)
            except MissingFileError:
                pass
            except _OutsideRoot:
                leads_outside = True
        shown = roots[0].store.describe(roots[0].folder or self._root_zip)
        if leads_outside:
            raise BadRow(
                f"the path {path} leads outside the media root, by .., an absolute path or a link",
                "path outside the media root",
                f"The root is {shown}; give the folder to which it leads as --media-root.",
            )
        tried = f"Tried {posixpath.join(shown, path)}; --media-root says where paths start."
        raise BadRow(f"the {kind} {path} does not exist", f"missing {kind}", tried)

    def list_frames(self, folder: str, path: str) -> list[str]:
        """The paths of the images in the folder `path`, in natural order. Empty if it is none."""
        for root in () if media_kind(path) else self._roots(folder):
            with suppress(MissingFileError, _OutsideRoot):
                resolved = posixpath.normpath(root.resolve(path, stat.S_ISDIR))
                files = [] if isinstance(root.store, WebStore) else root.store.list(resolved)
                names = [posixpath.relpath(file.path, resolved) for file in files]
                if frames := sorted(filter(_is_frame, names), key=_natural_order):
                    return [posixpath.join(path, name) for name in frames]
        return []

    def zip_members(self, path: str) -> list[str]:
        """The names in a zip of SOURCE. Empty if it is damaged, or a link that leads outside."""
        root = _Root(self._store, "", self._local_media_root)
        try:
            return self._zip(self._store, root.resolve(path)).namelist()
        except StoreError:
            raise
        except (DatasetError, _OutsideRoot):
            return []

    def _roots(self, folder: str) -> list[_Root]:
        """Where paths start: at `--media-root`, and on a disk then at the data file's folder."""
        data_folder = _Root(self._store, folder, self._local_media_root)
        if self._media_root and self._local_media_root and isinstance(self._store, LocalStore):
            return [self._media_root, data_folder]
        return [self._media_root or data_folder]

    def _read_under(self, root: _Root, path: str, kind: str) -> bytes:
        if self._root_zip:
            return self._read_from_zips(root, [(self._root_zip, path)])
        try:
            return read_media_file(root.store, root.resolve(path), path, kind)
        except MissingFileError:
            return self._read_from_zips(root, self._zip_candidates(root, path))

    def _zip(self, store: Store, path: str) -> zipfile.ZipFile:
        with self._zip_lock:
            if not self._exists(store, path):
                raise MissingFileError(path)
            return self._open_zip(store, path)

    def _zip_candidates(self, root: _Root, path: str) -> list[tuple[str, str]]:
        """Each `(zip, member)` that could be the file: first zips that stand for its folders."""
        parts = posixpath.normpath(path).split("/")
        candidates = []
        for depth in range(len(parts) - 1, 0, -1):
            stem = "/".join(parts[:depth]).removesuffix(".zip")
            candidates.append((f"{stem}.zip", "/".join(parts[depth:])))
        listed = self._zips_by_folder.get(root.folder, []) if root.store is self._store else []
        return candidates + [(name, path) for name in dict.fromkeys(["images.zip", *listed])]

    def _read_from_zips(self, root: _Root, candidates: list[tuple[str, str]]) -> bytes:
        """The one file that is found among the `(zip, member)` pairs. Equal copies count as one."""
        by_content = {}
        for zip_name, member in candidates:
            with suppress(MissingFileError, _OutsideRoot):
                archive = self._zip(root.store, self._root_zip or root.resolve(zip_name))
                if info := _find_member(archive, zip_name, member):
                    by_content[info.CRC, info.file_size] = zip_name, archive, info
        if not by_content:
            raise MissingFileError("in no zip")
        (zip_name, archive, info), *others = by_content.values()
        if others:
            raise BadRow(
                f"{zip_name} and {others[0][0]} hold different files for {candidates[-1][1]}: name "
                f"the zip in the row, as {zip_name}/{info.filename}, or give it as --media-root",
                "ambiguous path",
            )
        return _read_member(archive, info)


def read_media_file(store: Store, path: str, shown: str, kind: str) -> bytes:
    """Read a file. One that is too large makes a bad row; any other error is raised as it is."""
    try:
        return store.read(path, MAX_FILE_BYTES)
    except (MissingFileError, StoreError):
        raise
    except DatasetError:
        cause = f"{shown} is larger than {MAX_FILE_BYTES >> 30} GiB"
        raise BadRow(cause, f"{kind} too large") from None


def _is_frame(name: str) -> bool:
    return media_kind(name) == "image" and not name.startswith(".") and "/" not in name


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2.jpg` before `10.jpg`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece.lower() for index, piece in enumerate(pieces)], name


def _open_zip(store: Store, path: str) -> zipfile.ZipFile:
    try:
        file = StoreFile(store, path, store.size(path))
        return zipfile.ZipFile(io.BufferedReader(file, _ZIP_BUFFER))
    except (zipfile.BadZipFile, OSError, ValueError) as error:
        raise DatasetError(f"{store.describe(path)} is cut, or not a valid zip: {error}") from None


def _find_member(archive: zipfile.ZipFile, zip_name: str, member: str) -> zipfile.ZipInfo | None:
    """A zip's entry for `member`, which may also lie in a folder of the zip's own name."""
    member = posixpath.normpath(member)
    stem = posixpath.basename(zip_name)[: -len(".zip")]
    return archive.NameToInfo.get(member) or archive.NameToInfo.get(f"{stem}/{member}")


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    name = info.filename
    if info.file_size > MAX_FILE_BYTES:
        raise BadRow(f"{name} is larger than {MAX_FILE_BYTES >> 30} GiB", "file too large")
    try:
        with archive.open(info) as file:
            # With a size, so that a member which lies about its own is not unpacked whole.
            return file.read(info.file_size + 1)
    except _ZIP_ERRORS as error:
        raise BadRow(f"{name} cannot be read from its zip: {error}", "damaged zip") from None
