"""What a row format is, and what it is given: the row under the format's names for its columns."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from itertools import islice
from typing import Any

from wds_build.media.cells import MediaLoader, at_size
from wds_build.media.images import MAX_PIXELS
from wds_build.media.video import FrameChoice
from wds_build.readers.cells import Row, as_text, excerpt, is_empty, media_kind
from wds_build.readers.file_reader import FileReader
from wds_build.rows import tracking
from wds_build.rows.tracking import KeyPath, Tracked, UsersRow, from_json, items_of, use_all
from wds_build.trajectory import BadRow, Image, Trajectory, Video

#: For each column that a format reads, its names in the order in which to try them.
Spellings = dict[str, tuple[str, ...]]

_SIZES = ("resized_width", "resized_height", "min_pixels", "max_pixels")
#: As aliases, what a row or a typed part may ask of its media. The names are `qwen_vl_utils`'s.
MEDIA_SETTINGS: Spellings = dict.fromkeys(
    (*_SIZES, "sample_fps", "fps", "nframes", "frame_times"), ()
)

_FIRST_ROWS = 256
_MEDIA_COLUMN = re.compile(
    r"(?!(num|n|has|is|total|max|start|end)_)(.*[_ ])?"
    r"(image|img|photo|picture|jpg|jpeg|png|webp|video|mp4|audio|wav)s?"
    r"([_ ]?(\d+|paths?|files?|urls?|bytes|base64|list))?",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"_?(\d{1,4})$")
# A column in a pattern such as `images/{id}.jpg`.
_FIELD = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class RowFormat:
    """A shape of rows, and the function that converts one."""

    convert: Callable[["Columns"], Trajectory]
    #: A file is in this format if it has all the columns of any one of these.
    needs: tuple[tuple[str, ...], ...]
    #: The columns that may be absent or have other names. The key is tried first, unless it is
    #: among the names itself. `image_#` stands for `image_1`, `image2` and so on.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: For a column, those that would be read in its stead, and are not if `--column` gives it.
    hides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Whether a column that it does not read looks like content. It is then not guessed.
    is_content: Callable[[str], bool] = lambda column: False
    #: Whether it may be guessed at all, or only named by `--format`.
    guessable: bool = True
    #: Whether it may read any column, because a row's text names those to read.
    reads_any_column: bool = False
    #: Whether its texts lose their outer white space.
    trims: bool = False
    #: Columns that say the same in another form, so that leaving them out loses nothing.
    redundant: Collection[str] = ()
    #: Whether a marker in its texts may mean that an image is missing.
    has_markers: bool = True
    #: Whether it is a user's function, so that what it leaves unread is no more than a notice.
    is_users: bool = False

    @cached_property
    def spellings(self) -> Spellings:
        spellings: Spellings = {name: (name,) for needed in self.needs for name in needed}
        for name, aliases in self.aliases.items():
            spellings[name] = aliases if name in aliases else (name, *aliases)
        return spellings

    def match(self, columns: Iterable[str]) -> Spellings:
        """For each of its names, the columns that spell it in any letter case, the best first."""
        by_spelling: dict[str, list[str]] = {}
        for column in sorted(columns, reverse=True):
            for spelling in {folded(column), _LAST_NUMBER.sub("_#", folded(column))}:
                by_spelling.setdefault(spelling, []).append(column)
        return {
            name: tuple(each for one in spellings for each in by_spelling.get(folded(one), ()))
            for name, spellings in self.spellings.items()
        }


@dataclass(frozen=True)
class RowContext:
    """What is the same for all the rows of a file."""

    format: RowFormat
    #: `--column`: the row's own column, dotted path or pattern, for a name of the format's.
    mapping: Mapping[str, str]
    #: Columns that are not read, though the format knows their names.
    unread: Collection[str]
    file: FileReader
    media: MediaLoader
    #: The task that the file's folder names, unless a flag names one.
    folder_task: str | None
    prompts_only: bool
    generate_images: bool
    #: Whether the file is of a set whose answers count the options from 0.
    counts_from_0: bool
    #: Whether calls that a text spells stay text, for a template that has no form for calls.
    calls_as_text: bool
    #: Whether the file is a test set, which is often published without its answers.
    is_test: bool

    @cached_property
    def of_first_rows(self) -> Callable[[Callable[[Iterable["Columns"]], Any]], Any]:
        """Gives what a function makes of the file's first rows. Each function is called once."""

        @cache
        def result_of(function: Callable[[Iterable[Columns]], Any]) -> Any:
            rows = islice(self.file.all_rows(), _FIRST_ROWS)
            return function(Columns(row, self) for row in rows if not isinstance(row, BadRow))

        return result_of

    @cached_property
    def mapped(self) -> Spellings:
        """The paths of the names that `--column` gives."""
        matches = self.format.match(self.mapping).items()
        return {name: tuple(self.mapping[key] for key in keys) for name, keys in matches if keys}

    @cached_property
    def paths(self) -> Callable[[tuple[str, ...]], Spellings]:
        """From a row's columns, the paths to try for each name. Most rows have the same columns."""
        hidden = {other: () for name in self.mapped for other in self.format.hides.get(name, ())}
        taken = {*self.unread, *self.mapping.values()}

        @lru_cache(256)
        def paths_in(columns: tuple[str, ...]) -> Spellings:
            return self.format.match(set(columns) - taken) | hidden | self.mapped

        return paths_in


