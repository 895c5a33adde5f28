"""Rows from a WebDataset tar: neighbouring members whose names agree up to the first dot.

Nothing is unpacked to disk and no link is followed, so a member's name is only a label.
"""

import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from wds_build.readers.cells import FileRow, Row, excerpt
from wds_build.readers.compression import is_packed, open_stream
from wds_build.readers.files import media_kind
from wds_build.readers.json_text import parse
from wds_build.readers.survey import HASHED_WHOLE, MAX_ROW_BYTES, Block, BlockCutter, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store
from wds_load.storage.local import LocalStore

MAX_SAMPLE_BYTES = 2 << 30

_TEXTS = ("txt", "text", "md", "cls", "caption")
_ROWS_FOR_COLUMNS = 1000
# What img2dataset notes of a download. Columns that its user asked for are not among these.
DOWNLOAD_NOTES = re.compile(
    r"key|url|status|error_message|(original_)?(width|height)|exif|md5|sha256|sha512"
)
# Added by macOS, and by webdataset for notes on a whole tar.
_HIDDEN = re.compile(r"(.*/)?\.[^/]*|(\./)?__[^/]*__(/.*)?|(.*/)?__MACOSX/.*")


@dataclass
class _Sample:
    """The members that share a key. `members` maps each ending to its bytes, empty if not read."""

    key: str
    start: int
    end: int = 0
    members: dict[str, bytes] = field(default_factory=dict)
    fault: str = ""


def survey(store: Store, file: FileInfo) -> Survey:
    """Reads every header and text, and steps over the media of a large file."""
    name, digest, cutter = store.describe(file.path), xxhash.xxh3_128(), BlockCutter()
    columns: dict[str, None] = {}
    endings: dict[str, frozenset[str]] = {}
    shapes: set[frozenset[str]] = set()
    small = file.size <= HASHED_WHOLE
    # On a disk a step costs little, and on a network more than the bytes that it saves.
    with open_stream(store, file, 16 << 10 if isinstance(store, LocalStore) else 4 << 20) as stream:
        for sample in _samples(stream, 0, name, lambda ending: small or not media_kind(ending)):
            shape = frozenset(sample.members)
            if shape.isdisjoint(endings.get(sample.key, shape)) and shape:
                raise DatasetError(
                    f"{name}: the members of {excerpt(sample.key)} are not next to each other, as "
                    "a WebDataset's must be. Make it again with tar --sort=name"
                )
            sampled = len(endings) < _ROWS_FOR_COLUMNS or cutter.at_start or shape not in shapes
            if sampled and not isinstance(row := _row(sample, ()), BadRow):
                columns |= dict.fromkeys(row)
            endings[sample.key] = shape
            shapes.add(shape)
            digest.update(ascii((sample.key, sample.end, *sample.members)).encode())
            digest.update(b"".join(sample.members.values()))
            cutter.add(sample.start, sample.end)
        return Survey(tuple(columns), cutter.blocks(is_packed(stream)), digest.hexdigest(), "tar")


def read_rows(
    store: Store, file: FileInfo, found: Survey, blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    with open_stream(store, file) as stream:
        for sample in _samples(stream, blocks[0].start, store.describe(file.path), lambda _: True):
            yield _row(sample, found.columns)


def _samples(
    stream: Any, start: int, name: str, wanted: Callable[[str], bool]
) -> Iterator[_Sample]:
    sample = None
    stream.seek(start)
    try:
        archive: Any = tarfile.TarFile(fileobj=stream, encoding="utf-8", errors="backslashreplace")
        while member := archive.next():
            # tarfile would keep every header.
            archive.members.clear()
            if member.isdir() or _HIDDEN.fullmatch(member.name):
                continue
            folder, base = posixpath.split(member.name.removeprefix("./"))
            stem, _, ending = base.partition(".")
            key, ending = posixpath.join(folder, stem), ending.lower()
            if sample is None or key != sample.key:
                yield from [sample] if sample else ()
                sample = _Sample(key, member.offset)
            sample.end = archive.offset
            sample.fault = sample.fault or _fault(member, ending, sample)
            read = wanted(ending) and not sample.fault
            sample.members[ending] = archive.extractfile(member).read() if read else b""
        # tarfile takes a cut or damaged header for the end, which is two blocks of zeros.
        rest = stream.read(1 << 20)
        if len(rest) < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it stops short of its end mark")
        while rest:
            if rest.strip(b"\0"):
                raise tarfile.ReadError(f"there is no sound header at byte {archive.offset:,}")
            rest = stream.read(1 << 20)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise DatasetError(f"{name} is cut, or not a sound tar: {error}. Fetch it again") from None
    yield from [sample] if sample else ()


def _fault(member: tarfile.TarInfo, ending: str, sample: _Sample) -> str:
    if not member.isreg() or member.issparse():
        why = "is a link or a special file: tar --dereference --hard-dereference stores content"
    elif not ending:
        why = "has no ending to say what it is"
    elif ending in sample.members:
        why = "is there twice"
    elif sample.end - sample.start > MAX_SAMPLE_BYTES:
        why = f"makes its sample larger than {MAX_SAMPLE_BYTES >> 30} GiB"
    elif member.size > MAX_ROW_BYTES and not media_kind(ending):
        why = f"is larger than {MAX_ROW_BYTES >> 20} MiB"
    else:
        return ""
    return f"the member {excerpt(member.name)} {why}"


def _row(sample: _Sample, columns: Sequence[str]) -> Row | BadRow:
    if sample.fault:
        return BadRow(sample.fault, "unreadable member")
    row: dict[str, Any] = {}
    captioned = any(map(media_kind, sample.members))
    for ending, data in sorted(sample.members.items()):
        label, _, kind = ending.rpartition(".")
        try:
            cell: Any = parse(data, 1) if kind == "json" else data
            cell = data.decode("utf-8-sig") if kind in _TEXTS else cell
        except (BadRow, UnicodeDecodeError) as error:
            return BadRow(f"{excerpt(f'{sample.key}.{ending}')}: {error}", "unreadable member")
        if captioned and kind in _TEXTS:
            cell = cell.rstrip("\r\n")
        text = "caption" if captioned else "text"
        usual = media_kind(kind) or (text if kind in ("txt", "md") else kind)
        column = f"{usual}_{label}" if label.isdecimal() else label or usual
        row[ending if column in row else column] = cell
    if isinstance(row.get("json"), dict):
        row |= _fields(row.pop("json"), row, sample, columns)
    return FileRow(sample.key, {"id": sample.key} | row)


def _fields(notes: Row, row: Row, sample: _Sample, columns: Sequence[str]) -> Row:
    """The keys of `KEY.json` as columns. One whose name a member has taken is `json.NAME`."""
    downloaded = "key" in notes and "status" in notes
    names = [f"{posixpath.basename(sample.key)}.{ending}".lower() for ending in sample.members]
    fields = {}
    for name, cell in notes.items():
        if downloaded and DOWNLOAD_NOTES.fullmatch(name):
            continue
        repeats = isinstance(cell, str) and (
            cell.rstrip("\r\n") == row.get(name) or posixpath.basename(cell).lower() in names
        )
        if name not in row:
            fields[name] = cell
        elif not (repeats or cell is None) or f"json.{name}" in columns:
            fields[f"json.{name}"] = cell
    return fields
