"""What looks like a mistake in a row that can be built all the same."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from wds_build.media.codes import content_of
from wds_build.notices import Notice
from wds_build.rows.chat.placeholders import ANY_PLACEHOLDER
from wds_build.trajectory import MediaTurn, Still, Trajectory, first_trained
from wds_load.layout.turns import text_of

_PLACEHOLDER = Notice(
    "placeholders that place nothing",
    "one such as <image> stays text: give the row that image, or take the placeholder out",
)
_SAVED_AS_TEXT = Notice(
    "lists or chats saved as a string",
    "they are learnt with their brackets and quotes: save them as lists, not as their text",
)
_EQUAL_SIDES = Notice(
    "pairs whose chosen equals rejected", "they teach no preference: take those rows out"
)
# How a list of texts, of messages or of typed parts begins, in JSON or as Python prints it.
_LIST = re.compile(
    r"""\s*(\[\s*['"]|\[\s*\{\s*['"](role|from|content|value)['"]\s*:"""
    r"""|\[\s*\{\s*['"]type['"]\s*:\s*['"](text|image)|\{\s*'(role|from|content)':)"""
)


def doubts(trajectory: Trajectory) -> Iterator[Notice]:
    texts = [*texts_of(trajectory)]
    if any(ANY_PLACEHOLDER.search(text) for text in texts):
        yield _PLACEHOLDER
    lists = (_LIST.match(text) and text.rstrip().endswith(("]", "}")) for text in texts)
    objects = (text.startswith(("{'", '{"')) and text.endswith("}") for text in trajectory.captions)
    if any(lists) or any(objects):
        yield _SAVED_AS_TEXT
    if trajectory.rejected:
        fork = first_trained(trajectory.turns)
        if _said(trajectory.turns[fork:]) == _said(trajectory.rejected):
            yield _EQUAL_SIDES


def texts_of(trajectory: Trajectory) -> Iterator[str]:
    """The texts, thoughts and captions. A tool's result may hold anything, and is left out."""
    yield from trajectory.captions
    for turn in (*trajectory.turns, *trajectory.rejected):
        if turn.role != "tool":
            yield from (text for text in map(text_of, turn.parts) if text is not None)


def _said(turns: Sequence[MediaTurn]) -> list[Any]:
    """The turns in a form to compare: images by their content, since their names may differ."""
    return [
        (turn.role, [content_of(part) if isinstance(part, Still) else part for part in turn.parts])
        for turn in turns
    ]
