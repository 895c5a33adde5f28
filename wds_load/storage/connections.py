"""An HTTP client: pooled connections, proxies, TLS, redirects, and bodies read without a copy.

This is `http.client` with a pool, and not urllib3, whose `readinto` copies every byte and whose
debug log quotes signed URLs. Against MinIO over TLS, urllib3 2.8 at its best read size took 15%
more CPU time for ranges of 16 MiB, and 22% more for those of 4 KB and 156 KB.
"""

import base64
import functools
import html
import http.client
import os
import re
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass
from weakref import WeakValueDictionary

from wds_load.storage.concurrency import PerProcess, decrypting_turn, interruptible, openssl_setup
from wds_load.storage.retry import Transient, timeout_seconds
from wds_load.storage.store import populate

REDIRECTS = (301, 302, 303, 307, 308)
CHUNK_BYTES = 1 << 20
_MAX_REDIRECTS = 10
_MAX_IDLE_CONNECTIONS = 64
_LONG_BODY_BYTES = 2 << 20
_SHORT_BODY_BYTES = 16 << 10
_URL_SAFE = "%/:?=&@+,;$!*'()~[]"
_CA_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")

_MAX_MESSAGE_LENGTH = 300
# As S3, Google and Azure write it in XML, and most others in JSON.
_MESSAGE = re.compile(r'<Message>([^<]*)|"(?:message|error)"\s*:\s*"((?:[^"\\]|\\.)*)')
# A server may quote the request: its URL's query and password, or its Authorization header.
_SECRETS = re.compile(r"(?<=\?)\S+|(?<==)\S+|(?<=://)[^/\s]*(?=@)|(?:(?<=Bearer )|(?<=Basic ))\S+")


class Refused(Exception):
    """A failure that trying again cannot cure. Its text is shown, so it holds no URL."""


@dataclass(frozen=True)
class Network:
    """TLS and proxy settings. Any that is not given comes from the environment."""

    #: False, or the path of a CA bundle.
    verify: bool | str = True
    proxies: tuple[tuple[str, str], ...] = ()
    client_cert: tuple[str, ...] = ()


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: SplitResult) -> "_Origin":
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("not an HTTP URL")
        return cls(url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80))


@dataclass(frozen=True)
class Target:
    """A file's URL and the headers that authorise a request for it, at that origin only."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def join(self, location: str) -> "Target":
        """The target of a redirect or a link. It keeps the headers only on the same origin."""
        try:
            url = urljoin(self.url, location)
            old = _Origin.of(urlsplit(self.url))
            new = _Origin.of(urlsplit(url))
        except ValueError:
            raise Refused("the server redirects to something that is not an HTTP URL") from None
        is_upgrade = old == ("http", old.host, 80) and new == ("https", old.host, 443)
        return Target(url, self.headers if old == new or is_upgrade else {})


class Reply:
    """The response to a request for `target`. Its headers' names are in lower case."""

    def __init__(
        self, target: Target, response: http.client.HTTPResponse, sock: socket.socket | None
    ) -> None:
        self.target = target
        self.status = response.status
        self.headers = {name.lower(): value for name, value in response.getheaders()}
        self.length = response.length
        #: How many bytes of the body have been read, also after a failure.
        self.received = 0
        self._response = response
        # `None` if the server closes the connection after this response.
        self._socket = sock
        #: The start of the body of a redirect or an error.
        self.error_body = self.read_short() if self.status >= 300 else b""

    @property
    def is_redirect(self) -> bool:
        return self.status in REDIRECTS and "location" in self.headers

    @property
    def is_fully_read(self) -> bool:
        return self.received == self.length or self._response.isclosed()

    def redirect_target(self) -> Target:
        return self.target.join(self.headers["location"])

    def error_message(self) -> str:
        """The server's own words on why it refuses the request. Empty if it gives none."""
        text = self.error_body.decode(errors="replace")
        if found := _MESSAGE.search(text):
            return html.unescape(found[1] or found[2] or "")
        is_plain = self.headers.get("content-type", "").startswith("text/plain")
        return self.headers.get("x-error-message", text if is_plain else "")

    def read(self, limit: int = CHUNK_BYTES) -> bytes:
        """Up to `limit` more bytes of the body. Empty at its end."""
        data = self._response.read1(limit)
        self.received += len(data)
        if not data and self.length is not None and self.received < self.length:
            raise Transient("the body was cut short")
        return data

    def read_all(self) -> bytes:
        return b"".join(iter(self.read, b""))

    def read_short(self) -> bytes:
        """The whole body if it is short, so that the connection can be reused, else its start."""
        data = self._response.read(_SHORT_BODY_BYTES)
        self.received += len(data)
        return data

    def read_into(self, buffer: memoryview) -> None:
        """Read until `buffer` is full or the body ends.

        If the rest of the body fits exactly, it comes straight from the socket, with no copy.
        `http.client` does not see those bytes, so nothing may be read afterwards.
        """
        if buffer and self._socket is not None and self.length == self.received + len(buffer):
            self._read_from_socket(self._socket, buffer)
            return
        while buffer and (data := self.read(min(len(buffer), CHUNK_BYTES))):
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]

    def _read_from_socket(self, sock: socket.socket, buffer: memoryview) -> None:
        size = len(buffer)
        # What came with the headers is in the response's own buffer.
        done = self._response.readinto(buffer[: len(self._response.peek())])
        populate(buffer)
        try:
            if isinstance(sock, ssl.SSLSocket):
                # This runs once for each TLS record of 16 KB, and `recv_into` only wraps `read`.
                read: Any = sock.read
                turn = decrypting_turn if size > _LONG_BODY_BYTES else nullcontext
                # Only this read waits for the network. A turn is for what has already arrived.
                while done < size and (count := read(size - done, buffer[done:])):
                    done += count
                    with turn(), _until_it_would_wait(sock):
                        while done < size and (count := read(size - done, buffer[done:])):
                            done += count
            else:
                # In blocking mode one call takes the whole body, and so the GIL is needed once.
                sock.settimeout(None)
                while done < size and (
                    count := sock.recv_into(buffer[done:], 0, socket.MSG_WAITALL)
                ):
                    done += count
        finally:
            self.received += done
        if done < size:
            raise Transient("the body was cut short")


