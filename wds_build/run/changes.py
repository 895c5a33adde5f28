"""Finding what has changed since a build began, in its settings or its source, and saying so."""

import dataclasses
import json
import shlex
import sys
from collections.abc import Iterable, Sequence, Set
from typing import Any

from wds_build.config import BuildConfig, flag_of
from wds_build.rewrite.datasets import is_shard
from wds_build.run.job import Job, UnitReader, hash_receipts, make_units, read_receipts
from wds_build.run.report import read_timings
from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest, Recipe, SourceFile
from wds_load.format.progress import (
    BUILD_FOLDER,
    BuildPlan,
    CompletionMarker,
    Unit,
)
from wds_load.layout.settings import LAYOUT_VERSION
from wds_load.storage import CancellableExecutor, redact
from wds_load.terminal import printable

_MAX_LISTED = 8
# The stored settings that are no flag's.
_SETTING_NAMES = {"splits": "each dataset's split settings", "version": "the layout's version"}
ENCODER = "the image encoder"
WEIGHTS = "the hash of the encoder's weights"
_TOKENIZER = "the tokenizer"


def refuse_changes(changes: Sequence[str], holds: str, remedy: str) -> None:
    """Raise if there are any. `holds` says what OUT holds."""
    if not changes:
        return
    lines = list(dict.fromkeys(changes))
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
    raise DatasetError("\n  ".join([f"{holds}:", *lines]) + f"\n{remedy}")


def reuse_remedy(config: BuildConfig, *more: str) -> str:
    """The end of a message: the command that builds SOURCE as it is now, with OUT's codes."""
    left_out = {"reuse", "append", "repair", "verify", "part", "scheduler"}
    if config.append:
        left_out.add("split")  # it is that of the added files alone
    if config.verify:
        left_out.add("subset")
    words = command_arguments(config, config.given - left_out, "--reuse", redact(config.out), *more)
    command = shlex.join(["wds-build", *words])
    return f"build all its rows anew, and encode only what has changed:\n  {command}"


def command_arguments(config: BuildConfig, names: Set[str], *more: str) -> list[str]:
    """SOURCE, `NEW`, `more` and the options of those names, with no URL's password or query."""
    sources = [redact(location) for location in config.locations] or ["SOURCE"]
    words = [*sources, "NEW", *more]
    for option in config.options():
        value = getattr(config, option.name)
        if option.name in names and not option.is_object(value):
            words += option.words(value)
    return words


def refuse_to_resume(changes: Sequence[str], job: Job, plan: BuildPlan) -> None:
    """Raise if anything has changed since the unfinished build in OUT began."""
    out = job.out
    if plan.generation:
        remedy = f"Undo that, or delete {out.describe(BUILD_FOLDER)} to give up that --append."
    else:
        remedy = f"Undo that to resume, or {reuse_remedy(job.config)}"
    holds = f"{out.url} holds an unfinished build, and this is not the same one"
    refuse_changes(changes, holds, remedy)


def setting_changes(old: Recipe, new: Recipe, names: Iterable[str] | None = None) -> list[str]:
    """The settings that differ, in words: all, or those of these names."""
    before = _settings_by_name(old)
    after = _settings_by_name(new)
    return [
        f"{name} was {before.get(name, 'unset')}, and is now {after.get(name, 'unset')}"
        + (" as this version of transformers loads it" if name == _TOKENIZER else "")
        for name in (before | after if names is None else names)
        if before.get(name) != after.get(name)
    ]


def _settings_by_name(recipe: Recipe) -> dict[str, str]:
    """A build's settings by their names in messages, as JSON, so that a tuple equals a list."""
    tokenizer = recipe.tokenizer
    vision = recipe.vision
    values: dict[str, Any] = {
        _TOKENIZER: f"{tokenizer.file.sha256[:12]}, pad {tokenizer.pad_id}, end {tokenizer.eos_id}",
        "the tokenizer's BOS": tokenizer.bos_ids,
        ENCODER: vision.encoder,
        WEIGHTS: vision.weights,
        "the shape of the codes": [vision.codes.type, *vision.codes.shape, vision.codebook_size],
    }
    values |= {f"the image processor's {key}": v for key, v in vars(vision.geometry).items()}
    if template := recipe.chat_template:
        values["the hash of the chat template"] = template.digest
        values["the chat template's stop tokens"] = template.stop_tokens
        values |= {f"the chat template's {key}": [v] for key, v in template.variables.items()}
    # A build that was made before an option existed has that option's default.
    defaults = BuildConfig()
    layout = dataclasses.asdict(defaults.layout) | recipe.layout
    # Where an earlier layout does not go with today's, one of the values above differs.
    layout["version"] = max(layout["version"], LAYOUT_VERSION)
    for key, value in (layout | defaults.stored_settings() | recipe.settings).items():
        values[_SETTING_NAMES.get(key) or flag_of(key)] = value
    return {
        name: json.dumps(value, ensure_ascii=False, sort_keys=True)
        for name, value in values.items()
        if value is not None
    }


