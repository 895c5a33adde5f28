"""The table of containers that are one file each. Folders of rows are in `folders`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from wds_build.readers import arrow_file, compression, csv_file, json_file, parquet, tar_file
from wds_build.readers.cells import Row
from wds_build.readers.survey import Block, Survey
from wds_build.trajectory import BadRow
from wds_load.storage import FileInfo, Store


@dataclass(frozen=True)
class Container:
    """`read_rows` starts at the first of the blocks, and may go on past the last.

    A `stream` has no footer: its survey is a pass over the file, so the plan keeps the result.
    """

    endings: tuple[str, ...]
    survey: Callable[[Store, FileInfo], Survey]
    read_rows: Callable[[Store, FileInfo, Survey, Sequence[Block]], Iterator[Row | BadRow]]
    stream: bool = True


PARQUET = Container((".parquet", ".pq"), parquet.survey, parquet.read_rows, stream=False)
JSON = Container((".jsonl", ".ndjson", ".json"), json_file.survey, json_file.read_rows)
ARROW = Container((".arrow", ".feather"), arrow_file.survey, arrow_file.read_rows)
TAR = Container((".tar", ".tgz"), tar_file.survey, tar_file.read_rows)
CSV = Container((".csv", ".tsv"), csv_file.survey, csv_file.read_rows)
CONTAINERS = (PARQUET, JSON, ARROW, TAR, CSV)

_BY_ENDING = {
    ending + packed: container
    for container in CONTAINERS
    for ending in container.endings
    for packed in ("", *compression.ENDINGS * container.stream)
}
ENDINGS = tuple(_BY_ENDING)


def container_of(path: str) -> Container | None:
    parts = path.lower().rsplit(".", 2)[1:]
    return _BY_ENDING.get("." + ".".join(parts)) or _BY_ENDING.get("." + "".join(parts[-1:]))
