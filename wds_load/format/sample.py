"""A sample: a read-only view of one stored record, and of the image files in it.

The record is the msgpack map itself. Arrays and spans stay bytes until they are asked for, so a
training step pays only for the fields that it reads. Each is checked as it is read.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format.lazy import Displayed, cached_property
from wds_load.format.manifest import ChatStyle, CodeSpec
from wds_load.format.spans import (
    DIRECTIONS,
    INT32,
    Span,
    Transition,
    span_mask,
    unpack_rows,
    unpack_transitions,
)

if TYPE_CHECKING:
    from PIL import Image

IGNORE_INDEX = -100
# Tables store places in these tuples, so names may be appended and never moved.
SAMPLE_KINDS = ("trajectory", "pair", "text", "caption", "edit", "video", "prompt", "document")
ROLES = ("system", "user", "assistant", "none", "tool")
PART_KINDS = ("text", "thought", "answer", "image", "frame", "caption", "call", "reference")
IMAGE_KINDS = ("image", "frame")
IMAGE_COLUMNS = 6
IMAGE_SPAN_COLUMNS = 3
PART_COLUMNS = 5
MAX_POSITION_PIXELS = 1024
# The other fields of a pair's rejected side continue those of the shared prefix.
OWN_TO_EACH_SIDE = ("cut", "details")
_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpg": b"\xff\xd8\xff"}
_COMPRESSED_METADATA = (b"zTXt", b"iTXt", b"iCCP")
_COLUMNS_DECODER = msgspec.msgpack.Decoder(dict[str, Any])

#: How much of a sample's `content_hash` is its row's.
ROW_CONTENT_BYTES = 7

Record = dict[str, Any]


def content_hash(row_hash: bytes, answer: int) -> bytes:
    """The start of a row's hash, and which of its answers the sample is for: 0 for the last."""
    return bytes(row_hash[:ROW_CONTENT_BYTES]) + bytes([answer % 256])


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
    """Where an image is: its payload (its tokens in `input_ids`), and its rows of `visual_codes`.

    Where a model puts markers between an image's tiles or rows, the payload is the `runs` between
    those, and `span` reaches from the first to the last. A video frame that the model merges into
    the frame before it has an empty span.
    """

    grid: Grid
    span: Span
    code_span: Span
    generated: bool
    runs: tuple[Span, ...] = ()

    @classmethod
    def of(cls, grid: Grid, runs: Sequence[Span], first: int, generated: bool) -> "PlacedImage":
        """`runs` are the spans of its payload, and `first` its first row of `visual_codes`."""
        codes = Span(first, first + sum(run.length for run in runs))
        several = tuple(runs) if len(runs) > 1 else ()
        return cls(grid, Span(runs[0].start, runs[-1].end), codes, generated, several)

    @property
    def spans(self) -> tuple[Span, ...]:
        """The tokens that stand for the image's positions, and no others."""
        return self.runs or (self.span,)

    @property
    def positions(self) -> int:
        return self.code_span.length


def payload_mask(images: Iterable[PlacedImage], length: int) -> NDArray[np.bool_]:
    """True at the tokens that stand for those images' positions."""
    return span_mask((span for image in images for span in image.spans), length)


@dataclass(frozen=True)
class Part:
    """A text or an image of the source row. One that is not among the tokens has an empty span."""

    turn: int
    role: str
    kind: str
    span: Span
    text: str = ""


