"""The settings that say how rows are found and read, and their flags."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wds_build.media.video import DEFAULT_FRAMES
from wds_build.plugins import name_of
from wds_build.rows.chat import OPTIONAL_COLUMNS
from wds_build.rows.formats import FORMATS, format_name
from wds_build.rows.plugin import code_digest
from wds_load.layout.settings import LAYOUT_VERSION
from wds_load.terminal import positive

_NEVER_USED = ("label", "kto_tag", "audio", "audios")


@dataclass(frozen=True)
class SourceSettings:
    """`columns` pairs the name that a format expects with the row's own, which may be nested."""

    format: str | Callable[..., Any] | None = None
    columns: tuple[tuple[str, str], ...] = ()
    source_root: str | None = None
    task: str | None = None
    task_column: str | None = None
    media_root: str | None = None
    allow_urls: bool = False
    frames: int | None = None
    fps: float | None = None
    prompts_only: bool = False
    generate_images: bool = False
    keep_columns: tuple[str, ...] = ()
    #: Parquet files of further columns, by sample id.
    join: tuple[str, ...] = ()
    #: Columns and kinds of notice. Only those that are `unread` change a sample.
    ignore: tuple[str, ...] = ()
    #: The column of `--group-by`, which no format reads and which is used all the same.
    group_by: str | None = None
    #: The build's OUT, which is no part of SOURCE even if it lies inside.
    out: str | None = None
    #: The layout version of the build that this one continues. Version 1 trims every text.
    layout_version: int = LAYOUT_VERSION
    #: The split of every file, under which no folder's name is a notice.
    split: str | None = None

    @property
    def unread(self) -> list[str]:
        """The optional columns of a chat that `--ignore` names in full. A `*` drops none."""
        return sorted(OPTIONAL_COLUMNS.intersection(self.ignore))

    def recorded(self) -> dict[str, Any]:
        """The settings that decide a sample's bytes, without paths of this machine."""
        name = self.format and format_name(name_of(self.format))
        return {
            "format": name,
            "format_code": code_digest(self.format)
            if self.format and name not in FORMATS
            else None,
            "columns": dict(sorted(self.columns)),
            "task": self.task,
            "task_column": self.task_column,
            "frames": self.frames,
            "fps": self.fps,
            "prompts_only": self.prompts_only or None,
            # A label or audio only ever makes a row bad. Version 1 read no options.
            "ignore": [n for n in self.unread if self.layout_version > 1 and n not in _NEVER_USED]
            or None,
            "generate_images": self.generate_images or None,
            "keep_columns": sorted({*self.keep_columns}) or None,
        }


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rows")
    add = group.add_argument
    add(
        "--format",
        help=f"{', '.join(FORMATS)}, or package.module:function (default: told from the columns)",
    )
    add(
        "--column",
        dest="columns",
        action="append",
        type=_mapping,
        metavar="NAME=YOURS",
        help="read a column under another name, as answer=reward.truth; may be repeated",
    )
    add(
        "--keep-column",
        dest="keep_columns",
        action="append",
        type=_name,
        metavar="NAME",
        help="keep this column's value with each sample; may be repeated",
    )
    add(
        "--join",
        action="append",
        metavar="FILE",
        help="add the columns of this parquet file, by its sample_id; may be repeated",
    )
    add(
        "--prompts-only",
        action="store_true",
        help="for RL and evaluation: end each chat on its prompt, and keep any answer as text",
    )
    add(
        "--generate-images",
        action="store_true",
        help="the images of interleaved documents are generated, with loss (default: given)",
    )
    add(
        "--ignore",
        action="append",
        type=_name,
        metavar="NAME",
        help="give no notice for this unused column, or of this kind; may be repeated",
    )
    add("--source-root", metavar="FOLDER", help="the folder from which ids take their paths")
    task = group.add_mutually_exclusive_group().add_argument
    task(
        "--task",
        type=_name,
        metavar="NAME",
        help="the task of every row (default: the file's first folder)",
    )
    task("--task-column", type=_name, metavar="COLUMN", help="the column that has a row's task")
    add(
        "--media-root",
        metavar="FOLDER",
        help="where the paths in rows start, and must stay (default: the data file's folder)",
    )
    add("--allow-urls", action="store_true", help="fetch images and videos that rows name by URL")
    add(
        "--frames",
        type=positive,
        metavar="N",
        help=f"a video's frames, spread evenly (default: Qwen-VL's own, else {DEFAULT_FRAMES})",
    )
    add("--fps", type=_rate, help="take frames at this rate from the start, up to --frames")


def _mapping(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form answer=my_column")
    return name, path


def _name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
