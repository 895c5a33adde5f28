import traceback
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.storage.conftest import DATA
from wds_load.errors import StoreError
from wds_load.storage import open_store


class Moody(MemoryFileSystem):
    protocol = "moody"
    moods = iter(())

    @classmethod
    def _strip_protocol(cls, path):
        return "/moody/" + path.partition("?")[0].rpartition("/")[2]

    def cat_file(self, path, start=None, end=None, **options):
        mood = next(self.moods, None)
        if isinstance(mood, Exception):
            raise mood
        return DATA[start:end][:mood]

    def info(self, path, **options):
        return {"type": "file", "size": len(DATA)}


fsspec.register_implementation("moody", Moody)


def test_a_drivers_passing_faults_are_retried(waits):
    busy = OSError("busy")
    busy.status = 503
    Moody.moods = iter([ConnectionResetError(), 100, TimeoutError(), busy, 7])
    assert open_store("moody://x").read_range("file", 5, 9000) == DATA[5:9000]
    assert len(waits) == 5


def test_a_drivers_error_is_shown_without_the_secrets():
    url = "moody://me:{0}word@host/x?sig={0}sign".format("secret".upper())
    Moody.moods = iter([PermissionError(f"no entry to {url}")])
    with pytest.raises(
        StoreError, match="moody://host/x/file: PermissionError: no entry"
    ) as caught:
        open_store(url).read("file")
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_chained_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/file", DATA)
    store = open_store(f"zip://in::file://{tmp_path}/a.zip")
    assert store.read_range("file", 5, 99) == DATA[5:99]
    assert [file.path for file in store.list()] == ["file"]
