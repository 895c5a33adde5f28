"""The samples that a rewrite keeps.

`--subset`, `--exclude` and `--where` are decided from the index alone. `--decontaminate` and
`--dedupe` take a pass over the samples, whose result the plan keeps.
"""

import base64
import hashlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import count, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from wds_build.config import BuildConfig
from wds_build.media.images import StoredCodes
from wds_build.rewrite.inputs import InputDataset, stored_images, trajectory_of
from wds_build.rows.kept_columns import Joined, JoinedFile
from wds_build.trajectory import Video
from wds_load.errors import DatasetError, UsageError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.filters import parse_where, subset_rows
from wds_load.index.selection import Selection
from wds_load.reading.samples import read_samples
from wds_load.terminal import Progress

Mask = NDArray[np.bool_]


class LeftOut(StrEnum):
    """Why a sample is left out, as the dataset stores it. The first that applies counts."""

    SUBSET = "--subset"
    EXCLUDE = "--exclude"
    WHERE = "--where"
    IMAGE = "--decontaminate, for an image"
    PROMPT = "--decontaminate, for the prompt"
    DUPLICATE = "--dedupe"


# A reason's number in `Choice._reasons`.
_KEPT = 0
_NUMBERS = {reason: number for number, reason in enumerate(LeftOut, 1)}
_BY_CONTENT = (LeftOut.IMAGE, LeftOut.PROMPT, LeftOut.DUPLICATE)


