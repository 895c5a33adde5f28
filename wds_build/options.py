"""How a build option is declared, and how a user's value for one is checked and converted.

Each field of `BuildConfig` is an `option(...)`. The command and `build()` both hand their raw
values to `Option.convert`, so they make the same checks and give the same messages.
"""

import argparse
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cache
from typing import Any

from PIL import ImageColor

from wds_load.errors import UsageError
from wds_load.storage import redact


class Group(StrEnum):
    """The headings of `--help`, in their order."""

    COMMON = "the flags that most builds need"
    CHECKS = "bad rows, trials and checks"
    SPLITS = "splits"
    ROWS = "rows"
    DATASETS = "built datasets as SOURCE"
    IMAGES = "images, length and shards"
    LAYOUT = "token layout"
    IMAGE_TOKENS = "the tokens of an image's codes"
    HARDWARE = "hardware"


class Affects(Enum):
    """What an option changes in a dataset. All but the last two are stored, and then fixed."""

    #: How rows are read. A rewrite has no rows, so it refuses another value.
    ROWS = auto()
    #: The pixels or codes. A rewrite with another value encodes the kept images again.
    IMAGES = auto()
    #: The token ids and their spans.
    TOKENS = auto()
    #: The split that a sample goes to.
    SPLITS = auto()
    #: What the shards hold, and how large they are.
    SHARDS = auto()
    #: Which samples of a built dataset a rewrite keeps. Refused for rows.
    SELECTION = auto()
    #: Which files and rows a run finds and accepts. A run that resumes may change it.
    INPUT = auto()
    #: Only how the build runs.
    NOTHING = auto()


class Inherit(Enum):
    """The value that a rewrite takes from its input datasets, if the option is not given."""

    #: The one that they share, or else the default. Those with no images have a say only in splits.
    SHARED = auto()
    #: The same, but where they differ the largest, since that limit holds for all their samples.
    LARGEST = auto()
    #: The largest that any has, with or without images.
    LARGEST_OF_ALL = auto()
    #: None: it has its default, or follows from the model.
    NEVER = auto()


@dataclass(frozen=True, kw_only=True)
class Option:
    """All that is known of one option. A default of `False` makes a switch."""

    default: Any
    group: Group
    affects: Affects
    help: str
    #: The field of `BuildConfig`, which `options_of` fills in.
    name: str = ""

    #: Text to value. It raises `UsageError`. If `repeated`, it may return a list of several.
    parse: Callable[[str], Any] = str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    repeated: bool = False
    #: The flag's name, where a repeated option's field is its plural.
    singular: str | None = None
    #: A switch that also has a `--no-` form.
    negatable: bool = False
    #: Options with the same word here cannot be given together.
    exclusive: str | None = None

    #: From Python: a sequence stands for its items joined by this.
    joined_by: str | None = None
    #: From Python: how a dict's value is written in `NAME=VALUE`.
    spell: Callable[[Any], str] = str
    #: From Python: it may be an object that no text stands for, such as a function or a filter.
    takes_objects: bool = False

    #: Its value in the stored `settings`, given the config, if that is not the field's own.
    #: It keeps the spelling of stored settings, so a new option needs none.
    store: Callable[[Any], Any] | None = None
    #: It names something whose content is stored and compared in its place, such as a model.
    by_content: bool = False

    inherit: Inherit = Inherit.SHARED
    #: An option of rows that a rewrite can apply to samples too.
    for_samples: bool = False
    #: Once a dataset has it, no rewrite can turn it off.
    lasting: bool = False

    @property
    def flag(self) -> str:
        return "--" + (self.singular or self.name).replace("_", "-")

    @property
    def is_switch(self) -> bool:
        return self.default is False or self.negatable

    def is_default(self, value: Any) -> bool:
        # An array or a pyarrow filter cannot be compared with `==`.
        return value is self.default if self.takes_objects else bool(value == self.default)

    def is_object(self, value: Any) -> bool:
        """Whether the value is one that exists only in this process."""
        if not self.takes_objects or value is None or isinstance(value, str | os.PathLike):
            return False
        return not (self.repeated and as_paths(value))

    def convert(self, value: Any) -> Any:
        """A flag's text or a keyword's value as the field's value. Raises `UsageError`."""
        if self.is_switch:
            if not isinstance(value, bool):
                raise UsageError(f"{self.name} is {value!r:.60}: it must be True or False")
            return value
        if callable(value) and (is_importable(value) or not self.takes_objects):
            value = name_of(value)
        if self.is_object(value):
            return value
        if isinstance(value, Mapping):
            value = [f"{key}={self.spell(each)}" for key, each in value.items()]
        is_sequence = isinstance(value, list | tuple)
        if self.repeated:
            return self._parse_all(value if is_sequence else [value])
        if not is_sequence:
            return self._parse_one(value)
        if self.joined_by is None:
            raise UsageError(f"{self.name} is {value!r:.60}, and takes one value")
        return self._parse_one(self.joined_by.join(map(str, value)))

    def words(self, value: Any) -> list[str]:
        """The arguments of a command that give this value: the inverse of `convert`."""
        if self.is_switch:
            return [self.flag] if value else [f"--no-{self.flag[2:]}"] * self.negatable
        texts = []
        for each in value if self.repeated else [value]:
            if self.joined_by and isinstance(each, tuple):
                texts.append(self.joined_by.join(map(str, each)))
            elif isinstance(each, tuple):
                texts.append(f"{each[0]}={self.spell(each[1])}")
            else:
                texts.append(str(each))
        # A prompt that starts with a URL is no location, and must stay whole.
        return [f"{self.flag}={text if self.metavar == 'TEXT' else redact(text)}" for text in texts]

    def _parse_all(self, values: Any) -> Any:
        items = []
        for value in values:
            parsed = self._parse_one(value)
            items += parsed if isinstance(parsed, list) else [parsed]
        # An untyped field comes back from JSON as a list.
        return items if self.takes_objects else tuple(items)

    def _parse_one(self, value: Any) -> Any:
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if self.choices and text not in self.choices:
            listed = ", ".join(map(repr, self.choices))
            fault = f"invalid choice: {text!r} (choose from {listed})"
            raise UsageError(f"argument {self.flag}: {fault}")
        try:
            return self.parse(text)
        except (UsageError, argparse.ArgumentTypeError) as error:
            fault = str(error)
        except ValueError:
            fault = f"invalid {self.parse.__name__} value: {text!r}"
        raise UsageError(f"argument {self.flag}: {fault}")


