"""An endless dataset of Bagel's sample dictionaries, made to be an entry of its registry."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.adapters.bagel_groups import style_of, used_rows, warn_of_caps
from wds_load.adapters.bagel_samples import Converter, Markers, Transform, chosen_markers
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError
from wds_load.frameworks.distributed import find_rank
from wds_load.frameworks.workers import worker_place
from wds_load.index.items import items_of
from wds_load.index.selection import Names
from wds_load.reading.fetch import fetch_pools
from wds_load.reading.prefetch import stream
from wds_load.sampling.epoch import OrderSettings, Planner
from wds_load.sampling.limits import Limits
from wds_load.sampling.pools import Pool
from wds_load.storage import Transfers

# Every worker of every rank holds two pools.
_POOL_BYTES = 64 << 20
# The planner's version. A `data_status` does not say which one it was saved with.
_ORDER = 1
_PROBE = "Which of the 12 paths reaches the exit?\n左边的路径"


class BagelDataset(IterableDataset[dict[str, Any]]):
    """Stands in for any of Bagel's dataset classes, and takes its group of a YAML file as it is.

    Each worker of each rank takes its own stretch of every epoch, so together they hold every
    sample once. Arguments are named as Bagel passes them: `local_rank` is the global rank, and
    `num_workers` is not needed.
    """

    def __init__(
        self,
        data_dir_list: Source,
        *,
        transform: Transform,
        vit_transform: Transform | None = None,
        tokenizer: Any = None,
        dataset_name: str = "wds",
        local_rank: int | None = None,
        world_size: int | None = None,
        num_workers: int | None = None,
        data_status: Mapping[int, Any] | None = None,
        split: Names = "train",
        tasks: Names = None,
        seed: int = 0,
        shuffle: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        markers: str | Markers | None = None,
        num_used_data: Sequence[int] | None = None,
        shuffle_lines: bool = False,
        shuffle_seed: int = 0,
        frame_sampler: Any = None,
    ) -> None:
        chosen = Dataset(data_dir_list, split=split, tasks=tasks, storage_options=storage_options)
        style = style_of(dataset_name, vit_transform, frame_sampler)
        rows = used_rows(chosen, style, num_used_data, shuffle_seed if shuffle_lines else None)
        catalog = chosen.catalog
        self._catalog, self._rows, self._damage = catalog, rows, chosen.damage
        self._items = items_of(catalog, rows, catalog.counts.column("tokens", rows))
        self._rank, self._world_size = find_rank(local_rank, world_size)
        self._name, self._seed, self._shuffle = dataset_name, seed, shuffle
        # A state that went through JSON has its workers' numbers as strings.
        self._status = {int(worker): place for worker, place in (data_status or {}).items()}
        encode = catalog.vocabulary.encode
        if tokenizer is not None and tokenizer.encode(_PROBE) != encode(_PROBE):
            raise DatasetError(
                f"the dataset's tokenizer ({catalog.manifest.model}) gives other ids than the "
                "trainer's: for Bagel, build with a Qwen-VL checkpoint as --model"
            )
        transforms = {"vae_image": transform, "vit_image": vit_transform or transform}
        marks = chosen_markers(style.markers if markers is None else markers)
        added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        self._convert = Converter(style, marks, transforms, encode, added)
        warn_of_caps(catalog, transforms.values())

    def set_epoch(self, seed: int) -> None:
        """Bagel's name for setting the seed, which it does once, before training."""
        self._seed = seed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Bagel calls `iter` before it sets the seed or starts workers: this must be a generator.
        worker, workers = worker_place()
        share, shares = self._rank * workers + worker, self._world_size * workers
        order = self._name_order(shares)
        place = self._status.get(worker, [-1, order])
        if not isinstance(place, list | tuple) or list(place[1:]) != [order]:
            raise DatasetError(
                f"the data_status of {self._name} was saved with other data, another seed or "
                "another number of ranks or workers: restore those, or set resume_data_status to "
                "false in the dataset's config"
            )

        def open_at(skipped: int, readers: Transfers) -> Iterator[dict[str, Any] | str]:
            start = place[0] + 1 + skipped
            pools = self._pools(share, shares, start)
            fetches = fetch_pools(self._catalog, pools, readers, self._damage)
            samples = (sample for _, fetch in fetches for (sample,) in fetch.samples())
            for number, sample in enumerate(samples, start):
                # The id of a sample that is left out keeps its place, so the numbers stay the same.
                if isinstance(sample, str):
                    yield sample
                    continue
                indexes = {
                    "data_indexes": [number, order],
                    "worker_id": worker,
                    "dataset_name": self._name,
                    "pid": sample.source.get("pid", sample.sample_id),
                    "sample_id": sample.sample_id,
                }
                chance = random.Random(f"{order} {share} {number}").getrandbits(32)
                yield self._convert(sample, chance) | {"data_indexes": indexes}

        lost = 0
        for item in stream([self._catalog], open_at):
            lost = lost + 1 if isinstance(item, str) else 0
            if lost > 2 * len(self._rows):
                raise DatasetError(f"all of a worker's samples of {self._name} are left out")
            if not isinstance(item, str):
                yield item

    def _name_order(self, shares: int) -> str:
        decided_by = (self._catalog.fingerprint, _ORDER, self._seed, self._shuffle, shares)
        return hashlib.sha256(repr(decided_by).encode() + self._rows.tobytes()).hexdigest()[:12]

    def _pools(self, share: int, shares: int, start: int) -> Iterator[Pool]:
        settings = OrderSettings(Limits(1), self._seed, self._shuffle, pool_bytes=_POOL_BYTES)
        planner, total = Planner(self._items, settings.in_version(_ORDER)), len(self._rows)
        first = share * total // shares
        # With more workers than samples, some share one: a worker with none would stall its rank.
        size = max(1, (share + 1) * total // shares - first)
        for epoch in count(start // size):
            places = np.arange(first + max(0, start - epoch * size), first + size)
            yield from planner.epoch(epoch).take(places).pools(self._rows)
