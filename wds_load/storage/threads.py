"""Threads that can be stopped in the middle of a request, and state that a fork leaves behind."""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.25


class PerProcess(Generic[T]):
    """A value made on first use, and again after a fork or pickling: a client, a lock, a socket."""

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


class _Stop:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.event = threading.Event()
        self.sockets: set[socket.socket] = set()

    def set(self) -> None:
        # A forked child shares these sockets with its parent, which is still reading them.
        if self.pid != os.getpid():
            return
        self.event.set()
        for connection in self.sockets.copy():
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


_thread = threading.local()
_stops: weakref.WeakSet[_Stop] = weakref.WeakSet()


class Transfers(ThreadPoolExecutor):
    """An executor for calls to stores. `shutdown(cancel_futures=True)` also ends the reads and
    retry waits that are under way, and so does an exception that leaves its `with` block.
    """

    def __init__(self, threads: int, name: str = "wds-load", long_bodies: int = 0) -> None:
        """With `long_bodies`, only so many of the threads read one at a time: see `long_body`."""
        self._stop = _Stop()
        _stops.add(self._stop)
        own = {"stop": self._stop, "turns": threading.Semaphore(long_bodies or threads)}
        super().__init__(threads, name, lambda: vars(_thread).update(own))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            super().shutdown(wait=False, cancel_futures=True)
            self._stop.set()
        super().shutdown(wait)

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.shutdown(cancel_futures=kind is not None)


def pause(seconds: float) -> None:
    """Sleep. On a thread of `Transfers`, raise `CancelledError` as soon as they are stopped."""
    stop: _Stop | None = getattr(_thread, "stop", None)
    if stop is None:
        if seconds:
            time.sleep(seconds)
    elif stop.event.is_set() or (seconds and stop.event.wait(seconds)):
        raise CancelledError


@contextmanager
def long_body() -> Iterator[None]:
    """A turn, among the threads of this thread's `Transfers`, to read an answer that has begun.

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
    sockets = _thread.stop.sockets if hasattr(_thread, "stop") else set()
    sockets.add(connection)
    try:
        pause(0)
        yield
    finally:
        sockets.discard(connection)


def _stop_all() -> None:
    for stop in list(_stops):
        stop.set()


# Python joins executors' threads before `atexit` runs, and only this hook comes earlier.
threading._register_atexit(_stop_all)  # type: ignore[attr-defined]
