"""`wds-build --verify`: checking, with no model, that a dataset came from a source's rows.

It first reads what the dataset claims of each row, and then compares that with the rows. Whether
the dataset's files are intact is another question, which `wds-inspect verify` answers.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wds_build.media.cells import NamedFiles
from wds_build.pipeline.identity import (
    ContentHash,
    Receipt,
    answer_id,
    default_group,
    normalise_id,
    row_hash,
    sample_id,
)
from wds_build.readers.cells import Row
from wds_build.rewrite.datasets import Lineage, is_outdated, is_rewrite
from wds_build.rows.source import RowSource
from wds_build.run.changes import reuse_remedy
from wds_build.run.job import hash_receipts, read_receipts
from wds_build.trajectory import BadRow
from wds_load.dataset import Dataset
from wds_load.errors import DatasetError
from wds_load.format.manifest import SourceFile
from wds_load.format.record import origin_of
from wds_load.format.sample import IMAGE_KINDS
from wds_load.index.dataset_files import read_rejects
from wds_load.index.filters import RowSubset, read_subset, subset_rows
from wds_load.storage import FileInfo
from wds_load.terminal import Progress, printable, tracked

_MAX_LISTED_FAULTS = 20


class _Outcome(IntEnum):
    NONE = 0
    SAMPLE = 1
    REJECT = 2
    #: So far, only samples of the row's earlier answers.
    EARLIER_ANSWERS = 3


class _Claims:
    """What a dataset says of each row of one source file."""

    def __init__(self, file: FileInfo, rows: int, content: str, covers_all: bool) -> None:
        self.file = file
        #: The `ContentHash` of its rows. Empty if the dataset was rewritten.
        self.content = content
        #: Whether that is of all its rows, and not only of those that `--limit` let in.
        self.covers_all = covers_all
        self.outcomes = np.full(rows, _Outcome.NONE, np.uint8)
        self.row_hashes = np.zeros(rows, "V16")
        #: By row, the ids that only a user's row format can have set, with each one's answer.
        self.given_ids: dict[int, list[tuple[str, int | None]]] = {}
        self.samples = 0
        #: Under an earlier release, the group of each row's sample, where that is an image's hash.
        self.first_images: NDArray[np.void] | None = None
        #: If the dataset was merged from several files with this path, each row's own hashes.
        self.receipts: list[Receipt] | None = None

    def tell_from_namesakes(
        self, source: RowSource, origins: Sequence[SourceFile]
    ) -> Iterator[str]:
        """Fill in `receipts` if they are needed, and yield a fault if it is none of those files."""
        namesakes = [origin for origin in origins if origin.path == self.file.path]
        if len(namesakes) == 1:
            return
        self.receipts = [each for _, each in read_receipts(source, self.file, with_files=True)]
        content = hash_receipts(self.receipts)
        hashes = (content, content.partition("+")[0])
        if all(each.fingerprint and each.content not in hashes for each in namesakes):
            yield f"{self.file.path} is none of the files of that name that were merged"

    def is_built_from(self, source: RowSource, row: Row | BadRow, receipt: Receipt) -> bool:
        """Whether the row's sample has its hash. The receipt may so far lack the named files."""
        claimed = self.row_hashes[receipt.number].tobytes()
        if claimed != receipt.whole and not self.content:
            receipt = source.receipt(self.file, receipt.number, row)
        return bool(claimed == receipt.whole) and self._has_same_first_image(source, row, receipt)

    def wrong_id(self, source: RowSource, row: Row | BadRow, number: int) -> str | None:
        """An id of the row's samples that follows neither from its place nor from its format."""
        given_ids = self.given_ids.get(number, ())
        own = ""
        with suppress(BadRow):
            if given_ids and not isinstance(row, BadRow):
                own = normalise_id(source.trajectory(self.file, row).sample_id or "")
        return next((given for given, answer in given_ids if given != answer_id(own, answer)), None)

    def _has_same_first_image(self, source: RowSource, row: Row | BadRow, receipt: Receipt) -> bool:
        group = b"" if self.first_images is None else self.first_images[receipt.number].tobytes()
        if not any(group) or isinstance(row, BadRow):
            return True
        try:
            with NamedFiles() as named:
                trajectory = source.trajectory(self.file, row)
        except BadRow as error:
            return error.kind != "missing image"  # else only today's rules refuse it
        return not named.digest or default_group(trajectory) == group


