"""Tokenising each word once, where the tokenizer's definition proves that this changes nothing.

Byte-level tokenizers such as GPT-2's, Llama 3's and Qwen's first split a text by a regular
expression, and then tokenise each piece alone. If no piece can run from a visible character into a
space, a text's tokens are those of its words, one after another. Looking those up takes less than
half of the tokenizer's time, on prose.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# The cache is emptied once its words have this many characters. It then takes about 20 MB.
_MAX_CHARACTERS = 1 << 20
# A word ends only before a space that follows a visible character.
_WORD = re.compile(r"(?s).[^ ]*+(?:(?<=\s) [^ ]*+)*+")
_SHORT_WORD = 20
_ROW_BYTES = 12
_WORDS_A_STRING = 256

# These three describe tokenizers' expressions. In one, each alternative matches either white space
# alone, or a space at most as its first character. The last, `\s+`, leaves no space unmatched.
_CATEGORY = r"\\p\{[LMNPS][a-z]?\}"
_NO_SPACE = (
    rf"(?:{_CATEGORY}|\[(?:{_CATEGORY}|\\[rn]|/)+\]|\[\^\\s(?:{_CATEGORY})*\]|\(\?i:['a-z|]+\)"
    r"|['a-z])(?:[?*+]|\{1,3\})?"
)
_ENDS_AT_SPACES = re.compile(
    rf"(?:(?: \?|\[\^\\r\\n\\p\{{L\}}\\p\{{N\}}\]\?)?(?:{_NO_SPACE})+\|)+"
    r"(?:\\s\*\[\\r\\n\]\+?\|)?\\s\+\(\?!\\S\)\|\\s\+"
)


class Encoded(Struct, frozen=True, gc=False):
    """One text's tokens. It may serve many rows, so its lists must not be changed."""

    ids: list[int]
    #: Each token's first character, and the one after its last, in the string that was tokenised.
    starts: Sequence[int]
    ends: Sequence[int]
    #: What to add to a position in the text to get its position in that string.
    shift: int = 0

    def characters(self, token: int) -> tuple[int, int]:
        """The start and end of a token in the text."""
        return self.starts[token] - self.shift, self.ends[token] - self.shift

    def tokens(self, start: int, end: int) -> tuple[int, int]:
        """The start and end of the tokens that hold any of the characters `[start, end)`."""
        first = bisect_right(self.ends, start + self.shift)
        return first, max(first, bisect_left(self.starts, end + self.shift))


def tokenises_by_word(config: Mapping[str, Any]) -> bool:
    """Whether, under that `tokenizer.json`, a word's tokens never depend on the words round it."""
    if not all(step["type"] == "NFC" for step in _steps(config.get("normalizer"), "normalizers")):
        return False
    *steps, last = _steps(config.get("pre_tokenizer"), "pretokenizers") or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    splits = [step for step in steps if step["type"] != "Digits"]
    for step in splits:
        isolates = step["type"] == "Split" and step["behavior"] == "Isolated"
        if not (isolates and _ENDS_AT_SPACES.fullmatch(step["pattern"].get("Regex", ""))):
            return False
    # The last step's own expression is GPT-2's.
    return bool(splits or last.get("use_regex", True))


def has_short_words(texts: Sequence[str]) -> bool:
    """Whether they are worth looking up. In Chinese, a "word" is a sentence, and never recurs."""
    return sum(map(len, texts)) < _SHORT_WORD * sum(1 + text.count(" ") for text in texts)


def _steps(part: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    return list(part.get(key, [part])) if part else []


class WordCache:
    """The tokens of the words seen so far. Safe to share between threads."""

    def __init__(self) -> None:
        # By word, an int32 row for each token: its id, and its start and end in the word.
        self._rows: dict[str, bytes] = {}
        self._characters = 0

    def encode(
        self, texts: Sequence[str], tokenise: Callable[[list[str]], list[Encoded]]
    ) -> list[Encoded]:
        """The texts' tokens. `tokenise` is called once, for the words that are new."""
        by_text = [_WORD.findall(text) for text in texts]
        words = list(chain.from_iterable(by_text))
        rows = self._look_up(words, tokenise)

        table = np.frombuffer(b"".join(rows), np.int32).reshape(-1, 3)
        counts = np.fromiter(map(len, rows), np.int64, len(rows)) // _ROW_BYTES
        # From here on, positions count through all the texts.
        word_starts = np.repeat(_starts_of(words), counts)
        starts = (table[:, 1] + word_starts).data
        ends = (table[:, 2] + word_starts).data

        first_words = list(accumulate(map(len, by_text), initial=0))
        first_tokens = np.append(0, counts.cumsum())[first_words].tolist()
        shifts = accumulate(map(len, texts), initial=0)
        return [
            Encoded(table[first:end, 0].tolist(), starts[first:end], ends[first:end], shift)
            for (first, end), shift in zip(pairwise(first_tokens), shifts, strict=False)
        ]

    def _look_up(
        self, words: list[str], tokenise: Callable[[list[str]], list[Encoded]]
    ) -> list[bytes]:
        if self._characters > _MAX_CHARACTERS:
            # A new dict, since another thread may be reading the old one.
            self._rows = {}
            self._characters = 0
        known = self._rows
        if new := set(words).difference(known):
            known.update(_rows_of(new, tokenise))
            self._characters += sum(map(len, new))
        return list(map(known.__getitem__, words))


def _rows_of(
    words: set[str], tokenise: Callable[[list[str]], list[Encoded]]
) -> Iterator[tuple[str, bytes]]:
    """Each word with its rows. Most are tokenised many to a string, which is faster."""
    inner = [word for word in words if word[0] == " " and not word[-1].isspace()]
    outer = list(words.difference(inner))
    firsts = range(0, len(inner), _WORDS_A_STRING)
    strings = ["".join(inner[first : first + _WORDS_A_STRING]) for first in firsts] + outer
    ids: list[int] = []
    starts: list[int] = []
    ends: list[int] = []
    counts = []
    for encoded in tokenise(strings):
        ids += encoded.ids
        starts += encoded.starts
        ends += encoded.ends
        counts.append(len(encoded.ids))
    table = np.array([ids, starts, ends], np.int32)
    # Positions in a string become positions in all the strings, and then in a word.
    table[1:] += np.repeat(_starts_of(strings), counts)
    word_starts = _starts_of(inner + outer)
    edges = np.append(np.searchsorted(table[1], word_starts), len(ids))
    table[1:] -= np.repeat(word_starts, np.diff(edges))
    data = table.T.tobytes()
    rows = [data[start:end] for start, end in pairwise((edges * _ROW_BYTES).tolist())]
    return zip(inner + outer, rows, strict=True)


def _starts_of(texts: Sequence[str]) -> NDArray[np.int64]:
    """Where each text starts, if they are joined."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return np.asarray(lengths.cumsum() - lengths)