class Choice:
    """Which of the datasets' samples are kept. Shards and rows are numbered as in `catalog`."""

    def __init__(self, config: BuildConfig, inputs: Sequence[InputDataset], joined: Joined) -> None:
        self._config = config
        self._inputs = inputs
        #: The datasets that `--decontaminate` names.
        self.held_out = [InputDataset.open(location) for location in config.decontaminate]
        for dataset, other in product(inputs, self.held_out):
            _check_comparable(dataset, other)
        # Their tokenizers and templates may differ, which those of a list that is loaded may not.
        recipe = inputs[0].manifest.recipe()
        self.catalog = Catalog([(each.store, replace(each.manifest, **recipe)) for each in inputs])
        #: For each shard, the number of its dataset.
        self.dataset_of = [n for n, each in enumerate(inputs) for _ in each.manifest.shards]
        self._reasons = np.full(len(self.catalog), _KEPT, np.uint8)
        for reason, mask in _left_out_by_index(self.catalog, config, joined):
            self._reasons[mask & (self._reasons == _KEPT)] = _NUMBERS[reason]
        #: For each shard, what an earlier run's pass has found.
        self.saved: Sequence[Mapping[str, str]] | None = None
        #: For each kept row whose id is taken, how many earlier rows have that id.
        self.repeats: dict[int, int] = {}
        self._is_decided = False
        self._lock = threading.Lock()

    @property
    def needs_pass(self) -> bool:
        return bool(self.held_out) or self._config.dedupe

    def kept_mask(self, shard: int) -> Mask:
        # Not decided before it is needed, since a build that has begun has it in its plan.
        with self._lock:
            if not self._is_decided:
                self._decide()
                self._is_decided = True
        return np.asarray(self._reasons_in(shard) == _KEPT)

    def kept_rows(self, shard: int) -> Ints:
        return np.asarray(self.catalog.shard_starts[shard] + np.flatnonzero(self.kept_mask(shard)))

    def left_out(self, shards: Iterable[int]) -> dict[str, int]:
        """How many samples of those shards each reason has left out."""
        counts = np.zeros(len(LeftOut) + 1, np.int64)
        for shard in shards:
            counts += np.bincount(self._reasons_in(shard), minlength=len(counts))
        return {reason.value: int(counts[n]) for reason, n in _NUMBERS.items() if counts[n]}

    def save(self, shard: int) -> dict[str, str]:
        """The pass's result for the plan: by reason, a bit in base64 for each sample."""
        masks = {reason: self._reasons_in(shard) == _NUMBERS[reason] for reason in _BY_CONTENT}
        return {
            reason.value: base64.b64encode(np.packbits(mask).tobytes()).decode()
            for reason, mask in masks.items()
            if mask.any()
        }

    def _reasons_in(self, shard: int) -> NDArray[np.uint8]:
        """A view of the shard's part of `_reasons`."""
        starts = self.catalog.shard_starts
        return self._reasons[starts[shard] : starts[shard + 1]]

    def _decide(self) -> None:
        if self.needs_pass and self.saved is not None:
            self._restore(self.saved)
        elif self.needs_pass:
            self._pass_over_samples()
        kept = np.flatnonzero(self._reasons == _KEPT)
        if not len(kept):
            by_reason = self.left_out(range(len(self.dataset_of)))
            counts = ", ".join(f"{n:,} by {reason}" for reason, n in by_reason.items())
            raise DatasetError(f"every sample is left out, so there is no dataset: {counts}")
        if len(self._inputs) > 1:
            self.repeats = self._find_repeated_ids(kept)

    def _restore(self, saved: Sequence[Mapping[str, str]]) -> None:
        for shard, left_out in enumerate(saved):
            reasons = self._reasons_in(shard)
            for reason, text in left_out.items():
                packed = np.frombuffer(base64.b64decode(text), np.uint8)
                mask = np.unpackbits(packed, count=len(reasons)).astype(bool)
                reasons[mask] = _NUMBERS[LeftOut(reason)]

    def _pass_over_samples(self) -> None:
        rows = np.flatnonzero(self._reasons == _KEPT)
        # A copy, so that a pass that fails changes nothing.
        reasons = self._reasons.copy()
        held_out = _HeldOutContent(self.held_out)
        seen: set[bytes] = set()
        found = zip(
            rows, self.catalog.shard_of(rows), read_samples(self.catalog, rows), strict=True
        )
        with Progress(len(rows), "samples") as progress:
            for done, (row, shard, sample) in enumerate(found, 1):
                dataset = self._inputs[self.dataset_of[shard]]
                reason = held_out.reason(sample, dataset) if self.held_out else None
                if reason is None and self._config.dedupe:
                    keys = _content_keys(sample, dataset)
                    reason = None if seen.isdisjoint(keys) else LeftOut.DUPLICATE
                    seen |= keys
                if reason:
                    reasons[row] = _NUMBERS[reason]
                progress.update(done)
        self._reasons = reasons

    def _find_repeated_ids(self, rows: Ints) -> dict[int, int]:
        catalog = self.catalog
        ids = ids_of(catalog)[rows]
        order = np.argsort(ids, kind="stable")
        rows = rows[order]
        ids = ids[order]
        earlier = np.arange(len(ids)) - ids.searchsorted(ids)
        taken = np.flatnonzero(earlier)
        if len(taken) and not self._config.new_ids:
            pair = rows[taken[0] - 1 : taken[0] + 1]
            urls = [self._inputs[self.dataset_of[n]].store.url for n in catalog.shard_of(pair)]
            raise DatasetError(
                f"{len(taken):,} sample ids collide, such as "
                f"{catalog.keys.sample_ids(pair)[0]} of {' and '.join(urls)}. An id comes "
                "from a task, a file's name and a row, so datasets that were built from files of "
                "one name share ids. Add --new-ids to give the later samples others, or --dedupe "
                "if they are the same samples"
            )
        return dict(zip(rows[taken].tolist(), earlier[taken].tolist(), strict=True))


def ids_of(catalog: Catalog) -> NDArray[np.bytes_]:
    return catalog.keys.column("id").view("S12")


# From the index.


def where_filter(where: Any) -> Any:
    """The command's conditions, or a Python caller's, in pyarrow's notation."""
    if not isinstance(where, list | tuple):
        return where
    conditions: list[Any] = []
    for given in where:
        conditions += parse_where(given) if isinstance(given, str) else [given]
    return conditions


