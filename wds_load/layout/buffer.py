"""A token sequence under construction.

A `TokenBuffer` collects pieces: texts and control ids. It tokenises nothing, so that all the text
between two control tokens stays one segment, as it is for the tokenizer on the whole string. Each
write returns its pieces' numbers, which become token spans once the buffer is tokenised.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.format.spans import Span, merge_edges
from wds_load.layout.turns import changed
from wds_load.layout.vocabulary import EncodeRequest, Vocabulary
from wds_load.layout.words import Encoded

#: A piece's number in its buffer.
Ref = int


class TokenBuffer:
    """A sequence under construction: pieces of text and control ids, with or without loss.

    A `seamless` buffer gives the tokenizer's own ids for the whole string, and a token has loss if
    any of its characters has. Any other breaks its text where the loss switches on or off.
    """

    def __init__(
        self, vocabulary: Vocabulary, allow_tokens: Sequence[str], seamless: bool = False
    ) -> None:
        #: Each is a text or a control id.
        self.pieces: list[Any] = []
        #: All that was written with loss.
        self.with_loss: list[Ref] = []
        self._vocabulary = vocabulary
        self._allow_tokens = allow_tokens
        self._seamless = seamless
        self._swallows = seamless and bool(vocabulary.lstrip_ids or vocabulary.rstrip_ids)
        # The pieces of each segment: one control id, or texts that are tokenised as one.
        self._segments: list[slice] = []
        self._repeats: dict[Ref, int] = {}
        self._last_loss = False
        self._bos_pieces = 0
        # From `end_prompt`: the last segment as it was then, and the rest of the prompt.
        self._prompt: tuple[slice, Sequence[str | int]] | None = None
        # Once finished: each piece's start and end in the ids, and where its segment starts.
        self._edges: list[tuple[int, int, int]] = []

    def with_texts(self, texts: Mapping[Ref, str]) -> "TokenBuffer":
        """A copy with other texts in those pieces. Nothing more may be written to either."""
        pieces = self.pieces.copy()
        for ref, text in texts.items():
            pieces[ref] = text
        return changed(self, pieces=pieces)

    def bos(self, ids: Iterable[int]) -> None:
        """Write a BOS as a tokenizer adds it: before the string, and not as a part of it."""
        self._bos_pieces = len(self.write(ids, loss=False))

    def text(self, text: str, loss: bool) -> list[Ref]:
        """Write a user's text. Only the tokens of `--allow-token` become control tokens."""
        return self.write(self._vocabulary.split_text(text, self._allow_tokens), loss)

    def markup(self, text: str, loss: bool) -> list[Ref]:
        """Write the template's text. Any control token that it spells becomes that token."""
        return self.write(self._vocabulary.split_markup(text), loss) if text else []

    def repeat(self, token: str, count: int, loss: bool) -> Ref:
        """Write one control token `count` times, as for an image's positions."""
        self._vocabulary.require([token])
        (ref,) = self.write([self._vocabulary.added[token]], loss)
        self._repeats[ref] = count
        return ref

    def write(self, pieces: Iterable[str | int], loss: bool) -> list[Ref]:
        """Write texts and ids as they are. Returns a reference for each."""
        refs = []
        for piece in pieces:
            ref = start = len(self.pieces)
            continues_text = ref and isinstance(piece, str) and isinstance(self.pieces[-1], str)
            if continues_text and (self._seamless or loss == self._last_loss):
                start = self._segments.pop().start
            self._segments.append(slice(start, ref + 1))
            self.pieces.append(piece)
            self._last_loss = loss
            refs.append(ref)
        if loss:
            self.with_loss += refs
        return refs

    def end_prompt(self, rest: Sequence[str | int]) -> None:
        """Note that the generation prompt is what has been written, and then those pieces."""
        if self._segments:
            self._prompt = self._segments[-1], rest

    def request(self) -> EncodeRequest:
        """The texts to tokenise, once all is written."""
        pieces = self.pieces
        segments = [each for each in self._segments if isinstance(pieces[each.start], str)]
        at_start = bool(segments) and segments[0].start == self._bos_pieces
        if self._swallows:
            return EncodeRequest([self._text(segment)[0] for segment in segments], at_start)
        return EncodeRequest(["".join(pieces[segment]) for segment in segments], at_start)

    def finish(self, encoded: Sequence[Encoded]) -> NDArray[np.int32]:
        """The ids. `encoded` is the tokenizer's answer to `request`."""
        remaining = iter(encoded)
        ids = array("i")
        edges = self._edges = []
        for segment in self._segments:
            first = len(ids)
            pieces = self.pieces[segment]
            if isinstance(pieces[0], int):
                ids.fromlist(pieces * self._repeats.get(segment.start, 1))
                edges.append((first, len(ids), first))
                continue
            text = next(remaining)
            ids += text.ids
            position = -self._text(segment)[1] if self._swallows else 0
            for piece in pieces:
                start, end = text.tokens(position, position + len(piece))
                edges.append((first + start, first + end, first))
                position += len(piece)
        return np.frombuffer(ids, np.int32)

    def span_of(self, refs: Sequence[Ref]) -> Span:
        """Once finished: the tokens from the first of those pieces through the last."""
        return Span(self._edges[refs[0]][0], self._edges[refs[-1]][1])

    def covered_by(self, refs: Sequence[Ref]) -> tuple[Span, ...]:
        """Once finished: the tokens that hold any of those pieces, as the fewest spans."""
        return merge_edges([self._edges[ref][:2] for ref in refs])

    def prompt_end(self) -> tuple[int, list[int]] | None:
        """Once finished: from which token on a prompt may have other ids when alone, and those.

        Its last characters may have merged with the answer's first.
        """
        if self._prompt is None:
            return None
        segment, rest = self._prompt
        pieces = self.pieces[segment]
        _, end, first = self._edges[segment.stop - 1]
        if isinstance(pieces[0], int):
            return end - 1, _ids_of(self._vocabulary, (*pieces, *rest))
        text = "".join(pieces)
        is_merged = self._edges[segment.stop][0] < end
        if not (rest or is_merged or text[-1].isspace()):
            return None
        # The token before a text decides how its start is tokenised.
        before = [self.pieces[segment.start - 1]] if segment.start > self._bos_pieces else []
        return first - len(before), _ids_of(self._vocabulary, (*before, text, *rest))

    def _text(self, segment: slice) -> tuple[str, int]:
        """A segment's text, without the white space that the tokens beside it swallow.

        Also gives how many characters are gone from its start.
        """
        pieces, vocabulary = self.pieces, self._vocabulary
        text = "".join(pieces[segment])
        swallowed = 0
        if segment.start > self._bos_pieces and pieces[segment.start - 1] in vocabulary.rstrip_ids:
            swallowed = len(text) - len(text.lstrip())
        if segment.stop < len(pieces) and pieces[segment.stop] in vocabulary.lstrip_ids:
            text = text.rstrip()
        return text[swallowed:], swallowed


@lru_cache(8)
def _ids_of(vocabulary: Vocabulary, pieces: tuple[str | int, ...]) -> list[int]:
    """The ids of texts and control ids as one string. Most chats ask for the same."""
    buffer = TokenBuffer(vocabulary, (), seamless=True)
    buffer.write(pieces, loss=False)
    (encoded,) = vocabulary.encode_batch([buffer.request()], threads=False)
    return list(buffer.finish(encoded).tolist())
