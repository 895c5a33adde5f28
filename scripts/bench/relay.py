"""A loopback relay to a TLS server that counts requests and holds each one back."""

import contextlib
import socket
import threading
import time

_HANDSHAKE = 0x16
# A client's last handshake message is shorter than this, and a signed request is longer.
_SHORTEST_REQUEST = 200


class Relay:
    def __init__(self, port):
        self.delay, self.requests = 0.0, []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(("127.0.0.1", port))
            for source, sink in ((client, server), (server, client)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                arguments = source, sink, source is client
                threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, asking):
        buffer = memoryview(bytearray(1 << 20))
        with source, contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                if asking and buffer[0] != _HANDSHAKE and size > _SHORTEST_REQUEST:
                    self.requests.append(size)
                    time.sleep(self.delay)
                sink.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
