"""Refusing an `--output` that would replace a file of a dataset or of an unfinished build.

The output's own surroundings decide, and not the dataset that is inspected. So every spelling of a
path is covered, and every other dataset too.
"""

import os
from urllib.parse import unquote

from wds_load.errors import UsageError
from wds_load.format.manifest import MANIFEST_NAME, REJECTS_NAME, TIMINGS_NAME, TOKENIZER_NAME
from wds_load.format.progress import BUILD_FOLDER, plan_path
from wds_load.storage import open_store, redact, scheme_of

# What a build writes into a dataset's top folder.
_OWN_NAMES = (TOKENIZER_NAME, REJECTS_NAME, TIMINGS_NAME, BUILD_FOLDER, "shards", "index")


def check_destination(location: str) -> None:
    if any(map(_is_of_a_dataset, _spellings(location))):
        raise UsageError(
            f"--output is {redact(location)}, which is the place of a dataset's own files: "
            "choose another name, such as one outside the dataset"
        )


def _spellings(location: str) -> list[str]:
    """A URL as it is, or a path both as it is written and with its links followed."""
    if scheme_of(location) == "file":
        location = unquote(location.partition("://")[2].removeprefix("localhost"))
    if scheme_of(location):
        return [location]
    path = os.path.expanduser(location)
    folder, name = os.path.split(path)
    return [os.path.abspath(path), f"{os.path.realpath(folder)}/{name}", os.path.realpath(path)]


def _is_of_a_dataset(location: str) -> bool:
    steps = location.rstrip("/").split("/")
    # Some file systems ignore case.
    names = [step.lower() for step in steps]
    if names[-1] == MANIFEST_NAME or names[-1].endswith((".tar", ".index")):
        return True
    # In a URL, the first three steps are the scheme and the host or bucket.
    first = 3 if scheme_of(location) else 1
    above = ("/".join(steps[:n]) + "/" for n in range(first, len(steps)) if names[n] in _OWN_NAMES)
    return any(s.exists(MANIFEST_NAME) or s.exists(plan_path(0)) for s in map(open_store, above))
