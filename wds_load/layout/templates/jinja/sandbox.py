"""Running a chat template as transformers does, in Jinja's sandbox and on a fixed date."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from wds_load.errors import DatasetError
from wds_load.layout.turns import LayoutError, Tool

Message = dict[str, Any]

#: The option that sets the date which templates print, and its default.
TODAY, DEFAULT_DAY = "today", "2026-01-01"
_OF_A_DICT, _OF_A_LOOP = frozenset(dir(dict)), frozenset(("first", "last", "index", "index0"))


class _Generation(ext.Extension):
    """`{% generation %}` marks answers for transformers. Here it only keeps its content."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a fast path for a message's keys and `loop`: half of a rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute in obj and attribute not in _OF_A_DICT:
            return obj[attribute]
        if kind is LoopContext and attribute in _OF_A_LOOP:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class Sandbox:
    """A compiled chat template and its variables. Safe to share between threads."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        # Jinja's own escapes HTML and sorts keys.
        environment.filters["tojson"] = _to_json
        try:
            today = datetime.fromisoformat(str(variables.get(TODAY, DEFAULT_DAY)))
        except ValueError as error:
            raise DatasetError(f"the template option {TODAY} is not a date: {error}") from None
        #: What the template sees beside the chat.
        self.variables = {"strftime_now": today.strftime, **variables}
        try:
            self._parsed = environment.parse(source)
            self._template = environment.from_string(source, {"raise_exception": _refuse})
            # Each rendering copies these, which takes a fifth of its time from a chain of maps.
            self._template.globals = dict(self._template.globals)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            raise DatasetError(f"the chat template is not sound Jinja{line}: {error}") from None

    def reads(self) -> set[str]:
        """The variables that the template mentions."""
        return {name.name for name in self._parsed.find_all(nodes.Name)} | {TODAY}

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = False
    ) -> str:
        chat = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        try:
            return self._template.render({"documents": None} | self.variables | chat)
        except MemoryError:
            raise
        except Exception as error:  # a template can raise whatever an expression can
            raise LayoutError(f"the chat template refuses the row: {str(error)[:300]}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
