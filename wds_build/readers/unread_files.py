"""The files of SOURCE that no reader takes. One that may hold rows is refused, until `--skip-file`
leaves it out. Those that come with data, such as code, weights and a paper, only give a notice."""

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from wds_build.notices import Notice
from wds_build.pipeline.splits import named_split
from wds_build.readers.cells import leaves, media_kind
from wds_build.readers.csv_file import is_table
from wds_build.readers.file_reader import FileReader
from wds_build.readers.id_file import IdReader
from wds_build.readers.layouts import (
    DOCUMENT_ENDINGS,
    LooseReader,
    LooseRow,
    bare_name,
    captioned_images,
    path_suffixes,
    reader_of,
    stem_of,
)
from wds_build.readers.listing import Listing
from wds_build.readers.metadata import NUMBER, ROWS_TO_SEARCH
from wds_build.trajectory import BadRow
from wds_load.format.progress import NoticeCount
from wds_load.storage import FileInfo

_UNNAMED_MEDIA = Notice(
    "file passed over: media that no row names",
    "give it a row or a .txt of its own, or move it out of SOURCE",
)
_UNKNOWN_KIND = Notice(
    "file passed over: unknown kind", "if it holds rows, save them as CSV, JSONL or parquet"
)
#: Among more files of a kind than this, none is opened to see whether it holds rows.
MAX_LOOKED_AT = 100

# What could be a path inside a tag, or inside a list that was saved as text.
_BETWEEN_QUOTES = re.compile(r"""[^"'<>]+""")
_MAX_SEARCHED_TEXT = 1 << 16
_MEDIA_COLUMN = re.compile("image|img|video|frame|file|path", re.IGNORECASE)

# Kinds of file that hold rows, for which there is no reader.
_UNREADABLE = re.compile(
    r"(?i).*\.(xls[xmb]?|ods|pkl|pickle|sqlite3?|db|duckdb|tfrecords?(-.*)?|avro|orc|mds"
    r"|xml|h5|hdf5?|lance|mdb|msgpack|bson|7z|rar|tar\.(part.*|\d+|aa)"
    r"|txt\.(gz|zst|bz2|xz)|(jsonl?|csv|tsv|parquet)\.(gz|lz4|br|snappy|7z|rar))"
)
# Documents that no reader takes, and the names of those that are about the data.
_DOCUMENT = re.compile(r"(?i).*\.(pdf|docx?|odt|rtf|epub|pptx?|html?)")
_ABOUT = re.compile(
    r"(?i)(.*/)?(assets|fig(ure)?s)/.*|.*(paper|supp[a-z_]*|appendix|poster|slides|datasheet)\.\w+"
)
# How many documents of one kind may only be about the data.
_MAX_STRAY = 2
_NAMED_AS_DATA = re.compile(
    r"(?i)(.*[-_./ ])?(train|test|val|valid|validation|dev|data|rows|corpus|part|chapter|exam|qa"
    r"|questions|answers|problems|exercises)[-_ \d]*(\.\w+)?"
)
# What comes with data: code, settings, logs, indices, figures, sound and weights.
_COMPANION = re.compile(
    r"(?i).*\.(pyc?|ipynb|sh|bat|ps1|slurm|sbatch|[jt]s|css|[chrm]|cc|cpp|cu|java|go|rs|lua|pl|sql"
    r"|ya?ml|toml|cfg|ini|conf|lock|jinja2?|rst|tex|bib|cff|log|out|err|bak|tmp|idx|index|crc|md5"
    r"|sha\d*|dvc|svg|eps|ico|[ot]tf|wav|mp3|flac|ogg|safetensors|pth|ckpt|gguf|onnx|faiss|txt|md)"
)
_VECTORS_OR_WEIGHTS = re.compile(
    r"(?i)(?<![a-z])(emb|embed(ding)?|feat(ure)?|vector|latent|codes|logit|score|mask|depth|index"
    r"|weight|model|checkpoint|optimizer|tokenizer|training_arg|tfevent|wandb|fid_stat)s?(?![a-z])"
)
_CANNOT_BE_READ = (
    "may hold rows, in a form that cannot be read",
    "save them as CSV, JSONL or parquet",
)
_MAY_BE_IDS = (
    "may hold token ids, which are not read beside other rows",
    "give it a SOURCE of its own",
)
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1a]")
_FLOAT_ARRAY = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '.[fcb]", re.DOTALL)
_NEVER_ROWS = (".log", ".ipynb", ".bak", ".idx", *DOCUMENT_ENDINGS)
_LIST_OF_HELD_OUT = re.compile(r"(?i)(.*[-_./])?(test|val|valid)(_id|_?(ids|idx|indices))\.\w+")
_HIDDEN_IN_A_ZIP = re.compile(r"(^|/)(\.[^./]|__MACOSX)")
JSON_LINE = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*".*\}\s*?\n\s*(\{\s*"|$)')
# How JSON lines, parquet and a YAML list of objects begin, whatever their files are called.
_START_OF_ROWS = re.compile(JSON_LINE.pattern + rb"|PAR1|(---\s+)?- \w+: ")


