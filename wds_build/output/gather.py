"""Gathering shards' sidecars into the pieces of a dataset's index."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table, encode_table, join_tables
from wds_load.format.manifest import FileRef, Piece, Shard
from wds_load.format.shard_list import TABLE_SHARDS, shard_table
from wds_load.index.dataset_files import read_sidecar
from wds_load.storage import Store, Transfers

# A loader shuffles whole pieces into an era, and 64 random ones stand well for a dataset.
PIECE_SAMPLES = 1 << 16
# The Hub allows 10,000 files in a folder.
_FOLDER_PIECES = 4000


def read_sidecars(store: Store, shards: Sequence[Shard]) -> Iterator[Table]:
    """The shards' sidecar tables, in order. A few are read at a time."""
    with Transfers(store.concurrency) as pool:
        for start in range(0, len(shards), store.concurrency):
            some = shards[start : start + store.concurrency]
            yield from pool.map(partial(read_sidecar, store), some)


def write_index(
    store: Store, sidecars: Iterable[Table], earlier: Sequence[Piece] = ()
) -> tuple[Piece, ...]:
    """Write pieces for the sidecars, one at a time, and return them after the `earlier` ones."""
    pieces, held, samples = list(earlier), list[Table](), 0
    for table in sidecars:
        if held and samples + len(table) > PIECE_SAMPLES:
            pieces.append(write_piece(store, held, _folder(len(pieces))))
            held, samples = [], 0
        held.append(table)
        samples += len(table)
    return (*pieces, write_piece(store, held, _folder(len(pieces)))) if held else tuple(pieces)


def write_shard_tables(
    store: Store, shards: Sequence[Shard], earlier: Sequence[FileRef] = ()
) -> tuple[FileRef, ...]:
    """The `earlier` tables of shards, and one for each further full run of them."""
    files = list(earlier)
    while len(run := shards[len(files) * TABLE_SHARDS :][:TABLE_SHARDS]) == TABLE_SHARDS:
        files.append(_write(store, "index/shards", shard_table(run)))
    return tuple(files)


def write_piece(store: Store, sidecars: Sequence[Table], folder: str) -> Piece:
    """Write the index's two tables, the counts and the keys, for a run of shards."""
    counts = _write(store, f"{folder}/counts", join_tables(sidecars, COUNT_COLUMNS))
    keys = _write(store, f"{folder}/keys", join_tables(sidecars, KEY_COLUMNS))
    return Piece(len(sidecars), counts, keys)


def _folder(piece: int) -> str:
    return f"index{piece // _FOLDER_PIECES or ''}"


def _write(store: Store, stem: str, table: Table) -> FileRef:
    data = encode_table(table)
    file = FileRef.of(f"{stem}-{{hash}}.table", data)
    store.write(file.path, data)
    return file
