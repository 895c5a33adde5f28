"""A child process that builds units on one device, for a command or for a Dask worker alike.

Parent and child exchange lines of JSON:

    to the child's stdin    its `ChildTask`, then a unit's number at a time, and at last `null`
    from the child          ["ready", null]   it wants a unit: it has read the last one's rows
                            ["done", UNIT]    the unit has its completion marker
                            ["error", TEXT]   why it is about to exit

The child exits as soon as its stdin closes, so it cannot outlive its parent.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace

import msgspec

from wds_build.model import ResolvedModel
from wds_build.run.job import Job
from wds_load.errors import DatasetError
from wds_load.format.progress import BuildPlan

# In a child's environment: the descriptor of the pipe to its parent.
_CHILD_VARIABLE = "WDS_BUILD_CHILD"
# One unit can be read while a second is encoded and a third is stored.
UNITS_IN_HAND = 3
# A pipeline raises an error only once its input has ended, so that ends when no unit comes.
_IDLE_SECONDS = 1


@dataclass(frozen=True)
class ChildTask:
    """What a child is told at its start. It reads the plan and the tokenizer from OUT."""

    config_json: str
    model: ResolvedModel
    #: Which of OUT's plans it works on.
    generation: int
    #: Its image workers.
    threads: int = 1
    #: Its name in the report.
    name: str = ""
    #: `None` on a cluster, where the child chooses one, and checks what it sees against the plan.
    device: str | None = None

    @classmethod
    def of(cls, job: Job, plan: BuildPlan) -> "ChildTask":
        model = replace(ResolvedModel.of(job.model), tokenizer="")
        return cls(job.config.to_json(), model, plan.generation)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "ChildTask":
        return msgspec.convert(json.loads(text), cls)


class Child:
    """The child's own side of the exchange."""

    def __init__(self, descriptor: int) -> None:
        # The parent learns of the child's end when the pipe closes, so no other may hold it open.
        self._pipe = open(descriptor, "wb")  # noqa: SIM115
        os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=self._pipe.close)
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.task = ChildTask.from_json(self._lines.get())

    def runs(self) -> Iterator[Iterator[int]]:
        """The numbers of the units that it is given, in runs that end where the parent pauses."""
        self._say("ready")
        while (first := json.loads(self._lines.get())) is not None:
            yield self._run_from(first)

    def on_unit(self, unit: int) -> None:
        self._say("done", unit)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Pass an error to the parent to report. A traceback that is wanted is printed here too."""
        try:
            yield
        except DatasetError as error:
            self._say("error", str(error))
            if os.environ.get("WDS_DEBUG", "") not in ("", "0"):
                raise
            sys.exit(1)
        except Exception as error:
            self._say("error", f"a worker failed with {type(error).__name__}: {error}")
            raise

    def _run_from(self, unit: int) -> Iterator[int]:
        with suppress(queue.Empty):
            while True:
                yield unit
                self._say("ready")
                line = self._lines.get(timeout=_IDLE_SECONDS)
                unit = json.loads(line)
                if unit is None:
                    self._lines.put(line)  # for `runs`
                    return

    def _listen(self) -> None:
        # Unbuffered, since at exit Python would wait for a buffer's lock.
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            for line in stdin:
                self._lines.put(line)
        os._exit(1)

    def _say(self, kind: str, value: int | str | None = None) -> None:
        self._pipe.write(f"{json.dumps([kind, value])}\n".encode())
        self._pipe.flush()


def become_child() -> Child | None:
    """This process's role, if it is a `ChildProcess`. From then on it dies with its parent."""
    descriptor = os.environ.pop(_CHILD_VARIABLE, None)
    return Child(int(descriptor)) if descriptor else None


