"""The chosen samples of built datasets as rows. Each shard is one file, and one block of rows."""

import argparse
import base64
import hashlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from wds_build.notices import Notice
from wds_build.readers.cells import Row
from wds_build.readers.protocol import Containers, FixedFiles
from wds_build.readers.survey import Block, BlockCutter, Survey
from wds_build.rewrite.choice import ids_of, left_out_by_index
from wds_build.rewrite.content import (
    BY_IMAGE,
    BY_PROMPT,
    DUPLICATE,
    HeldOut,
    Seen,
    check_comparable,
)
from wds_build.rewrite.datasets import Old, open_dataset
from wds_build.rows.joined import Joined
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.progress import NoticeCount, SavedSurvey, Unit
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.reading.prefetch import read_samples
from wds_load.storage import FileInfo
from wds_load.terminal import Progress

# By their numbers in `Shards._reasons`. A sample is counted under the first that applies.
_REASONS = ("", "--subset", "--exclude", "--where", BY_IMAGE, BY_PROMPT, DUPLICATE)
_BY_CONTENT = _REASONS[4:]


def is_shard(path: str) -> bool:
    """Whether a source file that a dataset lists was a shard of another dataset."""
    return re.fullmatch(r"shard-[0-9a-f]{20}\+*\.tar", path) is not None


class StoredRow(dict[str, object]):
    """A sample of dataset number `old`. `twins` counts the earlier chosen samples with its id."""

    def __init__(self, sample: Sample, old: int, twins: int) -> None:
        super().__init__(id=sample.sample_id)
        self.sample, self.old, self.twins = sample, old, twins


