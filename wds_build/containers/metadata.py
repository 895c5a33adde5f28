"""JSON files that lie beside the data and describe it. They are left out, and that is said."""

import posixpath
import sys
from collections.abc import Callable

from wds_build.containers import json_file
from wds_build.containers.cells import Row
from wds_build.containers.survey import Survey
from wds_build.trajectory import BadRow
from wds_load.storage import FileInfo, Store
from wds_load.terminal import printable


def without_metadata(
    store: Store,
    files: list[FileInfo],
    survey: Callable[[FileInfo], Survey],
    fits: Callable[[FileInfo], bool],
) -> list[FileInfo]:
    """Without each `.json` that is one object in no row format, or a list that holds no object.

    A subset file's copies of rows go with it, unless they are all that there is.
    """
    left_out: set[str] = set()
    copies: set[str] = set()
    for file in files:
        if not file.path.lower().endswith(".json"):
            continue
        found = survey(file)
        if found.container == "json array":
            if not found.columns and _holds_plain_values(store, file, found):
                left_out.add(file.path)
        elif found.rows == 1:
            (row,) = json_file.read_rows(store, file, found.container, found.blocks)
            if not isinstance(row, BadRow) and (_is_subset(row) or not fits(file)):
                left_out.add(file.path)
                copies |= _copies(row, posixpath.dirname(file.path))
    kept = [file for file in files if file.path not in left_out]
    kept = [file for file in kept if file.path not in copies] or kept
    if not kept:
        # Then they were meant as data, and surveying one will say what is wrong with it.
        return files
    if len(kept) < len(files):
        names = sorted({file.path for file in files} - {file.path for file in kept})
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        print(printable(f"not taken as rows: {', '.join(names[:5])}{more}"), file=sys.stderr)
    return kept


def _holds_plain_values(store: Store, file: FileInfo, found: Survey) -> bool:
    """As a list of ids does. Rows that are all broken JSON are bad rows instead."""
    rows = json_file.read_rows(store, file, found.container, found.blocks[:1])
    return all(isinstance(row, BadRow) and row.kind == json_file.NOT_AN_OBJECT for row in rows)


def _is_subset(row: Row) -> bool:
    return "subset" in str(row.get("format"))


def _copies(row: Row, folder: str) -> set[str]:
    configs = row.get("configs") if _is_subset(row) else None
    names = (
        [c.get("output_file") for c in configs if isinstance(c, dict)]
        if isinstance(configs, list)
        else []
    )
    return {posixpath.normpath(posixpath.join(folder, n)) for n in names if isinstance(n, str)}
