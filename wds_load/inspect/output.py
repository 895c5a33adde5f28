"""A subcommand's answer, as JSON for programs or as lines for people."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any

from wds_load.terminal import printable

Answer = dict[str, Any]


def emit(
    flags: argparse.Namespace, answer: Answer, lines: Callable[[Answer], Iterable[str]]
) -> None:
    """Every line is escaped here, so no subcommand can hand a terminal a user's control codes."""
    if flags.json:
        print(json.dumps(answer))
    else:
        for line in lines(answer):
            print(printable(line))
