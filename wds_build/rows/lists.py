"""Lists of texts that were saved as one string: as JSON, or as Python prints them."""

import ast
from typing import Any

from wds_build.rows.tracking import parsed

_MAX_PRINTED = 100_000


def list_of_texts(cell: Any) -> Any:
    """The list that such a string spells. Any other cell comes back as it is."""
    cell = parsed(cell, lambda item: isinstance(item, str))
    if not (isinstance(cell, str) and cell.startswith(("['", '["')) and len(cell) < _MAX_PRINTED):
        return cell
    try:
        value = ast.literal_eval(cell)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return cell
    # NumPy prints no commas, and Python would then read all the texts as one.
    return value if repr(value) == cell and all(isinstance(v, str) for v in value) else cell
