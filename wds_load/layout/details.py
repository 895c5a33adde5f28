"""What a sample's parts cannot say of its turns. Most samples have nothing of this.

    {"tools": [...], "own_system": true,
     "turns": {"2": {"fields": {...}, "thoughts": ["inline"], "clips": [[8, [0.0, 0.5, ...]]]}}}

`own_system` says that the row's own system turn equals the build's system prompt. `thoughts` has
each thought's form, `clips` each video's number of frames and their times, and `masked` the places
of the parts that have no loss. An interleaved document has `extents` alone: each image's tokens
with its markers, as start and end. The builder adds `held_out` to a sample that is held out
at any split score.
"""

from typing import Any

from wds_load.layout.turns import Chat, Clip, Masked, SizedTurn, Thought, unmasked


def details_of(chat: Chat, own_system: bool) -> dict[str, Any]:
    turns = {str(number): _of_turn(turn) for number, turn in enumerate(chat.turns)}
    return _filled({"tools": [*chat.tools], "own_system": own_system, "turns": _filled(turns)})


def _of_turn(turn: SizedTurn) -> dict[str, Any]:
    parts = turn.parts
    forms = [part.form for part in map(unmasked, parts) if isinstance(part, Thought)]
    details = {
        "fields": dict(turn.fields),
        "thoughts": any(forms) and forms,
        "clips": [[part.frames, [*part.times]] for part in parts if isinstance(part, Clip)],
        "masked": [place for place, part in enumerate(parts) if isinstance(part, Masked)],
    }
    return _filled(details)


def _filled(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
