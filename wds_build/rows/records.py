"""Records, from which views make examples: documents, captioned images, edits and videos."""

from wds_build.containers.cells import Row, as_list, as_text
from wds_build.containers.json_text import embedded
from wds_build.rows.columns import names_media
from wds_build.rows.row_format import Context, RowFormat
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


def document(row: Row, context: Context) -> Trajectory:
    text = as_text(row.get("text"), "text")
    if not text.strip():
        raise BadRow("text is empty", "empty text")
    return Trajectory((Turn("user", (text,)),), kind="text")


def captioned_image(row: Row, context: Context) -> Trajectory:
    return _captioned("caption", context.media.image(row.get("image"), "image"), row)


def captioned_video(row: Row, context: Context) -> Trajectory:
    return _captioned("video", context.media.video(row.get("video"), "video"), row)


def edit(row: Row, context: Context) -> Trajectory:
    wordings = _texts(row, "instruction")
    if not wordings:
        raise BadRow("instruction is empty", "empty text")
    source, target = (context.media.image(row.get(name), name) for name in ("source", "target"))
    turns = (Turn("user", (source, wordings[0])), Turn("assistant", (target,)))
    return Trajectory(turns, kind="edit", captions=wordings)


def _captioned(kind: str, media: Image | Video, row: Row) -> Trajectory:
    captions = _texts(row, "caption")
    turns: list[MediaTurn] = [Turn("user", (media,))]
    if captions:
        turns.append(Turn("assistant", captions[:1]))
    return Trajectory(turns, kind=kind, captions=captions)


def _texts(row: Row, column: str) -> tuple[str, ...]:
    cells = as_list(embedded(row.get(column), lambda item: isinstance(item, str)))
    return tuple(text for cell in cells if (text := as_text(cell, column)).strip())


def _telltale(column: str) -> bool:
    return names_media(column) or column.lower() in _SPOKEN


EDIT = RowFormat(
    (("source", "instruction", "target"),),
    edit,
    {
        # `source` alone often says where a row came from, so the plainer names are tried first.
        "source": (
            *("source_image", "input_image", "original_image", "source_img", "src_img"),
            *("source", "image"),
        ),
        "instruction": ("edit_instruction", "edit_prompt", "edit", "prompt"),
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
