"""An endless dataset of Bagel's sample dictionaries, made to be an entry of its registry."""

import hashlib
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import count, repeat
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.adapters.bagel_samples import (
    CHAT,
    INTERLEAVED,
    STUDENT,
    TEXT_TO_IMAGE,
    Converter,
    Markers,
    Style,
    Transform,
    chosen_markers,
)
from wds_load.dataset import NOT_NAMED, Dataset, DatasetSource, Splits
from wds_load.errors import DatasetError, UsageError, whole_number
from wds_load.format.spans import Ints
from wds_load.frameworks.distributed import find_rank, worker_place
from wds_load.index.catalog import Catalog
from wds_load.index.selection import Names, Selection
from wds_load.reading.prefetch import stream
from wds_load.reading.reader import read_stored_samples
from wds_load.sampling.batching import Limits
from wds_load.sampling.shuffle import OrderSettings, ShuffleRule
from wds_load.sampling.source import NO_SAMPLES, Fetch, Source, Step, Window, with_read_ahead
from wds_load.sampling.state import shuffle_rules
from wds_load.storage import CancellableExecutor

# Every worker of every rank holds two shuffle buffers.
_BUFFER_BYTES = 64 << 20
_PROBE = "Which of the 12 paths reaches the exit?\n左边的路径"


class BagelDataset(IterableDataset[dict[str, Any]]):
    """Stands in for any of Bagel's dataset classes, and takes its group of a YAML file as it is.

    Each worker of each rank takes its own stretch of every epoch, so together they hold every
    sample once. Arguments are named as Bagel passes them: `local_rank` is the global rank,
    `num_workers` is not needed, and `teacher_cache_dir` is read by Visual-OPSD's trainer alone.
    """

    def __init__(
        self,
        data_dir_list: DatasetSource,
        *,
        transform: Transform,
        vit_transform: Transform | None = None,
        tokenizer: Any = None,
        dataset_name: str = "wds",
        local_rank: int | None = None,
        world_size: int | None = None,
        num_workers: int | None = None,
        data_status: Mapping[int, Any] | None = None,
        split: Splits = NOT_NAMED,
        tasks: Names = None,
        seed: int = 0,
        shuffle: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        markers: str | Markers | None = None,
        num_used_data: Sequence[int] | None = None,
        shuffle_lines: bool = False,
        shuffle_seed: int = 0,
        frame_sampler: Any = None,
        teacher_cache_dir: str | None = None,
    ) -> None:
        opened = Dataset(data_dir_list, storage_options=storage_options)
        chosen = Dataset(opened, split=opened.splits_for(split), tasks=tasks)
        style = _style_of(dataset_name, vit_transform, frame_sampler)
        rows = _used_rows(chosen, style, num_used_data, shuffle_seed if shuffle_lines else None)
        if not len(rows):
            raise DatasetError(NO_SAMPLES)
        catalog = chosen.catalog
        self._selection = Selection.of(catalog, rows)
        self._damage = chosen.damage
        self._rank, self._world_size = find_rank(local_rank, world_size)
        self._name = dataset_name
        self._seed = seed
        self._shuffle = shuffle
        # A state that went through JSON has its workers' numbers as strings.
        self._status = {int(worker): place for worker, place in (data_status or {}).items()}
        encode = catalog.vocabulary.encode
        if tokenizer is not None and tokenizer.encode(_PROBE) != encode(_PROBE):
            raise DatasetError(
                f"the dataset's tokenizer ({catalog.manifest.model}) gives other ids than the "
                "trainer's: for Bagel, build with a Qwen-VL checkpoint as --model"
            )
        transforms = {"vae_image": transform, "vit_image": vit_transform or transform}
        marks = style.markers if markers is None else chosen_markers(markers)
        added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        self._convert = Converter(style, marks, transforms, encode, added)
        _warn_of_caps(catalog, transforms.values())

    def set_epoch(self, seed: int) -> None:
        """Bagel's name for setting the seed, which it does once, before training."""
        self._seed = seed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Bagel calls `iter` before it sets the seed or starts workers: this must be a generator.
        worker, workers = worker_place()
        share = self._rank * workers + worker
        shares = self._world_size * workers
        rule, order = self._saved_order(shares)
        last_number, _ = self._status.get(worker, [-1, order])
        settings = OrderSettings(Limits(1), self._seed, self._shuffle, buffer_bytes=_BUFFER_BYTES)
        source = Source(self._selection, rule.applied_to(settings), self._damage)

        def open_at(skipped: int, threads: CancellableExecutor) -> Iterator[dict[str, Any] | str]:
            first = last_number + 1 + skipped
            steps = with_read_ahead(_windows(source, share, shares, first))
            for number, (sample,) in enumerate(read_stored_samples(steps, threads), first):
                # The id of a sample that is left out stands for it, so the numbers stay the same.
                if isinstance(sample, str):
                    yield sample
                    continue
                indexes = {
                    "data_indexes": [number, order],
                    "worker_id": worker,
                    "dataset_name": self._name,
                    "pid": sample.source.get("pid", sample.sample_id),
                    "sample_id": sample.sample_id,
                    # Of a sample, Bagel's packer hands only these indexes on to the training loop.
                    "columns": sample.columns,
                }
                chance = random.Random(f"{order} {share} {number}").getrandbits(32)
                yield self._convert(sample, chance) | {"data_indexes": indexes}

        lost_in_a_row = 0
        for item in stream([self._selection.catalog], open_at):
            if not isinstance(item, str):
                lost_in_a_row = 0
                yield item
                continue
            lost_in_a_row += 1
            if lost_in_a_row > 2 * len(self._selection):
                raise DatasetError(f"all of a worker's samples of {self._name} are left out")

    def _saved_order(self, shares: int) -> tuple[ShuffleRule, str]:
        """The rule that `data_status` was saved under, or today's, and the name of that order."""
        selection = self._selection
        for rule in shuffle_rules():
            decided_by = selection.catalog.fingerprint, rule.version, self._seed, self._shuffle
            hashed = repr((*decided_by, shares)).encode() + selection.rows.tobytes()
            order = hashlib.sha256(hashed).hexdigest()[:12]
            saved = self._status.values()
            if all(isinstance(own, list | tuple) and [*own[1:]] == [order] for own in saved):
                return rule, order
        raise DatasetError(
            f"the data_status of {self._name} was saved with other data, another seed or "
            "another number of ranks or workers: restore those, or set resume_data_status to "
            "false in the dataset's config"
        )


