"""Which of SOURCE's files hold rows. All that do are built, whatever mix of kinds they are.

Each step sets some files aside, and the next sees only the rest: READMEs, lists of splits, tools'
files, data files, loose rows and token ids. `unread_files` judges what is left.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from pathlib import PurePosixPath

from wds_build.config import BuildConfig
from wds_build.notices import Notice, NoticeCounter
from wds_build.readers import copies, metadata, unread_files
from wds_build.readers.cells import media_kind
from wds_build.readers.csv_file import CsvReader, is_table
from wds_build.readers.file_reader import COMPRESSED_ENDINGS, FileReader
from wds_build.readers.file_splits import FileSplits
from wds_build.readers.id_file import IdReader
from wds_build.readers.json_file import JsonReader
from wds_build.readers.json_object import FitsAFormat, ObjectReader, open_json
from wds_build.readers.layouts import (
    DOCUMENT_ENDINGS,
    LooseReader,
    LooseRow,
    bare_name,
    captioned_images,
    loose_readers,
    reader_of,
    split_ending,
)
from wds_build.readers.listing import Listing, list_source
from wds_build.readers.metadata import NO_ROWS, SplitLists
from wds_build.readers.tar_file import TarReader
from wds_build.rewrite.choice import standing_rules
from wds_build.rewrite.datasets import BuiltDataset
from wds_load.errors import DatasetError
from wds_load.format.progress import BuildPlan, NoticeCount, generation_after
from wds_load.index.build_files import read_plan
from wds_load.storage import FileInfo, open_store

_COPY = Notice("file passed over: its rows are in other files", "they are built once")
_BUILT_DATASET = Notice(
    "file passed over: part of a built dataset", "move that dataset out of SOURCE"
)

# A README, a licence or the like, which any folder may have.
_BOILERPLATE = re.compile(
    r"(?i)(.*/)?((readme|licen[cs]e|copying|notice|citation)([-_.][a-z]{2})?(\.(md|txt|rst|cff))?"
    r"|thumbs\.db|desktop\.ini)"
)
# Texts that are about the rows beside them. Among documents alone, they are documents.
_NOTES = re.compile(
    r"(?i)(.*/)?(readme.*|licen[cs]e.*|notes?|todo|change(s|log)|requirements.*|contributing|authors"
    r"|sources?|terms.*|data_?(sheet|card)|.*sums?|classes|labels|vocab|merges|urls|logs?|credits"
    r"|std(out|err)|eval_results|system_?prompt|sample_prompts)\.\w+"
)
# Names of folders that hold documents, and of those that hold a project's own texts.
_CORPUS = re.compile(r"(?i)(.*[-_ ])?(documents|books|articles|stories|texts|corpus)")
_OF_A_PROJECT = re.compile(
    r"(?i)(.*[-_ ])?(log|output|result|run|checkpoint|save|note|prompt|script|licen[cs]e)s?"
)
# That may be either.
_DOCS = re.compile(r"(?i)(.*[-_ ])?docs?")
# Beside rows of another kind, fewer texts than this do not show that their folder is a corpus.
_MIN_CORPUS = 10
_DOCUMENT_COLUMNS = {"text", "id", "url", "source", "meta", "metadata", "split"}
_JSON_ENDINGS = (".json", *(f".json{ending}" for ending in COMPRESSED_ENDINGS))


class ListedFiles:
    """SOURCE on a store: a folder, a file or a glob. `readers` has its files of rows."""

    def __init__(self, location: str, fits: FitsAFormat, settings: BuildConfig) -> None:
        self._settings = settings
        self._fits = fits
        whole = list_source(location, settings.source_root, settings.media_root)
        own, of_datasets = whole.split_off_datasets(settings.out)
        files = [file for file in own if not _is_skipped(file.path, settings.skip_files)]
        self._listing = listing = replace(whole, files=files)
        #: The files that are not yet set aside or given to a reader, by their paths.
        self._left = {file.path: file for file in files}
        #: Those that are set aside, each with its notice if it needs one.
        self._passed_over: dict[str, Notice | None] = {}
        self._set_aside((file.path for file in of_datasets), _BUILT_DATASET)
        self._by_ending = {
            file.path: kind(listing.store, file, listing.media)
            for file in files
            if (kind := reader_of(file.path))
        }
        if len(self._by_ending) > 1:
            # Choosing among them may need their scans, which a build that is under way has.
            for scan in self._plan.surveys if self._plan else ():
                if scan.path in self._by_ending:
                    self._by_ending[scan.path].recalled = scan
        self.split_lists = SplitLists()
        #: The captioned images that are left to the rows of data files.
        self._described: list[LooseRow] = []
        readers = [self._only_file(*files)] if listing.is_one_file and files else self._choose()
        if not readers:
            raise _no_rows(listing)
        self.readers = sorted(readers, key=lambda reader: reader.path)
        for file in (file for reader in readers for file in reader.parts):
            self._left.pop(file.path, None)
        self._set_aside(self._left.keys() & self._by_ending.keys(), NO_ROWS)
        self.splits = FileSplits(whole, self.readers, self.split_lists)

    def refuse_unread(self) -> None:
        """Refuse a file that is passed over, and may hold rows or captions."""
        unread_files.refuse_unread(self._listing, list(self._left.values()), self.readers)
        if self._described:
            unread_files.refuse_lost_captions(self._listing, self._described, self._data)

    @property
    def _data(self) -> list[FileReader]:
        return [reader for reader in self.readers if not isinstance(reader, LooseReader)]

    def drop_copies(
        self, contents: copies.RowContents, names_a_split: Callable[[FileReader], bool]
    ) -> None:
        """Take out of `readers` the files that repeat others, and those that Energon excludes."""
        if len(self.readers) == 1:
            return
        planned = self._plan.sources if self._plan else ()
        built = self.finished.union(file.path for file in planned)
        self.readers = [
            reader
            for reader in self.readers
            if reader.path in built or "" not in self.splits.excluded(reader.path)
        ] or self.readers
        # Such a dataset leaves out each repeated row by itself.
        if self._settings.dedupe or standing_rules(self._settings, self._base).dedupe:
            return
        repeats = copies.find_copies(self.readers, contents, names_a_split, built)
        self._set_aside(repeats, _COPY)
        self.readers = [reader for reader in self.readers if reader.path not in repeats]

    @cached_property
    def notices(self) -> list[NoticeCount]:
        """Those about the source as a whole, such as files that were passed over."""
        passed_over = sorted(self._passed_over.items())
        of_tools = (path for path, notice in passed_over if not notice)
        tables = [self._by_ending[path] for path in of_tools if path.endswith(".parquet")]
        notices = [
            *(notice.at(path, 0) for path, notice in passed_over if notice),
            *unread_files.passed_over(list(self._left), self._data),
            *metadata.columns_outside_shards(tables, self.readers),
        ]
        return list(NoticeCounter().add(notices).counts())

    # What OUT has already

    @cached_property
    def finished(self) -> set[str]:
        """The source files of the dataset in OUT."""
        return {file.path for file in self._base.manifest.sources} if self._base else set()

    @cached_property
    def _base(self) -> BuiltDataset | None:
        # What is wrong with OUT is for the build to say.
        with suppress(DatasetError):
            return BuiltDataset.find(open_store(self._settings.out)) if self._settings.out else None
        return None

    @cached_property
    def _plan(self) -> BuildPlan | None:
        if self._settings.out:
            generation = generation_after(self._base.manifest if self._base else None)
            with suppress(DatasetError):
                return read_plan(open_store(self._settings.out), generation)
        return None

    # Choosing

    def _set_aside(self, paths: Iterable[str], notice: Notice | None) -> None:
        for path in list(paths):
            self._left.pop(path, None)
            self._passed_over[path] = notice

    def _only_file(self, file: FileInfo) -> FileReader:
        store, media = self._listing.store, self._listing.media
        if file.path.lower().endswith(IdReader.endings):
            return IdReader(store, file, media)
        reader = self._by_ending.get(file.path) or self._table_in_text(file)
        if reader is None:
            return LooseReader(store, file.path, media, [LooseRow(file)])
        self.split_lists.add_neighbours(self._listing)
        if isinstance(reader, JsonReader) and file.path.lower().endswith(_JSON_ENDINGS):
            return open_json(reader, self._fits, None)[0]
        return reader

    def _choose(self) -> list[FileReader]:
        listing = self._listing
        store, media = listing.store, listing.media
        self._set_aside(filter(_BOILERPLATE.fullmatch, self._left), None)
        captioned = captioned_images(listing.files)
        captions = {row.text.path for row in captioned}
        if (self._by_ending or captioned) and len(listing.files) > 1:
            for path, file in list(self._left.items()):
                reader = self._by_ending.get(path)
                if path not in captions and self.split_lists.add(store, file, reader):
                    self._set_aside([path], None)
        texts = [file for file in self._ending_in(DOCUMENT_ENDINGS) if file.path not in captions]
        # Among many texts, which are a corpus, a table is one more document.
        for file in texts if len(texts) <= unread_files.MAX_LOOKED_AT else ():
            if table := self._table_in_text(file):
                self._by_ending[file.path] = table
        texts = [file for file in texts if file.path not in self._by_ending]

        data, doubtful = self._data_files(has_captions=bool(captioned))
        readers = [*data, *loose_readers(store, media, self._loose_rows(data, captioned, texts))]
        # Beside other rows, such files are as likely their codes or a tokenised copy.
        if not readers:
            readers = [IdReader(store, file, media) for file in self._ending_in(IdReader.endings)]
            # nanoGPT keeps its vocabulary in this file.
            self._set_aside((path for path in self._left if path.endswith("meta.pkl")), NO_ROWS)
        # With nothing else, doubtful files were meant as data. Their scan says what is wrong.
        return readers or doubtful

    def _ending_in(self, endings: tuple[str, ...]) -> list[FileInfo]:
        return [file for path, file in self._left.items() if path.lower().endswith(endings)]

    def _table_in_text(self, file: FileInfo) -> FileReader | None:
        """The reader of a `.txt` that is a spreadsheet's table, or JSON lines."""
        listing = self._listing
        if not file.path.lower().endswith(".txt") or self._settings.format_name == "text":
            return None
        head = listing.head(file)
        if unread_files.JSON_LINE.match(head):
            return JsonReader(listing.store, file, listing.media)
        return CsvReader(listing.store, file, listing.media) if is_table(head) else None

    def _data_files(self, has_captions: bool) -> tuple[list[FileReader], list[FileReader]]:
        """The readers of the files that hold rows, and of those that seem not to."""
        paths = {file.path for file in self._listing.files}
        files = [reader for path, reader in self._by_ending.items() if path in self._left]
        for path, notice in metadata.tool_files(files, paths, self._fits).items():
            self._set_aside([path], notice)
        images = {
            stem: path
            for path in sorted(paths)
            if media_kind(path) == "image"
            and f"{(stem := posixpath.splitext(path)[0])}.txt" not in paths
        }
        data: list[FileReader] = []
        doubtful: list[FileReader] = []
        for reader in (reader for reader in files if reader.path in self._left):
            has_rows = True
            if isinstance(reader, JsonReader) and reader.path.lower().endswith(_JSON_ENDINGS):
                image = images.get(split_ending(reader.path)[0])
                reader, has_rows = open_json(reader, self._fits, image)
            if has_rows and isinstance(reader, CsvReader | ObjectReader):
                has_rows = not metadata.is_bookkeeping(reader, self._fits)
            (data if has_rows else doubtful).append(reader)
        # A subset file's copies of rows go with it, unless they are all that there is.
        copied = set(metadata.subset_copies(doubtful))
        data = [reader for reader in data if reader.path not in copied] or data
        tars = [reader for reader in data if isinstance(reader, TarReader)]
        if has_captions or len(tars) < len(data):
            archives = set(filter(TarReader.holds_only_media, tars))
            data = [reader for reader in data if reader not in archives]
        objects = [reader for reader in data if isinstance(reader, ObjectReader)]
        for reader in objects:
            reader.find_images(paths)
        _refuse_two_sets_of_captions(self._listing, objects)
        return data, doubtful

    def _loose_rows(
        self, data: Sequence[FileReader], captioned: list[LooseRow], texts: list[FileInfo]
    ) -> list[LooseRow]:
        """The captioned images and the documents, but for those that belong to `data`'s rows."""
        notes = {file.path for file in texts if _NOTES.fullmatch(file.path)}
        # Where most texts have no image, they are documents, and the few images illustrate them.
        with_image = Counter(_folder(row.text) for row in captioned)
        without = Counter(_folder(file) for file in texts if file.path not in notes)
        illustrated = {
            row for row in captioned if with_image[_folder(row.text)] < without[_folder(row.text)]
        }
        captioned = [row for row in captioned if row not in illustrated]
        if data or captioned:
            self._set_aside(notes, NO_ROWS)
            texts = [file for file in texts if file.path not in notes]
        if data and (captioned or texts):
            paths = {row.files[0].path for row in captioned} | {file.path for file in texts}
            may_make_paths = self._settings.columns or self._settings.format
            unnamed = unread_files.unnamed_files(paths, data, lambda path: may_make_paths)
            owned = set(map(posixpath.dirname, paths - unnamed))
            self._described = [row for row in captioned if _folder(row.text) in owned]
            self._set_aside((row.text.path for row in self._described), NO_ROWS)
            captioned = [row for row in captioned if _folder(row.text) not in owned]
            texts = [file for file in texts if file.path in unnamed]
        if texts:
            _refuse_doubtful_texts(self._listing, texts, data, captioned)
        texts = sorted({*texts, *(row.text for row in illustrated)}, key=lambda file: file.path)
        return [*captioned, *map(LooseRow, texts)]


