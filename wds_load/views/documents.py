"""Views of documents. They cut the stored ids, so nothing is tokenised again."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from wds_load.errors import UsageError
from wds_load.format.index import Table
from wds_load.format.record import TokenSequence, with_sequence
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints, Span
from wds_load.layout.assemble import assemble
from wds_load.layout.excerpt import excerpt
from wds_load.layout.turns import Chat, SizedTurn, Tokens, Turn
from wds_load.sampling.pools import concatenated_ranges
from wds_load.views.lengths import between
from wds_load.views.view import Context, Draw, Examples, Mask, choose, of_kind, one_by_one
from wds_load.views.wordings import TEXT, Wording, sides

_LEAST_ROOM = 4


class Windows:
    """The `text` view. Windows overlap by one token, since nothing predicts a window's first.

    The order is planned from the index, which knows only a document's longest image. So windows
    are shorter by that much, and a cut that would fall in an image moves back to its start.
    """

    def serves(self, counts: Table, rows: Ints) -> Mask:
        return of_kind(counts, rows, "text", "document") & (counts.column("tokens", rows) > 1)

    def examples(self, context: Context, rows: Ints) -> Examples:
        window, counts = context.settings.window, context.catalog.counts
        tokens = counts.column("tokens", rows)
        longest = np.where(tokens > window, counts.column("caption_tokens", rows), 0)
        if (needed := 2 * int(longest.max()) + 2) > window:
            raise UsageError(
                f"a document has an image of {longest.max()} tokens, for which the text view needs "
                f"a window of {needed}: raise window and token_budget, or build with a lower "
                "--max-long-edge"
            )
        strides = window - 1 - longest
        records, places = _pieces(-(-(tokens - 1) // strides))
        starts = places * strides[records]
        lengths = np.minimum(window, tokens[records] - np.maximum(0, starts - longest[records]))
        ends = starts + strides[records] + 1
        make = partial(one_by_one, partial(_window, context, starts, ends))
        return Examples(rows[records], lengths, make)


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
            raise UsageError(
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
        make = partial(one_by_one, partial(_continuation, context, starts, ends))
        return Examples(rows[records], lengths, make)


def _pieces(counts: Ints) -> tuple[Ints, Ints]:
    """For each piece of records that have that many, its record and its place in it."""
    records = np.repeat(np.arange(len(counts)), counts)
    return records, concatenated_ranges(np.zeros_like(counts), counts)


def _window(
    context: Context, starts: Ints, ends: Ints, record: Sample, number: int, draw: Draw
) -> Sample:
    if len(record) <= context.settings.window:
        return record
    start, end = int(starts[number]), min(int(ends[number]), len(record))
    for first, last in record.details.get("extents", ()):
        # The window after opens with the last token of this one, which must be no image's.
        start = first if first <= start < last else start
        end = first if first < end <= last and end < len(record) else end
    return excerpt(record, Span(start, end), context.vocabulary)


def _chat(context: Context, wording: Wording, given: Tokens, reply: Tokens) -> TokenSequence:
    asked, around = sides(wording, "chat_text")
    before, _, after = asked.partition(TEXT)
    reply = between(around, reply, context.layout)
    turns: list[SizedTurn] = [Turn("user", [before, given, after]), Turn("assistant", [reply])]
    return assemble(Chat(turns), context.layout)


def _frame_tokens(context: Context) -> Iterator[int]:
    """For each wording, the tokens that its chat adds to the document's own."""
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
    return with_sequence(record, _chat(context, wording, given, reply))
