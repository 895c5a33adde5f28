"""`build`, and all that it shares with the command: from a config to a job, and running that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from wds_build.config import BuildConfig
from wds_build.model import open_model
from wds_build.model.parity import check_parity
from wds_build.notices import refuse_notices
from wds_build.options import Affects
from wds_build.readers.layouts import MemoryRows
from wds_build.rewrite.datasets import BuiltDataset, check_apart, find_inputs
from wds_build.rewrite.source import open_rewrite
from wds_build.rows.source import RowSource
from wds_build.run.build import build_as_child, build_part, dry_run
from wds_build.run.children import Child
from wds_build.run.cluster import connect
from wds_build.run.devices import BuildPart, find_part
from wds_build.run.job import Job, read_recipe, stored_tokenizer
from wds_build.run.provenance import verify_provenance
from wds_build.run.repair import repair
from wds_build.run.report import Report
from wds_build.run.reuse import open_lenders, with_flags_of
from wds_load.dataset import Dataset
from wds_load.errors import DatasetError, UsageError
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import Location, Store, open_store

_NO_MODEL = "--model is required: a Hub name, a checkpoint's folder, or builtin"


def build(source: Any, out: Location, model: Location | None = None, **options: Any) -> Report:
    """Do what `wds-build` does. Each flag is an argument, as `validation_fraction=0.01`.

    `source` may also be a list of dicts or a `datasets.Dataset`, and `format` a function. A flag
    that may be repeated takes a list, and one of the form NAME=VALUE a dict. `scheduler` also
    takes a Dask `Client`.
    """
    config = BuildConfig.from_options(source, out, {"model": model, **options})
    if isinstance(source, Dataset):
        raise UsageError(
            "source is a wds_load.Dataset: give its location, and subset=dataset.bound_ids to "
            "keep only its samples"
        )
    inputs = find_inputs(config)
    if conflict := find_conflict(config, inputs):
        raise UsageError(conflict)
    return run(config, inputs, is_call=True)


def find_conflict(config: BuildConfig, inputs: Sequence[BuiltDataset]) -> str | None:
    """The message for options that do not go together, or not with this kind of SOURCE."""
    continues = config.append or config.repair or config.reuse
    if not (config.model or config.verify or continues or inputs):
        return _NO_MODEL
    if config.append and config.limit:
        return "--append cannot add to a trial that --limit has cut short"
    if inputs and config.verify:
        return "--verify takes the rows as SOURCE, also for a dataset that has been rewritten"
    if inputs:
        return None
    remedy = "with a built dataset as SOURCE: build the rows first, and then choose from that"
    if continues:
        remedy = "with a built dataset as SOURCE. Leave it out, since a dataset remembers it"
    if config.subset is not None and not config.verify:
        return f"--subset goes with --verify, or {remedy}"
    allowed = ("subset", "dedupe", *(("where", "decontaminate", "new_ids") if continues else ()))
    for option in config.options(Affects.SELECTION):
        if option.name not in allowed and not option.is_default(getattr(config, option.name)):
            return f"{option.flag} goes {remedy}"
    return None


def run(
    config: BuildConfig,
    inputs: Sequence[BuiltDataset],
    is_call: bool = False,
    owns_process: bool = False,
) -> Report:
    """Build, verify, repair or try out. `inputs` are the built datasets that SOURCE names."""
    # A client cannot be copied or sent, and no worker needs it.
    scheduler = config.scheduler
    config = replace(config, scheduler=None)
    with _as_users_errors():
        out = open_store(config.out)
        if config.verify:
            manifest = read_manifest(out)
            # They decide which files a row names.
            rows = _open_rows(with_flags_of(manifest, config, Affects.ROWS))
            rows.use_tokenizer(manifest.tokenizer.vocab_size, manifest.tokenizer.eos_id)
            verify_provenance(rows, config.out, config.subset)
            return Report.of(manifest.statistics, "verified")
        job = _open_job(config, inputs, out, is_call, owns_process)
        if config.dry_run:
            return dry_run(job)
        if config.repair:
            repair(job, find_part(config.part))
            return Report.of(read_manifest(out).statistics, "repaired")
        if scheduler is None:
            report = build_part(job, find_part(config.part))
        else:
            with connect(scheduler, job) as cluster:
                report = build_part(job, BuildPart(), cluster)
        print(report)
        return report


def run_child(child: Child) -> None:
    """The work of one device, in a process that a build has started."""
    with child.reporting_errors(), _as_users_errors():
        config = BuildConfig.from_json(child.task.config_json)
        out = open_store(config.out)
        plan = read_plan(out, child.task.generation)
        tokenizer = stored_tokenizer(out, plan)
        if plan is None or tokenizer is None:
            raise DatasetError(
                f"it finds no unfinished build in {out.url}: OUT must be a URL, or a folder that "
                "every machine has at the same path"
            )
        if inputs := find_inputs(config):
            job = open_rewrite(config, inputs, out, tokenizer)
        else:
            model = replace(child.task.model, tokenizer=tokenizer).open()
            rows = RowSource(config.locations[0], config, follows_plan=True)
            job = Job(config, rows.for_layout(model.layout), model, out)
        build_as_child(job, plan, child)


def _open_job(
    config: BuildConfig,
    inputs: Sequence[BuiltDataset],
    out: Store,
    is_call: bool,
    owns_process: bool,
) -> Job:
    config.splits  # noqa: B018 (to refuse wrong fractions before a model is fetched)
    check_apart(inputs, out)
    begun = None if config.dry_run and not config.append else read_recipe(out)
    tokenizer = stored_tokenizer(out, begun)
    if inputs:
        job = open_rewrite(config, inputs, out, tokenizer)
    else:
        old = begun if config.append or config.repair else None
        if not config.model and (old or config.reuse):
            config = with_flags_of(old or open_lenders(config.reuse)[0].recipe, config)
        if not config.model:
            raise UsageError(_NO_MODEL)
        config.layout  # noqa: B018 (likewise a wrong layout, before SOURCE is listed)
        rows = _open_rows(config)
        # A user's format may want transformers' models.
        alone = owns_process and not rows.may_give_codes
        model = open_model(str(config.model), config, tokenizer, begun=begun, owns_process=alone)
        job = Job(config, rows.for_layout(model.layout), model, out)
    if config.strict and not config.dry_run:
        refuse_notices(job.source.notices, config.ignore)
    return replace(job, parity=tuple(check_parity(job.model)), is_call=is_call)


def _open_rows(config: BuildConfig) -> RowSource:
    if config.locations:
        return RowSource(config.locations[0], config)
    return RowSource(MemoryRows(config.source, config.media_root), config)


@contextmanager
def _as_users_errors() -> Iterator[None]:
    """Turn a plug-in's `sys.exit` and a lack of memory into errors that say what to do."""
    try:
        yield
    except SystemExit as error:
        # It would otherwise end the command with any status, even 0, and no dataset.
        raise DatasetError(
            f"a plug-in called sys.exit({error.code!r}), so the build is not finished: "
            "WDS_DEBUG=1 shows where"
        ) from error
    except MemoryError:
        raise DatasetError(
            "the machine ran out of memory: run the command again with fewer --workers, a lower "
            "--patch-budget, or more memory"
        ) from None
