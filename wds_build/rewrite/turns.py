"""A stored sample as the trajectory that it was built from."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from wds_build.media.codes import StoredCodes
from wds_build.trajectory import BadRow, Image, MediaTurn, Still, Trajectory, Video, first_trained
from wds_load.format.sample import Sample
from wds_load.layout.disassemble import disassemble
from wds_load.layout.turns import Clip, Masked, Slot, Thought, Turn

#: What stands for a stored image, given whether it is a video's frame.
Form = Callable[[StoredCodes, bool], Still]


def as_codes(image: StoredCodes, is_frame: bool) -> Still:
    return image


def as_file(image: StoredCodes, is_frame: bool) -> Still:
    return image.image or image


def frames_as_files(image: StoredCodes, is_frame: bool) -> Still:
    return as_file(image, is_frame) if is_frame else image


def trajectory_of(sample: Sample, system_prompt: str, form: Form = as_codes) -> Trajectory:
    """The sample's tidy trajectory, without the `system_prompt` that its build added."""
    turns = _turns(sample, system_prompt, form)
    # Reading them is a good share of a rewrite's work, and only these have any outside the turns.
    has_more = sample.kind in ("text", "prompt") or sample.record["caption_tokens"]
    parts = sample.parts if has_more else ()
    rejected: list[MediaTurn] = []
    if sample.kind == "text":
        turns = [Turn("user", [part.text for part in parts])]
    elif sample.kind == "prompt":
        turns.append(Turn("assistant", [part.text for part in parts if part.kind == "reference"]))
    elif sample.rejected is not None:
        other = _turns(sample.rejected, system_prompt, form)
        rejected = other[first_trained(other) :]
    return Trajectory(
        turns,
        rejected,
        kind=sample.kind,
        captions=[part.text for part in parts if part.kind == "caption"],
        tools=sample.details.get("tools", ()),
    )


def stored_images(sample: Sample) -> Iterator[StoredCodes]:
    codes, width = memoryview(sample.record["codes"]), sample.code_spec.position_bytes
    files = sample.image_bytes
    for number, image in enumerate(sample.images):
        own, grid = codes[image.code_span.start * width : image.code_span.end * width], image.grid
        file = Image(files[number], f"the stored image {number}") if files else None
        yield StoredCodes(own, grid.rows, grid.cols, grid, image=file)


def _turns(sample: Sample, system_prompt: str, form: Form) -> list[MediaTurn]:
    images = stored_images(sample)

    def filled(part: Any) -> Any:
        if isinstance(part, Clip):
            return Video([form(next(images), True) for _ in range(part.frames)], part.times)
        return form(next(images), False) if isinstance(part, Slot) else part

    turns: list[MediaTurn] = [
        Turn(turn.role, [*map(filled, turn.parts)], turn.loss, turn.fields)
        for turn in disassemble(sample, system_prompt).turns
    ]
    if (sample.truncated_tokens or sample.kind == "pair") and not any(t.trained for t in turns):
        raise BadRow("nothing is left of the sample's answer to learn from", "no response")
    if sample.truncated_tokens and turns[-1].parts:
        *whole, last = turns[-1].parts
        turns[-1] = replace(turns[-1], parts=[*whole, _without_half_letter(last)])
    return turns


def _without_half_letter(part: Any) -> Any:
    """Strip the U+FFFD that ends a text which was cut between two bytes of a character."""
    if isinstance(part, Masked):
        return Masked(_without_half_letter(part.part))
    if isinstance(part, Thought):
        return replace(part, text=_without_half_letter(part.text))
    return part.rstrip("\ufffd") if isinstance(part, str) else part
