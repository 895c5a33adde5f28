"""The views by the names that a mixture's keys give them, and that of a key which names none.

That one gives samples as they are stored, but for guidance dropout. Dropout lays a chat out anew,
as an unconditional prompt is written at inference. It only removes, so the stored length is the
example's bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from wds_load.errors import UsageError
from wds_load.format.record import with_sequence
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.format.tables import Table
from wds_load.index.catalog import Catalog
from wds_load.layout.assemble import assemble
from wds_load.layout.codes import inline_codes
from wds_load.layout.cutting import truncate
from wds_load.layout.disassemble import disassemble
from wds_load.layout.turns import (
    Clip,
    Masked,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    Tokens,
    ToolCall,
    joined_texts,
    text_of,
)
from wds_load.views.documents import ChatTextView, TextView
from wds_load.views.media import MEDIA_TASKS, MediaView
from wds_load.views.view import (
    ExampleRequest,
    Examples,
    Mask,
    View,
    ViewContext,
    of_kind,
    unchanged,
    with_images,
)

VIEWS: dict[str, View] = {
    "text": TextView(),
    **{task.name: MediaView((task.name,)) for task in MEDIA_TASKS},
    **{f"chat_{task.name}": MediaView((task.name,), worded=True) for task in MEDIA_TASKS},
    "chat_text": ChatTextView(),
    "chat_mm": MediaView(tuple(task.name for task in MEDIA_TASKS), worded=True),
}
_KINDS_WITH_DROPOUT = ("trajectory", "edit")


def available_views(catalog: Catalog, rows: Ints) -> list[str]:
    """The names of the views that can make an example of any of those rows."""
    return [name for name, view in VIEWS.items() if view.serves(catalog.counts, rows).any()]


@dataclass(frozen=True)
class StoredView:
    """A source's samples as they are, less those with no loss, such as media with no caption."""

    with_prompts: bool = False

    def serves(self, counts: Table, rows: Ints) -> Mask:
        targets = counts.column("text_targets", rows) + counts.column("visual_targets", rows)
        kinds = ["prompt"] if self.with_prompts else []
        return np.asarray((targets > 0) | of_kind(counts, rows, *kinds))

    def examples(self, context: ViewContext, rows: Ints) -> Examples:
        settings, counts, key = context.settings, context.catalog.counts, context.key
        has_dropout = settings.text_dropout.get(key) or settings.image_dropout.get(key)
        if not has_dropout or not counts.column("visual_targets", rows).any():
            return Examples(rows, None, unchanged)
        if of_kind(counts, rows, "pair").any():
            raise UsageError(
                f"{key} has preference pairs, which take no guidance dropout: give text_dropout "
                "and image_dropout as keys to rates, without that key"
            )
        context.layout  # noqa: B018 (to refuse datasets of different layouts now)
        return Examples(rows, counts.column("tokens", rows), partial(_make, context))


def _make(context: ViewContext, requests: Sequence[ExampleRequest]) -> list[Sample]:
    samples = []
    for record, _, draw in requests:
        loses_text, loses_images = context.drops(record, draw)
        generated = [image.generated for image in record.images]
        loses_images = loses_images and not all(generated)
        if record.kind in _KINDS_WITH_DROPOUT and any(generated) and (loses_text or loses_images):
            record = _without_conditions(context, record, loses_text, loses_images)
        samples.append(record)
    return samples


def _without_conditions(
    context: ViewContext, record: Sample, loses_text: bool, loses_images: bool
) -> Sample:
    layout = context.layout
    chat = disassemble(record, layout.settings.system_prompt, with_ids=True)
    turns = _answered([_turn_without(turn, loses_text, loses_images) for turn in chat.turns])
    if not chat.separate_texts:
        turns = [replace(turn, parts=joined_texts(turn.parts)) for turn in turns]
    sequence = assemble(replace(chat, turns=turns), layout)

    # A sample that its build cut short gets no end token, which would teach a stop.
    end = sequence.image_extents[-1].end if record.truncated_tokens else len(record)
    cut = truncate(sequence, min(end, len(record)), layout.vocabulary)
    if cut is None:
        return record
    kept = [n for n, image in enumerate(record.images) if image.generated or not loses_images]
    record = with_images(record, kept[: len(cut.images)])
    offset = layout.settings.code_offset
    return with_sequence(
        record, inline_codes(cut, record.record["codes"], record.code_spec, offset)
    )


def _answered(turns: Sequence[SizedTurn]) -> list[SizedTurn]:
    """The turns without answers that are now empty. The user's turns round one become one turn."""
    kept: list[SizedTurn] = []
    for turn in turns:
        if kept and kept[-1].role == turn.role == "user":
            kept[-1] = replace(turn, parts=[*kept[-1].parts, *turn.parts])
        elif turn.parts or turn.role != "assistant":
            kept.append(turn)
    while kept[-1].role != "assistant":
        kept.pop()
    return kept


def _turn_without(turn: SizedTurn, loses_text: bool, loses_images: bool) -> SizedTurn:
    """Thoughts and answers go with the prompt's text, since they would say the same.

    Whatever the assistant still says has no loss: the model could only make it up.
    """
    parts: list[SizedPart] = []
    for part in turn.parts:
        if isinstance(part, Slot | Clip):
            is_dropped = loses_images and not turn.trained
        else:
            is_text = isinstance(part, Tokens) or text_of(part) is not None
            is_dropped = loses_text and is_text and turn.role in ("user", "assistant")
        if not is_dropped:
            is_said = turn.trained and isinstance(part, str | Tokens | Thought | ToolCall)
            parts.append(Masked(part) if is_said else part)  # type: ignore[arg-type]
    draws = any(isinstance(part, Slot | Clip) for part in parts)
    return replace(turn, parts=parts, loss=turn.loss and (draws or turn.role != "assistant"))
