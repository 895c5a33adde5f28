"""What the stand-in servers share: a thread, a log of requests, and answers with ranges."""

import re
import ssl
import sys
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str
    headers: Message
    body: bytes
    #: The client's port, which tells connections apart.
    connection: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        port = self.client_address[1]
        request = Request(self.command, unquote(url.path), url.query, self.headers, body, port)
        self.server.owner.requests.append(request)
        self.server.owner.answer(request, self)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = do_GET

    def send(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut_at])

    def log_message(self, *message):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        # Clients hang up whenever they like.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, address)


class Loopback:
    """A context manager. Subclasses give `answer(request, handler)`."""

    def __init__(self, certificate=None):
        self.requests = []
        self.closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), Handler)
        self._server.owner = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


def ranged(data, wanted):
    """The status, body and headers for a `Range` header, which may be None."""
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted or "")
    if not match:
        return 200, data, {}
    first, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
    if first >= len(data):
        return 416, b"", {"Content-Range": f"bytes */{len(data)}"}
    return 206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
