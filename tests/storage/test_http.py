import base64
import logging
import socket
import threading
import time
import traceback
from email.utils import formatdate
from pathlib import Path

import pytest

from tests.servers.certificate import write_certificate
from tests.servers.faulty_http import FAULTS, TIMEOUTS, FaultyHttp
from tests.servers.relay import Relay
from tests.storage.conftest import DATA
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage import (
    CancellableExecutor,
    concurrency,
    connections,
    open_parent,
    open_store,
    redact,
)


@pytest.fixture(params=["http", "https"])
def either(request, tmp_path, monkeypatch):
    """A server and its URL. With TLS, a body is read by other code."""
    (tmp_path / "file").write_bytes(DATA)
    certificate = write_certificate(tmp_path) if request.param == "https" else None
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "public.crt"))
    with FaultyHttp(certificate) as server:
        yield server, server.serve(tmp_path)


@pytest.mark.parametrize("fault", FAULTS + TIMEOUTS)
@pytest.mark.slow
def test_each_fault_is_retried(either, fault, waits, monkeypatch):
    server, url = either
    if fault in TIMEOUTS:
        monkeypatch.setenv("WDS_TIMEOUT_SECONDS", "0.2")
    store = open_store(url)
    server.inject(fault, None, fault, fault)
    assert store.read_range("file", 1000, 301_000) == DATA[1000:301_000]
    assert store.read("file") == DATA
    assert len(server.injected) == 3


def test_a_retry_starts_at_the_byte_reached(either, waits):
    server, url = either
    server.inject("short", "short", None, "short")
    open_store(url).read_range("file", 1000, 201_000)
    open_store(url).read("file")
    asked = [request.headers["Range"] for request in server.requests]
    firsts = (1000, 101_000, 151_000)
    assert asked == [*(f"bytes={first}-200999" for first in firsts), None, "bytes=200000-"]


def test_one_connection_serves_many_reads(either):
    server, url = either
    store = open_store(url)
    for end in (1, 100, 9000, 400_000):
        assert store.read_range("file", 0, end) == DATA[:end]
        assert store.size("file") == len(store.read("file"))
        assert not store.exists("absent")
    assert len({request.connection for request in server.requests}) == 1


def test_a_connection_closed_while_idle_is_no_fault(either, monkeypatch):
    server, url = either
    monkeypatch.setenv("WDS_RETRY_SECONDS", "0")
    server.keep_alive = False
    store = open_store(url)
    assert [store.read_range("file", at, at + 9) for at in range(4)] == [
        DATA[at : at + 9] for at in range(4)
    ]


