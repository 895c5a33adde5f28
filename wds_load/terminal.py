"""What the commands share: error reports, argument types, escaped text, tables and progress."""

import argparse
import json
import os
import pkgutil
import re
import sys
import threading
import traceback
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from wds_load.errors import DatasetError

#: What a command has found, as plain JSON values.
Answer = dict[str, Any]
T = TypeVar("T")

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
_BIDI_CONTROLS = frozenset(map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A))))


def printable(text: str, keep: str = "") -> str:
    """The text with its control characters escaped, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char in keep else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    is_control = unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_CONTROLS
    return char.encode("unicode_escape").decode() if is_control else char


def load_function(name: str, flag: str) -> Callable[..., Any]:
    """The user's `package.module:function` that a flag names."""
    # A console script, unlike `python -m`, does not look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise DatasetError(f"{flag} {name} cannot be imported: {error}") from None
    except SystemExit as error:
        raise DatasetError(
            f"{flag} {name} called sys.exit({error.code!r}) while it was imported: put the "
            "module's own script under `if __name__ == '__main__':`"
        ) from None
    if not callable(function):
        raise DatasetError(f"{flag} {name} is not a function")
    return function


def run_command(name: str, command: Callable[[], int | None]) -> int:
    """Run a command and return its exit status.

    An error that the user can cure is printed as one message. Any other is a bug, and keeps its
    traceback. With `WDS_DEBUG=1` every error has one.
    """
    try:
        return command() or 0
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DatasetError, OSError) as error:
        _report(name, str(error))
        return 1
    except KeyboardInterrupt:
        _report(name, "interrupted")
        return 130


def _report(name: str, message: str) -> None:
    debugging = os.environ.get("WDS_DEBUG", "") not in ("", "0")
    details = traceback.format_exc() if debugging else ""
    print(printable(f"{details}{name}: {message}", keep="\n"), file=sys.stderr)


def parse_size(text: str) -> int:
    """An argparse type: `256MB`, `40KB`, `1GiB` or a plain number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?)?b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 256MB or 40KB")
    return size


def positive(text: str) -> int:
    """An argparse type: a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def format_size(size: float) -> str:
    for unit in "TGMK":
        if size >= _UNITS[unit.lower()]:
            return f"{size / _UNITS[unit.lower()]:.1f} {unit}B"
    return f"{size:.0f} B"


def table(rows: Iterable[Sequence[str]], left: int = 1) -> Iterator[str]:
    """Aligned columns: the first `left` to the left, and the rest, numbers, to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long cell must not widen every line.
    widths = [min(60, max(map(_width, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - _width(cell))
            padded.append(cell + gap if column < left else gap + cell)
        yield "  ".join(padded).rstrip()


def emit(
    flags: argparse.Namespace, answer: Answer, lines: Callable[[Answer], Iterable[str]]
) -> None:
    """Print a command's answer: as JSON under `--json`, else as the lines that `lines` makes of it.

    Every line is escaped here, so no command can hand a terminal a user's control codes.
    """
    if flags.json:
        print(json.dumps(answer))
        return
    for line in lines(answer):
        print(printable(line))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm without its monitor thread and its lock between processes, which outlive a bar."""

    monitor_interval = 0

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        """In a log, write whole lines, and erase none: for that tqdm passes an empty `msg`."""
        if sys.stderr.isatty():
            return super().display(msg, pos)
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return None


_Bar.set_lock(threading.RLock())


class Progress:
    """A line on standard error: redrawn on a terminal, and written every 30 s in a log."""

    def __init__(self, total: int, unit: str, done: int = 0) -> None:
        interval = 0.2 if sys.stderr.isatty() else 30
        if unit == "bytes":
            line = f"{{n_fmt}}B of {tqdm.format_sizeof(total)}B, {{rate_noinv_fmt}}"
        else:
            line = f"{{n:,}} {unit} of {total:,} {unit}, {{rate_noinv:,.2f}} {unit}/s"
        line += ", {remaining} left"
        self._bar = _Bar(
            total=total,
            initial=done,
            unit="B",
            unit_scale=True,
            bar_format=line,
            delay=interval,
            mininterval=interval,
            miniters=0,
            smoothing=0,
            leave=False,
        )

    def update(self, done: int) -> None:
        """`done` is the amount so far, and not the step since the last call."""
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()


def tracked(items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """The items, under a `Progress` that counts each once it has been dealt with."""
    with Progress(total, unit) as progress:
        for done, item in enumerate(items, 1):
            yield item
            progress.update(done)
