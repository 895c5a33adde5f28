"""`wds-build`: the command, which only parses its flags and runs what `build` runs."""

import argparse
import gc
import sys
from collections.abc import Sequence

from wds_build.api import run
from wds_build.flags.parser import make_parser
from wds_load.terminal import run_command


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = make_parser(argparse.ArgumentParser)
    flags = parser.parse_args(arguments)

    def command() -> None:
        run(parser, flags, arguments)

    return run_command(parser.prog, command)


def program() -> int:
    """`main`, in a process of its own. Importing torch makes a million objects that all stay, and
    looking for garbage among them, as they come and at exit, takes two seconds.
    """
    gc.set_threshold(50_000)
    try:
        return main()
    finally:
        # Triton would bury the build's last lines under a list of what was not freed.
        if "triton" not in sys.modules:
            gc.freeze()
