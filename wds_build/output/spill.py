"""Finding equal hashes among more of them than fit in memory."""

import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

HELD_BYTES = 32 << 20


class Spill:
    """Byte strings of one width, kept in a temporary file as sorted runs.

    They come back in 256 parts by their first byte, so equal ones come together.
    """

    def __init__(self, width: int) -> None:
        self._type = np.dtype(f"S{width}")
        self._held = bytearray()
        # For each run, the bytes of the file at which each part of it begins.
        self._runs: list[list[int]] = []

    def add(self, values: NDArray[Any]) -> None:
        self._held += values.tobytes()
        if len(self._held) > HELD_BYTES:
            self._write_run()

    def sorted_parts(self) -> Iterator[NDArray[np.bytes_]]:
        """Yield the strings in sorted parts. Call it once, when all have been added."""
        if not self._runs:
            yield np.sort(np.frombuffer(self._held, self._type))
            return
        self._write_run()
        with self._file as file:
            for part in range(256):
                data = bytearray()
                for run in self._runs:
                    file.seek(run[part])
                    data += file.read(run[part + 1] - run[part])
                yield np.sort(np.frombuffer(data, self._type))

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _write_run(self) -> None:
        values, width = np.sort(np.frombuffer(self._held, self._type)), self._type.itemsize
        self._held = bytearray()
        edges = values.view(np.uint8)[::width].searchsorted(np.arange(257))
        self._runs.append((self._file.tell() + edges * width).tolist())
        self._file.write(values.tobytes())
