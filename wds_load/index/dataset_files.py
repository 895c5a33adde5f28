"""Reading a dataset's small files from its store, each checked against `dataset.json`."""

import hashlib
from collections.abc import Sequence

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.index import SIDECAR_COLUMNS, Table, decode_table
from wds_load.format.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, FileRef, Manifest, Shard
from wds_load.format.typed_json import decode_versioned
from wds_load.layout.vocabulary import Vocabulary
from wds_load.storage import Store


def read_manifest(store: Store) -> Manifest:
    try:
        data = store.read(MANIFEST_NAME, MAX_MANIFEST_BYTES)
    except MissingFileError:
        raise MissingFileError(
            f"{store.url} has no {MANIFEST_NAME}, so it is not a dataset, or is unfinished: "
            "check the path, or run its build or upload again"
        ) from None
    return decode_versioned(Manifest, data, store.describe(MANIFEST_NAME))


def read_file(store: Store, file: FileRef) -> bytes:
    data = store.read(file.path, file.size)
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise DatasetError(
            f"{store.describe(file.path)} is damaged: it does not match its checksum in "
            f"{MANIFEST_NAME}. Copy it again from a sound dataset."
        )
    return data


def read_table(store: Store, file: FileRef, columns: Sequence[str], samples: int) -> Table:
    name = store.describe(file.path)
    table = decode_table(read_file(store, file), columns, name)
    if len(table) != samples:
        raise DatasetError(f"{name} lists {len(table)} samples, and {MANIFEST_NAME} {samples}")
    return table


def read_sidecar(store: Store, shard: Shard) -> Table:
    return read_table(store, shard.index, SIDECAR_COLUMNS, shard.samples)


def read_vocabulary(store: Store, manifest: Manifest) -> Vocabulary:
    info = manifest.tokenizer
    definition = read_file(store, info.file).decode(errors="replace")
    return Vocabulary(definition, pad_id=info.pad_id, eos_id=info.eos_id)