@contextmanager
def _until_it_would_wait(sock: ssl.SSLSocket) -> Iterator[None]:
    """End the block at the first read of the socket that would have to wait."""
    timeout = sock.gettimeout()
    sock.setblocking(False)
    with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
        yield
    sock.settimeout(timeout)


class Connections:
    """A store's connections. Threads may share it, and a new process starts with none."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._pools: PerProcess[dict[_Origin, _Pool]] = PerProcess(dict)
        self._has_answered = False

    @contextmanager
    def request(
        self,
        method: str,
        target: Target,
        headers: Mapping[str, str] | None = None,
        stop_at: Callable[[Reply], bool] | None = None,
    ) -> Iterator[Reply]:
        """Send a request, and follow redirects up to any for which `stop_at` is true.

        Failures are `Transient` or `Refused`, also those of reading the body inside the block.
        """
        try:
            for _ in range(_MAX_REDIRECTS):
                url = urlsplit(target.url)
                with self._pool(url).exchange(method, target, url, headers or {}) as reply:
                    self._has_answered = True
                    if not reply.is_redirect or (stop_at and stop_at(reply)):
                        yield reply
                        return
                target = reply.redirect_target()
        except (OSError, http.client.HTTPException) as error:
            failure = self._translate(error)
        else:
            failure = Refused("the server redirects in a circle")
        raise failure from None

    def _translate(self, error: OSError | http.client.HTTPException) -> Exception:
        if isinstance(error, ssl.SSLCertVerificationError):
            return Refused(
                f"the server's certificate is not trusted ({error.verify_message}): "
                "name its CA bundle in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
            )
        if isinstance(error, TimeoutError | BlockingIOError):
            return Transient("timed out")
        if not isinstance(error, OSError):
            return Transient(f"the answer was broken ({type(error).__name__})")
        no_server = isinstance(error, ConnectionRefusedError | socket.gaierror | ssl.SSLError)
        no_tunnel = str(error).startswith("Tunnel connection failed")
        unknown_host = (no_server or no_tunnel) and not self._has_answered
        return Transient(error.strerror or str(error), unknown_host=unknown_host)

    def _pool(self, url: SplitResult) -> "_Pool":
        origin = _Origin.of(url)
        pools = self._pools.get()
        if origin not in pools:
            proxy = _proxy_for(origin, self._network)
            tls = _tls_for(self._network) if origin.scheme == "https" else None
            pool = _shared_pools.get().setdefault((origin, proxy, tls), _Pool(origin, proxy, tls))
            pools.setdefault(origin, pool)
        return pools[origin]


@dataclass
class _Pool:
    """The idle connections to one origin, and what it takes to make another."""

    origin: _Origin
    proxy: SplitResult | None
    tls: ssl.SSLContext | None
    idle: deque[http.client.HTTPConnection] = field(default_factory=deque)

    @contextmanager
    def exchange(
        self, method: str, target: Target, url: SplitResult, more_headers: Mapping[str, str]
    ) -> Iterator[Reply]:
        """One request and its reply. The connection is kept if the block reads the whole body."""
        path = url.path or "/"
        path = quote(f"{path}?{url.query}" if url.query else path, _URL_SAFE)
        headers = {"User-Agent": "wds-interleaved", **target.headers, **more_headers}
        if self.proxy and self.tls is None:
            path = f"http://{host_and_port(url)}{path}"
            headers |= basic_auth(self.proxy, "Proxy-")
        timeout = timeout_seconds()
        while True:
            connection, is_reused = self._take(timeout)
            with ExitStack() as closing:
                closing.callback(connection.close)
                with interruptible(connection.sock):
                    try:
                        connection.sock.settimeout(timeout)
                        _send(connection, method, path, headers)
                        response = connection.getresponse()
                    except (ConnectionError, ssl.SSLError):
                        # Servers close idle connections. That is no fault, and needs no wait.
                        if is_reused:
                            continue
                        raise
                    except TimeoutError:
                        # The idle ones are probably dead too, as when a NAT has dropped them.
                        self.close_idle()
                        raise
                    with response:
                        reply = Reply(target, response, connection.sock)
                        yield reply
                        is_reusable = reply.is_fully_read and connection.sock is not None
                if is_reusable and len(self.idle) < _MAX_IDLE_CONNECTIONS:
                    closing.pop_all()
                    self.idle.append(connection)
                return

    def close_idle(self) -> None:
        # It uses no global name, since those are gone when Python ends.
        while self.idle:
            try:
                self.idle.pop().close()
            except IndexError:
                return

    __del__ = close_idle

    def _take(self, timeout: float) -> tuple[http.client.HTTPConnection, bool]:
        """A connection, and whether it has been used before."""
        try:
            return self.idle.pop(), True
        except IndexError:
            return self._connect(timeout), False

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        _, host, port = _Origin.of(self.proxy) if self.proxy else self.origin
        if self.tls is None:
            connection = http.client.HTTPConnection(host, port, timeout)
        else:
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self.tls)
            if self.proxy:
                proxy_headers = basic_auth(self.proxy, "Proxy-")
                connection.set_tunnel(self.origin.host, self.origin.port, proxy_headers)
        try:
            with openssl_setup():
                connection.connect()
        except BaseException:
            connection.close()
            raise
        if self.tls is None:
            # The time-out for `Reply.read_into`, which reads in blocking mode.
            timeval = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        return connection


# Stores share pools, or a mixture would keep idle connections for every source.
_shared_pools: PerProcess[WeakValueDictionary[object, _Pool]] = PerProcess(WeakValueDictionary)


def with_message(answer: str, message: str) -> str:
    """`answer`, such as `HTTP 400`, and then a server's message on one line and without secrets."""
    shown = "".join(c if c.isprintable() else " " for c in _SECRETS.sub("***", message))
    shown = " ".join(shown.split())[:_MAX_MESSAGE_LENGTH].rstrip(".")
    return f"{answer}: {shown}" if shown else answer


