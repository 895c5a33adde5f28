"""Committing to one plan for OUT, together with every other worker: a new one, or the one there.

A run that continues a build is refused, by name, if its settings or its source are not those with
which that build began.
"""

import dataclasses
import hashlib
import json
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wds_build.config import BuildConfig, flag_of
from wds_build.options import Affects
from wds_build.rewrite.choice import lent_lineage
from wds_build.rewrite.content import merge_remedy
from wds_build.rewrite.datasets import (
    BuiltDataset,
    check_splits_given,
    is_outdated,
    is_rewrite,
)
from wds_build.rows.columns import top_column
from wds_build.run.appending import (
    CHOICES,
    check_rules,
    continued_settings,
    refuse_copies,
    refuse_other_layout,
    refuse_unknown_exclusions,
    without_left_out_rows,
)
from wds_build.run.changes import (
    ENCODER,
    WEIGHTS,
    ContentCheck,
    refuse_changes,
    refuse_to_resume,
    reuse_remedy,
    setting_changes,
    source_changes,
)
from wds_build.run.devices import choose_dtype
from wds_build.run.job import (
    Job,
    make_units,
    scan_sources,
    stored_tokenizer,
)
from wds_build.run.reuse import Lender, encoder_hash, open_lenders
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import MANIFEST_NAME, Manifest, Recipe, SourceFile, dump_json
from wds_load.format.progress import (
    BuildPlan,
    generation_after,
    plan_path,
)
from wds_load.index.build_files import check_files_present, is_work_file, read_plan
from wds_load.storage import Store
from wds_load.terminal import counted, printable


def commit_plan(
    job: Job, check: ContentCheck | None
) -> tuple[BuiltDataset | None, BuildPlan | None]:
    """The dataset in OUT, and the plan that adds to it: `None` if it has all of the source."""
    out = job.out
    base = BuiltDataset.find(out)
    begun = read_plan(out, generation_after(base.manifest if base else None))
    if begun and not is_outdated(begun):
        job.source.recall(begun.surveys)
    sources = scan_sources(job.source, job.source.files)
    # The loop goes round again only after a step of another worker's: its plan, or its manifest.
    while True:
        base = BuiltDataset.find(out)
        generation = generation_after(base.manifest if base else None)
        plan = read_plan(out, generation)
        settings = _settings_to_store(job, base.manifest if base else plan)
        wanted = replace(_outline(job, settings, sources), generation=generation)
        if base:
            _check_whole(base)
            wanted = _added_to(base, job, wanted, check)
            if not any(file.rows for file in wanted.sources):
                _say_left_out(job.source.left_out(wanted.sources, 0, {}).get("left_out", {}))
                return base, None
        if plan and is_outdated(plan):
            _replace_plan(job, plan, wanted, base)
            continue
        if plan is None:
            if not base and not is_free(out):
                continue
            plan = _complete_plan(job, wanted, base)
            if not plan.units:
                _say_left_out(plan.left_out)
                if not base:
                    raise DatasetError("every row is left out, so there is no dataset")
                return base, None
            if not out.compare_and_swap(plan_path(generation), dump_json(plan), None):
                continue
        if job.is_overtaken(base):
            continue
        changes = setting_changes(plan, wanted)
        changes += source_changes(plan.sources, wanted.sources, whole=True)
        refuse_to_resume(changes, job, plan)
        if stored_tokenizer(out, plan) is None:
            out.write(plan.tokenizer.file.path, job.model.vocabulary.definition.encode())
        return base, plan


def trial_plan(job: Job) -> BuildPlan:
    """The plan of a dry run, under the rules of a build. It reads no weights and writes nothing."""
    base = BuiltDataset.find(job.out) if job.config.append else None
    weights = base.manifest.vision.weights if base else ""
    vision = replace(job.model.vision, hash_weights=lambda: weights)
    job = replace(job, model=replace(job.model, vision=vision))
    settings = job.stored_settings(base.manifest.settings.get("dtype") if base else None)
    plan = _outline(job, settings, scan_sources(job.source, job.source.files))
    if base:
        plan = _added_to(base, job, plan, ContentCheck(job))
        if not any(file.rows for file in plan.sources):
            return plan
    return _with_units(job, plan, base)


def check_same_settings(job: Job, recipe: Recipe) -> None:
    """Refuse a command that would not make the samples as those of this dataset were made."""
    refuse_changes(
        _lasting_changes(recipe, _outline(job, _settings_to_store(job, recipe), ())),
        f"{job.out.url} was built with other settings",
        "Give the flags of its build.",
    )


def _outline(job: Job, settings: dict[str, Any], sources: tuple[SourceFile, ...]) -> BuildPlan:
    """The job's plan, so far without its units and fingerprint."""
    model = job.model
    return BuildPlan(
        model=model.name,
        fingerprint="",
        tokenizer=model.tokenizer_info(),
        vision=model.vision.info(),
        layout=dataclasses.asdict(model.layout.settings),
        chat_template=model.layout.chat_template,
        settings=settings,
        sources=sources,
        units=(),
    )


