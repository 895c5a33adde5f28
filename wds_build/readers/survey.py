"""What every container says of a file before its rows are read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from wds_load.format.progress import Block

__all__ = ["HASHED_WHOLE", "MAX_ROW_BYTES", "Block", "BlockCutter", "Survey", "joined_at"]

# A file up to this size is known by all of its bytes, and a larger one by what is cheap to read.
HASHED_WHOLE = 4 << 20
MAX_ROW_BYTES = 256 << 20

_BLOCK_ROWS, _BLOCK_BYTES = 256, 16 << 20
# A block of a compressed file is reached by unpacking all that is before it.
_MAX_PACKED_BLOCKS = 32


@dataclass(frozen=True)
class Survey:
    """What a file holds. `fingerprint` changes when the file's content does."""

    columns: tuple[str, ...]
    blocks: tuple[Block, ...]
    fingerprint: str
    #: How the rows are set apart, in the words of the module that reads them.
    container: str
    #: For each column of class numbers, by its dotted path, the names that they stand for.
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


class BlockCutter:
    """Gathers the rows of a stream into blocks, as a survey finds them."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._opening = (0, 1)
        self._first = self._rows = self._end = 0

    @property
    def at_start(self) -> bool:
        """Whether the next row begins a block."""
        return self._rows == self._first

    def add(self, start: int, end: int, line: int = 1, rows: int = 1) -> None:
        if self.at_start:
            self._opening = start, line
        self._rows, self._end = self._rows + rows, end
        if self._rows - self._first >= _BLOCK_ROWS or end - self._opening[0] >= _BLOCK_BYTES:
            self._close()

    def blocks(self, packed: bool = False) -> tuple[Block, ...]:
        self._close()
        step = -(-len(self._blocks) // _MAX_PACKED_BLOCKS) if packed else 1
        return joined_at(self._blocks, {b.first_row for b in self._blocks[:: max(1, step)]})

    def _close(self) -> None:
        if not self.at_start:
            rows, size = self._rows - self._first, self._end - self._opening[0]
            self._blocks.append(Block(len(self._blocks), self._first, rows, size, *self._opening))
            self._first = self._rows


def joined_at(blocks: Sequence[Block], first_rows: Collection[int]) -> tuple[Block, ...]:
    """A stream's blocks, each joined to the one before it unless it begins at one of those rows."""
    edges = [n for n, block in enumerate(blocks) if not n or block.first_row in first_rows]
    runs = (blocks[start:end] for start, end in pairwise([*edges, len(blocks)]))
    return tuple(
        replace(run[0], number=n, rows=sum(b.rows for b in run), size=sum(b.size for b in run))
        for n, run in enumerate(runs)
    )
