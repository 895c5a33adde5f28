"""What a row that was converted gives a notice for, or is refused for after all.

A likely mistake gives a notice. So does an unused field, unless it would change what is learnt:
then the row is bad.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from wds_build.media.images import content_of
from wds_build.notices import Notice, unused_column
from wds_build.pipeline.splits import SPLIT_NAMES
from wds_build.readers.cells import FileRow, Row, as_list, excerpt
from wds_build.rows.chat.markers import ANY_MARKER
from wds_build.rows.chat.messages import MASK_KEYS, as_bool
from wds_build.rows.columns import is_media_column
from wds_build.rows.tracking import KeyPath
from wds_build.trajectory import (
    CHAT_KINDS,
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

# Likely mistakes

# How a list of texts, of messages or of typed parts begins, in JSON or as Python prints it.
_PRINTED_LIST = re.compile(
    r"""\s*(\[\s*['"]|\[\s*\{\s*['"](role|from|content|value)['"]\s*:"""
    r"""|\[\s*\{\s*['"]type['"]\s*:\s*['"](text|image)|\{\s*'(role|from|content)':)"""
)


def likely_mistakes(row: Row, trajectory: Trajectory, split_was_named: bool) -> Iterator[Notice]:
    """`split_was_named` is whether `--split` or the file's path names a split."""
    texts = list(_texts_of(trajectory))
    if any(map(ANY_MARKER.search, texts)):
        yield Notice(
            "placeholders that place nothing",
            "one such as <image> stays text: give the row that image, or take the placeholder out",
        )
    if any(map(_is_printed_list, texts)) or any(map(_is_printed_object, trajectory.captions)):
        yield Notice(
            "lists or chats saved as a string",
            "they are learnt with their brackets and quotes: save them as lists, not as their text",
        )
    if trajectory.rejected:
        chosen = trajectory.turns[first_trained(trajectory.turns) :]
        if _comparable(chosen) == _comparable(trajectory.rejected):
            remedy = "they teach no preference: take those rows out"
            yield Notice("pairs whose chosen equals rejected", remedy)
    if not split_was_named and _is_from_held_out_folder(row, trajectory):
        yield Notice(
            "rows from a held-out folder that are not held out",
            "only the data file's own path names a split: give each split a file or tar of its "
            "own, such as test.tar or test/metadata.csv, or accept this with --split train",
        )


def _texts_of(trajectory: Trajectory) -> Iterator[str]:
    """Its texts, thoughts and captions. A tool's result may hold anything, and is left out."""
    yield from trajectory.captions
    for turn in (*trajectory.turns, *trajectory.rejected):
        if turn.role != "tool":
            yield from filter(None, map(text_of, turn.parts))


def _is_printed_list(text: str) -> bool:
    return bool(_PRINTED_LIST.match(text)) and text.rstrip().endswith(("]", "}"))


def _is_printed_object(text: str) -> bool:
    return text.startswith(("{'", '{"')) and text.endswith("}")


def _comparable(turns: Sequence[MediaTurn]) -> list[Any]:
    """The turns with each image as its content, since equal images may have different names."""
    return [
        (turn.role, [content_of(part) if isinstance(part, Still) else part for part in turn.parts])
        for turn in turns
    ]


def _is_from_held_out_folder(row: Row, trajectory: Trajectory) -> bool:
    paths = [image.name for image, _ in images_of(trajectory.turns) if isinstance(image, Image)]
    if isinstance(row, FileRow):
        paths.append(row.origin)
    relative = (path.lower() for path in paths if not path.startswith("/") and "://" not in path)
    folders = (folder for path in relative for folder in path.split("/")[:-1])
    return any(SPLIT_NAMES.get(folder, "train") != "train" for folder in folders)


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
_GROUNDING_TAG = re.compile("<bbox>|<ref-object>")
_LOCATION = re.compile(r".*[_ ](paths?|files?|urls?)")


def refuse_if_needed(
    path: KeyPath, value: Any, row: Row, trajectory: Trajectory, format_was_named: bool
) -> None:
    """Raise `BadRow` if the sample would be wrong without the unused `value`."""

    def refuse(harm: str, kind: str) -> NoReturn:
        name = unused_column(".".join(path)).kind.removeprefix("unused column ")
        shown = "bytes" if isinstance(value, bytes) else excerpt(value)[:60]
        raise BadRow(f"{name} ({shown}) {harm}: --ignore {name} builds without it", kind)

    key = path[-1].lower()
    is_nested = len(path) > 1
    # `--format` accepts the loss of whole columns.
    accepted = format_was_named and not is_nested
    has_loss = trajectory.kind in ("trajectory", "pair")
    parts = (part for turn in trajectory.turns for part in turn.parts)

    if has_loss and _is_loss_mask(key, value, is_nested):
        harm = "is a mask that cannot be applied, so the wrong text may get loss"
        refuse(harm, RejectKind.LOSS_MASK)
    if not accepted and is_media_column(key) and _is_other_media(path, value, row, trajectory):
        refuse("is media that would be left out", "unused media")
    if _RANGE.fullmatch(key) and any(isinstance(part, Video) for part in parts):
        refuse("is a range of the video, and frames would come from all of it", "unused range")
    # `K` is the first letter that no column is read for.
    is_options = _OPTIONS.fullmatch(key) or (path == ("K",) and "J" in row)
    options_accepted = accepted and key in ("choices", "options")
    if is_options and not options_accepted and trajectory.kind in CHAT_KINDS:
        refuse("has options that would be left out of the question", RejectKind.ANSWER_OPTIONS)
    # ms-swift fills these tags from `objects`.
    if key == "objects" and any(map(_GROUNDING_TAG.search, _texts_of(trajectory))):
        refuse("would not be filled in for <bbox> and <ref-object>", "unused objects")
    # A pair's own label is not KTO's.
    if has_loss and (is_nested or trajectory.kind != "pair") and _is_false_kto_label(key, value):
        refuse("marks the response undesirable, and it would be trained on", RejectKind.NO_RESPONSE)


def _is_loss_mask(key: str, value: Any, is_nested: bool) -> bool:
    certainly_a_mask = _MASK.fullmatch(key) is not None
    if key not in MASK_KEYS:
        return certainly_a_mask or (is_nested and bool(_NESTED_MASK.fullmatch(key)))
    truth = as_bool(value)
    if truth is MASK_KEYS[key]:
        return False  # it only asks for loss, which many tools write on users' turns too
    # A row's own `weight` or `loss` is as often a score.
    may_be_a_score = truth is None and not isinstance(value, list)
    return certainly_a_mask or not may_be_a_score


def _is_other_media(path: KeyPath, value: Any, row: Row, trajectory: Trajectory) -> bool:
    """Rows often keep the name of a file beside its bytes, or the same cell in two columns."""
    if not isinstance(value, str | bytes | list | dict):
        return False
    if _LOCATION.fullmatch(path[-1].lower()) and any(images_of(trajectory.turns)):
        return False
    other_media = (row[name] for name in row if name != path[0] and is_media_column(name))
    return all(as_list(cell) != as_list(value) for cell in other_media)


def _is_false_kto_label(key: str, value: Any) -> bool:
    if key == "kto_tag":
        return as_bool(value) is False
    # A number or a `no` under `label` is more likely a class.
    return key == "label" and str(value).lower() == "false"
