"""`build`, and all that it shares with the command: from flags to a job, and running that."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from wds_build.flags.fields import from_flags, spelling
from wds_build.flags.keywords import parse_call
from wds_build.flags.samples import sample_settings
from wds_build.model.model import Earlier, Model, Settled, open_model
from wds_build.model.proof import prove
from wds_build.notices import refuse_notices
from wds_build.output.report import Report
from wds_build.pipeline.draft import Drafter
from wds_build.pipeline.splits import SplitRule, SplitSettings
from wds_build.readers.memory import MemoryRows
from wds_build.rewrite.datasets import Old, check_apart, find_datasets
from wds_build.rewrite.source import open_rewrite
from wds_build.rows.source import Source
from wds_build.rows.source_settings import SourceSettings
from wds_build.run.build import build_part, serve
from wds_build.run.children import Child, become_child
from wds_build.run.dry_run import dry_run
from wds_build.run.existing import read_earlier
from wds_build.run.job import Job
from wds_build.run.launch import find_part
from wds_build.run.repair import repair
from wds_build.run.verify import verify
from wds_load.errors import DatasetError
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import Location, open_store

_FOR_DATASETS = "with a built dataset as SOURCE: build the rows first, and then choose from that"


def build(source: Any, out: Location, model: Location | None = None, **options: Any) -> Report:
    """Do what `wds-build` does. Each flag is an argument, as `validation_fraction=0.01`.

    `source` may also be a list of dicts or a `datasets.Dataset`, and `format` a function. A flag
    that may be repeated takes a list, and one of the form NAME=VALUE a dict.
    """
    parser, flags, arguments = parse_call(source, out, {"model": model, **options})
    flags.is_call = True
    return run(parser, flags, arguments)


def run(
    parser: argparse.ArgumentParser, flags: argparse.Namespace, arguments: Sequence[str] | None
) -> Report:
    """Run the parsed flags. `arguments` is the same command line, for any child processes."""
    olds = find_datasets(flags.source)
    if fault := _fault(flags, olds):
        parser.error(fault)
    child = become_child()
    with child.complaining() if child else nullcontext():
        return _guarded(flags, olds, arguments, child)


def _guarded(
    flags: argparse.Namespace,
    olds: Sequence[Old],
    arguments: Sequence[str] | None,
    child: Child | None,
) -> Report:
    """`_run`, with a plug-in's `sys.exit` and a lack of memory turned into a user's errors."""
    try:
        return _run(flags, olds, arguments, child)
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


def _fault(flags: argparse.Namespace, olds: Sequence[Old]) -> str | None:
    """The message for flags that cannot go together, or `None`."""
    if not (flags.model or flags.verify or olds):
        return "--model is required: a Hub name, a checkpoint's folder, or builtin"
    if flags.append and flags.limit:
        return "--append cannot add to a trial that --limit has cut short"
    if olds and flags.verify:
        return "--verify takes the rows as SOURCE, also for a dataset that has been rewritten"
    if not olds and flags.subset is not None and not flags.verify:
        return f"--subset goes with --verify, or {_FOR_DATASETS}"
    for name in ("where", "exclude", "dedupe", "decontaminate", "new_ids"):
        if not olds and getattr(flags, name) is not None:
            return f"{spelling(name)} goes {_FOR_DATASETS}"
    return None


def _run(
    flags: argparse.Namespace,
    olds: Sequence[Old],
    arguments: Sequence[str] | None,
    child: Child | None,
) -> Report:
    out = open_store(flags.out)
    if flags.verify:
        verify(_rows(flags, from_flags(SourceSettings, flags)), flags.out, flags.subset)
        return Report.of(read_manifest(out).statistics, "verified")
    from_flags(SplitSettings, flags)  # to refuse wrong fractions before a model is fetched
    check_apart(olds, out)
    earlier = None if flags.dry_run else read_earlier(out)
    source: Source
    if olds:
        flags, source, model = open_rewrite(olds, flags, earlier)
    else:
        source, model = _open_rows(flags, earlier, child.settled if child else None)
    if flags.strict and not flags.dry_run and not child:
        refuse_notices(source.containers.notices, source.settings.ignore)
    rule = SplitRule.FIRST_WORD if source.settings.layout_version == 1 else SplitRule.LAST_WORD
    job = from_flags(
        Job,
        flags,
        source=source,
        out=out,
        drafter=Drafter(model),
        splits=from_flags(SplitSettings, flags, split_rule=rule),
        ignore=source.settings.ignore,
        skip_bad_rows=flags.on_error == "skip",
        expect=dict(flags.expect or ()),
        proof=() if child else tuple(prove(model)),
        is_call="is_call" in flags,
        arguments=None if arguments is None else tuple(arguments),
    )
    if flags.dry_run:
        return dry_run(job)
    if flags.repair:
        repair(job, find_part(flags.part))
        return Report.of(read_manifest(out).statistics, "repaired")
    if child:
        serve(job, child)
        return Report("")
    print(report := build_part(job, find_part(flags.part)))
    return report


def _open_rows(
    flags: argparse.Namespace, earlier: Earlier | None, settled: Settled | None
) -> tuple[Source, Model]:
    rows, settings = from_flags(SourceSettings, flags), sample_settings(flags)
    if earlier and earlier.recipe.layout.get("version") == 1:
        rows = replace(rows, layout_version=1)
    source = _rows(flags, rows, quiet=settled is not None)
    model = open_model(flags.model, settings, flags.encoder, earlier, settled=settled)
    if video := model.layout.template.video:
        source.take_frames_by(video.choose_frames)
    return source, model


def _rows(flags: argparse.Namespace, settings: SourceSettings, quiet: bool = False) -> Source:
    given = flags.source
    if isinstance(given, list) and given and isinstance(given[0], str):
        return Source(given[0], settings, quiet=quiet)
    return Source(MemoryRows(given, settings.media_root), settings)