def _settings_to_store(job: Job, existing: Recipe | None) -> dict[str, Any]:
    if existing is None and job.config.reuse:
        existing = open_lenders(job.config.reuse)[0].recipe
    dtype_so_far = existing.settings.get("dtype") if existing else None
    return job.stored_settings(choose_dtype(job, dtype_so_far))


def _lasting_changes(old: Recipe, new: BuildPlan) -> list[str]:
    """The settings that differ, less those that are only of the files that one build adds."""
    own = {name: old.settings.get(name) for name in ("split", "split_of", *CHOICES)}
    return setting_changes(old, replace(new, settings=new.settings | own))


def _complete_plan(job: Job, outline: BuildPlan, base: BuiltDataset | None) -> BuildPlan:
    if job.config.reuse:
        _check_lender(job, outline, base)
    plan = _with_units(job, outline, base)
    _check_enough_rows(job, plan, base)
    so_far = base.manifest.fingerprint if base else ""
    fingerprint = hashlib.sha256(dump_json(replace(outline, model="")) + so_far.encode())
    surveys = job.source.saved_scans(plan.units)
    return replace(plan, surveys=surveys, fingerprint=fingerprint.hexdigest())


def _with_units(job: Job, outline: BuildPlan, base: BuiltDataset | None) -> BuildPlan:
    """The plan with the units of its source files. Refuses files that cannot be built or added."""
    refuse_unknown_exclusions(job, base)
    if base:
        refuse_other_layout(job, base)
        refuse_copies(job, base, outline.sources)
    paths = {file.path for file in outline.sources if file.rows}
    files = [file for file in job.source.files if file.path in paths]
    if not files:
        raise DatasetError(f"there is nothing to build: {outline.sources[0].path} has no rows")
    group_by = job.config.group_by
    for file in files:
        columns = job.source.scan(file).columns
        if group_by and top_column(group_by, columns) not in columns:
            raise DatasetError(f"--group-by {group_by}: {file.path} has only {', '.join(columns)}")
    units = make_units(job.source, files, job.config.limit)
    return without_left_out_rows(job, replace(outline, units=units), base)


def _check_lender(job: Job, outline: BuildPlan, base: BuiltDataset | None) -> None:
    """Compare a build with that of `--reuse`, whose rules a new one of rows goes on under."""
    lender = open_lenders(job.config.reuse)[0]
    url = lender.store.url
    if encoder_hash(lender.recipe) != encoder_hash(outline):
        _warn(f"{url} has another encoder or --dtype, so every image is encoded")
    if base or job.inputs:
        return
    lent = lent_lineage(job.config)
    if lent.unrepeatable and not job.config.drop_filters:
        raise DatasetError(
            f"{url} was chosen by {min(lent.unrepeatable)}, and does not say which of these rows "
            "that would keep. Add --drop-filters to build them all, and then choose from that"
        )
    check_splits_given(url, lender.recipe.settings, job.config)
    if "model" not in job.config.given:
        _check_lent_flags(job, outline, lender)
    if lender.recipe.settings.get("join") and not job.config.join:
        _warn(f"{url} has joined columns, which are left behind unless --join is given again")
    if is_outdated(lender.recipe) and is_rewrite(lender.recipe):
        _warn(f"an earlier release rewrote {url}: only its last rewrite's filters are known")
    if absent := Counter(f.path for f in lent.files) - Counter(f.path for f in outline.sources):
        command = shlex.join(["wds-build", "OTHER", job.out.url, "--append", "--reuse", url])
        _warn(f"SOURCE lacks {url}'s {min(absent)}. To add rows that lie elsewhere: {command}")


def _check_lent_flags(job: Job, outline: BuildPlan, lender: Lender) -> None:
    """Refuse to take a lender's flags if some are stored only by their effect, as --encoder is."""
    old = lender.recipe
    chosen = {name: outline.settings.get(name) for name in CHOICES}
    changes = setting_changes(replace(old, settings=old.settings | chosen), outline)
    if isinstance(old, Manifest):
        unstored = old.statistics.get("unstored_flags", [])
        # An earlier release does not say whether an append had a --split of its own.
        may_be_appended = is_outdated(old) and len(old.index) > 1
        if may_be_appended and any(shard.split != "train" for shard in old.shards):
            unstored = ["--split-of"]
        changes += [f"{flag} was not stored, and may be needed" for flag in unstored]
    given = tuple(f"{flag_of(name)} was " for name in job.config.given)
    refuse_changes(
        [change for change in changes if not change.startswith(given)],
        f"{lender.store.url} does not hold all of its flags",
        "Give --model, and the other flags of its build.",
    )


