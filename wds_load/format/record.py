"""The fields of a stored sample, and making one from a laid-out sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.format import FORMAT_VERSION
from wds_load.format.codes import CodeSpec
from wds_load.format.sample import PART_KINDS, ROLES, Part, PlacedImage, Sample
from wds_load.format.spans import INT32, Span, Transition, pack_rows, pack_transitions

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
