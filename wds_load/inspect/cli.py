"""`wds-inspect`. A subcommand is a module with a docstring, `EXAMPLES`, `add_flags` and `run`."""

import argparse
import io
import sys
from collections.abc import Sequence
from types import ModuleType

from wds_load.format import PACKAGE_VERSION
from wds_load.inspect import export, plan, report, show, subset, summary, verify
from wds_load.inspect.destination import check_destination
from wds_load.terminal import run_command

COMMANDS: dict[str, ModuleType] = {
    "summary": summary,
    "show": show,
    "verify": verify,
    "report": report,
    "plan": plan,
    "export": export,
    "subset": subset,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags, left = parser.parse_known_args(arguments)
    # Before Python 3.12, argparse gives up on an optional positional that follows a flag.
    if flags.command == "show" and not flags.sample_id and left and not left[0].startswith("-"):
        flags.sample_id = left.pop(0)
    if left:
        parser.error(f"unrecognized arguments: {' '.join(left)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    def command() -> int | None:
        if getattr(flags, "output", None):
            check_destination(flags.output)
        status: int | None = COMMANDS[flags.command].run(flags)
        sys.stdout.flush()
        return status

    return run_command(parser.prog, command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wds-inspect",
        description="Look into a dataset, an unfinished build or one .tar, on disk or at a URL.",
        epilog=_examples([module.EXAMPLES[0] for module in COMMANDS.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {PACKAGE_VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        about = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=about.partition("\n")[0],
            description=about,
            epilog=_examples(module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("dataset", metavar="DATASET", help="a folder, a URL or a .tar")
        module.add_flags(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _examples(lines: Sequence[str]) -> str:
    return "examples:\n" + "\n".join(f"  wds-inspect {line}" for line in lines)
