"""Whether a row that was converted gives a notice, or is refused after all.

`review` alone decides, from two tables. `_WARNINGS` has the likely mistakes, which give a notice.
`_REFUSALS` has the unused fields that would change what is learnt, which make a bad row. Any other
unused field gives a notice.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wds_build.media.images import content_of
from wds_build.notices import Notice, is_ignored, unused_column
from wds_build.pipeline.splits import SPLIT_NAMES
from wds_build.readers.cells import FileRow, Row, as_list, excerpt
from wds_build.rows.chat.markers import ANY_MARKER
from wds_build.rows.chat.messages import MASK_KEYS, as_bool
from wds_build.rows.columns import RowFormat, is_media_column
from wds_build.rows.tracking import KeyPath
from wds_build.trajectory import (
    BadRow,
    Image,
    MediaTurn,
    RejectKind,
    Still,
    Trajectory,
    Video,
    first_trained,
    images_of,
)
from wds_load.layout.turns import text_of


@dataclass(frozen=True)
class ReviewSettings:
    """What `review` must know of a row's file and of the flags."""

    format: RowFormat
    #: Whether `--format` names the format, which accepts the loss of whole columns.
    format_was_named: bool
    #: Whether `--split` or the file's path names a split.
    split_was_named: bool
    ignore: tuple[str, ...]


class _Converted:
    """A row and its trajectory."""

    def __init__(self, row: Row, trajectory: Trajectory, settings: ReviewSettings) -> None:
        self.row = row
        self.trajectory = trajectory
        self.settings = settings
        self.is_chat = trajectory.kind in ("trajectory", "pair", "prompt")
        #: Its texts, thoughts and captions. A tool's result may hold anything, and is left out.
        self.texts = list(_texts_of(trajectory))


@dataclass(frozen=True)
class _Field:
    """A value that the format did not use."""

    path: KeyPath
    value: Any

    @property
    def key(self) -> str:
        return self.path[-1].lower()

    @property
    def is_nested(self) -> bool:
        return len(self.path) > 1


def review(
    row: Row,
    trajectory: Trajectory,
    unused: Iterable[tuple[KeyPath, Any]],
    settings: ReviewSettings,
) -> list[Notice]:
    """The row's notices, but for those that `--ignore` names. Raises `BadRow` to refuse it."""
    converted = _Converted(row, trajectory, settings)
    notices = [
        notice
        for applies, notice in _WARNINGS.items()
        if applies(converted) and not is_ignored(notice.kind, settings.ignore)
    ]
    for path, value in unused:
        notice = unused_column(".".join(path))
        if path[0] in settings.format.redundant or is_ignored(notice.kind, settings.ignore):
            continue
        if settings.format.refuses_unused:
            _refuse_if_needed(_Field(path, value), converted, notice)
        notices.append(notice)
    return notices


def _refuse_if_needed(field: _Field, converted: _Converted, notice: Notice) -> None:
    for applies, (kind, harm) in _REFUSALS.items():
        if applies(field, converted):
            name = notice.kind.removeprefix("unused column ")
            value = "bytes" if isinstance(field.value, bytes) else excerpt(field.value)[:60]
            raise BadRow(f"{name} ({value}) {harm}: --ignore {name} builds without it", kind)


def _texts_of(trajectory: Trajectory) -> Iterator[str]:
    yield from trajectory.captions
    for turn in (*trajectory.turns, *trajectory.rejected):
        if turn.role != "tool":
            yield from (text for text in map(text_of, turn.parts) if text is not None)


# Likely mistakes

# How a list of texts, of messages or of typed parts begins, in JSON or as Python prints it.
_PRINTED_LIST = re.compile(
    r"""\s*(\[\s*['"]|\[\s*\{\s*['"](role|from|content|value)['"]\s*:"""
    r"""|\[\s*\{\s*['"]type['"]\s*:\s*['"](text|image)|\{\s*'(role|from|content)':)"""
)


def _has_marker_left(converted: _Converted) -> bool:
    return any(map(ANY_MARKER.search, converted.texts))


def _has_printed_list(converted: _Converted) -> bool:
    for text in converted.texts:
        if _PRINTED_LIST.match(text) and text.rstrip().endswith(("]", "}")):
            return True
    captions = converted.trajectory.captions
    return any(text.startswith(("{'", '{"')) and text.endswith("}") for text in captions)


def _has_equal_sides(converted: _Converted) -> bool:
    trajectory = converted.trajectory
    if not trajectory.rejected:
        return False
    chosen = trajectory.turns[first_trained(trajectory.turns) :]
    return _comparable(chosen) == _comparable(trajectory.rejected)


def _comparable(turns: Sequence[MediaTurn]) -> list[Any]:
    """The turns with each image as its content, since equal images may have different names."""
    return [
        (turn.role, [content_of(part) if isinstance(part, Still) else part for part in turn.parts])
        for turn in turns
    ]


def _is_from_held_out_folder(converted: _Converted) -> bool:
    if converted.settings.split_was_named:
        return False
    images = images_of(converted.trajectory.turns)
    paths = [image.name for image, _ in images if isinstance(image, Image)]
    if isinstance(converted.row, FileRow):
        paths.append(converted.row.origin)
    relative = (path.lower() for path in paths if not path.startswith("/") and "://" not in path)
    folders = (folder for path in relative for folder in path.split("/")[:-1])
    return any(SPLIT_NAMES.get(folder, "train") != "train" for folder in folders)


