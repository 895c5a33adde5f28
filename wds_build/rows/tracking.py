"""Rows that record which of their keys were used, at every depth, so that the rest is reported.

`row[key]` and `row.get(key)` use a value, and give it tracked too. `peek` and `first_key` only
look. A cell is wrapped when it is used, so a large column that no format wants costs nothing.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from wds_build.readers.cells import as_list, is_empty
from wds_build.readers.json_file import parse_json
from wds_build.trajectory import BadRow

#: The keys from the row down to a value. Indices in lists are left out.
KeyPath = tuple[str, ...]

_FILE_KEYS = frozenset(("bytes", "path", "url"))
# How Python prints a list of texts or of objects, or an object.
_PRINTED = re.compile(r"""\s*(\[+\s*['"]|(\[\s*)?\{\s*')""")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# Python's parser takes some hundred bytes for each character.
_MAX_PRINTED = 1_000_000


class Tracked(dict[str, Any]):
    """A dict that records which keys were used.

    `padded` says that it is an Arrow struct, whose nulls only stand for keys that it lacks. So are
    the plain dicts in it. Arrow's cells of JSON come as a subclass of dict, and have real nulls.
    """

    __slots__ = ("expanded", "padded", "used")

    def __init__(self, cells: Mapping[str, Any], padded: bool = False) -> None:
        super().__init__(cells)
        self.padded = padded
        self.used: set[str] = set()
        #: If it is a struct of lists, the list of structs that `items_of` made of it.
        self.expanded: list[Any] | None = None

    def __getitem__(self, key: str) -> Any:
        cell = super().__getitem__(key)
        if key not in self.used:
            self.used.add(key)
            cell = self.track(cell)
            super().__setitem__(key, cell)
        return cell

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def track(self, cell: Any) -> Any:
        """One of its values, wrapped so that the use of the keys inside is recorded."""
        if isinstance(cell, dict) and not isinstance(cell, Tracked):
            return type(self)(cell, self.padded and type(cell) is dict)
        if type(cell) is list:
            return [self.track(item) for item in cell]
        return self._track_text(cell) if type(cell) is str else cell

    def _track_text(self, text: str) -> str:
        return _MaybeJson(text) if text[:40].lstrip().startswith(("[", "{")) else text


class UsersRow(Tracked):
    """The row for a user's function, which also uses values by iterating, copying or printing."""

    __slots__ = ()

    def __setitem__(self, key: str, cell: Any) -> None:
        self.used.add(key)
        super().__setitem__(key, cell)

    def __iter__(self) -> Iterator[str]:
        # With this overridden, `dict(row)`, `**row` and `row.copy()` go through `__getitem__`.
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def _track_text(self, text: str) -> str:
        return text


class _MaybeJson(str):
    """A text that keeps the value parsed from it, so that the keys of that are tracked too."""

    expanded: Any = None


_HAS_KEYS_INSIDE = (Tracked, list, _MaybeJson)


def peek(fields: Mapping[str, Any], key: str) -> Any:
    """The value under a key, or `None`, without using it."""
    return dict.get(fields, key) if isinstance(fields, dict) else fields.get(key)


def first_key(fields: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """The first of those keys that has a value, without using it."""
    for key in keys:
        if key in fields and not is_empty(peek(fields, key)):
            return key
    return None


def first_value(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Use the first value among those keys. The others stay unused."""
    key = first_key(fields, keys)
    return None if key is None else fields[key]


def mark_used(fields: Any) -> None:
    """Use all the keys of an object whose values have no keys of their own."""
    if isinstance(fields, Tracked):
        fields.used.update(fields)


def mark_unused(fields: Any, key: str) -> None:
    if isinstance(fields, Tracked):
        fields.used.discard(key)


def use_all(cell: Any, padded: bool = False) -> Any:
    """Use all of a value, such as a tool's schema. It comes as plain JSON, without padding."""
    if isinstance(cell, dict):
        if isinstance(cell, Tracked):
            cell.used.update(cell)
            padded = cell.padded
        else:
            padded = padded and type(cell) is dict
        return {
            key: use_all(value, padded)
            for key, value in dict.items(cell)
            if value is not None or not padded
        }
    if isinstance(cell, list):
        return [use_all(item, padded) for item in cell]
    return str(cell) if isinstance(cell, str) else cell


def items_of(cell: Any) -> list[Any]:
    """`as_list` that keeps track: a struct of lists gives tracked structs."""
    if cell is None:
        return []
    items = as_list(cell)
    if not isinstance(cell, Tracked) or not items or items[0] is cell:
        return items
    if cell.expanded is None:
        cell.expanded = cell.track(items)
    return cell.expanded


def from_json(cell: Any, accept: Callable[[Any], object] = lambda item: True) -> Any:
    """The object or list that a string spells, in JSON or as Python prints it, tracked.

    Any other cell stays as it is. So does the string, unless `accept` is true of the object, or of
    all the list's items.
    """
    if isinstance(cell, _MaybeJson) and cell.expanded is not None:
        return cell.expanded
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        value = parse_json(cell.encode(errors="surrogatepass"))
    except BadRow:
        value = _from_python(cell)
    if value is None or not all(map(accept, value if isinstance(value, list) else [value])):
        return cell
    if isinstance(cell, _MaybeJson):
        value = cell.expanded = Tracked({}).track(value)
    return value


def _from_python(text: str) -> Any:
    """The value that Python or NumPy printed as that text, as pandas does in a CSV. Or `None`."""
    if len(text) > _MAX_PRINTED or not _PRINTED.match(text):
        return None
    # NumPy sets items apart by a new line, which a printed text never holds, or by a space alone.
    if re.fullmatch(rf"\[{_QUOTED}(\s+{_QUOTED})+\]", text):
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    text = re.sub(r"""(?<=['"}])\n (?=['"{])""", ", ", text.strip())
    try:
        # By way of JSON, so that it has only the types that any other cell may have.
        value = json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        # Python reads texts with no comma between them as one.
        return value if repr(value).split() == text.replace("','", "', '").split() else None
    return value


def unused_fields(cell: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each key that has a value and was not used, with that value. Keys below it are left out."""
    cell = getattr(cell, "expanded", None) or cell
    if isinstance(cell, list):
        for item in cell:
            if isinstance(item, _HAS_KEYS_INSIDE):
                yield from unused_fields(item, path)
    elif isinstance(cell, Tracked):
        for key, value in dict.items(cell):
            if key in cell.used:
                if isinstance(value, _HAS_KEYS_INSIDE):
                    yield from unused_fields(value, (*path, key))
            elif _has_value(value) and not (path and _is_spare_location(cell, key)):
                yield (*path, key), value


def _is_spare_location(cell: Tracked, key: str) -> bool:
    """A file's cell may say in several ways where its bytes are, and one of them is enough."""
    return key in _FILE_KEYS and ("bytes" in cell.used or cell.keys() <= _FILE_KEYS)


def _has_value(cell: Any) -> bool:
    if isinstance(cell, dict):
        return any(map(_has_value, dict.values(cell)))
    if isinstance(cell, list):
        return any(map(_has_value, cell))
    return not is_empty(cell) and not (isinstance(cell, str) and cell in ("[]", "{}"))
