"""`wds-build`: its flags, and which of a build, a dry run and a verification they ask for."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace

from wds_build.model.model import open_model
from wds_build.model.proof import prove
from wds_build.notices import refuse_notices
from wds_build.rows.source import Source
from wds_build.rows.source_settings import SourceSettings, add_source_flags
from wds_build.run.agreement import read_earlier
from wds_build.run.build import build, serve
from wds_build.run.children import become_child
from wds_build.run.devices import CPU_PATCH_BUDGET, GPU_PATCH_BUDGET
from wds_build.run.dry_run import dry_run
from wds_build.run.job import Job
from wds_build.run.launch import find_part, parse_part
from wds_build.run.verify import verify
from wds_build.sample_settings import add_sample_flags, from_flags, sample_settings
from wds_build.samples.draft import Drafter
from wds_build.samples.identity import SplitSettings
from wds_build.samples.split_names import SPLIT_NAMES
from wds_load.errors import DatasetError
from wds_load.storage import open_store
from wds_load.terminal import parse_size, positive, run_command

_DESCRIPTION = """\
Build WebDataset shards from rows of text and images, on every visible GPU.
It may be killed at any time: the same command resumes, on any number of workers."""

_EXAMPLES = """\
examples:
  wds-build ThinkMorph/ cot/ --model ShareLab-SII/UniAR-SFT --validation-fraction 0.01
  wds-build ThinkMorph/ trial/ --model builtin --limit 100
  wds-build Zebra-CoT/ zebra/ --model ShareLab-SII/UniAR-SFT --dry-run
  wds-build Zebra-CoT/ s3://bucket/zebra --model ShareLab-SII/UniAR-SFT --on-error skip
  wds-build chat.jsonl chat/ --model HuggingFaceTB/SmolVLM-256M-Instruct
  torchrun --nnodes 4 --nproc-per-node 8 ... -m wds_build SOURCE OUT --model MODEL
  wds-build ThinkMorph/ cot/ --verify"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    flags = parser.parse_args(arguments)
    if not flags.model and not flags.verify:
        parser.error("--model is required: a Hub name, a checkpoint's folder, or builtin")
    if flags.subset and not flags.verify:
        parser.error("--subset goes with --verify; to load a subset, pass subset= to the loader")
    if flags.append and flags.limit:
        parser.error("--append cannot add to a trial that --limit has cut short")
    return run_command(parser.prog, lambda: _run(flags, arguments))


def _run(flags: argparse.Namespace, arguments: Sequence[str]) -> None:
    child = become_child()
    splits, settings = from_flags(SplitSettings, flags), sample_settings(flags)
    rows = from_flags(SourceSettings, flags)
    try:
        if flags.verify:
            verify(Source(flags.source, rows), flags.out, flags.subset)
            return
        out = open_store(flags.out)
        earlier = None if flags.dry_run else read_earlier(out)
        if earlier and earlier.recipe.layout.get("version") == 1:
            rows, splits = replace(rows, layout_version=1), replace(splits, layout_version=1)
        source = Source(flags.source, rows)
        if flags.strict and not flags.dry_run and not child:
            refuse_notices(source.containers.notices, rows.ignore)
        model = open_model(flags.model, settings, flags.encoder, earlier)
        if video := model.layout.template.video:
            source.take_frames_by(video.choose_frames)
        job = from_flags(
            Job,
            flags,
            source=source,
            out=out,
            drafter=Drafter(model),
            splits=splits,
            skip_bad_rows=flags.on_error == "skip",
            expect=dict(flags.expect or ()),
            proof=() if child else tuple(prove(model)),
        )
        if flags.dry_run:
            dry_run(job)
        elif child:
            serve(job, child)
        else:
            build(job, find_part(flags.part), arguments)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wds-build",
        usage="%(prog)s SOURCE OUT --model MODEL [options]\n       %(prog)s SOURCE OUT --verify",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # A short form that works today would stop working when a flag is added.
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, file, glob or URL of parquet, JSON, tars, CSV")
    add("out", metavar="OUT", help="a new folder or s3:// URL, or one that holds this build")
    add("--model", help="a Hub name or a folder; or builtin, which needs no download")
    add(
        "--encoder",
        help="if not the model's own: builtin, a checkpoint or package.module:factory",
    )
    add("--shard-size", type=parse_size, default="256MB", metavar="BYTES", help="default 256MB")
    add("--append", action="store_true", help="add SOURCE's new files to a finished dataset")
    _add_check_flags(parser)
    _add_split_flags(parser)
    add_source_flags(parser)
    add_sample_flags(parser)
    _add_hardware_flags(parser)
    return parser


def _add_check_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("bad rows, trials and checks")
    add, add_mode = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add(
        "--on-error",
        choices=("stop", "skip"),
        help="at a bad row: stop (default), or list it in OUT/rejects.jsonl and go on",
    )
    add("--strict", action="store_true", help="a row with a notice is a bad row")
    add(
        "--expect",
        type=_counts,
        action="extend",
        metavar="TASK=N,...",
        help="fail unless these tasks have exactly that many samples",
    )
    add("--limit", type=positive, metavar="N", help="build only the first N rows of each task")
    add_mode(
        "--dry-run",
        action="store_true",
        help="report bad rows, lengths and the size to expect; load no weights, write nothing",
    )
    add_mode("--verify", action="store_true", help="prove that OUT came from SOURCE's rows")
    add("--subset", metavar="FILE", help="with --verify: check this subset's copied rows too")


def _add_split_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("splits").add_argument
    add("--validation-fraction", type=float, metavar="F", help="of the groups (default 0)")
    add("--test-fraction", type=float, metavar="F", help="of the groups (default 0)")
    add(
        "--split",
        type=_split,
        metavar="NAME",
        help="train, validation or test: every file's split (default: as its name says)",
    )
    add("--split-seed", type=int, metavar="N", help="default 0")
    add(
        "--group-by",
        metavar="COLUMN",
        help="rows equal in this share a split (default: the first given image, or the prompt)",
    )


def _add_hardware_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="cpu, cuda, cuda:N or a list, a process for each (default: every GPU)")
    add(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="the encoder's (default: bfloat16 on CUDA, else float32; on resuming, as before)",
    )
    add(
        "--patch-budget",
        type=positive,
        metavar="N",
        help=f"patches in a pass (default {GPU_PATCH_BUDGET} on a GPU, else {CPU_PATCH_BUDGET})",
    )
    add(
        "--workers",
        type=positive,
        metavar="N",
        help="threads that prepare images, in each process (default: its share of the cores)",
    )
    add(
        "--part",
        type=parse_part,
        metavar="I/N",
        help="do only part I (from 0) of N (default: as a Slurm job array says, or all)",
    )


def _split(text: str) -> str:
    if text.lower() not in SPLIT_NAMES:
        raise argparse.ArgumentTypeError(f"{text!r} is not train, validation or test")
    return SPLIT_NAMES[text.lower()]


def _counts(text: str) -> list[tuple[str, int]]:
    """A task's name may hold commas and spaces, so only a count ends an entry."""
    entries = [*re.finditer(r"\s*(.+?)\s*=\s*(\d+)\s*(?:,|$)", text)]
    if not entries or "".join(entry[0] for entry in entries) != text:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as Mazes=6000,Charts=300")
    return [(entry[1], int(entry[2])) for entry in entries]
