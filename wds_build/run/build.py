"""One run of the command: join the build, do this process's part, and finish it if it is done."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial

from wds_build.model.model import Settled
from wds_build.output.report import Report, describe
from wds_build.output.sweep import sweep
from wds_build.output.tally import check_expected
from wds_build.output.timings import read_timings
from wds_build.run.agreement import agree_on_plan, start_again, unfinished
from wds_build.run.changes import ContentCheck, refuse
from wds_build.run.children import Child, run_children
from wds_build.run.devices import choose_devices, choose_workers
from wds_build.run.existing import Base
from wds_build.run.finish import finish
from wds_build.run.job import Job
from wds_build.run.launch import BuildPart, local_rank
from wds_build.run.meter import Meter
from wds_build.run.worker import work
from wds_load.errors import DatasetError, StoreError
from wds_load.format.manifest import REJECTS_NAME
from wds_load.format.progress import BuildPlan, generation_after
from wds_load.index.build_files import done_units, read_markers, read_plan
from wds_load.terminal import counted, format_size, printable


def build_part(job: Job, part: BuildPart) -> Report:
    """Do this part of the build, and finish the dataset if nothing is left to do."""
    out, check = job.out, ContentCheck(job.source)
    if job.device:
        choose_devices(job)  # to refuse a wrong one before anything is written
    # Reading rows again can take minutes, so one part does it, and then whoever finishes.
    base, plan = agree_on_plan(job, check if part.index == 0 else None)
    if plan is None:
        assert base.manifest is not None
        sweep(out, wrote=False)
        check_expected(base.manifest.statistics.get("tasks", {}), job.expect)
        samples = counted(base.manifest.samples, "sample")
        said = f"{printable(out.url)} is already finished: {samples}"
        return Report.of(base.manifest.statistics, said)
    try:
        _do_part(job, base, plan, part, check)
        left = len(plan.units) - len(done_units(out, plan))
        if not left:
            finish(job, base, plan, check)
        elif not base.is_replaced(out):
            return Report(
                f"part {part} is done, and {left:,} of {len(plan.units):,} units are left to the "
                f"others: the last to end finishes {printable(out.url)}"
            )
    except DatasetError as error:
        # Whoever finishes first sweeps away files that this worker may have been using.
        if not _is_overtaken(job, base):
            if isinstance(error, StoreError):
                raise StoreError(f"{error}\nWhat is done is kept: run again to resume.") from None
            raise
    return _conclude(job, plan)


def serve(job: Job, child: Child) -> None:
    """The work of one device, in a process that `build` started once it had agreed on the plan."""
    base, plan = Base.read(job.out), read_plan(job.out, child.generation)
    if plan is None or generation_after(base.manifest) != plan.generation:
        return
    job.source.containers.recall(plan.surveys)
    try:
        units = child.units()
        work(job, base, plan, units, name=child.name, device=child.device, workers=child.workers)
    except DatasetError:
        if not _is_overtaken(job, base):
            raise


def _do_part(
    job: Job,
    base: Base,
    plan: BuildPlan,
    part: BuildPart,
    check: ContentCheck,
) -> None:
    done = done_units(job.out, plan)
    if done and part.index == 0:
        changes = check.of_units(plan, read_markers(job.out, plan, done), strict=True)
        refuse(changes, unfinished(job.out), start_again(job.out, plan))
        print(f"resuming: {len(done):,} of {len(plan.units):,} units are done", file=sys.stderr)
    skipped = set(done)
    units = [unit for unit in part.units(plan.units) if unit not in skipped]
    if not units:
        return
    devices = choose_devices(job, sum(plan.units[unit].rows for unit in units))[: len(units)]
    if len(devices) > 1 and job.arguments is None:
        devices = devices[:1]
        print(
            f"building on {devices[0]} alone, since other processes cannot be given this call's "
            "objects: for more, run the script under torchrun",
            file=sys.stderr,
        )
    name, workers = str(part.index), choose_workers(job, len(devices))
    meter = Meter(job.out, plan, done)
    with nullcontext() if local_rank() else meter.showing():
        if len(devices) > 1 and job.arguments:
            in_hand = partial(_unfinished_rows, job, plan)
            work_list = name, devices, units, plan.generation, workers, in_hand
            run_children(job.arguments, *work_list, Settled.of(job.drafter.model))
            return
        work(job, base, plan, units, name=name, device=devices[0], workers=workers, meter=meter)


def _unfinished_rows(job: Job, plan: BuildPlan, numbers: Sequence[int]) -> str:
    """The rows of those of the units that have no marker, in words."""
    done = set(done_units(job.out, plan))
    units = [plan.units[number] for number in numbers if number not in done]
    return "; ".join(f"{unit.file}, rows {unit.start} to {unit.end - 1}" for unit in units)


def _is_overtaken(job: Job, base: Base) -> bool:
    """Whether another worker has finished the dataset since `base` was read."""
    with suppress(StoreError):
        return base.is_replaced(job.out)
    return False


def _conclude(job: Job, plan: BuildPlan) -> Report:
    out = job.out
    manifest = Base.read(out).manifest
    built = {(file.path, file.fingerprint) for file in manifest.sources} if manifest else set()
    if manifest is None or not built >= {(f.path, f.fingerprint) for f in plan.sources}:
        raise DatasetError(f"something else changed {out.url} during this build: name another OUT")
    sweep(out, wrote=True)
    check_expected(manifest.statistics["tasks"], job.expect)
    text = describe(manifest.statistics, job.proof, read_timings(out).workers)
    size = format_size(sum(shard.tar.size for shard in manifest.shards))
    text += f"\n\nfinished {printable(out.url)}: {counted(len(manifest.shards), 'shard')}, {size}"
    if manifest.rejects:
        text += f"\nthe rejects are in {printable(out.describe(REJECTS_NAME))}"
    return Report.of(manifest.statistics, text)
