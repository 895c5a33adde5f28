"""Views of documents. They cut the stored ids, so nothing is tokenised again."""

from dataclasses import replace
from functools import partial

import numpy as np

from wds_load.format.index import Table
from wds_load.format.record import Laid, make_sample, origin_of
from wds_load.format.sample import Part, Sample
from wds_load.format.spans import Ints, Span
from wds_load.layout.sequence import lay_out
from wds_load.layout.settings import IMAGE_PAD
from wds_load.layout.turns import Markup, SizedTurn, Turn
from wds_load.order.pools import concatenated_ranges
from wds_load.views.view import Context, Draw, Examples, Mask, choose, of_kind
from wds_load.views.wordings import TEXT

# Marks where a document's ids go in a chat. Neither a setting nor a wording can give this token.
_HOLE = Markup(IMAGE_PAD)
_LEAST_ROOM = 4


class Windows:
    """Each window opens with the last token of the one before, since nothing predicts the first."""

    def serves(self, counts: Table, rows: Ints) -> Mask:
        return of_kind(counts, rows, "text") & (counts.column("tokens", rows) > 1)

    def examples(self, context: Context, rows: Ints) -> Examples:
        window, tokens = context.settings.window, context.catalog.counts.column("tokens", rows)
        records, places = _pieces(-(-(tokens - 1) // (window - 1)))
        starts = places * (window - 1)
        lengths = np.minimum(window, tokens[records] - starts)
        return Examples(rows[records], lengths, partial(_window, context, starts))


class ChatText:
    """Chats with no image as they are, and documents as a text that the assistant continues."""

    def serves(self, counts: Table, rows: Ints) -> Mask:
        chats: Mask = of_kind(counts, rows, "trajectory") & (counts.column("images", rows) == 0)
        return chats | (of_kind(counts, rows, "text") & (counts.column("tokens", rows) > 2))

    def examples(self, context: Context, rows: Ints) -> Examples:
        counts, window = context.catalog.counts, context.settings.window
        documents = of_kind(counts, rows, "text")
        frames = [_frame(context, wording) for wording in context.settings.wordings["chat_text"]]
        template = max(len(frame.input_ids) for frame in frames) - 2
        if documents.any() and window < template + _LEAST_ROOM:
            raise ValueError(
                f"chat_text's template and wording take {template} tokens, which leaves no room "
                f"in a window of {window}: raise window and token_budget"
            )
        # The chat has an end token of its own. Pieces are even, so that the last is no stub.
        tokens = counts.column("tokens", rows) - documents
        pieces = np.where(documents, -(-tokens // max(1, window - template)), 1)
        records, places = _pieces(pieces)
        starts, ends = ((places + i) * tokens[records] // pieces[records] for i in (0, 1))
        lengths = ends - starts + template * documents[records]
        return Examples(
            rows[records], lengths, partial(_continuation, context, frames, starts, ends)
        )


def _pieces(counts: Ints) -> tuple[Ints, Ints]:
    """For each piece of records that have that many, its record and its place in it."""
    records = np.repeat(np.arange(len(counts)), counts)
    return records, concatenated_ranges(np.zeros_like(counts), counts)


def _window(context: Context, starts: Ints, record: Sample, number: int, draw: Draw) -> Sample:
    if len(record) <= context.settings.window:
        return record
    ids = record.stored_ids[starts[number] :][: context.settings.window]
    text = Span(0, min(len(ids), len(record) - 1 - int(starts[number])))
    part = Part(0, "none", "text", text, context.vocabulary.decode(ids[: text.end].tolist()))
    return _sample(record, Laid(ids, 0, (Span(0, len(ids)),), parts=(part,)), "text")


def _frame(context: Context, wording: str) -> Laid:
    before, _, after = wording.partition(TEXT)
    turns: list[SizedTurn] = [Turn("user", [before, _HOLE, after]), Turn("assistant", [_HOLE])]
    return lay_out(turns, context.vocabulary, context.layout)


def _continuation(
    context: Context,
    frames: list[Laid],
    starts: Ints,
    ends: Ints,
    record: Sample,
    number: int,
    draw: Draw,
) -> Sample:
    if record.kind != "text":
        return record
    frame, vocabulary = choose(frames, draw.wording), context.vocabulary
    piece = record.stored_ids[starts[number] : ends[number]]
    given, reply = piece[: len(piece) // 2], piece[len(piece) // 2 :]
    around = frame.input_ids
    first, second = np.flatnonzero(around == vocabulary.added[IMAGE_PAD]).tolist()
    ids = np.concatenate(
        (around[:first], given, around[first + 1 : second], reply, around[second + 1 :])
    )
    shift, turn = len(given) - 1, int(bool(context.layout.system_prompt))
    asked, answer = Span(0, len(given)).moved(first), Span(0, len(reply)).moved(second + shift)
    parts = (
        *(part for part in frame.parts if part.span.start < first),
        Part(turn, "user", "text", asked, vocabulary.decode(given.tolist())),
        *(replace(p, span=p.span.moved(shift)) for p in frame.parts if p.span.start > first),
        Part(turn + 1, "assistant", "answer", answer, vocabulary.decode(reply.tolist())),
    )
    laid = Laid(ids, answer.start, (Span(answer.start, len(ids)),), parts=parts)
    return _sample(record, laid, "trajectory")


def _sample(record: Sample, laid: Laid, kind: str) -> Sample:
    pad_id, spec = record.record["pad_id"], record.code_spec
    return make_sample(origin_of(record), laid, pad_id=pad_id, code_spec=spec, kind=kind)
