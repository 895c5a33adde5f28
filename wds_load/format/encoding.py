"""A sample to bytes and back: one msgpack map with the same keys and types in every sample.

Decoding a whole map takes longer than all the rest of loading a short sample. So the arrays that
every batch needs have lengths of a fixed width, and come first or last, where `bundle` slices them
out. To any other reader it is an ordinary map.
"""

from collections.abc import Mapping
from typing import Any

import msgpack

from wds_load.errors import DatasetError
from wds_load.format import check_version
from wds_load.format.record import FIELDS
from wds_load.format.sample import Record, Sample

MAX_SAMPLE_BYTES = (1 << 31) - 1
# Above the parts that a row may have. A list is allocated before its items are read.
MAX_LIST_ITEMS = 1 << 17

#: What stands before each of those arrays' four bytes of length: its key, and msgpack's `bin 32`.
LEADS = {key: msgpack.packb(key) + b"\xc6" for key in ("input_ids", "loss_spans", "codes")}
_FIRST_KEYS = ("version", "id", "input_ids", "loss_spans", "rejected")
_KEYS = (*_FIRST_KEYS, *(key for key in FIELDS if key not in (*_FIRST_KEYS, "codes")), "codes")


def encode_sample(sample: Sample) -> bytes:
    record, packer = sample._record, msgpack.Packer()
    pieces = [packer.pack_map_header(len(_KEYS))]
    for key in _KEYS:
        if key in LEADS:
            pieces += (LEADS[key], len(record[key]).to_bytes(4, "big"), record[key])
        else:
            pieces += (packer.pack(key), packer.pack(record[key]))
    return b"".join(pieces)


def decode_sample(data: bytes | memoryview, name: str = "a sample") -> Sample:
    """Decode bytes of any origin, and check all of them now."""
    sample = Sample(decode_record(data, name))
    sample.check()
    return sample


def decode_record(data: bytes | memoryview, name: str) -> Record:
    """Only the types are checked. A `Sample` checks each table when it is read."""
    try:
        record: Record = msgpack.unpackb(data, max_array_len=min(len(data), MAX_LIST_ITEMS))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise DatasetError(f"{name} is not a msgpack map: {error!r}") from None
    check_version(record.get("version") if isinstance(record, dict) else None, name)
    try:
        _check_types(record, FIELDS, "the map")
    except ValueError as error:
        raise DatasetError(f"{name} is damaged: {error}") from None
    return record


def _check_types(record: object, fields: Mapping[str, Any], name: str) -> None:
    if type(record) is not dict or record.keys() != fields.keys():
        raise ValueError(f"{name} does not have the keys of a sample")
    for key, value in record.items():
        expected = fields[key]
        if type(value) is expected:
            if expected is int and not 0 <= value < 1 << 63:
                raise ValueError(f"{key} is out of range")
        elif type(expected) is not list or type(value) is not list:
            raise ValueError(f"{key} has a value of type {type(value).__name__}")
        else:
            for item in value:
                if type(expected[0]) is dict:
                    _check_types(item, expected[0], key)
                elif type(item) is not expected[0]:
                    raise ValueError(f"{key} has an item of type {type(item).__name__}")
