"""What every container says of a file before its rows are read."""

from dataclasses import dataclass, field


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
    #: For each column of class numbers, by its dotted path, the names that they stand for.
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)