def _left_out_by_index(
    catalog: Catalog, config: BuildConfig, joined: Joined
) -> Iterator[tuple[LeftOut, Mask]]:
    """Each filter that is given, with a mask of the samples that it would leave out."""
    if config.subset is not None:
        yield LeftOut.SUBSET, ~_mask_of(catalog, subset_rows(catalog, config.subset))
    if config.exclude is not None:
        try:
            yield LeftOut.EXCLUDE, _mask_of(catalog, subset_rows(catalog, config.exclude))
        except DatasetError as error:
            raise DatasetError(f"--exclude: {error}") from None
    if config.where is not None:
        yield LeftOut.WHERE, ~_meets(catalog, where_filter(config.where), joined)


def _meets(catalog: Catalog, where: Any, joined: Joined) -> Mask:
    """The mask of the samples that meet a filter. A column of `--join` is looked up in its file."""
    files = {name: file for file in joined.files for name in file.table.column_names}
    match where:
        case [str(name), str(), _] if name in files:  # one condition
            return _meets_in_file(catalog, files[name], where)
        case [[str(), *_], *_] if files:  # all of several
            return np.asarray(np.all([_meets(catalog, each, joined) for each in where], 0))
        case [[[*_], *_], *_] if files:  # any of several lists
            return np.asarray(np.any([_meets(catalog, each, joined) for each in where], 0))
        case [str(), *_]:
            where = [where]
    return _mask_of(catalog, Selection.of(catalog).narrowed(where=where).rows)


def _meets_in_file(catalog: Catalog, file: JoinedFile, condition: Any) -> Mask:
    name = condition[0]
    rows = file.rows_of(ids_of(catalog))
    values = file.table[name].take(pa.array(rows, mask=rows < 0))
    if pa.types.is_floating(values.type):
        # NaN is no value, as it will be in the index. Arrow compares no float16.
        values = pa.array(values.to_numpy().astype(np.float64), from_pandas=True)
    try:
        table = pa.table({name: values, f"{name}.row": np.arange(len(rows))})
        kept = table.filter(pq.filters_to_expression([tuple(condition)]))
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UsageError(f"--where cannot be applied to {name} of {file.name}: {error}") from None
    return _mask_of(catalog, kept.column(1).to_numpy())


def _mask_of(catalog: Catalog, rows: NDArray[Any]) -> Mask:
    mask = np.zeros(len(catalog), np.bool_)
    mask[rows] = True
    return mask


# From the samples' content. Equal codes mean an equal image. But a GPU may flip a few bits from
# one pass to the next, and another encoder gives other codes, so an image's file counts too,
# wherever its hash is known.


def _content_keys(sample: Sample, dataset: InputDataset) -> set[bytes]:
    """Hashes of a sample's turns and images, with no id, split or column. Duplicates share one."""
    trajectory = trajectory_of(sample, dataset)
    image_numbers = count()

    def without_codes(part: Any) -> Any:
        if isinstance(part, Video):
            return [without_codes(frame) for frame in part.frames], part.times
        return (next(image_numbers), part.grid) if isinstance(part, StoredCodes) else part

    sides = [
        [(turn.role, turn.loss, turn.fields, [*map(without_codes, turn.parts)]) for turn in side]
        for side in (trajectory.turns, trajectory.rejected)
    ]
    text = repr((trajectory.kind, sides, trajectory.captions, trajectory.tools)).encode()
    images = [_image_key(image) for side in sample.sequences for image in stored_images(side)]
    variants = [images]
    if (first := _group_image(sample, dataset)) is not None:
        variants.append([sample.record["group"] if key == images[first] else key for key in images])
    return {xxh3_128_digest(b"".join([text, *variant])) for variant in variants}


