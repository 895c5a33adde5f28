"""What containers (parquet, JSON) and row formats have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from wds_build.sources.cells import Row
from wds_build.sources.media import Media
from wds_build.trajectory import Trajectory


@dataclass(frozen=True)
class Block:
    """Rows that can be read without reading those before: a row group, or a run of lines.

    In JSON, `start` and `line` are the byte and the line at which the first row begins.
    """

    number: int
    first_row: int
    rows: int
    size: int
    start: int = 0
    line: int = 1


@dataclass(frozen=True)
class Survey:
    """What a file holds. `fingerprint` changes when the file's content does."""

    columns: tuple[str, ...]
    blocks: tuple[Block, ...]
    fingerprint: str
    container: str = "parquet"

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


@dataclass(frozen=True)
class Context:
    """What a format may need beside the row. `mapped` has its columns that `--column` gives."""

    folder_task: str | None
    media: Media
    mapped: frozenset[str]


@dataclass(frozen=True)
class RowFormat:
    """A file is in this format if it has all the columns of any one entry of `needs`.

    `aliases` has the columns that may be absent or go by other names; `convert` sees them under
    the key. A format is not guessed for a file with a column that `telltale` says it would lose.
    """

    needs: tuple[tuple[str, ...], ...]
    convert: Callable[[Row, Context], Trajectory]
    aliases: Mapping[str, tuple[str, ...]]
    telltale: Callable[[str], object] = lambda column: False
