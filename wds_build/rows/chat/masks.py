"""Which turns and parts have loss, in any trainer's spelling."""

from collections.abc import Mapping, Sequence
from typing import Any

from wds_build.readers.cells import excerpt, is_empty
from wds_build.rows.tracking import first, listed, parsed, peek, put_back
from wds_build.trajectory import BadRow
from wds_load.layout.turns import Masked, Thought

#: Each key, and the value of it that means loss.
MASK_KEYS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "loss_scale"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
_DETAIL_KEYS = ("train_detail", "training_detail")
_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_KIND = "loss mask"


def truth(cell: Any) -> bool | None:
    """True or false as people save them, such as `0`, `"1.0"` or `"False"`. Else None."""
    if isinstance(cell, dict | list | None):
        return None
    text = str(cell).strip().lower()
    try:
        return {1.0: True, 0.0: False}.get(float(text))
    except ValueError:
        return _WORDS.get(text)


def has_loss(record: Mapping[str, Any], default: bool = True) -> bool:
    """Whether an assistant's message, or a part of it, has loss. One key that says no is enough."""
    said = []
    for key, means_loss in MASK_KEYS.items():
        if key in record and not is_empty(cell := record[key]):
            if (value := truth(cell)) is None:
                raise BadRow(f"a turn has the {key} {excerpt(cell)}: only 0 and 1 can be stored")
            said.append(value == means_loss)
    return all(said) if said else default


def confirm_no_loss(record: Mapping[str, Any]) -> None:
    """Use the mask keys of a turn that never has loss. One that asks for loss is left unused."""
    for key, means_loss in MASK_KEYS.items():
        if key in record and truth(record[key]) is not (not means_loss):
            put_back(record, key)


def by_ranges(message: Mapping[str, Any], text: str) -> list[tuple[Any, bool]] | None:
    """A text cut as Axolotl's `train_detail` says, each piece with whether it has loss.

    A range includes its `end_offset`, and what no range covers has no loss.
    """
    ranges = listed(parsed(first(message, _DETAIL_KEYS)))
    if not ranges:
        return None
    keys = ("begin_offset", "end_offset")
    if not all(isinstance(r, dict) and type(peek(r, key)) is int for r in ranges for key in keys):
        raise BadRow(f"train_detail is not a list of ranges: {excerpt(ranges)}", _KIND)
    pieces, done = [], 0
    for each in sorted(ranges, key=lambda each: each["begin_offset"]):
        begin, end = each["begin_offset"], each["end_offset"] + 1
        if not done <= begin < min(end, len(text)):
            cause = f"a range of train_detail overlaps another or is outside the text: {each}"
            raise BadRow(cause[:300], _KIND)
        pieces += [(text[done:begin], False), (text[begin:end], has_loss(each))]
        done = end
    return [piece for piece in (*pieces, (text[done:], False)) if piece[0]]


def with_masks(parts: Sequence[tuple[Any, bool]], default: bool) -> tuple[list[Any], bool]:
    """From each part and whether it has loss: the parts of the turn, and whether that has any."""
    losses = {loss for part, loss in parts if part != ""} or {default}
    if len(losses) == 1:
        return [part for part, _ in parts], losses.pop()
    return [part if loss else masked(part) for part, loss in parts], True


def masked(part: Any) -> Masked:
    if not isinstance(part, str | Thought):
        raise BadRow(
            "an image or a call is masked in a turn that has loss, and only texts and thoughts "
            "can be: give it a message of its own",
            _KIND,
        )
    return Masked(part)