class Sample(Displayed):
    """One training sequence with its images. For a preference pair, the chosen one.

    `record` is the stored map, as `docs/reference/format.md` describes it.
    """

    def __init__(self, record: Record, style: ChatStyle | None = None) -> None:
        self.record = record
        # For a sample that was pickled, and so has lost its dataset.
        self._given_style = style

    def __reduce__(self) -> tuple[object, ...]:
        # In a loader's batch the codes are a view.
        return Sample, (self.record | {"codes": bytes(self.record["codes"])}, self._style)

    def __len__(self) -> int:
        return len(self.record["input_ids"]) // INT32.itemsize

    def __repr__(self) -> str:
        return f"Sample({self.sample_id!r}, task={self.task!r}, tokens={len(self)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and self.record == other.record

    def __hash__(self) -> int:
        return hash(self.sample_id)

    @property
    def sample_id(self) -> str:
        return str(self.record["id"])

    @property
    def content_hash(self) -> bytes:
        """8 bytes that stand for its row's content, whatever its place and its layout."""
        answer = self.details.get("answer") if self.record["details"] else 0
        return content_hash(self.record["row_hash"], answer if isinstance(answer, int) else 0)

    @property
    def bound_id(self) -> str:
        """An id that names no other sample, even in another dataset or after its row has moved."""
        return f"{self.sample_id}@{self.content_hash.hex()}"

    @property
    def task(self) -> str:
        return str(self.record["task"])

    @property
    def split(self) -> str:
        return str(self.record["split"])

    @property
    def split_score(self) -> float:
        """The number in `[0, 1)`, made from `group`, that chose its split."""
        return float(self.record["split_score"])

    @property
    def group(self) -> str:
        """A hash, in hex, that samples share if a build must keep them in one split."""
        return bytes(self.record["group"]).hex()

    @property
    def kind(self) -> str:
        return str(self.record["kind"])

    @property
    def source(self) -> Mapping[str, Any]:
        """`file` and `row`, and the row's own `pid` or `id` if it has one."""
        record = self.record
        source = {"file": record["file"], "row": record["row"]}
        if record["pid"]:
            source["pid"] = record["pid"]
        if record["row_id"]:
            source["id"] = record["row_id"]
        return source

    @property
    def columns(self) -> dict[str, Any]:
        """The user's own values that were kept with the sample."""
        try:
            return _COLUMNS_DECODER.decode(self.record["columns"] or b"\x80")
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise self._damaged("columns") from None

    @property
    def details(self) -> dict[str, Any]:
        """What `parts` cannot say of the row's turns, such as the tools on offer."""
        try:
            return msgspec.json.decode(self.record["details"] or "{}", type=dict[str, Any])
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise self._damaged("details") from None

    @property
    def prefix_length(self) -> int:
        self._require(0 <= self.record["prefix_length"] <= len(self), "prefix_length")
        return int(self.record["prefix_length"])

    @property
    def long_edge_cap(self) -> int | None:
        """The limit on the images' long edge, in pixels, under which the sample fitted."""
        return int(self.record["cap"]) or None

    @property
    def truncated_tokens(self) -> int:
        return int(self.record["cut"])

    @property
    def input_ids(self) -> NDArray[np.int64]:
        return self.stored_ids.astype(np.int64)

    @property
    def stored_ids(self) -> NDArray[np.int32]:
        """`input_ids` in their stored type, with no copy."""
        self._require(len(self.record["input_ids"]) % INT32.itemsize == 0, "input_ids")
        return np.frombuffer(self.record["input_ids"], INT32)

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
        # An image that is one run of rows x cols tokens has no entry in `image_spans`.
        listed_runs: dict[int, list[Span]] = {}
        for number, start, end in self._rows("image_spans", IMAGE_SPAN_COLUMNS):
            listed_runs.setdefault(number, []).append(Span(start, end))
        images: list[PlacedImage] = []
        positions = 0
        last_end = 0
        for start, generated, rows, cols, merge, patch in self._rows("images", IMAGE_COLUMNS):
            self._require(rows * cols > 0 and 0 < merge * patch <= MAX_POSITION_PIXELS, "images")
            runs = listed_runs.pop(len(images), None) or [Span(start, start + rows * cols)]
            for run in runs:
                self._require(last_end <= run.start <= run.end, "images")
                last_end = run.end
            image = PlacedImage.of(Grid(rows, cols, merge, patch), runs, positions, generated > 0)
            images.append(image)
            positions = image.code_span.end
        self._require(not listed_runs, "image_spans")
        self._require(last_end <= len(self), "images")
        code_bytes = positions * self.code_spec.position_bytes
        self._require(len(self.record["codes"]) == code_bytes, "codes")
        return tuple(images)

    @property
    def positions(self) -> int:
        return self.images[-1].code_span.end if self.images else 0

    @property
    def image_bytes(self) -> tuple[bytes, ...]:
        """Each image as PNG or JPEG, if the build kept pixels; else empty."""
        stored = tuple(self.record["pixels"])
        self._require(len(stored) in (0, len(self.images)), "pixels")
        return stored

    @property
    def image_grid_thw(self) -> NDArray[np.int64]:
        return np.array([image.grid.thw for image in self.images], np.int64).reshape(-1, 3)

    @property
    def generated_sequence_mask(self) -> NDArray[np.bool_]:
        return payload_mask((image for image in self.images if image.generated), len(self))

    @property
    def generated_flat_mask(self) -> NDArray[np.bool_]:
        spans = (image.code_span for image in self.images if image.generated)
        return span_mask(spans, self.positions)

    @cached_property
    def code_spec(self) -> CodeSpec:
        try:
            return _shared_spec(self.record["code_type"], *self.record["code_shape"])
        except ValueError:
            raise self._damaged("code_shape") from None

    @property
    def visual_codes_packed(self) -> NDArray[Any]:
        return self.code_spec.view(self.record["codes"], self.positions)

    @property
    def visual_codes(self) -> NDArray[Any]:
        return self.code_spec.unpack(self.visual_codes_packed)

    @property
    def transitions(self) -> tuple[Transition, ...]:
        rows = self._rows("transitions", 5)
        # Of the source's tokens, the target's tokens and the target's codes.
        limits = (len(self), len(self), self.positions)
        for _, direction, which, start, end in rows:
            known = direction < len(DIRECTIONS) and which < len(limits)
            self._require(known and start <= end <= limits[which], "transitions")
        return unpack_transitions(rows)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The row's texts and images in order; the n-th image or frame is `images[n]`."""
        rows = self._rows("parts", PART_COLUMNS)
        texts = self.record["texts"]
        self._require(len(rows) == len(texts), "texts")
        parts = []
        for (turn, role, kind, start, end), text in zip(rows, texts, strict=True):
            known = role < len(ROLES) and kind < len(PART_KINDS)
            self._require(known and start <= end <= len(self), "parts")
            parts.append(Part(turn, ROLES[role], PART_KINDS[kind], Span(start, end), text))
        self._require(sum(p.kind in IMAGE_KINDS for p in parts) == len(self.images), "parts")
        return tuple(parts)

    def messages(self, prompt: bool = False) -> list[dict[str, Any]]:
        """Its chat as `apply_chat_template` takes it, with Pillow images.

        With `prompt`, only the messages before `answer`. A pair's other side is `rejected`.
        """
        # From a higher layer, and so only on need.
        from wds_load.layout.chats import messages_of

        return messages_of(self, prompt)

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The schemas of the tools on offer."""
        return self.details.get("tools")

    @property
    def template_options(self) -> dict[str, Any]:
        """What `apply_chat_template` needs besides `messages()` and `tools` to give its ids."""
        from wds_load.layout.chats import template_options_of

        return template_options_of(self)

    @property
    def answer(self) -> str:
        """What the turn that follows the prefix says, without its thoughts.

        For a prompt, the answer that its row had, if any.
        """
        prefix_length = self.prefix_length
        after = [p for p in self.parts if p.span.end > prefix_length or p.kind == "reference"]
        if not after:
            return ""
        turn = [part for part in after if part.turn == after[0].turn]
        paragraphs = []
        for is_answer, run in groupby(turn, lambda part: part.kind in ("answer", "reference")):
            if is_answer:
                paragraphs.append("".join(part.text for part in run))
        text = "\n".join(paragraphs)
        # The blank line after a thought's closing tag is no part of the answer.
        return text.lstrip("\n") if turn[0].kind == "thought" else text

    @cached_property
    def rejected(self) -> "Sample | None":
        """For a preference pair, the same prompt with the rejected continuation."""
        if not self.record["rejected"]:
            return None
        prefix = self.prefix().record
        tail = self.record["rejected"][0]
        continued = {key: prefix[key] + tail[key] for key in tail if key not in OWN_TO_EACH_SIDE}
        return self._with(prefix | tail | continued)

    @property
    def sequences(self) -> tuple["Sample", ...]:
        """This sequence and, for a preference pair, the rejected one."""
        return (self,) if self.rejected is None else (self, self.rejected)

    def prompt(self) -> "Sample":
        """What a model is given to continue: its own generation prompt, with the images.

        That is the prefix, but for its last tokens where the template writes an answered chat
        otherwise, or they have merged with the answer's first. `details` has those.
        """
        own = self.details.get("prompt_end")
        if own is None:
            return self.prefix()
        try:
            start = int(own["start"])
            ids = np.array(own["ids"], INT32)
        except (TypeError, ValueError, KeyError, OverflowError):
            raise self._damaged("details") from None
        record = Sample(self.record | {"prefix_length": start}).prefix().record
        input_ids = record["input_ids"] + ids.tobytes()
        changes = {"input_ids": input_ids, "prefix_length": start + ids.size}
        return self._with(record | changes)

    def prefix(self) -> "Sample":
        """The tokens before the first answer with loss, with their images."""
        end = self.prefix_length
        images = [image for image in self.images if image.span.end <= end]
        parts = len([*takewhile(lambda part: 0 < part.span.end <= end, self.parts)])
        image_spans = self._rows("image_spans", IMAGE_SPAN_COLUMNS)
        runs = sum(number < len(images) for number, _, _ in image_spans)
        positions = images[-1].code_span.end if images else 0
        # How much of each field is the prefix's: bytes of a table, or items of a list.
        sizes = {
            "input_ids": end * INT32.itemsize,
            "loss_spans": 0,
            "images": len(images) * IMAGE_COLUMNS * INT32.itemsize,
            "image_spans": runs * IMAGE_SPAN_COLUMNS * INT32.itemsize,
            "codes": positions * self.code_spec.position_bytes,
            "pixels": len(images),
            "parts": parts * PART_COLUMNS * INT32.itemsize,
            "texts": parts,
            "transitions": 0,
            "rejected": 0,
        }
        prefix = {key: self.record[key][:size] for key, size in sizes.items()}
        return self._with(prefix)

    def check(self) -> None:
        """Read every table now, and raise `DatasetError` if one contradicts the others."""
        self._require(self.kind in SAMPLE_KINDS and len(self.record["rejected"]) <= 1, "kind")
        self._require(bool((self.input_ids >= 0).all()), "input_ids")
        tables = ("loss_spans", "image_bytes", "transitions", "parts", "columns", "details")
        for name in ("prefix_length", *tables):
            getattr(self, name)
        if self.rejected is not None:
            self.rejected.check()

    @property
    def _style(self) -> ChatStyle | None:
        return self._dataset[1].chat_style if self._dataset else self._given_style

    def _with(self, changes: Record) -> "Sample":
        """A sample of the same dataset, with other values in those fields."""
        return Sample(self.record | changes, self._given_style)._read_from(self._dataset)

    def _rows(self, key: str, width: int) -> list[tuple[int, ...]]:
        data = self.record[key]
        self._require(len(data) % (width * INT32.itemsize) == 0, key)
        return unpack_rows(data, width) if data else []

    def _require(self, holds: bool, key: str) -> None:
        if not holds:
            raise self._damaged(key)

    def _damaged(self, key: str) -> DatasetError:
        return DatasetError(
            f"sample {self.sample_id[:64]} is damaged: its {key} is out of range, or does not "
            "agree with its tokens and images"
        )


def extension_of(data: bytes) -> str | None:
    """`png` or `jpg` for one of a sample's `image_bytes`, or `None` if it is neither."""
    return next((name for name, start in _SIGNATURES.items() if data.startswith(start)), None)