class Shards(Containers):
    """A shard's rows are its chosen samples, so those that are left out are in no unit."""

    def __init__(
        self, olds: Sequence[Old], flags: argparse.Namespace, joined: Joined, whole: bool
    ) -> None:
        """With `whole`, each shard is one block, and so is never divided among units."""
        self._olds, self._flags, self._joined, self._whole = olds, flags, joined, whole
        given = flags.decontaminate or ()
        self.others = [open_dataset(location) for location in given]
        for old, other in product(olds, self.others):
            check_comparable(old, other)
        # Their tokenizers and templates may differ, which those of a list that is loaded may not.
        recipe = olds[0].manifest.recipe()
        self._catalog = Catalog([(old.store, replace(old.manifest, **recipe)) for old in olds])
        self._owners = np.repeat(np.arange(len(olds)), [len(o.manifest.shards) for o in olds])
        self._numbers: dict[str, int] = {}
        repeats: Counter[str] = Counter()
        for number, shard in enumerate(self._catalog.shards):
            name = f"shard-{shard.tar.sha256[:20]}"
            self._numbers[f"{name}{'+' * repeats[name]}.tar"] = number
            repeats[name] += 1
        shards = self._catalog.shards
        self._files = [FileInfo(path, shards[n].tar.size) for path, n in self._numbers.items()]
        self.store = FixedFiles(olds[0].store.url, {f.path: f.size for f in self._files})
        self._reasons = np.zeros(len(self._catalog), np.uint8)
        for flag, mask in left_out_by_index(self._catalog, flags, joined):
            self._reasons[mask & (self._reasons == 0)] = _REASONS.index(flag)
        self._saved: dict[str, SavedSurvey] = {}
        self._twins: dict[int, int] | None = None
        self._lock = threading.Lock()

    def with_rows(self, fits: Callable[[FileInfo], bool], out: str | None = None) -> list[FileInfo]:
        return self._files

    def task(self, file: FileInfo) -> str:
        return self._catalog.shards[self._numbers[file.path]].task

    def survey(self, file: FileInfo) -> Survey:
        rows, cutter, end = self._chosen(file.path), BlockCutter(), 0
        sizes = self._catalog.counts.column("size", rows)
        if self._whole and len(rows):
            cutter.add(0, int(sizes.sum()), rows=len(rows))
        for size in () if self._whole else sizes.tolist():
            cutter.add(end, end := end + size)
        digest = hashlib.sha256(file.path.encode() + (self._own(file.path) == 0).tobytes())
        return Survey((), cutter.blocks(), digest.hexdigest()[:32], "shard")

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        rows, old = self._chosen(file.path), int(self._owners[self._numbers[file.path]])
        rows = rows[blocks[0].first_row : blocks[-1].first_row + blocks[-1].rows]
        twins = self._twins or {}
        for row, sample in zip(rows.tolist(), read_samples(self._catalog, rows), strict=True):
            yield StoredRow(sample, old, twins.get(row, 0))

    def left_out(self, paths: Sequence[str]) -> dict[str, int]:
        """How many samples of those files each flag has left out."""
        counts = sum(np.bincount(self._own(path), minlength=len(_REASONS)) for path in paths)
        return {
            flag: int(n) for flag, n in zip(_REASONS, np.ravel(counts), strict=False) if flag and n
        }

    @cached_property
    def notices(self) -> list[NoticeCount]:
        notices = []
        for file in self._joined.files:
            rows = file.rows_of(ids_of(self._catalog))
            unused = np.setdiff1d(np.arange(len(file.table)), rows)
            if len(unused) == len(file.table):
                raise DatasetError(f"--join {file.name} has the id of no sample of SOURCE")
            if len(unused):
                notice = Notice("joined rows that name no sample", "they are not used")
                notices.append(replace(notice.at(file.name, int(unused[0])), count=len(unused)))
        return notices

    def saved_surveys(self, units: Sequence[Unit]) -> tuple[SavedSurvey, ...]:
        if not (self.others or self._flags.dedupe):
            return ()
        saved = []
        for file in self._files:
            masks = {flag: self._own(file.path) == _REASONS.index(flag) for flag in _BY_CONTENT}
            left_out = {
                flag: base64.b64encode(np.packbits(mask).tobytes()).decode()
                for flag, mask in masks.items()
                if mask.any()
            }
            saved.append(SavedSurvey(file.path, file.size, "", (), (), "", "shard", {}, left_out))
        return tuple(saved)

    def recall(self, saved: Sequence[SavedSurvey]) -> None:
        self._saved = {each.path: each for each in saved}

    def _own(self, path: str) -> NDArray[np.uint8]:
        """For each sample of one shard, its index in `_REASONS`: 0 if chosen.

        The array is a view.
        """
        number, starts = self._numbers[path], self._catalog.shard_starts
        return self._reasons[starts[number] : starts[number + 1]]

    def _chosen(self, path: str) -> Ints:
        # Not before it is needed, since a build that has begun has the result in its plan.
        with self._lock:
            if self._twins is None:
                self._choose_by_content()
                self._twins = self._find_twins()
        first = self._catalog.shard_starts[self._numbers[path]]
        return np.asarray(first + np.flatnonzero(self._own(path) == 0))

    def _choose_by_content(self) -> None:
        if not (self.others or self._flags.dedupe):
            return
        if self._saved.keys() == self._numbers.keys():
            for path, saved in self._saved.items():
                for flag, text in saved.left_out.items():
                    own, bits = self._own(path), np.frombuffer(base64.b64decode(text), np.uint8)
                    own[np.unpackbits(bits, count=len(own)).astype(bool)] = _REASONS.index(flag)
            return
        rows, reasons = np.flatnonzero(self._reasons == 0), self._reasons.copy()
        held_out, seen = HeldOut(self.others), Seen()
        olds = (self._olds[number] for number in self._owners[self._catalog.shard_of(rows)])
        with Progress(len(rows), "samples") as progress:
            samples = zip(rows, read_samples(self._catalog, rows), olds, strict=True)
            for done, (row, sample, old) in enumerate(samples, 1):
                reason = held_out.reason(sample, old) if self.others else None
                if not reason and self._flags.dedupe and not seen.add(sample, old):
                    reason = DUPLICATE
                reasons[row] = _REASONS.index(reason or "")
                progress.update(done)
        self._reasons = reasons

    def _find_twins(self) -> dict[int, int]:
        """For each chosen sample whose id is taken, how many earlier samples have that id."""
        if not len(rows := np.flatnonzero(self._reasons == 0)):
            counts = ", ".join(f"{n:,} by {k}" for k, n in self.left_out([*self._numbers]).items())
            raise DatasetError(f"every sample is left out, so there is no dataset: {counts}")
        if len(self._olds) == 1:
            return {}
        ids = ids_of(self._catalog)[rows]
        order = np.argsort(ids, kind="stable")
        rows, ids = rows[order], ids[order]
        before = np.arange(len(ids)) - ids.searchsorted(ids)
        if len(taken := np.flatnonzero(before)) and not self._flags.new_ids:
            pair = rows[taken[0] - 1 : taken[0] + 1]
            urls = [self._catalog.shard_stores[shard].url for shard in self._catalog.shard_of(pair)]
            raise DatasetError(
                f"{len(taken):,} sample ids collide, such as "
                f"{self._catalog.keys.sample_ids(pair)[0]} of {' and '.join(urls)}. An id comes "
                "from a task, a file's name and a row, so datasets that were built from files of "
                "one name share ids. Add --new-ids to give the later samples others, or --dedupe "
                "if they are the same samples"
            )
        return dict(zip(rows[taken].tolist(), before[taken].tolist(), strict=True))
