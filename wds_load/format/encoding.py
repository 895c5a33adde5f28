"""A sample to bytes and back: one msgpack map with the same keys and types in every sample.

Decoding a whole map takes longer than all the rest of loading a short sample. So the three arrays
that every batch needs are written first, with lengths of a fixed width, where a loader can slice
them out. To any other reader it is an ordinary map.
"""

import struct
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgpack

from wds_load.errors import DatasetError
from wds_load.format import FORMAT_VERSION, check_version
from wds_load.format.codes import CodeSpec
from wds_load.format.record import FIELDS
from wds_load.format.sample import Record, Sample

MAX_SAMPLE_BYTES = (1 << 31) - 1
# Above the parts that a row may have. A list is allocated before its items are read.
MAX_LIST_ITEMS = 1 << 17

_BIN32 = b"\xc6"
_TOKENS, _LOSS, _CODES = _LEADS = [
    msgpack.packb(key) + _BIN32 for key in ("input_ids", "loss_spans", "codes")
]
_FIRST_KEYS = ("version", "id", "input_ids", "loss_spans", "codes")
_MAP = msgpack.Packer().pack_map_header(len(FIELDS))
_OPENING = _MAP + b"".join(map(msgpack.packb, ("version", FORMAT_VERSION, "id")))
_OPENING_OF_ID = _OPENING + msgpack.packb("0" * 24)[:1]
_NO_PAIR = msgpack.packb("rejected") + msgpack.packb([])
_HEAD = struct.Struct(f">{len(_OPENING_OF_ID)}s24s{len(_TOKENS)}sI")
_LOSS_HEAD, _CODES_HEAD = (struct.Struct(f">{len(lead)}sI") for lead in (_LOSS, _CODES))


def encode_sample(sample: Sample) -> bytes:
    record, pack = sample._record, msgpack.Packer().pack
    pieces = [_MAP, *map(pack, ("version", record["version"], "id", record["id"]))]
    for lead, key in zip(_LEADS, _FIRST_KEYS[2:], strict=True):
        pieces += (lead, len(record[key]).to_bytes(4, "big"), record[key])
    pieces += [pack(item) for k in FIELDS if k not in _FIRST_KEYS for item in (k, record[k])]
    return b"".join(pieces)


def decode_sample(data: bytes | memoryview, name: str = "a sample") -> Sample:
    """Decode bytes of any origin, and check all of them now."""
    sample = Sample(_decode_record(data, name))
    for sequence in [sample] if sample.rejected is None else [sample, sample.rejected]:
        sequence.check()
    return sample


class StoredSample(Sample):
    """A sample whose map is decoded when something outside the first arrays is asked for."""

    def __init__(self, data: bytes, pad_id: int, code_spec: CodeSpec) -> None:
        """Raises `ValueError` or `struct.error` if the bytes are not laid out as ours are."""
        opening, name, tokens_lead, size = _HEAD.unpack_from(data)
        view, end = memoryview(data), _HEAD.size + size
        self._tokens = view[_HEAD.size : end]
        loss_lead, size = _LOSS_HEAD.unpack_from(data, end)
        start = end + _LOSS_HEAD.size
        self._loss = view[start : start + size]
        start += size
        codes_lead, size = _CODES_HEAD.unpack_from(data, start)
        start += _CODES_HEAD.size
        self._codes = view[start : start + size]
        if (opening, tokens_lead, loss_lead, codes_lead) != _EXPECTED or start + size > len(data):
            raise ValueError("the sample's first keys are not the usual ones")
        self._data, self._id, self._paired = data, name.decode(), False
        self._pad_id, self._code_spec = pad_id, code_spec

    def __reduce__(self) -> tuple[object, ...]:
        return StoredSample, (self._data, self._pad_id, self._code_spec)

    @cached_property
    def _record(self) -> Record:  # type: ignore[override]
        return _decode_record(self._data, f"sample {self._id}")


_EXPECTED = (_OPENING_OF_ID, *_LEADS)


def decode_lazily(data: bytes, pad_id: int, code_spec: CodeSpec, name: str = "a sample") -> Sample:
    """A sample of a dataset with that pad id and those codes. Fields are checked when read."""
    if data.endswith(_NO_PAIR):
        try:
            return StoredSample(data, pad_id, code_spec)
        except (ValueError, struct.error):
            pass
    return Sample(_decode_record(data, name))


def _decode_record(data: bytes | memoryview, name: str) -> Record:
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
