"""Files that have a container's ending, but only describe the data that they lie beside."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wds_build.readers import json_file
from wds_build.readers.cells import Row
from wds_build.readers.survey import Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, StoreError
from wds_load.storage import FileInfo, Store

# Names that tools give their own files, and a key that tells theirs from a user's rows.
# With no key, theirs is any single object.
_TOOLS_FILES = {
    "state.json": "_data_files",
    "dataset_dict.json": "splits",
    "dataset_info.json": None,
    "dataset_infos.json": None,
    "rejects.jsonl": "cause",
}
_MAP_CACHE = re.compile(r"(.*/)?cache-[0-9a-f]+[^/]*\.arrow")


@dataclass(frozen=True)
class Probe:
    """How to look into a file. `fits` says whether its columns are those of a row format."""

    store: Store
    survey: Callable[[FileInfo], Survey]
    fits: Callable[[FileInfo], bool]
    #: Whether the build in OUT has that file.
    built: Callable[[FileInfo], bool]


def without_metadata(
    files: Sequence[FileInfo], listing: Sequence[FileInfo], probe: Probe
) -> tuple[list[FileInfo], set[str], list[FileInfo]]:
    """The files of rows; the paths that a known tool wrote beside those; and the doubtful files.

    Doubtful is a `.json` that is one object in no row format, or a list that holds no object.
    """
    paths = {file.path for file in listing}
    expected = {*_of_img2dataset(files, paths, probe), *filter(_MAP_CACHE.fullmatch, paths)}
    doubtful: list[FileInfo] = []
    strays: set[str] = set()
    copies: set[str] = set()
    saved: dict[str, Row] = {}
    for file in files:
        folder, name = posixpath.split(file.path)
        if file.path in expected:
            continue
        if name in _TOOLS_FILES:
            own = _tools_own(file, probe)
            if own is not None:
                expected.add(file.path)
                saved[file.path] = own
            elif not probe.fits(file):
                strays.add(file.path)
        elif name.lower().endswith(".json"):
            single, first = json_file.first_row(probe.store, file)
            if first is None or isinstance(first, BadRow):
                if _holds_plain_values(file, probe):
                    doubtful.append(file)
            elif single and (_is_subset(first) or not probe.fits(file)):
                doubtful.append(file)
                copies |= _copies(first, folder)
    for path, own in saved.items():
        if not _is_old_split(posixpath.dirname(path), saved):
            _check_saved_files(own, posixpath.dirname(path), probe.store)
    strays |= {file.path for file in files if _is_stale(file.path, saved)}
    left_out = expected | strays | {file.path for file in doubtful}
    kept = [file for file in files if file.path not in left_out]
    # A subset file's copies of rows go with it, unless they are all that there is.
    return [file for file in kept if file.path not in copies] or kept, expected, doubtful


def _of_img2dataset(files: Sequence[FileInfo], paths: set[str], probe: Probe) -> Iterator[str]:
    """The paths of the parquet listings and `_stats.json` that img2dataset writes beside shards."""
    folders = {posixpath.dirname(path) for path in paths}
    for file in files:
        stem = file.path.removesuffix(".parquet").removesuffix("_stats.json")
        counted = f"{stem}_stats.json" in paths and posixpath.basename(stem).isdecimal()
        in_tar = f"{stem}.tar" in paths
        if file.path == f"{stem}_stats.json":
            if counted and (in_tar or f"{stem}.parquet" in paths):
                yield file.path
        elif file.path == f"{stem}.parquet" and (in_tar or stem in folders):
            keyed = in_tar and not counted and "key" in probe.survey(file).columns
            if counted or (keyed and not probe.fits(file)):
                yield file.path


def _tools_own(file: FileInfo, probe: Probe) -> Row | None:
    """The first object of a file that has a tool's name, if that tool wrote it."""
    key = _TOOLS_FILES[posixpath.basename(file.path)]
    try:
        single, first = json_file.first_row(probe.store, file)
    except StoreError:
        raise
    except DatasetError:
        return None
    if isinstance(first, BadRow):
        return None
    return (first or {}) if first is None or (key in first if key else single) else None


def _is_old_split(folder: str, saved: dict[str, Row]) -> bool:
    parent, name = posixpath.split(folder)
    splits = saved.get(posixpath.join(parent, "dataset_dict.json"), {}).get("splits")
    return bool(name) and isinstance(splits, list) and name not in splits


def _is_stale(path: str, saved: dict[str, Row]) -> bool:
    """Whether an Arrow file is left over from an earlier `save_to_disk`, which deletes none."""
    folder, name = posixpath.split(path)
    state = saved.get(posixpath.join(folder, "state.json"))
    if not state or not name.endswith(".arrow"):
        return False
    listed = map(posixpath.basename, _listed(state.get("_data_files"), "filename"))
    return name not in listed or _is_old_split(folder, saved)


def _check_saved_files(state: Row, folder: str, store: Store) -> None:
    """Refuse a `save_to_disk` folder that lacks a file which its `state.json` lists."""
    for name in _listed(state.get("_data_files"), "filename"):
        path = posixpath.join(folder, posixpath.basename(name))
        if not store.exists(path):
            raise DatasetError(
                f"{store.describe(path)} is missing, though state.json lists it: fetch it, or "
                "delete state.json to build without it"
            )


def _holds_plain_values(file: FileInfo, probe: Probe) -> bool:
    """Whether a file is an array of strings or numbers, as a list of ids is, and not broken."""
    found = probe.survey(file)
    if found.container != "json array" or found.columns:
        return False
    rows = json_file.read_rows(probe.store, file, found, found.blocks[:1]) if found.rows else ()
    return all(isinstance(row, BadRow) and row.kind == json_file.NOT_AN_OBJECT for row in rows)


def _is_subset(row: Row) -> bool:
    return "subset" in str(row.get("format"))


def _copies(row: Row, folder: str) -> set[str]:
    names = _listed(row.get("configs") if _is_subset(row) else None, "output_file")
    return {posixpath.normpath(posixpath.join(folder, name)) for name in names}


def _listed(entries: Any, key: str) -> list[str]:
    entries = entries if isinstance(entries, list) else []
    return [e[key] for e in entries if isinstance(e, dict) and isinstance(e.get(key), str)]
