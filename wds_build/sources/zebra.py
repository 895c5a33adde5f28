"""Zebra-CoT: texts in which `<image_start>[column]<image_end>` places an image."""

import re

from wds_build.sources.cells import text_cell
from wds_build.sources.rows import Context, Row, RowFormat
from wds_build.trajectory import Image, Trajectory
from wds_load.layout.turns import Thought, Turn

_IMAGE = re.compile(r"<image_start>\[([^\[\]]{1,200})\]<image_end>")
_LABEL = re.compile(r"THOUGHT\s*\d+:\s*")


def convert(row: Row, context: Context) -> Trajectory:
    def place_images(text: str) -> list[str | Image]:
        pieces = enumerate(_IMAGE.split(text))
        return [context.image(row.get(piece), piece) if i % 2 else piece for i, piece in pieces]

    response: list[str | Thought | Image] = []
    for part in place_images(str(row.get("Text Reasoning Trace") or "")):
        response += map(Thought, _LABEL.split(part)) if isinstance(part, str) else [part]
    response += place_images(text_cell(row, "Final Answer"))
    prompt = place_images(text_cell(row, "Question"))
    return Trajectory((Turn("user", prompt), Turn("assistant", response)))


ZEBRA_COT = RowFormat(("Question", "Text Reasoning Trace", "Final Answer"), convert)