@pytest.mark.parametrize(("ignore_range", "chunked"), [(True, False), (False, True), (True, True)])
def test_servers_that_ignore_range_or_give_no_length(
    faulty_http, served, waits, ignore_range, chunked
):
    faulty_http.ignore_range, faulty_http.chunked = ignore_range, chunked
    faulty_http.inject("short", every=2)
    store = open_store(served)
    for start, end in [(0, 10), (100_000, 300_000), (399_000, 400_000)]:
        buffer = bytearray(end - start)
        assert store.read_into("file", start, memoryview(buffer)) == len(DATA)
        assert buffer == DATA[start:end]
    assert (store.read("file"), store.size("file")) == (DATA, len(DATA))
    with pytest.raises(DatasetError, match="is cut: it has 400000 bytes"):
        store.read_range("file", 399_000, 401_000)
    with pytest.raises(DatasetError, match="at most 9 can be right"):
        store.read("file", 9)


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:1000]], ids=["as long", "shorter"])
def test_a_file_replaced_between_tries_is_not_spliced(faulty_http, served, tmp_path, waits, new):
    def replace(request):
        (tmp_path / "file").write_bytes(new)

    faulty_http.gate = replace
    faulty_http.inject("short")
    assert open_store(served).read("file") == new
    (tmp_path / "file").write_bytes(DATA)
    faulty_http.inject("short")
    assert open_store(served).read_range("file", 10, 900) == new[10:900]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": 40}, 40),
        ({"Retry-After": 3000}, 3000),
        ({"Retry-After": formatdate(2_000_000_070, usegmt=True)}, 70),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 2_000_000_030}, 30),
        ({"RateLimit": '"api";r=90;t=55', "X-RateLimit-Remaining": 9, "X-RateLimit-Reset": 55}, 0),
        ({"Retry-After": "soon"}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for(faulty_http, served, waits, headers, seconds):
    faulty_http.inject((429, headers), (429, headers))
    assert open_store(served).read("file") == DATA
    assert len(waits) == 2 and all(seconds <= wait < seconds + 1 for wait in waits)


def test_backs_off_and_gives_up(faulty_http, served, waits):
    faulty_http.inject(503, every=1)
    with pytest.raises(StoreError, match=r"/file: HTTP 503; gave up after \d+ tries in 300 s"):
        open_store(served).read("file")
    assert waits[0] <= 0.1 < waits[3] < waits[7] and max(waits) <= 15


def test_progress_renews_patience(faulty_http, served, waits, monkeypatch):
    monkeypatch.setenv("WDS_RETRY_SECONDS", "0.15")
    faulty_http.inject(*["short"] * 12)
    assert open_store(served).read_range("file", 0, len(DATA)) == DATA


def test_an_address_that_never_answered_fails_soon(waits):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(StoreError, match="refused"):
            open_store(f"http://127.0.0.1:{closed.getsockname()[1]}/data").read("file")
    assert sum(waits) < 4


@pytest.mark.parametrize(
    ("status", "error"), [(401, StoreError), (403, StoreError), (404, MissingFileError)]
)
def test_refusals_are_not_retried(faulty_http, served, status, error):
    faulty_http.inject(status)
    with pytest.raises(error, match="/file"):
        open_store(served).read_range("file", 0, 9)
    assert len(faulty_http.requests) == 1


def test_password_and_query_go_with_every_file(faulty_http, served):
    url = served.replace("://", "://me:p%40ss@")
    open_store(f"{url}/?sig=a/b%2Bc&x=1").read("file")
    store, name = open_parent(f"{url}/fil%65?sig=a/b%2Bc&x=1")
    assert store.read(name) == DATA
    basic = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    seen = [(request.query, request.headers["Authorization"]) for request in faulty_http.requests]
    assert seen == [("sig=a/b%2Bc&x=1", basic)] * 2


def test_redirects_keep_the_range_and_take_no_credentials_elsewhere(faulty_http, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    with FaultyHttp() as other:
        moves = {"/a/file": "../b/file", "/b/file": f"{other.serve(tmp_path)}/file"}
        faulty_http.gate = lambda request: (302, {"Location": moves[request.path]})
        store = open_store(f"{faulty_http.url}/a?sig=1", {"headers": {"X-Key": "k"}})
        assert store.read_range("file", 5, 9) == DATA[5:9]
    assert [request.headers["X-Key"] for request in faulty_http.requests] == ["k", "k"]
    assert [(r.headers["X-Key"], r.query) for r in other.requests] == [(None, "")]


@pytest.mark.parametrize(
    "fault",
    [*FAULTS, 403, 404, (302, {"Location": "?sig=SECRET"}), (302, {"Location": "x:SECRET"})],
    ids=str,
)
def test_no_secret_reaches_an_error_or_a_log(faulty_http, served, waits, caplog, fault):
    caplog.set_level(logging.DEBUG)
    secret = "secret".upper()
    faulty_http.inject(fault, every=1)
    store = open_store(f"{served.replace('://', f'://me:{secret}@')}?sig={secret}")
    with pytest.raises(DatasetError, match=f"{served}/file") as caught:
        store.read_range("file", 0, 99)
    told = "".join(traceback.format_exception(caught.value))
    assert secret not in told + caplog.text + store.url
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "url",
    [
        "http://me:SEC/RET@127.0.0.1/x",
        "http://me:SEC?RET@127.0.0.1/x",
        "http://127.0.0.1:99999/x?sig=SECRET",
        "s3://key:SEC/RET@bucket/x",
        "s3://bucket/x?sig=SECRET",
        "hf://datasets/a/b?token=SECRET",
        "hf://me:SECRET@datasets/a/b",
        "nosuch://me:SECRET@host/x",
    ],
)
def test_a_malformed_url_is_refused_without_its_secret(url):
    with pytest.raises((ValueError, DatasetError)) as caught:
        open_store(url)
    assert "SEC" not in str(caught.value) and "RET" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host:80/a@b?sig=x@y#z", "https://host:80/a@b"),
        ("https://token@host/a", "https://host/a"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("hf://datasets/a/b@v1/c", "hf://datasets/a/b@v1/c"),
        ("zip://in::ftp://me:pass@host/a.zip", "zip://in::ftp://host/a.zip"),
        ("folder/what?#", "folder/what?#"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


def test_mistaken_options_and_locations(served):
    with pytest.raises(ValueError, match="no storage option endpoint;"):
        open_store("s3://bucket/x", {"endpoint": served})
    assert open_store(served, {"s3": {"key": "k"}, "https": {"verify": True}}).read("file") == DATA
    with pytest.raises(ValueError, match="as a string"):
        open_store(Path("s3://bucket/x"))
    with pytest.raises(StoreError, match="line break") as caught:
        open_store(served, {"headers": {"Authorization": "SECRET\n"}}).read("file")
    assert "SECRET" not in str(caught.value)


def test_an_untrusted_certificate_fails_at_once(tmp_path, waits):
    (tmp_path / "file").write_bytes(DATA)
    with FaultyHttp(write_certificate(tmp_path)) as server:
        url = server.serve(tmp_path)
        with pytest.raises(StoreError, match="certificate is not trusted"):
            open_store(url).read("file")
        assert not waits
        for verify in (tmp_path / "public.crt", False):
            assert open_store(url, {"verify": verify}).read("file") == DATA


LONG = bytes(range(256)) * 12_000


@pytest.fixture
def long_file(tmp_path):
    """A server over TLS, and a function that reads a long body from it."""
    (tmp_path / "file").write_bytes(LONG)
    with FaultyHttp(write_certificate(tmp_path)) as server:
        store = open_store(server.serve(tmp_path), {"verify": tmp_path / "public.crt"})
        yield server, lambda *_: store.read_range("file", 0, len(LONG))


@pytest.mark.parametrize(("patience", "most"), [(60, 1), (0.01, 5)])
@pytest.mark.slow
def test_long_tls_bodies_take_turns_unless_those_are_slow(long_file, monkeypatch, patience, most):
    _, read = long_file
    decrypting, seen, block = set(), [], connections._until_it_would_wait

    def slowly(sock):
        decrypting.add(threading.get_ident())
        deadline = time.monotonic() + (0.02 if most == 1 else 30)
        while max(seen, default=0) < 5 and time.monotonic() < deadline:
            seen.append(len(decrypting))
            time.sleep(0.01)
        decrypting.remove(threading.get_ident())
        return block(sock)

    monkeypatch.setattr(connections, "_until_it_would_wait", slowly)
    monkeypatch.setattr(concurrency, "TURN_WAIT_SECONDS", patience)
    with CancellableExecutor(5, take_turns=True) as pool:
        assert [*pool.map(read, range(5))] == [LONG] * 5
    assert max(seen) == most


@pytest.mark.slow
def test_a_body_that_stalls_holds_up_no_other_and_times_out(long_file, monkeypatch, waits):
    server, read = long_file
    monkeypatch.setattr(concurrency, "TURN_WAIT_SECONDS", 60)
    monkeypatch.setenv("WDS_TIMEOUT_SECONDS", "3")
    server.inject("stall")
    with CancellableExecutor(2, take_turns=True) as pool:
        stalled = pool.submit(read)
        time.sleep(0.5)
        assert pool.submit(read).result() == LONG
        assert len(server.requests) == 2 and not stalled.done()
        assert stalled.result(timeout=30) == LONG
    assert server.requests[2].headers["Range"] == f"bytes={len(LONG) // 2}-{len(LONG) - 1}"


def test_proxies(either, monkeypatch):
    server, url = either
    with Relay(server.url) as proxy:
        monkeypatch.setenv(f"{url.partition(':')[0]}_proxy", proxy.url.replace("://", "://me:pw@"))
        monkeypatch.setenv("no_proxy", "")
        assert open_store(url).read_range("file", 7, 300_000) == DATA[7:300_000]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert open_store(url).read("file") == DATA
        (request,) = proxy.requests
    assert request.headers["Proxy-Authorization"] == "Basic bWU6cHc="
