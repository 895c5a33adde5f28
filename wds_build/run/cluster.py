"""`--scheduler`: a build's units as tasks on a Dask cluster. This is the driver's side.

Dask places the tasks, steals them for idle workers, and runs those of a dead worker again. The
driver lets in the workers that pass its checks, keeps a few tasks for each submitted, and repeats a
unit that fails or stalls. A task is a unit's number: rows and samples go from SOURCE to OUT.
"""

import os
import queue
import random
import statistics
import sys
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from wds_build.run.agreement import is_free
from wds_build.run.children import UNITS_IN_HAND, ChildTask, name_rows
from wds_build.run.job import Job, read_recipe
from wds_load.errors import DatasetError, UsageError
from wds_load.format import PACKAGE_VERSION
from wds_load.format.progress import BuildPlan
from wds_load.index.build_files import marked
from wds_load.terminal import Progress, printable

# Submitted tasks for each worker: those in hand, and one that waits.
_TASKS_PER_WORKER = UNITS_IN_HAND + 1
# A task names the workers that may take it. A sample of them serves as well, at a fixed cost.
_MAX_CANDIDATES = 32
_MAX_FAILURES = 3
_POLL_SECONDS = 0.5
# A unit has stalled once it has taken this many times as long as the recent ones did.
_STALL_FACTOR = 1.5
# Nothing is taken for stalled before this, and no silent worker is waited for much longer.
_PATIENCE_SECONDS = 5
# How long a unit is taken to need until one has been timed.
_GUESSED_SECONDS = 60

# Dask is an extra, and so its types are not named.
DaskFuture = Any


@contextmanager
def connect(scheduler: Any, job: Job) -> Iterator["Cluster"]:
    """The cluster at an address, or that of a `Client`, which is left open."""
    if not job.config.is_portable:
        raise UsageError(
            "a cluster's workers cannot be given what is in this process's memory: write rows and "
            "subsets to files, give filters as text, and put a function in a module"
        )
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        is_client = isinstance(scheduler, Client)
        opened = nullcontext(scheduler) if is_client else Client(scheduler, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"--scheduler {scheduler} is no Dask scheduler: {error}") from None
    with opened as client:
        yield Cluster(client)


