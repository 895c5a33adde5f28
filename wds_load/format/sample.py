"""A sample: a read-only view of one stored record.

The record is the msgpack map itself. Arrays and spans stay bytes until they are asked for, so a
training step pays only for the fields that it reads.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.format.codes import CodeSpec
from wds_load.format.spans import (
    INT32,
    Span,
    Transition,
    span_mask,
    unpack_rows,
    unpack_transitions,
)

IGNORE_INDEX = -100
# Tables store places in these tuples, so names may be appended and never moved.
SAMPLE_KINDS = ("trajectory", "pair", "text", "caption", "edit", "video")
ROLES = ("system", "user", "assistant", "none")
PART_KINDS = ("text", "thought", "answer", "image", "frame", "caption")
IMAGE_COLUMNS = 6
PART_COLUMNS = 5

Record = dict[str, Any]


@dataclass(frozen=True)
class Grid:
    """An image's size: `rows` x `cols` positions, each `merge` x `merge` patches of `patch` px."""

    rows: int
    cols: int
    merge: int = 2
    patch: int = 16

    @property
    def positions(self) -> int:
        return self.rows * self.cols

    @property
    def thw(self) -> tuple[int, int, int]:
        return 1, self.rows * self.merge, self.cols * self.merge

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.cols * self.merge * self.patch, self.rows * self.merge * self.patch


@dataclass(frozen=True)
class PlacedImage:
    """An image's payload in `input_ids`, and its rows of `visual_codes`."""

    grid: Grid
    span: Span
    code_span: Span
    generated: bool


@dataclass(frozen=True)
class Part:
    """A text or an image of the source row. A caption that was not laid out has an empty span."""

    turn: int
    role: str
    kind: str
    span: Span
    text: str = ""


class Sample:
    """One training sequence with its images. For a preference pair, the chosen one."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def __len__(self) -> int:
        return len(self._record["input_ids"]) // INT32.itemsize

    def __repr__(self) -> str:
        return f"Sample({self.sample_id!r}, task={self.task!r}, tokens={len(self)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and self._record == other._record

    def __hash__(self) -> int:
        return hash(self.sample_id)

    @property
    def sample_id(self) -> str:
        return str(self._record["id"])

    @property
    def task(self) -> str:
        return str(self._record["task"])

    @property
    def split(self) -> str:
        return str(self._record["split"])

    @property
    def kind(self) -> str:
        return str(self._record["kind"])

    @property
    def source(self) -> Mapping[str, Any]:
        """`file` and `row`, and the row's own `pid` or `id` if it has one."""
        record = self._record
        own = {"pid": record["pid"], "id": record["row_id"]}
        return {"file": record["file"], "row": record["row"]} | {k: v for k, v in own.items() if v}

    @property
    def prefix_length(self) -> int:
        return int(self._record["prefix_length"])

    @property
    def long_edge_cap(self) -> int | None:
        """The cap at which the images fitted."""
        return int(self._record["cap"]) or None

    @property
    def truncated_tokens(self) -> int:
        return int(self._record["cut"])

    @property
    def input_ids(self) -> NDArray[np.int64]:
        return np.frombuffer(self._record["input_ids"], INT32).astype(np.int64)

    @property
    def loss_spans(self) -> tuple[Span, ...]:
        return tuple(Span(*row) for row in unpack_rows(self._record["loss_spans"], 2))

    @property
    def labels(self) -> NDArray[np.int64]:
        """`input_ids` where there is loss, else -100; not shifted."""
        return np.where(span_mask(self.loss_spans, len(self)), self.input_ids, IGNORE_INDEX)

    @cached_property
    def images(self) -> tuple[PlacedImage, ...]:
        images, first = [], 0
        for start, generated, *sizes in unpack_rows(self._record["images"], IMAGE_COLUMNS):
            grid = Grid(*sizes)
            whole = Span(0, grid.positions)
            images.append(PlacedImage(grid, whole.moved(start), whole.moved(first), generated > 0))
            first += grid.positions
        return tuple(images)

    @property
    def positions(self) -> int:
        return self.images[-1].code_span.end if self.images else 0

    @property
    def image_bytes(self) -> tuple[bytes, ...]:
        """Each image as PNG or JPEG, if the build kept pixels; else empty."""
        return tuple(self._record["pixels"])

    @property
    def image_grid_thw(self) -> NDArray[np.int64]:
        return np.array([image.grid.thw for image in self.images], np.int64).reshape(-1, 3)

    @property
    def generated_sequence_mask(self) -> NDArray[np.bool_]:
        return span_mask((image.span for image in self.images if image.generated), len(self))

    @property
    def generated_flat_mask(self) -> NDArray[np.bool_]:
        spans = (image.code_span for image in self.images if image.generated)
        return span_mask(spans, self.positions)

    @property
    def _code_spec(self) -> CodeSpec:
        return CodeSpec(self._record["code_type"], tuple(self._record["code_shape"]))

    @property
    def visual_codes_packed(self) -> NDArray[Any]:
        return self._code_spec.view(self._record["codes"], self.positions)

    @property
    def visual_codes(self) -> NDArray[Any]:
        return self._code_spec.unpack(self.visual_codes_packed)

    @property
    def transitions(self) -> tuple[Transition, ...]:
        return unpack_transitions(self._record["transitions"])

    @property
    def parts(self) -> tuple[Part, ...]:
        """The row's texts and images in order; the n-th image or frame is `images[n]`."""
        rows = unpack_rows(self._record["parts"], PART_COLUMNS)
        return tuple(
            Part(turn, ROLES[role], PART_KINDS[kind], Span(start, end), text)
            for (turn, role, kind, start, end), text in zip(
                rows, self._record["texts"], strict=True
            )
        )

    @property
    def answer(self) -> str:
        """What the turn that follows the prefix says, without its thoughts."""
        after = [part for part in self.parts if part.span.end > self.prefix_length]
        return "\n".join(p.text for p in after if p.turn == after[0].turn and p.kind == "answer")

    @cached_property
    def rejected(self) -> "Sample | None":
        """For a preference pair, the same prompt with the rejected continuation."""
        if not self._record["rejected"]:
            return None
        record, tail = self.prompt()._record, self._record["rejected"][0]
        return Sample(record | {k: v if k == "cut" else record[k] + v for k, v in tail.items()})

    def prompt(self) -> "Sample":
        """The prefix alone, with its images: what a model is given to continue."""
        record, end = self._record, self.prefix_length
        images = [image for image in self.images if image.span.end <= end]
        parts = sum(0 < part.span.end <= end for part in self.parts)
        positions = images[-1].code_span.end if images else 0
        kept = {
            "input_ids": end * INT32.itemsize,
            "loss_spans": 0,
            "images": len(images) * IMAGE_COLUMNS * INT32.itemsize,
            "codes": positions * self._code_spec.position_bytes,
            "pixels": len(images),
            "parts": parts * PART_COLUMNS * INT32.itemsize,
            "texts": parts,
            "transitions": 0,
            "rejected": 0,
        }
        return Sample(record | {key: record[key][:size] for key, size in kept.items()})
