"""`dataset.json`: what a dataset is, and every file that belongs to it.

It is written last and is the only file that is ever replaced; every other name holds a hash of
the content. It has no credentials, no absolute path and no clock time.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import msgspec

from wds_load.format import FORMAT_VERSION, PACKAGE_VERSION
from wds_load.format.codes import CodeSpec

MANIFEST_NAME = "dataset.json"
TOKENIZER_NAME = "tokenizer.json"
# For people. No manifest names these two, and an append replaces them.
REJECTS_NAME = "rejects.jsonl"
TIMINGS_NAME = "timings.json"
SPLITS = ("train", "validation", "test")
# Far more than a billion samples need.
MAX_MANIFEST_BYTES = 1 << 30

_SAFE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TOO_LARGE = 1 << 63
_TokenId = Annotated[int, msgspec.Meta(gt=-_TOO_LARGE, le=_TOO_LARGE - 1)]


@dataclass(frozen=True, slots=True)
class FileRef:
    """A file of the dataset, by a path that cannot leave it."""

    path: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        if len(self.path) > 255 or not _SAFE_PATH.fullmatch(self.path):
            raise ValueError(f"{self.path[:255]!r} is not a path inside the dataset")
        if not 0 <= self.size < _TOO_LARGE or not _SHA256.fullmatch(self.sha256):
            raise ValueError(f"{self.path} has no sound size or checksum")

    @classmethod
    def of(cls, path: str, data: bytes) -> "FileRef":
        """`{hash}` in the path stands for the start of the content's hash."""
        digest = hashlib.sha256(data).hexdigest()
        return cls(path.format(hash=digest[:20]), len(data), digest)


@dataclass(frozen=True, slots=True)
class Shard:
    """One split of one task."""

    task: str
    split: str
    tar: FileRef
    index: FileRef
    samples: int
    tokens: int
    positions: int

    def __post_init__(self) -> None:
        if self.split not in SPLITS or self.samples < 1:
            raise ValueError(f"{self.tar.path} has an unknown split or no samples")
        if max(self.samples, abs(self.tokens), abs(self.positions)) >= _TOO_LARGE:
            raise ValueError(f"a count of {self.tar.path} is out of range")


@dataclass(frozen=True)
class Piece:
    """A piece of the index: two tables with a row for each sample of the next `shards` shards."""

    shards: int
    counts: FileRef
    keys: FileRef


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja chat template, and all else that decides what it gives."""

    source: str
    #: The tokenizer's named tokens, such as `bos_token`, and the user's options.
    variables: dict[str, Any] = field(default_factory=dict)
    #: The tokens at which the checkpoint says that generation stops.
    stop_tokens: tuple[str, ...] = ()
    #: A processor takes each message as a list of typed parts, and adds a BOS that is missing.
    of_processor: bool = False
    #: Some checkpoints have a second template for chats with tools.
    source_with_tools: str = ""

    @property
    def digest(self) -> str:
        """A short hash of its text, by which two are compared and named in messages."""
        return hashlib.sha256((self.source + self.source_with_tools).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class TokenizerInfo:
    file: FileRef
    vocab_size: int
    pad_id: int
    eos_id: int
    control_ids: dict[str, _TokenId]
    #: What the tokenizer puts before a plain text: for most, one BOS or nothing.
    bos_ids: tuple[_TokenId, ...] = ()
    #: The model's own template, used or not, so that a rewrite can change to it with no model.
    own_template: ChatTemplate | None = None


@dataclass(frozen=True)
class Geometry:
    """What a model asks of its images.

    `family` is the `model_type` of a checkpoint that takes pixels or text, and `processor` has the
    settings that only its family understands. With no family, an image is a plain grid of
    positions, as under Qwen3-VL and wherever codes are stored.
    """

    patch: int = 16
    merge: int = 2
    min_pixels: int = 1024
    max_pixels: int = 16_777_216
    temporal_patch: int = 2
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    family: str = ""
    processor: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def step(self) -> int:
        """A position's side, in pixels."""
        return self.patch * self.merge


@dataclass(frozen=True)
class VisionInfo:
    """What made the codes. Datasets with equal values can be loaded as one."""

    encoder: str
    weights: str
    codes: CodeSpec
    geometry: Geometry
    codebook_size: int | None = None


@dataclass(frozen=True)
class SourceFile:
    """`fingerprint` is known before the file is read; `content` is a hash of the rows built."""

    path: str
    size: int
    rows: int
    fingerprint: str
    content: str = ""


@dataclass(frozen=True)
class Recipe:
    """How the samples are made. A build's plan and its manifest both say it."""

    model: str
    fingerprint: str
    tokenizer: TokenizerInfo
    vision: VisionInfo
    layout: dict[str, Any]
    settings: dict[str, Any]
    chat_template: ChatTemplate | None = field(default=None, kw_only=True)

    def recipe(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(Recipe)}


@dataclass(frozen=True)
class Manifest(Recipe):
    """An append adds shards and pieces at the end, and changes none that were there.

    The inspector makes a manifest with no `index` for what has only sidecars.
    """

    shards: Sequence[Shard]
    index: tuple[Piece, ...]
    #: The tables that list its first shards, if it has very many.
    shard_tables: tuple[FileRef, ...] = ()
    sources: tuple[SourceFile, ...] = ()
    rejects: FileRef | None = None
    statistics: dict[str, Any] = field(default_factory=dict)
    #: By the hash of a shard to which a repair gave other codes, the hash that it had at first.
    repaired: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    #: The release that built it, or that last appended to it. Nothing depends on this.
    package_version: str = PACKAGE_VERSION

    def identity(self, shard: Shard) -> str:
        """The hash by which a loader's state knows a shard."""
        return self.repaired.get(shard.tar.sha256, shard.tar.sha256)

    def pieces(self) -> Iterator[tuple[Piece, Sequence[Shard]]]:
        """Each piece of the index, with its shards."""
        first = 0
        for piece in self.index:
            yield piece, self.shards[first : (first := first + piece.shards)]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def files(self) -> tuple[FileRef, ...]:
        """Every file of the dataset but `dataset.json` itself."""
        shards = [file for shard in self.shards for file in (shard.tar, shard.index)]
        rejects = [self.rejects] if self.rejects else []
        tables = [file for piece in self.index for file in (piece.counts, piece.keys)]
        return (*shards, *tables, *self.shard_tables, self.tokenizer.file, *rejects)


def shard_stem(split: str, task: str, sha256: str) -> str:
    """A shard's path without its extension. 256 folders a split keep each under the Hub's limit."""
    slug = "_".join(re.findall(r"[A-Za-z0-9]+", task))[:48] or "task"
    return f"shards/{split}/{sha256[:2]}/{slug}-{sha256[:20]}"