class Cluster:
    """A Dask cluster, and the workers of it that have joined one build."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.run = uuid.uuid4().hex
        #: The addresses of the workers that may be given units.
        self.members: list[str] = []
        self._versions = {
            "wds-interleaved": PACKAGE_VERSION,
            "transformers": version("transformers"),
        }
        #: By address. A worker's child runs for as long as its future is held.
        self._joining: dict[str, DaskFuture] = {}
        self._refused: set[str] = set()

    def prepare(self, job: Job) -> Job:
        """Check the workers before planning. Returns the job with their dtype, if it has none."""
        self._ask_all(self._workers(), "greet")
        recipe = read_recipe(job.out)
        if recipe is None:
            is_free(job.out)  # to refuse a folder of other files before it is marked
        with marked(job.out, self.run) as mark:
            arguments = job.config.to_json(), os.getcwd(), mark, _weights_of(job)
            self._ask_all(self._workers(), "check_reach", *arguments)
        has_dtype = job.config.dtype or (recipe and recipe.settings.get("dtype"))
        if has_dtype or not job.model.vision.uses_torch:
            return job
        answers: list[DaskFuture] = []
        while not answers:
            answers = self._ask_all(self._wait_for_workers(), "preferred_dtype", job.config.device)
        dtypes = {answer.result() for answer in answers}
        return job.with_options(dtype="float32" if "float32" in dtypes else "bfloat16")

    def build(self, job: Job, plan: BuildPlan, units: Sequence[int]) -> None:
        """Build the numbered units. It waits for workers for as long as there are none."""
        task_json = ChildTask.of(job, plan).to_json()
        rows_done = plan.rows - sum(plan.units[unit].rows for unit in units)
        tasks = _UnitTasks(self, plan, units)
        try:
            self._invite(self._wait_for_workers(), task_json)
            self._wait_for_answers(self._joining)
            with Progress(plan.rows, "rows", rows_done) as progress:
                while not tasks.are_done:
                    self._update_members(task_json)
                    tasks.copy_stalled()
                    tasks.work_for(_POLL_SECONDS)
                    progress.update(rows_done + tasks.rows_done)
        finally:
            tasks.release_all()
            self._dismiss()

    def submit(self, workers: Sequence[str], function: str, *arguments: Any, **options: Any) -> Any:
        """Have one of those workers call a function of `cluster_worker`. Returns the future."""
        key = f"wds_{function}-{uuid.uuid4().hex}"
        call = _remote_call(function, self._versions)
        return self.client.submit(call, *arguments, key=key, workers=workers, **options)

    def _workers(self) -> list[str]:
        if self.client.status != "running":
            raise DatasetError("the connection to the Dask scheduler is lost")
        return list(self.client.nthreads())

    def _wait_for_workers(self) -> list[str]:
        if not self._workers():
            print("waiting for the cluster's first worker", file=sys.stderr)
        while not (workers := self._workers()):
            time.sleep(_POLL_SECONDS)
        return workers

    def _ask_all(self, workers: Sequence[str], function: str, *arguments: Any) -> list[Any]:
        futures = {worker: self.submit([worker], function, *arguments) for worker in workers}
        return self._wait_for_answers(futures)

    def _wait_for_answers(self, futures: dict[str, DaskFuture]) -> list[DaskFuture]:
        """The futures, by worker, that succeed in time. A failure refuses the build.

        Workers that are far slower than the first to answer are passed over. A refusal waits for
        the others too, since their checks would write to OUT after it was cleaned.
        """
        started = time.monotonic()
        deadline = float("inf")
        while True:
            present = set(self._workers())
            now = time.monotonic()
            if any(future.status in ("finished", "error") for future in futures.values()):
                deadline = min(deadline, now + (now - started) + _PATIENCE_SECONDS)
            if now > deadline or all(futures[w].done() for w in present.intersection(futures)):
                break
            time.sleep(_POLL_SECONDS / 10)
        for worker, future in futures.items():
            if future.status == "error":
                raise DatasetError(_refusal(worker, future))
        return [future for future in futures.values() if future.status == "finished"]

    def _invite(self, workers: Sequence[str], task_json: str) -> None:
        """Have those of the workers that are new start their children."""
        hosts = Counter(worker.rpartition(":")[0] for worker in workers)
        for worker in workers:
            if worker not in self._joining:
                neighbours = hosts[worker.rpartition(":")[0]]
                arguments = self.run, task_json, os.getcwd(), neighbours
                self._joining[worker] = self.submit([worker], "join", *arguments)

    def _update_members(self, task_json: str) -> None:
        """Take in new workers. One that fails the checks this late is only left out."""
        workers = self._workers()
        for gone in self._joining.keys() - workers:
            self._joining.pop(gone).release()
        self._invite(workers, task_json)
        for worker, future in self._joining.items():
            if future.status == "error" and worker not in self._refused:
                self._refused.add(worker)
                print(f"warning: {printable(_refusal(worker, future))}", file=sys.stderr)
        self.members = [w for w, future in self._joining.items() if future.status == "finished"]

    def _dismiss(self) -> None:
        """Stop the workers' children, so that none writes to OUT while it is being finished."""
        # Not as tasks, which would wait behind units. A stalled worker cleans up when it wakes.
        with suppress(DatasetError, OSError):
            self.client.run(
                _remote_call("leave", self._versions),
                self.run,
                workers=[worker for worker in self._workers() if worker in self._joining],
                on_error="ignore",
                callback_timeout=_PATIENCE_SECONDS,
            )
        for future in self._joining.values():
            future.release()


def _weights_of(job: Job) -> str | None:
    """The checkpoint that workers load an encoder from, as a name on the Hub or as a path."""
    name = job.config.encoder or job.config.model
    if not job.model.vision.uses_torch or not name or ":" in name:
        return None
    return os.path.join(os.curdir, name) if os.path.isdir(name) else name


def _refusal(worker: str, future: DaskFuture) -> str:
    return f"the worker at {worker} cannot take part: {future.exception()}"


def _remote_call(function: str, versions: dict[str, str]) -> Callable[..., Any]:
    """A function that checks a worker's versions, and calls one of `cluster_worker` there.

    Being local, it is sent as its code. So the scheduler needs no copy of this package, and a
    worker with none, or with an old one, can still say so.
    """

    def call(*arguments: Any) -> Any:
        from importlib import import_module

        found = {"wds-interleaved": import_module("wds_load.format").PACKAGE_VERSION}
        if function != "build_unit":  # which follows `join`
            found["transformers"] = version("transformers")
        for name, its_version in found.items():
            if its_version != versions[name]:
                raise ImportError(f"it has {name} {its_version}, and the driver {versions[name]}")
        return getattr(import_module("wds_build.run.cluster_worker"), function)(*arguments)

    return call