class Columns:
    """One row under its format's names. `get` counts as using a value; `peek` and `has` do not.

    A name is read from the path that `--column` gives it, or else from the first of its spellings
    that has a value.
    """

    def __init__(self, row: Row, context: RowContext) -> None:
        self.context = context
        self.tracked = Tracked(row, context.file.is_padded)
        self._row = row
        self._paths = context.paths(tuple(row))
        self._mapping = context.mapping
        #: The row's own cells that `--column` has overwritten in the row of a user's function.
        self._overwritten: Row = {}

    def own_name(self, name: str) -> str | None:
        """The row's column, or dotted path, from which that name is read."""
        if name not in self._paths:
            return self._mapping.get(name, name)
        for path in self._paths[name]:
            if not is_empty(cell_at(self._row, path)):
                return path
        return None

    def get(self, name: str) -> Any:
        return self._cell(self.tracked, name) if self._paths.get(name, True) else None

    def text(self, name: str) -> str:
        return as_text(self.get(name), name)

    def image(self, name: str) -> Image:
        return self.context.media.image(self.get(name), name)

    def numbered(self, name: str) -> dict[int, str]:
        """The columns of a name such as `image_#` that have a value, in their numbers' order."""
        filled = (path for path in self._paths[name] if not is_empty(self._row.get(path)))
        numbers = ((_LAST_NUMBER.search(path), path) for path in filled)
        return dict(sorted((int(number[1]), path) for number, path in numbers if number))

    def peek(self, name: str) -> Any:
        return self._cell(self._row, name)

    def has(self, name: str) -> bool:
        return bool(self._paths.get(name, True)) and not is_empty(self._cell(self._row, name))

    def __contains__(self, name: str) -> bool:
        """Whether the row has the column, even with no value."""
        return bool(self._paths[name])

    def mark_unused(self, name: str) -> None:
        if own := self.own_name(name):
            tracking.mark_unused(self.tracked, top_column(own, self._row))

    def is_mapped(self, name: str) -> bool:
        return name in self.context.mapped

    def for_user(self) -> UsersRow:
        """The row as a dict. It is hashed afterwards, so a user's function gets a copy."""
        row = self.tracked = UsersRow(_copy_of(dict(self._row)))
        mapped = {name: cell_at(row, path) for name, path in self._mapping.items()}
        self._overwritten = {name: self._row.get(name) for name in mapped if name not in row.used}
        row.update(mapped)
        row.used.update(mapped)
        return row

    def unused_fields(self) -> Iterator[tuple[KeyPath, Any]]:
        """Each key of the row that has a value and was not used, with that value."""
        yield from tracking.unused_fields(self.tracked)
        if self._overwritten:
            yield from tracking.unused_fields(Tracked(self._overwritten))

    def _cell(self, row: Row, name: str) -> Any:
        own = self.own_name(name)
        if own is None:
            return None
        return cell_at(row, own) if own in self._mapping.values() else row.get(own)


