"""The fields of a stored sample, and making one from a laid-out sequence."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from wds_load.format import RECORD_VERSION
from wds_load.format.codes import CodeSpec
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

# A list gives the type of its items. A pair's `rejected` holds one more map of these fields,
# with only what follows the prefix.
SEQUENCE_FIELDS: dict[str, Any] = {
    "input_ids": bytes,
    "loss_spans": bytes,
    "images": bytes,
    "image_spans": bytes,
    "codes": bytes,
    "pixels": [bytes],
    "parts": bytes,
    "texts": [str],
    "transitions": bytes,
    "details": str,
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
    "columns": bytes,
    **SEQUENCE_FIELDS,
    "rejected": [SEQUENCE_FIELDS],
}
#: What a record that lacks one of these keys means. A new key goes here, and needs no new version
#: as long as a reader that passes over it still gets the right tokens and masks.
OPTIONAL: dict[str, Any] = {"image_spans": b"", "details": "", "columns": b""}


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
    #: What a model's own template left out or has no form for, once for each case: `thought`,
    #: `think tags`, `system prompt`, `text beside a call`, `list of tools` or `end token`.
    doubts: tuple[str, ...] = ()


def make_sample(
    origin: Origin,
    laid: TokenSequence,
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
    return Sample(
        {
            "version": RECORD_VERSION,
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
            "columns": msgpack.packb(columns) if columns else b"",
            "codes": codes,
            "pixels": list(pixels),
            "rejected": [],
            **_fields_of(laid),
        }
    )


def with_sequence(sample: Sample, laid: TokenSequence) -> Sample:
    """A chat that was laid out from a sample's images or text, with all else of that sample."""
    return Sample(sample.record | _fields_of(laid) | {"kind": "trajectory", "caption_tokens": 0})


def _fields_of(laid: TokenSequence) -> Record:
    images = [
        (i.span.start, i.generated, i.grid.rows, i.grid.cols, i.grid.merge, i.grid.patch)
        for i in laid.images
    ]
    image_spans = [
        (number, span.start, span.end)
        for number, image in enumerate(laid.images)
        if image.runs or image.positions != image.grid.positions
        for span in image.spans
    ]
    parts = [
        (p.turn, ROLES.index(p.role), PART_KINDS.index(p.kind), p.span.start, p.span.end)
        for p in laid.parts
    ]
    return {
        "prefix_length": laid.prefix_length,
        "input_ids": laid.input_ids.astype(INT32, copy=False).tobytes(),
        "loss_spans": pack_rows([(span.start, span.end) for span in laid.loss_spans]),
        "images": pack_rows(images),
        "image_spans": pack_rows(image_spans),
        "parts": pack_rows(parts),
        "texts": [part.text for part in laid.parts],
        "transitions": pack_transitions(laid.transitions),
        "details": json.dumps(laid.details, ensure_ascii=False) if laid.details else "",
        "cut": laid.cut,
    }


def make_pair(chosen: Sample, rejected: Sample) -> Sample:
    """One sample from two whose prefix, stored once, is equal. A `ValueError` if it is not."""
    shared, whole = chosen.prompt().record, rejected.record
    continued = [key for key in SEQUENCE_FIELDS if key not in OWN_TO_EACH_SIDE]
    if any(whole[key][: len(shared[key])] != shared[key] for key in continued):
        raise ValueError("the two sides of the pair have different prefixes")
    tail = {key: whole[key] for key in SEQUENCE_FIELDS}
    tail |= {key: whole[key][len(shared[key]) :] for key in continued}
    return Sample(chosen.record | {"kind": "pair", "rejected": [tail]})


def origin_of(sample: Sample) -> Origin:
    record = sample.record
    names = [name for name in Origin.__dataclass_fields__ if name != "sample_id"]
    return Origin(record["id"], **{name: record[name] for name in names})
