"""Taking an image's codes from a build that already has them, so that it is not encoded again.

Every sample stores a *code key* for each image: a hash of the encoder and of the very pixels that
it was given. An image is decoded and resized as in any build, and its key is then looked up. So it
makes no difference where its row has moved, and other image settings simply give other keys.

The lenders are the dataset that `--reuse` names, finished or not, and the units of an earlier
release's build that this one resumes. Whatever is damaged in them is encoded again.
"""

import hashlib
import io
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from wds_build.config import BuildConfig
from wds_build.options import Affects
from wds_build.pipeline.sample_builder import PendingSample
from wds_build.rewrite.content import stored_images
from wds_build.rewrite.datasets import (
    BuiltDataset,
    is_outdated,
    is_rewrite,
    unless_damaged,
)
from wds_build.run.job import Job
from wds_load.errors import DatasetError, StoreError
from wds_load.format import tar
from wds_load.format.manifest import Manifest, Recipe, dump_json
from wds_load.format.progress import BuildPlan, FileRange, PartialShard, generation_after
from wds_load.format.record import decode_sample
from wds_load.format.sample import Sample
from wds_load.format.tables import HASH_BYTES, Table
from wds_load.index.build_files import done_units, read_markers, read_partial_sidecar, read_plan
from wds_load.index.integrity import Member, TarWalk
from wds_load.layout.settings import TEMPLATES
from wds_load.migrations.builds import earlier_keys, prepare_images_alike, read_rows_alike
from wds_load.storage import CancellableExecutor, Store, open_store


@dataclass(frozen=True)
class Lender:
    """A dataset, or the finished units of a build."""

    store: Store
    recipe: Manifest | BuildPlan
    #: Whether this build continues it. The files that its rows name then count as unchanged.
    is_resumed: bool = False

    def shards(self) -> Iterator[PartialShard]:
        if isinstance(self.recipe, BuildPlan):
            done = done_units(self.store, self.recipe)
            for marker in read_markers(self.store, self.recipe, done):
                yield from marker.partial_shards
            return
        for shard in self.recipe.shards:
            yield PartialShard(0, shard, FileRange.whole(shard.tar), FileRange.whole(shard.index))


def open_lenders(location: str | None) -> list[Lender]:
    """What `--reuse` names: the dataset there, if any, and then the build that is under way."""
    if location is None:
        return []
    store = open_store(location)
    dataset = BuiltDataset.find(store)
    manifest = dataset.manifest if dataset else None
    plan = read_plan(store, generation_after(manifest))
    recipes = [manifest, plan, *(plan.earlier if plan else ())]
    if not any(recipes):
        raise DatasetError(f"--reuse {store.url} is not a dataset or a build: check the path")
    return [Lender(store, recipe) for recipe in recipes if recipe]


def with_flags_of(old: Recipe, config: BuildConfig, *affects: Affects) -> BuildConfig:
    """The config with that build's value for the options that are not given: all, or some kinds.

    Options that a dataset stores only by their effect are left as they are, and so is a user's row
    format, since only the user may have a module imported.
    """
    stored = old.settings | old.layout
    flags = {o.name: stored.get(o.name) for o in config.options(*affects) if not o.by_content}
    flags["columns"] = tuple(dict(stored.get("columns") or {}).items())
    flags["format"] = None if stored.get("format_code") else stored.get("format")
    if not config.join:
        flags["join_on"] = None
    if config.append:
        flags |= dict.fromkeys(("split", "split_of", "limit"))  # they were of the earlier files
    if not affects:
        flags["model"] = old.model
        flags["template"] = stored["template"] if stored["template"] in TEMPLATES else None
    return config.with_defaults(flags)


def encoder_hash(recipe: Recipe) -> bytes:
    """A hash of all that decides the codes of given pixels."""
    vision = recipe.vision
    # The rest of the geometry only decides which pixels the encoder is given.
    geometry = replace(vision.geometry, min_pixels=0, max_pixels=0, processor={})
    described = [replace(vision, geometry=geometry), recipe.settings.get("dtype")]
    return hashlib.sha256(dump_json(described)).digest()


