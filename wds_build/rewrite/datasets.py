"""Finished datasets as a build sees them: in SOURCE, in OUT, or named by an option.

Each has a `Lineage`, which a rewrite takes over and adds its own filters to. It holds what those
filters meant, and not their flags, since the files that they named may be gone by the next append.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from wds_build.config import BuildConfig, flag_of
from wds_build.options import Affects
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.layouts import reader_of
from wds_load.errors import DatasetError, MissingFileError, StoreError, UsageError
from wds_load.format.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    ChatTemplate,
    FileRef,
    Manifest,
    Recipe,
    SourceFile,
)
from wds_load.format.progress import BuildPlan, plan_path
from wds_load.format.sample import Sample
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import decode_manifest, read_file, read_manifest
from wds_load.layout.settings import LAYOUT_VERSION, LayoutSettings
from wds_load.layout.vocabulary import Vocabulary
from wds_load.migrations import builds
from wds_load.storage import Store, open_store, redact

# People also call their rows dataset.json, and those may be too large to read for a look. A
# manifest's keys are sorted, so its first one tells it apart.
_OPENING_KEYS = (min(field.name for field in fields(Manifest)), *builds.OPENING_KEYS)
_MANIFEST_START = re.compile(rf'\s*\{{\s*"({"|".join(_OPENING_KEYS)})"'.encode())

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
        if not is_rewrite(manifest):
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


@dataclass(frozen=True)
class BuiltDataset:
    """A finished dataset, as it was when its manifest was read."""

    store: Store
    manifest: Manifest
    #: The bytes of its `dataset.json`, where `find` has read them.
    data: bytes = b""

    @classmethod
    def open(cls, location: str) -> "BuiltDataset":
        store = open_store(_folder_of(location))
        return cls(store, read_manifest(store))

    @classmethod
    def find(cls, store: Store) -> "BuiltDataset | None":
        """The dataset in that store, if it has a `dataset.json`."""
        try:
            data = store.read(MANIFEST_NAME, MAX_MANIFEST_BYTES)
        except MissingFileError:
            return None
        try:
            return cls(store, decode_manifest(store, data), data)
        except DatasetError as error:
            raise DatasetError(f"{store.url} is not empty, and {error}") from None

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage.read(self.store, self.manifest)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog([(self.store, self.manifest)])

    @property
    def stores_bos(self) -> bool:
        return builds.stores_bos(self.manifest)

    def is_held_out(self, sample: Sample) -> bool:
        """Whether a name, a flag or its format chose the sample's split, and not its score."""
        return builds.is_held_out(self.manifest, sample, self.splits.by_score)

    def own_template(self, vocabulary: Vocabulary, bos_ids: Sequence[int]) -> ChatTemplate:
        """Its model's chat template. The source is empty if the dataset does not hold it."""
        return builds.upgrade_own_template(self.manifest, vocabulary.decode, bos_ids)

    @property
    def has_images(self) -> bool:
        return any(shard.positions for shard in self.manifest.shards)

    @property
    def vision_mode(self) -> str:
        """The `--vision` that it was built with."""
        vision = self.manifest.vision
        return vision.encoder if vision.codes.type == "none" else "codes"

    @property
    def kept_images(self) -> bool:
        return self.vision_mode == "pixels" or bool(self.manifest.settings.get("keep_images"))

    @cached_property
    def splits(self) -> SplitSettings:
        return SplitSettings.of(self.manifest.settings)

    @property
    def merged_splits(self) -> list[SplitSettings]:
        """The split settings of each dataset that was merged into it, or else just its own."""
        stored = self.manifest.settings.get("splits") or ()
        return [SplitSettings.of(each) for each in stored] or [self.splits]

    def new_splits(self, config: BuildConfig) -> SplitSettings:
        """Its split settings with the given options applied. A merge alone moves no sample."""
        given = config.given_values(Affects.SPLITS)
        if given:
            check_splits_given(self.store.url, self.manifest.settings, config)
        return replace(self.splits, **given)