def verify_provenance(source: RowSource, out: str, subset: str | None) -> None:
    """Print what was verified, or else the faults, and then raise `DatasetError`."""
    dataset = Dataset(out, split=None)
    manifest = dataset.catalog.manifest
    is_rewritten = is_rewrite(manifest)
    origins = Lineage.read(*dataset.catalog.datasets[0]).files
    files = _original_files(source, origins, is_rewritten)
    copies = _CopiedRows(source, dataset, subset)
    contents = {file.path: file.content for file in manifest.sources}
    is_whole = manifest.settings.get("limit") is None
    claims = {
        file.path: _Claims(file, source.scan(file).rows, contents.get(file.path, ""), is_whole)
        for file in files
    }
    if is_outdated(manifest) and not (is_rewritten or manifest.settings.get("group_by")):
        for each in claims.values():
            each.first_images = np.zeros(len(each.outcomes), "V32")
    has_every_row = is_whole and not (is_rewritten or manifest.lineage)

    faults = chain(
        *(each.tell_from_namesakes(source, origins) for each in claims.values()),
        _read_claims(dataset, claims, is_rewritten),
        _compare_rows(source, claims, copies, has_every_row),
        copies.faults(),
    )
    count = 0
    first = None
    for fault in faults:
        count += 1
        first = first or fault
        if count <= _MAX_LISTED_FAULTS:
            print(printable(fault))
    if count:
        skip = ["--on-error=skip"] if manifest.rejects else []
        raise DatasetError(
            f"verification failed, with {count:,} faults. The first: {first}\n"
            "Give any --media-root, --allow-urls or --format of its build. If SOURCE has changed, "
            + reuse_remedy(source.settings, *skip)
        )

    rejects = sum(np.count_nonzero(each.outcomes == _Outcome.REJECT) for each in claims.values())
    verified = sum(each.samples for each in claims.values())
    print(f"verified: {verified:,} samples came from their rows; {rejects:,} rows are rejects")
    if verified < len(dataset):
        print(f"not verified: {len(dataset) - verified:,} samples of other sources")
    if is_outdated(manifest):
        print("not verified: named files after a row's first, of which its release kept no hash")
    if copies.count:
        print(f"verified: the subset's {copies.count:,} copied rows equal the source's")
    if others := [file.path for file in source.files if file.path not in claims]:
        print(f"{len(others):,} files of SOURCE are not in it, such as {printable(others[0])}")
    for notice in source.notices:
        print(printable(f"{notice.kind}: {notice.count:,}, such as {notice.file}"))


def _original_files(
    source: RowSource, origins: Sequence[SourceFile], is_rewritten: bool
) -> list[FileInfo]:
    """The source's files of rows that the dataset came from. A rewrite may have other sources."""
    files = {file.path: file for file in source.files}
    paths = [origin.path for origin in origins]
    if is_rewritten:
        paths = [path for path in paths if path in files] or paths
    for path in paths:
        if path not in files:
            raise DatasetError(
                f"the dataset was built from {path}, which is not in SOURCE: "
                "give the SOURCE and the --source-root of its build"
            )
    return [files[path] for path in dict.fromkeys(paths)]


def _read_claims(
    dataset: Dataset, claims: Mapping[str, _Claims], is_rewritten: bool
) -> Iterator[str]:
    """Fill in `claims` from the samples and the rejects, and yield the faults found in that."""

    def claim(path: str, row: int, outcome: _Outcome, content: bytes = bytes(16)) -> Iterator[str]:
        if path not in claims or not 0 <= row < len(claims[path].outcomes):
            yield f"{path}, row {row}: the dataset has this row, and the source has not"
            return
        before = claims[path].outcomes.item(row)
        is_same_row = claims[path].row_hashes[row].tobytes() == content
        if before and not (is_same_row and _Outcome.EARLIER_ANSWERS in (before, outcome)):
            yield f"{path}, row {row}: the dataset has this row twice"
        elif before != _Outcome.SAMPLE:
            claims[path].outcomes[row] = outcome
            claims[path].row_hashes[row] = content

    for sample in tracked(dataset, len(dataset), "samples"):
        origin = origin_of(sample)
        claimed = claims.get(origin.file)
        if claimed is None and is_rewritten:
            continue
        if claimed and claimed.receipts is not None:
            row = claimed.receipts[origin.row : origin.row + 1]
            claimed.samples += any(origin.row_hash in (each.whole, each.cells) for each in row)
            continue
        if claimed:
            claimed.samples += 1
        if claimed and claimed.first_images is not None:
            first = next((part for part in sample.parts if part.kind in IMAGE_KINDS), None)
            if first and first.kind == "image" and first.role != "assistant":
                claimed.first_images[origin.row : origin.row + 1] = origin.group
        answer = sample.details.get("answer")
        derived_id = answer_id(sample_id(origin.task, origin.file, origin.row), answer)
        if origin.sample_id != derived_id and origin.file in claims:
            given_ids = claims[origin.file].given_ids.setdefault(origin.row, [])
            given_ids.append((origin.sample_id, answer))
        outcome = _Outcome.EARLIER_ANSWERS if answer else _Outcome.SAMPLE
        yield from claim(origin.file, origin.row, outcome, origin.row_hash)
    for reject in read_rejects(*dataset.catalog.datasets[0]):
        claimed = claims.get(reject.file)
        if not is_rewritten or (claimed and claimed.receipts is None):
            yield from claim(reject.file, reject.row, _Outcome.REJECT)


