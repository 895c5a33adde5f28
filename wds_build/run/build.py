"""One run of a job: join the build, do this process's part, and finish the dataset if it is done.

`dry_run` is the same work with zeros for codes and nothing stored.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count

from wds_build.notices import refuse_notices
from wds_build.rewrite.datasets import BuiltDataset
from wds_build.run.agreement import check_same_settings, commit_plan, trial_plan
from wds_build.run.changes import ContentCheck, refuse_to_resume
from wds_build.run.children import Child, ChildTask, run_children
from wds_build.run.cluster import Cluster
from wds_build.run.devices import BuildPart, choose_devices, choose_workers, local_rank, take_device
from wds_build.run.finish import finish, summarise
from wds_build.run.job import Job
from wds_build.run.report import (
    Report,
    StatisticsCounter,
    check_expected,
    format_report,
    read_timings,
)
from wds_build.run.shards import ClosedShard
from wds_build.run.worker import Worker, build_shards, trial_pipeline
from wds_load.errors import DatasetError, StoreError
from wds_load.format.manifest import REJECTS_NAME, Manifest
from wds_load.format.progress import BuildPlan, BuildProgress
from wds_load.index.build_files import clean_up, done_units, read_markers
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import Store
from wds_load.terminal import Progress, counted, format_size, printable

# A dry run wants only the sidecars, and shards this small never reach a temporary file.
_DRY_RUN_SHARD_BYTES = 1 << 20

_HOW_TO_RESUME = "run the same command again, on any number of workers: what is done is kept."
_MAX_LISTED_RANGES = 8
# A process that is told to end does not wait long for its store.
_LISTING_SECONDS = 5
_REDRAW_SECONDS = 0.25
_REDRAWS_A_LISTING = 20


def build_part(job: Job, part: BuildPart, cluster: Cluster | None = None) -> Report:
    """Do this part of the build, here or on the cluster, and finish the dataset if it is done."""
    out = job.out
    check = ContentCheck(job)
    if job.config.device and not cluster:
        choose_devices(job)  # to refuse a wrong one before anything is written
    planned = cluster.prepare(job) if cluster else job
    # Reading rows again can take minutes, so one part does it, and then whoever finishes.
    base, plan = commit_plan(planned, check if part.index == 0 else None)
    if plan is None:
        assert base is not None
        return _report_already_finished(job, base.manifest)
    try:
        done = set(done_units(out, plan))
        if done and part.index == 0:
            changes = check.of_units(plan, read_markers(out, plan, sorted(done)), strict=True)
            refuse_to_resume(changes, job, plan)
            print(f"resuming: {len(done):,} of {len(plan.units):,} units are done", file=sys.stderr)
        units = [unit for unit in part.units(plan.units) if unit not in done]
        with _telling_what_remains(job, base, plan):
            if units and cluster:
                cluster.build(job, plan, units)
            elif units:
                _build_here(job, plan, str(part.index), units, done)
        remaining = _describe_remaining(out, plan)
        if not remaining:
            finish(job, base, plan, check)
        elif not job.is_overtaken(base):
            return Report(
                f"part {part} is done, and {remaining}\nThe last part to end finishes the dataset. "
                f"If one has failed, {_HOW_TO_RESUME}"
            )
    except DatasetError as error:
        # Whoever finishes first cleans up files that this worker may have been using.
        is_overtaken = False
        with suppress(StoreError):
            is_overtaken = job.is_overtaken(base)
        if not is_overtaken:
            if isinstance(error, StoreError):
                raise StoreError(f"{error}\nWhat is done is kept: run again to resume.") from None
            raise
    return _report_finished(job, plan)


def build_as_child(job: Job, plan: BuildPlan, child: Child) -> None:
    """Build the units that the child is given, under the plan that its parent has committed to."""
    job.source.recall(plan.surveys)
    task = child.task
    if task.device is None:
        _check_machine(job, plan)
    device = task.device or take_device(choose_devices(job))
    worker = Worker(job, plan, name=task.name, device=device, threads=task.threads)
    for units in child.runs():
        worker.build(units, on_unit=child.on_unit)


def _check_machine(job: Job, plan: BuildPlan) -> None:
    """Refuse to work on a cluster's machine that sees another source or model, or cannot write."""
    sizes = {file.path: file.size for file in job.source.files}
    for file in plan.sources:
        if sizes.get(file.path) != file.size:
            raise DatasetError(f"its SOURCE lacks {file.path}, or has another file of that name")
    check_same_settings(job, plan)
    # The file is there, so this changes nothing, but it needs the right to write.
    job.out.compare_and_swap(plan.tokenizer.file.path, b"", None)


def _build_here(job: Job, plan: BuildPlan, name: str, units: Sequence[int], done: Set[int]) -> None:
    """Build the numbered units in this process, or in a child process for each device."""
    rows = sum(plan.units[unit].rows for unit in units)
    devices = choose_devices(job, rows)[: len(units)]
    if len(devices) > 1 and not job.config.is_portable:
        devices = devices[:1]
        print(
            f"building on {devices[0]} alone, since other processes cannot be given this call's "
            "objects: for more, run the script under torchrun",
            file=sys.stderr,
        )
    threads = choose_workers(job.config, len(devices))
    with _showing_progress(job.out, plan, done) as on_row:
        if len(devices) == 1:
            Worker(job, plan, name=name, device=devices[0], threads=threads).build(units, on_row)
        else:
            task = replace(ChildTask.of(job, plan), name=name, threads=threads)
            run_children(task, devices=devices, plan=plan, units=units)


