"""The parser of `wds-build`, with the flags for checks, splits, rewrites and hardware."""

import argparse
import re

from wds_build.flags.rows import add_source_flags
from wds_build.flags.samples import add_sample_flags
from wds_build.pipeline.split_names import SPLIT_NAMES
from wds_build.run.devices import CPU_PATCH_BUDGET, GPU_PATCH_BUDGET
from wds_build.run.launch import parse_part
from wds_load.terminal import parse_size, positive

_USAGE = """\
%(prog)s SOURCE OUT --model MODEL [options]
       %(prog)s DATASET [DATASET ...] OUT [options]
       %(prog)s SOURCE OUT --verify"""

_DESCRIPTION = """\
Build WebDataset shards from rows of text and images, on every visible GPU.
A built dataset as SOURCE is laid out anew, filtered or merged, with no GPU and no model.
It may be killed at any time: the same command resumes, on any number of workers."""

_EXAMPLES = """\
examples:
  wds-build ThinkMorph/ cot/ --model ShareLab-SII/UniAR-SFT --validation-fraction 0.01
  wds-build ThinkMorph/ trial/ --model builtin --limit 100
  wds-build Zebra-CoT/ zebra/ --model ShareLab-SII/UniAR-SFT --dry-run
  wds-build Zebra-CoT/ s3://bucket/zebra --model ShareLab-SII/UniAR-SFT --on-error skip
  wds-build chat.jsonl chat/ --model HuggingFaceTB/SmolVLM-256M-Instruct
  torchrun --nnodes 4 --nproc-per-node 8 ... -m wds_build SOURCE OUT --model MODEL
  wds-build cot/ hard/ --system-prompt 'Think in pictures.' --where 'difficulty>=3'
  wds-build ThinkMorph/ cot/ --verify"""


def make_parser(kind: type[argparse.ArgumentParser]) -> argparse.ArgumentParser:
    parser = kind(
        prog="wds-build",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # A short form that works today would stop working when a flag is added.
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        nargs="+",
        help="a folder, file, glob or URL of parquet, JSON, tars, CSV; or built datasets",
    )
    add("out", metavar="OUT", help="a new folder or s3:// URL, or one that holds this build")
    add("--model", help="a Hub name or a folder; or builtin, which needs no download")
    add(
        "--encoder",
        help="if not the model's own: builtin, a checkpoint or package.module:factory; "
        "or stored, to keep a built dataset's codes",
    )
    add("--shard-size", type=parse_size, metavar="BYTES", help="default 256MB")
    add("--append", action="store_true", help="add SOURCE's new files to a finished dataset")
    _add_check_flags(parser)
    _add_split_flags(parser)
    add_source_flags(parser)
    _add_rewrite_flags(parser)
    add_sample_flags(parser)
    _add_hardware_flags(parser)
    # So that a flag which is not given can be told from any value, and a rewrite can inherit it.
    parser.set_defaults(**{a.dest: None for a in parser._actions if a.default is False})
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
    add_mode("--repair", action="store_true", help="build OUT's missing or damaged shards again")


def _add_rewrite_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("built datasets as SOURCE").add_argument
    add(
        "--where",
        action="append",
        metavar="CONDITION",
        help="keep the samples whose columns meet this, as 'difficulty>=3'; may be repeated",
    )
    add(
        "--subset",
        metavar="FILE",
        help="keep the samples that it lists; with --verify, check its copied rows too",
    )
    add("--exclude", metavar="FILE", help="leave out the samples that this subset file lists")
    add("--dedupe", action="store_true", help="keep the first of the samples with equal content")
    add(
        "--decontaminate",
        action="append",
        metavar="DATASET",
        help="leave out samples whose given image or prompt is in this one; may be repeated",
    )
    add("--new-ids", action="store_true", help="give a new id to a sample whose own is taken")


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
        help="the encoder's (default: bfloat16 if the GPUs have it, else float32; or as before)",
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
