"""Threads that can be stopped in the middle of a request."""

import atexit
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.25


_thread = threading.local()
_executors: "weakref.WeakSet[Transfers]" = weakref.WeakSet()


class Transfers(Executor):
    """An executor for calls to stores. `shutdown(cancel_futures=True)` also ends the reads and
    retry waits that are under way, and so does an exception that leaves its `with` block.

    Python waits for a `ThreadPoolExecutor` before any public exit hook could stop its reads, so
    these threads are daemons. There is no lock, since a finalizer may shut them down at any time.
    """

    def __init__(self, threads: int, name: str = "wds-load", long_bodies: int = 0) -> None:
        """With `long_bodies`, only so many of the threads read one at a time: see `long_body`."""
        self._most, self._name, self._pid = threads, name, os.getpid()
        self._threads: list[threading.Thread] = []
        # `None` ends a thread, which passes it on to the next.
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._closed, self._idle = False, threading.Semaphore(0)
        self._stop, self._sockets = threading.Event(), set[socket.socket]()
        self._turns = threading.Semaphore(long_bodies or threads)
        _executors.add(self)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **kwargs)))
        # Asked afterwards, or a shutdown in between would leave the call waiting for ever.
        if self._closed:
            future.cancel()
            raise RuntimeError("cannot schedule new futures after shutdown")
        if len(self._threads) < self._most and not self._idle.acquire(blocking=False):
            name = f"{self._name}_{len(self._threads)}"
            thread = threading.Thread(target=self._work, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        # A forked child has none of these threads, and its parent is still reading the sockets.
        if self._pid != os.getpid():
            return
        self._closed = True
        if cancel_futures:
            with suppress(Empty):
                while True:
                    if call := self._calls.get_nowait():
                        call[0].cancel()
            self._stop.set()
            for connection in self._sockets.copy():
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self._calls.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.shutdown(cancel_futures=kind is not None)

    def _work(self) -> None:
        vars(_thread).update(stop=self._stop, sockets=self._sockets, turns=self._turns)
        while call := self._calls.get():
            _run(*call)
            del call
            self._idle.release()
        self._calls.put(None)


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
            # The traceback holds this frame, which would close a cycle.
            del future


def pause(seconds: float) -> None:
    """Sleep. On a thread of `Transfers`, raise `CancelledError` as soon as they are stopped."""
    stop: threading.Event | None = getattr(_thread, "stop", None)
    if stop is None:
        if seconds:
            time.sleep(seconds)
    elif stop.is_set() or (seconds and stop.wait(seconds)):
        raise CancelledError


@contextmanager
def long_body() -> Iterator[None]:
    """Limit how many threads of a `Transfers` read a long body at once, to spare the GIL.

    Where turns are slow in coming, the network is the limit and not the GIL, so it goes ahead.
    """
    turns = getattr(_thread, "turns", None)
    if turns is None or not turns.acquire(timeout=TURN_SECONDS):
        yield
        return
    try:
        yield
    finally:
        turns.release()


@contextmanager
def interruptible(connection: socket.socket) -> Iterator[None]:
    """Let the `Transfers` that own this thread, if any, break off a wait on this socket."""
    sockets: set[socket.socket] = getattr(_thread, "sockets", set())
    sockets.add(connection)
    try:
        pause(0)
        yield
    finally:
        sockets.discard(connection)


@atexit.register
def _stop_all() -> None:
    """Stop every `Transfers` at exit. A daemon thread in native code may abort the process."""
    executors = list(_executors)
    for wait in (False, True):
        for executor in executors:
            executor.shutdown(wait, cancel_futures=True)