@contextmanager
def _showing_progress(
    out: Store, plan: BuildPlan, done: Set[int]
) -> Iterator[Callable[[str], None]]:
    """Draw a bar: the rows of every worker's finished units, or those built here if it is ahead."""
    rows_here = sum(plan.units[unit].rows for unit in done)
    stopped = threading.Event()

    def on_row(fault: str) -> None:
        nonlocal rows_here
        rows_here += 1

    def draw() -> None:
        rows_stored = 0
        with Progress(plan.rows, "rows", rows_here) as progress:
            for redraw in count(1):
                if stopped.wait(_REDRAW_SECONDS):
                    return
                if redraw % _REDRAWS_A_LISTING == 0:
                    # If the store is really failing, a worker will say so.
                    with suppress(DatasetError):
                        rows_stored = sum(plan.units[unit].rows for unit in done_units(out, plan))
                progress.update(max(rows_here, rows_stored))

    with ThreadPoolExecutor(1) as pool:
        if not local_rank():  # of a machine's ranks, only the first draws
            pool.submit(draw)
        try:
            yield on_row
        finally:
            stopped.set()


def _describe_remaining(out: Store, plan: BuildPlan) -> str:
    """The units that have no completion marker, in words. Empty if there are none."""
    numbers = sorted(set(range(len(plan.units))).difference(done_units(out, plan)))
    if not numbers:
        return ""
    ranges: list[range] = []
    for number in numbers:
        start = ranges.pop().start if ranges and ranges[-1].stop == number else number
        ranges.append(range(start, number + 1))
    listed = [f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in ranges[:_MAX_LISTED_RANGES]]
    if len(ranges) > _MAX_LISTED_RANGES:
        listed.append("...")
    first = plan.units[numbers[0]]
    return printable(
        f"{len(numbers):,} of {len(plan.units):,} units remain in {out.url} "
        f"({', '.join(listed)}), from {first.file}, row {first.start}"
    )


@contextmanager
def _telling_what_remains(job: Job, base: BuiltDataset | None, plan: BuildPlan) -> Iterator[None]:
    """Say what remains after an error or Ctrl-C, and on the SIGTERM by which Slurm ends a job."""

    def print_remaining() -> None:
        with suppress(DatasetError):
            remaining = _describe_remaining(job.out, plan)
            if remaining and not job.is_overtaken(base):
                print(f"{remaining}\nTo go on, {_HOW_TO_RESUME}", file=sys.stderr, flush=True)

    def tell() -> None:
        thread = threading.Thread(target=print_remaining, daemon=True)
        thread.start()
        thread.join(_LISTING_SECONDS)

    def on_sigterm(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        tell()
        signal.raise_signal(signal.SIGTERM)

    is_main_thread = threading.current_thread() is threading.main_thread()
    takes_signal = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if takes_signal:
        signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    except StoreError:
        raise
    except (Exception, KeyboardInterrupt):
        tell()
        raise
    finally:
        if takes_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _report_already_finished(job: Job, manifest: Manifest) -> Report:
    clean_up(job.out, wrote=False)
    check_expected(manifest.statistics.get("tasks", {}), job.config.expect)
    text = f"{printable(job.out.url)} is already finished: {counted(manifest.samples, 'sample')}"
    return Report.of(manifest.statistics, text)


def _report_finished(job: Job, plan: BuildPlan) -> Report:
    out = job.out
    manifest = read_manifest(out)
    planned = {(file.path, file.fingerprint) for file in plan.sources}
    if not planned <= {(f.path, f.fingerprint) for f in manifest.sources}:
        raise DatasetError(f"something else changed {out.url} during this build: name another OUT")
    clean_up(out, wrote=True)
    check_expected(manifest.statistics["tasks"], job.config.expect)
    text = format_report(manifest.statistics, job.parity, read_timings(out).workers)
    size = format_size(sum(shard.tar.size for shard in manifest.shards))
    text += f"\n\nfinished {printable(out.url)}: {counted(len(manifest.shards), 'shard')}, {size}"
    if manifest.rejects:
        text += f"\nthe rejects are in {printable(out.describe(REJECTS_NAME))}"
    return Report.of(manifest.statistics, text)


def dry_run(job: Job) -> Report:
    """Print the bad rows and the report, and only then raise what a build would."""
    config = job.config
    plan = trial_plan(job)
    counter = StatisticsCounter()
    markers = []
    trial = job.with_options(
        on_error="skip", shard_size=min(config.shard_size, _DRY_RUN_SHARD_BYTES)
    )
    rows_seen = count(1)

    def on_row(fault: str) -> None:
        progress.update(next(rows_seen))
        if fault:
            print(printable(fault))

    with (
        Progress(plan.rows, "rows") as progress,
        closing(build_shards(trial, trial_pipeline(job), enumerate(plan.units), on_row)) as outputs,
    ):
        for output in outputs:
            if isinstance(output, ClosedShard):
                counter.add(output.shard, output.table)
            else:
                markers.append(output)
    statistics = summarise(job, BuildProgress(plan, tuple(markers)), counter, {})
    text = format_report(statistics, job.parity)
    size = format_size(statistics["bytes"])
    text += f"\n\ndry run: nothing was written. Expect {size} of shards."
    if statistics["rejects"] and config.on_error == "stop":
        text += "\nWithout --on-error skip, a build would stop at the first bad row."
    print(text)
    if plan.rows or not config.append:
        counter.check(statistics, config.expect)
    if config.strict:
        refuse_notices(job.source.notices, config.ignore)
    return replace(Report.of(statistics, text), finished=False)
