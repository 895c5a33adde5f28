"""Large buffers, whose first use is a large part of the cost of reading into them."""

import ctypes
import io
import os
import sys

import numpy as np

_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23
_WORTH_POPULATING = 1 << 20


def untouched(size: int) -> memoryview:
    """A buffer with no pages yet, so that the reading threads bear the cost of getting them.

    A `bytearray` is zeroed here, under the GIL. numpy asks for huge pages, whose first use can take
    three times as long in a virtual machine.
    """
    # The array hides the BytesIO from the cycle collector, which would close it while it is in use
    # by a view in the same cycle. Newer Pythons print a BufferError for that.
    return np.frombuffer(io.BytesIO(bytes(size)).getbuffer(), np.uint8).data


def populate(buffer: memoryview) -> None:
    """Ask Linux for a buffer's pages in one call, not a page fault each. Failure is harmless."""
    if sys.platform == "linux" and len(buffer) >= _WORTH_POPULATING:
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer)) & -os.sysconf("SC_PAGESIZE")
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(buffer)), _MADV_POPULATE_WRITE)