_WARNINGS: dict[Callable[[_Converted], bool], Notice] = {
    _has_marker_left: Notice(
        "placeholders that place nothing",
        "one such as <image> stays text: give the row that image, or take the placeholder out",
    ),
    _has_printed_list: Notice(
        "lists or chats saved as a string",
        "they are learnt with their brackets and quotes: save them as lists, not as their text",
    ),
    _has_equal_sides: Notice(
        "pairs whose chosen equals rejected", "they teach no preference: take those rows out"
    ),
    _is_from_held_out_folder: Notice(
        "rows from a held-out folder that are not held out",
        "only the data file's own path names a split: give each split a file or tar of its own, "
        "such as test.tar or test/metadata.csv, or accept this with --split train",
    ),
}


# Unused fields that would change what is learnt

_MASK = re.compile(
    r"(.*_)?(loss_?(mask|weight|scale)s?|train(ing)?_details?|train_on_.*|is_masked)"
)
_NESTED_MASK = re.compile(r"mask|learn|(is|should|no)_(train|trainable|loss)|(has|with|use)_loss")
_RANGE = re.compile(
    r"((video|clip|segment)_?)?(start|end|begin)(_?(time|frame|sec|seconds|s|ms|timestamp))?"
    r"|(time|frame|clip)_?range|bound"
)
_OPTIONS = re.compile(r"(answer_)?(options|choices)|(option|choice|ending)_?(\d+|[a-z])")
_LOCATION = re.compile(r".*[_ ](paths?|files?|urls?)")


def _is_loss_mask(field: _Field, converted: _Converted) -> bool:
    if not converted.is_chat or converted.trajectory.kind == "prompt":
        return False
    certainly_a_mask = _MASK.fullmatch(field.key) is not None
    if field.key not in MASK_KEYS:
        return certainly_a_mask or (field.is_nested and bool(_NESTED_MASK.fullmatch(field.key)))
    value = as_bool(field.value)
    if value is MASK_KEYS[field.key]:
        return False  # it only asks for loss, which many tools write on users' turns too
    # A row's own `weight` or `loss` is as often a score.
    may_be_a_score = value is None and not isinstance(field.value, list)
    return certainly_a_mask or not may_be_a_score


def _is_media(field: _Field, converted: _Converted) -> bool:
    accepted = converted.settings.format_was_named and not field.is_nested
    if accepted or not is_media_column(field.key):
        return False
    if not isinstance(field.value, str | bytes | list | dict):
        return False
    # Rows often keep the name of the file beside its bytes, or the same cell in two columns.
    if _LOCATION.fullmatch(field.key) and any(images_of(converted.trajectory.turns)):
        return False
    row = converted.row
    other_media = (row[name] for name in row if name != field.path[0] and is_media_column(name))
    return all(as_list(cell) != as_list(field.value) for cell in other_media)


def _is_video_range(field: _Field, converted: _Converted) -> bool:
    parts = (part for turn in converted.trajectory.turns for part in turn.parts)
    return bool(_RANGE.fullmatch(field.key)) and any(isinstance(part, Video) for part in parts)


def _is_options(field: _Field, converted: _Converted) -> bool:
    accepted = converted.settings.format_was_named and not field.is_nested
    if not converted.is_chat or (accepted and field.key in ("choices", "options")):
        return False
    # `K` is the first letter that no column is read for.
    is_eleventh_option = field.path == ("K",) and "J" in converted.row
    return is_eleventh_option or bool(_OPTIONS.fullmatch(field.key))


def _is_grounding(field: _Field, converted: _Converted) -> bool:
    """Whether it is the `objects` that fill `<bbox>` and `<ref-object>` in ms-swift's rows."""
    if field.key != "objects":
        return False
    return any("<bbox>" in text or "<ref-object>" in text for text in converted.texts)


def _is_false_kto_label(field: _Field, converted: _Converted) -> bool:
    kinds = ("trajectory", "pair") if field.is_nested else ("trajectory",)
    if converted.trajectory.kind not in kinds:
        return False
    if field.key == "kto_tag":
        return as_bool(field.value) is False
    # A number or a `no` under `label` is more likely a class.
    return field.key == "label" and str(field.value).lower() == "false"


# For each test, the bad row's kind and what would go wrong.
_REFUSALS: dict[Callable[[_Field, _Converted], bool], tuple[str, str]] = {
    _is_loss_mask: (
        RejectKind.LOSS_MASK,
        "is a mask that cannot be applied, so the wrong text may get loss",
    ),
    _is_media: ("unused media", "is media that would be left out"),
    _is_video_range: (
        "unused range",
        "is a range of the video, and frames would come from all of it",
    ),
    _is_options: (RejectKind.ANSWER_OPTIONS, "has options that would be left out of the question"),
    _is_grounding: ("unused objects", "would not be filled in for <bbox> and <ref-object>"),
    _is_false_kto_label: (
        RejectKind.NO_RESPONSE,
        "marks the response undesirable, and it would be trained on",
    ),
}
