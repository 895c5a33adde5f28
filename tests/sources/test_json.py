import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.reading import assert_bad, open_source, read, said, spelt
from wds_build.readers import file_reader, json_file
from wds_load.errors import DatasetError

ROWS = [{"text": f'{n} "é" \\ ],[{{ \u2028 x\\', "more": [{"n": n}]} for n in range(600)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
ARRAY = json.dumps(ROWS, indent=2).encode()


def rows_of(path):
    source = open_source(path, "--format", "text")
    (file,) = source.files
    blocks = source.scan(file).blocks
    by_block = [row for block in blocks for row in source.rows(file, [block])]
    assert repr(by_block) == repr([*source.rows(file, blocks)])
    assert [b.first_row for b in blocks] == [
        sum(b.rows for b in blocks[: a.number]) for a in blocks
    ]
    return by_block


def saved(folder, data, name="x.json"):
    (folder / name).write_bytes(data)
    return folder / name


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        ARRAY,
        json.dumps(ROWS).encode(),
        "\n".join(json.dumps(r, indent=1) for r in ROWS).encode(),
    ],
    ids=["lines", "indented array", "array", "indented objects"],
)
@pytest.mark.parametrize(
    "save",
    [
        bytes,
        bytes.strip,
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\t\n") + b"\n\n",
        gzip.compress,
        lambda data: gzip.compress(b"\xef\xbb\xbf" + data[:999]) + gzip.compress(data[999:]),
    ],
    ids=["clean", "no last newline", "BOM", "CRLF", "blank lines", "gzip", "two gzip members"],
)
@pytest.mark.slow
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, data, save):
    path = saved(tmp_path, save(data))
    assert rows_of(path) == ROWS
    source = open_source(path)
    assert len(source.scan(source.files[0]).blocks) == 3


_TEXT = st.text('\\"[]{},: \né', max_size=8)
_VALUES = st.recursive(
    _TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(_VALUES, max_size=6), st.integers(1, 9), st.sampled_from([None, 1]), st.booleans())
@pytest.mark.slow
def test_rows_are_found_wherever_the_reads_end(tmp_path_factory, values, piece, indent, array):
    rows = [{"text": value} for value in values]
    text = json.dumps(rows, indent=indent)
    text = text if array else "\n".join(json.dumps(row, indent=indent) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_file, "_CHUNK_BYTES", piece)
        patch.setattr(file_reader, "_BLOCK_ROWS", 2)
        assert rows_of(saved(tmp_path_factory.getbasetemp(), text.encode())) == rows


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (b'{"text": "cut', "broken JSON"),
        (b"{'text': 'python'}", "broken JSON"),
        (b'{"text": "a"} {"text": "b"}', "broken JSON"),
        (b'{"text": "caf\xe9"}', "damaged text"),
        (b'["text"]', "not a JSON object"),
        (b'{"text": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "broken JSON"),
        (b'{"text": ' + b"1" * 100_000 + b"}", "broken JSON"),
    ],
    ids=["cut", "quotes", "two", "latin-1", "list", "deep", "digits"],
)
@pytest.mark.slow
def test_a_broken_line_is_one_bad_row_with_its_number(tmp_path, line, kind, ending):
    lines = [b"", *LINES.split(b"\n")[:300], b"", line, *LINES.split(b"\n")[300:]]
    rows = rows_of(saved(tmp_path, ending.join(lines), "x.jsonl"))
    assert_bad(rows.pop(300), kind, "line 303")
    assert rows == ROWS


def test_a_broken_first_line_is_one_bad_row(tmp_path):
    first, *rest = rows_of(saved(tmp_path, b'{"text": "cut\n' + LINES, "x.jsonl"))
    assert_bad(first, "broken JSON", "line 1 ")
    assert rest == ROWS


def test_a_broken_item_of_an_array_is_one_bad_row_with_its_line(tmp_path):
    line = 1 + ARRAY[: ARRAY.index(b'"n": 400')].count(b"\n")
    rows = rows_of(saved(tmp_path, ARRAY.replace(b'"n": 400', b"n: 400")))
    assert_bad(rows.pop(400), "broken JSON", f"line {line} ")
    assert rows == ROWS[:400] + ROWS[401:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'[{"text": "a"},\n{"text": "b"', "is cut.*line 2"),
        (b'[{"text": "a"},\n{"text": "b},\n{"text": "c"}]', "not closed.*line 2"),
        (b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: there is more after"),
        (gzip.compress(LINES)[:-30], "not valid gzip"),
        (LINES.decode().encode("utf-16"), "save it again as UTF-8"),
    ],
    ids=["cut", "open quote", "two arrays", "cut gzip", "UTF-16"],
)
def test_a_file_whose_rows_cannot_be_counted_is_refused(tmp_path, data, words):
    with pytest.raises(DatasetError, match=words):
        rows_of(saved(tmp_path, data))


@pytest.mark.parametrize("form", [b"%s\n%s\n%s", b"[%s,\n%s,\n%s]"])
def test_an_overlong_row_is_one_bad_row(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_file, "MAX_ROW_BYTES", 2 << 20)
    rows = [{"text": "a"}, {"text": "b" * (3 << 20)}, {"text": "c" * 2_000_000}]
    first, long, last = rows_of(saved(tmp_path, form % tuple(json.dumps(r).encode() for r in rows)))
    assert [first, last] == rows[::2]
    assert_bad(long, "row too large", "line 2: the row is longer than 2 MiB")


def test_brackets_in_a_text_are_not_nesting(tmp_path):
    row = {"text": "[" * 5000, "wide": [[n] for n in range(5000)]}
    assert rows_of(saved(tmp_path, json.dumps(row).encode())) == [row]


def test_gzip_has_few_blocks_since_each_is_reached_from_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "_BLOCK_ROWS", 1)
    path = saved(tmp_path, gzip.compress(LINES), "x.jsonl.gz")
    source = open_source(path)
    assert len(source.scan(source.files[0]).blocks) == 32
    assert rows_of(path) == ROWS


@pytest.mark.parametrize("data", [b"", b"\n\n", b"[]", b" [ ]\n"])
def test_an_empty_file_has_no_rows(tmp_path, data):
    assert read(saved(tmp_path, data)) == []


def test_half_a_surrogate_pair_is_a_bad_row(tmp_path):
    assert_bad(*read(saved(tmp_path, rb'{"text": "\ud83d"}')), "damaged text")


def test_a_file_cut_after_its_scan_loses_no_row_quietly(tmp_path):
    source = open_source(saved(tmp_path, LINES))
    (file,) = source.files
    blocks = source.scan(file).blocks
    saved(tmp_path, LINES[:500].ljust(len(LINES)))
    with pytest.raises(DatasetError, match="changed"):
        list(source.rows(file, blocks))


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{},\n{}]"])
def test_a_row_may_be_a_bare_list_of_messages(tmp_path, form):
    chats = [said("a", "b"), [{"from": "human", "value": "c"}, {"from": "gpt", "value": "d"}]]
    data = form.format(*map(json.dumps, chats)).encode()
    assert [spelt(made.turns) for made in read(saved(tmp_path, data))] == [
        [("user", "a"), ("assistant", "b")],
        [("user", "c"), ("assistant", "d")],
    ]
