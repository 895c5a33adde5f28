"""Refusing to go on with a build whose settings or source are not those that it began with."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wds_build.flags.fields import spelling
from wds_build.pipeline.identity import ContentHash, row_hash
from wds_build.rewrite.shards import is_shard
from wds_build.rows.source import Source
from wds_build.run.units import UnitReader
from wds_load.errors import DatasetError
from wds_load.format.manifest import Recipe, SourceFile
from wds_load.format.progress import BuildPlan, Marker, Unit
from wds_load.storage import Transfers
from wds_load.terminal import printable

_MAX_LISTED = 8


def setting_changes(old: Recipe, new: Recipe) -> list[str]:
    before, after = _named(old), _named(new)
    return [
        f"{name} was {before.get(name, 'unset')}, and is now {after.get(name, 'unset')}"
        + (" as this version of transformers loads it" if name == "the tokenizer" else "")
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def source_changes(old: Sequence[SourceFile], new: Sequence[SourceFile], whole: bool) -> list[str]:
    """The source files that differ, in words. With `whole`, those that are new or gone too."""
    before, after = (
        {file.path: (file.size, file.rows, file.fingerprint) for file in files}
        for files in (old, new)
    )
    changes = [_changed(path) for path in before if after.get(path, before[path]) != before[path]]
    if whole:
        changes += [f"the source file {path} is gone" for path in before if path not in after]
        changes += [f"the source file {path} is new" for path in after if path not in before]
    return changes


def refuse(changes: Sequence[str], holds: str, remedy: str) -> None:
    if changes := [*dict.fromkeys(changes)]:
        more = [f"and {len(changes) - _MAX_LISTED} more"] if len(changes) > _MAX_LISTED else []
        raise DatasetError(
            "\n  ".join([f"{holds}:", *changes[:_MAX_LISTED], *more]) + f"\n{remedy}"
        )


class ContentCheck:
    """Finds the edit that changes neither a file's size nor its footer.

    Rows are read again only from a file whose stamp is not the one that they were built under.
    """

    def __init__(self, source: Source) -> None:
        self._source, self._reader = source, UnitReader(source)
        self._stamps: dict[str, str] = {}
        self._passed: set[tuple[Unit, str]] = set()
        self._announced = False

    def stamp(self, path: str) -> str:
        if path not in self._stamps:
            self._stamps[path] = self._source.store.stamp(path)
        return self._stamps[path]

    def of_units(self, plan: BuildPlan, markers: Iterable[Marker], strict: bool) -> list[str]:
        """The files whose rows have changed since these units were built.

        With `strict`, a file that has no stamp is read again too.
        """
        self._stamps.clear()
        changed: dict[str, None] = {}
        for marker in markers:
            unit = plan.units[marker.unit]
            stamp = self.stamp(unit.file)
            same = stamp == marker.stamp and bool(stamp or not strict)
            if same or unit.file in changed or (unit, stamp) in self._passed:
                continue
            if self._hash([unit]) == marker.content:
                self._passed.add((unit, stamp))
            else:
                changed[unit.file] = None
        return [_changed(path) for path in changed]

    def of_sizes(self, files: Sequence[SourceFile]) -> list[str]:
        """The files whose size has changed. One that has grown has rows that are in no unit."""
        store = self._source.store
        with Transfers(store.concurrency) as pool:
            sizes = pool.map(store.size, [file.path for file in files])
            return [
                _changed(f.path) for f, size in zip(files, sizes, strict=True) if f.size != size
            ]

    def of_files(
        self, files: Iterable[SourceFile], units: Sequence[Unit], stamps: Mapping[str, str]
    ) -> list[str]:
        """The files of a finished dataset whose rows are no longer those that it was built from."""
        by_file: dict[str, list[Unit]] = {}
        for unit in units:
            by_file.setdefault(unit.file, []).append(unit)
        return [
            _changed(file.path)
            for file in files
            if file.path in by_file
            and file.content
            and self.stamp(file.path) != (stamps.get(file.path) or None)
            and self._hash(by_file[file.path]) != file.content
        ]

    def _hash(self, units: Sequence[Unit]) -> str:
        if not self._announced:
            print(
                f"{printable(units[0].file)} may have been touched: checking the rows built so far",
                file=sys.stderr,
            )
        self._announced = True
        content = ContentHash()
        for unit in units:
            for number, row in self._reader.rows(unit):
                content.add(number, row_hash(row))
        return content.hex()


def _changed(path: str) -> str:
    # Such a file is named for its content, which therefore cannot be what has changed.
    if is_shard(path):
        return "--subset, --exclude or another filter chooses other samples"
    return f"the source file {path} has changed"


def _named(build: Recipe) -> dict[str, str]:
    """A build's settings by their names in messages, as JSON, so that a tuple equals a list."""
    tokenizer, vision = build.tokenizer, build.vision
    values: dict[str, Any] = {
        "the tokenizer": f"{tokenizer.file.sha256[:12]}, pad {tokenizer.pad_id}, "
        f"end {tokenizer.eos_id}",
        "the tokenizer's BOS": tokenizer.bos_ids,
        "the image encoder": vision.encoder,
        "the hash of the encoder's weights": vision.weights,
        "the shape of the codes": [vision.codes.type, *vision.codes.shape, vision.codebook_size],
    }
    values |= {f"the image processor's {key}": v for key, v in vars(vision.geometry).items()}
    if template := build.chat_template:
        values["the hash of the chat template"] = template.digest
        values["the chat template's stop tokens"] = template.stop_tokens
        values |= {f"the chat template's {key}": [v] for key, v in template.variables.items()}
    for key, value in (build.layout | build.settings).items():
        values[spelling(key)] = value
    return {
        name: json.dumps(value, ensure_ascii=False, sort_keys=True)
        for name, value in values.items()
        if value is not None
    }
