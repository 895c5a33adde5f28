"""`--verify`: proof, with no model, that a dataset's samples came from a source's rows."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from wds_build.pipeline.identity import own_id, row_hash, sample_id
from wds_build.readers.cells import Row
from wds_build.rewrite.shards import is_shard
from wds_build.rows.source import Source
from wds_build.trajectory import BadRow
from wds_load.dataset import Dataset
from wds_load.errors import DatasetError
from wds_load.format.progress import Reject
from wds_load.format.record import origin_of
from wds_load.format.typed_json import from_json, parse_json
from wds_load.index.dataset_files import read_file
from wds_load.index.subset import RowSubset, read_subset, subset_rows
from wds_load.storage import FileInfo
from wds_load.terminal import Progress, printable

_NOTHING, _SAMPLE, _REJECT = range(3)
_MAX_LISTED = 20


@dataclass(frozen=True)
class _Claims:
    """What a dataset says of each row of one source file."""

    became: NDArray[np.uint8]
    hashes: NDArray[np.void]
    #: By row, the ids that do not follow from it. Only a format of the user's can have set those.
    own_ids: dict[int, str]


def verify(source: Source, out: str, subset: str | None) -> None:
    dataset = Dataset(out)
    manifest = dataset.catalog.manifest
    files = {file.path: file for file in source.files}
    paths = [file.path for file in manifest.sources if not is_shard(file.path)]
    # A rewrite's samples name the rows that they first came from, and may be only some of those.
    if rewritten := len(paths) < len(manifest.sources):
        named = [*paths, *dataset.catalog.keys.files, *(r.file for r in _rejects(dataset))]
        paths = [*dict.fromkeys(named)]
    if absent := [path for path in paths if path not in files]:
        raise DatasetError(
            f"the dataset was built from {absent[0]}, which is not in SOURCE: "
            "give the SOURCE and the --source-root of its build"
        )
    copies = _Copies(source, dataset, subset)
    claims = {}
    for path in paths:
        rows = source.survey(files[path]).rows
        claims[path] = _Claims(np.zeros(rows, np.uint8), np.zeros(rows, "V16"), {})
    whole = manifest.settings.get("limit") is None and not rewritten

    def faults() -> Iterator[str]:
        yield from _read_claims(dataset, claims)
        with Progress(sum(len(c.became) for c in claims.values()), "rows") as progress:
            done = 0
            for path, claimed in claims.items():
                for fault in _compare(source, files[path], claimed, whole, copies):
                    progress.update(done := done + 1)
                    if fault:
                        yield fault
        yield from copies.faults()

    count = 0
    for count, fault in enumerate(faults(), 1):
        if count <= _MAX_LISTED:
            print(printable(fault))
        if count == 1:
            first = fault
    if count:
        raise DatasetError(f"verification failed, with {count:,} faults. The first: {first}")
    rejects = sum(int(np.count_nonzero(c.became == _REJECT)) for c in claims.values())
    print(f"verified: {len(dataset):,} samples came from their rows; {rejects:,} rows are rejects")
    if copies.count:
        print(f"verified: the subset's {copies.count:,} copied rows equal the source's")
    if others := [path for path in files if path not in claims]:
        print(f"{len(others):,} files of SOURCE are not in it, such as {printable(others[0])}")
    for notice in source.containers.notices:
        print(printable(f"{notice.kind}: {notice.count:,}, such as {notice.file}"))


def _read_claims(dataset: Dataset, claims: dict[str, _Claims]) -> Iterator[str]:
    def claim(file: str, row: int, became: int, content: bytes = bytes(16)) -> Iterator[str]:
        if file not in claims or not 0 <= row < len(claims[file].became):
            yield f"{file}, row {row}: the dataset has this row, and the source has not"
        elif claims[file].became[row]:
            yield f"{file}, row {row}: the dataset has this row twice"
        else:
            claims[file].became[row], claims[file].hashes[row] = became, content

    with Progress(len(dataset), "samples") as progress:
        for done, sample in enumerate(dataset, 1):
            origin = origin_of(sample)
            derived = sample_id(origin.task, origin.file, origin.row)
            if origin.sample_id != derived and origin.file in claims:
                claims[origin.file].own_ids[origin.row] = origin.sample_id
            yield from claim(origin.file, origin.row, _SAMPLE, origin.row_hash)
            progress.update(done)
    for reject in _rejects(dataset):
        yield from claim(reject.file, reject.row, _REJECT)


def _rejects(dataset: Dataset) -> Iterator[Reject]:
    store, manifest = dataset.catalog.datasets[0]
    if manifest.rejects:
        name = store.describe(manifest.rejects.path)
        for line in read_file(store, manifest.rejects).splitlines():
            yield from_json(Reject, parse_json(line, name), name)


def _compare(
    source: Source, file: FileInfo, claims: _Claims, whole: bool, copies: "_Copies"
) -> Iterator[str | None]:
    """For each row of the file, what is wrong with it, if anything."""
    for number, row in enumerate(source.rows(file, source.survey(file).blocks)):
        became, content, fault = claims.became[number], row_hash(row), None
        if became == _SAMPLE and claims.hashes[number].tobytes() != content:
            fault = "its content is not what its sample was built from"
        elif (stored := claims.own_ids.get(number)) and stored != _id_given(source, file, row):
            fault = f"{stored} is not this row's id"
        elif became == _NOTHING and whole:
            fault = "it is neither a sample nor a reject"
        if copies.count and not isinstance(row, BadRow):
            copies.meet(source.task(file, row) or "", file.path, number, content)
        yield fault and f"{file.path}, row {number}: {fault}"


def _id_given(source: Source, file: FileInfo, row: Row | BadRow) -> str | None:
    with suppress(BadRow):
        if not isinstance(row, BadRow) and (given := source.trajectory(file, row).sample_id):
            return own_id(given)
    return None


class _Copies:
    """The rows that a subset file has copied out of the source."""

    def __init__(self, source: Source, dataset: Dataset, location: str | None) -> None:
        self._copied: dict[tuple[str, str, int], tuple[str, bytes]] = {}
        self._found: dict[tuple[str, str, int], list[bytes]] = {}
        subset = read_subset(location) if location else None
        if location and isinstance(subset, RowSubset):
            for task in subset.configs:
                path = posixpath.join(posixpath.dirname(location), task.output_file)
                hashes = _row_hashes(source, path)
                if len(hashes) != len(task.selected_rows):
                    raise DatasetError(
                        f"{task.output_file} has {len(hashes)} rows, and the subset lists "
                        f"{len(task.selected_rows)} for {task.name}"
                    )
                for place, row in enumerate(task.selected_rows):
                    key = (task.name, row.file, row.row)
                    if key in self._copied:
                        raise DatasetError(f"the subset lists {_named(key)} twice")
                    self._copied[key] = f"{task.output_file}, row {place}", hashes[place]
        elif location:
            subset_rows(dataset.catalog, location)
        self.count = len(self._copied)

    def meet(self, task: str, path: str, row: int, content: bytes) -> None:
        if (key := (task, posixpath.basename(path), row)) in self._copied:
            self._found.setdefault(key, []).append(content)

    def faults(self) -> Iterator[str]:
        for key, (copy, content) in self._copied.items():
            if key not in self._found:
                yield f"the subset lists {_named(key)}, which is not in the source"
            elif content not in self._found[key]:
                yield f"{copy} is not a copy of {_named(key)}"


def _row_hashes(like: Source, location: str) -> list[bytes]:
    copy = Source(location, replace(like.settings, source_root=None))
    return [row_hash(row) for f in copy.files for row in copy.rows(f, copy.survey(f).blocks)]


def _named(key: tuple[str, str, int]) -> str:
    task, file, row = key
    return f"row {row} of {file} in {task}"
