"""What OUT already holds: a finished dataset's manifest, or an unfinished build's recipe."""

from contextlib import suppress
from dataclasses import dataclass

from wds_build.model.model import Earlier
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    FileRef,
    Manifest,
)
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import decode_manifest
from wds_load.storage import Store


@dataclass(frozen=True)
class Base:
    """`dataset.json` as it was read. Both fields are `None` where there was none."""

    data: bytes | None
    manifest: Manifest | None

    @classmethod
    def read(cls, store: Store) -> "Base":
        try:
            data = store.read(MANIFEST_NAME, MAX_MANIFEST_BYTES)
        except MissingFileError:
            return cls(None, None)
        try:
            return cls(data, decode_manifest(store, data))
        except DatasetError as error:
            raise DatasetError(f"{store.url} is not empty, and {error}") from None

    def is_replaced(self, store: Store) -> bool:
        """Whether another worker has written a manifest since. One with more sources is longer."""
        try:
            return store.size(MANIFEST_NAME) != len(self.data or b"")
        except MissingFileError:
            return False


def read_earlier(out: Store) -> Earlier | None:
    """The recipe and tokenizer of the build in OUT, which a run that continues it must keep."""
    # In this order: a plan is removed only after the manifest is written.
    plan = read_plan(out, 0)
    if (recipe := Base.read(out).manifest or plan) is None:
        return None
    return Earlier(recipe, stored_tokenizer(out, recipe.tokenizer.file))


def stored_tokenizer(out: Store, file: FileRef) -> str | None:
    """The text of OUT's `tokenizer.json`, or `None` if it is missing or damaged."""
    with suppress(MissingFileError):
        if FileRef.of(file.path, data := out.read(file.path)) == file:
            return data.decode()
    return None
