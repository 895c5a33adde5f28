"""From markers to a dataset: the joined shards, the gathered tables, and `dataset.json` last.

All but the timings is a function of the markers, which never change. So any number of workers may
do this at once, or one after another was killed at it: they write the same files.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wds_build.notices import NoticeCounter, refuse_notices
from wds_build.output.gather import read_sidecars, write_index, write_shard_tables
from wds_build.output.join import DamagedFragment, join_shards
from wds_build.output.tally import Tally, split_by_name
from wds_build.output.timings import Timings, by_worker, read_timings
from wds_build.pipeline.identity import ContentHash
from wds_build.run.agreement import start_again, unfinished
from wds_build.run.changes import ContentCheck, refuse
from wds_build.run.existing import Base
from wds_build.run.job import Job
from wds_load.errors import DatasetError
from wds_load.format.index import Table
from wds_load.format.manifest import (
    MANIFEST_NAME,
    REJECTS_NAME,
    TIMINGS_NAME,
    FileRef,
    Manifest,
    Shard,
    SourceFile,
)
from wds_load.format.progress import BUILD_FOLDER, BuildPlan, BuildProgress, Marker, NoticeCount
from wds_load.format.shard_list import ShardList
from wds_load.format.typed_json import dump_json
from wds_load.index.build_files import read_markers, with_piles
from wds_load.index.dataset_files import encode_manifest, read_file
from wds_load.index.statistics import stored_notices
from wds_load.storage import Store


def finish(job: Job, base: Base, plan: BuildPlan, check: ContentCheck) -> None:
    """Call when every unit is done. On return, this worker or another has written the manifest."""
    out, old = job.out, base.manifest
    done = BuildProgress(plan, read_markers(out, plan, range(len(plan.units))))
    listed = {(file.path, file.size) for file in out.list("shards") + out.list(BUILD_FOLDER)}
    # Once a manifest stands, markers and fragments are swept, and a late worker may write more.
    if base.is_replaced(out):
        return
    _check_shards(out, done, listed)
    changes = check.of_sizes(plan.sources) or check.of_units(plan, done.markers, strict=False)
    refuse(changes, unfinished(out), start_again(out, plan))

    notices = _notices(job, old, done)
    rejects = _write_rejects(out, old, done)
    added = sorted(_joined(job, done), key=lambda shard: (shard.task, shard.split))
    tally, kept = Tally(), old.shards if old else ()
    for _ in _tallied(out, kept, tally):
        pass
    index = write_index(out, _tallied(out, added, tally), old.index if old else ())
    before = old.statistics if old else {}
    kinds = Counter(before.get("rejects", {})) + Counter(reject.kind for reject in done.rejects)
    statistics = tally.statistics(before.get("rows", 0) + plan.rows, kinds, notices)
    files = (file.path for file in plan.sources)
    statistics["split_by_name"] = split_by_name(files, job.splits, before.get("split_by_name", {}))
    statistics |= job.source.left_out(plan.sources, plan.rows, before)
    tally.check(statistics, job.expect)

    shards = ShardList.joined([kept, added])
    manifest = Manifest(
        **plan.recipe(),
        shards=shards,
        index=index,
        shard_tables=write_shard_tables(out, shards, old.shard_tables if old else ()),
        sources=(*(old.sources if old else ()), *_with_content(done)),
        rejects=rejects,
        repaired=old.repaired if old else {},
        statistics=statistics,
    )
    stamps = {unit.file: check.stamp(unit.file) for unit in plan.units}
    timings = Timings(by_worker(done.markers), read_timings(out).stamps | stamps)
    out.write(TIMINGS_NAME, dump_json(timings))
    out.swap(MANIFEST_NAME, encode_manifest(manifest), base.data)


def _notices(job: Job, old: Manifest | None, done: BuildProgress) -> Sequence[NoticeCount]:
    """The notices of the dataset that is added to, of this build's rows, and of SOURCE's files."""
    ignore, of_files = job.source.settings.ignore, job.source.containers.notices
    of_rows = [notice for marker in done.markers for notice in marker.notices]
    if job.strict:
        # Units may have been built by an earlier run, without the flag.
        refuse_notices(of_rows, ignore)
    # An append passes over the same files again, which must not be counted twice.
    again = {(notice.kind, notice.file) for notice in of_files}
    before = [
        n for n in stored_notices(old.statistics if old else {}) if (n.kind, n.file) not in again
    ]
    return NoticeCounter(ignore).add([*before, *of_files, *of_rows]).counts()


def _check_shards(out: Store, done: BuildProgress, listed: set[tuple[str, int]]) -> None:
    for marker in done.markers:
        for file in (part.file for p in marker.partial_shards for part in (p.tar, p.sidecar)):
            if (file.path, file.size) not in listed:
                raise _lost(out, done.plan, marker, file, "missing or cut")


def _joined(job: Job, done: BuildProgress) -> list[Shard]:
    out = with_piles(job.out, done.markers)
    try:
        return join_shards(out, done.shards, job.shard_size)
    except DamagedFragment as error:
        owners = {f: m for m in done.markers for s in m.shards for f in (s.tar, s.index)}
        raise _lost(out, done.plan, owners[error.file], error.file, "damaged") from None


def _lost(out: Store, plan: BuildPlan, marker: Marker, file: FileRef, fault: str) -> DatasetError:
    return DatasetError(
        f"{out.describe(file.path)} was built, and is now {fault}: delete "
        f"{out.describe(plan.marker_path(marker.unit))} and run the command again"
    )


def _write_rejects(out: Store, old: Manifest | None, done: BuildProgress) -> FileRef | None:
    """Write the list of rejects. It comes before the checks, since it explains why one fails."""
    data = read_file(out, old.rejects) if old and old.rejects else b""
    data += "".join(f"{json.dumps(dataclasses.asdict(r))}\n" for r in done.rejects).encode()
    if not data:
        return None
    file = FileRef.of("index/rejects-{hash}.jsonl", data)
    out.write(file.path, data)
    out.write(REJECTS_NAME, data)
    return file


def _tallied(out: Store, shards: Sequence[Shard], tally: Tally) -> Iterator[Table]:
    for shard, table in zip(shards, read_sidecars(out, shards), strict=True):
        tally.add(shard.task, shard.split, table)
        yield table


def _with_content(done: BuildProgress) -> Iterator[SourceFile]:
    hashes = {file.path: ContentHash() for file in done.plan.sources}
    for marker in done.markers:
        hashes[done.plan.units[marker.unit].file].merge(marker.content)
    return (replace(file, content=hashes[file.path].hex()) for file in done.plan.sources)
