"""The values that are kept with a sample: numbers, texts, truth values, and lists of those."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from wds_build.media.codes import as_array
from wds_build.readers.cells import excerpt
from wds_build.trajectory import BadRow

_KIND = "column cannot be kept"
# Not `007` or twenty digits, which are more likely names.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_FRACTION = re.compile(rf"({_INTEGER.pattern}(\.[0-9]+)?|-?\.[0-9]+)([eE][-+]?[0-9]{{1,2}})?")


def checked_columns(columns: Any) -> dict[str, Any]:
    """The columns to keep, as plain values. Nulls are dropped, and so is NaN, pandas's null."""
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise BadRow(f"columns must map names to values, and is {excerpt(columns)}", _KIND)
    kept = {}
    for name, cell in columns.items():
        cell = as_array(cell).tolist() if hasattr(cell, "__array__") else cell
        if isinstance(cell, list | tuple):
            kept[name] = [_plain(name, item) for item in cell]
        elif cell is not None and cell == cell:
            kept[name] = _plain(name, cell)
    return kept


def id_text(given: Any) -> str:
    """A format's `sample_id` as the text by which a user will look for the sample."""
    given = as_array(given).tolist() if hasattr(given, "__array__") else given
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if isinstance(given, bytes | float | list):
        raise BadRow(f"the sample_id is {excerpt(given)[:60]}: give a text or a whole number")
    return "" if given is None else str(given)


def typed_text(cell: Any) -> Any:
    """A cell of CSV, which has no types, as the number or truth value that it spells."""
    if not isinstance(cell, str):
        return cell
    if _FRACTION.fullmatch(cell):
        return int(cell) if _INTEGER.fullmatch(cell) else float(cell)
    return {"true": True, "false": False, "": None}.get(cell.lower(), cell)


def _plain(name: str, value: Any) -> Any:
    if hasattr(value, "__array__"):
        value = as_array(value).tolist()
    if isinstance(value, float | Decimal):
        return float(value)
    if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
        return str(value)
    if value is None or (isinstance(value, int) and -(1 << 63) <= value < 1 << 63):
        return value
    raise BadRow(
        f"the column {name} holds {excerpt(value)[:60]}: only a number, a text, a truth value or a "
        f"list of those can be kept. A field of an object is {name}.FIELD",
        _KIND,
    )
