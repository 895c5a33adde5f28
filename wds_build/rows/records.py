"""Records, from which views make examples: documents, captioned images, edits and videos."""

from typing import Any

from wds_build.readers.cells import as_text
from wds_build.rows.columns import Columns, names_media
from wds_build.rows.lists import list_of_texts
from wds_build.rows.row_format import RowContext, RowFormat
from wds_build.rows.tracking import filled, listed, parsed, peek, whole
from wds_build.trajectory import BadRow, Image, MediaTurn, Trajectory, Video
from wds_load.layout.turns import Turn

_CAPTION = ("captions", "text", "txt", "prompt", "description")
_IMAGE = ("img", "jpg", "png", "image_path", "file_name", "image_url")
# With one of these, the text is part of a conversation or a pair, and not all that the row says.
_SPOKEN = frozenset(
    [
        "question",
        "instruction",
        "answer",
        "response",
        "completion",
        "output",
        "solution",
        "chosen",
        "rejected",
        "messages",
        "conversations",
    ]
)


def document(row: Columns, context: RowContext) -> Trajectory:
    text = as_text(row.get("text"), "text")
    if not text.strip():
        raise BadRow("text is empty", "empty text")
    return Trajectory((Turn("user", (text,)),), kind="text")


def captioned_image(row: Columns, context: RowContext) -> Trajectory:
    return _captioned("caption", context.media.image(row.get("image"), "image"), row)


def captioned_video(row: Columns, context: RowContext) -> Trajectory:
    return _captioned("video", context.media.video(row.get("video"), "video"), row)


def edit(row: Columns, context: RowContext) -> Trajectory:
    """An image edit. BAGEL's rows list source and target, and several wordings for each step."""
    cells = {name: row.get(name) for name in ("source", "target")}
    if not (row.has("source") or row.has("target")) and row.has("image_list"):
        if len(images := listed(parsed(row.get("image_list")))) != 2:
            raise BadRow(
                f"image_list has {len(images)} images, and an edit has two: choose them with "
                "--column source=image_list.0 --column target=image_list.1 "
                "--column instruction=instruction_list.0"
            )
        cells = {f"image_list[{n}]": image for n, image in enumerate(images)}
    steps = listed(row.get("instruction"))
    wordings = _texts(steps[0] if len(steps) == 1 else steps, "instruction")
    if not wordings:
        raise BadRow("instruction is empty", "empty text")
    source, target = (context.media.image(cell, name) for name, cell in cells.items())
    turns = (Turn("user", (source, wordings[0])), Turn("assistant", (target,)))
    return Trajectory(turns, kind="edit", captions=wordings)


def _captioned(kind: str, media: Image | Video, row: Columns) -> Trajectory:
    captions = _captions(row)
    turns: list[MediaTurn] = [Turn("user", (media,))]
    if captions:
        turns.append(Turn("assistant", captions[:1]))
    return Trajectory(turns, kind=kind, captions=captions)


def _captions(row: Columns) -> tuple[str, ...]:
    """A row's captions. An object holds them by style; JSON text in `caption` stays a caption."""
    cell = row.get("caption")
    if row.own_name("caption") == "captions":
        cell = parsed(cell, lambda item: isinstance(item, dict))
    if isinstance(cell, dict):
        own = filled(cell, ("text", "caption"))
        styles = [key for key in cell if not isinstance(peek(cell, key), int | float)]
        cell = cell[own] if own else [whole(cell[key]) for key in styles]
    return _texts(cell, row.own_name("caption") or "caption")


def _texts(cell: Any, column: str) -> tuple[str, ...]:
    cells = listed(list_of_texts(cell))
    return tuple(text for cell in cells if (text := as_text(cell, column)).strip())


def _telltale(column: str) -> bool:
    return names_media(column) or column.lower() in _SPOKEN


EDIT = RowFormat(
    (("source", "instruction", "target"), ("image_list", "instruction")),
    edit,
    {
        # `source` alone often says where a row came from, so the plainer names are tried first.
        "source": (
            *("source_image", "input_image", "original_image", "source_img", "src_img"),
            *("source", "image"),
        ),
        "instruction": ("edit_instruction", "edit_prompt", "edit", "prompt", "instruction_list"),
        "target": (
            *("target_image", "edited_image", "output_image", "target_img", "edited_img"),
            "target",
        ),
    },
    names_media,
)
VIDEO = RowFormat(
    (("video", "caption"), ("video",)),
    captioned_video,
    {"video": ("frames", "mp4", "video_path", "video_url"), "caption": _CAPTION},
    _telltale,
)
CAPTION = RowFormat(
    (("image", "caption"), ("image",)),
    captioned_image,
    {"image": _IMAGE, "caption": _CAPTION},
    _telltale,
)
TEXT = RowFormat((("text",),), document, {"text": ("content", "document")}, _telltale)
