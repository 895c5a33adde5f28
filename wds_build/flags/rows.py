"""The flags that say how rows are found and read, which fill `SourceSettings`."""

import argparse
import math

from wds_build.media.video import DEFAULT_FRAMES
from wds_build.rows.formats import FORMATS
from wds_load.terminal import positive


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