def _windows(source: Source, share: int, shares: int, skipped: int) -> Iterator[Window]:
    """One worker's stretch of each partition, in epoch after epoch, less its first samples."""
    stretches = []
    for samples in source.batch_counts:
        first = share * samples // shares
        # With more workers than samples, some share one: a worker with none would stall its rank.
        stretches.append(range(first, max(first + 1, (share + 1) * samples // shares)))
    first_epoch, skipped = divmod(skipped, sum(map(len, stretches)))
    for epoch in count(first_epoch):
        for number, stretch in enumerate(stretches):
            rest = stretch[skipped:]
            skipped = max(0, skipped - len(stretch))
            if not rest:
                continue
            partition = source.partition(number)
            own = source.epoch(partition, epoch).batches.take(slice(rest.start, rest.stop))
            for batches in own.by_buffer():
                fetch = Fetch(source, partition, batches)
                yield Window((fetch,), map(Step, repeat(fetch), range(len(batches))))


# What a group of a YAML file asks for


def _style_of(name: str, vit_transform: Any, frame_sampler: Any) -> Style:
    """A group's style, told by its class's own arguments or, for text-to-image, by its name."""
    if vit_transform is not None:
        return INTERLEAVED
    if frame_sampler is not None:
        return CHAT
    return TEXT_TO_IMAGE if name == "t2i_pretrain" else STUDENT


def _used_rows(chosen: Dataset, style: Style, used: Sequence[int] | None, seed: int | None) -> Ints:
    """The rows that `num_used_data` leaves. With a seed, they are drawn at random."""
    if used is None:
        return chosen.rows
    manifests = [manifest for _, manifest in chosen.catalog.datasets]
    if not isinstance(used, Sequence) or len(used) != len(manifests):
        raise UsageError(
            f"num_used_data is {used!r}: give a list with a number for each of the group's "
            f"{len(manifests)} datasets, or leave it out"
        )
    counts = [whole_number("num_used_data", number) for number in used]
    if style in (INTERLEAVED, TEXT_TO_IMAGE):
        # Here Bagel counts parquet files, and repeats them if there are too few.
        files = [len(manifest.sources) or 1 for manifest in manifests]
        repeats = {Fraction(*pair) for pair in zip(counts, files, strict=True)}
        if len(repeats) > 1 or min(repeats) < 1:
            warnings.warn(
                f"num_used_data asks for {counts} of {files} source files, and every sample is "
                "used once an epoch: to weigh datasets, give each its own group and weight",
                stacklevel=3,
            )
        return chosen.rows
    ends = np.cumsum([manifest.samples for manifest in manifests])
    kept = []
    by_dataset = np.split(chosen.rows, chosen.rows.searchsorted(ends[:-1]))
    for rows, most in zip(by_dataset, counts, strict=True):
        order = rows.tolist()
        if seed is not None:
            random.Random(seed).shuffle(order)
        kept += sorted(order[:most])
    if len(kept) < len(chosen):
        warnings.warn(
            f"num_used_data keeps {len(kept)} of {len(chosen)} samples: leave it out to use all",
            stacklevel=3,
        )
    return np.array(kept, np.int64)


def _warn_of_caps(catalog: Catalog, transforms: Iterable[Any]) -> None:
    """Warn of a dataset whose images were shrunk below the size that the transforms take."""
    resizers = (getattr(transform, "resize_transform", None) for transform in transforms)
    wanted = max(getattr(resizer, "max_size", 0) for resizer in resizers)
    for store, manifest in catalog.datasets:
        cap = manifest.settings.get("max_long_edge") or 0
        if 0 < cap < wanted:
            warnings.warn(
                f"{store.describe('')} holds images of at most {cap} pixels a side, and the "
                f"transform takes up to {wanted}: build it with --max-long-edge {wanted}",
                stacklevel=3,
            )
