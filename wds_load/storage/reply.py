"""An HTTP response, whose body is read straight into the caller's memory."""

import http.client
import socket
import ssl
from contextlib import nullcontext
from typing import Any

from wds_load.storage.buffers import populate
from wds_load.storage.retry import Transient
from wds_load.storage.threads import long_body

_LONG_BYTES = 2 << 20


class Reply:
    def __init__(self, response: http.client.HTTPResponse, kept: socket.socket | None) -> None:
        self.status = response.status
        self.headers = {name.lower(): value for name, value in response.getheaders()}
        self.length = response.length
        #: How many bytes of the body have been read, also after a failure.
        self.received = 0
        self._response, self._socket = response, kept

    def read(self, limit: int) -> bytes:
        """Up to `limit` more bytes of the body. Empty at its end."""
        data = self._response.read1(limit)
        self.received += len(data)
        if not data and self.length is not None and self.received < self.length:
            raise Transient("the body was cut short")
        return data

    def rest(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 20), b""))

    def start(self, limit: int = 16 << 10) -> bytes:
        """The first bytes of the body: enough for an error document."""
        data = self._response.read(limit)
        self.received += len(data)
        return data

    def fill(self, buffer: memoryview) -> None:
        """Read until `buffer` is full or the body ends.

        If the rest of the body fits exactly, it comes straight from the socket, with no copy.
        `http.client` does not see those bytes, so nothing may be read afterwards.
        """
        if self._socket is None or self.length != self.received + len(buffer) or not len(buffer):
            done = 0
            while done < len(buffer) and (data := self.read(min(len(buffer) - done, 1 << 20))):
                buffer[done : done + len(data)] = data
                done += len(data)
            return
        # What came with the headers is in the response's own buffer.
        done = self._response.readinto(buffer[: len(self._response.peek())])
        try:
            if isinstance(self._socket, ssl.SSLSocket):
                # This runs once for each TLS record of 16 KB, and `recv_into` only wraps `read`.
                read: Any = self._socket.read
                size = len(buffer)
                with long_body() if size > _LONG_BYTES else nullcontext():
                    populate(buffer)
                    while done < size and (count := read(size - done, buffer[done:])):
                        done += count
            else:
                # In blocking mode one call takes the whole body, and so the GIL is needed once.
                self._socket.settimeout(None)
                populate(buffer)
                while done < len(buffer) and (
                    count := self._socket.recv_into(buffer[done:], 0, socket.MSG_WAITALL)
                ):
                    done += count
        finally:
            self.received += done
        if done < len(buffer):
            raise Transient("the body was cut short")

    @property
    def finished(self) -> bool:
        return self.received == self.length or self._response.isclosed()
