"""Single values of a row."""

import math
from collections.abc import Mapping
from typing import Any

from wds_build.trajectory import BadRow

Row = Mapping[str, Any]


class FileRow(dict[str, Any]):
    """A row made of files. `origin` is their key in a tar, or their name in a folder."""

    def __init__(self, origin: str, cells: Row) -> None:
        super().__init__(cells)
        self.origin = origin


def is_empty(cell: Any) -> bool:
    """Whether a cell has no value. Arrow pads with nulls and pandas with NaN, so both count."""
    if cell is None:
        return True
    if isinstance(cell, (str, bytes, list)):
        return not cell
    if isinstance(cell, dict):
        return all(map(is_empty, cell.values()))
    return isinstance(cell, float) and math.isnan(cell)


def as_text(cell: Any, name: str) -> str:
    """A cell as text. Numbers count, and so do the bytes that some writers store for text."""
    if is_empty(cell):
        return ""
    if isinstance(cell, dict | list):
        raise BadRow(
            f"{name} holds {'a list' if isinstance(cell, list) else 'an object'}, not text"
        )
    try:
        return cell.decode() if isinstance(cell, bytes) else str(cell)
    except UnicodeDecodeError:
        raise BadRow(f"{name} is not UTF-8 text", "damaged text") from None


def text_cell(row: Row, column: str) -> str:
    """A text that must be there, without its outer white space."""
    text = as_text(row.get(column), column).strip()
    if not text:
        raise BadRow(f"{column} is empty", "empty text")
    return text


def as_list(cell: Any) -> list[Any]:
    """A cell as a list. A struct of lists, as `datasets` writes one, becomes a list of structs."""
    if is_empty(cell):
        return []
    if isinstance(cell, dict) and all(isinstance(each, list | None) for each in cell.values()):
        filled = {key: each for key, each in cell.items() if each is not None}
        if len({len(each) for each in filled.values()}) > 1:
            raise BadRow(f"the lists {', '.join(filled)} differ in length")
        rows = zip(*filled.values(), strict=True)
        return [dict(zip(filled, values, strict=True)) for values in rows]
    return cell if isinstance(cell, list) else [cell]


def excerpt(value: Any) -> str:
    """A row's value as a message may quote it."""
    text = repr(value[:200] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 200 else f"{text[:200]}..."
