"""The errors that a user can cause or cure. Commands print them without a traceback."""

from numbers import Integral


class DatasetError(Exception):
    """A dataset, its source or its store is missing, damaged or not what was asked for."""


class MissingFileError(DatasetError):
    """The store answered, and the file is not there."""


class StoreError(DatasetError):
    """The disk or the network failed, or access was refused: never the fault of a row."""


class UsageError(DatasetError, ValueError):
    """An argument, option or setting is wrong. A plain `ValueError` is taken for a bug."""


class StateError(DatasetError, ValueError):
    """A saved state is damaged, or belongs to another dataset or other settings."""


def whole_number(name: str, value: object, lowest: int = 1) -> int:
    """`value` as an int, or a `UsageError` that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        raise UsageError(f"{name} is {value!r}: it must be a whole number, at least {lowest}")
    return int(value)
