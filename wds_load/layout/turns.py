"""What the layout takes: chats, whose turns hold texts, thoughts, tool calls and sized images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from typing import Any, Generic, TypeVar

from wds_load.errors import DatasetError
from wds_load.format.sample import Grid

T = TypeVar("T")
#: What a turn holds besides text: files in the builder, and here `Slot`s and `Clip`s.
MediaPart = TypeVar("MediaPart", covariant=True)

#: A tool's description, as chat templates take it: a JSON schema of a function.
Tool = Mapping[str, Any]
#: A tool's turn has this field and value where the row held its result as an object.
CONTENT_TYPE = "content_type"
JSON_OBJECT = "json object"
#: The number of a part's turn in its chat, and the part's place in that turn.
PartIndex = tuple[int, int]


class LayoutError(DatasetError):
    """The template or the model has no form for these turns. Reports count it by its `kind`."""

    def __init__(self, cause: str, kind: str = "refused by the template") -> None:
        super().__init__(cause)
        self.kind = kind


class TemplateWarning(StrEnum):
    """What a model's own template left out of a chat."""

    THOUGHT = "thought"
    #: One that is not in the last turn.
    EARLIER_THOUGHT = "earlier thought"
    SYSTEM_PROMPT = "system prompt"
    TEXT_BESIDE_CALL = "text beside a call"
    TOOLS = "list of tools"


@dataclass(frozen=True)
class Thought:
    """Reasoning in an assistant's turn. The template decides how it is written.

    `form` says how the row had it, since a model's own template treats those differently:
    `inline` between `<think>` tags in the text, or in a `field` of the message.
    """

    text: str
    form: str = ""


@dataclass(frozen=True)
class Masked:
    """A text, or a thought or a call with its tags, that has no loss though its turn has."""

    part: "str | Thought | ToolCall"


@dataclass(frozen=True)
class ToolCall:
    """An assistant's call of a tool. `arguments` is a mapping, or the JSON text of one."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True)
class Markup:
    """Text of the template and not of the data: a token that it spells is that token."""

    text: str


@dataclass(frozen=True)
class Tokens:
    """A text that is tokenised already."""

    ids: Sequence[int]
    text: str


@dataclass(frozen=True)
class Slot:
    """An image whose size is settled. `scaffold=False` leaves out a generated image's marker."""

    grid: Grid
    frame: bool = False
    scaffold: bool = True
    #: Its markup and its runs of payload tokens, where the grid alone does not say them.
    expansion: Sequence[str | int] = ()


@dataclass(frozen=True)
class Clip:
    """A video's frames, which share one size, and their times in seconds if those are known."""

    grid: Grid
    frames: int
    times: tuple[float, ...] = ()


@dataclass(frozen=True)
class Turn(Generic[MediaPart]):
    """What `system`, `user`, `assistant` or `tool` says. An assistant's has loss unless told not.

    `fields` are further keys of the message for the template, such as a result's `tool_call_id`.
    """

    role: str
    parts: Sequence[str | Thought | Masked | ToolCall | MediaPart]
    loss: bool = True
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def trained(self) -> bool:
        return self.role == "assistant" and self.loss


SizedPart = str | Thought | Masked | ToolCall | Slot | Clip | Markup | Tokens
SizedTurn = Turn[Slot | Clip | Markup | Tokens]


@dataclass(frozen=True)
class Chat:
    """The turns and tools to lay out. With `awaits_answer`, it ends on the generation prompt.

    `options` are further variables of a Jinja template. With `separate_texts`, such a template is
    given neighbouring texts as typed parts of their own.
    """

    turns: Sequence[SizedTurn]
    tools: Sequence[Tool] = ()
    awaits_answer: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    separate_texts: bool = False


def changed(value: T, **attributes: object) -> T:
    """A copy with those attributes. Each row needs several, and `replace` is five times as slow.

    It does not call `__init__`, so it is not for a class that checks or derives its fields.
    """
    other = object.__new__(type(value))
    vars(other).update(vars(value), **attributes)
    return other


def unmasked(part: T | Masked) -> T | str | Thought | ToolCall:
    return part.part if isinstance(part, Masked) else part


def joined_texts(parts: Iterable[T]) -> list[T]:
    """The parts, with neighbouring strings joined into one."""
    joined: list[Any] = []
    for are_texts, run in groupby(parts, lambda part: isinstance(part, str)):
        items: list[Any] = [*run]
        joined += ["".join(items)] if are_texts else items
    return joined


def text_of(part: object) -> str | None:
    """The string of a text or a thought, masked or not. `None` for any other part."""
    if isinstance(part, str):
        return part
    if isinstance(part, Masked):
        return text_of(part.part)
    return part.text if isinstance(part, Thought) else None


def is_blank(part: object) -> bool:
    """Whether it is a text or a thought of white space alone."""
    text = text_of(part)
    return text is not None and not text.strip()


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the common prefix of two texts, or of two lists."""
    for place, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return place
    return min(len(one), len(other))
