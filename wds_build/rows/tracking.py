"""Rows that remember which of their keys were read, at every depth, so that the rest is reported.

`row[key]` and `row.get(key)` count as using a value, and give it tracked in its turn. To look at
one without using it, there are `peek` and `filled`. A cell is wrapped only when it is read, so a
large column that no format wants costs nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from wds_build.readers.cells import as_list, is_empty
from wds_build.readers.json_text import embedded

#: The keys from the row down to a value. Places in lists are left out.
KeyPath = tuple[str, ...]

# A file's cell may say in several ways where its bytes are.
_FILE_KEYS = frozenset(("bytes", "path", "url"))


class Tracked(dict[str, Any]):
    """A dict that records which keys were read.

    `padded` says that it is an Arrow struct, whose nulls only stand for keys that it lacks. So are
    the plain dicts in it. Arrow's cells of JSON come as a subclass, and have real nulls.
    """

    __slots__ = ("opened", "padded", "read")

    def __init__(self, cells: Mapping[str, Any], padded: bool = False) -> None:
        super().__init__(cells)
        self.padded = padded
        self.read: set[str] = set()
        #: The items that it was taken apart into, if it is a struct of lists.
        self.opened: list[Any] | None = None

    def __getitem__(self, key: str) -> Any:
        cell = super().__getitem__(key)
        if key not in self.read:
            self.read.add(key)
            super().__setitem__(key, cell := self._wrapped(cell))
        return cell

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _wrapped(self, cell: Any) -> Any:
        if isinstance(cell, dict) and not isinstance(cell, Tracked):
            return type(self)(cell, self.padded and type(cell) is dict)
        if type(cell) is list:
            return [self._wrapped(item) for item in cell]
        return self._text(cell) if type(cell) is str else cell

    def _text(self, text: str) -> str:
        return _MaybeJson(text) if text[:40].lstrip().startswith(("[", "{")) else text


class UsersRow(Tracked):
    """The row for a user's function, which also uses values by iterating, copying or printing."""

    __slots__ = ()

    def __setitem__(self, key: str, cell: Any) -> None:
        self.read.add(key)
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

    def _text(self, text: str) -> str:
        return text


class _MaybeJson(str):
    """A text that keeps the value parsed from it, so that the keys of that are followed too."""

    opened: Any = None


def peek(record: Mapping[str, Any], key: str) -> Any:
    return dict.get(record, key) if isinstance(record, dict) else record.get(key)


def filled(record: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """The first of those keys that has a value. It is not used yet."""
    for key in keys:
        if key in record and not is_empty(peek(record, key)):
            return key
    return None


def first(record: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Use the first value among those keys. The others stay unused."""
    key = filled(record, keys)
    return None if key is None else record[key]


def put_back(record: Any, key: str) -> None:
    """Count a value as unused after all."""
    if isinstance(record, Tracked):
        record.read.discard(key)


def parsed(cell: Any, accept: Callable[[Any], object] = lambda item: True) -> Any:
    """`embedded` for a tracked cell: the object or list that a JSON string spells, or the cell."""
    if not isinstance(cell, _MaybeJson):
        return embedded(cell, accept)
    if cell.opened is None and (value := embedded(cell, accept)) is not cell:
        cell.opened = Tracked({"": value})[""]
    return cell if cell.opened is None else cell.opened


def listed(cell: Any) -> list[Any]:
    """`as_list` for a tracked cell."""
    if cell is None:
        return []
    items = as_list(cell)
    if not isinstance(cell, Tracked) or not items or items[0] is cell:
        return items
    if cell.opened is None:
        cell.opened = cell._wrapped(items)
    return cell.opened


def whole(cell: Any, padded: bool = False) -> Any:
    """Use all of a value, such as a tool's schema. It comes as plain JSON, without padding."""
    if isinstance(cell, Tracked):
        cell.read.update(cell)
    if isinstance(cell, dict):
        padded = cell.padded if isinstance(cell, Tracked) else padded and type(cell) is dict
        return {k: whole(v, padded) for k, v in dict.items(cell) if v is not None or not padded}
    if isinstance(cell, list):
        return [whole(item, padded) for item in cell]
    return str(cell) if isinstance(cell, str) else cell


def unused(cell: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each key that has a value and was not read, with that value. Keys below it are left out."""
    cell = getattr(cell, "opened", None) or cell
    if isinstance(cell, list):
        for item in cell:
            if isinstance(item, _FOLLOWED):
                yield from unused(item, path)
    elif isinstance(cell, Tracked):
        for key, value in dict.items(cell):
            if key in cell.read:
                if isinstance(value, _FOLLOWED):
                    yield from unused(value, (*path, key))
            elif _has_value(value) and not (path and key in _FILE_KEYS and _is_file(cell)):
                yield (*path, key), value


_FOLLOWED = (Tracked, list, _MaybeJson)


def _is_file(cell: Tracked) -> bool:
    return "bytes" in cell.read or cell.keys() <= _FILE_KEYS


def _has_value(cell: Any) -> bool:
    if isinstance(cell, dict | list):
        return any(map(_has_value, dict.values(cell) if isinstance(cell, dict) else cell))
    return not is_empty(cell) and not (isinstance(cell, str) and cell in ("[]", "{}"))