def with_code_keys(encoder: bytes, pending: PendingSample) -> PendingSample:
    """The sample with a key for each image that needs codes. `encoder` is an `encoder_hash`."""
    if pending.earlier:
        pending = replace(pending, earlier=[with_code_keys(encoder, e) for e in pending.earlier])
    keyed = {}
    for index, picture in pending.pictures.items():
        if picture.pixels is not None:
            state = xxhash.xxh3_128(encoder + repr(picture.pixels.shape).encode())
            state.update(np.ascontiguousarray(picture.pixels).data)
            keyed[index] = replace(picture, code_key=state.digest())
    return replace(pending, pictures={**pending.pictures, **keyed}) if keyed else pending


class _StoredMember(NamedTuple):
    """Where a lender has a sample: its member's offset in a file, and the size of its record."""

    lender: int
    path: str
    start: int
    size: int
    #: In decimal, since it is too large for SQLite's integers.
    checksum: str


class CodeReuse:
    """Gives each image of a build its code key, and its codes if a lender has them. Thread-safe.

    `recipe` is the build's plan, or the manifest of a dataset that is being repaired.
    """

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._builder = job.builder
        self._recipe = recipe
        self._encoder_hash = encoder_hash(recipe)
        resumed = [Lender(job.out, plan, True) for plan in getattr(recipe, "earlier", ())]
        self.lenders = [*resumed, *open_lenders(job.config.reuse)]
        self._has_outdated = any(is_outdated(lender.recipe) for lender in self.lenders)
        self._index: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def __call__(self, pending: PendingSample) -> PendingSample:
        pending = with_code_keys(self._encoder_hash, pending)
        if not self.lenders:
            return pending
        # A row's images are mostly in one stored sample, which is then read once.
        read_codes = cache(self._read_codes)
        # By code key. An earlier release made one sample of a row, which is most like its last.
        lent: dict[bytes, bytes] = {}

        def with_lent_codes(own: PendingSample) -> PendingSample:
            pictures = dict(own.pictures)
            old_keys = self._earlier_keys(own) if self._has_outdated and own.to_encode else {}
            for index, picture in own.pictures.items():
                if picture.pixels is None:
                    continue
                key = picture.code_key
                for member, image in self._find([key, *old_keys.get(index, ())]):
                    if key not in lent and (codes := read_codes(member)):
                        lent[key] = codes[image]
                if key in lent:
                    pictures[index] = replace(picture, pixels=None, codes=lent[key])
            return replace(own, pictures=pictures)

        last = with_lent_codes(pending)
        return replace(last, earlier=[with_lent_codes(each) for each in pending.earlier])

    def _earlier_keys(self, pending: PendingSample) -> dict[int, list[bytes]]:
        """By picture, the keys under which an earlier release's dataset may have its codes."""
        vision = self._recipe.vision
        bytes_a_pixel = vision.codes.position_bytes / (3 * vision.geometry.step**2)
        zeros = [bytes(round(pixels.size * bytes_a_pixel)) for pixels in pending.to_encode]
        sample = self._builder.finish(pending, zeros)
        origin = pending.origin
        receipt = pending.receipt
        cells = receipt.cells if receipt.files else origin.row_hash
        indices = [index for sequence in pending.uses for index in sequence]
        keys: dict[int, list[bytes]] = {}
        for row in (origin.row_hash, _resumed_row(cells, origin.file)):
            for key, number in earlier_keys(sample, row, not self._recipe.settings["group_by"]):
                keys.setdefault(indices[number], []).append(key)
        # Those releases gave such an image other pixels.
        return {index: own for index, own in keys.items() if not pending.pictures[index].is_adapted}

    def _find(self, keys: Sequence[bytes]) -> Iterator[tuple[_StoredMember, int]]:
        """For each key that a lender has, a sample and the number of that image in it."""
        for key in keys:
            with self._lock:
                self._index = self._index or self._make_index()
                found = self._index.execute("SELECT * FROM images WHERE key = ?", (key,)).fetchone()
            if found:
                _, image, *member = found
                yield _StoredMember(*member), image

    def _read_codes(self, member: _StoredMember) -> list[bytes]:
        """The codes of each image of a stored sample. Empty if that is damaged."""
        store = self.lenders[member.lender].store
        with unless_damaged():
            end = member.start + tar.member_bytes(member.size)
            data = memoryview(store.read_range(member.path, member.start, end))
            if tar.member_checksum(data) == int(member.checksum):
                sides = decode_sample(data[tar.BLOCK : tar.BLOCK + member.size]).sequences
                return [bytes(image.array) for side in sides for image in stored_images(side)]
        return []

    def _make_index(self) -> sqlite3.Connection:
        # With no name, SQLite keeps the table in a temporary file and a few megabytes of memory.
        index = sqlite3.connect("", check_same_thread=False)
        try:
            index.execute("CREATE TABLE images (key, image, lender, path, start, size, checksum)")
            for number in range(len(self.lenders)):
                rows = self._index_rows(number)
                index.executemany("INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            index.execute("CREATE INDEX by_key ON images (key)")
        except sqlite3.OperationalError as error:
            cause = f"the stored images could not be listed in a temporary file: {error}"
            raise StoreError(f"{cause}. Free some space, or set TMPDIR") from None
        return index

    def _index_rows(self, number: int) -> Iterator[tuple[object, ...]]:
        """For each key of each image of a lender: the key, the image's number and its member."""
        lender = self.lenders[number]
        shards = (each for each in lender.shards() if each.shard.positions)
        for shard, sidecar in _sidecars(lender.store, shards):
            keys = _stored_keys(sidecar)
            if is_outdated(lender.recipe) and not sidecar.code_keys:
                keys = self._keys_of_outdated(lender, shard.tar, sidecar)
            starts = (sidecar.column("offset") + (shard.tar.offset - tar.BLOCK)).tolist()
            sizes = sidecar.column("size").tolist()
            checksums = sidecar.column("checksum").tolist()
            path = shard.tar.file.path
            for key, row, image in keys:
                yield key, image, number, path, starts[row], sizes[row], str(checksums[row])

    def _keys_of_outdated(
        self, lender: Lender, shard: FileRange, sidecar: Table
    ) -> Iterator[tuple[bytes, int, int]]:
        """As `_stored_keys`, for an earlier release's shard. This reads all of its samples."""
        old = lender.recipe
        if encoder_hash(old) != self._encoder_hash or not prepare_images_alike(old, self._recipe):
            return
        # A rewrite may have encoded kept images again, which its samples do not say.
        by_group = not (is_rewrite(old) or old.settings.get("group_by"))
        by_row = not is_rewrite(old) and read_rows_alike(old, self._recipe)
        rows = {offset - tar.BLOCK: row for row, offset in enumerate(sidecar.column("offset"))}
        for start, sample in _intact_samples(lender.store, shard):
            row_key = sample.record["row_hash"] if by_row else None
            if lender.is_resumed:
                row_key = _resumed_row(sample.record["row_hash"], sample.record["file"])
            for key, image in earlier_keys(sample, row_key, by_group):
                yield key, rows[start], image


def _resumed_row(cells: bytes, file: str) -> bytes:
    """What identifies a row of a resumed build. Equal paths in other folders name other files."""
    return cells + file.encode(errors="replace")


def _intact_samples(store: Store, shard: FileRange) -> Iterator[tuple[int, Sample]]:
    """The samples of a tar that can be read, each after the offset of its member."""
    with unless_damaged():
        for member in TarWalk.of_stored(store, shard.file.path, shard.size, shard.offset):
            if isinstance(member, Member):
                with unless_damaged():
                    yield member.start, member.decode()[0]


def _sidecars(store: Store, shards: Iterable[PartialShard]) -> Iterator[tuple[PartialShard, Table]]:
    """The shards whose sidecars are intact, with those. A few are read at a time."""

    def read(shard: PartialShard) -> tuple[PartialShard, Table] | None:
        with unless_damaged():
            return shard, read_partial_sidecar(store, shard)
        return None

    with CancellableExecutor(store.concurrency) as pool:
        yield from filter(None, pool.map_ahead(read, shards, store.concurrency))


def _stored_keys(sidecar: Table) -> Iterator[tuple[bytes, int, int]]:
    """Each code key of a shard, with its sample's row in the sidecar and its image's number."""
    keys = io.BytesIO(sidecar.code_keys)
    for row, count in enumerate(sidecar.column("images").tolist()):
        for image in range(count):
            if any(key := keys.read(HASH_BYTES)):
                yield key, row, image
