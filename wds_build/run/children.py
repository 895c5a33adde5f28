"""One process for each device, started by one command.

The children draw unit numbers from one pipe, so a fast GPU takes more. Each also holds the far
end of a pipe that the parent never writes, and exits when that closes: they cannot outlive it.
"""

import os
import queue
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from wds_load.errors import DatasetError

_VARIABLE = "WDS_BUILD_CHILD"
_NUMBER = struct.Struct("<I")


@dataclass(frozen=True)
class Child:
    name: str
    device: str
    pipe: int
    generation: int
    workers: int

    def units(self) -> Iterator[int]:
        while data := os.read(self.pipe, _NUMBER.size):
            yield _NUMBER.unpack(data)[0]


def become_child() -> Child | None:
    """`None` in a process that `run_children` did not start."""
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
) -> None:
    """Returns when all of them have. The first to fail ends the others."""
    ended: queue.Queue[tuple[str, int]] = queue.Queue()

    def watch(device: str, process: "subprocess.Popen[bytes]") -> None:
        ended.put((device, process.wait()))

    reading, writing = os.pipe()
    threading.Thread(target=_feed, args=(writing, units), daemon=True).start()
    with ExitStack() as stack:
        stack.callback(os.close, reading)
        for number, device in enumerate(devices):
            role = f"{name}.{number} {device} {reading} {generation} {workers}"
            process = subprocess.Popen(
                [sys.executable, "-m", "wds_build", *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[reading],
                env=os.environ | {_VARIABLE: role, "PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C is then the parent's alone to report.
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            threading.Thread(target=watch, args=(device, process), daemon=True).start()
        for _ in devices:
            device, status = ended.get()
            if status:
                how = f"was killed by signal {-status}" if status < 0 else "failed, as said above"
                raise DatasetError(f"the worker on {device} {how}. What is done is kept.")


def _feed(pipe: int, units: Sequence[int]) -> None:
    # A write this small is atomic, so no reader gets half of a number.
    with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as file:
        for unit in units:
            file.write(_NUMBER.pack(unit))
