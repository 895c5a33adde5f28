"""What every row format makes of a row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wds_load.errors import DatasetError
from wds_load.layout.turns import Tool, Turn


class BadRow(DatasetError):
    """This row cannot become a sample. `kind` is a few fixed words by which reports count it.

    A dataset stores the cause, so what is true of this machine alone goes in `detail`, which is
    only printed.
    """

    def __init__(self, cause: str, kind: str = "malformed row", detail: str = "") -> None:
        super().__init__(cause)
        self.kind, self.detail = kind, detail


@dataclass(frozen=True)
class Image:
    """The bytes of an image file; from a user's format, any image cell. `name` is for messages."""

    data: bytes = field(repr=False)
    name: str = "an image"


@dataclass(frozen=True, eq=False)
class Codes:
    """An image that is encoded already, as `rows` x `cols` positions.

    `array` is an array or a tensor, `[rows, cols, *code_shape]` or `[rows * cols, *code_shape]`.
    Bits may be packed along the last axis. `image` is the file, for a build that keeps images.
    """

    array: Any = field(repr=False)
    rows: int
    cols: int
    image: Image | None = field(default=None, kw_only=True)


Still = Image | Codes


@dataclass(frozen=True)
class Video:
    """A video's frames. `times` has each one's in seconds from the start, if those are known."""

    frames: Sequence[Still]
    times: Sequence[float] = ()


MediaTurn = Turn[Still | Video]


@dataclass(frozen=True)
class Trajectory:
    """Turns of strings, thoughts and media. An image in an assistant's turn is a generated one.

    In a preference pair, `rejected` stands in for `turns` from the first turn with loss on.
    The other kinds keep `captions` for views: `caption` and `video` (the media in a user's turn),
    `edit` (source, then target) and `text` (one turn that holds the document). A `prompt` has no
    loss, and keeps a last turn of the assistant's as text alone. `tools` are JSON schemas.
    A `document` is one turn of texts and images: an assistant's if those are generated.

    `id` is a note of the row's own id, and `sample_id` stands in for the one that a build derives.
    `split` works as `--split` does, for this row, and `columns` are kept with the sample.
    """

    turns: Sequence[MediaTurn]
    rejected: Sequence[MediaTurn] = ()
    task: str | None = None
    pid: str = ""
    id: str = ""
    kind: str = "trajectory"
    captions: Sequence[str] = ()
    tools: Sequence[Tool] = ()
    sample_id: str = ""
    split: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)


def images_of(turns: Sequence[MediaTurn]) -> Iterator[tuple[Still, bool]]:
    """Every image and frame in order, and whether it is generated."""
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, Still | Video):
                for image in part.frames if isinstance(part, Video) else [part]:
                    yield image, turn.trained


def first_trained(turns: Sequence[MediaTurn]) -> int:
    """The index of the first turn with loss, which is where the two sides of a pair part."""
    return next(place for place, turn in enumerate(turns) if turn.trained)
