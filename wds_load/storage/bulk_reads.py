"""Many reads of cached files in one system call, so that a second core can do them.

A thread that calls `os.pread` for each sample takes the GIL so often that the loop runs slower than
with no thread. Linux's `io_submit` does a whole list of buffered reads before it returns.
"""

import ctypes
import errno
import platform
import sys
import threading
from typing import NamedTuple

import numpy as np

from wds_load.format.spans import Ints
from wds_load.storage.concurrency import PerProcess


class _CallNumbers(NamedTuple):
    io_setup: int
    io_submit: int
    io_getevents: int


# The C library has no functions for these calls.
_CALLS = {
    ("linux", "x86_64"): _CallNumbers(206, 209, 208),
    ("linux", "aarch64"): _CallNumbers(0, 2, 4),
}.get((sys.platform, platform.machine()))
# All processes of a machine share 65,536 by default.
_SLOTS = 512
# `struct iocb` and `struct io_event` of `linux/aio_abi.h`. The opcode for a read is 0.
_REQUEST = np.dtype(
    {
        "names": ["descriptor", "address", "size", "offset"],
        "formats": ["u4", "u8", "u8", "i8"],
        "offsets": [20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype({"names": ["result"], "formats": ["i8"], "offsets": [16], "itemsize": 32})
_LIBC = ctypes.CDLL(None, use_errno=True)


class BulkRead:
    """Read `i` is `sizes[i]` bytes at `offsets[i]` of the open file `descriptors[i]`."""

    def __init__(self, descriptors: Ints, offsets: Ints, sizes: Ints) -> None:
        # The kernel writes wherever it is told to.
        if sizes.min() < 0:
            raise ValueError("a read has a negative size")
        ends = sizes.cumsum()
        self._data = np.empty(ends[-1], np.uint8)
        self._requests = requests = np.zeros(len(sizes), _REQUEST)
        requests["descriptor"] = descriptors
        requests["address"] = self._data.ctypes.data + ends - sizes
        requests["size"] = sizes
        requests["offset"] = offsets
        self._pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(sizes))
        self._events = np.zeros(len(sizes), _EVENT)

    def run(self) -> memoryview | None:
        """All the bytes end to end, or `None` if any are missing. Plain reads will then say why."""
        self._submit_all()
        is_whole = sum(self._events["result"].tolist()) == len(self._data)
        return self._data.data if is_whole else None

    def _submit_all(self) -> None:
        context, lock = _context.get()
        if _CALLS is None or not context:
            return
        count = len(self._pointers)
        pointers, events = self._pointers.ctypes.data, self._events.ctypes.data
        sent = ended = 0
        with lock:
            while sent < count:
                following = pointers + sent * self._pointers.itemsize
                accepted = _call(_CALLS.io_submit, context, min(count - sent, _SLOTS), following)
                if accepted <= 0:
                    return
                sent += accepted
                # Some file systems finish later, and until then the data must stay alive.
                while left := sent - ended:
                    into = events + ended * _EVENT.itemsize
                    reaped = _call(_CALLS.io_getevents, context, left, left, into, 0)
                    if reaped < 0 and ctypes.get_errno() != errno.EINTR:
                        return
                    ended += max(0, reaped)


def _new_context() -> tuple[int, threading.Lock]:
    """It is 0 where the system has none to give. Ending one takes 30 ms, so it is kept."""
    context = ctypes.c_ulong()
    if _CALLS is not None:
        _call(_CALLS.io_setup, _SLOTS, ctypes.addressof(context))
    return context.value, threading.Lock()


_context = PerProcess(_new_context)


def _call(*arguments: int) -> int:
    return int(_LIBC.syscall(*map(ctypes.c_long, arguments)))
