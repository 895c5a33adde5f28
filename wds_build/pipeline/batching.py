"""Drafting several rows side by side, so that one call of the tokenizer serves them all."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wds_build.pipeline.draft import Draft
from wds_load.layout.runs import Encoded, Runs, Tokenising
from wds_load.layout.vocabulary import Vocabulary

# A tokenizer holds some 400 bytes for each character that it is given.
_MAX_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class Failure:
    """What a row raised. It keeps the row's place, so that the first bad row is the one named."""

    error: BaseException


def draft_together(rows: Sequence[Tokenising[Any]], vocabulary: Vocabulary) -> list[Any]:
    """The results of the first rows, up to one that fails or has images.

    Images are slow and large, so the rows after such a one are left to be taken one at a time.
    """
    results: list[Any] = []
    waiting: deque[tuple[int, Runs]] = deque()

    def advance(place: int, tokens: list[Encoded] | None) -> None:
        try:
            waiting.append((place, rows[place].send(tokens)))  # type: ignore[arg-type]
        except StopIteration as end:
            results[place] = end.value
        except BaseException as error:
            results[place] = Failure(error)

    def tokenise() -> None:
        while waiting:
            places, wanted = zip(*waiting, strict=True)
            waiting.clear()
            for place, tokens in zip(places, vocabulary.encode_many(wanted), strict=True):
                advance(place, tokens)

    characters = 0
    for place in range(len(rows)):
        results.append(None)
        advance(place, None)
        if (made := results[place]) is None:
            characters += sum(map(len, waiting[-1][1].texts))
        elif isinstance(made, Failure) or (isinstance(made, Draft) and made.pictures):
            break
        if characters > _MAX_CHARACTERS:
            tokenise()
            characters = 0
    tokenise()
    return results
