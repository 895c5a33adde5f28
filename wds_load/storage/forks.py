"""Holding a fork back for a moment, while another thread may hold one of OpenSSL's global locks.

The child would wait for that lock for ever. OpenSSL takes them to set up a context or a connection,
and to clean up after a thread, which it does when Python already counts that thread as ended.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 1

_setting_up: set[object] = set()
_ended: deque[int] = deque(maxlen=256)
_thread = threading.local()


class _Mark:
    def __init__(self) -> None:
        self._report, self._thread = _ended.append, threading.get_native_id()

    def __del__(self) -> None:
        self._report(self._thread)


def mark_thread() -> None:
    """Record that this thread may use OpenSSL, so that a fork waits out its exit."""
    if not hasattr(_thread, "mark"):
        _thread.mark = _Mark()


@contextmanager
def setting_up() -> Iterator[None]:
    """Make forks wait while this block creates a TLS context or a connection."""
    _setting_up.add(token := object())
    try:
        yield
    finally:
        _setting_up.discard(token)


def _wait_for_quiet() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (_setting_up or _ended) and time.monotonic() < deadline:
        if _ended and not os.path.exists(f"/proc/self/task/{_ended[0]}"):
            _ended.popleft()
        else:
            time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_quiet, after_in_child=_setting_up.clear)
