"""A row's own column names to those that its format expects."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from wds_build.containers.cells import Row, is_empty
from wds_build.containers.json_text import embedded
from wds_build.rows.row_format import RowFormat

_MEDIA = re.compile(
    r"(?!(num|n|has|is|total|max|start|end)_)(.*[_ ])?"
    r"(image|img|photo|picture|jpg|jpeg|png|webp|video|mp4|audio|wav)s?"
    r"([_ ]?(\d+|paths?|files?|urls?|bytes|base64|list))?",
    re.IGNORECASE,
)


def names_media(column: str) -> bool:
    return _MEDIA.fullmatch(column) is not None


def top_column(path: str, columns: Collection[str]) -> str:
    """The column in which a dotted path starts. A column's own name may hold a dot."""
    return path if path in columns else path.partition(".")[0]


def cell_at(row: Row, path: str) -> Any:
    """`a.b` is field b of a, and `a.0` its first item. None where there is no such thing."""
    if path in row:
        return row[path]
    cell: Any = row
    for step in path.split("."):
        cell = embedded(cell, lambda item: True)
        if isinstance(cell, Mapping):
            cell = cell.get(step)
        elif isinstance(cell, list) and step.isdecimal():
            cell = cell[int(step)] if int(step) < len(cell) else None
        elif isinstance(cell, list):
            cell = [item.get(step) if isinstance(item, dict) else None for item in cell]
        else:
            return None
    return cell


def spellings(row_format: RowFormat) -> dict[str, tuple[str, ...]]:
    """Each column that a format reads, and its names in the order in which they are tried."""
    names = dict.fromkeys(name for needed in row_format.needs for name in needed)
    return {
        name: others if name in others else (name, *others)
        for name, others in (dict.fromkeys(names, ()) | dict(row_format.aliases)).items()
    }


def renamed(
    row: Row, names: Mapping[str, Sequence[str]], mapping: Sequence[tuple[str, str]]
) -> dict[str, Any]:
    """The row with `--column` applied, and each of `names` from its first filled spelling."""
    given = {name: cell_at(row, path) for name, path in mapping}
    moved = {path for _, path in mapping}
    cells = {name: cell for name, cell in row.items() if name not in moved} | given
    result = dict(row) | given
    for name, spelt in names.items():
        tried = [other for other in spelt if other in given] or spelt
        if any(other in row or other in given for other in spelt):
            result[name] = next((cells[o] for o in tried if not is_empty(cells.get(o))), None)
    return result
