"""A sample: a read-only view of one stored record.

The record is the msgpack map itself. Arrays and spans stay bytes until they are asked for, so a
training step pays only for the fields that it reads. Each is checked as it is read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format.codes import CodeSpec
from wds_load.format.lazy import cached_property
from wds_load.format.spans import (
    DIRECTIONS,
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


@lru_cache(maxsize=64)
def _shared_spec(kind: str, *shape: int) -> CodeSpec:
    return CodeSpec(kind, shape)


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

    def __reduce__(self) -> tuple[object, ...]:
        # In a loader's batch the codes are a view.
        return Sample, (self._record | {"codes": bytes(self._record["codes"])},)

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
        self._require(0 <= self._record["prefix_length"] <= len(self), "prefix_length")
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
        return self._tokens.astype(np.int64)

    @property
    def _tokens(self) -> NDArray[np.int32]:
        """With no copy."""
        self._require(len(self._record["input_ids"]) % INT32.itemsize == 0, "input_ids")
        return np.frombuffer(self._record["input_ids"], INT32)

    @property
    def loss_spans(self) -> tuple[Span, ...]:
        rows = self._rows("loss_spans", 2)
        edges = [edge for row in rows for edge in row] + [len(self)]
        self._require(edges == sorted(edges), "loss_spans")
        return tuple(Span(*row) for row in rows)

    @property
    def labels(self) -> NDArray[np.int64]:
        """`input_ids` where there is loss, else -100; not shifted."""
        return np.where(span_mask(self.loss_spans, len(self)), self.input_ids, IGNORE_INDEX)

    @cached_property
    def images(self) -> tuple[PlacedImage, ...]:
        images, first, end = [], 0, 0
        for start, generated, rows, cols, merge, patch in self._rows("images", IMAGE_COLUMNS):
            count = rows * cols
            self._require(start >= end and count > 0 and 0 < merge * patch <= 1024, "images")
            spans = Span(start, start + count), Span(first, first + count)
            images.append(PlacedImage(Grid(rows, cols, merge, patch), *spans, generated > 0))
            first, end = first + count, start + count
        self._require(end <= len(self), "images")
        self._require(len(self._record["codes"]) == first * self._code_spec.position_bytes, "codes")
        return tuple(images)

    @property
    def positions(self) -> int:
        return self.images[-1].code_span.end if self.images else 0

    @property
    def image_bytes(self) -> tuple[bytes, ...]:
        """Each image as PNG or JPEG, if the build kept pixels; else empty."""
        stored = tuple(self._record["pixels"])
        self._require(len(stored) in (0, len(self.images)), "pixels")
        return stored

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

    @cached_property
    def _code_spec(self) -> CodeSpec:
        try:
            return _shared_spec(self._record["code_type"], *self._record["code_shape"])
        except ValueError:
            raise self._damaged("code_shape") from None

    @property
    def visual_codes_packed(self) -> NDArray[Any]:
        return self._code_spec.view(self._record["codes"], self.positions)

    @property
    def visual_codes(self) -> NDArray[Any]:
        return self._code_spec.unpack(self.visual_codes_packed)

    @property
    def transitions(self) -> tuple[Transition, ...]:
        rows, limits = self._rows("transitions", 5), (len(self), len(self), self.positions)
        for _, direction, which, start, end in rows:
            known = direction < len(DIRECTIONS) and which < len(limits)
            self._require(known and start <= end <= limits[which], "transitions")
        return unpack_transitions(rows)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The row's texts and images in order; the n-th image or frame is `images[n]`."""
        rows, texts, parts = self._rows("parts", PART_COLUMNS), self._record["texts"], []
        self._require(len(rows) == len(texts), "texts")
        for (turn, role, kind, start, end), text in zip(rows, texts, strict=True):
            known = role < len(ROLES) and kind < len(PART_KINDS)
            self._require(known and start <= end <= len(self), "parts")
            parts.append(Part(turn, ROLES[role], PART_KINDS[kind], Span(start, end), text))
        self._require(sum(p.kind in ("image", "frame") for p in parts) == len(self.images), "parts")
        return tuple(parts)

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

    @property
    def _sequences(self) -> tuple["Sample", ...]:
        return (self,) if self.rejected is None else (self, self.rejected)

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

    def check(self) -> None:
        """Read every table now, and raise `DatasetError` if one contradicts the others."""
        self._require(self.kind in SAMPLE_KINDS and len(self._record["rejected"]) <= 1, "kind")
        self._require(bool((self.input_ids >= 0).all()), "input_ids")
        for name in ("prefix_length", "loss_spans", "image_bytes", "transitions", "parts"):
            getattr(self, name)
        if self.rejected is not None:
            self.rejected.check()

    def _rows(self, key: str, width: int) -> list[list[int]]:
        data = self._record[key]
        self._require(len(data) % (width * INT32.itemsize) == 0, key)
        return unpack_rows(data, width)

    def _require(self, sound: bool, key: str) -> None:
        if not sound:
            raise self._damaged(key)

    def _damaged(self, key: str) -> DatasetError:
        return DatasetError(
            f"sample {self.sample_id[:64]} is damaged: its {key} is out of range, or does not "
            "agree with its tokens and images"
        )
