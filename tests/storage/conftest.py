import random

import pytest

from wds_load.storage import concurrency, retry

DATA = random.Random(1).randbytes(400_000)


@pytest.fixture
def served(faulty_http, tmp_path):
    """The URL of a folder whose `file` holds DATA."""
    (tmp_path / "file").write_bytes(DATA)
    return faulty_http.serve(tmp_path)


@pytest.fixture
def waits(monkeypatch):
    """The waits between tries, which then take no time."""

    class Clock(list):
        def monotonic(self):
            return sum(self)

        def pause(self, seconds):
            concurrency.check_cancelled()
            if seconds:
                self.append(seconds)

        def time(self):
            return 2_000_000_000

    clock = Clock()
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "pause", clock.pause)
    return clock
