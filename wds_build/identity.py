"""A row's id, task, group and split: pure functions of where it is and what it holds."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import msgpack

from wds_build.tidy import images_of
from wds_build.trajectory import Trajectory
from wds_load.format.record import Origin

_SPLIT_NAMES = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "test": "test",
}


def sample_id(task: str, file: str, row: int) -> str:
    return hashlib.sha256(f"{task}\0{file}\0{row}".encode()).hexdigest()[:24]


def folder_task(file: str) -> str | None:
    """The first folder of a source file's path, unless it only says `data` or names a split."""
    first, slash, _ = file.partition("/")
    return first if slash and first.lower() not in ("data", *_SPLIT_NAMES) else None


def named_split(file: str) -> str | None:
    """The split that a folder's whole name, or else a word of the file's name, stands for."""
    path = PurePosixPath(file.lower())
    words = (*reversed(path.parts[:-1]), *re.split(r"[^a-z]+", path.name))
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


def row_hash(row: Mapping[str, Any]) -> bytes:
    """Of the row's content alone: the order of its columns and null cells make no difference."""
    cells = sorted((name, cell) for name, cell in row.items() if cell is not None)
    packed = msgpack.packb(cells, default=str, unicode_errors="surrogatepass")
    return hashlib.sha256(packed).digest()[:16]


def group_of(trajectory: Trajectory) -> bytes:
    """Rows that share their first given image, or with none their prompt, share a split."""
    given = next((image for image, generated in images_of(trajectory.turns) if not generated), None)
    if given:
        return hashlib.sha256(given.data).digest()
    prompt = next((turn for turn in trajectory.turns if turn.role == "user"), trajectory.turns[0])
    return hashlib.sha256("".join(p for p in prompt.parts if isinstance(p, str)).encode()).digest()


def split_score(group: bytes, seed: int) -> float:
    digest = hashlib.sha256(f"{seed}\0".encode() + group).digest()
    return (int.from_bytes(digest[:8], "big") >> 11) / (1 << 53)


def identify(file: str, number: int, row: Mapping[str, Any], trajectory: Trajectory) -> Origin:
    task, group = trajectory.task or "default", group_of(trajectory)
    return Origin(
        sample_id=sample_id(task, file, number),
        task=task,
        split=named_split(file) or "train",
        file=file,
        row=number,
        pid=trajectory.pid,
        row_id=trajectory.id,
        row_hash=row_hash(row),
        group=group,
        split_score=split_score(group, 0),
    )