def load_media(
    row: Columns, kind: str, cell: Any, name: str, of_part: Mapping[str, Any]
) -> Image | Video:
    """The `image` or `video` in a cell. The settings `of_part` beat the row's."""

    def setting(key: str) -> Any:
        return of_part[key] if key in of_part else row.get(key)

    media = row.context.media
    sizes = {key: _number(key, value) for key in _SIZES if (value := setting(key)) is not None}
    if kind == "image":
        return at_size(media.image(cell, name), sizes)
    if times := setting("frame_times"):
        return _timed_video(media, cell, name, times)
    rate = setting("sample_fps") or of_part.get("fps")
    # Beside a file, a column `fps` is the file's own rate, and asks for nothing.
    is_frames = isinstance(cell, list) or (isinstance(cell, str) and not media_kind(cell))
    if rate is None and is_frames:
        rate = row.get("fps")
    if count := setting("nframes"):
        choice = replace(media.frame_choice, frames=_number("nframes", count))
        media = replace(media, frame_choice=choice)
    video = media.video(cell, name, rate)
    frames = [at_size(frame, sizes) for frame in video.frames if isinstance(frame, Image)]
    return replace(video, frames=tuple(frames))


def _timed_video(media: MediaLoader, cell: Any, name: str, given: Any) -> Video:
    """All of a list's frames, at those times in seconds."""
    video = replace(media, frame_choice=FrameChoice()).video(cell, name)
    times = tuple(items_of(use_all(given)))
    are_numbers = all(type(time) in (int, float) and math.isfinite(time) for time in times)
    if not isinstance(cell, list) or not are_numbers or len(times) != len(video.frames):
        raise BadRow(f"frame_times is {excerpt(given)}, not a number for each of a list of frames")
    return replace(video, times=times)


def _number(key: str, value: Any) -> int:
    text = str(value).removesuffix(".0")
    if not text.isdecimal() or not 0 < float(text) <= MAX_PIXELS:
        raise BadRow(f"{key} is {excerpt(value)}, not a whole number from 1 to {MAX_PIXELS:,}")
    return int(text)


def folded(column: str) -> str:
    """A column's name as it is compared: `Image Path` is `image_path`."""
    return column.strip().lower().replace(" ", "_")


@lru_cache(1024)
def is_media_column(column: str) -> bool:
    """Whether the name is that of media, as `image_2` is and `num_images` is not."""
    return _MEDIA_COLUMN.fullmatch(column) is not None


def top_column(path: str, columns: Collection[str]) -> str:
    """The column in which a dotted path, or a pattern's first, starts. A name may hold a dot."""
    if path not in columns and (first := _FIELD.search(path)):
        path = first[1]
    return path if path in columns else path.partition(".")[0]


def cell_at(row: Row, path: str) -> Any:
    """`a.b` is field b of a, and `a.0` its first item. `None` where there is no such thing.

    A pattern such as `images/{a.b}.jpg` is filled in, unless all its columns are empty.
    """
    if path in row:
        return row[path]
    if fields := _FIELD.findall(path):
        texts = {each: written_out(cell_at(row, each), each) for each in fields}
        return _FIELD.sub(lambda match: texts[match[1]], path) if any(texts.values()) else None
    cell: Any = row
    for step in path.split("."):
        cell = from_json(cell)
        if isinstance(cell, Mapping):
            cell = cell.get(step)
        elif isinstance(cell, list) and step.isdecimal():
            cell = cell[int(step)] if int(step) < len(cell) else None
        elif isinstance(cell, list):
            cell = [item.get(step) if isinstance(item, dict) else None for item in cell]
        else:
            return None
    return cell


def written_out(cell: Any, name: str) -> str:
    """Any cell as text for a prompt: a list of texts a line each, and other structures as JSON."""
    cell = use_all(cell)
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n".join(cell)
    if isinstance(cell, list | dict) and not is_empty(cell):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return as_text(cell, name)


def with_class_names(row: Row, class_names: Mapping[str, Sequence[str]]) -> Row:
    """A copy in which class numbers are their names. -1, for a row with no label, is a null."""
    for path, names in class_names.items():
        steps = [path] if path in row else path.split(".")
        row = _with_names_at(row, steps, names)
    return row


def _with_names_at(cell: Any, steps: list[str], names: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [_with_names_at(item, steps, names) for item in cell]
    if steps and isinstance(cell, dict) and steps[0] in cell:
        return cell | {steps[0]: _with_names_at(cell[steps[0]], steps[1:], names)}
    if not steps and type(cell) is int:
        return names[cell] if 0 <= cell < len(names) else None
    return cell


def _copy_of(cell: Any) -> Any:
    """A copy of dicts and lists only: the deep copy of a tensor's slice copies the whole tensor."""
    if isinstance(cell, dict):
        return {key: _copy_of(value) for key, value in cell.items()}
    return [_copy_of(item) for item in cell] if isinstance(cell, list) else cell
