"""What a dataset remembers of how its samples were chosen, so that whatever is added obeys it.

A rewrite takes over the lineage of its inputs and adds its own filters. It holds what those filters
meant, and not their flags, since the files that the flags named may be gone by the next append.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.manifest import FileRef, Manifest, SourceFile
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import read_file
from wds_load.storage import Store

#: In `unrepeatable`: rows are missing, and nothing says any longer what took them out.
EARLIER_REWRITE = "an earlier rewrite"


@dataclass(frozen=True)
class Lineage:
    """The files of rows that a dataset came from, and the rules for samples that are added."""

    #: All their rows have been dealt with. After a merge, several may have one path.
    #: One with no fingerprint is known only by its path.
    files: tuple[SourceFile, ...] = ()
    #: Of the samples that `--exclude` took out: the starts of their rows' hashes, and their
    #: `twin_keys`, which outlast a new column or a renamed image.
    excluded: frozenset[bytes] = frozenset()
    #: Filters in pyarrow's notation, which must all hold.
    where: tuple[Any, ...] = ()
    dedupe: bool = False
    #: The `held_out_keys` of the datasets that `--decontaminate` named.
    held_out: frozenset[bytes] = frozenset()
    #: The flags that have left samples out, and that none of these rules stands for.
    unrepeatable: frozenset[str] = frozenset()

    @classmethod
    def read(cls, store: Store, manifest: Manifest) -> "Lineage":
        own_files = tuple(file for file in manifest.sources if not is_shard(file.path))
        if manifest.lineage:
            try:
                stored = msgspec.msgpack.decode(read_either(store, manifest.lineage), type=cls)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                name = store.describe(manifest.lineage[0].path)
                raise DatasetError(f"{name} is damaged: {error}") from None
            return replace(stored, files=(*stored.files, *own_files))
        if len(own_files) == len(manifest.sources):
            return cls(own_files)
        # A rewrite that has none still has its flags, and its samples name their files.
        settings = manifest.settings
        keys = Catalog([(store, manifest)]).keys
        paths = sorted(set(keys.files) - {file.path for file in own_files})
        unknown = tuple(SourceFile(path, 0, 0, "", manifest.fingerprint) for path in paths)
        left_out = manifest.statistics.get("left_out", {})
        causes = {flag for flag in ("--subset", "--exclude") if flag in left_out}
        if settings.get("decontaminate"):
            causes.add("--decontaminate")
        # It counts only what its last rewrite left out, but the rows' numbers show any other gap.
        ends = np.zeros(len(keys.files), np.int64)
        np.maximum.at(ends, keys.column("file"), keys.column("row") + 1)
        if ends.sum() > manifest.statistics["rows"] + sum(left_out.values()):
            causes.add(EARLIER_REWRITE)
        return cls(
            own_files + unknown * (2 if settings.get("new_ids") else 1),
            where=(settings["where"],) if settings.get("where") else (),
            dedupe=bool(settings.get("dedupe")),
            unrepeatable=frozenset(causes),
        )

    @classmethod
    def merged(cls, parts: Sequence["Lineage"]) -> "Lineage":
        """What any part has removed stays out. A filter goes on only if all the parts have it."""
        return cls(
            files=tuple(file for part in parts for file in part.files),
            excluded=frozenset().union(*(part.excluded for part in parts)),
            where=tuple(each for each in parts[0].where if all(each in p.where for p in parts)),
            dedupe=all(part.dedupe for part in parts),
            held_out=frozenset().union(*(part.held_out for part in parts)),
            unrepeatable=frozenset().union(*(part.unrepeatable for part in parts)),
        )

    def extended(self, more: "Lineage") -> "Lineage":
        """With the rules of `more` too, and those of its files that are new."""
        known = set(self.files)
        return Lineage(
            files=(*self.files, *(file for file in more.files if file not in known)),
            excluded=self.excluded | more.excluded,
            where=(*self.where, *(each for each in more.where if each not in self.where)),
            dedupe=self.dedupe or more.dedupe,
            held_out=self.held_out | more.held_out,
            unrepeatable=self.unrepeatable | more.unrepeatable,
        )

    def write(self, store: Store, sources: Sequence[SourceFile]) -> tuple[FileRef, ...]:
        """Store all that the manifest's `sources` do not say. Returns the files, if there are any.

        It is written twice, since a repair could not make it again.
        """
        listed = set(sources)
        rest = replace(self, files=tuple(file for file in self.files if file not in listed))
        if rest == Lineage():
            return ()
        data = msgspec.msgpack.encode(rest, order="deterministic")
        files = [FileRef.of(f"index/lineage-{{hash}}-{copy}.msgpack", data) for copy in (1, 2)]
        for file in files:
            store.write(file.path, data)
        return tuple(files)


def is_shard(path: str) -> bool:
    """Whether a source file that a dataset lists was a shard of another dataset."""
    return re.fullmatch(r"shard-[0-9a-f]{20}\+*\.tar", path) is not None


def read_either(store: Store, copies: Sequence[FileRef]) -> bytes:
    """The content of the first of those equal files that is intact."""
    for file in copies:
        try:
            return read_file(store, file)
        except DatasetError as error:
            if isinstance(error, StoreError) and not isinstance(error, MissingFileError):
                raise
    raise DatasetError(
        f"{store.describe(copies[0].path)} is lost with its copy, so nothing says what the dataset "
        "has left out: copy either from an intact dataset, or build it again"
    )
