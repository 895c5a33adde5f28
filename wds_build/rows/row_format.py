"""What a row format is, and what it is told beside the row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from wds_build.containers.cells import Row
from wds_build.media.cells import Media
from wds_build.trajectory import Trajectory


@dataclass(frozen=True)
class Context:
    """What a format may need beside the row. `mapped` has its columns that `--column` gives."""

    folder_task: str | None
    media: Media
    mapped: frozenset[str]
    prompts_only: bool = False
    trim: bool = False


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
    #: Whether its texts lose their outer white space. Those of most formats stay as written.
    trims: bool = False
