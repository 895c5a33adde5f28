"""A sample to bytes and back: one msgpack map with the same keys and types in every sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import FORMAT_VERSION, check_version
from wds_load.format.codes import CodeSpec
from wds_load.format.sample import (
    IMAGE_COLUMNS,
    PART_COLUMNS,
    PART_KINDS,
    ROLES,
    SAMPLE_KINDS,
    Part,
    PlacedImage,
    Record,
    Sample,
)
from wds_load.format.spans import (
    DIRECTIONS,
    INT32,
    Span,
    Transition,
    pack_rows,
    pack_transitions,
)

MAX_SAMPLE_BYTES = (1 << 31) - 1

# A list gives the type of its items. A pair's `rejected` holds one more map of these fields,
# with only what follows the prefix.
SEQUENCE_FIELDS: dict[str, Any] = {
    "input_ids": bytes,
    "loss_spans": bytes,
    "images": bytes,
    "codes": bytes,
    "pixels": [bytes],
    "parts": bytes,
    "texts": [str],
    "transitions": bytes,
    "cut": int,
}
FIELDS: dict[str, Any] = {
    "version": int,
    "id": str,
    "task": str,
    "split": str,
    "kind": str,
    "file": str,
    "row": int,
    "pid": str,
    "row_id": str,
    "row_hash": bytes,
    "group": bytes,
    "split_score": float,
    "cap": int,
    "caption_tokens": int,
    "pad_id": int,
    "code_type": str,
    "code_shape": [int],
    "prefix_length": int,
    **SEQUENCE_FIELDS,
    "rejected": [SEQUENCE_FIELDS],
}


@dataclass(frozen=True)
class Origin:
    """Which row a sample came from, and where it belongs."""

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
class Laid:
    """A token sequence and where everything is in it; all of a sample but its images' content."""

    input_ids: NDArray[np.int32]
    prefix_length: int
    loss_spans: tuple[Span, ...]
    images: tuple[PlacedImage, ...] = ()
    parts: tuple[Part, ...] = ()
    transitions: tuple[Transition, ...] = ()
    cut: int = 0


def make_sample(
    origin: Origin,
    laid: Laid,
    *,
    pad_id: int,
    code_spec: CodeSpec,
    codes: bytes = b"",
    pixels: Sequence[bytes] = (),
    kind: str = "trajectory",
    cap: int | None = None,
    caption_tokens: int = 0,
) -> Sample:
    images = [
        (i.span.start, i.generated, i.grid.rows, i.grid.cols, i.grid.merge, i.grid.patch)
        for i in laid.images
    ]
    parts = [
        (p.turn, ROLES.index(p.role), PART_KINDS.index(p.kind), p.span.start, p.span.end)
        for p in laid.parts
    ]
    return Sample(
        {
            "version": FORMAT_VERSION,
            "id": origin.sample_id,
            "task": origin.task,
            "split": origin.split,
            "kind": kind,
            "file": origin.file,
            "row": origin.row,
            "pid": origin.pid,
            "row_id": origin.row_id,
            "row_hash": origin.row_hash,
            "group": origin.group,
            "split_score": origin.split_score,
            "cap": cap or 0,
            "caption_tokens": caption_tokens,
            "pad_id": pad_id,
            "code_type": code_spec.type,
            "code_shape": list(code_spec.shape),
            "prefix_length": laid.prefix_length,
            "input_ids": laid.input_ids.astype(INT32).tobytes(),
            "loss_spans": pack_rows([(span.start, span.end) for span in laid.loss_spans]),
            "images": pack_rows(images),
            "codes": codes,
            "pixels": list(pixels),
            "parts": pack_rows(parts),
            "texts": [part.text for part in laid.parts],
            "transitions": pack_transitions(laid.transitions),
            "cut": laid.cut,
            "rejected": [],
        }
    )


def make_pair(chosen: Sample, rejected: Sample) -> Sample:
    """One sample from two that share their prefix, which is stored once."""
    shared, whole = chosen.prompt()._record, rejected._record
    tail = {k: whole[k] if k == "cut" else whole[k][len(shared[k]) :] for k in SEQUENCE_FIELDS}
    return Sample(chosen._record | {"kind": "pair", "rejected": [tail]})


