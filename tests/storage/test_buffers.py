import gc
import sys
import tracemalloc

import pytest

from wds_load.storage.store import lazy_buffer


@pytest.mark.slow
def test_a_buffer_in_a_reference_cycle_is_freed_quietly(monkeypatch):
    complaints = []
    gc.collect()
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    tracemalloc.start()
    cycle = [lazy_buffer(1 << 24)[5:]]
    cycle.append(cycle)
    del cycle
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1 << 24 <= peak and not complaints
