"""A row, and the conversions of its single values, which are called cells."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from wds_build.trajectory import BadRow, RejectKind

Row = Mapping[str, Any]

_MEDIA_ENDINGS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif ppm pgm pbm jp2",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv ogv wmv",
}
_MEDIA_KINDS = {each: kind for kind, endings in _MEDIA_ENDINGS.items() for each in endings.split()}


class FileRow(dict[str, Any]):
    """A row made of files. `origin` is their key in a tar, or their name in a folder."""

    def __init__(self, origin: str, cells: Row) -> None:
        super().__init__(cells)
        self.origin = origin


class SpeltNumber(float):
    """A number whose `str` is its spelling in the file, so that an answer of 2.50 stays so."""

    __slots__ = ("spelling",)
    spelling: str

    def __str__(self) -> str:
        return self.spelling


def spelt_number(value: float, spelling: str) -> float:
    """The value, as a plain float if it is short and Python spells it in the same way."""
    # Spelling a long one takes several times as long as keeping its text.
    if len(spelling) < 12 and repr(value) == spelling:
        return value
    number = SpeltNumber(value)
    number.spelling = spelling
    return number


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
    if isinstance(cell, (dict, list)):
        found = "a list" if isinstance(cell, list) else "an object"
        raise BadRow(f"{name} holds {found}, not text")
    try:
        return cell.decode() if isinstance(cell, bytes) else str(cell)
    except UnicodeDecodeError:
        raise BadRow(f"{name} is not UTF-8 text", RejectKind.DAMAGED_TEXT) from None


def as_list(cell: Any) -> list[Any]:
    """A cell as a list. A struct of lists, as `datasets` writes one, becomes a list of structs."""
    if is_empty(cell):
        return []
    if isinstance(cell, dict) and all(isinstance(value, list | None) for value in cell.values()):
        lists = {key: value for key, value in cell.items() if value is not None}
        if len(set(map(len, lists.values()))) > 1:
            raise BadRow(f"the lists {', '.join(lists)} differ in length")
        items = zip(*lists.values(), strict=True)
        return [dict(zip(lists, values, strict=True)) for values in items]
    return cell if isinstance(cell, list) else [cell]


def leaves(cell: Any) -> Iterator[Any]:
    """The single values at any depth of a cell or a row."""
    if isinstance(cell, dict | list | tuple):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from leaves(item)
    else:
        yield cell


def media_kind(name: str) -> str | None:
    """`image`, `video` or `None`, for a file's name or its bare ending."""
    return _MEDIA_KINDS.get(name.rpartition(".")[2].lower())


def excerpt(value: Any) -> str:
    """A value's `repr`, cut short enough for a message."""
    text = repr(value[:200] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 200 else f"{text[:200]}..."
