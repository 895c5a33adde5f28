"""`wds-build`: a parser that is generated from `BuildConfig`, and then what `build` runs."""

import argparse
import gc
import sys
from collections.abc import Sequence
from typing import Any

from wds_build.api import find_conflict, run, run_child
from wds_build.config import BuildConfig
from wds_build.options import Group, Option
from wds_build.rewrite.datasets import find_inputs
from wds_build.run.children import become_child
from wds_load.errors import UsageError
from wds_load.format import PACKAGE_VERSION
from wds_load.terminal import run_command

_PROGRAM = "wds-build"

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
  wds-build SOURCE OUT --model MODEL --scheduler tcp://HOST:8786
  wds-build cot/ hard/ --system-prompt 'Think in pictures.' --where 'difficulty>=3'
  wds-build ThinkMorph/ cot/ --verify"""


def program() -> int:
    """`main`, in a process of its own."""
    # Importing torch makes a million objects that all stay. Looking for garbage among them, as
    # they come and at exit, takes two seconds.
    gc.set_threshold(50_000)
    try:
        if child := become_child():
            return run_command(_PROGRAM, lambda: run_child(child))
        return main(owns_process=True)
    finally:
        # Triton would bury the build's last lines under a list of what was not freed.
        if "triton" not in sys.modules:
            gc.freeze()


def main(arguments: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Run the command and return its exit status. A wrong flag exits with 2, as in argparse."""
    config = parse_arguments(arguments)

    def command() -> None:
        inputs = find_inputs(config)
        if conflict := find_conflict(config, inputs):
            _make_parser().error(conflict)
        run(config, inputs, owns_process=owns_process)

    return run_command(_PROGRAM, command)


def parse_arguments(arguments: Sequence[str] | None = None) -> BuildConfig:
    parser = _make_parser()
    texts = vars(parser.parse_args(arguments))
    try:
        return BuildConfig.from_options(texts.pop("source"), texts.pop("out"), texts)
    except UsageError as error:
        parser.error(str(error))


def _make_parser() -> argparse.ArgumentParser:
    """A parser that only collects the texts of the given flags. `BuildConfig` checks them."""
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # A short form that works today would stop working when a flag is added.
        allow_abbrev=False,
    )
    parser.add_argument(
        "source",
        metavar="SOURCE",
        nargs="+",
        help="a folder, file, glob or URL of parquet, JSON, tars, CSV; or built datasets",
    )
    parser.add_argument(
        "out", metavar="OUT", help="a new folder or s3:// URL, or one that holds this build"
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {PACKAGE_VERSION}")
    for group in Group:
        section = parser.add_argument_group(group)
        for option in BuildConfig.options():
            if option.group is group:
                section.add_argument(option.flag, **_argparse_traits(option))
    return parser


def _argparse_traits(option: Option) -> dict[str, Any]:
    traits = {
        "dest": option.name,
        "help": option.help.replace("%", "%%"),
        "default": argparse.SUPPRESS,
    }
    if option.is_switch:
        action = argparse.BooleanOptionalAction if option.negatable else "store_true"
        return traits | {"action": action}
    metavar = "{" + ",".join(option.choices) + "}" if option.choices else option.metavar
    return traits | {"action": "append" if option.repeated else "store", "metavar": metavar}
