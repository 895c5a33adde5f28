"""`--dry-run`: the whole build, with zeros for codes and nothing stored."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np

from wds_build.encoders import Pixels
from wds_build.notices import NoticeCounter, refuse_notices
from wds_build.output.report import Report, describe
from wds_build.output.shard_writer import PackedShard
from wds_build.output.tally import Tally, split_by_name
from wds_build.pipeline.pipeline import Pipeline
from wds_build.run.devices import CPU_PATCH_BUDGET, choose_workers
from wds_build.run.job import Job
from wds_build.run.units import plan_units, survey_sources
from wds_build.run.worker import build_units
from wds_load.terminal import Progress, format_size, printable


def dry_run(job: Job) -> Report:
    """Print the report, and only then raise what a build would."""
    vision = job.drafter.model.vision

    def zeros(images: Sequence[Pixels]) -> Pixels:
        positions = sum(image.size for image in images) // (3 * vision.geometry.step**2)
        return np.zeros((positions, vision.codes.position_bytes), np.uint8)

    sources = survey_sources(job.source)
    units = plan_units(job, sources)
    rows, seen, tally = sum(unit.rows for unit in units), count(1), Tally()
    kinds: Counter[str] = Counter()
    ignore, of_files = job.source.settings.ignore, job.source.containers.notices
    notices = NoticeCounter(ignore).add(of_files)
    pipeline = Pipeline(job.drafter, zeros, choose_workers(job, 1), CPU_PATCH_BUDGET)
    # Only the sidecars are wanted, and shards this small never reach a temporary file.
    trial = replace(job, skip_bad_rows=True, shard_size=min(job.shard_size, 1 << 20))

    def on_row(fault: str) -> None:
        progress.update(next(seen))
        if fault:
            print(printable(fault))

    with (
        Progress(rows, "rows") as progress,
        closing(build_units(trial, pipeline, enumerate(units), on_row)) as made,
    ):
        for item in made:
            if isinstance(item, PackedShard):
                tally.add(item.task, item.split, item.table)
            else:
                kinds.update(reject.kind for reject in item.rejects)
                notices.add(item.notices)
    statistics = tally.statistics(rows, kinds, notices.counts())
    files = (file.path for file in job.source.files)
    statistics["split_by_name"] = split_by_name(files, job.splits, {})
    statistics |= job.source.left_out(sources, rows, {})
    size = format_size(statistics["bytes"])
    text = describe(statistics, job.proof)
    text += f"\n\ndry run: nothing was written. Expect {size} of shards."
    if kinds and not job.skip_bad_rows:
        text += "\nWithout --on-error skip, a build would stop at the first bad row."
    print(text)
    tally.check(statistics, job.expect)
    if job.strict:
        refuse_notices(of_files, ignore)
    return replace(Report.of(statistics, text), finished=False)
