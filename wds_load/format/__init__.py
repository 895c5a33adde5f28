"""The one definition of what is on disk, in both directions. `docs/format.md` describes it."""

from wds_load.errors import DatasetError

FORMAT_VERSION = 1


def check_version(version: object, name: str) -> None:
    """Refuse a file that a later release wrote, before its fields are misread."""
    if type(version) is not int or version < 1:
        raise DatasetError(f"{name} has no format version: it is damaged, or not of this format")
    if version > FORMAT_VERSION:
        raise DatasetError(
            f"{name} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade wds-interleaved"
        )
