"""Counters of what a store has been asked for."""

import threading

from wds_load.storage.per_process import PerProcess

#: `bytes` came in ranges from the store itself. A cache hit is a range that needed no request.
COUNTERS = ("bytes", "requests", "retries", "cache_hits")


class Traffic:
    """Threads may share it. In a new process, forked or not, it starts from zero."""

    def __init__(self) -> None:
        self._state = PerProcess(_zeros)

    def add(self, **amounts: int) -> None:
        lock, totals = self._state.get()
        with lock:
            for name, amount in amounts.items():
                totals[name] += amount

    def totals(self) -> dict[str, int]:
        return dict(self._state.get()[1])


def _zeros() -> tuple[threading.Lock, dict[str, int]]:
    return threading.Lock(), dict.fromkeys(COUNTERS, 0)
