"""The keyword arguments of `build()` as the command's flags, so that one parser checks both."""

import argparse
import json
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from wds_build.flags.parser import make_parser
from wds_build.plugins import is_importable, name_of
from wds_load.dataset import Dataset
from wds_load.errors import UsageError

# These may be objects that no text stands for.
_OBJECTS = ("format", "where", "subset", "exclude")
#: A rewrite inherits these, and no flag turns them off. It must see a False or [] to refuse it.
LASTING = ("prompts_only", "generate_images", "allow_tokens")
_JOINED_BY = {"part": "/", "device": ",", "canvas_background": ","}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse_call(
    source: Any, out: Any, options: Mapping[str, Any]
) -> tuple[argparse.ArgumentParser, argparse.Namespace, list[str] | None]:
    """The parser, the parsed flags, and an equivalent command line if the call has one."""
    parser = make_parser(_Parser)
    actions = {
        name.lstrip("-").replace("-", "_"): action
        for action in parser._actions
        for name in (action.dest, *action.option_strings)
        if action.option_strings and action.dest != "help" and not name.startswith("--no-")
    }
    words, objects = [], {}
    off: dict[str, Any] = {}
    for name, value in options.items():
        if name not in actions:
            raise UsageError(f"build has no argument {name}: they are the flags of wds-build")
        if value is None:
            continue
        action = actions[name]
        if (spelt := _words(action, value)) is None:
            objects[action.dest] = value
        elif not spelt and action.dest in LASTING:
            off[action.dest] = False if action.nargs == 0 else []
        words += spelt or []
    if isinstance(source, Dataset):
        raise UsageError(
            "source is a wds_load.Dataset: give its location, and subset=dataset.sample_ids to "
            "keep only its samples"
        )
    paths = _paths(source)
    if paths is None:
        objects["source"] = source
    words += ["--", *(paths or ["-"]), os.fspath(out)]
    flags = parser.parse_args(words)
    vars(flags).update(objects | off)
    return parser, flags, None if objects else words


def _paths(source: Any) -> list[str] | None:
    listed = source if isinstance(source, list | tuple) else [source]
    are_paths = listed and all(isinstance(each, str | os.PathLike) for each in listed)
    return [*map(os.fspath, listed)] if are_paths else None


def _words(action: argparse.Action, value: Any) -> list[str] | None:
    """The command-line words for one keyword argument. `None` for an object that has none."""
    flag, repeats = action.option_strings[0], isinstance(action, argparse._AppendAction)
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{action.dest} is {value!r:.60}: it must be True or False")
        return [flag] if value else [*action.option_strings[1:2]]  # its `--no-` form, if any
    if callable(value) and (is_importable(value) or action.dest not in _OBJECTS):
        value = name_of(value)
    if action.dest in _OBJECTS and not (
        isinstance(value, str | os.PathLike) or (repeats and _paths(value))
    ):
        return None
    if isinstance(value, Mapping):
        # A template's option is read as JSON, in which the text "false" differs from False.
        spell = json.dumps if action.dest == "template_options" else str
        value = [f"{key}={spell(each)}" for key, each in value.items()]
    if not isinstance(value, list | tuple):
        return [f"{flag}={value}"]
    if repeats:
        return [f"{flag}={each}" for each in value]
    if action.dest not in _JOINED_BY:
        raise UsageError(f"{action.dest} is {value!r:.60}, and takes one value")
    return [f"{flag}={_JOINED_BY[action.dest].join(map(str, value))}"]
