"""Users' own functions, named on the command line as `package.module:function`."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from wds_load.errors import DatasetError


def load_function(name: str, flag: str) -> Callable[..., Any]:
    # A console script, unlike `python -m`, does not look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise DatasetError(f"{flag} {name} cannot be imported: {error}") from None
    except SystemExit as error:
        raise DatasetError(
            f"{flag} {name} called sys.exit({error.code!r}) while it was imported: put the "
            "module's own script under `if __name__ == '__main__':`"
        ) from None
    if not callable(function):
        raise DatasetError(f"{flag} {name} is not a function")
    return function


def name_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def is_importable(function: Callable[..., Any]) -> bool:
    """Whether another process would find this function by its name."""
    module, _, name = name_of(function).partition(":")
    found = sys.modules.get(module)
    return module != "__main__" and getattr(found, name, None) is function