def _is_skipped(path: str, globs: Sequence[str]) -> bool:
    """Whether a glob of `--skip-file` matches the path, or a folder in which it lies."""
    return any(
        path == glob or fnmatchcase(path, glob) or path.startswith(glob.rstrip("/") + "/")
        for glob in globs
    )


def _refuse_two_sets_of_captions(listing: Listing, objects: list[ObjectReader]) -> None:
    """Karpathy's file splits COCO's images anew, so COCO's own would train on its test images."""
    objects = [reader for reader in objects if reader.images]
    with_splits = [reader for reader in objects if "split" in reader.scan.columns]
    for first, other in product(with_splits, objects):
        if other not in with_splits and not first.images.isdisjoint(other.images):
            cause = f"has images for which {first.path} has captions and splits"
            listing.refuse(other.path, cause, "name one of them as SOURCE")


def _refuse_doubtful_texts(
    listing: Listing, texts: list[FileInfo], data: Sequence[FileReader], captioned: list[LooseRow]
) -> None:
    """Refuse a text that is as likely a note or a caption as a document."""
    folders_of_rows = {f"/{_folder(row.text)}/" for row in captioned}
    for reader in data:
        holds_documents = {"text"} <= set(reader.scan.columns) <= _DOCUMENT_COLUMNS
        if not holds_documents:
            folders_of_rows.add(f"/{_folder(reader.file)}/")
    for folder, first in {_folder(file): file for file in reversed(texts)}.items():
        start = f"/{folder}/" if folder else "/"
        if any(each.startswith(start) for each in folders_of_rows):
            cause = "lies beside other rows, and may be a note or a caption with no image"
            listing.refuse(first.path, cause, "give documents a folder of their own")
    with_caption = {row.image for row in captioned}
    media = (file for file in listing.files if media_kind(file.path) and file not in with_caption)
    stems = {bare_name(file.path) for file in media}
    namesakes = [file for file in texts if bare_name(file.path) in stems]
    if 2 * len(namesakes) > len(texts):
        cause = "has the name of an image or a video, and would be built without it"
        remedy = "put each caption beside its image, or list both in a metadata.csv"
        listing.refuse(namesakes[0].path, cause, remedy)
    if data or captioned:
        files = [*(reader.file for reader in data), *(row.text for row in captioned)]
        _refuse_stray_texts(listing, texts, files, _MIN_CORPUS if folders_of_rows else 0)