def source_changes(old: Sequence[SourceFile], new: Sequence[SourceFile], whole: bool) -> list[str]:
    """The source files that differ, in words. With `whole`, those that are new or gone too."""
    before = {file.path: (file.size, file.rows, file.fingerprint) for file in old}
    after = {file.path: (file.size, file.rows, file.fingerprint) for file in new}
    changes = [_changed(path) for path in before if path in after and after[path] != before[path]]
    if whole:
        changes += [f"the source file {path} is gone" for path in before if path not in after]
        changes += [f"the source file {path} is new" for path in after if path not in before]
    return changes


def _changed(path: str) -> str:
    # A shard is named for its content, which therefore cannot be what has changed.
    if is_shard(path):
        return "--subset, --exclude or another filter chooses other samples"
    return f"the source file {path} has changed"


class ContentCheck:
    """Finds an edit that keeps a file's size and footer, or is in a file that its rows name.

    Rows that name no file are read again only if their file's etag is not the one that they were
    built under. Each `of_` method returns the changes in words.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._source = job.source
        self._reader = UnitReader(job.source)
        self._etags: dict[str, str] = {}
        self._unchanged: set[tuple[Unit, str]] = set()
        self._has_announced = False

    def etag(self, path: str) -> str:
        if path not in self._etags:
            self._etags[path] = self._source.etag(path)
        return self._etags[path]

    def of_units(
        self, plan: BuildPlan, markers: Iterable[CompletionMarker], strict: bool
    ) -> list[str]:
        """The files whose rows have changed since these units were built.

        Only with `strict` are the files that rows name read again, and a file that has no etag.
        """
        self._etags.clear()
        changes: dict[str, str] = {}
        for marker in markers:
            unit = plan.units[marker.unit]
            etag = self.etag(unit.file)
            is_checked = (unit, etag) in self._unchanged or (etag == marker.stamp and not strict)
            if is_checked or unit.file in changes:
                continue
            if change := self._compare([unit], marker.content, marker.stamp):
                changes[unit.file] = change
            else:
                self._unchanged.add((unit, etag))
        return list(changes.values())

    def of_sizes(self, files: Sequence[SourceFile]) -> list[str]:
        """The files whose size has changed. One that has grown has rows that are in no unit."""
        with CancellableExecutor(self._source.concurrency) as pool:
            sizes = list(pool.map(self._source.size, [file.path for file in files]))
        return [_changed(f.path) for f, size in zip(files, sizes, strict=True) if f.size != size]

    def of_dataset(self, manifest: Manifest) -> list[str]:
        """The files of a finished dataset whose rows are no longer those that it was built from."""
        built = {file.path for file in manifest.sources}
        files = [file for file in self._source.files if file.path in built]
        by_file: dict[str, list[Unit]] = {}
        for unit in make_units(self._source, files, self._job.config.limit):
            by_file.setdefault(unit.file, []).append(unit)
        etags = read_timings(self._job.out).stamps
        changes = (
            self._compare(by_file[file.path], file.content, etags.get(file.path))
            for file in manifest.sources
            if file.path in by_file and file.content
        )
        return list(filter(None, changes))

    def _compare(self, units: Sequence[Unit], built: str, etag_then: str | None) -> str:
        """How those units of one file differ from their `ContentHash`, `built`. Empty if not."""
        path = units[0].file
        built_cells, _, built_files = built.partition("+")
        # What URLs give drifts, and a build of them could then never resume. --verify sees it.
        with_files = bool(built_files) and not self._job.config.allow_urls
        if not with_files and etag_then and etag_then == self.etag(path):
            return ""
        cells, _, files = self._hash(units, with_files).partition("+")
        if cells != built_cells:
            return _changed(path)
        if with_files and files != built_files:
            return f"a file that the rows of {path} name has changed, or is not under --media-root"
        return ""

    def _hash(self, units: Sequence[Unit], with_files: bool) -> str:
        if not self._has_announced:
            self._has_announced = True
            path = printable(units[0].file)
            doubt = "names other files" if with_files else "may have been touched"
            print(f"{path} {doubt}: checking the rows built so far", file=sys.stderr)
        file = self._reader.files[units[0].file]
        rows = (numbered for unit in units for numbered in self._reader.rows(unit))
        return hash_receipts(
            each for _, each in read_receipts(self._source, file, with_files, rows)
        )
