"""Views of documents. They cut the stored ids, so nothing is tokenised again."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from wds_load.format.index import Table
from wds_load.format.record import Laid, make_sample, origin_of
from wds_load.format.sample import Part, Sample
from wds_load.format.spans import Ints, Span
from wds_load.layout.assemble import assemble
from wds_load.layout.turns import Chat, SizedTurn, Tokens, Turn
from wds_load.order.pools import concatenated_ranges
from wds_load.views.view import Context, Draw, Examples, Mask, choose, of_kind
from wds_load.views.wordings import TEXT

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
        template = max(_frame_tokens(context)) if documents.any() else 0
        if documents.any() and window < template + _LEAST_ROOM:
            raise ValueError(
                f"chat_text's template and wording take {template} tokens, which leaves no room "
                f"in a window of {window}: raise window and token_budget"
            )
        # The chat has a BOS and an end token of its own. Pieces are even, so the last is no stub.
        edges = 1 + len(context.catalog.manifest.tokenizer.bos_ids)
        tokens = counts.column("tokens", rows) - documents * edges
        pieces = np.where(documents, -(-tokens // max(1, window - template)), 1)
        records, places = _pieces(pieces)
        starts, ends = ((places + i) * tokens[records] // pieces[records] for i in (0, 1))
        lengths = ends - starts + template * documents[records]
        return Examples(rows[records], lengths, partial(_continuation, context, starts, ends))


def _pieces(counts: Ints) -> tuple[Ints, Ints]:
    """For each piece of records that have that many, its record and its place in it."""
    records = np.repeat(np.arange(len(counts)), counts)
    return records, concatenated_ranges(np.zeros_like(counts), counts)


def _window(context: Context, starts: Ints, record: Sample, number: int, draw: Draw) -> Sample:
    if len(record) <= context.settings.window:
        return record
    start = int(starts[number])
    ids = record.stored_ids[start:][: context.settings.window]
    # The BOS is no part of the text, and has no loss.
    first = max(0, record.prefix_length - start)
    text = Span(first, min(len(ids), len(record) - 1 - start))
    words = context.vocabulary.decode(ids[first : text.end].tolist())
    laid = Laid(ids, first, (Span(first, len(ids)),), parts=(Part(0, "none", "text", text, words),))
    return _sample(record, laid, "text")


def _chat(context: Context, wording: str, given: Tokens, reply: Tokens) -> Laid:
    before, _, after = wording.partition(TEXT)
    turns: list[SizedTurn] = [Turn("user", [before, given, after]), Turn("assistant", [reply])]
    return assemble(Chat(turns), context.layout)


def _frame_tokens(context: Context) -> Iterator[int]:
    """For each wording, what its chat takes beside the document's own tokens."""
    one = Tokens([0], "")
    for wording in context.settings.wordings["chat_text"]:
        yield len(_chat(context, wording, one, one).input_ids) - 2


def _continuation(
    context: Context, starts: Ints, ends: Ints, record: Sample, number: int, draw: Draw
) -> Sample:
    if record.kind != "text":
        return record
    piece = record.stored_ids[record.prefix_length :][starts[number] : ends[number]].tolist()
    halves = piece[: len(piece) // 2], piece[len(piece) // 2 :]
    given, reply = (Tokens(ids, context.vocabulary.decode(ids)) for ids in halves)
    wording = choose(context.settings.wordings["chat_text"], draw.wording)
    return _sample(record, _chat(context, wording, given, reply), "trajectory")


def _sample(record: Sample, laid: Laid, kind: str) -> Sample:
    pad_id, spec = record.record["pad_id"], record.code_spec
    return make_sample(origin_of(record), laid, pad_id=pad_id, code_spec=spec, kind=kind)