def origin_of(sample: Sample) -> Origin:
    record = sample._record
    names = [name for name in Origin.__dataclass_fields__ if name != "sample_id"]
    return Origin(record["id"], **{name: record[name] for name in names})


def encode_sample(sample: Sample) -> bytes:
    data: bytes = msgpack.packb(sample._record)
    return data


def decode_trusted(data: bytes | memoryview) -> Sample:
    """Decode bytes whose checksum has matched, with none of `decode_sample`'s checks."""
    return Sample(msgpack.unpackb(data))


def decode_sample(data: bytes | memoryview, name: str = "a sample") -> Sample:
    """Decode bytes of any origin. Every attribute of the result can then be read safely."""
    try:
        # No list of a real sample comes near this, and an empty map costs 60 times its one byte.
        record = msgpack.unpackb(data, max_array_len=1 << 20, max_map_len=64)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise DatasetError(f"{name} is not a msgpack map: {error!r}") from None
    check_version(record.get("version") if isinstance(record, dict) else None, name)
    sample = Sample(record)
    try:
        _check_types(record, FIELDS, "the map")
        _check_ranges(record)
        if sample.rejected is not None:
            _check_ranges(sample.rejected._record)
    except ValueError as error:
        raise DatasetError(f"{name} is damaged: {error}") from None
    return sample


def _check_types(value: object, expected: Any, name: str) -> None:
    if isinstance(expected, Mapping):
        if not isinstance(value, dict) or value.keys() != expected.keys():
            raise ValueError(f"{name} does not have the keys of a sample")
        for key, inner in expected.items():
            _check_types(value[key], inner, key)
    elif isinstance(expected, list) and isinstance(value, list):
        for item in value:
            _check_types(item, expected[0], name)
    elif type(value) is not expected:
        raise ValueError(f"{name} has a value of type {type(value).__name__}")
    elif isinstance(value, int) and not 0 <= value < 1 << 63:
        raise ValueError(f"{name} is out of range")


def _check_ranges(record: Record) -> None:
    def table(key: str, width: int) -> NDArray[np.int64]:
        if len(record[key]) % (width * INT32.itemsize):
            raise ValueError(f"{key} is not whole rows of {width} integers")
        rows = np.frombuffer(record[key], INT32).reshape(-1, width).astype(np.int64)
        if (rows < 0).any():
            raise ValueError(f"{key} holds a negative number")
        return rows

    def inside(starts: NDArray[np.int64], ends: NDArray[np.int64], limit: Any) -> bool:
        return bool(((starts <= ends) & (ends <= limit)).all())

    length = len(table("input_ids", 1))
    loss, events = table("loss_spans", 2), table("transitions", 5)
    images, parts = table("images", IMAGE_COLUMNS), table("parts", PART_COLUMNS)
    sizes = images[:, 2] * images[:, 3]
    ends, positions = images[:, 0] + sizes, int(sizes.sum())
    spec = CodeSpec(record["code_type"], tuple(record["code_shape"]))
    holds = {
        "kind": record["kind"] in SAMPLE_KINDS and len(record["rejected"]) <= 1,
        "prefix_length": record["prefix_length"] <= length,
        "loss_spans": inside(loss[:, 0], loss[:, 1], np.append(loss[1:, 0], length)),
        "images": inside(images[:, 0], ends, np.append(images[1:, 0], length))
        and (images[:, 2:] > 0).all()
        and (images[:, 4:] <= 1024).all(),
        "codes": len(record["codes"]) == positions * spec.position_bytes,
        "pixels": len(record["pixels"]) in (0, len(images)),
        "parts": inside(parts[:, 3], parts[:, 4], length)
        and (parts[:, 1:3] < (len(ROLES), len(PART_KINDS))).all()
        and np.isin(parts[:, 2], [PART_KINDS.index(k) for k in ("image", "frame")]).sum()
        == len(images),
        "texts": len(record["texts"]) == len(parts),
        "transitions": (events[:, 1:3] < (len(DIRECTIONS), 3)).all()
        and inside(events[:, 3], events[:, 4], np.where(events[:, 2] == 2, positions, length)),
    }
    for key, sound in holds.items():
        if not sound:
            raise ValueError(f"{key} does not agree with its {length} tokens and its images")
