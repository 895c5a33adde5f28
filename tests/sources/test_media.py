import base64
import errno
import io
import os
import zipfile

import pytest
from PIL import Image

from tests.making import picture, run_build, write_parquet
from tests.sources.reading import A, B, C, assert_bad, read, read_one, spelt, write_jsonl
from wds_build.media import paths
from wds_build.media.images import decode_image
from wds_load.errors import DatasetError, StoreError

ENCODED = base64.b64encode(A).decode()


@pytest.mark.parametrize(
    "cell",
    [
        A,
        [A],
        {"bytes": A, "path": "/elsewhere/b.png"},
        {"bytes": None, "path": "in/a.png"},
        {"bytes": b"", "path": "in/a.png"},
        "in/a.png",
        "./in/../in/a.png",
        "in\\a.png",
        "link.png",
        "{folder}/in/a.png",
        "file://{folder}/in/a.png",
        ENCODED,
        {"bytes": ENCODED},
        {"url": f"data:image/png;base64,{ENCODED}"},
    ],
    ids=lambda cell: str(cell)[:40],
)
def test_every_form_of_image_cell(tmp_path, cell):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(A)
    os.symlink("in/a.png", tmp_path / "link.png")
    cell = cell.format(folder=tmp_path) if isinstance(cell, str) else cell
    (made,) = read(write_parquet(tmp_path / "x.parquet", [{"image": cell}]))
    assert spelt(made.turns) == [("user", A)]


def test_paths_start_at_the_data_file_or_the_media_root(tmp_path):
    write_jsonl(tmp_path / "set/task/x.jsonl", [{"image": "a.png"}])
    (tmp_path / "set/task/a.png").write_bytes(A)
    (tmp_path / "a.png").write_bytes(B)
    os.symlink(tmp_path / "set", tmp_path / "linked")
    assert spelt(read(tmp_path / "set")[0].turns) == [("user", A)]
    assert spelt(read(tmp_path / "linked")[0].turns) == [("user", A)]
    assert spelt(read(tmp_path / "set", "--media-root", tmp_path)[0].turns) == [("user", B)]
    with pytest.raises(DatasetError, match="is not a folder"):
        read(tmp_path / "set", "--media-root", tmp_path / "absent")


@pytest.mark.parametrize(
    "path",
    [
        "../a.png",
        "..\\a.png",
        "../set2/a.png",
        "{top}/a.png",
        "file://{top}/a.png",
        "file.png",
        "folder/a.png",
        "loop/../file.png",
    ],
)
def test_a_path_may_not_leave_its_root(tmp_path, path):
    for folder in ("set", "set2"):
        (tmp_path / folder).mkdir()
    for name in ("a.png", "set2/a.png"):
        (tmp_path / name).write_bytes(B)
    os.symlink("../a.png", tmp_path / "set/file.png")
    os.symlink("..", tmp_path / "set/folder")
    os.symlink("loop", tmp_path / "set/loop")
    result = read_one(tmp_path / "set", {"image": path.format(top=tmp_path)})
    # Newer versions of Python go on resolving a path after a circle of links.
    stuck = "loop" in path and os.path.realpath(tmp_path / "set" / path).endswith("file.png")
    assert_bad(result, "missing image" if stuck else "path outside the media root")


@pytest.mark.parametrize("path", ["no.png", "a.png/x", ".", "pipe", "a\0", "\ud800", "x" * 5000])
def test_what_is_no_file_is_a_missing_image(tmp_path, path):
    os.mkfifo(tmp_path / "pipe")
    result = read_one(tmp_path, {"image": path})
    assert_bad(result, "missing image")
    assert str(tmp_path) not in str(result)


def test_the_command_shows_the_path_tried(tmp_path, capsys):
    source = write_jsonl(tmp_path / "x.jsonl", [{"image": "in/no.png"}])
    assert run_build(source, tmp_path / "out") == 1
    assert f"{tmp_path}/in/no.png" in capsys.readouterr().err


def test_an_oversized_file_is_a_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "MAX_FILE_BYTES", 10)
    assert_bad(read_one(tmp_path, {"image": "a.png"}), "image too large")