def check_splits_given(url: str, settings: Mapping[str, Any], config: BuildConfig) -> None:
    """Refuse to split a merge anew unless the config decides each setting in which it is mixed."""
    merged = [SplitSettings.of(each) for each in settings.get("splits") or ()]
    for name in ("validation_fraction", "test_fraction", "split_seed"):
        values = sorted({getattr(each, name) for each in merged})
        if name not in config.given and len(values) > 1:
            raise UsageError(
                f"{url} was merged from datasets that differ in {flag_of(name)} "
                f"({values[0]} against {values[1]}): to split it anew, give that flag too"
            )


def find_inputs(config: BuildConfig) -> list[BuiltDataset]:
    """The built datasets that SOURCE names. Empty if it names rows."""
    locations = config.locations
    of_rows = [location for location in locations if not _is_dataset(location)]
    if not of_rows:
        return [BuiltDataset.open(location) for location in locations]
    if len(locations) > 1:
        raise UsageError(
            f"{redact(of_rows[0])} is not a built dataset, and only those can be merged. For "
            "several files of rows, name their folder, or a glob in quotes"
        )
    return []


def check_apart(inputs: Sequence[BuiltDataset], out: Store) -> None:
    for dataset in inputs:
        inner = _canonical_folder(out)
        outer = _canonical_folder(dataset.store)
        if inner.startswith(outer):
            where = dataset.store.url if inner == outer else f"inside {dataset.store.url}"
            raise UsageError(f"OUT is {where}, which a rewrite never changes: name another")


def first_with_images(inputs: Sequence[BuiltDataset]) -> BuiltDataset:
    return next((dataset for dataset in inputs if dataset.has_images), inputs[0])


def _is_dataset(location: str) -> bool:
    folder = _folder_of(location)
    is_file_of_rows = reader_of(folder.partition("?")[0]) and not os.path.isdir(folder)
    if "*" in folder or is_file_of_rows:
        return False
    store = open_store(folder)
    # What is wrong with a place that cannot be read is said when its rows are looked for.
    with suppress(DatasetError):
        start = store.read_range(MANIFEST_NAME, 0, min(64, store.size(MANIFEST_NAME)))
        return bool(_MANIFEST_START.match(start))
    is_unfinished = False
    with suppress(DatasetError):
        is_unfinished = store.exists(plan_path(0))
    if is_unfinished:
        raise DatasetError(f"{store.url} is an unfinished build: run its command again first")
    return False


def _folder_of(location: str) -> str:
    return location.removesuffix(f"/{MANIFEST_NAME}")


def _canonical_folder(store: Store) -> str:
    root = getattr(store, "root", None)
    location = os.path.realpath(root) if isinstance(root, os.PathLike) else store.url
    return location.rstrip("/") + "/"


def is_rewrite(recipe: Manifest | BuildPlan) -> bool:
    return any(is_shard(file.path) for file in recipe.sources)


def is_shard(path: str) -> bool:
    """Whether a source file that a dataset lists was a shard of another dataset."""
    return re.fullmatch(r"shard-[0-9a-f]{20}\+*\.tar", path) is not None


def read_either(store: Store, copies: Sequence[FileRef]) -> bytes:
    """The content of the first of those equal files that is intact."""
    for file in copies:
        with unless_damaged():
            return read_file(store, file)
    raise DatasetError(
        f"{store.describe(copies[0].path)} is lost with its copy, so nothing says what the dataset "
        "has left out: copy either from an intact dataset, or build it again"
    )


def is_outdated(recipe: Recipe) -> bool:
    """Whether an earlier release began that dataset or build, under rules that have changed."""
    return LayoutSettings.of(recipe).version < LAYOUT_VERSION


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Pass over a file that is missing or damaged. A store that fails is still an error."""
    try:
        yield
    except StoreError:
        raise
    except DatasetError:
        pass
