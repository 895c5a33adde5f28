"""A sample to bytes and back: one msgpack map with the same keys and types in every sample.

Decoding a whole map takes longer than all the rest of loading a short sample. So the arrays that
every batch needs have lengths of a fixed width, and come first or last, where `bundle` slices them
out. To any other reader it is an ordinary map.
"""

from types import GenericAlias
from typing import Annotated, Any

import msgpack
import msgspec

from wds_load.errors import DatasetError
from wds_load.format import RECORD_VERSION, check_version
from wds_load.format.record import FIELDS, OPTIONAL
from wds_load.format.sample import Record, Sample

MAX_SAMPLE_BYTES = (1 << 31) - 1

#: What stands before each of those arrays' four bytes of length: its key, and msgpack's `bin 32`.
LEADS = {key: msgpack.packb(key) + b"\xc6" for key in ("input_ids", "loss_spans", "codes")}
_FIRST_KEYS = ("version", "id", "input_ids", "loss_spans", "rejected")
_KEYS = (*_FIRST_KEYS, *(key for key in FIELDS if key not in (*_FIRST_KEYS, "codes")), "codes")


def encode_sample(sample: Sample) -> bytes:
    record: Record = {**sample.record, "version": RECORD_VERSION}
    packer = msgpack.Packer()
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
    """Check the types, fill in optional keys and pass over unknown ones.

    A `Sample` checks each of the record's tables when that is first read.
    """
    try:
        record = msgspec.structs.asdict(_RECORD.decode(data))
    except msgspec.ValidationError as error:
        check_version(_version_of(data), RECORD_VERSION, name)
        raise DatasetError(f"{name} is damaged: {error}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DatasetError(f"{name} is not a msgpack map: {error!r}") from None
    check_version(record["version"], RECORD_VERSION, name)
    record["rejected"] = [msgspec.structs.asdict(tail) for tail in record["rejected"]]
    return record


def _version_of(data: bytes | memoryview) -> object:
    try:
        return _VERSION.decode(data).version
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def _typed(kind: Any) -> Any:
    """An entry of `FIELDS` as the type that msgspec checks."""
    if isinstance(kind, dict):
        fields: list[Any] = [
            (key, _typed(value), *([OPTIONAL[key]] if key in OPTIONAL else []))
            for key, value in kind.items()
        ]
        return msgspec.defstruct("Record", fields, kw_only=True, gc=False)
    if isinstance(kind, list):
        return GenericAlias(list, _typed(kind[0]))
    return Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] if kind is int else kind


_RECORD: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(_typed(FIELDS))
_VERSION: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(_typed({"version": int}))