def test_a_failing_disk_is_not_a_bad_row(tmp_path, monkeypatch):
    def stat(path, *, real=os.stat, **options):
        if str(path).endswith("d.png"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    with pytest.raises(StoreError, match="Input/output"):
        read_one(tmp_path, {"image": "d.png"})


def test_urls_are_fetched_only_when_allowed(tmp_path, faulty_http, monkeypatch):
    monkeypatch.setenv("WDS_RETRY_SECONDS", "0")
    url = faulty_http.serve(tmp_path)
    refused = read_one(tmp_path, {"image": f"{url}/a.png?key=secret"})
    assert_bad(refused, "URL not allowed", "--allow-urls")
    assert "secret" not in str(refused)
    assert not faulty_http.requests

    for tail in ("a.png", "a.png?key=secret", "a.png#top", "%61.png"):
        made = read_one(tmp_path, {"image": f"{url}/{tail}"}, "--allow-urls")
        assert spelt(made.turns) == [("user", A)]
    assert_bad(read_one(tmp_path, {"image": f"{url}/no.png"}, "--allow-urls"), "missing image")
    for other in (f"local://{tmp_path}/a.png", f"simplecache::file://{tmp_path}/a.png"):
        assert_bad(read_one(tmp_path, {"image": other}, "--allow-urls"), "URL not allowed")
    faulty_http.inject(503, every=1)
    with pytest.raises(StoreError):
        read_one(tmp_path, {"image": f"{url}/a.png"}, "--allow-urls")


def test_paths_in_a_bucket(tmp_path, s3, s3_server):
    write_jsonl(tmp_path / "task/x.jsonl", [{"image": p} for p in ("a.png", "../a.png", "no.png")])
    (tmp_path / "task/a.png").write_bytes(A)
    (tmp_path / "a.png").write_bytes(B)
    s3_server.put_folder(tmp_path, s3)
    found, outside, missing = read(s3)
    assert spelt(found.turns) == [("user", A)]
    assert_bad(outside, "path outside the media root")
    assert_bad(missing, "missing image")
    assert spelt(read(tmp_path, "--media-root", s3)[0].turns) == [("user", B)]


def images(results):
    return [spelt(result.turns)[0][1] for result in results]


def write_zip(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_images_in_zips(tmp_path, place, request):
    write_zip(tmp_path / "images.zip", {"00453/a.png": A})
    write_zip(tmp_path / "coco/train2017.zip", {"train2017/b.png": B})
    write_zip(tmp_path / "other.zip", {"c.png": C})
    named = ["00453/a.png", "coco/train2017/b.png", "other.zip/c.png", "c.png", "00453/no.png"]
    write_jsonl(tmp_path / "x.jsonl", [{"image": path} for path in named])
    source = tmp_path
    if place == "s3":
        source = request.getfixturevalue("s3")
        request.getfixturevalue("s3_server").put_folder(tmp_path, source)
    *found, missing = read(source)
    assert images(found) == [A, B, C, C]
    assert_bad(missing, "missing image")
    assert images(read(f"{source}/x.jsonl", "--media-root", f"{source}/other.zip")[3:4]) == [C]


def test_a_damaged_zip_is_named_and_a_linked_one_is_not_opened(tmp_path):
    path = write_zip(tmp_path / "set/images.zip", {"z.png": A})
    data = path.read_bytes()
    path.write_bytes(data[:80] + bytes(20) + data[100:])
    assert_bad(read_one(path.parent, {"image": "z.png"}), "damaged zip")
    path.write_bytes(data[:-30])
    with pytest.raises(DatasetError, match=r"images\.zip is cut"):
        read_one(path.parent, {"image": "z.png"})
    path.unlink()
    path.symlink_to(write_zip(tmp_path / "private.zip", {"z.png": A}))
    assert_bad(read_one(path.parent, {"image": "z.png"}), "missing image")


def test_a_snapshot_in_the_hub_s_cache(tmp_path):
    repository = tmp_path / "datasets--owner--name"
    snapshot = repository / "snapshots/abc123"
    write_jsonl(repository / "blobs/1", [{"image": "in/a.png"}, {"image": "in/b.png"}])
    (repository / "blobs/2").write_bytes(A)
    (tmp_path / "private.png").write_bytes(B)
    (snapshot / "in").mkdir(parents=True)
    os.symlink("../../blobs/1", snapshot / "x.jsonl")
    os.symlink("../../../blobs/2", snapshot / "in/a.png")
    os.symlink(tmp_path / "private.png", snapshot / "in/b.png")
    for source in (snapshot, snapshot / "x.jsonl"):
        found, outside = read(source)
        assert images([found]) == [A]
        assert_bad(outside, "path outside the media root")


def test_the_media_root_says_where_links_may_lead(tmp_path):
    source = write_jsonl(tmp_path / "set/x.jsonl", [{"image": "a.png"}, {"image": "b.png"}])
    (tmp_path / "pool").mkdir()
    for link, name in (("a.png", "pool/1.png"), ("b.png", "2.png")):
        (tmp_path / name).write_bytes(A)
        os.symlink(tmp_path / name, tmp_path / "set" / link)
    assert "--media-root" in read(source)[0].detail
    found, outside = read(source, "--media-root", tmp_path / "pool")
    assert images([found]) == [A]
    assert_bad(outside, "path outside the media root")


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_folder_s_images_are_frames_in_natural_order(tmp_path, place, request):
    (tmp_path / "clip").mkdir()
    for name, data in {"f10.png": C, "f2.png": B, "f1.png": A, "notes.txt": b"x"}.items():
        (tmp_path / "clip" / name).write_bytes(data)
    write_jsonl(tmp_path / "x.jsonl", [{"video": cell} for cell in ("clip", "clip/", "none/")])
    source = tmp_path
    if place == "s3":
        source = request.getfixturevalue("s3")
        request.getfixturevalue("s3_server").put_folder(tmp_path, source)
    *found, missing = read(source)
    assert images(found) == [[A, B, C]] * 2
    assert_bad(missing, "missing video")


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0\x08"])
def test_damaged_exif_does_not_spoil_a_sound_image(form, exif):
    def saved(**options):
        Image.open(io.BytesIO(picture(48, 32))).save(buffer := io.BytesIO(), form, **options)
        return decode_image(buffer.getvalue()).picture.tobytes()

    assert saved(exif=b"Exif\0\0" + exif, dpi=(72, 72)) == saved()