def _replace_plan(job: Job, old: BuildPlan, outline: BuildPlan, base: BuiltDataset | None) -> None:
    """Put today's plan in the place of an earlier release's, unless another worker just has.

    Every unit is made again. Today's rules may find other files, and ask for more flags or other
    columns, so only the encoder and the other flags that the build had must be the same.
    """
    out = job.out
    sizes = {file.path: file.size for file in outline.sources}
    defaults = BuildConfig().stored(Affects.TOKENS, Affects.SPLITS, Affects.SHARDS)
    given = [
        name for name, value in defaults.items() if old.settings.get(name) not in (None, value)
    ]
    flags = map(flag_of, [*given, *job.config.stored(Affects.IMAGES)])
    changes = setting_changes(old, outline, [ENCODER, WEIGHTS, *flags])
    if not any(sizes.get(file.path) == file.size for file in old.sources):
        changes.append("SOURCE has none of its files as they were")
    refuse_to_resume(changes, job, old)
    plan = replace(_complete_plan(job, outline, base), earlier=(*old.earlier, old))
    path = plan_path(old.generation)
    with suppress(MissingFileError):
        stored = out.read(path)
        is_still_old = json.loads(stored)["fingerprint"] == old.fingerprint
        if is_still_old and out.compare_and_swap(path, dump_json(plan), stored):
            _warn(
                "an earlier release began this build: its finished units are made again by "
                "today's rules, from their rows and stored codes"
            )


def _check_whole(base: BuiltDataset) -> None:
    out = base.store
    check_files_present(out, base.manifest, out.list())
    if stored_tokenizer(out, base.manifest) is None:
        path = out.describe(base.manifest.tokenizer.file.path)
        raise DatasetError(f"{path} is damaged: run with --repair")


def _added_to(
    base: BuiltDataset, job: Job, wanted: BuildPlan, check: ContentCheck | None
) -> BuildPlan:
    """The plan for the source files that the dataset lacks. Refuses any other difference."""
    holds = f"{job.out.url} holds a finished dataset, and this is not the same one"
    remedy = f"Undo that, or {reuse_remedy(job.config)}"
    old = base.manifest
    known = {file.path for file in old.sources}
    if job.config.append:
        check_rules(job, base)
        wanted = replace(wanted, settings=continued_settings(old, wanted.settings))
        how = "Give each its old value, which rows get with no --model. Or merge: "
        refuse_changes(_lasting_changes(old, wanted), holds, how + merge_remedy(base, job.inputs))
        files = _files_of_rows(base, wanted.sources)
        known.update(file.path for file in files)
        old = replace(old, sources=tuple(file for file in files if file.fingerprint))
        changes = source_changes(old.sources, wanted.sources, whole=False)
        hint = "For another file of that name, build it alone and --append that with --new-ids. "
    else:
        changes = setting_changes(old, wanted)
        changes += source_changes(old.sources, wanted.sources, whole=True)
        has_new = any(file.path not in known for file in wanted.sources)
        hint = "To add new files, use --append. " if has_new else ""
    refuse_changes(changes, holds, hint + remedy)
    if check:
        refuse_changes(check.of_dataset(old), holds, remedy)
    if check and is_outdated(old):
        _warn(f"an earlier release began {job.out.url}, and its samples stay as they are")
    added = tuple(file for file in wanted.sources if file.path not in known)
    return replace(wanted, model=old.model, sources=added)


def _files_of_rows(base: BuiltDataset, offered: Sequence[SourceFile]) -> list[SourceFile]:
    """The files of rows that a dataset came from. Of several with one path, the one on offer."""
    on_offer = {(file.path, file.fingerprint) for file in offered}
    in_order = sorted(base.lineage.files, key=lambda f: (f.path, f.fingerprint) in on_offer)
    return list({file.path: file for file in in_order}.values())


def _say_left_out(counts: Mapping[str, int]) -> None:
    for reason, count in counts.items():
        print(f"{counted(count, 'row')} of SOURCE left out by {reason}", file=sys.stderr)


def is_free(out: Store) -> bool:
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


def _check_enough_rows(job: Job, plan: BuildPlan, base: BuiltDataset | None) -> None:
    """Check `--expect` against the source's row counts, so a missing file fails at the start."""
    expect = dict(job.config.expect)
    loss_on = job.config.loss_on
    may_divide_rows = loss_on == "each" or (loss_on is None and job.model.layout.chat_template)
    if not expect or may_divide_rows:
        return
    tasks = {file.path: job.source.task(file) for file in job.source.files}
    rows: Counter[str | None] = Counter()
    for shard in base.manifest.shards if base else ():
        rows[shard.task] += shard.samples
    for unit in plan.units:
        rows[tasks[unit.file]] += unit.rows
    if None in rows:  # some rows name their own tasks
        return
    short = [
        f"{task} has {rows[task]} rows, not {n}" for task, n in expect.items() if rows[task] < n
    ]
    if short:
        names = ", ".join(sorted(map(str, rows)))
        raise DatasetError(f"--expect is not met: {'; '.join(short)} (the tasks are {names})")


def _warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)
