"""The wordings of `chat_mm` and `chat_text`: instructions that turn a record into a chat."""

from collections.abc import Mapping, Sequence

from wds_load.errors import UsageError

# The placeholders at which the record goes.
CAPTION = "{caption}"
TEXT = "{text}"
IMAGE = "{image}"

#: The user's side alone, or the user's and the assistant's.
Wording = str | tuple[str, str]
#: A view's wordings as a user gives them.
Wordings = Sequence[str | Mapping[str, str]]

# What stands for the record on the assistant's side, in the views that answer with no image.
_ANSWERS = {"i2t": CAPTION, "v2t": CAPTION, "chat_text": TEXT}

WORDINGS: dict[str, tuple[str, ...]] = {
    "t2i": (
        "Draw this: {caption}",
        "Generate an image of the following. {caption}",
        "Make a picture that fits this description: {caption}",
        "{caption}\nShow me what that looks like.",
    ),
    "i2t": (
        "Describe this image.",
        "What does this picture show?",
        "Write a caption for the image.",
        "Tell me what you see.",
    ),
    "i2i": (
        "Edit this image: {caption}",
        "Make this change to the picture. {caption}",
        "{caption}\nApply that to this image.",
    ),
    "t2v": (
        "Generate a video of the following. {caption}",
        "Make a short clip that fits this description: {caption}",
        "{caption}\nShow me that as a video.",
    ),
    "v2t": ("Describe this video.", "What happens in this clip?", "Write a caption for the video."),
    "vcont": ("Continue this video.", "Show what happens next.", "Generate the rest of the clip."),
    "i2v": (
        "Animate this image: {caption}",
        "Make a video that starts from this frame. {caption}",
        "{caption}\nShow that as a clip, starting from this picture.",
    ),
    "chat_text": (
        "Continue this text:\n{text}",
        "Write what comes next.\n{text}",
        "{text}\nGo on from there.",
    ),
}


def check_wordings(own: Mapping[str, Wordings] | None) -> dict[str, tuple[Wording, ...]]:
    """The defaults, with a user's lists in place of those that they name."""
    if own is not None and not isinstance(own, Mapping):
        raise UsageError("wordings maps a view to its list, as in {'t2i': ['Draw {caption}']}")
    wordings: dict[str, tuple[Wording, ...]] = dict(WORDINGS)
    for view, given in (own or {}).items():
        if view not in WORDINGS:
            raise UsageError(f"wordings names {view!r}: choose from {', '.join(WORDINGS)}")
        listed = (given,) if isinstance(given, str | Mapping) else given
        if not (isinstance(listed, Sequence) and listed and all(map(_is_wording, listed))):
            raise UsageError(
                f"the wordings of {view} are {given!r}: give a list of strings, or of "
                "{'user': ..., 'assistant': ...}"
            )
        wordings[view] = tuple(_checked(view, wording) for wording in listed)
    return wordings


def sides(wording: Wording, view: str) -> tuple[str, tuple[str, str]]:
    """The user's side, and what the assistant says before and after its part of the record."""
    if isinstance(wording, str):
        return wording, ("", "")
    before, _, after = wording[1].partition(_ANSWERS.get(view, IMAGE))
    return wording[0], (before, after)


def _is_wording(given: object) -> bool:
    if isinstance(given, Mapping) and given.keys() == {"user", "assistant"}:
        return all(isinstance(text, str) for text in given.values())
    return isinstance(given, str)


def _checked(view: str, given: str | Mapping[str, str]) -> Wording:
    asked = given if isinstance(given, str) else given["user"]
    usual = WORDINGS[view][0]
    _require_placeholders(
        view, asked, {placeholder: usual.count(placeholder) for placeholder in (CAPTION, TEXT)}
    )
    if isinstance(given, str):
        return given
    placeholders = dict.fromkeys((CAPTION, TEXT, IMAGE), 0) | {_ANSWERS.get(view, IMAGE): 1}
    _require_placeholders(view, given["assistant"], placeholders)
    return asked, given["assistant"]


def _require_placeholders(view: str, text: str, placeholders: Mapping[str, int]) -> None:
    for placeholder, wanted in placeholders.items():
        if text.count(placeholder) != wanted:
            rule = f"needs {placeholder} once" if wanted else f"cannot hold {placeholder}"
            raise UsageError(f"the wording {text!r} of {view} {rule}")
