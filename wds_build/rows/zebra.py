"""Zebra-CoT: texts in which `<image_start>[column]<image_end>` places an image."""

import re

from wds_build.readers.cells import Row, as_text, text_cell
from wds_build.rows.row_format import RowContext, RowFormat
from wds_build.trajectory import Image, Trajectory
from wds_load.layout.turns import Thought, Turn

_TRACE = "Text Reasoning Trace"
_IMAGE = re.compile(r"<image_start>\[([^\[\]]{1,200})\]<image_end>")
_LABEL = re.compile(r"THOUGHT\s*\d+:\s*")


def convert(row: Row, context: RowContext) -> Trajectory:
    def place_images(text: str) -> list[str | Image]:
        pieces = enumerate(_IMAGE.split(text))
        return [context.media.image(row.get(p), p) if i % 2 else p for i, p in pieces]

    prompt = place_images(text_cell(row, "Question"))
    response: list[str | Thought | Image] = []
    for part in place_images(as_text(row.get(_TRACE), _TRACE)):
        response += map(Thought, _LABEL.split(part)) if isinstance(part, str) else [part]
    response += place_images(text_cell(row, "Final Answer"))
    return Trajectory((Turn("user", prompt), Turn("assistant", response)))


ZEBRA_COT = RowFormat(
    (("Question", _TRACE, "Final Answer"),), convert, {}, trims=True, guarded=False
)
