"""SOURCE to a root and the files under it: a folder, a file or a glob, on a disk or at a URL."""

import glob
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NoReturn

from wds_build.media.paths import MediaFinder
from wds_build.readers.layouts import ENDINGS, ENDINGS_SHOWN
from wds_load.errors import DatasetError, MissingFileError
from wds_load.storage import FileInfo, Store, open_parent, open_store, redact, scheme_of

# Paths that only a build writes; the first group is the dataset's folder. Not dataset.json, which
# is also what people call their rows.
_WRITTEN_BY_A_BUILD = re.compile(
    r"(.+?/)(build/\d+/(plan|units/\d+/\d+)\.json|shards/\w+/[0-9a-f]{2}/\w+-[0-9a-f]{20}\.\w+)"
)
_HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__")


@dataclass(frozen=True)
class Listing:
    """SOURCE's files that are not hidden, sorted by their paths from `root`."""

    store: Store
    root: str
    files: list[FileInfo]
    #: Whether SOURCE names one file, and not a folder or a glob.
    is_one_file: bool
    #: SOURCE as messages show it.
    shown: str
    #: The path from the root to SOURCE's folder, with a last slash. Empty if they are the same.
    prefix: str
    media: MediaFinder

    def head(self, file: FileInfo) -> bytes:
        """Enough of a file's start to tell what it holds."""
        size = min(file.size, 64 << 10)
        return bytes(self.store.read_range(file.path, 0, size)) if size else b""

    def refuse(self, path: str, cause: str, remedy: str, skip: str = "") -> NoReturn:
        """Refuse a file. `skip` is a glob for it and its like."""
        other_way = f"leave it out with --skip-file {shlex.quote(skip or path)}"
        raise DatasetError(f"{self.store.describe(path)} {cause}: {remedy}, or {other_way}")

    def split_off_datasets(self, out: str | None) -> tuple[list[FileInfo], list[FileInfo]]:
        """The source's own files, and those of datasets built inside it. OUT's are in neither."""
        files = self.files
        if self.is_one_file:
            return files, []
        out_folder = _path_below(self.root, out) if out else None
        if out_folder and not self.prefix.startswith(out_folder):
            files = [file for file in files if not file.path.startswith(out_folder)]
        matches = (_WRITTEN_BY_A_BUILD.fullmatch(file.path) for file in files)
        dataset_folders = tuple({match[1] for match in matches if match} - {self.prefix})
        own = [file for file in files if not file.path.startswith(dataset_folders)]
        built = [file for file in files if file.path.startswith(dataset_folders)]
        return own, built


def list_source(location: str, source_root: str | None, media_root: str | None) -> Listing:
    if not scheme_of(location):
        location = os.path.expanduser(location)
    is_web = scheme_of(location) in ("http", "https")
    if is_web and not location.partition("?")[0].lower().endswith(ENDINGS):
        cause = f"{redact(location)}: a web server cannot be listed"
        raise DatasetError(f"{cause}, so name one file that ends in {ENDINGS_SHOWN}")
    is_one_file = is_web or _is_file(location)
    if is_one_file:
        store, name = open_parent(location)
        shown = store.describe(name)
        if not name.lower().endswith(ENDINGS):
            raise DatasetError(f"{shown} must end in {ENDINGS_SHOWN}")
        folder = _folder_of(location)
        files = [FileInfo(name, store.size(name))]
    else:
        folder, pattern = _split_at_wildcard(location)
        store = _open_folder(folder)
        shown = store.describe("/".join(pattern)).rstrip("/")
        files = _glob(store, folder, pattern)
    prefix = "" if source_root is None else _path_below(source_root, folder)
    if prefix is None:
        raise DatasetError("--source-root must be SOURCE's folder or one above it")
    if source_root is not None:
        folder = source_root
        store = open_store(source_root)
        files = [FileInfo(prefix + file.path, file.size) for file in files]
    zips = [file.path for file in files if file.path.lower().endswith(".zip")]
    media = MediaFinder(store, media_root, zips)
    return Listing(store, folder, files, is_one_file, shown, prefix, media)


def check_reachable(location: str) -> None:
    """Raise if SOURCE's folder is absent, or its store refuses a request. Nothing is listed."""
    if scheme_of(location) not in ("http", "https") and not _is_file(location):
        folder, _ = _split_at_wildcard(location)
        _open_folder(folder).exists("README.md")


def _open_folder(folder: str) -> Store:
    if not scheme_of(folder) and not os.path.exists(folder):
        raise MissingFileError(f"{folder} does not exist")
    return open_store(folder)


def _is_file(location: str) -> bool:
    if not scheme_of(location):
        return os.path.isfile(location)
    if "*" in location or "?" in location or not location.lower().endswith(ENDINGS):
        return False
    store, name = open_parent(location)
    return store.exists(name)


def _folder_of(location: str) -> str:
    path = location.partition("?")[0] if scheme_of(location) else location
    return path.rpartition("/")[0] or ("/" if path.startswith("/") else ".")


def _split_at_wildcard(location: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the pattern's components after it."""
    parts = (location.rstrip("/") or location).split("/")
    for index, part in enumerate(parts):
        if glob.has_magic(part) and not _is_literal_folder("/".join(parts[: index + 1])):
            folder = "/".join(parts[:index]) or ("/" if index else ".")
            return folder, parts[index:]
    return location, []


def _is_literal_folder(location: str) -> bool:
    """Whether a name such as `set [v1]` is a folder that exists, and so no pattern."""
    if not scheme_of(location):
        return os.path.isdir(location)
    name = location.rpartition("/")[2]
    return "*" not in name and "?" not in name and bool(open_store(location).list())


def _glob(store: Store, folder: str, pattern: list[str]) -> list[FileInfo]:
    """The files that match, and those in the folders that do. Hidden names must be spelt out."""
    fixed_depth = pattern[: pattern.index("**")] if "**" in pattern else pattern
    if scheme_of(folder) or not fixed_depth:
        files = store.list()
    else:
        # Listing all of a local folder could mean walking a home folder for one `*.jsonl`.
        files = []
        for path in glob.glob("/".join(fixed_depth), root_dir=folder):
            is_folder = os.path.isdir(os.path.join(folder, path))
            files += store.list(path) if is_folder else [FileInfo(path, store.size(path))]
        files = sorted(set(files), key=lambda file: file.path)

    def is_wanted(file: FileInfo) -> bool:
        parts = file.path.split("/")
        hidden = any(part.startswith(_HIDDEN_PREFIXES) and part not in pattern for part in parts)
        return not hidden and starts_with_match(parts, pattern)

    return list(filter(is_wanted, files))


def starts_with_match(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """`fnmatch` on each component, as `glob` does on a disk. `**` stands for any folders."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(starts_with_match(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and starts_with_match(parts[1:], pattern[1:])


def _path_below(root: str, folder: str) -> str | None:
    """The path from the root down to the folder, with a last slash. `None` if there is none."""
    normalisers: list[Callable[[str], str]] = [os.path.abspath, os.path.realpath]
    if scheme_of(folder) or scheme_of(root):
        normalisers = [redact]
    for normalise in normalisers:
        top = normalise(os.path.expanduser(root)).rstrip("/") + "/"
        below = normalise(os.path.expanduser(folder)).rstrip("/") + "/"
        if below.startswith(top):
            return below.removeprefix(top)
    return None
