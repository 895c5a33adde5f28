"""Brings the `dataset.json` of an earlier release to the present form, before it is read.

Tables and records need no step here. The tables' format has not changed, and the keys that records
have gained are optional: a record without one means its empty value.
"""

from typing import Any

#: By format version, the release that built a dataset whose manifest does not name one.
_UNNAMED_RELEASES = {1: "0.1.0", 2: "0.2.0"}


def upgrade_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """A parsed `dataset.json`, with the keys that a new one has.

    Its `format_version` must have been checked, and is kept. Any other value may be damaged, which
    the reader finds afterwards.
    """
    version = content["format_version"]
    upgraded = dict(content)
    if version in _UNNAMED_RELEASES:
        upgraded.setdefault("package_version", _UNNAMED_RELEASES[version])
    shards = content.get("shards")
    if version == 1 and isinstance(shards, list):
        # The index was one chunk, whose two tables were named at the top level.
        tables = {name: content.get(name) for name in ("counts", "keys")}
        upgraded["index"] = [{"shards": len(shards), **tables}]
    return upgraded
