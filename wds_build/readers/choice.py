"""Which of a folder's files hold its rows. A folder has one layout: the first of these that it has.

    parquet and JSON, Arrow, tars, images with captions, CSV, documents

So the README, the statistics and the archive of images that lie beside the data never become rows.
"""

import posixpath
from collections.abc import Sequence

from wds_build.readers import compression
from wds_build.readers.files import is_paperwork, media_kind
from wds_build.readers.folders import DOCUMENT_ENDINGS, Entry
from wds_build.readers.metadata import Probe, without_metadata
from wds_build.readers.table import ARROW, CSV, JSON, PARQUET, TAR, Container, container_of
from wds_load.storage import FileInfo


def choose(files: Sequence[FileInfo], probe: Probe) -> tuple[list[FileInfo], list[Entry], set[str]]:
    """Returns the data files, or else the entries that are a row each, and the metadata's paths."""
    candidates = _without_packed_copies([file for file in files if container_of(file.path)], probe)
    kept, expected, doubtful = without_metadata(candidates, files, probe)

    def of(*containers: Container) -> list[FileInfo]:
        return [file for file in kept if container_of(file.path) in containers]

    if chosen := of(PARQUET, JSON) or of(ARROW):
        return chosen, [], expected
    tars, tables = of(TAR), of(CSV)
    # A tar of media alone is the archive that a table's rows name.
    if tars and not (tables and {*probe.survey(tars[0]).columns} <= {"id", "image", "video"}):
        return tars, [], expected
    captioned, documents = _entries(files)
    described = any(posixpath.basename(file.path).startswith("metadata.") for file in tables)
    if captioned and len(captioned) >= len(documents) and not described:
        return [], captioned, expected
    if tables or not documents:
        # With nothing else, those were meant as data, and a survey will say what is wrong.
        return tables or doubtful, [], expected
    return [], documents, expected


def _without_packed_copies(files: list[FileInfo], probe: Probe) -> list[FileInfo]:
    """Drop compressed duplicates of a data file, unless the build in OUT already has them."""
    paths, forms = {file.path for file in files}, ("", *compression.ENDINGS)

    def is_copy(path: str) -> bool:
        stem, ending = posixpath.splitext(f"{path[:-4]}.tar.gz" if path.endswith(".tgz") else path)
        before = forms[: forms.index(ending.lower())] if ending.lower() in forms else ()
        return any(stem + form in paths for form in before)

    return [file for file in files if not is_copy(file.path) or probe.built(file)]


def _entries(files: Sequence[FileInfo]) -> tuple[list[Entry], list[Entry]]:
    """The images that have a caption beside them, and the texts that are no image's caption."""
    texts = [file for file in files if file.path.lower().endswith(DOCUMENT_ENDINGS)]
    by_stem = {file.path[:-4]: file for file in texts if file.path.lower().endswith(".txt")}
    captioned = [
        Entry(caption, file)
        for file in files
        if media_kind(file.path) == "image"
        and (caption := by_stem.get(posixpath.splitext(file.path)[0]) or by_stem.get(file.path))
    ]
    captions = {entry.text for entry in captioned}
    documents = [file for file in texts if not is_paperwork(file.path)]
    if len(captioned) >= len({*documents} - captions):
        documents = [file for file in documents if file not in captions]
    return captioned, [Entry(file) for file in documents]
