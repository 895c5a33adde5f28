"""From completion markers to a dataset: compacted shards, then the index, and `dataset.json` last.

All but the timings is a function of the markers, which never change. So any number of workers may
do this at once, or one after another was killed at it: they write the same files. Afterwards
`wds_load.index.build_files.clean_up` removes the plan, the markers and the partial shards.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

from wds_build.notices import NoticeCounter, refuse_notices
from wds_build.options import Affects
from wds_build.pipeline.identity import ContentHash
from wds_build.rewrite.datasets import BuiltDataset
from wds_build.run.appending import lineage_of
from wds_build.run.changes import ContentCheck, command_arguments, refuse_to_resume
from wds_build.run.job import Job
from wds_build.run.report import (
    StatisticsCounter,
    Timings,
    read_timings,
    timings_by_worker,
)
from wds_build.run.shards import check_partial_shards, compact
from wds_load.format.manifest import (
    MANIFEST_NAME,
    REJECTS_NAME,
    TIMINGS_NAME,
    FileRef,
    IndexChunk,
    Manifest,
    Shard,
    SourceFile,
    dump_json,
)
from wds_load.format.progress import (
    BUILD_FOLDER,
    BuildCommand,
    BuildPlan,
    BuildProgress,
    Reject,
)
from wds_load.format.tables import (
    COUNT_COLUMNS,
    KEY_COLUMNS,
    TABLE_SHARDS,
    ShardList,
    Table,
    encode_table,
    join_tables,
    shard_table,
)
from wds_load.index.build_files import read_markers
from wds_load.index.dataset_files import encode_manifest, read_commands, read_file, read_sidecar
from wds_load.index.statistics import stored_notices
from wds_load.storage import CancellableExecutor, Store

# The most samples in a chunk of the index. A loader shuffles whole chunks into a partition, and 64
# random ones stand well for a dataset.
CHUNK_SAMPLES = 1 << 16
# The Hub allows 10,000 files in a folder.
_CHUNKS_PER_FOLDER = 4000


def finish(job: Job, base: BuiltDataset | None, plan: BuildPlan, check: ContentCheck) -> None:
    """Call when every unit is done. On return, this worker or another has written the manifest."""
    out = job.out
    done = BuildProgress(plan, read_markers(out, plan, range(len(plan.units))))
    listing = out.list("shards") + out.list(BUILD_FOLDER)
    # A worker that has finished the dataset deletes partial shards, so this follows the listing.
    if job.is_overtaken(base):
        return
    partials = done.partial_shards
    check_partial_shards(out, plan, partials, listing)
    del listing
    changes = check.of_sizes(plan.sources) or check.of_units(plan, done.markers, strict=False)
    refuse_to_resume(changes, job, plan)
    if job.config.strict:
        # Units may have been built by an earlier run, without the flag.
        refuse_notices(chain(*(marker.notices for marker in done.markers)), job.config.ignore)

    # A first build is an append to an empty dataset.
    old = base.manifest if base else Manifest(**plan.recipe(), shards=(), index=())
    # Written before the checks, since it explains why one of them fails.
    rejects = _write_rejects(out, old.rejects, done.rejects)
    new_shards = compact(out, plan, partials, job.config.shard_size)
    new_shards.sort(key=lambda shard: (shard.task, shard.split))

    counter = StatisticsCounter()

    def counted_sidecars(shards: Sequence[Shard]) -> Iterator[Table]:
        for shard, sidecar in zip(shards, read_sidecars(out, shards), strict=True):
            counter.add(shard, sidecar)
            yield sidecar

    for _ in counted_sidecars(old.shards):
        pass
    index = write_index(out, counted_sidecars(new_shards), old.index)
    statistics = summarise(job, done, counter, old.statistics)
    if unstored := _unstored_flags(job, plan, old):
        statistics["unstored_flags"] = unstored
    counter.check(statistics, job.config.expect)

    shards = ShardList.joined([old.shards, new_shards])
    sources = (*old.sources, *_sources_with_content(done))
    manifest = Manifest(
        # A dataset keeps the layout's version of its oldest samples.
        **replace(plan, layout=old.layout).recipe(),
        shards=shards,
        index=index,
        shard_tables=write_shard_tables(out, shards, old.shard_tables),
        sources=sources,
        lineage=lineage_of(job, base).write(out, sources),
        rejects=rejects,
        repaired=old.repaired,
        statistics=statistics,
        context_length=old.context_length if base else job.model.context_length,
    )
    etags = read_timings(out).stamps | {unit.file: check.etag(unit.file) for unit in plan.units}
    timings = Timings(timings_by_worker(done.markers), etags, _commands(job, base, done))
    out.write(TIMINGS_NAME, dump_json(timings))
    out.compare_and_swap(MANIFEST_NAME, encode_manifest(manifest), base.data if base else None)


def _commands(job: Job, base: BuiltDataset | None, done: BuildProgress) -> tuple[BuildCommand, ...]:
    """Those that make the dataset again, on any hardware. Empty if one cannot be written down."""
    config = job.config
    earlier = read_commands(job.out, base.manifest) if base else []
    if not config.is_portable or (base and not earlier):
        return ()
    names = config.given - {each.name for each in config.options(Affects.NOTHING)}
    more = []
    # This run may have resumed one that skipped the bad rows.
    if done.rejects:
        names -= {"on_error"}
        more.append("--on-error=skip")
    dtype = done.plan.settings.get("dtype")
    # A rewrite keeps its datasets' codes, whatever made each.
    if dtype and "dtype" not in names and not job.inputs:
        more.append(f"--dtype={dtype}")
    arguments = command_arguments(config, names, *more)
    return (*earlier, BuildCommand(done.plan.fingerprint, tuple(arguments)))


def _write_rejects(out: Store, old: FileRef | None, new: Iterable[Reject]) -> FileRef | None:
    data = read_file(out, old) if old else b""
    data += "".join(f"{json.dumps(asdict(reject))}\n" for reject in new).encode()
    if not data:
        return None
    file = FileRef.of("index/rejects-{hash}.jsonl", data)
    out.write(file.path, data)
    out.write(REJECTS_NAME, data)
    return file


def summarise(
    job: Job, done: BuildProgress, counter: StatisticsCounter, old: Mapping[str, Any]
) -> dict[str, Any]:
    """The whole dataset's statistics. What the sidecars cannot tell is added to the `old` ones."""
    plan = done.plan
    # An append passes over the same files again, which must not be counted twice.
    repeated = {(notice.kind, notice.file) for notice in job.source.notices}
    notices = NoticeCounter(job.config.ignore)
    notices.add(each for each in stored_notices(old) if (each.kind, each.file) not in repeated)
    notices.add(chain(job.source.notices, *(marker.notices for marker in done.markers)))
    rejects = Counter(old.get("rejects", {})) + Counter(reject.kind for reject in done.rejects)
    statistics = counter.statistics() | {
        "rows": old.get("rows", 0) + plan.rows,
        "rejects": dict(rejects),
        "notices": [asdict(notice) for notice in notices.counts()],
    }
    if extra := old.get("extra_samples", 0) + sum(each.extra_samples for each in done.markers):
        statistics["extra_samples"] = extra
    before = Counter(old.get("left_out", {})) + Counter(plan.left_out)
    counts = {"left_out": dict(before)} if before else {}
    return statistics | job.source.left_out(plan.sources, plan.rows, counts)


