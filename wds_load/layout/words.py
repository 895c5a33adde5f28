"""Tokenising each word once, where the tokenizer's definition proves that this changes nothing.

Byte-level tokenizers such as GPT-2's, Llama 3's and Qwen's first split a text by a regular
expression, and then tokenise each piece alone. If no piece can run from a visible character into a
space, a text's tokens are those of its words, one after another. Looking those up takes less than
half of the tokenizer's time, on prose.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, compress, count, pairwise
from operator import not_
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# The cache is emptied once its words have this many characters. It then takes about 20 MB.
_MAX_CHARACTERS = 1 << 20
# Only a space that follows a visible character parts two words. It belongs to the second.
_BETWEEN_WORDS = re.compile(r" (?<=\S )")
# A word's key is the word without that space. A text's first has none, and gets what no word holds.
_FIRST = "^ "
_SHORT_WORD = 20
_ROW_BYTES = 12
_WORD_END = -1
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
    """One text's tokens. It may serve many rows, so its ids must not be changed."""

    ids: "array[int]"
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
        # By key, an int32 row for each token: its id, and its start and end in the word. A last
        # row has `_WORD_END` and, in its last column, the word's length.
        self._rows: dict[str, bytes] = {}
        self._characters = 0

    def encode(
        self, texts: Sequence[str], tokenise: Callable[[list[str]], list[Encoded]]
    ) -> list[Encoded]:
        """The texts' tokens. `tokenise` is called once, for the words that are new."""
        by_text = [_BETWEEN_WORDS.split(text) for text in texts]
        for keys in by_text:
            keys[0] = _FIRST + keys[0]
        rows = self._look_up(list(chain.from_iterable(by_text)), tokenise)

        ids, starts, ends = np.frombuffer(b"".join(rows), np.int32).reshape(-1, 3).T
        is_word_end = ids == _WORD_END
        tokens = np.flatnonzero(~is_word_end)
        # From here on, positions count through all the texts.
        word_starts = (ends * is_word_end).cumsum()[tokens]
        all_ids = array("i", ids[tokens].tobytes())
        all_starts = (starts[tokens] + word_starts).data
        all_ends = (ends[tokens] + word_starts).data

        words_so_far = np.cumsum([len(keys) for keys in by_text], dtype=np.int64)
        rows_so_far = np.flatnonzero(is_word_end)[words_so_far - 1] + 1
        edges = [0, *(rows_so_far - words_so_far).tolist()]
        shifts = accumulate(map(len, texts), initial=0)
        return [
            Encoded(all_ids[first:end], all_starts[first:end], all_ends[first:end], shift)
            for (first, end), shift in zip(pairwise(edges), shifts, strict=False)
        ]

    def _look_up(
        self, keys: list[str], tokenise: Callable[[list[str]], list[Encoded]]
    ) -> list[bytes]:
        if self._characters > _MAX_CHARACTERS:
            # A new dict, since another thread may be reading the old one.
            self._rows = {}
            self._characters = 0
        known = self._rows
        rows: list[Any] = list(map(known.get, keys))
        if places := list(compress(count(), map(not_, rows))):
            new = {keys[place] for place in places}
            known.update(_rows_of(new, tokenise))
            self._characters += sum(map(len, new))
            for place in places:
                rows[place] = known[keys[place]]
        return rows


def _rows_of(
    keys: set[str], tokenise: Callable[[list[str]], list[Encoded]]
) -> Iterator[tuple[str, bytes]]:
    """Each key with its word's rows. Most are tokenised many to a string, which is faster."""
    inner = [key for key in keys if key[-1:].strip() and not key.startswith(_FIRST)]
    outer = list(keys.difference(inner))
    words = [key[len(_FIRST) :] if key.startswith(_FIRST) else f" {key}" for key in inner + outer]
    firsts = [*range(0, len(inner), _WORDS_A_STRING), *range(len(inner), len(words) + 1)]
    strings = ["".join(words[first:end]) for first, end in pairwise(firsts)]
    ids = array("i")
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
    word_starts = _starts_of(words)
    edges = np.append(np.searchsorted(table[1], word_starts), len(ids))
    table[1:] -= np.repeat(word_starts, np.diff(edges))
    word_ends = np.full((3, len(words)), _WORD_END)
    word_ends[2] = list(map(len, words))
    data = np.insert(table, edges[1:], word_ends, axis=1).T.tobytes()
    byte_edges = (edges + np.arange(len(edges))) * _ROW_BYTES
    rows = [data[start:end] for start, end in pairwise(byte_edges.tolist())]
    return zip(inner + outer, rows, strict=True)


def _starts_of(texts: Sequence[str]) -> NDArray[np.int64]:
    """Where each text starts, if they are joined."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return np.asarray(lengths.cumsum() - lengths)
