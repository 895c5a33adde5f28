"""What becomes of a value that no format used: a notice, or a bad row if it changes the target."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from wds_build.notices import Notice, is_ignored, unused_column
from wds_build.readers.cells import Row, as_list, excerpt
from wds_build.rows.chat.masks import MASK_KEYS, truth
from wds_build.rows.columns import names_media
from wds_build.rows.doubts import texts_of
from wds_build.rows.tracking import KeyPath
from wds_build.trajectory import BadRow, Trajectory, Video, images_of

_MASK = re.compile(
    r"(.*_)?(loss_?(mask|weight|scale)s?|train(ing)?_details?|train_on_.*|is_masked)"
)
_NESTED_MASK = re.compile(r"mask|learn|(is|should|no)_(train|trainable|loss)|(has|with|use)_loss")
_RANGE = re.compile(
    r"((video|clip|segment)_?)?(start|end|begin)(_?(time|frame|sec|seconds|s|ms|timestamp))?"
    r"|(time|frame|clip)_?range|bound"
)
_OPTIONS = re.compile(r"(answer_)?(options|choices)|(option|choice|ending)_?(\d+|[a-z])")
_LOCATOR = re.compile(r".*[_ ](paths?|files?|urls?)")


@dataclass(frozen=True)
class Leftover:
    """An unused value, and its row. `accepted` is whether the user has named the row's format."""

    path: KeyPath
    value: Any
    row: Row
    made: Trajectory
    accepted: bool

    @property
    def key(self) -> str:
        return self.path[-1].lower()

    @property
    def nested(self) -> bool:
        return len(self.path) > 1

    @property
    def in_chat(self) -> bool:
        return self.made.kind in ("trajectory", "pair", "prompt")


def _is_mask(left: Leftover) -> bool:
    """Whether it is a loss mask.

    One that only asks for loss on a user's turn is a notice: many tools write it everywhere.
    """
    value = truth(left.value)
    if left.made.kind == "prompt" or not left.in_chat:
        return False
    if left.key in MASK_KEYS:
        # A row's own `weight` or `loss` is as often a score.
        plain = value is None and not isinstance(left.value, list)
        return value is not MASK_KEYS[left.key] and not (plain and not _MASK.fullmatch(left.key))
    return bool(_MASK.fullmatch(left.key) or (left.nested and _NESTED_MASK.fullmatch(left.key)))


def _is_media(left: Leftover) -> bool:
    if (left.accepted and not left.nested) or not names_media(left.key):
        return False
    # Rows often keep the name of the file beside its bytes, or the same cell in two columns.
    if _LOCATOR.fullmatch(left.key) and any(images_of(left.made.turns)):
        return False
    twins = (cell for name, cell in left.row.items() if name != left.path[0] and names_media(name))
    holds_file = isinstance(left.value, str | bytes | list | dict)
    return holds_file and all(as_list(cell) != as_list(left.value) for cell in twins)


def _is_range(left: Leftover) -> bool:
    parts = (part for turn in left.made.turns for part in turn.parts)
    return bool(_RANGE.fullmatch(left.key)) and any(isinstance(part, Video) for part in parts)


def _is_options(left: Leftover) -> bool:
    if left.accepted and not left.nested and left.key in ("choices", "options"):
        return False
    # `K` is the first letter that no column is read for.
    return left.in_chat and bool(
        _OPTIONS.fullmatch(left.key) or (left.path == ("K",) and "J" in left.row)
    )


def _fills_placeholders(left: Leftover) -> bool:
    """Whether it is the `objects` that fill `<bbox>` and `<ref-object>` in ms-swift's rows."""
    texts = texts_of(left.made) if left.key == "objects" else ()
    return any("<bbox>" in text or "<ref-object>" in text for text in texts)


def _is_undesirable(left: Leftover) -> bool:
    """Whether it is a false KTO label. A number or a `no` under `label` is more likely a class."""
    false = (
        truth(left.value) is False if left.key == "kto_tag" else str(left.value).lower() == "false"
    )
    kinds = ("trajectory", "pair") if left.nested else ("trajectory",)
    return false and left.key in ("label", "kto_tag") and left.made.kind in kinds


# Whether it changes the target, the bad row's kind, and what would go wrong.
_VITAL: tuple[tuple[Callable[[Leftover], bool], str, str], ...] = (
    (_is_mask, "loss mask", "is a mask that cannot be applied, so the wrong text may get loss"),
    (_is_media, "unused media", "is media that would be left out"),
    (_is_range, "unused range", "is a range of the video, and frames would come from all of it"),
    (_is_options, "answer options", "has options that would be left out of the question"),
    (_fills_placeholders, "unused objects", "would not be filled in for <bbox> and <ref-object>"),
    (_is_undesirable, "no response", "marks the response undesirable, and it would be trained on"),
)


def judge(left: Leftover, ignore: tuple[str, ...], guarded: bool) -> Iterator[Notice]:
    """The notice for an unused value, unless it is ignored. Raises `BadRow` for a vital one."""
    name = ".".join(left.path)
    notice = unused_column(name)
    if is_ignored(notice.kind, ignore):
        return
    for is_vital, kind, harm in _VITAL if guarded else ():
        if is_vital(left):
            shown = notice.kind.removeprefix("unused column ")
            value = "bytes" if isinstance(left.value, bytes) else excerpt(left.value)[:60]
            raise BadRow(f"{shown} ({value}) {harm}: --ignore {shown} builds without it", kind)
    yield notice
