"""Which process builds which units: parts that a launcher assigns, and a child for each device.

A part is this command's share, as torchrun, Slurm or `--part` tells it. Within a part, children
draw unit numbers from one pipe, so a fast GPU takes more. Each child also holds the far end of a
pipe that the parent never writes, and exits when that closes: they cannot outlive it.
"""

import heapq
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

from wds_build.model import ResolvedModel
from wds_load.errors import DatasetError
from wds_load.format.progress import Unit

# In a child's environment: the descriptor of the file that holds its `Child`.
_CHILD_VARIABLE = "WDS_BUILD_CHILD"
_UNIT_NUMBER = struct.Struct("<I")


@dataclass(frozen=True)
class BuildPart:
    """One of `count` shares of a build's units.

    With `gaps`, some shares may have no process, so each process goes on to the others' units.
    """

    index: int = 0
    count: int = 1
    gaps: bool = False

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def units(self, units: Sequence[Unit]) -> list[int]:
        """The numbers of this part's units. Each unit goes to the least loaded part.

        Assigned in order, every part has some of every file, so errors in the costs cancel out,
        and what a killed build leaves divides evenly among any other number of parts.
        """
        loads = [(0, index) for index in range(min(self.count, len(units)))]
        own: list[int] = []
        others: list[int] = []
        for number, unit in enumerate(units):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + unit.cost, index))
            (own if index == self.index else others).append(number)
        if not self.gaps:
            return own
        # Each part starts elsewhere in the others' units, so that they seldom build the same.
        start = len(others) * self.index // self.count
        return own + others[start:] + others[:start]


def find_part(given: tuple[int, int] | None) -> BuildPart:
    """This process's part. `--part` or a job array divides the build, and ranks divide that."""
    outer = BuildPart(*given) if given else _array_task()
    rank, world = _rank_and_world()
    if rank >= world:
        raise DatasetError(f"the environment gives this process rank {rank} of only {world}")
    return BuildPart(outer.index * world + rank, outer.count * world, outer.gaps)


def local_rank() -> int | None:
    """This process's rank on its machine, if a launcher has started one for each device."""
    if "LOCAL_RANK" in os.environ:
        return _environ_int("LOCAL_RANK", 0)
    if _environ_int("SLURM_STEP_NUM_TASKS", 1) > _environ_int("SLURM_STEP_NUM_NODES", 1):
        return _environ_int("SLURM_LOCALID", 0)
    return None


def _rank_and_world() -> tuple[int, int]:
    # A batch script has SLURM_NTASKS too, though it runs once. Only srun makes a step.
    tasks = _environ_int("SLURM_STEP_NUM_TASKS", 1)
    world = _environ_int("WORLD_SIZE", 1)
    # A script may export WORLD_SIZE, and even its own RANK, to all of srun's tasks alike.
    by_srun = tasks > 1 and world == tasks and "LOCAL_WORLD_SIZE" not in os.environ
    if os.environ.get("RANK") and "WORLD_SIZE" in os.environ and not by_srun:
        return _environ_int("RANK", 0), world
    return (_environ_int("SLURM_PROCID", 0), tasks) if tasks > 1 else (0, 1)


