"""`--replace`: what was taken down is gone, and one whole dataset is there at every moment."""

import json
import uuid

import pytest

from tests.making import build
from tests.servers.relay import Relay
from tests.upload.conftest import files_of, small_dataset, upload
from wds_load import Dataset
from wds_load.format.manifest import FileRef
from wds_load.inspect.cli import main as inspect
from wds_load.storage import open_store

URL = "hf://datasets/me/data"
MARK = b"a-person-s-name"


@pytest.fixture(scope="module")
def takedown(tmp_path_factory):
    """A dataset; and the same without the sample that holds MARK, and with another tokenizer."""
    folder = tmp_path_factory.mktemp("takedown")
    rows = [{"text": f"Row {n}", "who": MARK.decode() if n == 2 else "nobody"} for n in range(4)]
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    old = build(folder / "train.jsonl", folder / "old", "--keep-column", "who")
    gone = Dataset(old).bound_ids[2]
    (folder / "ids.json").write_text(json.dumps([gone]))
    new = build(old, folder / "new", "--exclude", folder / "ids.json")
    tokenizer = (new / "tokenizer.json").read_bytes() + b"\n"
    (new / "tokenizer.json").write_bytes(tokenizer)
    manifest = json.loads((new / "dataset.json").read_bytes())
    sha256 = FileRef.of("tokenizer.json", tokenizer).sha256
    manifest["tokenizer"]["file"] |= {"size": len(tokenizer), "sha256": sha256}
    del manifest["checksum"]
    (new / "dataset.json").write_text(json.dumps(manifest))
    return old, new


def objects(server, url):
    """All that boto3 finds under a prefix."""
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    listed = server.client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]
    bodies = {e["Key"]: server.client.get_object(Bucket=bucket, Key=e["Key"]) for e in listed}
    return {key.removeprefix(f"{prefix}/"): body["Body"].read() for key, body in bodies.items()}


def published(dataset):
    return {path: data for path, data in files_of(dataset).items() if path != "timings.json"}


@pytest.mark.slow
def test_a_take_down_that_is_cut_off_at_each_write(takedown, s3, s3_server, monkeypatch, capsys):
    old, new = takedown
    sizes = []
    with Relay(s3_server.endpoint) as relay:
        for allowed in range(100):
            url = f"{s3}/{allowed}"
            s3_server.put_folder(old, url)
            open_store(url).write("notes.txt", b"mine")
            assert any(MARK in data for data in objects(s3_server, url).values())

            def cut_off(request, allowed=allowed):
                """To the server this is a kill: it hears nothing more, not even a clean-up."""
                writes = sum(each.method != "GET" for each in relay.requests)
                return 400 if writes > allowed else None

            relay.requests.clear()
            relay.fault = cut_off
            with monkeypatch.context() as patch:
                patch.setenv("AWS_ENDPOINT_URL", relay.url)
                status = upload(new, url, "--replace", "--jobs", 1)
            assert inspect(["verify", url]) == 0
            sizes.append(len(Dataset(url)))

            assert upload(new, url, "--replace") == 0
            left = objects(s3_server, url)
            assert not any(MARK in data for data in left.values())
            assert left.pop("notes.txt") and left.pop("README.md") and left.pop("timings.json")
            assert {path: data for path, data in left.items() if data} == published(new)
            if status == 0:
                break
    assert status == 0 and sizes == sorted(sizes, reverse=True) and set(sizes) == {4, 3}
    assert "versioning" not in capsys.readouterr().err


def test_what_was_kept_goes_with_the_next_replace(dataset, tmp_path, capsys):
    out = small_dataset(tmp_path / "out", seed=1)
    (out / "shards/mine.tar").write_bytes(b"mine")
    old = {path for path in files_of(out) if path.endswith((".tar", ".index", ".table"))}
    assert upload(dataset, out, "--replace", "--keep-old") == 0
    assert upload(dataset, out) == 0
    assert old < set(files_of(out)) and "without --keep-old" in capsys.readouterr().err

    third = small_dataset(tmp_path / "third", seed=2)
    before = files_of(out)
    assert upload(third, out, "--replace", "--dry-run") == 0 and files_of(out) == before
    lines = capsys.readouterr().out.splitlines()
    assert upload(third, out, "--replace") == 0
    after = files_of(out)
    deleted = set(before) - set(after)
    assert {line.split()[-1] for line in lines if line.startswith("Would delete")} == deleted
    assert after.pop("README.md") and after == files_of(third) | {"shards/mine.tar": b"mine"}
    assert "such as shards/mine.tar" in capsys.readouterr().err


def test_kept_files_that_are_in_use_again_stay(dataset, tmp_path):
    out = tmp_path / "out"
    assert upload(dataset, out) == 0
    assert upload(small_dataset(tmp_path / "other", seed=1), out, "--replace", "--keep-old") == 0
    assert upload(dataset, out, "--replace") == 0
    after = files_of(out)
    assert after.pop("README.md") and after == files_of(dataset)


def test_a_bucket_with_versioning_is_pointed_out(takedown, s3, s3_server, capsys):
    bucket = f"versioned-{uuid.uuid4().hex[:8]}"
    url = f"{s3_server.create_bucket(bucket)}/data"
    enabled = {"Status": "Enabled"}
    s3_server.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration=enabled)
    old, new = takedown
    assert upload(old, url) == 0 and not capsys.readouterr().err
    assert upload(new, url, "--replace") == 0
    assert not any(MARK in data for data in objects(s3_server, url).values())
    assert "NoncurrentVersionExpiration" in capsys.readouterr().err


@pytest.mark.slow
def test_on_the_hub(hub, takedown, tmp_path, capsys):
    _, new = takedown
    hub.put_folder("me/data", small_dataset(tmp_path / "old", 60, shard_size=1))
    hub.lose_answer("Delete 100 ")
    assert upload(new, URL, "--replace") == 0
    files = dict(hub.repos["me/data"].files)
    assert b"shards/train/*/*.tar" in files.pop("README.md") and files == published(new)
    told = capsys.readouterr().err
    assert "super_squash_history('me/data', branch='main', repo_type='dataset')" in told
