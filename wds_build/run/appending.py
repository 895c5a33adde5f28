"""Adding to a dataset under its own rules: the settings that go on, and the rows that stay out.

Built datasets as SOURCE are chosen from by `rewrite.choice`. Rows have no index, so where the
dataset has rules they are looked at once before the build, with no encoder, and the plan lists only
those that stay.
"""

import posixpath
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from wds_build.pipeline.identity import Receipt
from wds_build.pipeline.pipeline import BuiltSample
from wds_build.readers.layouts import split_ending
from wds_build.rewrite.choice import lent_lineage, rules_of, spared_rows, standing_rules
from wds_build.rewrite.content import Candidate, LeftOut, sift, trajectory_of
from wds_build.rewrite.datasets import EARLIER_REWRITE, BuiltDataset, Lineage, is_outdated
from wds_build.rewrite.source import DatasetSource
from wds_build.run.changes import reuse_remedy
from wds_build.run.job import Job, hash_receipts, read_receipts
from wds_build.run.worker import build_samples, trial_pipeline
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest, SourceFile
from wds_load.format.progress import BuildPlan, Unit
from wds_load.format.record import origin_of
from wds_load.format.sample import Sample
from wds_load.index.filters import meets, where_columns
from wds_load.reading.samples import read_samples
from wds_load.storage import FileInfo, redact
from wds_load.terminal import tracked

#: The settings of how samples were chosen and joined, for which a dataset's lineage speaks.
CHOICES = ("where", "decontaminate", "dedupe", "new_ids", "splits", "join", "join_on")

# By source file and row: what was read, and why it is left out.
_LeftOutRows = defaultdict[str, dict[int, tuple[Receipt, LeftOut]]]

_TRIED_SAMPLES = 1000


