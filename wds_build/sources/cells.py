"""Single values of a row."""

from typing import Any

from wds_build.sources.rows import Row
from wds_build.trajectory import BadRow, Image


def text_cell(row: Row, column: str) -> str:
    """A text that must be there, without its outer white space. Numbers count as text."""
    value = row.get(column)
    if not isinstance(value, str | int | float | None):
        raise BadRow(f"{column} holds {type(value).__name__}, not text")
    text = "" if value is None else str(value).strip()
    if not text:
        raise BadRow(f"{column} is empty", "empty text")
    return text


def image_cell(cell: Any, name: str) -> Image:
    """From `struct<bytes, path>` or raw bytes."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(data, bytes) or not data:
        raise BadRow(f"the image {name} is missing", "missing image")
    return Image(data, name)