def _array_task() -> BuildPart:
    count = _environ_int("SLURM_ARRAY_TASK_COUNT", 1)
    if count < 2:
        return BuildPart()
    first = _environ_int("SLURM_ARRAY_TASK_MIN", 0)
    step = _environ_int("SLURM_ARRAY_TASK_STEP", 1) or 1
    last = _environ_int("SLURM_ARRAY_TASK_MAX", first + step * (count - 1))
    task = _environ_int("SLURM_ARRAY_TASK_ID", first)
    if not first <= task <= last:
        raise DatasetError(f"SLURM_ARRAY_TASK_ID is {task}, outside {first} to {last}: use --part")
    if last - first == step * (count - 1):
        return BuildPart((task - first) // step, count)
    return BuildPart(task - first, last - first + 1, gaps=True)


def _environ_int(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise DatasetError(f"the environment's {name} is {text!r}, not a whole number")
    return int(text)


@dataclass(frozen=True)
class ChildTask:
    """What all the children of one command are told."""

    config_json: str
    model: ResolvedModel
    #: Which of OUT's plans they work on.
    generation: int
    threads: int


@dataclass(frozen=True)
class Child:
    """One child process, with the file descriptors that it shares with its parent."""

    task: ChildTask
    name: str
    device: str
    #: The pipe of unit numbers.
    units_fd: int
    #: The units that it has drawn, so that the parent can name the rows of a crash.
    journal_fd: int
    #: Its error, so that the parent raises one and not each child its own.
    error_fd: int

    def units(self) -> Iterator[int]:
        while data := os.read(self.units_fd, _UNIT_NUMBER.size):
            os.write(self.journal_fd, data)
            yield _UNIT_NUMBER.unpack(data)[0]

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Pass a `DatasetError` to the parent to report, unless its traceback is wanted."""
        try:
            yield
        except DatasetError as error:
            if os.environ.get("WDS_DEBUG", "") not in ("", "0"):
                raise
            os.write(self.error_fd, str(error).encode(errors="backslashreplace"))
            sys.exit(1)


def become_child() -> Child | None:
    """This process's role, if `run_children` started it. From then on it dies with its parent."""
    if _CHILD_VARIABLE not in os.environ:
        return None

    def die_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    with open(int(os.environ.pop(_CHILD_VARIABLE)), "rb") as file:
        return msgspec.convert(json.load(file), Child)


def run_children(
    task: ChildTask,
    *,
    name: str,
    devices: Sequence[str],
    units: Sequence[int],
    unfinished_rows: Callable[[Sequence[int]], str],
) -> None:
    """Run a process on each device until the units are done. The first to fail ends the others.

    `unfinished_rows` names, in words, the rows of those among some units that are not done.
    """
    ended: queue.Queue[tuple[Child, int]] = queue.Queue()

    def watch(child: Child, process: "subprocess.Popen[bytes]") -> None:
        ended.put((child, process.wait()))

    units_fd, feed_fd = os.pipe()
    threading.Thread(target=_feed_units, args=(feed_fd, units), daemon=True).start()
    with ExitStack() as stack:
        stack.callback(os.close, units_fd)
        for number, device in enumerate(devices):
            journal = stack.enter_context(tempfile.TemporaryFile())
            error = stack.enter_context(tempfile.TemporaryFile())
            own_name = f"{name}.{number}"
            child = Child(task, own_name, device, units_fd, journal.fileno(), error.fileno())
            process = stack.enter_context(_start(child))
            stack.callback(process.kill)
            threading.Thread(target=watch, args=(child, process), daemon=True).start()
        for _ in devices:
            child, status = ended.get()
            _check_ending(child, status, unfinished_rows)


def _start(child: Child) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if child.task.threads == 1:
        # With one core each, the tokenizers' own threads would only wait for one another.
        environment.setdefault("TOKENIZERS_PARALLELISM", "false")
    with tempfile.TemporaryFile() as role:
        role.write(json.dumps(asdict(child)).encode())
        role.seek(0)
        return subprocess.Popen(
            [sys.executable, "-m", "wds_build"],
            stdin=subprocess.PIPE,
            pass_fds=[role.fileno(), child.units_fd, child.journal_fd, child.error_fd],
            env=environment | {_CHILD_VARIABLE: str(role.fileno())},
            # Ctrl-C is then the parent's alone to report.
            start_new_session=True,
        )


def _feed_units(pipe: int, units: Sequence[int]) -> None:
    # A write this small is atomic, so no reader gets half of a number.
    with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as file:
        for unit in units:
            file.write(_UNIT_NUMBER.pack(unit))


def _check_ending(
    child: Child, status: int, unfinished_rows: Callable[[Sequence[int]], str]
) -> None:
    if message := _read_whole(child.error_fd):
        raise DatasetError(message.decode())
    drawn = [unit for (unit,) in _UNIT_NUMBER.iter_unpack(_read_whole(child.journal_fd))]
    rows = unfinished_rows(drawn)
    # A library that calls exit() leaves status 0, and its rows undone.
    if status == 0 and not rows:
        return
    if status < 0:
        ending = f"was killed by signal {-status}"
    elif status == 1:
        ending = "failed, as said above"
    else:
        ending = f"stopped early, with status {status}"
    in_hand = f" It had in hand {rows}." if rows else ""
    raise DatasetError(f"the worker on {child.device} {ending}.{in_hand} What is done is kept.")


def _read_whole(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
