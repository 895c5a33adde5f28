"""Removing what a finished build no longer needs: its fragments, its markers and its plan."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest
from wds_load.format.progress import BUILD_FOLDER, generation_after, plan_path
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import FileInfo, Store, Transfers
from wds_load.storage.claims import CLAIMS_FOLDER
from wds_load.storage.local import PARTIAL_SUFFIX, LocalStore

_PARTIAL = rf"\.[0-9a-f]+{re.escape(PARTIAL_SUFFIX)}"
_WORK_FILE = re.compile(
    rf"{BUILD_FOLDER}/(\d+)/(units/\d+/)?"
    rf"(plan\.json|\d+\.json|\d+-[0-9a-f]{{20}}\.pile|{_PARTIAL}"
    rf"|{re.escape(CLAIMS_FOLDER)}/[^/]+)"
)
# Older tables of the index are not among these: a loader that opened an older manifest reads them.
_LEFT_OVER = re.compile(
    rf"shards/\w+/[0-9a-f]{{2}}/(\w+-[0-9a-f]{{20}}\.(tar|index)|{_PARTIAL})"
    rf"|index/rejects-[0-9a-f]{{20}}\.jsonl|(index\d*/)?{_PARTIAL}"
)


def is_work_file(path: str) -> bool:
    return bool(_WORK_FILE.fullmatch(path))


def refuse_losses(store: Store, manifest: Manifest, listed: Iterable[FileInfo]) -> None:
    """Refuse a dataset that lacks a file, or has one of the wrong size."""
    sizes = {file.path: file.size for file in listed}
    if lost := [file for file in manifest.files if sizes.get(file.path) != file.size]:
        fault = "has the wrong size" if lost[0].path in sizes else "is missing"
        others = f", and {len(lost) - 1:,} more are missing or cut" if lost[1:] else ""
        raise DatasetError(
            f"{store.url} is damaged: {lost[0].path} {fault}{others}. "
            "Run the command that built it with --repair, and without --append."
        )


def sweep(store: Store, *, wrote: bool) -> None:
    """Delete the files that the manifest does not name. Safe beside other workers and readers.

    `wrote` says that this process may have left files. Work files go last, since they tell the next
    run that this one did not get to the end.
    """
    if wrote or store.list(BUILD_FOLDER):
        manifest = read_manifest(store)
        generation = generation_after(manifest)
        listed = store.list()
        # An append's plan is written before its shards and removed after its manifest. So with no
        # plan and the same manifest after the listing, no file in the listing is an append's.
        if store.exists(plan_path(generation)) or read_manifest(store) != manifest:
            return
        refuse_losses(store, manifest, listed)
        paths = [file.path for file in listed]
        named = {file.path for file in manifest.files}
        left_over = [path for path in paths if _LEFT_OVER.fullmatch(path) and path not in named]
        work = [p for p in paths if (m := _WORK_FILE.fullmatch(p)) and int(m[1]) < generation]
        with Transfers(store.concurrency) as pool:
            [*pool.map(store.delete, left_over)]
            _remove_empty_folders(store, "shards")
            [*pool.map(store.delete, work)]
    _remove_empty_folders(store, BUILD_FOLDER)
    _remove_empty_folders(store, CLAIMS_FOLDER)


def _remove_empty_folders(store: Store, top: str) -> None:
    if isinstance(store, LocalStore):
        for folder, _, files in os.walk(store.root / top, topdown=False):
            if not files:
                with suppress(OSError):
                    os.rmdir(folder)
