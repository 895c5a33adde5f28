"""A web server for folders that counts requests and fails on demand.

url = faulty_http.serve(folder)
faulty_http.inject("short", 503, match=".tar")   # the next two requests for a shard
faulty_http.inject(*FAULTS, every=2)             # every second request, for ever
faulty_http.latency = 0.05
len(faulty_http.requests), faulty_http.bytes_sent
"""

import itertools
import socket
import struct
import threading
import zlib
from pathlib import Path

from tests.servers.loopback import Loopback, ranged

# A number is a status, and `(status, headers)` one with headers. "silence" and "stall" hang before
# and inside the body until the client gives up, so set WDS_TIMEOUT_SECONDS low for those.
FAULTS = ("drop", "reset", "short", "garbage", 429, 500, 502, 503, 504)
TIMEOUTS = ("silence", "stall")


class FaultyHttp(Loopback):
    def __init__(self, certificate=None):
        super().__init__(certificate)
        self.latency = 0.0
        self.ignore_range = False
        self.chunked = False
        self.keep_alive = True
        #: Given a request, this may return a fault, or a redirect as `(status, headers)`.
        self.gate = lambda request: None
        self.bytes_sent = 0
        self.injected = []
        self._folders = {}
        self._lock = threading.Lock()
        self.inject()

    def serve(self, folder):
        name = f"folder{len(self._folders)}"
        self._folders[name] = Path(folder)
        return f"{self.url}/{name}"

    def inject(self, *faults, match="", every=None):
        """Replace the faults to come, for requests whose path holds `match`."""
        if every:
            faults = itertools.cycle(
                [f for fault in faults for f in (fault, *[None] * (every - 1))]
            )
        self._faults, self._match = iter(faults), match

    def answer(self, request, handler):
        with self._lock:
            fault = next(self._faults, None) if self._match in request.path else None
        self.closing.wait(self.latency)
        if fault := fault or self.gate(request):
            self.injected.append(fault)
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            return handler.send(status, f"no: {handler.path}".encode(), headers)
        handler.close_connection = bool(fault) or not self.keep_alive
        if fault == "reset":
            handler.connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            socket.close(handler.connection.detach())
        elif fault == "garbage":
            handler.wfile.write(f"what is {handler.path}\r\n".encode())
        elif fault not in ("drop", "silence"):
            self._send_file(request, handler, cut=bool(fault))
        if fault in TIMEOUTS:
            # Until the client hangs up.
            handler.rfile.read(1)

    def _send_file(self, request, handler, cut):
        name, _, path = request.path.lstrip("/").partition("/")
        if name not in self._folders or not (file := self._folders[name] / path).is_file():
            return handler.send(404)
        data = file.read_bytes()
        status, body, headers = ranged(
            data, None if self.ignore_range else request.headers["Range"]
        )
        headers["ETag"] = f'"{zlib.crc32(data)}"'
        with self._lock:
            self.bytes_sent += len(body) // 2 if cut else len(body)
        if self.chunked:
            headers |= {"Content-Length": None, "Transfer-Encoding": "chunked"}
            pieces = [body[i : i + 5000] for i in range(0, len(body), 5000)]
            body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (*pieces, b""))
        handler.send(status, body, headers, len(body) // 2 if cut else None)