def refuse_unread(
    listing: Listing, unread: Sequence[FileInfo], readers: Sequence[FileReader]
) -> None:
    """Refuse any of the files that may hold rows, and is not another form of one that is built."""
    paths = [file.path for file in listing.files]
    built = {stem_of(reader.path) for reader in readers}
    texts = (path for path in paths if path.endswith((".txt", ".json", ".csv")))
    unpacked = built.union(map(bare_name, texts))
    # An image's own annotations, as Pascal VOC's, have its name.
    of_media = set(map(bare_name, filter(media_kind, paths)))
    others = []
    for file in unread:
        if file.path.lower().endswith(".zip"):
            for name in _rows_in_zip(listing.media.zip_members(file.path)):
                if stem_of(name) not in unpacked:
                    cause = f"holds {name}, and rows are not read from a zip"
                    listing.refuse(file.path, cause, "unpack it")
        elif not media_kind(file.path) and bare_name(file.path) not in of_media:
            others.append(file)
    counts = Counter(_ending(file.path) for file in others if not _ABOUT.fullmatch(file.path))
    doubtful = set()
    heads: dict[str, bytes] = {}
    for number, file in enumerate(others):
        path = file.path
        ending = _ending(path)
        # Of very many files, the later ones are taken to begin as the last of their kind did.
        if number < MAX_LOOKED_AT or (ending not in heads and len(heads) < 2 * MAX_LOOKED_AT):
            heads[ending] = b"" if ending in _NEVER_ROWS else listing.head(file)
        head = heads.get(ending, b"")
        is_built = bare_name(path) in built
        if not is_built and (_UNREADABLE.fullmatch(path) or _START_OF_ROWS.match(head)):
            listing.refuse(path, *_CANNOT_BE_READ)
        if _LIST_OF_HELD_OUT.fullmatch(path):
            listing.refuse(path, "may list held-out rows", "save their ids as test_ids.txt")
        if file.size and _may_be_data(path, head, is_built, counts[ending]):
            doubtful.add(path)
    data = [reader for reader in readers if not isinstance(reader, LooseReader | IdReader)]
    if unnamed := sorted(unnamed_files(doubtful, data, _may_be_a_row_s_own)):
        path = unnamed[0]
        cause, remedy = _MAY_BE_IDS if _ending(path) in IdReader.endings else _CANNOT_BE_READ
        listing.refuse(path, cause, remedy, _glob_of(unnamed))


def _may_be_data(path: str, head: bytes, is_built: bool, of_its_kind: int) -> bool:
    """For a file of no known kind of rows. `is_built` says that one of the same name is."""
    if _COMPANION.fullmatch(path) or _UNREADABLE.fullmatch(path):
        return False
    is_document = _DOCUMENT.fullmatch(path) is not None
    if _ending(path) in IdReader.endings or (not is_document and _BINARY.search(head)):
        return not (_VECTORS_OR_WEIGHTS.search(path) or _FLOAT_ARRAY.match(head))
    if is_built or _ABOUT.fullmatch(path):
        return False
    is_one_of_many = of_its_kind > _MAX_STRAY and _ending(path) != ""
    is_a_table = not is_document and is_table(head)
    return is_one_of_many or is_a_table or _NAMED_AS_DATA.fullmatch(path) is not None


def _may_be_a_row_s_own(path: str) -> bool:
    """As `17.npy` may hold the features of row 17. A row that is about `17.pdf` would lack it."""
    return not (_DOCUMENT.fullmatch(path) or named_split(stem_of(path)))


def _rows_in_zip(members: Iterable[str]) -> list[str]:
    """A zip's data files and captions; and its documents, if it is no archive of media."""
    names = [name for name in members if not _HIDDEN_IN_A_ZIP.search(name)]
    captioned = captioned_images([FileInfo(name, 0) for name in names])
    found = [*filter(reader_of, names), *(row.text.path for row in captioned)]
    documents = [name for name in names if _DOCUMENT.fullmatch(name) or name.endswith(".txt")]
    is_corpus = len(documents) > max(_MAX_STRAY, len(names) / 2)
    return found + documents if is_corpus else found


