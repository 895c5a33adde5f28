"""One process for each device, started by one command.

The children draw unit numbers from one pipe, so a fast GPU takes more. Each also holds the far
end of a pipe that the parent never writes, and exits when that closes: they cannot outlive it.
Each notes the units that it draws in a file, so that the parent can name the rows of a crash.
"""

import os
import queue
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO

from wds_load.errors import DatasetError

_VARIABLE = "WDS_BUILD_CHILD"
_NUMBER = struct.Struct("<I")


@dataclass(frozen=True)
class Child:
    name: str
    device: str
    pipe: int
    journal: int
    generation: int
    workers: int

    def units(self) -> Iterator[int]:
        while data := os.read(self.pipe, _NUMBER.size):
            os.write(self.journal, data)
            yield _NUMBER.unpack(data)[0]


def become_child() -> Child | None:
    """This process's role, if `run_children` started it. From then on it dies with its parent."""
    if _VARIABLE not in os.environ:
        return None

    def die_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    name, device, *numbers = os.environ.pop(_VARIABLE).split()
    return Child(name, device, *map(int, numbers))


def run_children(
    arguments: Sequence[str],
    name: str,
    devices: Sequence[str],
    units: Sequence[int],
    generation: int,
    workers: int,
    unfinished: Callable[[Sequence[int]], str],
) -> None:
    """Run a process on each device until the units are done. The first to fail ends the others.

    `unfinished` names the rows of those among some units that are not done.
    """
    ended: queue.Queue[tuple[str, int, IO[bytes]]] = queue.Queue()

    def watch(device: str, process: "subprocess.Popen[bytes]", journal: IO[bytes]) -> None:
        ended.put((device, process.wait(), journal))

    reading, writing = os.pipe()
    threading.Thread(target=_feed, args=(writing, units), daemon=True).start()
    with ExitStack() as stack:
        stack.callback(os.close, reading)
        for number, device in enumerate(devices):
            journal = stack.enter_context(tempfile.TemporaryFile())
            role = f"{name}.{number} {device} {reading} {journal.fileno()} {generation} {workers}"
            process = subprocess.Popen(
                [sys.executable, "-m", "wds_build", *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[reading, journal.fileno()],
                env=os.environ | {_VARIABLE: role, "PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C is then the parent's alone to report.
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            threading.Thread(target=watch, args=(device, process, journal), daemon=True).start()
        for _ in devices:
            device, status, notes = ended.get()
            notes.seek(0)
            rows = unfinished([number for (number,) in _NUMBER.iter_unpack(notes.read())])
            # A library that calls exit() leaves status 0, and its rows undone.
            if status or rows:
                in_hand = f" It had in hand {rows}." if rows else ""
                raise DatasetError(
                    f"the worker on {device} {_ending(status)}.{in_hand} What is done is kept."
                )


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status}"
    return "failed, as said above" if status == 1 else f"stopped early, with status {status}"


def _feed(pipe: int, units: Sequence[int]) -> None:
    # A write this small is atomic, so no reader gets half of a number.
    with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as file:
        for unit in units:
            file.write(_NUMBER.pack(unit))
