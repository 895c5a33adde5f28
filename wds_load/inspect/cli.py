"""`wds-inspect`. A subcommand is a module with a docstring, `EXAMPLES`, `add_flags` and `run`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from urllib.parse import unquote

from wds_load.errors import UsageError
from wds_load.format import PACKAGE_VERSION
from wds_load.format.manifest import MANIFEST_NAME, REJECTS_NAME, TIMINGS_NAME, TOKENIZER_NAME
from wds_load.format.progress import BUILD_FOLDER, plan_path
from wds_load.inspect import export, plan, report, show, subset, summary, verify
from wds_load.storage import open_store, redact, scheme_of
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

# What a build writes into a dataset's top folder.
_OWN_NAMES = (TOKENIZER_NAME, REJECTS_NAME, TIMINGS_NAME, BUILD_FOLDER, "shards", "index")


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
            _check_destination(flags.output)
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


def _check_destination(location: str) -> None:
    """Refuse an `--output` that would replace a file of a dataset or of an unfinished build.

    The output's own surroundings decide, and not the dataset that is inspected. So every spelling
    of a path is covered, and every other dataset too.
    """
    if any(map(_is_of_a_dataset, _spellings(location))):
        raise UsageError(
            f"--output is {redact(location)}, which is the place of a dataset's own files: "
            "choose another name, such as one outside the dataset"
        )


def _spellings(location: str) -> list[str]:
    """A URL as it is, or a path both as it is written and with its links followed."""
    if scheme_of(location) == "file":
        location = unquote(location.partition("://")[2].removeprefix("localhost"))
    if scheme_of(location):
        return [location]
    path = os.path.expanduser(location)
    folder, name = os.path.split(path)
    return [os.path.abspath(path), f"{os.path.realpath(folder)}/{name}", os.path.realpath(path)]


def _is_of_a_dataset(location: str) -> bool:
    steps = location.rstrip("/").split("/")
    # Some file systems ignore case.
    names = [step.lower() for step in steps]
    if names[-1] == MANIFEST_NAME or names[-1].endswith((".tar", ".index")):
        return True
    # In a URL, the first three steps are the scheme and the host or bucket.
    first = 3 if scheme_of(location) else 1
    for depth in range(first, len(steps)):
        if names[depth] in _OWN_NAMES:
            folder = open_store("/".join(steps[:depth]) + "/")
            if folder.exists(MANIFEST_NAME) or folder.exists(plan_path(0)):
                return True
    return False
