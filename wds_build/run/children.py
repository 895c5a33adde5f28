"""One process for each device, started by one command.

The children draw unit numbers from one pipe, so a fast GPU takes more. Each also holds the far
end of a pipe that the parent never writes, and exits when that closes: they cannot outlive it.
Each notes the units that it draws in a file, so that the parent can name the rows of a crash, and
leaves an error in another, so that the parent raises one error and not each child its own.
"""

import json
import os
import queue
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass

import msgspec

from wds_build.model.model import Settled
from wds_load.errors import DatasetError

_VARIABLE = "WDS_BUILD_CHILD"
_NUMBER = struct.Struct("<I")


@dataclass(frozen=True)
class Child:
    """What a child process is told by its parent, with the descriptors that they share.

    `settled` is what the parent has learnt from transformers, which takes seconds to import.
    """

    name: str
    device: str
    pipe: int
    journal: int
    complaint: int
    generation: int
    workers: int
    settled: Settled

    @contextmanager
    def complaining(self) -> Iterator[None]:
        """Pass a `DatasetError` to the parent to report, unless its traceback is wanted."""
        try:
            yield
        except DatasetError as error:
            if os.environ.get("WDS_DEBUG", "") not in ("", "0"):
                raise
            os.write(self.complaint, str(error).encode(errors="backslashreplace"))
            sys.exit(1)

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
    with open(int(os.environ.pop(_VARIABLE)), "rb") as file:
        return msgspec.convert(json.load(file), Child)


def run_children(
    arguments: Sequence[str],
    name: str,
    devices: Sequence[str],
    units: Sequence[int],
    generation: int,
    workers: int,
    unfinished: Callable[[Sequence[int]], str],
    settled: Settled,
) -> None:
    """Run a process on each device until the units are done. The first to fail ends the others.

    `unfinished` names the rows of those among some units that are not done.
    """
    ended: queue.Queue[tuple[Child, int]] = queue.Queue()

    def watch(child: Child, process: "subprocess.Popen[bytes]") -> None:
        ended.put((child, process.wait()))

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if workers == 1:
        # With one core each, the tokenizers' own threads would only wait for one another.
        environment.setdefault("TOKENIZERS_PARALLELISM", "false")
    reading, writing = os.pipe()
    threading.Thread(target=_feed, args=(writing, units), daemon=True).start()
    with ExitStack() as stack:
        stack.callback(os.close, reading)
        for number, device in enumerate(devices):
            role, *notes = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            pipe, journal, complaint = shared = [reading, *(file.fileno() for file in notes)]
            own = f"{name}.{number}"
            child = Child(own, device, pipe, journal, complaint, generation, workers, settled)
            role.write(json.dumps(asdict(child)).encode())
            role.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-m", "wds_build", *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[role.fileno(), *shared],
                env=environment | {_VARIABLE: str(role.fileno())},
                # Ctrl-C is then the parent's alone to report.
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            threading.Thread(target=watch, args=(child, process), daemon=True).start()
        for _ in devices:
            child, status = ended.get()
            if message := _written(child.complaint):
                raise DatasetError(message.decode())
            rows = unfinished([unit for (unit,) in _NUMBER.iter_unpack(_written(child.journal))])
            # A library that calls exit() leaves status 0, and its rows undone.
            if status or rows:
                in_hand = f" It had in hand {rows}." if rows else ""
                worker = f"the worker on {child.device}"
                raise DatasetError(f"{worker} {_ending(status)}.{in_hand} What is done is kept.")


def _written(file: int) -> bytes:
    return os.pread(file, os.fstat(file).st_size, 0)


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status}"
    return "failed, as said above" if status == 1 else f"stopped early, with status {status}"


def _feed(pipe: int, units: Sequence[int]) -> None:
    # A write this small is atomic, so no reader gets half of a number.
    with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as file:
        for unit in units:
            file.write(_NUMBER.pack(unit))
