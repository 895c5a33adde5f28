import pickle
from urllib.parse import unquote

import pytest

from tests.servers.hub import TOKEN
from tests.storage.conftest import DATA
from wds_load.errors import StoreError
from wds_load.storage import CancellableExecutor, open_parent, open_store


def resolves(hub):
    return sum("/resolve/" in request.path for request in hub.requests)


def test_a_file_is_resolved_once_until_its_address_expires(hub):
    store = open_store(hub.put("me/data", {"a.tar": DATA}))
    starts = range(0, len(DATA), 10_000)
    for expected in (1, 2):
        with CancellableExecutor(8) as threads:
            pieces = threads.map(lambda at: store.read_range("a.tar", at, at + 10_000), starts)
            assert b"".join(pieces) == DATA
        assert resolves(hub) == expected
        hub.cdn.signature = "second"


def test_a_bucket_is_asked_as_the_hub_s_own_client_asks(hub):
    from huggingface_hub import HfApi, HfFileSystem

    if not hasattr(HfApi, "list_bucket_tree"):
        pytest.skip("this client of the Hub has no buckets to compare with")
    hub.buckets["me/data"] = {"in/a b.tar": DATA}
    (listed,) = HfApi(hub.url).list_bucket_tree("me/data", "in", recursive=True)
    address = HfFileSystem(endpoint=hub.url).url("buckets/me/data/in/a b.tar")
    listing, store = hub.requests[0], open_store("hf://buckets/me/data/in")
    hub.requests.clear()
    assert [(file.path, file.size) for file in store.list()] == [("a b.tar", listed.size)]
    for signature in ("first", "first", "second"):
        hub.cdn.signature = signature
        assert store.read_range("a b.tar", 3, 9) == DATA[3:9]
    resolve = unquote(address.removeprefix(hub.url))
    assert [request.path for request in hub.requests] == [listing.path, resolve, resolve]
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}
    with pytest.raises(StoreError, match="bucket's name"):
        open_store("hf://buckets/me/absent").read("a")


def test_the_token_goes_to_the_hub_alone(hub):
    store = open_store(hub.put("me/data", {"a.tar": DATA, "a.json": b"{}"}))
    assert (store.read("a.tar"), store.read("a.json")) == (DATA, b"{}")
    assert {request.headers["Authorization"] for request in hub.requests} == {f"Bearer {TOKEN}"}
    assert [request.headers["Authorization"] for request in hub.cdn.requests] == [None]


@pytest.mark.parametrize("first", [lambda s: s.read("a.json"), lambda s: s.list()])
def test_a_store_keeps_to_one_revision(hub, first):
    url = hub.put("me/data", {"a.json": b"old", "b.tar": b"old"})
    store = open_store(url)
    first(store)
    hub.put("me/data", {"a.json": b"new", "b.tar": b"new", "c.tar": b"new"})
    for same in (store, pickle.loads(pickle.dumps(store))):
        assert [same.read(file.path) for file in same.list()] == [b"old", b"old"]
    assert open_store(url).read("b.tar") == b"new"


@pytest.mark.parametrize(
    ("branch", "spelt"), [("v1", "v1"), ("refs/pr/3", "refs/pr/3"), ("a/b", "a%2Fb")]
)
def test_revisions(hub, branch, spelt):
    url = hub.put("me/data", {"in/a.tar": b"main"})
    hub.put("me/data", {"in/a.tar": b"other"}, branch)
    store, name = open_parent(f"{url}@{spelt}/in/a.tar")
    assert store.read(name) == b"other"
    assert open_store(f"{url}@{spelt}").list()[0].size == 5


def test_a_renamed_repository_and_rate_limits(hub, waits):
    hub.put("me/new", {"a.tar": DATA})
    hub.renamed["me/old"] = "me/new"
    hub.limit("/resolve/", "/revision/", "/tree/")
    assert open_store("hf://datasets/me/old").read_range("a.tar", 3, 9) == DATA[3:9]
    assert len(open_store("hf://datasets/me/old").list()) == 1
    assert len(hub.limited) == len(waits) == 3


def test_refusals_say_what_to_do(hub, waits):
    url = hub.put("me/data", {"a.tar": DATA})
    for location, options, message in [
        (url, {"token": "hf_wrong"}, "no such repository.*HF_TOKEN"),
        (url, {"token": False}, "no such repository.*HF_TOKEN"),
        ("hf://datasets/me/absent", {}, "no such repository"),
        (f"{url}@v9", {}, "has no revision v9"),
    ]:
        for call in ("read", "list"):
            with pytest.raises(StoreError, match=message):
                getattr(open_store(location, options), call)("a.tar")
    with pytest.raises(StoreError, match="wds-upload"):
        open_store(url).write("b", b"")
    assert not waits


@pytest.mark.parametrize("call", ["read", "list"])
def test_a_silent_hub_times_out(hub, faulty_http, monkeypatch, call):
    monkeypatch.setenv("WDS_TIMEOUT_SECONDS", "0.1")
    monkeypatch.setenv("WDS_RETRY_SECONDS", "0")
    faulty_http.inject("silence", every=1)
    store = open_store("hf://datasets/me/data", {"endpoint": faulty_http.url})
    with pytest.raises(StoreError, match="timed out"):
        getattr(store, call)("a.tar")
