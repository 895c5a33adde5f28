"""A sample to bytes and back: one msgpack map with the same keys and types in every sample.

Decoding a whole map takes longer than all the rest of loading a short sample. So the three arrays
that every batch needs are written first, with lengths of a fixed width, where a loader can slice
them out. To any other reader it is an ordinary map.
"""

import struct
from collections.abc import Mapping
from typing import Any

import msgpack

from wds_load.errors import DatasetError
from wds_load.format import FORMAT_VERSION, check_version
from wds_load.format.codes import CodeSpec
from wds_load.format.lazy import cached_property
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
_HEAD_BYTES, _LOSS_HEAD_BYTES, _CODES_HEAD_BYTES = _HEAD.size, _LOSS_HEAD.size, _CODES_HEAD.size
_EXPECTED = (_OPENING_OF_ID, *_LEADS)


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


class _StoredSample(Sample):
    """A sample whose map is decoded when something outside the first arrays is asked for."""

    _paired = False
    _stored: tuple[bytes, int, int]

    def __reduce__(self) -> tuple[object, ...]:
        return decode_lazily, (*self._stored, self._pad_id, self._code_spec)

    @cached_property
    def _record(self) -> Record:  # type: ignore[override]
        data, start, end = self._stored
        return _decode_record(memoryview(data)[start:end], f"sample {self._id}")


def decode_lazily(data: bytes, start: int, end: int, pad_id: int, code_spec: CodeSpec) -> Sample:
    """The sample in `data[start:end]`, of a dataset with that pad id and those codes.

    Fields are checked when they are read. Bytes that are no sample at all give a `ValueError`.
    """
    view = memoryview(data)
    try:
        opening, name, tokens_lead, size = _HEAD.unpack_from(data, start)
        tokens_end = start + _HEAD_BYTES + size
        loss_lead, loss_size = _LOSS_HEAD.unpack_from(data, tokens_end)
        loss_end = tokens_end + _LOSS_HEAD_BYTES + loss_size
        codes_lead, codes_size = _CODES_HEAD.unpack_from(data, loss_end)
        codes_start = loss_end + _CODES_HEAD_BYTES
        usual = (opening, tokens_lead, loss_lead, codes_lead) == _EXPECTED
    except struct.error:
        usual = False
    if not (usual and data.endswith(_NO_PAIR, codes_start + codes_size, end)):
        try:
            return Sample(_decode_record(view[start:end], "it"))
        except DatasetError as error:
            raise ValueError(error) from None
    sample = _StoredSample.__new__(_StoredSample)
    sample._stored, sample._id = (data, start, end), name.decode()
    sample._tokens = view[tokens_end - size : tokens_end]
    sample._loss = data[loss_end - loss_size : loss_end]
    sample._codes = view[codes_start : codes_start + codes_size]
    sample._pad_id, sample._code_spec = pad_id, code_spec
    return sample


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
