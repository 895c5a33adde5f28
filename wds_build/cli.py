"""`wds-build`: the command, which only parses its flags and runs what `build` runs."""

import argparse
import sys
from collections.abc import Sequence

from wds_build.api import run
from wds_build.flags import make_parser
from wds_load.terminal import run_command


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = make_parser(argparse.ArgumentParser)
    flags = parser.parse_args(arguments)

    def command() -> None:
        run(parser, flags, arguments)

    return run_command(parser.prog, command)