def refuse_lost_captions(
    listing: Listing, captioned: list[LooseRow], data: Sequence[FileReader]
) -> None:
    """For images in a folder that the rows of `data` describe: refuse a caption that those lack."""
    rows = (row for file in data for row in file.all_rows() if not isinstance(row, BadRow))
    cells = (cell for row in rows for cell in leaves(dict(row)))
    said = {hash(cell.strip()) for cell in cells if isinstance(cell, str)}
    captions = LooseReader(listing.store, "*", listing.media, captioned).all_rows()
    for files, row in zip(captioned, captions, strict=True):
        text = "" if isinstance(row, BadRow) else row["caption"].strip()
        # A text of numbers alone holds boxes or a class.
        lines = [line.strip() for line in text.splitlines() if not NUMBER.fullmatch(line)]
        if hash(text) not in said and not said.issuperset(map(hash, lines)):
            remedy = "put it in a row"
            # Without a table that has splits, its held-out images would be trained on.
            if len(data) == 1 and not re.search(
                "split|test|val", str(data[0].scan.columns).lower()
            ):
                remedy += f", build the captions alone with --skip-file {shlex.quote(data[0].path)}"
            cause = "is a caption that is in none of the rows about these images"
            skip = _glob_of([each.text.path for each in (files, *captioned)])
            listing.refuse(files.text.path, cause, remedy, skip)


def _glob_of(paths: Sequence[str]) -> str:
    """The first path, or if there are others of its kind in its folder, a glob for those."""
    globs = [posixpath.join(posixpath.dirname(path), f"*{_ending(path)}") for path in paths]
    return globs[0] if _ending(paths[0]) and globs.count(globs[0]) > _MAX_STRAY else paths[0]


def _ending(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def passed_over(unused: Sequence[str], data: Sequence[FileReader]) -> Iterator[NoticeCount]:
    """A notice for each of the `unused` paths, but for the media that the rows of `data` name."""
    media = {path for path in unused if media_kind(path) or _ending(path) == ".zip"}
    unnamed = unnamed_files(media, data, by_stem=bool)
    for path in unused:
        if path in unnamed:
            yield _UNNAMED_MEDIA.at(path, 0)
        elif path not in media:
            yield _UNKNOWN_KIND.at(path, 0)


def unnamed_files(
    paths: set[str], data: Sequence[FileReader], by_stem: Callable[[str], object]
) -> set[str]:
    """Those of the paths that no row of `data` names, in any cell.

    A row names a file by its name or its folder of frames. For the paths that `by_stem` accepts, a
    stem will do too, as an id from which a user's format makes the path.
    """
    unnamed = set(paths)
    zips = [path for path in paths if path.lower().endswith(".zip")]
    by_name: dict[str, list[str]] = {}
    for path in paths:
        forms = [path, posixpath.splitext(path)[0]] if by_stem(path) else [path]
        if media_kind(path) and "/" in path:
            forms.append(posixpath.dirname(path))
        for name in {suffix for form in forms for suffix in path_suffixes(f"/{form}")}:
            by_name.setdefault(name, []).append(path)
    for file in data if unnamed else ():
        has_paths = any(map(_MEDIA_COLUMN.search, file.scan.columns))
        for index, row in enumerate(file.all_rows()):
            values = [] if isinstance(row, BadRow) else list(leaves(dict(row)))
            if any(isinstance(value, bytes) and value for value in values):
                break  # this file holds its media itself
            names, media_names = _possible_paths(values)
            has_paths = has_paths or bool(media_names)
            for name in names:
                # Of files with one name, the longest matching path tells which is meant.
                exact = posixpath.normpath(posixpath.join("/", posixpath.dirname(file.path), name))
                key = next((each for each in (exact, *path_suffixes(name)) if each in by_name), "")
                if key:
                    unnamed.difference_update(by_name[key])
                    by_name[key] = []
                elif name in media_names:
                    # It is no listed file, so it may be a member of any zip.
                    unnamed.difference_update(zips)
                    zips.clear()
            if not unnamed:
                return unnamed
            # A file that has named no media so far, and has no column for it, will name none.
            if index >= ROWS_TO_SEARCH and not has_paths:
                break
    return unnamed


def _possible_paths(values: Iterable[Any]) -> tuple[set[str], set[str]]:
    """All in a row's values that could be a path, and those of them that end as media does."""
    names: set[str] = set()
    for value in values:
        text = str(value).replace("\\", "/") if isinstance(value, str | int) else ""
        if 0 < len(text) <= _MAX_SEARCHED_TEXT:
            names.update(map(posixpath.normpath, (text, *_BETWEEN_QUOTES.findall(text))))
    media_names = {name for name in names if "." in name and media_kind(name)}
    # A label or an id that repeats a component of a file's path names nothing more.
    components = {part for name in media_names for part in posixpath.splitext(name)[0].split("/")}
    return names - components, media_names
