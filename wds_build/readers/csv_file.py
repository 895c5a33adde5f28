"""Rows from CSV and TSV, under a line of column names. Every cell is text, so `007` stays so.

pyarrow parses the rows. Where they begin is found here, since it gives no positions, and takes a
quote that is never closed for one cell that holds the rest of the file.
"""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv
import xxhash

from wds_build.readers.cells import Row, excerpt
from wds_build.readers.compression import is_packed, open_stream
from wds_build.readers.survey import MAX_ROW_BYTES, Block, BlockCutter, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store

# The one that the line of names has most of is taken, and with none the ending's.
_DELIMITERS = ",\t;|"
_BYTES_AT_ONCE = 1 << 20
_OPEN_QUOTE = '"[^"]*(?:""[^"]*)*'


class _Text(NamedTuple):
    data: bytes
    start: int
    line: int


def survey(store: Store, file: FileInfo) -> Survey:
    """Reads the whole file once. The survey's `container` is the delimiter, with any space."""
    name, digest, cutter = store.describe(file.path), xxhash.xxh3_128(), BlockCutter()
    with open_stream(store, file) as stream:
        head = stream.read(64 << 10)
        if b"\0" in head:
            raise DatasetError(
                f"{name} has zero bytes, as UTF-16 has: save it again as CSV in UTF-8"
            )
        body = head.removeprefix(codecs.BOM_UTF8)
        first = re.sub(rb'"[^"]*"', b"", re.split(rb"[\r\n]", body.lstrip())[0])
        usual = "\t" if ".tsv" in file.path.lower() else ","
        delimiter = max(usual + _DELIMITERS, key=lambda each: first.count(each.encode()))
        spaced = first.count(delimiter.encode()) == first.count(f"{delimiter} ".encode()) > 0
        packed = is_packed(stream)
        columns: tuple[str, ...] = ()
        for number, text in enumerate(_texts(stream, delimiter, len(head) - len(body), 1, name)):
            digest.update(text.data)
            if number == 1 and _follows_a_title(text, delimiter, columns):
                raise DatasetError(
                    f"{name}, line {text.line} has several cells, and the line before it one name, "
                    f"{excerpt(columns[0])}. If that is a title, delete it: the column names come "
                    f"first. If not, put quotes round each cell that holds {delimiter!r}"
                )
            if columns:
                cutter.add(text.start, text.start + len(text.data), text.line)
            else:
                columns = _column_names(text, delimiter, name)
    return Survey(columns, cutter.blocks(packed), digest.hexdigest(), delimiter + " " * spaced)


def read_rows(
    store: Store, file: FileInfo, found: Survey, blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    name, first = store.describe(file.path), blocks[0]
    with open_stream(store, file) as stream:
        texts = _texts(stream, found.container[0], first.start, first.line, name)
        held: list[_Text] = []
        for text in islice(texts, sum(block.rows for block in blocks)):
            held.append(text)
            if text.start + len(text.data) - held[0].start >= _BYTES_AT_ONCE:
                yield from _rows(held, found)
                held = []
        yield from _rows(held, found) if held else ()


def _texts(stream: Any, delimiter: str, start: int, line: int, name: str) -> Iterator[_Text]:
    """Each row's bytes, from that byte and line on. A row with nothing in any cell is none."""
    mark = re.escape(delimiter)
    cell = rf'(?:{_OPEN_QUOTE}"|[^"{mark}\r\n][^{mark}\r\n]*|)'
    whole = re.compile(rf"(?:{cell}{mark})*{cell}\r?\n?")
    unclosed = re.compile(rf"(?:{cell}{mark})*{_OPEN_QUOTE}")
    empty = re.compile(rf'(?:[{mark} \t\r\n]|"")*')
    stream.seek(start)
    # Latin-1 has a character for each byte, and this wrapper knows all three ends of a line.
    lines = io.TextIOWrapper(stream, "latin-1", newline="")
    held: list[str] = []
    size = 0
    while part := lines.readline(MAX_ROW_BYTES + 1):
        probe = f'"{part}' if held else part
        held.append(part)
        size += len(part)
        if size > MAX_ROW_BYTES:
            raise DatasetError(
                f"{name}, line {line}: the row is longer than {MAX_ROW_BYTES >> 20} MiB. "
                "Is a quote not closed?"
            )
        if '"' not in probe or whole.fullmatch(probe):
            if not empty.fullmatch(text := "".join(held)):
                yield _Text(text.encode("latin-1"), start, line)
            start, line, held, size = start + size, line + len(held), [], 0
        elif not unclosed.fullmatch(probe):
            break
    if held:
        raise DatasetError(
            f"{name}, line {line}: a cell starts with a quote and does not end with one, so the "
            'rows cannot be told apart. Put quotes round such a cell, and write its own as ""'
        )


def _column_names(text: _Text, delimiter: str, name: str) -> tuple[str, ...]:
    try:
        written = _table(text.data, delimiter, None).column_names
    except (pa.ArrowInvalid, UnicodeDecodeError):
        raise DatasetError(f"{name}, line {text.line}: the column names are not UTF-8") from None
    names = [each.strip() or f"column_{n}" for n, each in enumerate(written, 1)]
    if len(set(names)) < len(names):
        raise DatasetError(f"{name}, line {text.line} names a column twice: {excerpt(names)}")
    return tuple(names)


def _follows_a_title(text: _Text, delimiter: str, columns: Sequence[str]) -> bool:
    if any(name != f"column_{n}" for n, name in enumerate(columns[1:], 2)):
        return False
    return any(
        _table(text.data.decode(errors="replace").encode(), delimiter, None).column_names[1:]
    )


def _unspaced(row: Row, line: int) -> Row | BadRow:
    """Where a space follows each delimiter of the names, it is no part of a cell either."""
    if any(cell.startswith(' "') for cell in row.values()):
        cause = f"line {line} has a space before a quote, which then quotes nothing"
        return BadRow(cause, "broken CSV", "Delete the spaces after the delimiters.")
    return {name: cell.removeprefix(" ") for name, cell in row.items()}


def _rows(texts: Sequence[_Text], found: Survey) -> list[Row | BadRow]:
    data = b"".join(text.data for text in texts)
    try:
        rows: list[Any] = _table(data, found.container[0], found.columns).to_pylist()
        if len(found.container) > 1:
            return [_unspaced(row, text.line) for row, text in zip(rows, texts, strict=True)]
        return rows
    except pa.ArrowInvalid as error:
        if len(texts) > 1:
            return [row for text in texts for row in _rows([text], found)]
        line = texts[0].line
        if cells := re.search(r"Expected (\d+) columns, got (\d+)", str(error)):
            cause = f"line {line} has {cells[2]} cells, and the line of column names {cells[1]}"
            remedy = (
                f"The names come first, and a cell that holds {found.container!r} is in quotes."
            )
            return [BadRow(cause, "broken CSV", remedy)]
        return [BadRow(f"line {line} is not UTF-8 text", "damaged text", "Save it as UTF-8.")]


def _table(data: bytes, delimiter: str, columns: Sequence[str] | None) -> pa.Table:
    return pa.csv.read_csv(
        pa.BufferReader(data + b"\n"),
        pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=columns),
        pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(columns or (), pa.string())),
    )