def host_and_port(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def basic_auth(url: SplitResult, prefix: str = "") -> dict[str, str]:
    """The header for a URL's `user:password`, if it has one."""
    if url.username is None:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}").encode()
    return {f"{prefix}Authorization": f"Basic {base64.b64encode(pair).decode()}"}


def _send(to: http.client.HTTPConnection, method: str, path: str, headers: dict[str, str]) -> None:
    try:
        return to.request(method, path, headers=headers)
    except ValueError:
        # Not chained, since its message quotes the header.
        pass
    raise Refused("a token, key or header holds a line break or a character that HTTP cannot carry")


def _proxy_for(origin: _Origin, network: Network) -> SplitResult | None:
    address = dict(network.proxies).get(origin.scheme)
    if not address and not proxy_bypass(f"{origin.host}:{origin.port}"):
        address = getproxies().get(origin.scheme)
    if not address:
        return None
    with suppress(ValueError):
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if _Origin.of(proxy).scheme == "http":
            return proxy
    raise Refused(f"the proxy for {origin.scheme} must have the form http://HOST:PORT")


def _tls_for(network: Network) -> ssl.SSLContext:
    verify = network.verify
    bundles = [os.environ[name] for name in _CA_BUNDLE_VARIABLES if os.environ.get(name)]
    if verify is True and bundles:
        verify = bundles[0]
    return _tls_context(verify, network.client_cert, os.getpid())


@functools.cache
@openssl_setup()
def _tls_context(verify: bool | str, client_cert: tuple[str, ...], pid: int) -> ssl.SSLContext:
    """Cached, since CA bundles load slowly; and by `pid`, since a fork may copy one locked."""
    try:
        if isinstance(verify, bool):
            context = ssl.create_default_context()
        elif os.path.isdir(verify):
            context = ssl.create_default_context(capath=verify)
        else:
            context = ssl.create_default_context(cafile=verify)
        if verify is True:
            # A slim container has no system bundle.
            import certifi

            context.load_verify_locations(certifi.where())
        if verify is False:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if client_cert:
            context.load_cert_chain(*client_cert)
    except OSError as error:
        files = ", ".join(name for name in (verify, *client_cert) if isinstance(name, str))
        raise Refused(f"the certificates in {files} cannot be read: {error.strerror}") from None
    return context
