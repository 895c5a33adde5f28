"""Runs in processes of their own, and ratios with their spread."""

import multiprocessing
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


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
