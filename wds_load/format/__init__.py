"""The one definition of what is on disk, in both directions. `docs/format.md` describes it.

Each kind of file has a version of its own, so a change to one leaves the others as they are.
"""

from wds_load.errors import DatasetError

#: The version of wds-interleaved, which `--version` prints and a dataset records.
PACKAGE_VERSION = "0.3.0"
#: Of `dataset.json`, and of an unfinished build's plan and markers. A dataset is known by this one.
FORMAT_VERSION = 2
RECORD_VERSION = 2
TABLE_VERSION = 1
STATE_VERSION = 2


def check_version(version: object, newest: int, name: str) -> None:
    """Refuse a file that a later release wrote, before its fields are misread."""
    if type(version) is not int or version < 1:
        raise DatasetError(f"{name} has no format version: it is damaged, or not of this format")
    if version > newest:
        raise DatasetError(
            f"{name} has format version {version}, and this release reads up to {newest}: "
            "upgrade wds-interleaved"
        )
