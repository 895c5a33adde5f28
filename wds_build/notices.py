"""Notices: what a build left out or doubts, though it made a sample. Reports count them by kind."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from wds_load.errors import DatasetError
from wds_load.format.progress import NoticeCount
from wds_load.index.statistics import notice_line
from wds_load.terminal import printable

#: How many unused columns are counted by name. Rows may use ids or dates as keys.
MAX_COLUMNS = 50

_COLUMN = "unused column "
_MAX_NAME = 100


@dataclass(frozen=True)
class Notice:
    """`kind` is the few words by which it is counted, and `remedy` says what to do about it."""

    kind: str
    remedy: str

    def at(self, file: str, row: int) -> NoticeCount:
        return NoticeCount(self.kind, 1, file, row, self.remedy)


_OTHER_COLUMNS = Notice("other unused columns", "--ignore those above to see the rest by name")


@lru_cache(1024)
def unused_column(path: str) -> Notice:
    """For a column, or a key inside one, by its dotted path."""
    name = printable(path if len(path) <= _MAX_NAME else f"{path[:_MAX_NAME]}*")
    return Notice(_COLUMN + name, "read it with --column or your own --format, or --ignore it")


def _column_of(kind: str) -> str | None:
    """The column that an `unused_column` notice is about. A dataset stores only the kind's text."""
    return kind.removeprefix(_COLUMN) if kind.startswith(_COLUMN) else None


def is_ignored(kind: str, ignore: Collection[str]) -> bool:
    """Whether `--ignore` names that kind of notice, or its column, or the last key of that."""
    if not ignore:
        return False
    names = [kind]
    if (column := _column_of(kind)) is not None:
        keys = column.split(".")
        names.append(keys[-1])
        names += [".".join(keys[:depth]) for depth in range(1, len(keys) + 1)]
    return any(name == given or fnmatchcase(name, given) for name in names for given in ignore)


class NoticeCounter:
    """Counts by kind, in bounded memory, and keeps the place of each kind's first."""

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self._ignore = ignore
        self._columns_seen = 0
        self._counts: dict[str, NoticeCount] = {}

    def add(self, notices: Iterable[NoticeCount]) -> "NoticeCounter":
        for notice in notices:
            if notice.kind not in self._counts:
                if is_ignored(notice.kind, self._ignore):
                    continue
                notice = self._within_column_limit(notice)
            if seen := self._counts.get(notice.kind):
                notice = replace(seen, count=seen.count + notice.count)
            self._counts[notice.kind] = notice
        return self

    def counts(self) -> tuple[NoticeCount, ...]:
        return tuple(self._counts.values())

    def _within_column_limit(self, notice: NoticeCount) -> NoticeCount:
        """A notice of a new kind. Past `MAX_COLUMNS`, all unused columns count as one kind."""
        if _column_of(notice.kind) is None:
            return notice
        self._columns_seen += 1
        if self._columns_seen <= MAX_COLUMNS:
            return notice
        return replace(notice, kind=_OTHER_COLUMNS.kind, remedy=_OTHER_COLUMNS.remedy)


def refuse_notices(notices: Iterable[NoticeCount], ignore: Collection[str]) -> None:
    """Raise under `--strict` for notices that cannot be turned into one bad row."""
    if left := NoticeCounter(ignore).add(notices).counts():
        lines = ["--strict allows no notice, and there are these:", *map(notice_line, left)]
        raise DatasetError("\n  ".join(lines) + "\nTo accept one, give its name to --ignore.")
