"""What every store promises, asked of each."""

import io
import multiprocessing
import pickle
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from wds_load.errors import DatasetError, MissingFileError
from wds_load.storage import FileInfo, open_parent, open_store

DATA = random.Random(0).randbytes(300_000)
ODD = "a b/ü+%41&=#[x].bin"
FILES = {"big.bin": DATA, "empty": b"", ODD: b"odd", "deep/er/file": b"1", "deeper": b"22"}


@pytest.fixture(params=["folder", "file", "s3", "memory", "http", "hub", "bucket"])
def url(request, tmp_path):
    """Of a store that holds FILES, put there by other code than ours."""
    folder = tmp_path / "my files"
    for path, data in FILES.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    get = request.getfixturevalue
    if request.param == "s3":
        return get("s3_server").put_folder(folder, get("s3"))
    if request.param == "http":
        return get("faulty_http").serve(folder)
    if request.param == "hub":
        return get("hub").put("owner/name", {f"in/{p}": d for p, d in FILES.items()}) + "/in"
    if request.param == "bucket":
        get("hub").buckets["owner/name"] = {f"in/{p}": d for p, d in FILES.items()} | {"inn": b""}
        return "hf://buckets/owner/name/in"
    if request.param == "memory":
        root = f"memory://{uuid.uuid4().hex}"
        for path, data in FILES.items():
            fsspec.filesystem("memory").pipe_file(f"{root}/{path}", data)
        return root
    return folder.as_uri() if request.param == "file" else str(folder)


listable = pytest.mark.parametrize(
    "url", ["folder", "s3", "memory", "hub", "bucket"], indirect=True
)
writable = pytest.mark.parametrize("url", ["folder", "s3", "memory"], indirect=True)


def test_traffic_is_counted_in_each_process_alone(url):
    store = open_store(url)
    store.read_range("big.bin", 0, 10)
    before = store.traffic.totals()
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda at: store.read_range("big.bin", at, at + 1000), range(8))]
    grown = {name: count - before[name] for name, count in store.traffic.totals().items()}
    assert grown == {"bytes": 8000, "requests": 8, "retries": 0, "cache_hits": 0}
    assert not any(pickle.loads(pickle.dumps(store)).traffic.totals().values())


def test_reads(url):
    store = open_store(url + "/")
    for path, data in FILES.items():
        assert (store.read(path), store.size(path)) == (data, len(data))
    for start, end in [(0, 1), (5, 5), (1000, 250_000), (299_999, 300_000), (0, 300_000)]:
        buffer = bytearray(end - start)
        assert store.read_into("big.bin", start, memoryview(buffer)) == len(DATA)
        assert buffer == DATA[start:end]


def test_missing_cut_and_oversized_files_are_named(url):
    store = open_store(url)
    assert store.exists("empty") and not store.exists("absent")
    for read in (store.read, store.size, lambda path: store.read_range(path, 0, 9)):
        with pytest.raises(MissingFileError, match="/absent does not exist"):
            read("absent")
    for start in (299_000, 300_000, 300_005):
        with pytest.raises(DatasetError, match=r"big\.bin is cut: it has 300000 bytes, not 300010"):
            store.read_range("big.bin", start, 300_010)
    with pytest.raises(DatasetError, match=r"big\.bin has 300000 bytes; at most 10 "):
        store.read("big.bin", 10)
    assert store.read("big.bin", len(DATA)) == DATA


def test_open_parent(url):
    store, name = open_parent(f"{url}/deep/er/file")
    assert (name, store.read(name)) == ("file", b"1")


def read_pieces(store):
    starts = range(0, len(DATA), 10_000)
    with ThreadPoolExecutor(8) as threads:
        pieces = threads.map(lambda at: store.read_range("big.bin", at, at + 10_000), starts)
        assert b"".join(pieces) == DATA


@pytest.mark.slow
def test_threads_forks_and_pickles(url):
    store = open_store(url)
    read_pieces(store)
    read_pieces(pickle.loads(pickle.dumps(store)))
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=read_pieces, args=(store,), daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    read_pieces(store)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    read_pieces(store)


@listable
def test_lists(url):
    store = open_store(url)
    assert store.list() == [FileInfo(path, len(FILES[path])) for path in sorted(FILES)]
    assert store.list("deep") == [FileInfo("deep/er/file", 1)]
    assert store.list("absent") == open_store(f"{url}/absent").list() == []


@writable
def test_writes_and_deletes(url):
    store = open_store(f"{url}/new")
    file = io.BytesIO(DATA)
    file.seek(77)
    store.write(ODD, file)
    assert store.read_range(ODD, 0, len(DATA)) == DATA
    etag = store.etag(ODD)
    assert store.etag(ODD) == etag
    time.sleep(0.02)
    store.write(ODD, b"again")
    assert store.etag(ODD) != etag
    assert store.read_into(ODD, 0, memoryview(bytearray(2))) == 5
    store.delete(ODD)
    store.delete(ODD)
    assert store.list() == []


@writable
@pytest.mark.slow
def test_a_failed_write_leaves_the_old_file(url):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 17 << 20:
                raise DatasetError("the source broke")
            return super().read(size)

    store = open_store(url)
    with pytest.raises(DatasetError, match="the source broke"):
        store.write("big.bin", Failing(bytes(40 << 20)))
    assert store.read("big.bin") == DATA
    assert len(store.list()) == len(FILES)


@writable
def test_swap(url):
    store = open_store(url)
    assert not store.compare_and_swap("claim", b"a", b"never there")
    assert store.compare_and_swap("claim", b"a", None)
    assert not store.compare_and_swap("claim", b"a", None)
    assert not store.compare_and_swap("claim", b"b", b"other")
    assert store.compare_and_swap("claim", b"b", b"a")
    assert store.read("claim") == b"b"


@writable
def test_of_rival_swaps_one_wins(url, request):
    if url.startswith("s3") and not request.getfixturevalue("s3_server").is_minio:
        pytest.skip("moto's conditional writes are not atomic")
    store, held = open_store(url), None
    with ThreadPoolExecutor(8) as threads:
        for turn in range(5):
            offers = [f"{turn} {rival}".encode() for rival in range(8)]
            wins = list(threads.map(store.compare_and_swap, ["claim"] * 8, offers, [held] * 8))
            assert sum(wins) == 1
            held = store.read("claim")
            assert held == offers[wins.index(True)]
