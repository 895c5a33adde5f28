"""The errors that a user can cause or cure. Commands print them without a traceback."""


class DatasetError(Exception):
    """A dataset, its source or its store is missing, damaged or not what was asked for."""


class MissingFileError(DatasetError):
    """The store answered, and the file is not there."""


class StoreError(DatasetError):
    """The disk or the network failed, or access was refused: never the fault of a row."""


class UsageError(DatasetError, ValueError):
    """An argument, option or setting is wrong. A plain `ValueError` is taken for a bug."""
