"""A sample's stored record: its fields, its bytes, and making one from a laid-out sequence.

A record is one msgpack map, with the same types in every sample. Decoding a whole map
takes longer than all the rest of loading a short sample. So the arrays that every batch needs have
lengths of a fixed width, and come first or last, where `batch_arrays` slices them out. To any
other reader it is an ordinary map.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgpack
import msgspec
import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import RECORD_VERSION
from wds_load.format.manifest import CodeSpec, check_version
from wds_load.format.sample import (
    OWN_TO_EACH_SIDE,
    PART_KINDS,
    ROLES,
    Part,
    PlacedImage,
    Record,
    Sample,
)
from wds_load.format.spans import INT32, Span, Transition, pack_rows, pack_transitions
from wds_load.format.tables import HASH_BYTES, stored_version

MAX_SAMPLE_BYTES = (1 << 31) - 1
#: The fields with a hash for each image of `Sample.sequences`. A record omits one that is empty.
IMAGE_HASH_KEYS = ("image_hashes", "code_keys")

_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class StoredSequence(msgspec.Struct, kw_only=True, gc=False):
    """The fields of one token sequence. `docs/reference/format.md` says what each holds.

    A field with a default may be absent from a record. A new field gets one, and needs no new
    version as long as a reader that passes over it still gets the right tokens and masks.
    """

    input_ids: bytes
    loss_spans: bytes
    images: bytes
    image_spans: bytes = b""
    codes: bytes
    pixels: list[bytes]
    parts: bytes
    texts: list[str]
    transitions: bytes
    details: str = ""
    cut: _Count


class StoredRecord(StoredSequence, kw_only=True):
    """All fields of a record. Their order here decides their order in a shard."""

    version: _Count
    id: str
    task: str
    split: str
    kind: str
    file: str
    row: _Count
    pid: str
    row_id: str
    row_hash: bytes
    group: bytes
    split_score: float
    cap: _Count
    caption_tokens: _Count
    pad_id: _Count
    code_type: str
    code_shape: list[_Count]
    prefix_length: _Count
    columns: bytes = b""
    image_hashes: bytes = b""
    code_keys: bytes = b""
    #: For a preference pair, what follows the prefix on its rejected side.
    rejected: list[StoredSequence]


#: What stands before each sliced array's four bytes of length: its key, and msgpack's `bin 32`.
ARRAY_PREFIXES = {key: msgpack.packb(key) + b"\xc6" for key in ("input_ids", "loss_spans", "codes")}

_SEQUENCE_KEYS = StoredSequence.__struct_fields__
_FIRST_KEYS = ("version", "id", "input_ids", "loss_spans", "rejected")
_MIDDLE_KEYS = (
    *(key for key in StoredRecord.__struct_fields__ if key not in _FIRST_KEYS + _SEQUENCE_KEYS),
    *(key for key in _SEQUENCE_KEYS if key not in (*_FIRST_KEYS, "codes")),
)
_KEYS = (*_FIRST_KEYS, *_MIDDLE_KEYS, "codes")
_PACKED_KEYS = {key: msgpack.packb(key) for key in _KEYS}
_DECODER = msgspec.msgpack.Decoder(StoredRecord)


def encode_sample(sample: Sample) -> bytes:
    record: Record = {**sample.record, "version": RECORD_VERSION}
    packer = msgpack.Packer()
    keys = [key for key in _KEYS if key not in IMAGE_HASH_KEYS or record[key]]
    pieces = [packer.pack_map_header(len(keys))]
    for key in keys:
        if key in ARRAY_PREFIXES:
            pieces += (ARRAY_PREFIXES[key], len(record[key]).to_bytes(4, "big"), record[key])
        else:
            pieces += (_PACKED_KEYS[key], packer.pack(record[key]))
    return b"".join(pieces)


def decode_sample(data: bytes | memoryview, name: str = "a sample") -> Sample:
    """Decode bytes of any origin, and check all of them now. Errors call the sample `name`."""
    sample = Sample(decode_record(data, name))
    sample.check()
    return sample


def decode_record(data: bytes | memoryview, name: str) -> Record:
    """Decode a record: check the types, fill in optional keys and pass over unknown ones.

    A `Sample` checks each of the record's tables when that is first read.
    """
    try:
        record = msgspec.structs.asdict(_DECODER.decode(data))
    except msgspec.ValidationError as error:
        # A later version's record may have other types, and is not damaged.
        check_version(stored_version(data), RECORD_VERSION, name)
        raise DatasetError(f"{name} is damaged: {error}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DatasetError(f"{name} is not a msgpack map: {error!r}") from None
    check_version(record["version"], RECORD_VERSION, name)
    record["rejected"] = [msgspec.structs.asdict(tail) for tail in record["rejected"]]
    return record


@dataclass(frozen=True)
class Origin:
    """Which row a sample came from, and where it belongs. These are fields of its record."""

    sample_id: str
    task: str = "default"
    split: str = "train"
    file: str = ""
    row: int = 0
    pid: str = ""
    row_id: str = ""
    row_hash: bytes = bytes(16)
    group: bytes = bytes(32)
    split_score: float = 0.0


@dataclass(frozen=True)
class TokenSequence:
    """A laid-out token sequence and where everything is in it: all of a sample but its codes.

    The last two fields serve the build and are not stored.
    """

    input_ids: NDArray[np.int32]
    prefix_length: int
    loss_spans: tuple[Span, ...]
    images: tuple[PlacedImage, ...] = ()
    parts: tuple[Part, ...] = ()
    transitions: tuple[Transition, ...] = ()
    cut: int = 0
    #: What `parts` cannot say of the turns, as `layout/details.py` defines it.
    details: Mapping[str, Any] = field(default_factory=dict)
    #: Each image with its markers. Truncation keeps or drops such a span whole.
    image_extents: tuple[Span, ...] = ()
    #: What a model's own template left out, once for each case, as `TemplateWarning`s.
    warnings: tuple[str, ...] = ()


def make_sample(
    origin: Origin,
    sequence: TokenSequence,
    *,
    pad_id: int,
    code_spec: CodeSpec,
    codes: bytes = b"",
    pixels: Sequence[bytes] = (),
    kind: str = "trajectory",
    cap: int | None = None,
    caption_tokens: int = 0,
    columns: Mapping[str, Any] | None = None,
) -> Sample:
    record = dict(vars(origin))
    record["id"] = record.pop("sample_id")
    record |= {
        "version": RECORD_VERSION,
        "kind": kind,
        "cap": cap or 0,
        "caption_tokens": caption_tokens,
        "pad_id": pad_id,
        "code_type": code_spec.type,
        "code_shape": list(code_spec.shape),
        "columns": msgpack.packb(columns) if columns else b"",
        "codes": codes,
        "pixels": list(pixels),
        "rejected": [],
        **dict.fromkeys(IMAGE_HASH_KEYS, b""),
    }
    return Sample(record | _fields_of(sequence))


def with_sequence(sample: Sample, sequence: TokenSequence) -> Sample:
    """A copy of a sample with other tokens: those of a chat made from its images or its text."""
    as_chat = {"kind": "trajectory", "caption_tokens": 0}
    return Sample(sample.record | _fields_of(sequence) | as_chat)


def _fields_of(sequence: TokenSequence) -> Record:
    images = [
        (i.span.start, i.generated, i.grid.rows, i.grid.cols, i.grid.merge, i.grid.patch)
        for i in sequence.images
    ]
    image_spans = [
        (number, span.start, span.end)
        for number, image in enumerate(sequence.images)
        if image.runs or image.positions != image.grid.positions
        for span in image.spans
    ]
    parts = [
        (p.turn, ROLES.index(p.role), PART_KINDS.index(p.kind), p.span.start, p.span.end)
        for p in sequence.parts
    ]
    return {
        "prefix_length": sequence.prefix_length,
        "input_ids": sequence.input_ids.astype(INT32, copy=False).tobytes(),
        "loss_spans": pack_rows([(span.start, span.end) for span in sequence.loss_spans]),
        "images": pack_rows(images),
        "image_spans": pack_rows(image_spans),
        "parts": pack_rows(parts),
        "texts": [part.text for part in sequence.parts],
        "transitions": pack_transitions(sequence.transitions),
        "details": json.dumps(sequence.details, ensure_ascii=False) if sequence.details else "",
        "cut": sequence.cut,
    }


def make_pair(chosen: Sample, rejected: Sample) -> Sample:
    """A preference pair, which stores its prefix once. A `ValueError` if the prefixes differ."""
    shared = chosen.prefix().record
    whole = rejected.record
    continued = [key for key in _SEQUENCE_KEYS if key not in OWN_TO_EACH_SIDE]
    if any(whole[key][: len(shared[key])] != shared[key] for key in continued):
        raise ValueError("the two sides of the pair have different prefixes")
    tail = {key: whole[key] for key in _SEQUENCE_KEYS}
    tail |= {key: whole[key][len(shared[key]) :] for key in continued}
    return Sample(chosen.record | {"kind": "pair", "rejected": [tail]})


def hashes_of(sample: Sample, key: str) -> list[bytes]:
    """One of `IMAGE_HASH_KEYS`, for each image of `sample.sequences`. Empty where not known."""
    count = sum(len(sequence.images) for sequence in sample.sequences)
    stored = sample.record[key]
    hashes = (stored[HASH_BYTES * number : HASH_BYTES * (number + 1)] for number in range(count))
    return [each if any(each) else b"" for each in hashes]


def with_hashes(sample: Sample, **hashes: Sequence[bytes]) -> Sample:
    """The sample with those of `IMAGE_HASH_KEYS`, each given as `hashes_of` returns it."""
    stored = {
        key: b"".join(each or bytes(HASH_BYTES) for each in values) if any(values) else b""
        for key, values in hashes.items()
    }
    return Sample(sample.record | stored)


def origin_of(sample: Sample) -> Origin:
    record = sample.record
    names = [name for name in Origin.__dataclass_fields__ if name != "sample_id"]
    return Origin(record["id"], **{name: record[name] for name in names})