def _refuse_stray_texts(
    listing: Listing, texts: list[FileInfo], files_of_rows: list[FileInfo], fewest: int
) -> None:
    """Judge each tree of folders that has texts and no other rows, by its names and its size."""
    with_rows = {folder for file in files_of_rows for folder in PurePosixPath(file.path).parents}
    manuals = _manuals(listing.files)
    trees: dict[PurePosixPath, list[tuple[str, list[str]]]] = {}
    for file in texts:
        if own := [each for each in PurePosixPath(file.path).parents if each not in with_rows]:
            named = [
                str(each) for each in own if each in manuals or _OF_A_PROJECT.fullmatch(each.name)
            ]
            trees.setdefault(own[-1], []).append((file.path, named))
    cause = "may be a note or a log, and would be trained on with the other rows"
    remedy = "if it is a document, move it to a folder documents/ at the top of SOURCE"
    for top, members in trees.items():
        for path, named in () if _CORPUS.fullmatch(top.name) else members:
            if named or len(members) < fewest:
                skip = f"{named[-1]}/*{posixpath.splitext(path)[1]}" if named else path
                listing.refuse(path, cause, remedy, skip)


def _manuals(files: Sequence[FileInfo]) -> set[PurePosixPath]:
    """The folders `docs/`, but for those of many plain texts and nothing else: they are corpora."""
    endings: dict[PurePosixPath, list[str]] = {}
    for path in (PurePosixPath(f.path) for f in files if not _BOILERPLATE.fullmatch(f.path)):
        for folder in (each for each in path.parents if _DOCS.fullmatch(each.name)):
            endings.setdefault(folder, []).append(path.suffix.lower())
    return {each for each, own in endings.items() if len(own) < _MIN_CORPUS or {*own} != {".txt"}}


def _folder(file: FileInfo) -> str:
    return posixpath.dirname(file.path)


def _no_rows(listing: Listing) -> DatasetError:
    message = f"{listing.shown} has no parquet, JSON, Arrow, tar, CSV or text file of rows"
    endings = sorted({posixpath.splitext(file.path)[1] for file in listing.files} - {""})
    if endings:
        message += f", only {', '.join(endings[:10])}"
    if any(map(media_kind, endings)):
        message += ". Images need a metadata.csv with file_name, or a .txt beside each"
    return DatasetError(message)
