"""A `.json` file that is one object, and holds many rows inside it.

COCO         {"images": [{"id", "file_name"}], "annotations": [{"image_id", "caption"}]}
Karpathy     {"images": [{"filepath", "filename", "split", "sentences": [{"raw"}]}]}
SQuAD        {"data": [{"paragraphs": [{"context", "qas": [{"id", "question", "answers"}]}]}]}
by column    {"question": [...], "answer": [...]}, also as pandas writes it
by id        {"1": ROW, "2": ROW}, or {"a.jpg": CAPTION}
by split     {"train": [ROW, ...], "test": [ROW, ...]}
wrapped      {"version": 1, "data": [ROW, ...]}
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from wds_build.pipeline.splits import split_of_label
from wds_build.readers.cells import Row, media_kind
from wds_build.readers.file_reader import BlockCutter, FileReader, Scan
from wds_build.readers.json_file import JsonFraming, JsonReader
from wds_build.trajectory import BadRow, RejectKind
from wds_load.errors import DatasetError
from wds_load.format.progress import Block

_WRAPPERS = ("data", "rows", "records", "examples", "items", "annotations", "questions")
# Keys beside the rows that speak for them all: of their split, and of their prompts.
_SPLIT_KEYS = ("split", "dataset_split", "data_split", "dataset_type", "data_subtype")
_PROMPT_KEYS = ("system", "system_prompt", "instruction", "context", "passage")
_IMAGE_COLUMN = re.compile("(?i)(images?|img)(_?(path|url|file))?|file_?name")

#: Says whether a file's columns are those of a row format.
FitsAFormat = Callable[[FileReader], bool]


class ObjectReader(FileReader):
    """The rows of such a file, which are held in memory."""

    def __init__(self, whole: JsonReader, rows: Sequence[Row]) -> None:
        super().__init__(whole.store, whole.file, whole.media)
        self._whole = whole
        self._rows = rows

    def _scan(self) -> Scan:
        cutter = BlockCutter()
        columns: dict[str, None] = {}
        for row in self._rows:
            cutter.add_next(self.file.size // len(self._rows))
            columns |= dict.fromkeys(row)
        blocks = cutter.blocks()
        return replace(self._whole.scan, columns=tuple(columns), blocks=blocks, framing="object")

    def _read(self, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        return map(self._rows.__getitem__, range(blocks[0].first_row, len(self._rows)))

    @cached_property
    def images(self) -> set[str]:
        """The names, without their folders, of the images that it has captions for."""
        return {
            posixpath.basename(str(row.get("file_name"))) for row in self._rows if "captions" in row
        }

    def find_images(self, paths: Collection[str]) -> None:
        """Start the rows' paths at the folder that has the first image, as COCO's `train2017/`."""
        name = self._rows[0].get("file_name")
        if isinstance(name, str) and posixpath.join(self.media_folder, name) not in paths:
            folders = [path[: -len(name)] for path in paths if f"/{path}".endswith(f"/{name}")]
            if len(folders) == 1:
                self.media_folder = folders[0].rstrip("/")


def open_json(file: JsonReader, fits: FitsAFormat, image: str | None) -> tuple[FileReader, bool]:
    """A `.json` file's reader, and whether it has rows, and not settings or a list of ids.

    `image` is the path of an image of the same name, which belongs to a file of one row.
    """
    content, is_single = file.first_row()
    if content is None or isinstance(content, BadRow):
        return file, not _is_list_of_values(file)
    if not is_single:
        return file, True
    if is_subset_file(content):
        return file, False
    rows = _captions(content, file.name) or _squad(content) or _by_column(content)
    if not rows and not fits(file):
        rows = _by_split(content) or _by_id(content) or _wrapped(content)
    if rows:
        return ObjectReader(file, rows), True
    reader: FileReader = file
    if image and not any(map(_IMAGE_COLUMN.fullmatch, content)):
        reader = ObjectReader(file, [{**content, "image": posixpath.basename(image)}])
    return reader, fits(reader)


def is_subset_file(content: Row) -> bool:
    return "subset" in str(content.get("format"))


def _is_list_of_values(file: JsonReader) -> bool:
    """Whether a file is an array of strings or numbers, as a list of ids is, and not broken."""
    if file.scan.framing != JsonFraming.ARRAY or file.scan.columns:
        return False
    rows = file.rows(file.scan.blocks[:1])
    return all(isinstance(row, BadRow) and row.kind == RejectKind.NOT_AN_OBJECT for row in rows)


def _objects(value: Any) -> list[dict[str, Any]]:
    """The value if it is a list of objects, and else an empty one."""
    is_list = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return value if is_list else []


def _captions(content: Row, name: str) -> list[Row]:
    """A row for each image of COCO's or Karpathy's file, with all its captions."""
    images = _objects(content.get("images"))
    annotations = _objects(content.get("annotations"))
    if images and "sentences" in images[0]:
        return [_karpathy_row(image) for image in images]
    if not (images and annotations and "caption" in annotations[0]):
        return []
    captions: dict[str, list[Any]] = {str(image.get("id")): [] for image in images}
    for annotation in annotations:
        image_id = str(annotation.get("image_id"))
        if image_id not in captions:
            raise DatasetError(f"{name} has a caption for the image {image_id:.60}, and lists none")
        captions[image_id].append(annotation.get("caption"))
    return [
        {key: image[key] for key in ("id", "file_name", "split") if key in image}
        | {"captions": captions[str(image.get("id"))]}
        for image in images
    ]


def _karpathy_row(image: Row) -> Row:
    return {
        "id": image.get("cocoid", image.get("imgid")),
        "file_name": posixpath.join(str(image.get("filepath", "")), str(image.get("filename"))),
        "captions": [sentence.get("raw") for sentence in _objects(image.get("sentences"))],
        "split": image.get("split"),
    }


def _squad(content: Row) -> list[Row]:
    return [
        {"context": paragraph.get("context")} | question
        for article in _objects(content.get("data"))
        for paragraph in _objects(article.get("paragraphs"))
        for question in _objects(paragraph.get("qas"))
    ]


def _by_column(content: Row) -> list[Row]:
    columns = list(content.values())
    if all(isinstance(cells, dict) and all(map(str.isdecimal, cells)) for cells in columns):
        numbers = dict.fromkeys(number for cells in columns for number in cells)
        return [{name: cells.get(number) for name, cells in content.items()} for number in numbers]
    # An interleaved document's `texts` and `images` are one row.
    if len(columns) < 2 or "texts" in content:
        return []
    if any(not isinstance(cells, list) or len(cells) != len(columns[0]) for cells in columns):
        return []
    if any(isinstance(cell, dict) for cells in columns for cell in cells):
        return []
    return [dict(zip(content, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _by_split(content: Row) -> list[Row]:
    lists = {label: rows for label, value in content.items() if (rows := _objects(value))}
    if not any(map(split_of_label, lists)):
        return []
    return [row | {"split": label} for label, rows in lists.items() for row in rows]


def _by_id(content: Row) -> list[Row]:
    rows: list[Row] = []
    for key, value in content.items():
        kind = media_kind(key) if "." in key else None
        if isinstance(value, dict):
            rows.append({"id": key} | ({kind: key} if kind else {}) | value)
        elif kind:
            rows.append({"id": key, kind: key, "caption": value})
        else:
            return []
    return rows


def _wrapped(content: Row) -> list[Row]:
    lists = {key: rows for key, value in content.items() if (rows := _objects(value))}
    named = [lists[key] for key in _WRAPPERS if key in lists] or list(lists.values())
    shared = {key: content[key] for key in _PROMPT_KEYS if key in content}
    for key in _SPLIT_KEYS:
        if split_of_label(str(content.get(key))) not in (None, "train"):
            shared["split"] = content[key]
    return [shared | row for row in named[0]] if len(named) == 1 else []
