"""A row's id, task, group and split: pure functions of where it is and what it holds."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgpack
import PIL.Image

from wds_build.media.codes import as_array, content_of
from wds_build.media.images import file_of
from wds_build.pipeline.split_names import (
    FIRST_SPLIT_NAMES,
    SPLIT_NAMES,
    first_named_split,
    named_split,
)
from wds_build.rows.columns import cell_at
from wds_build.trajectory import BadRow, Trajectory, images_of
from wds_load.errors import UsageError
from wds_load.format.record import Origin
from wds_load.layout.settings import LAYOUT_VERSION

DEFAULT_TASK = "default"


@dataclass(frozen=True)
class SplitSettings:
    validation_fraction: float = 0.0
    test_fraction: float = 0.0
    split_seed: int = 0
    group_by: str | None = None
    #: The split of every file, whatever its name says.
    split: str | None = None
    #: The layout version of the build that this one continues, which decides how names are read.
    layout_version: int = LAYOUT_VERSION

    def __post_init__(self) -> None:
        validation, test = self.validation_fraction, self.test_fraction
        if not (validation >= 0 and test >= 0 and validation + test <= 1):
            raise UsageError(
                f"--validation-fraction is {validation:g} and --test-fraction {test:g}: they are "
                "fractions, as 0.01 for 1%, and together at most 1"
            )

    def held_out(self, file: str) -> str | None:
        """The split that takes all of a file's rows, or None if the fractions divide them."""
        by_name = first_named_split if self.layout_version == 1 else named_split
        split = self.split or by_name(file)
        return None if split == "train" else split

    def by_score(self, score: float) -> str:
        if score < self.test_fraction:
            return "test"
        return "validation" if score < self.test_fraction + self.validation_fraction else "train"


class ContentHash:
    """A hash of some rows of one file. As a sum, it is the same however they are cut into units."""

    def __init__(self) -> None:
        self._sum = 0

    def add(self, number: int, content: bytes) -> None:
        self.merge(hashlib.sha256(number.to_bytes(8, "big") + content).hexdigest())

    def merge(self, other: str) -> None:
        self._sum = (self._sum + int(other, 16)) % (1 << 128)

    def hex(self) -> str:
        return f"{self._sum:032x}"


def sample_id(task: str, file: str, row: int) -> str:
    return hashlib.sha256(f"{task}\0{file}\0{row}".encode()).hexdigest()[:24]


def own_id(given: str) -> str:
    """A user's sample id as 24 hex digits, the index's 12 bytes. Any other form is hashed."""
    if re.fullmatch(r"[0-9a-fA-F]{24}", given):
        return given.lower()
    return hashlib.sha256(given.encode()).hexdigest()[:24]


def folder_task(file: str) -> str | None:
    """The first folder of a source file's path, unless it only says `data` or names a split."""
    first, slash, _ = file.partition("/")
    return first if slash and first.lower() not in ("data", *FIRST_SPLIT_NAMES) else None


def row_hash(row: Mapping[str, Any] | BadRow) -> bytes:
    """A hash of the row's content. The order of its columns and null cells make no difference."""
    if isinstance(row, BadRow):
        return bytes(16)
    return hashlib.sha256(packed_row(row)).digest()[:16]


def packed_row(row: Mapping[str, Any]) -> bytes:
    return _packed(sorted((name, cell) for name, cell in row.items() if cell is not None))


def column_group(row: Mapping[str, Any], column: str) -> bytes:
    """The `--group-by` group: a hash of a text or number as written, or of an image's bytes."""
    cell = cell_at(row, column)
    if isinstance(cell, Mapping) and cell.keys() <= {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    if cell is None or cell == "" or cell != cell:
        raise BadRow(f"{column}, which names the group, is empty", "no group")
    # pandas makes floats of a column of integers that has a null in it.
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    if isinstance(cell, str | int | float):
        cell = str(cell).encode(errors="surrogatepass")
    return hashlib.sha256(cell if isinstance(cell, bytes) else _packed(cell)).digest()


def group_of(trajectory: Trajectory) -> bytes:
    """A row's group, which shares a split: a hash of its first given image, or else its prompt."""
    # A document keeps its group under `--generate-images`.
    images, any_kind = images_of(trajectory.turns), trajectory.kind == "document"
    given = next((image for image, generated in images if any_kind or not generated), None)
    if given:
        return hashlib.sha256(content_of(given)).digest()
    prompt = next((turn for turn in trajectory.turns if turn.role == "user"), trajectory.turns[0])
    text = "".join(part for part in prompt.parts if isinstance(part, str))
    return hashlib.sha256(text.strip().encode()).digest()


def split_score(group: bytes, seed: int) -> float:
    digest = hashlib.sha256(f"{seed}\0".encode() + group).digest()
    return (int.from_bytes(digest[:8], "big") >> 11) / (1 << 53)


def held_out_split(file: str, trajectory: Trajectory, splits: SplitSettings) -> str | None:
    """The split that `--split`, the row's format or its file's name gives it, at any score."""
    if trajectory.split is None or splits.split:
        return splits.held_out(file)
    if (named := SPLIT_NAMES.get(str(trajectory.split).lower())) is None:
        raise BadRow(f"the split {trajectory.split!r:.60} is not train, validation or test")
    return None if named == "train" else named


def identify(
    file: str, number: int, row: Mapping[str, Any], trajectory: Trajectory, splits: SplitSettings
) -> Origin:
    group = column_group(row, splits.group_by) if splits.group_by else group_of(trajectory)
    task, score = trajectory.task or DEFAULT_TASK, split_score(group, splits.split_seed)
    held_out, given = held_out_split(file, trajectory, splits), trajectory.sample_id
    return Origin(
        sample_id=own_id(given) if given else sample_id(task, file, number),
        task=task,
        split=held_out or splits.by_score(score),
        file=file,
        row=number,
        pid=trajectory.pid,
        row_id=trajectory.id,
        row_hash=row_hash(row),
        group=group,
        split_score=score,
    )


def _packable(value: Any) -> Any:
    """A stable form of a value for hashing.

    `str` would leave out most of an array, and would give an image's memory address.
    """
    if isinstance(value, PIL.Image.Image):
        with suppress(BadRow):
            return file_of(value, "an image")
        return None
    if hasattr(value, "__array__"):
        array = as_array(value)
        if array.dtype.hasobject or not array.ndim:
            return array.tolist()
        return array.dtype.str, array.shape, array.tobytes()
    return str(value)


def _packed(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_packable, unicode_errors="surrogatepass")
    return packed