def _compare_rows(
    source: RowSource, claims: Mapping[str, _Claims], copies: "_CopiedRows", has_every_row: bool
) -> Iterator[str]:
    """Read every row of the claimed files, and yield the faults."""
    done = 0
    with Progress(sum(len(each.outcomes) for each in claims.values()), "rows") as progress:
        for claimed in claims.values():
            file = claimed.file
            content = ContentHash()
            has_changed_sample = False
            for row, receipt in read_receipts(source, file, with_files="+" in claimed.content):
                number = receipt.number
                outcome = claimed.outcomes.item(number)
                has_sample = outcome in (_Outcome.SAMPLE, _Outcome.EARLIER_ANSWERS)
                where = f"{file.path}, row {number}"
                if outcome != _Outcome.NONE or claimed.covers_all:
                    content.add(*receipt)
                if has_sample and not claimed.is_built_from(source, row, receipt):
                    has_changed_sample = True
                    yield f"{where}: its content is not what its sample was built from"
                elif wrong_id := claimed.wrong_id(source, row, number):
                    yield f"{where}: {wrong_id} is not this row's id"
                elif outcome in (_Outcome.NONE, _Outcome.EARLIER_ANSWERS) and has_every_row:
                    yield f"{where}: it is neither a sample nor a reject"
                if copies.count and not isinstance(row, BadRow):
                    task = source.task(file, row) or ""
                    copies.see(_RowKey(task, posixpath.basename(file.path), number), receipt.cells)
                done += 1
                progress.update(done)
            # A reject stores no hash, but its file's covers it.
            rejected = np.flatnonzero(claimed.outcomes == _Outcome.REJECT)[:_MAX_LISTED_FAULTS]
            is_same = claimed.content in ("", content.hex())
            if len(rejected) and not (is_same or has_changed_sample):
                numbers = ", ".join(map(str, rejected))
                yield f"{file.path}: one of its rejected rows ({numbers}) has changed"


class _RowKey(NamedTuple):
    """A row as a subset file names it. Source files in two folders may have one base name."""

    task: str
    file_name: str
    row: int

    def __str__(self) -> str:
        return f"row {self.row} of {self.file_name} in {self.task}"


class _CopiedRows:
    """The rows that a subset file has copied out of the source. A subset of ids has none."""

    def __init__(self, source: RowSource, dataset: Dataset, location: str | None) -> None:
        # Where each copy is, in words, and its hash.
        self._copies: dict[_RowKey, tuple[str, bytes]] = {}
        # The hashes of the source's rows that have that key.
        self._originals: dict[_RowKey, list[bytes]] = {}
        if location:
            subset = read_subset(location)
            if isinstance(subset, RowSubset):
                self._read_copies(source, subset, posixpath.dirname(location))
            else:
                subset_rows(dataset.catalog, location)  # refuses an id that is absent or repeated
        self.count = len(self._copies)

    def see(self, key: _RowKey, content: bytes) -> None:
        """Take note of a row of the source, by its hash."""
        if key in self._copies:
            self._originals.setdefault(key, []).append(content)

    def faults(self) -> Iterator[str]:
        """Iterate over it once every row of the source has been seen."""
        for key, (copy, content) in self._copies.items():
            if key not in self._originals:
                yield f"the subset lists {key}, which is not in the source"
            elif content not in self._originals[key]:
                yield f"{copy} is not a copy of {key}"

    def _read_copies(self, source: RowSource, subset: RowSubset, folder: str) -> None:
        settings = replace(source.settings, source_root=None)
        for task in subset.configs:
            copy = RowSource(posixpath.join(folder, task.output_file), settings)
            rows = (row for file in copy.files for row in copy.rows(file, copy.scan(file).blocks))
            hashes = [row_hash(row) for row in rows]
            if len(hashes) != len(task.selected_rows):
                raise DatasetError(
                    f"{task.output_file} has {len(hashes)} rows, and the subset lists "
                    f"{len(task.selected_rows)} for {task.name}"
                )
            for number, selected in enumerate(task.selected_rows):
                key = _RowKey(task.name, selected.file, selected.row)
                if key in self._copies:
                    raise DatasetError(f"the subset lists {key} twice")
                self._copies[key] = (f"{task.output_file}, row {number}", hashes[number])