def _unstored_flags(job: Job, plan: BuildPlan, old: Manifest) -> list[str]:
    """The flags that a build of all the dataset's rows would need, and that its settings lack."""
    flags = set(old.statistics.get("unstored_flags", ()))
    if job.config.skip_files:
        flags.add("--skip-file")
    if any(old.settings.get(name) != plan.settings.get(name) for name in ("split", "split_of")):
        flags.add("--split-of")
    return sorted(flags)


def _sources_with_content(done: BuildProgress) -> list[SourceFile]:
    """The plan's source files, each with the hash of its rows."""
    hashes = {file.path: ContentHash() for file in done.plan.sources}
    for file in done.plan.sources:
        hashes[file.path].merge(file.content or "0")  # of the rows that are left out
    for marker in done.markers:
        hashes[done.plan.units[marker.unit].file].merge(marker.content)
    return [replace(file, content=hashes[file.path].hex()) for file in done.plan.sources]


def read_sidecars(store: Store, shards: Sequence[Shard]) -> Iterator[Table]:
    """The shards' sidecars, in order. A few are read at a time."""
    with CancellableExecutor(store.concurrency) as pool:
        yield from pool.map_ahead(partial(read_sidecar, store), shards, store.concurrency)


def write_index(
    store: Store, sidecars: Iterable[Table], existing: Sequence[IndexChunk] = ()
) -> tuple[IndexChunk, ...]:
    """Write index chunks for the sidecars, one at a time. Returns them after the existing ones."""
    chunks = list(existing)
    for group in _group_into_chunks(sidecars):
        folder_number = len(chunks) // _CHUNKS_PER_FOLDER
        folder = f"index{folder_number}" if folder_number else "index"
        chunks.append(write_index_chunk(store, group, folder))
    return tuple(chunks)


def _group_into_chunks(sidecars: Iterable[Table]) -> Iterator[list[Table]]:
    group: list[Table] = []
    samples = 0
    for sidecar in sidecars:
        if group and samples + len(sidecar) > CHUNK_SAMPLES:
            yield group
            group = []
            samples = 0
        group.append(sidecar)
        samples += len(sidecar)
    if group:
        yield group


def write_index_chunk(store: Store, sidecars: Sequence[Table], folder: str) -> IndexChunk:
    """Write a chunk's two tables, the counts and the keys, for a run of shards."""
    counts = _write_table(store, f"{folder}/counts", join_tables(sidecars, COUNT_COLUMNS))
    keys = _write_table(store, f"{folder}/keys", join_tables(sidecars, KEY_COLUMNS))
    return IndexChunk(len(sidecars), counts, keys)


def write_shard_tables(
    store: Store, shards: Sequence[Shard], existing: Sequence[FileRef] = ()
) -> tuple[FileRef, ...]:
    """Write a table for each full run of `TABLE_SHARDS` shards that has none yet. Returns all."""
    files = list(existing)
    for number in range(len(existing), len(shards) // TABLE_SHARDS):
        run = shards[number * TABLE_SHARDS : (number + 1) * TABLE_SHARDS]
        files.append(_write_table(store, "index/shards", shard_table(run)))
    return tuple(files)


def _write_table(store: Store, stem: str, table: Table) -> FileRef:
    data = encode_table(table)
    file = FileRef.of(f"{stem}-{{hash}}.table", data)
    store.write(file.path, data)
    return file
