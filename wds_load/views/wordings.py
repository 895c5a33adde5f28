"""The instructions of `chat_mm` and `chat_text`."""

from collections.abc import Mapping, Sequence

from wds_load.errors import UsageError

CAPTION, TEXT = "{caption}", "{text}"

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
    "v2t": (
        "Describe this video.",
        "What happens in this clip?",
        "Write a caption for the video.",
    ),
    "vcont": (
        "Continue this video.",
        "Show what happens next.",
        "Generate the rest of the clip.",
    ),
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


def check_wordings(own: Mapping[str, Sequence[str]] | None) -> dict[str, tuple[str, ...]]:
    """The defaults, with a user's lists in place of those that they name."""
    if own is not None and not isinstance(own, Mapping):
        raise UsageError("wordings maps a view to its list, as in {'t2i': ['Draw {caption}']}")
    wordings = dict(WORDINGS)
    for view, given in (own or {}).items():
        if view not in WORDINGS:
            raise UsageError(f"wordings names {view!r}: choose from {', '.join(WORDINGS)}")
        texts = (given,) if isinstance(given, str) else given
        if not (isinstance(texts, Sequence) and texts and all(isinstance(t, str) for t in texts)):
            raise UsageError(f"the wordings of {view} are {given!r}: give a list of strings")
        for text in texts:
            for hole in (CAPTION, TEXT):
                if text.count(hole) != (wanted := WORDINGS[view][0].count(hole)):
                    rule = f"needs {hole} once" if wanted else f"cannot hold {hole}"
                    raise UsageError(f"the wording {text!r} of {view} {rule}")
        wordings[view] = tuple(texts)
    return wordings