class ChildProcess:
    """The parent's side: starts a child in `folder`, or here, and gives it units.

    One thread at a time may give units, and any may wait or close. A method that waits raises
    `DatasetError` if the child ends first.
    """

    def __init__(self, task: ChildTask, folder: str | None = None) -> None:
        #: The units that it was given and has not finished.
        self.in_hand: set[int] = set()
        #: How it ended, in words. Empty while it runs.
        self.ending = ""
        #: Whether it ended with no error of its own.
        self.has_crashed = False
        self._name = f"the worker on {task.device}" if task.device else "its child process"
        self._is_ready = False
        self._changed = threading.Condition()

        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | {"PYTHONPATH": search_path}
        if task.threads == 1:
            # With one core each, the tokenizers' own threads would only wait for one another.
            environment.setdefault("TOKENIZERS_PARALLELISM", "false")
        our_end, its_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "wds_build"],
            stdin=subprocess.PIPE,
            pass_fds=[its_end],
            cwd=folder,
            env=environment | {_CHILD_VARIABLE: str(its_end)},
            # Ctrl-C is then the parent's alone to report.
            start_new_session=True,
        )
        os.close(its_end)
        threading.Thread(target=self._listen, args=(our_end,), daemon=True).start()
        self._send(task.to_json())

    def wait_until_ready(self) -> None:
        self._wait(lambda: self._is_ready)

    def wait_for_room(self, most: int = UNITS_IN_HAND) -> None:
        """Wait until it has fewer than `most` units in hand."""
        self._wait(lambda: len(self.in_hand) < most)

    def give(self, unit: int) -> None:
        """Hand over a unit, and wait until the child has read its rows and wants another."""
        self.wait_until_ready()
        with self._changed:
            self._is_ready = False
            self.in_hand.add(unit)
        self._send(json.dumps(unit))
        self.wait_until_ready()

    def wait_until_done(self, unit: int) -> None:
        self._wait(lambda: unit not in self.in_hand)

    def finish(self) -> None:
        """Let it finish the units in hand, and exit."""
        self._send(json.dumps(None))
        self.wait_for_room(1)
        self._process.wait()

    def close(self) -> None:
        """End it at once. The units in hand are lost."""
        self._process.kill()
        self._process.wait()

    def _wait(self, is_met: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: is_met() or self.ending)
            if not is_met():
                raise DatasetError(self.ending)

    def _send(self, line: str) -> None:
        assert self._process.stdin
        # If it has ended, the next wait says how.
        with suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _listen(self, descriptor: int) -> None:
        error = ""
        # A child that is killed may leave half a line.
        with open(descriptor, "rb") as pipe, suppress(json.JSONDecodeError):
            for kind, value in map(json.loads, pipe):
                with self._changed:
                    if kind == "ready":
                        self._is_ready = True
                    elif kind == "done":
                        self.in_hand.discard(value)
                    else:
                        error = value
                    self._changed.notify_all()
        status = self._process.wait()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        # A library that calls exit() leaves status 0, and its rows undone.
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        with self._changed:
            self.has_crashed = not error
            self.ending = error or f"{self._name} {how}"
            self._changed.notify_all()


def run_children(
    task: ChildTask, *, devices: Sequence[str], plan: BuildPlan, units: Sequence[int]
) -> None:
    """Run a child on each device until the units are done. The first to fail ends the others.

    Each takes the next unit when it is ready for one, so a fast GPU takes more.
    """
    remaining = iter(units)

    def feed(child: ChildProcess) -> None:
        try:
            child.wait_until_ready()
            for unit in remaining:
                child.give(unit)
                child.wait_for_room()
            child.finish()
        except DatasetError as error:
            if not (child.has_crashed and child.in_hand):
                raise
            rows = name_rows(plan, sorted(child.in_hand))
            raise DatasetError(f"{error}. It had in hand {rows}.") from None

    with ThreadPoolExecutor(len(devices)) as pool, ExitStack() as stack:
        feeding = []
        for number, device in enumerate(devices):
            own_task = replace(task, name=f"{task.name}.{number}", device=device)
            child = stack.enter_context(closing(ChildProcess(own_task)))
            feeding.append(pool.submit(feed, child))
        for future in as_completed(feeding):
            future.result()


def name_rows(plan: BuildPlan, numbers: Sequence[int]) -> str:
    """The files and rows of the numbered units, in words."""
    units = (plan.units[number] for number in numbers)
    return "; ".join(f"{unit.file}, rows {unit.start} to {unit.end - 1}" for unit in units)
