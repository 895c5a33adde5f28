"""What containers (parquet, JSON) and row formats have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from wds_build.trajectory import Image, Trajectory

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Block:
    """Rows that can be read without reading those before: a row group, or a run of lines."""

    number: int
    first_row: int
    rows: int
    size: int


@dataclass(frozen=True)
class Survey:
    """What a file holds. `fingerprint` changes when the file's content does."""

    columns: tuple[str, ...]
    blocks: tuple[Block, ...]
    fingerprint: str

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


@dataclass(frozen=True)
class Context:
    """What a format may need beside the row: its file's task, and images by cell and name."""

    folder_task: str | None
    image: Callable[[Any, str], Image]


@dataclass(frozen=True)
class RowFormat:
    columns: tuple[str, ...]
    convert: Callable[[Row, Context], Trajectory]