class _HeldOutContent:
    """The images and prompts of the datasets that `--decontaminate` names."""

    def __init__(self, datasets: Sequence[InputDataset]) -> None:
        self._images: set[bytes] = set()
        #: The keys of each prompt's first given image; `None` for one that is asked of several.
        self._prompts: dict[bytes, frozenset[bytes] | None] = {}
        for dataset in datasets:
            catalog = Catalog([(dataset.store, dataset.manifest)])
            with Progress(len(catalog), "samples") as progress:
                for done, sample in enumerate(read_samples(catalog, np.arange(len(catalog))), 1):
                    self._add(sample, dataset)
                    progress.update(done)

    def _add(self, sample: Sample, dataset: InputDataset) -> None:
        images = list(_all_image_keys(sample, dataset))
        self._images.update(key for keys, _ in images for key in keys)
        if prompt := _prompt_key(sample):
            given = next((keys for keys, is_given in images if is_given), frozenset())
            known = self._prompts.setdefault(prompt, given)
            if known and given and known.isdisjoint(given):
                # Such as "Describe the image", which gives nothing away.
                self._prompts[prompt] = None

    def reason(self, sample: Sample, dataset: InputDataset) -> LeftOut | None:
        """Why the sample is left out, if it is."""
        for keys, is_given in _all_image_keys(sample, dataset):
            if is_given and not self._images.isdisjoint(keys):
                return LeftOut.IMAGE
        return None if self._prompts.get(_prompt_key(sample)) is None else LeftOut.PROMPT


def _check_comparable(dataset: InputDataset, other: InputDataset) -> None:
    """Refuse two datasets whose images would never be found equal, even if they were."""

    def encoding(each: InputDataset) -> tuple[object, ...]:
        settings = each.manifest.settings
        return each.manifest.vision, settings.get("max_long_edge"), settings.get("crop")

    def knows_files(each: InputDataset) -> bool:
        return each.kept_images or not each.splits.group_by

    by_codes = encoding(dataset) == encoding(other)
    by_files = knows_files(dataset) and knows_files(other)
    if dataset.has_images and other.has_images and not (by_codes or by_files):
        raise UsageError(
            f"--decontaminate cannot compare the images of {dataset.store.url} and "
            f"{other.store.url}: one was built with --group-by, so build the second with the first "
            "one's encoder and --max-long-edge"
        )


def _image_key(image: StoredCodes) -> bytes:
    """The SHA-256 of an image's kept file, as for a group, or else a hash of its codes."""
    if image.image:
        return hashlib.sha256(image.image.data).digest()
    return xxh3_128_digest(image.array)


def _all_image_keys(
    sample: Sample, dataset: InputDataset
) -> Iterator[tuple[frozenset[bytes], bool]]:
    """For each image, every key that it is known by, and whether it is given."""
    first = _group_image(sample, dataset)
    for side in sample.sequences:
        for number, image in enumerate(stored_images(side)):
            keys = {_image_key(image)}
            if image.array:
                keys.add(xxh3_128_digest(image.array))
            if side is sample and number == first:
                keys.add(sample.record["group"])
            yield frozenset(keys), sample.kind == "document" or not side.images[number].generated


def _group_image(sample: Sample, dataset: InputDataset) -> int | None:
    """The index of the image whose file's hash is the sample's group, if there is one."""
    if dataset.splits.group_by:
        return None
    for number, image in enumerate(sample.images):
        if sample.kind == "document" or not image.generated:
            return number
    return None


def _prompt_key(sample: Sample) -> bytes:
    """A hash of the first user's turn, or of a whole document, ignoring case and white space."""
    is_document = sample.kind in ("document", "text")
    parts = [part for part in sample.parts if is_document or part.role == "user"]
    words = " ".join(part.text for part in parts if part.turn == parts[0].turn).casefold().split()
    return xxh3_128_digest(" ".join(words).encode()) if words else b""