def option(default: Any, group: Group, affects: Affects, help: str, **traits: Any) -> Any:
    """A dataclass field that is also a flag and a keyword. `traits` are `Option`'s other fields."""
    declared = Option(default=default, group=group, affects=affects, help=help, **traits)
    return dataclasses.field(default=default, metadata={"option": declared})


@cache
def options_of(config_class: type) -> tuple[Option, ...]:
    """The options that a dataclass declares or inherits, in the order of `--help`."""
    declared = [
        dataclasses.replace(field.metadata["option"], name=field.name)
        for field in dataclasses.fields(config_class)
        if "option" in field.metadata
    ]
    return tuple(each for group in Group for each in declared if each.group is group)


def as_paths(value: Any) -> list[str]:
    """A path or a list of paths, as texts. Empty if the value is anything else."""
    listed = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(each, str | os.PathLike) for each in listed):
        return [os.fspath(each) for each in listed]
    return []


# Users' own functions, which an option names as `package.module:function`.


def name_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def is_importable(function: Callable[..., Any]) -> bool:
    """Whether another process would find this function by its name."""
    module, _, name = name_of(function).partition(":")
    return module != "__main__" and getattr(sys.modules.get(module), name, None) is function


# Values of `Option.parse`.


def parse_name(text: str) -> str:
    if not text.strip():
        raise UsageError("the name is empty")
    return text


def parse_rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not a number above 0")


def parse_part(text: str) -> tuple[int, int]:
    """`I/N`, with I counted from 0."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise UsageError(f"{text!r} is not a part such as 0/4 to 3/4")
    return int(index), int(count)


def sizes_in(text: str) -> list[tuple[int, int]]:
    """`WIDTHxHEIGHT,...`, from the tallest shape to the widest. One number is a square."""
    by_shape: dict[float, tuple[int, int]] = {}
    for entry in text.split(","):
        found = re.fullmatch(r"\s*([1-9]\d*)(?:[xX]([1-9]\d*))?\s*", entry)
        if not found:
            raise UsageError(
                f"{text!r} is not a size such as 512, or a list such as 256x384,384x256"
            )
        size = int(found[1]), int(found[2] or found[1])
        if by_shape.setdefault(size[0] / size[1], size) != size:
            raise UsageError(
                f"{text!r} has two sizes of one shape: give each shape one WIDTHxHEIGHT"
            )
    return [by_shape[shape] for shape in sorted(by_shape)]


def parse_sizes(text: str) -> int | str:
    """One spelling for each set of sizes, since builds are compared by it. A square is its side."""
    sizes = sizes_in(text)
    if len(sizes) == 1 and sizes[0][0] == sizes[0][1]:
        return sizes[0][0]
    return ",".join(f"{width}x{height}" for width, height in sizes)


def parse_task_counts(text: str) -> list[tuple[str, int]]:
    """`TASK=N,...`. A task's name may hold commas and spaces, so only a count ends an entry."""
    entries = list(re.finditer(r"\s*(.+?)\s*=\s*(\d+)\s*(?:,|$)", text))
    if not entries or "".join(entry[0] for entry in entries) != text:
        raise UsageError(f"{text!r} is not a list such as Mazes=6000,Charts=300")
    return [(entry[1], int(entry[2])) for entry in entries]


def parse_column_mapping(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise UsageError(f"{text!r} is not of the form answer=my_column")
    return name, path


def parse_template_variable(text: str) -> tuple[str, Any]:
    """`NAME=VALUE`. The value is JSON, Python's spelling of a constant, or else a string."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise UsageError(f"{text!r} is not of the form NAME=VALUE")
    constants = {"True": "true", "False": "false", "None": "null"}
    try:
        return name, json.loads(constants.get(value, value))
    except ValueError:
        return name, value


def parse_colour(text: str) -> tuple[int, ...]:
    levels = [level.strip() for level in text.split(",")]
    if len(levels) == 1:
        levels *= 3
    try:
        if not all(level.isdecimal() for level in levels):
            return ImageColor.getrgb(text)[:3]
        if len(levels) == 3 and max(map(int, levels)) <= 255:
            return tuple(map(int, levels))
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not a grey level, R,G,B, #rrggbb or a name")