@dataclass
class _OpenUnit:
    """A unit that has been submitted, and is not done."""

    #: When its latest task was submitted.
    since: float = 0.0
    futures: list[DaskFuture] = field(default_factory=list)
    #: The address of the worker of each failure.
    failed_on: list[str] = field(default_factory=list)


class _UnitTasks:
    """The tasks of a build's units. Only a few for each worker exist at a time."""

    def __init__(self, cluster: Cluster, plan: BuildPlan, units: Sequence[int]) -> None:
        self.rows_done = 0
        self._cluster = cluster
        self._plan = plan
        self._waiting = deque(units)
        self._open: dict[int, _OpenUnit] = {}
        self._ended: queue.Queue[tuple[int, DaskFuture]] = queue.Queue()
        self._recent_seconds: deque[float] = deque(maxlen=100)

    @property
    def are_done(self) -> bool:
        return not self._waiting and not self._open

    def work_for(self, seconds: float) -> None:
        """Submit units as others end, for that long."""
        members = self._cluster.members
        deadline = time.monotonic() + seconds
        while not self.are_done and (seconds_left := deadline - time.monotonic()) > 0:
            while self._waiting and len(self._open) < _TASKS_PER_WORKER * len(members):
                self._submit(self._waiting.popleft(), members)
            with suppress(queue.Empty):
                self._on_end(*self._ended.get(timeout=seconds_left))

    def copy_stalled(self) -> None:
        """Give each idle worker one of the units that have stalled. The first to finish it wins.

        Dask notices a frozen worker only after minutes, and a slow or hung one never.
        """
        usual_seconds = statistics.median(self._recent_seconds or [_GUESSED_SECONDS])
        due = time.monotonic() - max(_PATIENCE_SECONDS, _STALL_FACTOR * usual_seconds)
        stalled = [number for number, unit in self._open.items() if unit.since < due]
        if not stalled:
            return
        busy = {worker for worker, keys in self._cluster.client.processing().items() if keys}
        idle = [worker for worker in self._cluster.members if worker not in busy]
        for number, worker in zip(stalled, idle, strict=False):
            self._submit(number, [worker])

    def release_all(self) -> None:
        for number in list(self._open):
            self._release(number)

    def _submit(self, number: int, workers: Sequence[str]) -> None:
        unit = self._open.setdefault(number, _OpenUnit())
        candidates = random.sample(workers, min(len(workers), _MAX_CANDIDATES))
        failures = len(unit.failed_on)
        arguments = self._cluster.run, number, failures > 0
        future = self._cluster.submit(candidates, "build_unit", *arguments, priority=failures)
        future.add_done_callback(lambda ended: self._ended.put((number, ended)))
        unit.futures.append(future)
        unit.since = time.monotonic()

    def _release(self, number: int) -> None:
        for future in self._open.pop(number).futures:
            future.release()

    def _on_end(self, number: int, future: DaskFuture) -> None:
        unit = self._open.get(number)
        if unit is None:
            return  # another copy was first
        if future.status == "cancelled":
            raise DatasetError("the Dask scheduler has gone, or has cancelled the build's tasks")
        if future.status == "error":
            self._retry(number, unit, future.exception())
            return
        self._recent_seconds.append(time.monotonic() - unit.since)
        self.rows_done += self._plan.units[number].rows
        self._release(number)

    def _retry(self, number: int, unit: _OpenUnit, error: BaseException) -> None:
        """Submit a failed unit again, to another worker if there is one, or stop the build."""
        from distributed import KilledWorker

        if isinstance(error, KilledWorker):
            # Dask has retried it already, and cannot tell which of a worker's tasks is to blame.
            deaths = error.allowed_failures + 1
            rows = name_rows(self._plan, self._killed_units())
            raise DatasetError(f"{deaths} Dask workers died while they had in hand {rows}")
        worker, cause = error.args if type(error) is RuntimeError else ("a worker", repr(error))
        unit.failed_on.append(worker)
        if len(unit.failed_on) == _MAX_FAILURES:
            rows = name_rows(self._plan, [number])
            raise DatasetError(f"{rows} failed {_MAX_FAILURES} times, last at {worker}: {cause}")
        members = self._cluster.members
        others = [member for member in members if member not in unit.failed_on]
        self._submit(number, others or members or [worker])

    def _killed_units(self) -> list[int]:
        from distributed import KilledWorker

        time.sleep(_POLL_SECONDS)  # for the news of the same worker's other tasks
        return [
            number
            for number, unit in self._open.items()
            if any(f.done() and isinstance(f.exception(), KilledWorker) for f in unit.futures)
        ]
