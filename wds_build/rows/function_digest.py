"""A hash of a function that has no file of its own, such as a notebook's, a closure or a partial.

It covers the code, and the constants and neighbouring functions that the code refers to. Lists,
dicts and other objects are left out, since they may be caches that change as the function runs.
"""

import dis
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any


def function_digest(function: Callable[..., Any]) -> str:
    if not (inspect.isroutine(function) or isinstance(function, functools.partial)):
        function = type(function).__call__
    return hashlib.sha256(ascii(_described(function, [])).encode()).hexdigest()[:16]


def _described(value: Any, seen: list[FunctionType]) -> Any:
    """As plain values that are equal in every process, and have no line numbers."""
    match value:
        case None | str() | bytes() | int() | float() | PurePath():
            return value
        case tuple():
            return [_described(item, seen) for item in value]
        case frozenset():
            return sorted(ascii(_described(item, [*seen])) for item in value)
        case CodeType():
            return value.co_code, value.co_names, _described(value.co_consts, seen)
        case functools.partial():
            return _described((value.func, value.args, (*sorted(value.keywords.items()),)), seen)
        case FunctionType() if value not in seen:
            seen.append(value)
            defaults = value.__defaults__, (*sorted((value.__kwdefaults__ or {}).items()),)
            return _described((value.__code__, defaults, (*_referred_to(value),)), seen)
    return _described(value.__func__, seen) if inspect.ismethod(value) else None


def _referred_to(function: FunctionType) -> Iterator[Any]:
    """Its closure and globals, but for its counters and for other modules' functions."""
    code = function.__code__
    steps = [*_steps(code)]
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            yield None if name in written else cell.cell_contents
    for name in sorted({s.argval for s in steps if s.opname == "LOAD_GLOBAL"} - written):
        value = function.__globals__.get(name)
        if getattr(value, "__module__", None) == function.__module__ or not inspect.isroutine(
            value
        ):
            yield value


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _steps(inner)
