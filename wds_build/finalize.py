"""From shards to a dataset: the gathered tables, the tokenizer, and `dataset.json` last."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from wds_build.model import Model
from wds_load.dataset_files import read_sidecar
from wds_load.errors import DatasetError
from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, encode_table, join_tables
from wds_load.format.manifest import MANIFEST_NAME, FileRef, Manifest, Shard, SourceFile
from wds_load.format.typed_json import dump_json
from wds_load.layout.settings import LayoutSettings
from wds_load.storage import Store


def finalize(
    store: Store,
    shards: Sequence[Shard],
    model: Model,
    layout: LayoutSettings,
    settings: dict[str, Any],
    sources: Sequence[SourceFile] = (),
) -> Manifest:
    if not shards:
        raise DatasetError("no row became a sample, so there is no dataset")
    shards = sorted(shards, key=lambda shard: (shard.task, shard.split))
    sidecars = [read_sidecar(store, shard) for shard in shards]
    gathered = []
    for name, columns in (("counts", COUNT_COLUMNS), ("keys", KEY_COLUMNS)):
        data = encode_table(join_tables(sidecars, columns))
        gathered.append(FileRef.of(f"index/{name}-{{hash}}.table", data))
        store.write(gathered[-1].path, data)
    tokenizer = model.tokenizer_info()
    store.write(tokenizer.file.path, model.vocabulary.definition.encode())
    manifest = Manifest(
        model=model.name,
        fingerprint=hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        tokenizer=tokenizer,
        vision=model.vision.info(),
        layout=dataclasses.asdict(layout),
        settings=settings,
        shards=tuple(shards),
        counts=gathered[0],
        keys=gathered[1],
        sources=tuple(sources),
    )
    store.swap(MANIFEST_NAME, dump_json(manifest), None)
    return manifest
