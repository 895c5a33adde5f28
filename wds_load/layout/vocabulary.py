"""A tokenizer in which users' text stays text.

`split_special_tokens` is not enough: Qwen's `<think>` is an added token that is not special. So
text goes through a copy of the tokenizer with no added tokens, and control ids go in by number.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from tokenizers import AddedToken, Encoding, Tokenizer, decoders, models

from wds_load.errors import DatasetError
from wds_load.format.lazy import cached_property
from wds_load.layout.settings import CONTROL_TOKENS
from wds_load.layout.words import Encoded, WordCache, has_short_words, tokenises_by_word

BUILTIN_PAD = "<|endoftext|>"
#: The characters of a long text that the tokenizer is given at once. It holds 400 bytes for each.
WINDOW = 1 << 17
OVERLAP = 1 << 11
# A batch releases the GIL, but wakes a thread pool that fewer characters do not repay.
_WORTH_THREADS = 2000
# Stands before a text that does not open its sequence, so that the text is tokenised as it would be
# after a control token: SentencePiece tokenizers put a space before the start of a string.
_BREAK = "\ufdd0break\ufdd1"
# Gemma's vocabulary adds its runs of spaces, and HTML's tags.
_WORDLIKE = re.compile(r"▁+|</?(?!think>)[a-z][a-z0-9]*>")


class EncodeRequest(NamedTuple):
    """The texts of one sequence, which lie between its control tokens. Each is tokenised alone."""

    texts: Sequence[str]
    #: Whether the first text opens the sequence.
    at_start: bool
    #: Whether the tokens' offsets are needed. Finding them takes a fifth of the time.
    with_offsets: bool = True


class Vocabulary:
    """Made from the text of a `tokenizer.json`. Safe to share between threads."""

    def __init__(self, definition: str, *, pad_id: int, eos_id: int) -> None:
        self.definition = definition
        self.pad_id = pad_id
        self.eos_id = eos_id
        with _reading():
            config = msgspec.json.decode(definition)
            added, words = config["added_tokens"], config["model"]["vocab"]
            highest = max(words.values(), default=-1) if isinstance(words, dict) else len(words) - 1
            self.size: int = max([highest, *(token["id"] for token in added)]) + 1

            ordinary = [token for token in added if _is_ordinary(token, words)]
            ordinary_texts = {token["content"] for token in ordinary}
            control = [token for token in added if token["content"] not in ordinary_texts]
            #: The ids of the control tokens: the added tokens that users' text must not yield.
            self.added: dict[str, int] = {token["content"]: token["id"] for token in control}
            #: The control ids that swallow the white space on their left, and on their right.
            self.lstrip_ids: set[int] = {token["id"] for token in control if token["lstrip"]}
            self.rstrip_ids: set[int] = {token["id"] for token in control if token["rstrip"]}

            config.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
            self._plain = Tokenizer.from_buffer(msgspec.json.encode(config))
            self._plain.add_tokens(
                [AddedToken(token["content"], normalized=token["normalized"]) for token in ordinary]
            )
            self._words = WordCache() if tokenises_by_word(config) else None
        self._plain.add_tokens([AddedToken(_BREAK, normalized=False)])
        plain_id = self._plain.token_to_id
        # Adding tokens again may have given them other ids.
        self._true_ids = {plain_id(token["content"]): token["id"] for token in ordinary}
        unknown = config["model"].get("unk_token")
        self._reserved = {plain_id(token) for token in (*self.added, _BREAK) if token != unknown}
        self._reserved.discard(config["model"].get("unk_id"))
        self._any_control = any_of(self.added)

    def __reduce__(self) -> tuple[object, ...]:
        return partial(Vocabulary, pad_id=self.pad_id, eos_id=self.eos_id), (self.definition,)

    @property
    def control_ids(self) -> dict[str, int]:
        """The ids of those of ChatML's and Qwen's tokens that it has."""
        return {token: self.added[token] for token in CONTROL_TOKENS if token in self.added}

    def require(self, tokens: Iterable[str]) -> None:
        """Refuse a tokenizer that lacks any of those control tokens."""
        if missing := [token for token in tokens if token not in self.added]:
            raise DatasetError(
                f"the tokenizer lacks the control tokens {' '.join(missing)}: choose another "
                "model, name its own with --template, --image-start, --image-end and "
                "--image-placeholder, or build with --add-control-tokens and resize the model's "
                "embeddings"
            )

    def control_tokens_in(self, text: str) -> set[str]:
        return set(self._any_control.findall(text))

    def split_markup(self, text: str) -> list[str | int]:
        """A template's text in pieces, with an id for each control token that it spells."""
        # Emu3 has 33,000 added tokens to search for, and one of them after each row of codes.
        if text in self.added:
            return [self.added[text]]
        return self._split(text, self._any_control)

    def split_text(self, text: str, allowed: Sequence[str]) -> list[str | int]:
        """A user's text in pieces, with an id only for the `allowed` tokens that it spells."""
        if allowed:
            return self._split(text, any_of(allowed))
        return [text] if text else []

    def encode_batch(
        self, requests: Sequence[EncodeRequest], threads: bool = True
    ) -> list[list[Encoded]]:
        """For each request, its texts' tokens, from one call of the tokenizer.

        A text that recurs, as a template's do, is tokenised once. `threads` lets the tokenizer use
        its thread pool, after which it warns in any process that is forked.
        """
        # A text's key is what the tokenizer is given before it, and the text.
        keys = []
        for texts, at_start, _ in requests:
            own = [(_BREAK, text) for text in texts]
            if at_start and own:
                own[0] = "", texts[0]
            keys.append(own)
        distinct = list({key: None for own in keys for key in own})

        def tokenise_words(words: list[str]) -> list[Encoded]:
            return self._tokenise([("", word) for word in words], threads, with_offsets=True)

        texts = [text for _, text in distinct]
        if self._words and has_short_words(texts):
            found = self._words.encode(texts, tokenise_words)
        else:
            found = self._tokenise(distinct, threads, any(each.with_offsets for each in requests))
        encoded = dict(zip(distinct, found, strict=True))
        return [[encoded[key] for key in own] for own in keys]

    def encode(self, text: str, at_start: bool = True) -> list[int]:
        """One text's ids, with no control token among them."""
        request = EncodeRequest([text], at_start, with_offsets=False)
        return self.encode_batch([request])[0][0].ids.tolist()

    def encode_in_windows(self, text: str, at_start: bool) -> Iterator[tuple[list[int], int]]:
        """The ids that a text gets as a whole, in bounded memory however long it is.

        Yields runs of ids, each with the number of characters that are used up by its end.

        The text goes in as windows that overlap. Near a window's edge its tokens may be wrong, so
        the next window takes over where the two agree on a stretch well inside both.
        """

        def encode(start: int, size: int) -> Encoded:
            request = EncodeRequest([text[start : start + size]], at_start and start == 0)
            return self.encode_batch([request])[0][0]

        start = 0
        size = WINDOW
        taken = 0  # The window's first tokens, which the window before has yielded.
        window = encode(start, size)
        while start + size < len(text):
            # Beginning at a token keeps the phase of a run of digits or of one letter.
            first, _ = window.tokens(size - OVERLAP, size)
            step = window.characters(first)[0] if taken < first < len(window.ids) else 0
            following = encode(start + step, WINDOW) if step else window
            seam = _find_seam(window, following, step, size) if step else None
            if seam is None:
                size *= 2
                window = encode(start, size)
                continue
            end, taken_next = seam
            yield window.ids[taken:end].tolist(), start + window.characters(end)[0]
            start += step
            size = WINDOW
            taken = taken_next
            window = following
        yield window.ids[taken:].tolist(), len(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._whole.decode(ids, skip_special_tokens=False))

    @cached_property
    def _whole(self) -> Tokenizer:
        """Only decoding needs it, and a large vocabulary takes most of a second to load."""
        with _reading():
            return Tokenizer.from_str(self.definition)

    def _split(self, text: str, tokens: re.Pattern[str]) -> list[str | int]:
        # `re.split` puts the matches at the odd places.
        pieces = enumerate(tokens.split(text))
        return [self.added[piece] if place % 2 else piece for place, piece in pieces if piece]

    def _tokenise(
        self, keys: list[tuple[str, str]], threads: bool, with_offsets: bool
    ) -> list[Encoded]:
        strings = [lead + text for lead, text in keys]
        if not threads or sum(map(len, strings)) < _WORTH_THREADS:
            encodings = [self._plain.encode(string) for string in strings]
        elif with_offsets:
            encodings = self._plain.encode_batch(strings)
        else:
            encodings = self._plain.encode_batch_fast(strings)
        with_keys = zip(keys, encodings, strict=True)
        return [self._without_lead(*key, encoding, with_offsets) for key, encoding in with_keys]

    def _without_lead(
        self, lead: str, text: str, encoding: Encoding, with_offsets: bool
    ) -> Encoded:
        """The tokens of `text`, from those of `lead + text`. The lead is `_BREAK` or nothing."""
        skip = 1 if lead else 0
        ids = encoding.ids[skip:]
        offsets = encoding.offsets[skip:] if with_offsets else []
        if not self._reserved.isdisjoint(ids):
            offsets = self._plain.encode(lead + text).offsets[skip:]
            ids, offsets = self._spell_out(lead + text, ids, offsets)
        if self._true_ids:
            ids = [self._true_ids.get(token, token) for token in ids]
        starts, ends = zip(*offsets, strict=True) if offsets else ((), ())
        return Encoded(array("i", ids), starts, ends, len(lead))

    def _spell_out(
        self, string: str, ids: list[int], offsets: list[tuple[int, int]]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokenise by character the control tokens that a Unigram model has found in plain text."""
        new_ids, new_offsets = [], []
        for token, (start, end) in zip(ids, offsets, strict=True):
            spelt = [token]
            if token in self._reserved:
                letters = self._plain.encode_batch([_BREAK + each for each in string[start:end]])
                spelt = [each for letter in letters for each in letter.ids[1:]]
            new_ids += spelt
            new_offsets += [(start, end)] * len(spelt)
        return new_ids, new_offsets


def builtin_vocabulary(more: Sequence[str] = ()) -> Vocabulary:
    """One id per UTF-8 byte, then padding, the control tokens and any `more`."""
    alphabet = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(alphabet, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens([BUILTIN_PAD, *CONTROL_TOKENS, *more])
    pad_id = len(alphabet)
    return Vocabulary(tokenizer.to_str(), pad_id=pad_id, eos_id=pad_id)


def tokenizer_identity(definition: str) -> str:
    """A hash of all that decides a text's ids. Libraries' versions write the rest differently."""
    with _reading():
        # Loading it and saving it again brings the older spellings up to date.
        config = json.loads(Tokenizer.from_str(definition).to_str())
    decisive = [config[name] for name in ("added_tokens", "normalizer", "pre_tokenizer")]
    # An empty prefix or suffix of a word is no prefix or suffix.
    decisive.append({key: value for key, value in config["model"].items() if value})
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of those texts, as its one group."""
    return _any_of(tuple(texts))


@lru_cache(64)
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _find_seam(window: Encoded, following: Encoded, step: int, size: int) -> tuple[int, int] | None:
    """The token at which to switch, in each window. `None` if they differ mid-overlap.

    `window` has `size` characters, and `following` starts `step` characters into it.
    """
    start = size - OVERLAP * 3 // 4
    end = size - OVERLAP // 4

    def tokens(encoded: Encoded, offset: int) -> tuple[int, list[tuple[int, int, int]]]:
        first, after = encoded.tokens(start - offset, end - offset)
        found = []
        for index in range(first, after):
            left, right = encoded.characters(index)
            found.append((encoded.ids[index], left + offset, right + offset))
        return first, found

    our_first, ours = tokens(window, 0)
    their_first, theirs = tokens(following, step)
    return (our_first, their_first) if ours and ours == theirs else None


def _is_ordinary(token: dict[str, Any], words: Any) -> bool:
    """Whether an added token is a piece of text like any other, and controls nothing."""
    text = token["content"]
    wordlike = not token["special"] and _WORDLIKE.fullmatch(text) and text in words
    return bool(text.isspace() or wordlike)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # `tokenizers` raises a plain `Exception`, or panics
        raise DatasetError(f"the tokenizer cannot be read: {error!r}") from None
