"""Agreeing with every other worker on one plan for OUT: a new one, or the one that is there."""

import dataclasses
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from wds_build.output.sweep import is_work_file, refuse_losses
from wds_build.output.timings import read_timings
from wds_build.run.changes import ContentCheck, refuse, setting_changes, source_changes
from wds_build.run.devices import choose_dtype
from wds_build.run.existing import Base, stored_tokenizer
from wds_build.run.job import Job
from wds_build.run.units import make_units, plan_units, survey_sources
from wds_load.errors import DatasetError
from wds_load.format.manifest import (
    MANIFEST_NAME,
    Manifest,
    SourceFile,
)
from wds_load.format.progress import BUILD_FOLDER, BuildPlan, generation_after, plan_path
from wds_load.format.typed_json import dump_json
from wds_load.index.build_files import read_plan
from wds_load.storage import FileInfo, Store
from wds_load.terminal import printable

_NOT_READ_BY_VERSION_1 = re.compile(
    r".*\.(zstd?|bz2|xz)|(.*/)?(state\.json|dataset_(infos?|dict)\.json|rejects\.jsonl)"
)


def agree_on_plan(job: Job, check: ContentCheck | None) -> tuple[Base, BuildPlan | None]:
    """The dataset in OUT, and the plan that adds to it: `None` if it has all of the source."""
    model = job.drafter.model
    finished = Base.read(job.out).manifest
    if begun := read_plan(job.out, generation_after(finished)):
        job.source.containers.recall(begun.surveys)
    ours = _recipe(job, survey_sources(job.source, _files_to_agree_on(job, finished, begun)))
    # Each further turn follows a step of another worker's: its plan, or its manifest.
    while True:
        base = Base.read(job.out)
        generation = generation_after(base.manifest)
        theirs = read_plan(job.out, generation)
        earlier = base.manifest or theirs
        dtype = choose_dtype(job, earlier.settings.get("dtype") if earlier else None)
        wanted = replace(ours, settings=job.recorded(dtype), generation=generation)
        if base.manifest:
            refuse_losses(job.out, base.manifest, job.out.list())
            if stored_tokenizer(job.out, file := base.manifest.tokenizer.file) is None:
                raise DatasetError(f"{job.out.describe(file.path)} is damaged: run with --repair")
            added = _added_sources(job, base.manifest, wanted, check)
            if not added:
                return base, None
            wanted = replace(wanted, model=base.manifest.model, sources=added)
        if theirs is None:
            if not base.manifest and not _is_empty(job.out):
                continue
            theirs = _with_units(job, wanted, base.manifest)
            if not job.out.swap(plan_path(generation), dump_json(theirs), None):
                continue
        if base.is_replaced(job.out):
            continue
        refuse(
            setting_changes(theirs, wanted) + source_changes(theirs.sources, wanted.sources, True),
            unfinished(job.out),
            start_again(job.out, theirs),
        )
        if stored_tokenizer(job.out, theirs.tokenizer.file) is None:
            job.out.write(theirs.tokenizer.file.path, model.vocabulary.definition.encode())
        return base, theirs


def check_same_settings(job: Job, manifest: Manifest) -> None:
    """Refuse a command that would not make the samples as those of this dataset were made."""
    settings = job.recorded(choose_dtype(job, manifest.settings.get("dtype")))
    wanted = replace(
        _recipe(job, ()), settings=settings | {"split": manifest.settings.get("split")}
    )
    holds = f"{job.out.url} was built with other settings"
    refuse(setting_changes(manifest, wanted), holds, "Give the flags of its build.")


def unfinished(out: Store) -> str:
    return f"{out.url} holds an unfinished build, and this is not the same one"


def start_again(out: Store, plan: BuildPlan) -> str:
    if plan.generation:
        return f"Undo that, or delete {out.describe(BUILD_FOLDER)} to give up that --append."
    return f"Undo that to resume, or start again: delete {out.url}, or name another OUT."


def _recipe(job: Job, sources: tuple[SourceFile, ...]) -> BuildPlan:
    model = job.drafter.model
    return BuildPlan(
        model=model.name,
        fingerprint="",
        tokenizer=model.tokenizer_info(),
        vision=model.vision.info(),
        layout=dataclasses.asdict(job.drafter.settings.layout),
        chat_template=model.layout.chat_template,
        settings={},
        sources=sources,
        units=(),
    )