def open_picture(data: bytes) -> "Image.Image":
    """Open a stored image lazily. `Image.open` would refuse large ones that the build accepts."""
    # Imported here, since a loader of codes needs no Pillow.
    from PIL import JpegImagePlugin, PngImagePlugin

    try:
        if extension_of(data) == "png":
            return PngImagePlugin.PngImageFile(io.BytesIO(_without_metadata(data)))
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    except (OSError, SyntaxError, ValueError) as error:
        raise DatasetError(f"a stored image is not a valid PNG or JPEG: {error}") from None


def decode_picture(data: bytes, size: tuple[int, int] | None = None) -> "Image.Image":
    """An image file as an RGB picture, at its stored size or resampled to `size`."""
    from PIL import Image

    picture = open_picture(data)
    picture.load()
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    picture.info = {}
    return picture.resize(size, Image.Resampling.BICUBIC) if size else picture


def _without_metadata(png: bytes) -> bytes:
    """Drop the text and profile chunks, of which Pillow refuses any that inflates past 1 MB.

    A PNG is stored as it came, perhaps with an editor's whole workflow. No pixel depends on them.
    """
    kept = []
    start = 0
    at = len(_SIGNATURES["png"])
    while at < len(png):
        # A chunk is its length, its type, its content and a checksum.
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        if png[at + 4 : at + 8] in _COMPRESSED_METADATA:
            kept.append(png[start:at])
            start = end
        at = end
    return b"".join([*kept, png[start:]])
