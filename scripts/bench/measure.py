"""Runs in processes of their own, ratios with their spread, and the table of results."""

import math
import multiprocessing
import os
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def alone(function, *arguments, context="spawn"):
    """The function's result, from a new process whose memory and caches are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(context)) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib():
    """This process's peak resident memory. Unlike `getrusage`, it does not count its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def spread(values, form=".2f"):
    """The median, with the lowest and the highest."""
    values = list(values)
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(above, below):
    """Round by round, so that a slow minute of the machine counts against both."""
    return [a / b for a, b in zip(above, below, strict=True)]


@dataclass
class Line:
    """A line of the table. `results` has a value for each round, and their median is judged."""

    measure: str
    results: list
    ours: str = ""
    other: str = ""
    at_least: float = -math.inf
    at_most: float = math.inf
    form: str = ".2f"

    @property
    def is_missed(self):
        return not self.at_least <= statistics.median(self.results) <= self.at_most

    def __str__(self):
        result = spread(self.results, self.form)
        if len(self.results) == 1:
            result = format(self.results[0], self.form)
        limits = {"at least": self.at_least, "at most": self.at_most}
        target = [f"{name} {n:{self.form}}" for name, n in limits.items() if math.isfinite(n)]
        if self.is_missed:
            target.append("MISSED")
        return f"| {self.measure} | {self.ours} | {self.other} | {result} | {': '.join(target)} |"


def print_table(lines):
    """Returns the exit status, which is 1 if a target is missed."""
    print(f"\n| On {CORES} cores | Ours | The other | Result | Target |")
    print("| --- " * 5 + "|")
    print(*lines, sep="\n")
    return int(any(line.is_missed for line in lines))
