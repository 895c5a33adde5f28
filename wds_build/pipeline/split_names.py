"""The split that a source file's path names, in the words that Hugging Face `datasets` knows."""

import re

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testmini", "eval", "evaluation"), "test"),
}
#: Those that layout version 1 knew. Tasks, and so sample ids, still depend on these alone.
FIRST_SPLIT_NAMES = ("train", "validation", "valid", "val", "test")

_BOUNDS = re.compile(r"[-._ \d]+")
# Words that leave a name saying nothing but its split, as in `partial-test` or `dev-0-of-2`.
_FILLERS = frozenset(("", "of", "part", "partial", "split", "set"))


def named_split(file: str) -> str | None:
    """The last split that the path names. A folder or file named for a split alone comes first.

    So `unit_tests/train.jsonl` is for training. Among those names a held-out split beats `train`,
    which is what the Hub calls the only split of a folder such as `test/`.
    """
    *folders, name = file.lower().split("/")
    named, plain = [], []
    for stem, each in [*((folder, folder) for folder in folders), (name.split(".")[0], name)]:
        if splits := [SPLIT_NAMES[word] for word in _BOUNDS.split(each) if word in SPLIT_NAMES]:
            named.append(splits[-1])
            if set(_BOUNDS.split(stem)) <= _FILLERS | SPLIT_NAMES.keys():
                plain.append(splits[-1])
    heard = [split for split in plain if split != "train"] or plain or named
    return heard[-1] if heard else None


def first_named_split(file: str) -> str | None:
    """Layout version 1's rule: a folder's whole name, or else the first such word of the file's."""
    *folders, name = file.lower().split("/")
    words = (*reversed(folders), *re.split(r"[^a-z]+", name))
    return next((SPLIT_NAMES[word] for word in words if word in FIRST_SPLIT_NAMES), None)