def continued_settings(base: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a run that appends to that dataset, given the run's own."""
    settings = dict(given) | {n: base.settings[n] for n in CHOICES if base.settings.get(n)}
    if given.get("join"):
        settings["join"] = [*dict.fromkeys([*settings["join"], *given["join"]])]
    return settings


def check_rules(job: Job, base: BuiltDataset) -> None:
    """Refuse an append with a filter that the stored samples did not pass, or that lacks one."""
    before = base.lineage
    if "--decontaminate" in before.unrepeatable and not before.held_out:
        if not job.config.decontaminate:
            raise DatasetError(f"{job.out.url} was made with --decontaminate: give that flag again")
        return
    after = before.extended(_given_rules(job))
    if (after.where, after.held_out) != (before.where, before.held_out):
        raise DatasetError(
            f"{job.out.url} was not chosen by this --where or --decontaminate, and an append takes "
            "no sample out. Leave the flag out, since the dataset's own rules apply without it, "
            "and then choose from the whole with a rewrite"
        )


def refuse_unknown_exclusions(job: Job, base: BuiltDataset | None) -> None:
    """Refuse to put samples together with a dataset that does not say which it has taken down."""
    datasets = [*job.inputs, base] if base else job.inputs
    lineages = {each.store.url: each.lineage for each in datasets if base or len(datasets) > 1}
    if job.config.reuse:
        lineages[redact(job.config.reuse)] = lent_lineage(job.config)
    for url, lineage in lineages.items():
        causes = lineage.unrepeatable & {"--exclude", EARLIER_REWRITE}
        if causes and not job.config.drop_filters:
            raise DatasetError(
                f"{url} has lost samples to {min(causes)}, under a release that did not record "
                "which, so they could come back. Make it again with this release's --exclude, and "
                "use that in its place. Or add --drop-filters, if nothing taken down is in SOURCE"
            )


def refuse_copies(job: Job, base: BuiltDataset, added: Sequence[SourceFile]) -> None:
    """Refuse a file whose rows the dataset has, from under another root or in another form."""
    if job.inputs or base.lineage.dedupe:
        return
    by_rows: dict[int, list[SourceFile]] = defaultdict(list)
    for old in base.lineage.files:
        by_rows[old.rows].append(old)
    for new in added:
        alike = [old for old in by_rows[new.rows] if _may_be_copy(new, old)]
        if not alike:
            continue
        rows = read_receipts(job.source, FileInfo(new.path, new.size), with_files=True)
        content = hash_receipts(receipt for _, receipt in rows)
        for old in alike:
            # An earlier release's hash has no part for the files that rows name.
            if content.startswith(old.content):
                raise DatasetError(
                    f"{new.path} has the rows of {old.path}, which the dataset has already: give "
                    f"the --source-root of its build, or --skip-file {shlex.quote(new.path)}"
                )


def _may_be_copy(new: SourceFile, old: SourceFile) -> bool:
    """Whether two files of equally many rows are worth comparing. One row in common is no sign."""
    new_stem, new_ending = split_ending(posixpath.basename(new.path))
    old_stem, old_ending = split_ending(posixpath.basename(old.path))
    is_alike = new.fingerprint == old.fingerprint or (
        new_ending != old_ending and bool(old.content)
    )
    return is_alike and new.rows > (0 if new_stem == old_stem else 1)


def lineage_of(job: Job, base: BuiltDataset | None) -> Lineage:
    """That of the dataset which the job makes, or makes of `base`."""
    if isinstance(job.source, DatasetSource):
        return job.source.choice.lineage()
    return standing_rules(job.config, base).extended(_given_rules(job))


def _given_rules(job: Job) -> Lineage:
    return rules_of(job.config, [BuiltDataset.open(each) for each in job.config.decontaminate])


def without_left_out_rows(job: Job, plan: BuildPlan, base: BuiltDataset | None) -> BuildPlan:
    """The plan without the rows that the dataset's rules keep out. It may have no unit left."""
    if job.inputs:
        return plan
    rules = lineage_of(job, base)
    # Datasets that were split by other seeds may hold out what this one's seed would not.
    check_splits = bool(base and base.manifest.settings.get("splits"))
    if not (rules.where or rules.dedupe or rules.held_out or rules.excluded or check_splits):
        return plan
    left_out = _find_left_out(job, plan, rules, base, check_splits)
    units = tuple(_narrowed(plan.units, left_out))

    # A file's hash covers all of its rows, so that of those which no unit has starts here.
    sources = []
    for file in plan.sources:
        receipts = [receipt for receipt, _ in left_out[file.path].values()]
        sources.append(replace(file, content=hash_receipts(receipts)) if receipts else file)
    counts = Counter(why.value for rows in left_out.values() for _, why in rows.values())
    return replace(plan, units=units, sources=tuple(sources), left_out=dict(counts))


def _narrowed(units: Sequence[Unit], left_out: _LeftOutRows) -> Iterator[Unit]:
    for unit in units:
        rows = range(unit.start, unit.end) if unit.only is None else unit.only
        kept = tuple(row for row in rows if row not in left_out[unit.file])
        if kept:
            yield unit if len(kept) == len(rows) else replace(unit, only=kept)


def _find_left_out(
    job: Job, plan: BuildPlan, rules: Lineage, base: BuiltDataset | None, check_splits: bool
) -> _LeftOutRows:
    found: _LeftOutRows = defaultdict(dict)
    names = {name for where in rules.where for name in where_columns(where)}
    _check_columns(job, names)
    like = BuiltDataset(job.out, Manifest(**plan.recipe(), shards=(), index=()))
    places: list[tuple[str, Receipt]] = []
    spared = spared_rows(job.config)

    def candidates() -> Iterator[Candidate]:
        # Bad rows stay in the plan, and the build deals with them.
        trial = job.with_options(on_error="skip", strict=False)
        results = build_samples(trial, trial_pipeline(job), enumerate(plan.units))
        with closing(results):
            # Of a row's samples, the last has all of its turns.
            built = (each for each in results if isinstance(each, BuiltSample))
            last = (each for each in built if "answer" not in each.sample.details)
            for each in tracked(last, plan.rows, "rows"):
                sample, receipt = each.sample, each.pending.receipt
                file = sample.record["file"]
                columns = {name: [sample.columns.get(name)] for name in names}
                if all(meets(columns, where)[0] for where in rules.where):
                    places.append((file, receipt))
                    is_spared = not base and spared[file, sample.content_hash] > 0
                    if is_spared:
                        spared[file, sample.content_hash] -= 1
                    yield Candidate(sample, like, sample.split, 0, receipt.cells, is_spared)
                else:
                    found[file][receipt.number] = (receipt, LeftOut.WHERE)

    reasons = sift(candidates(), rules, base, check_splits, sources=())
    for (file, receipt), reason in zip(places, reasons, strict=True):
        if reason:
            found[file][receipt.number] = (receipt, reason)
    return found


def _check_columns(job: Job, names: set[str]) -> None:
    """Refuse rows that would all be left out, only because they lack a column of `--where`."""
    config = job.config
    missing = names - set(config.keep_columns)
    if missing and not (config.join or job.source.may_give_codes):
        raise DatasetError(
            f"the dataset was chosen by the column {min(missing)}, which these rows will not have: "
            "add --join with its values. To compute those, first build the rows alone, with "
            "--drop-filters beside any --reuse"
        )


def refuse_other_layout(job: Job, base: BuiltDataset) -> None:
    """Refuse to add to an earlier release's samples if today's rules lay those out otherwise."""
    if not is_outdated(base.manifest):
        return
    count = base.manifest.samples
    rows = np.linspace(0, count - 1, min(count, _TRIED_SAMPLES)).astype(np.int64)
    builder = job.builder
    for stored in read_samples(base.catalog, rows):
        with suppress(BadRow):
            draft = builder.draft(trajectory_of(stored, base), origin_of(stored), before=stored)
            today = builder.finish(builder.prepare(draft), [])
            if _tokens_and_loss(today) == _tokens_and_loss(stored):
                continue
        raise DatasetError(
            f"an earlier release built {job.out.url}, and today's rules give its sample "
            f"{stored.sample_id} other tokens or another loss, so the two cannot be mixed. "
            f"Instead, {reuse_remedy(job.config)}"
        )


def _tokens_and_loss(sample: Sample) -> list[tuple[bytes, bytes]]:
    return [(side.stored_ids.tobytes(), side.labels.tobytes()) for side in sample.sequences]
