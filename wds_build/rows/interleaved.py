"""Interleaved documents, as OBELICS and MINT-1T have them: parallel lists of texts and images."""

from wds_build.readers.cells import as_text, is_empty
from wds_build.rows.columns import Columns, names_media
from wds_build.rows.row_format import RowContext, RowFormat
from wds_build.rows.tracking import listed, parsed
from wds_build.trajectory import BadRow, Image, Trajectory
from wds_load.layout.turns import Turn


def is_interleaved(row: Columns) -> bool:
    """Whether `texts` lists plain texts, where Cauldron's lists exchanges."""
    texts = parsed(row.peek("texts"))
    if not (isinstance(texts, list) and texts and "images" in row):
        return False
    return None in texts or not all(isinstance(parsed(text), dict | list) for text in texts)


def interleaved(row: Columns, context: RowContext) -> Trajectory:
    texts, images = (listed(parsed(row.get(name))) for name in ("texts", "images"))
    if images and len(texts) != len(images):
        raise BadRow(
            f"texts has {len(texts)} items and images {len(images)}: in an interleaved document "
            "each list has a null wherever the other has a value"
        )
    parts: list[str | Image] = []
    for place, cell in enumerate(texts):
        text, image = as_text(cell, f"texts[{place}]"), images[place] if images else None
        if text and not is_empty(image):
            raise BadRow(f"texts and images both have a value at {place}, so they have no order")
        if not is_empty(image):
            parts.append(context.media.image(image, f"images[{place}]"))
        elif text:
            last = parts[-1] if parts else None
            run_together = isinstance(last, str) and not (last[-1].isspace() or text[0].isspace())
            parts.append(f"\n{text}" if run_together else text)
    role = "assistant" if context.generate_images else "user"
    return Trajectory([Turn(role, parts)], kind="document")


INTERLEAVED = RowFormat((("texts", "images"),), interleaved, {}, names_media)
