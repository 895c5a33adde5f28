"""HTTP requests on pooled connections, through proxies and TLS.

This is `http.client` with a pool, and not urllib3, whose `readinto` copies every byte and whose
debug log quotes signed URLs. Against MinIO over TLS, urllib3 2.8 at its best read size took 15%
more CPU time for ranges of 16 MiB, and 22% more for those of 4 KB and 156 KB.
"""

import base64
import functools
import http.client
import os
import socket
import ssl
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass
from weakref import WeakValueDictionary

from wds_load.storage.forks import setting_up
from wds_load.storage.per_process import PerProcess
from wds_load.storage.reply import Reply
from wds_load.storage.retry import Transient, timeout_seconds
from wds_load.storage.threads import interruptible

REDIRECTS = (301, 302, 303, 307, 308)
_MAX_IDLE = 64
_URL_SAFE = "%/:?=&@+,;$!*'()~[]"


class Refused(Exception):
    """A failure that trying again cannot cure. Its text is shown, so it holds no URL."""


@dataclass(frozen=True)
class Target:
    """A file's URL and the headers that authorise a request for it, at that origin only."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def moved(self, location: str) -> "Target":
        """The target of a redirect. It keeps the headers only on the same origin."""
        try:
            url = urljoin(self.url, location)
            old, new = _origin(urlsplit(self.url)), _origin(urlsplit(url))
        except ValueError:
            raise Refused("the server redirects to something that is not an HTTP URL") from None
        upgrade = (old, new) == (("http", old[1], 80), ("https", old[1], 443))
        return Target(url, self.headers if old == new or upgrade else {})


@dataclass(frozen=True)
class Network:
    """TLS and proxy settings. Any that is not given comes from the environment."""

    #: False, or the path of a CA bundle.
    verify: bool | str = True
    proxies: tuple[tuple[str, str], ...] = ()
    client_cert: tuple[str, ...] = ()


@dataclass
class _Route:
    """The proxy, TLS context and idle connections for one origin (scheme, host and port)."""

    origin: tuple[str, str, int]
    proxy: SplitResult | None
    tls: ssl.SSLContext | None
    idle: deque[http.client.HTTPConnection] = field(default_factory=deque)

    def connect(self, timeout: float) -> http.client.HTTPConnection:
        _, host, port = _origin(self.proxy) if self.proxy else self.origin
        if self.tls is None:
            connection = http.client.HTTPConnection(host, port, timeout)
        else:
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self.tls)
            if self.proxy:
                connection.set_tunnel(*self.origin[1:], basic_auth(self.proxy, "Proxy-"))
        try:
            with setting_up():
                connection.connect()
        except BaseException:
            connection.close()
            raise
        if self.tls is None:
            # The time-out for `Reply.fill`, which reads in blocking mode.
            interval = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
        return connection

    def close_idle(self) -> None:
        idle, self.idle = self.idle, deque()
        for connection in idle.copy():
            connection.close()

    __del__ = close_idle


# Stores share routes, or a mixture would keep idle connections for every source.
_shared: WeakValueDictionary[tuple[object, ...], _Route] = WeakValueDictionary()


class Connections:
    """A store's connections. Threads may share it, and a new process starts with none."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._routes: PerProcess[dict[tuple[str, str, int], _Route]] = PerProcess(dict)
        self._answered = False

    @contextmanager
    def request(
        self, method: str, target: Target, headers: Mapping[str, str] | None = None
    ) -> Iterator[Reply]:
        """Send one request. Failures, also in reading the body, are `Transient` or `Refused`."""
        try:
            with self._exchange(method, target, headers or {}) as reply:
                self._answered = True
                yield reply
            return
        except ssl.SSLCertVerificationError as error:
            failure: Exception = Refused(
                f"the server's certificate is not trusted ({error.verify_message}): "
                "name its CA bundle in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
            )
        except (TimeoutError, BlockingIOError):
            failure = Transient("timed out")
        except OSError as error:
            absent = isinstance(error, ConnectionRefusedError | socket.gaierror | ssl.SSLError)
            absent = absent or str(error).startswith("Tunnel connection failed")
            failure = Transient(error.strerror or str(error), 0, absent and not self._answered)
        except http.client.HTTPException as error:
            failure = Transient(f"the answer was broken ({type(error).__name__})")
        raise failure from None

    @contextmanager
    def _exchange(self, method: str, target: Target, extra: Mapping[str, str]) -> Iterator[Reply]:
        url = urlsplit(target.url)
        route, timeout = self._route(url), timeout_seconds()
        path = quote(f"{url.path or '/'}{'?' if url.query else ''}{url.query}", _URL_SAFE)
        headers = {"User-Agent": "wds-interleaved", **target.headers, **extra}
        if route.proxy and route.tls is None:
            path = f"http://{url.netloc.rpartition('@')[2]}{path}"
            headers |= basic_auth(route.proxy, "Proxy-")
        while True:
            try:
                connection, reused = route.idle.pop(), True
            except IndexError:
                connection, reused = route.connect(timeout), False
            with ExitStack() as closing:
                closing.callback(connection.close)
                with interruptible(connection.sock):
                    try:
                        connection.sock.settimeout(timeout)
                        _send(connection, method, path, headers)
                        response = connection.getresponse()
                    except (ConnectionError, ssl.SSLError):
                        # Servers close idle connections. That is no fault, and needs no wait.
                        if reused:
                            continue
                        raise
                    except TimeoutError:
                        # The idle ones are probably dead too, as when a NAT has dropped them.
                        route.close_idle()
                        raise
                    with response:
                        reply = Reply(response, connection.sock)
                        yield reply
                        keep = reply.finished and connection.sock is not None
                if keep and len(route.idle) < _MAX_IDLE:
                    closing.pop_all()
                    route.idle.append(connection)
                return

    def _route(self, url: SplitResult) -> _Route:
        routes, origin = self._routes.get(), _origin(url)
        if route := routes.get(origin):
            return route
        scheme, host, port = origin
        network, proxy = self._network, None
        address = dict(network.proxies).get(scheme)
        if not address and not proxy_bypass(f"{host}:{port}"):
            address = getproxies().get(scheme)
        if address:
            try:
                proxy = urlsplit(address if "://" in address else f"http://{address}")
                usable = _origin(proxy)[0] == "http"
            except ValueError:
                usable = False
            if not usable:
                raise Refused(f"the proxy for {scheme} must have the form http://HOST:PORT")
        tls = None
        if scheme == "https":
            names = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
            bundle = next(filter(None, map(os.environ.get, names)), True)
            verify = bundle if network.verify is True else network.verify
            tls = _tls(verify, network.client_cert, os.getpid())
        route = _shared.setdefault((os.getpid(), origin, proxy, tls), _Route(origin, proxy, tls))
        return routes.setdefault(origin, route)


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


def _origin(url: SplitResult) -> tuple[str, str, int]:
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("not an HTTP URL")
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


@functools.cache
@setting_up()
def _tls(verify: bool | str, client_cert: tuple[str, ...], pid: int) -> ssl.SSLContext:
    """A TLS context, cached since CA bundles load slowly, and by `pid` since a fork may copy it
    while it is locked.
    """
    try:
        if isinstance(verify, str):
            folder = os.path.isdir(verify)
            context = ssl.create_default_context(
                cafile=None if folder else verify, capath=verify if folder else None
            )
        else:
            context = ssl.create_default_context()
        if verify is True:
            # A slim container has no system bundle.
            import certifi

            context.load_verify_locations(certifi.where())
        if verify is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if client_cert:
            context.load_cert_chain(*client_cert)
    except OSError as error:
        files = ", ".join(name for name in (verify, *client_cert) if isinstance(name, str))
        raise Refused(f"the certificates in {files} cannot be read: {error.strerror}") from None
    return context
