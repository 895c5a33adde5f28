"""Notices: what a build left out or doubts, though it made a sample. Reports count them by kind."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from wds_load.format.progress import NoticeCount


@dataclass(frozen=True)
class Notice:
    """`kind` is the few words by which it is counted, and `remedy` says what to do about it."""

    kind: str
    remedy: str

    def at(self, file: str, row: int) -> NoticeCount:
        return NoticeCount(self.kind, 1, file, row, self.remedy)


def merge_notices(notices: Iterable[NoticeCount]) -> tuple[NoticeCount, ...]:
    """One of each kind, with the place of its first."""
    merged: dict[str, NoticeCount] = {}
    for notice in notices:
        first = merged.get(notice.kind)
        merged[notice.kind] = replace(first, count=first.count + notice.count) if first else notice
    return tuple(merged.values())
