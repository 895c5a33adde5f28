"""What a row format is, and what it is told beside the row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from wds_build.media.locating import Media
from wds_build.rows.columns import Columns
from wds_build.trajectory import Trajectory


@dataclass(frozen=True)
class RowContext:
    """What a format may need beside the row. `mapped` has its columns that `--column` gives."""

    folder_task: str | None
    media: Media
    mapped: frozenset[str]
    prompts_only: bool = False
    trim: bool = False
    generate_images: bool = False
    #: Whether the file tells numbers from texts, as CSV does not.
    typed: bool = True


@dataclass(frozen=True)
class RowFormat:
    """A file is in this format if it has all the columns of any one entry of `needs`.

    `aliases` has the columns that may be absent or go by other names; `convert` sees them under
    the key. A format is not guessed for a file with a column that `telltale` says it would lose.
    """

    needs: tuple[tuple[str, ...], ...]
    convert: Callable[[Columns, RowContext], Trajectory]
    aliases: Mapping[str, tuple[str, ...]]
    telltale: Callable[[str], object] = lambda column: False
    #: Whether its texts lose their outer white space. Those of most formats stay as written.
    trims: bool = False
    #: Columns that say the same in another form, so that leaving them out loses nothing.
    spare: tuple[str, ...] = ()
    #: Whether a row is bad if it has an unused value that would change what is learnt from it.
    guarded: bool = True


def spellings(row_format: RowFormat) -> dict[str, tuple[str, ...]]:
    """Each column that a format reads, and its names in the order in which they are tried."""
    names = dict.fromkeys(name for needed in row_format.needs for name in needed)
    return {
        name: others if name in others else (name, *others)
        for name, others in (dict.fromkeys(names, ()) | dict(row_format.aliases)).items()
    }
