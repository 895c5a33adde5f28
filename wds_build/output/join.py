"""Joining fragments, the small shards that each unit leaves, into shards of a proper size."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate

from wds_build.output.shard_writer import Archive, PackedShard
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format import tar
from wds_load.format.index import SIDECAR_COLUMNS, join_tables
from wds_load.format.manifest import FileRef, Shard
from wds_load.index.dataset_files import read_file, read_sidecar
from wds_load.storage import Transfers
from wds_load.storage.piles import PiledStore
from wds_load.terminal import Progress

# Each holds one fragment in memory, and one shard in a temporary file.
_THREADS = 4


class DamagedFragment(DatasetError):
    """A fragment's tar or sidecar, its `file`, is not as its unit wrote it."""

    def __init__(self, file: FileRef) -> None:
        super().__init__(f"{file.path} is damaged")
        self.file = file


def join_shards(store: PiledStore, fragments: Iterable[Shard], shard_size: int) -> list[Shard]:
    runs = _plan_runs(fragments, shard_size)
    shards: list[Shard] = []
    with Transfers(_THREADS) as pool, Progress(len(runs), "shards") as progress:
        for shard in pool.map(partial(_join, store), runs):
            shards.append(shard)
            progress.update(len(shards))
    return shards


def is_final(fragment: Shard, shard_size: int) -> bool:
    """One over half full stays as it is, and is not read."""
    return 2 * fragment.tar.size > shard_size


def _plan_runs(fragments: Iterable[Shard], shard_size: int) -> list[list[Shard]]:
    """The fragments of each shard. Of each split of each task, one may be under half full."""
    runs: list[list[Shard]] = []
    filling: dict[tuple[str, str], tuple[list[Shard], int]] = {}
    for fragment in fragments:
        if is_final(fragment, shard_size):
            runs.append([fragment])
            continue
        key, members = (fragment.task, fragment.split), fragment.tar.size - len(tar.END)
        run, size = filling.get(key, ([], shard_size))
        if size + members > shard_size:
            run, size = [], len(tar.END)
            runs.append(run)
        run.append(fragment)
        filling[key] = run, size + members
    return runs


def _join(store: PiledStore, run: Sequence[Shard]) -> Shard:
    if len(run) == 1 and not store.is_piled(run[0].tar.path):
        return run[0]
    archive, tables = Archive(), []
    starts = accumulate((fragment.tar.size - len(tar.END) for fragment in run), initial=0)
    for fragment, start in zip(run, starts, strict=False):
        with _naming_damage(fragment.tar):
            archive.write(memoryview(read_file(store, fragment.tar))[: -len(tar.END)])
        with _naming_damage(fragment.index):
            table = read_sidecar(store, fragment)
        moved = {**table.stored, "offset": table.column("offset") + start}
        tables.append(replace(table, stored=moved))
    joined = join_tables(tables, SIDECAR_COLUMNS)
    return PackedShard(run[0].task, run[0].split, archive, joined).store(store)


@contextmanager
def _naming_damage(file: FileRef) -> Iterator[None]:
    try:
        yield
    except (MissingFileError, StoreError):
        raise
    except DatasetError as error:
        raise DamagedFragment(file) from error
