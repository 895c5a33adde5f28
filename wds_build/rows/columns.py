"""A row's own column names to those that its format expects."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from wds_build.readers.cells import Row, is_empty
from wds_build.rows.tracking import KeyPath, Tracked, UsersRow, filled, parsed, put_back, unused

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
        cell = parsed(cell)
        if isinstance(cell, Mapping):
            cell = cell.get(step)
        elif isinstance(cell, list) and step.isdecimal():
            cell = cell[int(step)] if int(step) < len(cell) else None
        elif isinstance(cell, list):
            cell = [item.get(step) if isinstance(item, dict) else None for item in cell]
        else:
            return None
    return cell


def with_class_names(row: Row, class_names: Mapping[str, Sequence[str]]) -> Row:
    """A copy in which class numbers are their names. -1, for a row with no label, is a null."""

    def named(cell: Any, steps: list[str], names: Sequence[str]) -> Any:
        if isinstance(cell, list):
            return [named(item, steps, names) for item in cell]
        if steps and isinstance(cell, dict) and steps[0] in cell:
            return cell | {steps[0]: named(cell[steps[0]], steps[1:], names)}
        if not steps and type(cell) is int:
            return names[cell] if 0 <= cell < len(names) else None
        return cell

    for path, names in class_names.items():
        row = named(row, [path] if path in row else path.split("."), names)
    return row


def _copied(cell: Any) -> Any:
    """A copy of a cell's dicts and lists.

    Arrays are shared: the deep copy of a tensor's slice is a copy of the whole tensor.
    """
    if isinstance(cell, dict):
        return {key: _copied(value) for key, value in cell.items()}
    return [*map(_copied, cell)] if isinstance(cell, list) else cell


class Columns(Mapping[str, Any]):
    """A row under its format's names: `--column` applied, and each from its first filled spelling.

    Getting a value counts as using it, and `peek` and `has` do not.
    """

    def __init__(
        self, row: Row, padded: bool, names: Mapping[str, Sequence[str]], given: Mapping[str, str]
    ) -> None:
        self.tracked = Tracked(row, padded)
        self._row, self._names, self._given = row, names, given
        self._hidden: Collection[str] = ()
        self._covered: Row = {}

    def own_name(self, name: str) -> str | None:
        """The row's column, or dotted path, from which that name is read."""
        if name in self._hidden:
            return None
        if name not in self._names:
            return self._given.get(name, name)
        spelt = self._names[name]
        if self._given:
            if paths := [self._given[other] for other in spelt if other in self._given]:
                return next((p for p in paths if not is_empty(cell_at(self._row, p))), None)
            spelt = [other for other in spelt if other not in self._given.values()]
        return filled(self._row, spelt)

    def peek(self, name: str) -> Any:
        return self._cell(self._row, name)

    def has(self, name: str) -> bool:
        return not is_empty(self.peek(name))

    def put_back(self, name: str) -> None:
        if own := self.own_name(name):
            put_back(self.tracked, top_column(own, self._row))

    def hide(self, names: Collection[str]) -> None:
        """Make those columns read as empty from now on."""
        self._hidden = names

    def for_user(self) -> UsersRow:
        """The row as a dict. It is hashed afterwards, so a user's function gets a copy."""
        row = self.tracked = UsersRow(_copied(dict(self._row)))
        mapped = {name: cell_at(row, path) for name, path in self._given.items()}
        self._covered = {name: self._row.get(name) for name in mapped if name not in row.read}
        row.update(mapped)
        row.read.update(mapped)
        return row

    def unused(self) -> Iterator[tuple[KeyPath, Any]]:
        """Each key of the row that has a value and was not used, with that value."""
        yield from unused(self.tracked)
        if self._covered:
            yield from unused(Tracked(self._covered))

    def get(self, name: str, default: Any = None) -> Any:
        cell = self._cell(self.tracked, name)
        return default if cell is None else cell

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self.get(name)

    def __contains__(self, name: object) -> bool:
        spelt = self._names.get(str(name), (name,))
        return any(other in self._row or other in self._given for other in spelt)

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, dict.fromkeys([*self._row, *self._given, *self._names]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _cell(self, row: Row, name: str) -> Any:
        own = self.own_name(name)
        if own is None:
            return None
        return cell_at(row, own) if own in self._given.values() else row.get(own)
