"""Choosing samples by the columns that were kept with them, from the index alone.

The notation is pyarrow's: a list of `(column, operator, value)` that must all hold, or a list of
such lists of which one must.
"""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, UsageError
from wds_load.format.index import MAX_INDEXED_CHARACTERS, Table
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog

Condition = tuple[str, str, Any]
Where = Sequence[Condition] | Sequence[Sequence[Condition]]

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "in": lambda value, listed: value in listed,
    "not in": lambda value, listed: value not in listed,
}
_KINDS = {bool: "truth values", int: "numbers", float: "numbers", str: "text"}
_CONDITION = re.compile(r"(.+?)(==?|!=|<=?|>=?| not in | in )(.+)", re.DOTALL)
_WORD = re.compile(r"[^\s=<>!&|,'\"()\[\]]+")


def parse_where(text: str) -> list[Condition]:
    """A command's `difficulty>=3`, `source==web` or `lang in ["en", "de"]`, as a filter."""
    if match := _CONDITION.fullmatch(text.strip()):
        name, sign, value = (part.strip() for part in match.groups())
        try:
            return [
                (name, sign, ast.literal_eval({"true": "True", "false": "False"}.get(value, value)))
            ]
        except (ValueError, SyntaxError, RecursionError, TypeError):
            if _WORD.fullmatch(value):
                return [(name, sign, value)]
    raise UsageError(
        f"--where {text!r} is not one condition, such as 'difficulty>=3': put text with spaces "
        "or signs in quotes, and repeat --where for each further condition"
    )


def rows_where(catalog: Catalog, rows: Ints, where: Where) -> Ints:
    """Those of `rows`, which must be in rising order, that the filter chooses."""
    clauses, known, chosen = _clauses(where), set[str](), [rows[:0]]
    edges = np.searchsorted(rows, catalog.piece_starts)
    for piece in np.flatnonzero(np.diff(edges)).tolist():
        table, own = catalog.pieces[piece].read_keys(), rows[edges[piece] : edges[piece + 1]]
        places = (own - catalog.piece_starts[piece]).tolist()
        known.update(table.kept)
        holds = [np.all([_holds(table, places, *c) for c in clause], 0) for clause in clauses]
        chosen.append(own[np.any(holds, 0)])
    unknown = [name for clause in clauses for name, _, _ in clause if name not in known]
    if unknown and len(rows):
        raise DatasetError(
            f"where names the column {unknown[0]!r}, and the samples have "
            f"{sorted(known) or 'none'}: build with --keep-column, or add it with --join"
        )
    return np.concatenate(chosen)


def _clauses(where: Any) -> list[list[Condition]]:
    """A filter as alternatives, each of conditions that must all hold."""
    match where:
        case [[str(), *_], *_]:
            return [[*map(_condition, where)]]
        case [_, *_] if all(isinstance(clause, list | tuple) and clause for clause in where):
            return [[*map(_condition, clause)] for clause in where]
    raise UsageError(f"where is {where!r:.200}: give a list, such as [('difficulty', '>=', 3)]")


def _condition(given: Any) -> Condition:
    match given:
        case [str(name), str(sign), value] if sign in _OPERATORS:
            several = isinstance(value, list | tuple | set | frozenset | range | np.ndarray)
            values = [
                v.item() if isinstance(v, np.generic) else v
                for v in (value if several else [value])
            ]
            if several == sign.endswith("in") and all(type(v) in _KINDS for v in values):
                return name, sign, frozenset(values) if several else values[0]
    raise UsageError(
        f"where has {given!r:.200}: a condition is a column, one of {', '.join(_OPERATORS)}, and a "
        "number, text or truth value, or for the last two a list of those"
    )


def _holds(table: Table, places: list[int], name: str, sign: str, wanted: Any) -> NDArray[np.bool_]:
    """Which samples meet a condition. As in pyarrow, a missing value meets only `not in`."""
    values = [*map(table.kept_values(name).__getitem__, places)]
    types = set(map(type, values)) - {type(None)}
    if list in types:
        raise DatasetError(
            f"where cannot choose by {name!r}, which holds lists or texts of over "
            f"{MAX_INDEXED_CHARACTERS} characters: the index does not have those"
        )
    held = {_KINDS[kind] for kind in types}
    asked = {_KINDS[type(v)] for v in (wanted if isinstance(wanted, frozenset) else [wanted])}
    if held and len(held | asked) > 1:
        raise UsageError(
            f"the column {name!r} holds {' and '.join(sorted(held))}, which where cannot compare "
            f"with {' and '.join(sorted(asked))}: text needs quotes, and a number has none"
        )
    test, absent = _OPERATORS[sign], sign == "not in"
    return np.array([absent if v is None else test(v, wanted) for v in values], np.bool_)
