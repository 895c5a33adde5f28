"""A tokenizer in which text stays text.

`split_special_tokens` is not enough: Qwen's `<think>` is an added token that is not special. So
text goes through a copy of the tokenizer with no added tokens, and control ids go in by number.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from tokenizers import AddedToken, Tokenizer, decoders, models

from wds_load.errors import DatasetError
from wds_load.format.lazy import cached_property
from wds_load.layout.runs import Encoded, Runs, Tokenising
from wds_load.layout.settings import CONTROL_TOKENS

T = TypeVar("T")

BUILTIN_PAD = "<|endoftext|>"
# Stands before a run that is not the first, so that it is tokenised as it would be after a control
# token: SentencePiece tokenizers put a space before the start of a string.
_BREAK = "\ufdd0break\ufdd1"
_STRIPS = ("lstrip", "rstrip")
# Gemma's vocabulary adds its runs of spaces, and HTML's tags.
_WORDLIKE = re.compile(r"▁+|</?(?!think>)[a-z][a-z0-9]*>")


class Vocabulary:
    """Made from a `tokenizer.json`. Safe to share between threads."""

    def __init__(self, definition: str, *, pad_id: int, eos_id: int) -> None:
        self.definition, self.pad_id, self.eos_id = definition, pad_id, eos_id
        with _reading():
            plain = json.loads(definition)
            added, words = plain["added_tokens"], plain["model"]["vocab"]
            highest = max(words.values(), default=-1) if isinstance(words, dict) else len(words) - 1
            self.size: int = max([highest, *(token["id"] for token in added)]) + 1
            ordinary = [token for token in added if _is_ordinary(token, words)]
            texts = {token["content"] for token in ordinary}
            control = [token for token in added if token["content"] not in texts]
            #: The added tokens that users' text must not yield.
            self.added: dict[str, int] = {token["content"]: token["id"] for token in control}
            #: Those that swallow the white space on their left, and on their right.
            self.strips = tuple({t["id"] for t in control if t[side]} for side in _STRIPS)
            plain.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
            self._plain = Tokenizer.from_str(json.dumps(plain))
            self._plain.add_tokens(
                [AddedToken(t["content"], normalized=t["normalized"]) for t in ordinary]
            )
        self._plain.add_tokens([AddedToken(_BREAK, normalized=False)])
        self._renumbered = {self._plain.token_to_id(t["content"]): t["id"] for t in ordinary}
        unknown = plain["model"].get("unk_token")
        self._reserved = {self._plain.token_to_id(t) for t in (*self.added, _BREAK) if t != unknown}
        self._reserved.discard(plain["model"].get("unk_id"))
        self._any_added = any_of(self.added)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.definition, self.pad_id, self.eos_id)

    @cached_property
    def _whole(self) -> Tokenizer:
        """Only decoding needs it, and a large vocabulary takes most of a second to load."""
        with _reading():
            return Tokenizer.from_str(self.definition)

    @property
    def control_ids(self) -> dict[str, int]:
        return {token: self.added[token] for token in CONTROL_TOKENS if token in self.added}

    def require(self, tokens: Iterable[str]) -> None:
        if missing := [token for token in tokens if token not in self.added]:
            raise DatasetError(
                f"the tokenizer lacks the control tokens {' '.join(missing)}: choose another "
                "model, name its own with --template, --image-start, --image-end and "
                "--image-placeholder, or build with --add-control-tokens and resize the model's "
                "embeddings"
            )

    def split(self, text: str, tokens: Iterable[str]) -> list[str | int]:
        """The text, with each of those added tokens that it spells replaced by its id."""
        # Emu3 has 33,000 added tokens to search for, and one of them after each row of codes.
        if tokens is self.added and text in self.added:
            return [self.added[text]]
        if not (text and tokens):
            return [text] if text else []
        pieces = (self._any_added if tokens is self.added else any_of(tokens)).split(text)
        return [self.added[p] if i % 2 else p for i, p in enumerate(pieces) if p]

    def spelt_in(self, text: str) -> set[str]:
        """The control tokens that a text spells."""
        return {match[0] for match in self._any_added.finditer(text)}

    def encode(self, text: str) -> list[int]:
        """The bare ids of a text alone, with no control token among them."""
        return self.encode_batch([Runs([text], True, placed=False)])[0][0].ids

    def encode_runs(self, texts: Sequence[str], *, at_start: bool) -> list[Encoded]:
        """Tokenise each text alone. `at_start` says that the first one opens its sequence."""
        return self.encode_batch([Runs(texts, at_start)])[0]

    def encode_batch(self, wanted: Sequence[Runs], pooled: bool = True) -> list[list[Encoded]]:
        """A text that recurs, as a template's do, is tokenised once.

        `pooled` lets the tokenizer use its threads. It then warns in any process forked later.
        """
        keys = [
            [("" if at_start and not n else _BREAK, text) for n, text in enumerate(texts)]
            for texts, at_start, _ in wanted
        ]
        distinct = [*{key: None for own in keys for key in own}]
        encoded = self._encode(distinct, any(runs.placed for runs in wanted), pooled)
        found = dict(zip(distinct, encoded, strict=True))
        return [[found[key] for key in own] for own in keys]

    def encode_many(self, wanted: Sequence[Runs]) -> list[list[Encoded]]:
        return self.encode_batch(wanted)  # TEMP-ALIAS: use encode_batch

    # TEMP-ALIAS: use SampleBuilder.prepare
    def serve(self, work: Tokenising[T]) -> T:
        """Run a layout generator to its end, tokenising each of its requests at once."""
        try:
            wanted = next(work)
            while True:
                wanted = work.send(self.encode_batch([wanted])[0])
        except StopIteration as end:
            result: T = end.value
            return result

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._whole.decode(ids, skip_special_tokens=False))

    def _encode(
        self, texts: Sequence[tuple[str, str]], placed: bool, pooled: bool
    ) -> Iterator[Encoded]:
        """Tokenise pairs of a lead, which is `_BREAK` or nothing, and a text.

        The lead is dropped.
        """
        led = [lead + text for lead, text in texts]
        batch = self._plain.encode_batch if placed else self._plain.encode_batch_fast
        # A batch releases the GIL, but wakes a thread pool that short texts do not repay.
        pooled &= sum(map(len, led)) >= 2000
        encodings = batch(led) if pooled else [*map(self._plain.encode, led)]
        for (lead, text), encoding in zip(texts, encodings, strict=True):
            skip = bool(lead)
            run = Encoded(encoding.ids[skip:], encoding.offsets[skip:] if placed else [], len(lead))
            if not self._reserved.isdisjoint(run.ids):
                bounds = self._plain.encode(lead + text).offsets[skip:]
                run = self._spell_out(lead + text, Encoded(run.ids, bounds, run.lead))
            if self._renumbered:
                run = Encoded([self._renumbered.get(i, i) for i in run.ids], run.bounds, run.lead)
            yield run

    def _spell_out(self, led: str, run: Encoded) -> Encoded:
        """Tokenise by character the control tokens that a Unigram model has found in plain text."""
        ids, bounds = [], []
        for token, (start, end) in zip(run.ids, run.bounds, strict=True):
            spelt = [token]
            if token in self._reserved:
                letters = self._plain.encode_batch([_BREAK + c for c in led[start:end]])
                spelt = [i for letter in letters for i in letter.ids[1:]]
            ids += spelt
            bounds += [(start, end)] * len(spelt)
        return Encoded(ids, bounds, run.lead)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of those texts, as its one group."""
    return _any_of(tuple(texts))


@lru_cache(64)
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    ordered = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, ordered)) or '(?!)'})")


def tokenizer_identity(definition: str) -> str:
    """A hash of all that decides a text's ids. Libraries' versions write the rest differently."""
    with _reading():
        # Loading it and saving it again brings the older spellings up to date.
        parts = json.loads(Tokenizer.from_str(definition).to_str())
    decisive = [parts[name] for name in ("added_tokens", "normalizer", "pre_tokenizer")]
    # An empty prefix or suffix of a word is no prefix or suffix.
    decisive.append({key: value for key, value in parts["model"].items() if value})
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def builtin_vocabulary(more: Sequence[str] = ()) -> Vocabulary:
    """One id per UTF-8 byte, then padding, the control tokens and any `more`."""
    alphabet = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(alphabet, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens([BUILTIN_PAD, *CONTROL_TOKENS, *more])
    pad_id = len(alphabet)
    return Vocabulary(tokenizer.to_str(), pad_id=pad_id, eos_id=pad_id)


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


def _restore(definition: str, pad_id: int, eos_id: int) -> Vocabulary:
    return Vocabulary(definition, pad_id=pad_id, eos_id=eos_id)
