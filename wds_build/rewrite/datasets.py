"""The datasets that a rewrite reads, and the settings that it inherits from them."""

import argparse
import dataclasses
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wds_build.flags.fields import spelling
from wds_build.pipeline.settings import SampleSettings
from wds_build.pipeline.splits import SplitRule, SplitSettings
from wds_build.readers.table import container_of
from wds_load.errors import DatasetError, UsageError
from wds_load.format.manifest import MANIFEST_NAME, Manifest
from wds_load.format.progress import plan_path
from wds_load.index.dataset_files import read_manifest
from wds_load.layout.settings import LayoutSettings
from wds_load.storage import Store, open_store, redact

# People also call their rows dataset.json, and those may be too large to read for a look.
_MANIFEST_START = re.compile(rb'\s*\{\s*"(chat_template|counts|fingerprint|format_version)"')
_SPLIT_SETTINGS = [f.name for f in dataclasses.fields(SplitSettings) if f.name != "split_rule"]
# Where merged datasets differ in one of these, the largest holds for all their samples.
_LIMITS = ("max_long_edge", "max_sequence_length", "shard_size")


@dataclass(frozen=True)
class Old:
    """A built dataset that a rewrite reads."""

    store: Store
    manifest: Manifest

    @property
    def has_images(self) -> bool:
        return any(shard.positions for shard in self.manifest.shards)

    @property
    def mode(self) -> str:
        """The `--vision` that it was built with."""
        vision = self.manifest.vision
        return vision.encoder if vision.codes.type == "none" else "codes"

    @property
    def kept_images(self) -> bool:
        return self.mode == "pixels" or bool(self.manifest.settings.get("keep_images"))

    @property
    def splits(self) -> SplitSettings:
        settings, version = self.manifest.settings, self.manifest.layout["version"]
        stored = {name: settings[name] for name in _SPLIT_SETTINGS if name in settings}
        rule = SplitRule.FIRST_WORD if version == 1 else SplitRule.LAST_WORD
        return SplitSettings(**stored, split_rule=rule)

    @property
    def merged_splits(self) -> list[SplitSettings]:
        """The split settings of each dataset that was merged into it, or else just its own."""
        stored = self.manifest.settings.get("splits")
        found = [SplitSettings(**{n: each[n] for n in _SPLIT_SETTINGS}) for each in stored or ()]
        return found or [self.splits]

    def new_splits(self, flags: argparse.Namespace) -> SplitSettings:
        """Its split settings with the given flags applied. A merge alone moves no sample."""
        given = given_splits(flags)
        for name in ("validation_fraction", "test_fraction", "split_seed"):
            values = sorted({getattr(each, name) for each in self.merged_splits})
            if given and name not in given and len(values) > 1:
                raise UsageError(
                    f"{self.store.url} was merged from datasets that differ in {spelling(name)} "
                    f"({values[0]} against {values[1]}): to split it anew, give that flag too"
                )
        return dataclasses.replace(self.splits, **given)


def given_splits(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _SPLIT_SETTINGS if (value := getattr(flags, name)) is not None}


def find_datasets(source: Any) -> list[Old]:
    """The built datasets that SOURCE names. Empty if it names rows."""
    if not (isinstance(source, list) and source and all(isinstance(s, str) for s in source)):
        return []
    if len(source) == 1 and not _is_dataset(source[0]):
        return []
    if rows := [location for location in source if not _is_dataset(location)]:
        raise UsageError(
            f"{redact(rows[0])} is not a built dataset, and only those can be merged. For several "
            "files of rows, name their folder, or a glob in quotes"
        )
    return [open_dataset(location) for location in source]


def open_dataset(location: str) -> Old:
    store = open_store(_folder(location))
    return Old(store, read_manifest(store))


def check_apart(olds: Sequence[Old], out: Store) -> None:
    for old in olds:
        inner, outer = (_canonical(store) for store in (out, old.store))
        if inner.startswith(outer):
            raise UsageError(
                f"OUT is {'inside ' * (inner != outer)}{old.store.url}, which a rewrite never "
                "changes: name another"
            )


def first_with_images(olds: Sequence[Old]) -> Old:
    return next((old for old in olds if old.has_images), olds[0])


def inherited(olds: Sequence[Old], flags: argparse.Namespace) -> argparse.Namespace:
    """The flags, with the datasets' own value for each that is not given, but for the template."""
    found = {}
    for name in _names(LayoutSettings, but=("template", "version")):
        values = [getattr(LayoutSettings.of(old.manifest), name) for old in olds]
        if getattr(flags, name) is None:
            found[name] = agreed(olds, values, spelling(name))
    pictured = [old for old in olds if old.has_images] or olds
    of_samples = _names(SampleSettings, but=("layout", "template", "template_options", "vision"))
    for name in (*of_samples, *_SPLIT_SETTINGS, "shard_size"):
        asked = olds if name in (*_SPLIT_SETTINGS, "max_sequence_length") else pictured
        values = [old.manifest.settings.get(name) for old in asked]
        if getattr(flags, name) is not None:
            continue
        if all(value == values[0] for value in values):
            found[name] = values[0]
        elif name == "group_by" or (name in _LIMITS and None not in values):
            found[name] = max(filter(None, values))
    return argparse.Namespace(**vars(flags) | found)


def agreed(olds: Sequence[Old], values: Sequence[Any], flag: str) -> Any:
    """The value of `flag` that all the datasets share. Raises `UsageError` if they differ."""
    for old, value in zip(olds, values, strict=True):
        if value != values[0]:
            raise UsageError(
                f"{olds[0].store.url} and {old.store.url} differ in {flag} ({values[0]!r:.80} "
                f"against {value!r:.80}): give {flag} to say what all their samples get"
            )
    return values[0]


def _names(kind: Any, but: Sequence[str]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name not in but]


def _is_dataset(location: str) -> bool:
    folder = _folder(location)
    if "*" in folder or (container_of(folder.partition("?")[0]) and not os.path.isdir(folder)):
        return False
    store = open_store(folder)
    # What is wrong with a place that cannot be read is said when its rows are looked for.
    with suppress(DatasetError):
        start = store.read_range(MANIFEST_NAME, 0, min(64, store.size(MANIFEST_NAME)))
        return bool(_MANIFEST_START.match(start))
    unfinished = False
    with suppress(DatasetError):
        unfinished = store.exists(plan_path(0))
    if unfinished:
        raise DatasetError(f"{store.url} is an unfinished build: run its command again first")
    return False


def _folder(location: str) -> str:
    return os.fspath(location).removesuffix(f"/{MANIFEST_NAME}")


def _canonical(store: Store) -> str:
    root = getattr(store, "root", None)
    return (os.path.realpath(root) if isinstance(root, os.PathLike) else store.url).rstrip(
        "/"
    ) + "/"
