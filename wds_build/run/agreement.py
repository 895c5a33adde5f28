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
    Lineage,
    check_splits_given,
    is_outdated,
    is_shard,
)
from wds_build.run.appending import (
    CHOICES,
    check_rules,
    continued_settings,
    find_other_layout,
    refuse_copies,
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
from wds_build.run.job import BaseDataset, Job, plan_units, scan_sources, stored_tokenizer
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


def commit_plan(job: Job, check: ContentCheck | None) -> tuple[BaseDataset, BuildPlan | None]:
    """The dataset in OUT, and the plan that adds to it: `None` if it has all of the source."""
    out = job.out
    finished = BaseDataset.read(out).manifest
    begun = read_plan(out, generation_after(finished))
    if begun and not is_outdated(begun):
        job.source.recall(begun.surveys)
    ours = _plan_outline(job, scan_sources(job.source))
    # The loop goes round again only after a step of another worker's: its plan, or its manifest.
    while True:
        base = BaseDataset.read(out)
        generation = generation_after(base.manifest)
        plan = read_plan(out, generation)
        settings = _settings_to_store(job, base.manifest or plan)
        if base.manifest and job.config.append:
            settings = continued_settings(base.manifest, settings)
        wanted = replace(ours, settings=settings, generation=generation)
        if base.manifest:
            _check_whole(out, base.manifest)
            added = _added_sources(job, base.manifest, wanted, check)
            if not any(file.rows for file in added):
                _say_left_out(job.source.left_out(added, 0, {}).get("left_out", {}))
                return base, None
            wanted = replace(wanted, model=base.manifest.model, sources=added)
        if plan and is_outdated(plan):
            _replace_plan(job, plan, wanted, base.manifest)
            continue
        if plan is None:
            if not base.manifest and not is_free(out):
                continue
            plan = _complete_plan(job, wanted, base.manifest)
            if not plan.units:
                _say_left_out(plan.left_out)
                if not base.manifest:
                    raise DatasetError("every row is left out, so there is no dataset")
                return base, None
            if not out.compare_and_swap(plan_path(generation), dump_json(plan), None):
                continue
        if base.is_replaced(out):
            continue
        changes = setting_changes(plan, wanted)
        changes += source_changes(plan.sources, wanted.sources, whole=True)
        refuse_to_resume(changes, job, plan)
        if stored_tokenizer(out, plan.tokenizer.file) is None:
            out.write(plan.tokenizer.file.path, job.model.vocabulary.definition.encode())
        return base, plan


def trial_plan(job: Job) -> BuildPlan:
    """The plan of a dry run, under the rules of a build. It reads no weights and writes nothing."""
    base = BaseDataset.read(job.out).manifest if job.config.append else None
    vision = replace(job.model.vision, hash_weights=lambda: base.vision.weights if base else "")
    job = replace(job, model=replace(job.model, vision=vision))
    settings = job.stored_settings(base.settings.get("dtype") if base else None)
    plan = replace(_plan_outline(job, scan_sources(job.source)), settings=settings)
    if base:
        plan = replace(plan, sources=_added_sources(job, base, plan, ContentCheck(job)))
        if not any(file.rows for file in plan.sources):
            return plan
        refuse_copies(job, base, plan.sources)
    refuse_unknown_exclusions(job, base)
    return without_left_out_rows(job, replace(plan, units=plan_units(job, plan.sources)), base)


def check_same_settings(job: Job, manifest: Recipe) -> None:
    """Refuse a command that would not make the samples as those of this dataset were made."""
    wanted = replace(_plan_outline(job, ()), settings=_settings_to_store(job, manifest))
    refuse_changes(
        setting_changes(manifest, _with_settings_of(manifest, wanted)),
        f"{job.out.url} was built with other settings",
        "Give the flags of its build.",
    )


def _plan_outline(job: Job, sources: tuple[SourceFile, ...]) -> BuildPlan:
    """The job's plan, so far without its settings, units and fingerprint."""
    model = job.model
    return BuildPlan(
        model=model.name,
        fingerprint="",
        tokenizer=model.tokenizer_info(),
        vision=model.vision.info(),
        layout=dataclasses.asdict(model.layout.settings),
        chat_template=model.layout.chat_template,
        settings={},
        sources=sources,
        units=(),
    )


def _settings_to_store(job: Job, existing: Recipe | None) -> dict[str, Any]:
    if existing is None and job.config.reuse:
        existing = open_lenders(job.config.reuse)[0].recipe
    dtype_so_far = existing.settings.get("dtype") if existing else None
    return job.stored_settings(choose_dtype(job, dtype_so_far))


def _with_settings_of(recipe: Recipe, plan: BuildPlan) -> BuildPlan:
    """For comparing: the settings that are only of the files that one build adds may differ."""
    own = {name: recipe.settings.get(name) for name in ("split", "split_of", *CHOICES)}
    return replace(plan, settings=plan.settings | own)


def _complete_plan(job: Job, outline: BuildPlan, base: Manifest | None) -> BuildPlan:
    if job.config.reuse:
        _check_lender(job, outline, base)
    refuse_unknown_exclusions(job, base)
    if base and is_outdated(base):
        _check_same_layout(job, base)
    if base:
        refuse_copies(job, base, outline.sources)
    described = dump_json(replace(outline, model="")) + (base.fingerprint if base else "").encode()
    units = plan_units(job, outline.sources)
    plan = replace(
        outline,
        units=units,
        surveys=job.source.saved_scans(units),
        fingerprint=hashlib.sha256(described).hexdigest(),
    )
    plan = without_left_out_rows(job, plan, base)
    _check_enough_rows(job, plan, base)
    return plan


def _check_lender(job: Job, outline: BuildPlan, base: Manifest | None) -> None:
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
    if is_outdated(lender.recipe) and any(is_shard(file.path) for file in lender.recipe.sources):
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


def _check_same_layout(job: Job, base: Manifest) -> None:
    """Refuse to add to an earlier release's samples if today's rules lay those out otherwise."""
    if sample := find_other_layout(BuiltDataset(job.out, base), job.builder):
        raise DatasetError(
            f"an earlier release built {job.out.url}, and today's rules give its sample "
            f"{sample.sample_id} other tokens or another loss, so the two cannot be mixed. "
            f"Instead, {reuse_remedy(job.config)}"
        )


def _replace_plan(job: Job, old: BuildPlan, outline: BuildPlan, base: Manifest | None) -> None:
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


def _check_whole(out: Store, manifest: Manifest) -> None:
    check_files_present(out, manifest, out.list())
    tokenizer = manifest.tokenizer.file
    if stored_tokenizer(out, tokenizer) is None:
        raise DatasetError(f"{out.describe(tokenizer.path)} is damaged: run with --repair")


def _added_sources(
    job: Job, manifest: Manifest, wanted: BuildPlan, check: ContentCheck | None
) -> tuple[SourceFile, ...]:
    """The source files that the finished dataset lacks. Refuses any other difference from it."""
    holds = f"{job.out.url} holds a finished dataset, and this is not the same one"
    config = job.config
    remedy = f"Undo that, or {reuse_remedy(config)}"
    appends = config.append
    known = {file.path for file in manifest.sources}
    if appends:
        check_rules(job, manifest)
        files = _files_of_rows(job, manifest, wanted.sources)
        known.update(file.path for file in files)
        manifest = replace(manifest, sources=tuple(file for file in files if file.fingerprint))
    added = tuple(file for file in wanted.sources if file.path not in known)
    changes = source_changes(manifest.sources, wanted.sources, whole=not appends)
    if appends:
        settings = setting_changes(manifest, _with_settings_of(manifest, wanted))
        if settings:
            merge = merge_remedy(BuiltDataset(job.out, manifest), job.inputs)
            how = f"Give each its old value, which rows get with no --model. Or merge: {merge}"
            refuse_changes(settings, holds, how)
        hint = "For another file of that name, build it alone and --append that with --new-ids. "
    else:
        changes = setting_changes(manifest, wanted) + changes
        hint = "To add new files, use --append. " if added else ""
    refuse_changes(changes, holds, hint + remedy)
    if check:
        refuse_changes(check.of_dataset(manifest), holds, remedy)
    if check and is_outdated(manifest):
        _warn(f"an earlier release began {job.out.url}, and its samples stay as they are")
    return added


def _files_of_rows(
    job: Job, manifest: Manifest, offered: Sequence[SourceFile]
) -> tuple[SourceFile, ...]:
    """The files of rows that a dataset came from. Of several with one path, the one on offer."""
    on_offer = {(file.path, file.fingerprint) for file in offered}
    files = Lineage.read(job.out, manifest).files
    in_order = sorted(files, key=lambda file: (file.path, file.fingerprint) in on_offer)
    return tuple({file.path: file for file in in_order}.values())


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


def _check_enough_rows(job: Job, plan: BuildPlan, base: Manifest | None) -> None:
    """Check `--expect` against the source's row counts, so a missing file fails at the start."""
    expect = dict(job.config.expect)
    loss_on = job.config.loss_on
    may_divide_rows = loss_on == "each" or (loss_on is None and job.model.layout.chat_template)
    if not expect or may_divide_rows:
        return
    tasks = {file.path: job.source.task(file) for file in job.source.files}
    rows: Counter[str | None] = Counter()
    for shard in base.shards if base else ():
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