def _files_to_agree_on(
    job: Job, finished: Manifest | None, begun: BuildPlan | None
) -> list[FileInfo]:
    """SOURCE's files, without those that an older build in OUT passed over, so that it resumes."""
    earlier = begun or (None if job.append else finished)
    if earlier is None or earlier.layout.get("version") != 1:
        return job.source.files
    known = {file.path for each in (finished, begun) if each for file in each.sources}
    files = []
    for file in job.source.files:
        if file.path in known or not _NOT_READ_BY_VERSION_1.fullmatch(file.path):
            files.append(file)
        else:
            warning = f"{file.path} is no part of this build: add it afterwards with --append"
            print(f"warning: {printable(warning)}", file=sys.stderr)
    return files


def _added_sources(
    job: Job, manifest: Manifest, wanted: BuildPlan, check: ContentCheck | None
) -> tuple[SourceFile, ...]:
    """The source files that the finished dataset lacks. Refuses any other difference from it."""
    holds = f"{job.out.url} holds a finished dataset, and this is not the same one"
    remedy = "Undo that, or name another OUT."
    known = {file.path for file in manifest.sources}
    added = tuple(file for file in wanted.sources if file.path not in known)
    if added and job.append:
        # `--split` is of the files that a build adds, so that a held-out file can join later.
        wanted = replace(
            wanted, settings=wanted.settings | {"split": manifest.settings.get("split")}
        )
    refuse(
        setting_changes(manifest, wanted)
        + source_changes(manifest.sources, wanted.sources, whole=not job.append),
        holds,
        remedy + (" To add new files, use --append." if added and not job.append else ""),
    )
    if check:
        files = [file for file in job.source.files if file.path in known]
        units, stamps = make_units(job.source, files, job.limit), read_timings(job.out).stamps
        refuse(check.of_files(manifest.sources, units, stamps), holds, remedy)
    return added


def _is_empty(out: Store) -> bool:
    """Whether OUT is free for a new plan: not if another worker has just begun a build there.

    Files that are no build's are an error.
    """
    foreign = next((file for file in out.list() if not is_work_file(file.path)), None)
    if foreign is None:
        return True
    # In this order: a plan is removed only after the manifest is written.
    if out.exists(plan_path(0)) or out.exists(MANIFEST_NAME):
        return False
    raise DatasetError(
        f"{out.url} is not empty (it has {foreign.path}) and holds no build to resume: "
        "name a new or empty OUT"
    )


def _with_units(job: Job, plan: BuildPlan, base: Manifest | None) -> BuildPlan:
    if base:
        _warn_of_twins(base.sources, plan.sources)
    described = dump_json(replace(plan, model="")) + (base.fingerprint if base else "").encode()
    fingerprint = hashlib.sha256(described).hexdigest()
    units = plan_units(job, plan.sources)
    surveys = job.source.containers.saved_surveys(units)
    plan = replace(plan, units=units, surveys=surveys, fingerprint=fingerprint)
    _check_enough_rows(job, plan, base)
    return plan


def _check_enough_rows(job: Job, plan: BuildPlan, base: Manifest | None) -> None:
    """Check `--expect` against the source's row counts, so a missing file fails at the start."""
    tasks = {file.path: job.source.task(file) for file in job.source.files if job.expect}
    rows: Counter[str | None] = Counter()
    for shard in base.shards if base else ():
        rows[shard.task] += shard.samples
    for unit in plan.units:
        rows[tasks.get(unit.file)] += unit.rows
    short = [f"{t} has {rows[t]} rows, not {n}" for t, n in job.expect.items() if rows[t] < n]
    if short and None not in rows:
        names = ", ".join(sorted(map(str, rows)))
        raise DatasetError(f"--expect is not met: {'; '.join(short)} (the tasks are {names})")


def _warn_of_twins(old: Sequence[SourceFile], new: Sequence[SourceFile]) -> None:
    paths = {(file.size, file.fingerprint): file.path for file in old}
    for file in new:
        if twin := paths.get((file.size, file.fingerprint)):
            warning = f"{file.path} looks like {twin}, which the dataset has: see --source-root"
            print(f"warning: {printable(warning)}", file=sys.stderr)
