"""Reading shards through a stock `webdataset` pipeline."""

from collections.abc import Mapping
from typing import Any

import msgpack

from wds_load.errors import DatasetError
from wds_load.format.record import decode_sample
from wds_load.format.sample import Sample
from wds_load.format.tar import EXTENSION


def decode(item: Mapping[str, Any] | bytes) -> Sample:
    """The sample in a webdataset item, or in a `.msg` member's bytes: `.map(wds_load.decode)`.

    Checksums are in the index, which such a pipeline does not read; only the structure is checked.
    """
    if not isinstance(item, Mapping):
        return decode_sample(item)
    name = f"sample {item.get('__key__')}"
    if EXTENSION not in item:
        raise DatasetError(f"{name} has no .{EXTENSION} member: is this a wds-build shard?")
    member = item[EXTENSION]
    if not isinstance(member, bytes):
        # webdataset's own `.decode()` stage has unpacked it already.
        member = msgpack.packb(member)
    return decode_sample(member, name)
