"""Threads and forks: an executor whose reads can be broken off, and all that a fork needs.

A fork copies the memory of every thread, but only the forking thread runs on. So in the child

- a lock may be held for ever, and a socket is shared with the parent: keep those in a `PerProcess`;
- an executor has no threads: shutting a `CancellableExecutor` down does nothing there;
- one of OpenSSL's global locks may be held: a fork first waits until no thread can be inside one.
"""

import atexit
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: How long a thread waits for its turn to decrypt, before it goes ahead anyway.
TURN_WAIT_SECONDS = 0.25
#: How long a fork waits for threads that may be inside OpenSSL.
FORK_WAIT_SECONDS = 1


class _ThreadState(threading.local):
    """What the current thread shares with its `CancellableExecutor`. `None` on other threads."""

    cancelled: threading.Event | None = None
    sockets: set[socket.socket] | None = None
    turn: "threading.Lock | None" = None
    #: On any thread that may have used OpenSSL.
    exit_watch: "_ExitWatch | None" = None


_thread = _ThreadState()
_executors: "weakref.WeakSet[CancellableExecutor]" = weakref.WeakSet()
# A token for each `openssl_setup` block that is running.
_openssl_setups: set[object] = set()
# The native ids of threads that Python has ended, and that the system may still be running.
_exiting_threads: deque[int] = deque(maxlen=256)


class CancellableExecutor(Executor):
    """A thread pool for calls to stores, which can be stopped in the middle of a request.

    `shutdown(cancel_futures=True)` also ends the reads and retry waits that are under way, and so
    does an exception that leaves the `with` block.

    Python waits for a `ThreadPoolExecutor` before any public exit hook could stop its reads, so
    these threads are daemons. There is no lock, since a finalizer may shut them down at any time.
    """

    def __init__(self, threads: int, name: str = "wds-load", take_turns: bool = False) -> None:
        """With `take_turns`, only one of the threads is inside `decrypting_turn` at a time."""
        self._max_threads = threads
        self._name = name
        self._pid = os.getpid()
        self._threads: list[threading.Thread] = []
        # `None` ends a thread, which passes it on to the next.
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._is_shut_down = False
        self._cancelled = threading.Event()
        self._sockets: set[socket.socket] = set()
        self._turn = threading.Lock() if take_turns else None
        _executors.add(self)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **kwargs)))
        # Checked afterwards, or a shutdown in between would leave the call waiting for ever.
        if self._is_shut_down:
            future.cancel()
            raise RuntimeError("cannot schedule new futures after shutdown")
        may_grow = len(self._threads) < self._max_threads
        if may_grow and not self._idle_threads.acquire(blocking=False):
            name = f"{self._name}_{len(self._threads)}"
            thread = threading.Thread(target=self._work, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def map_ahead(
        self, function: Callable[[Any], T], items: Iterable[Any], calls: int
    ) -> Iterator[T]:
        """As `map`, which submits all the items at once, but with only that many `calls` held."""
        held: deque[Future[T]] = deque()
        for item in items:
            held.append(self.submit(function, item))
            if len(held) == calls:
                yield held.popleft().result()
        while held:
            yield held.popleft().result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        # A forked child has none of these threads, and its parent is still reading the sockets.
        if self._pid != os.getpid():
            return
        self._is_shut_down = True
        if cancel_futures:
            self._cancel()
        self._calls.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.shutdown(cancel_futures=kind is not None)

    def _cancel(self) -> None:
        with suppress(Empty):
            while True:
                if call := self._calls.get_nowait():
                    future, _ = call
                    future.cancel()
        self._cancelled.set()
        for connection in self._sockets.copy():
            with suppress(OSError):
                # Not `SSLSocket.shutdown`, which would take the TLS state from under its reader.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _work(self) -> None:
        _thread.cancelled = self._cancelled
        _thread.sockets = self._sockets
        _thread.turn = self._turn
        while call := self._calls.get():
            _run(*call)
            # An idle thread must not keep the last result alive.
            del call
            self._idle_threads.release()
        self._calls.put(None)


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
            # The traceback holds this frame, which would close a cycle.
            del future


@atexit.register
def _cancel_all() -> None:
    """Stop every executor at exit. A daemon thread in native code may abort the process."""
    executors = list(_executors)
    for wait in (False, True):
        for executor in executors:
            executor.shutdown(wait, cancel_futures=True)


def check_cancelled() -> None:
    """Raise `CancelledError` if this thread's executor has been cancelled."""
    if _thread.cancelled is not None and _thread.cancelled.is_set():
        raise CancelledError


def pause(seconds: float) -> None:
    """Sleep, but raise `CancelledError` as soon as this thread's executor is cancelled."""
    if _thread.cancelled is None:
        time.sleep(seconds)
    elif _thread.cancelled.wait(seconds):
        raise CancelledError


@contextmanager
def interruptible(connection: socket.socket) -> Iterator[None]:
    """Let this thread's executor, if it has one, break off a wait on the socket."""
    sockets = set() if _thread.sockets is None else _thread.sockets
    sockets.add(connection)
    try:
        check_cancelled()
        yield
    finally:
        sockets.discard(connection)


@contextmanager
def decrypting_turn() -> Iterator[None]:
    """TLS takes the GIL for every record, so threads that decrypt at once keep waking each other.

    A turn that lasts long is starved by a loop in pure Python. Then more threads get more done.
    """
    turn = _thread.turn
    if turn is None or not turn.acquire(timeout=TURN_WAIT_SECONDS):
        yield
        return
    try:
        yield
    finally:
        turn.release()


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use. It crosses no fork and no pickle."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._locks: dict[int, threading.Lock] = {}
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values = {pid: self._make()}
        return self._values[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)


def new_lock() -> threading.Lock:
    """For `PerProcess(new_lock)`: unlike `threading.Lock`, this function can be pickled."""
    return threading.Lock()


@contextmanager
def openssl_setup() -> Iterator[None]:
    """Make forks wait while this block creates a TLS context or a connection."""
    token = object()
    _openssl_setups.add(token)
    try:
        yield
    finally:
        _openssl_setups.discard(token)


def watch_thread_exit() -> None:
    """Make forks wait for this thread's exit, once that has begun.

    OpenSSL takes its locks to clean up after a thread, when Python already counts it as ended.
    """
    if _thread.exit_watch is None:
        _thread.exit_watch = _ExitWatch()


class _ExitWatch:
    """Kept in a thread's locals, it reports the thread when Python drops those."""

    def __init__(self) -> None:
        self._report = partial(_exiting_threads.append, threading.get_native_id())

    def __del__(self) -> None:
        self._report()


def _wait_for_openssl() -> None:
    deadline = time.monotonic() + FORK_WAIT_SECONDS
    while (_openssl_setups or _exiting_threads) and time.monotonic() < deadline:
        if _exiting_threads and not os.path.exists(f"/proc/self/task/{_exiting_threads[0]}"):
            _exiting_threads.popleft()
        else:
            time.sleep(0.001)


os.register_at_fork(before=_wait_for_openssl, after_in_child=_openssl_setups.clear)
