"""An endless dataset of Bagel's sample dictionaries, made to be an entry of its registry."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import count, groupby
from typing import Any, Protocol

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from wds_load.adapters.pictures import decode_picture, stored_images
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError
from wds_load.format.sample import IGNORE_INDEX, Part, Sample
from wds_load.frameworks.distributed import find_rank
from wds_load.frameworks.workers import worker_place
from wds_load.index.items import items_of
from wds_load.index.selection import Names
from wds_load.order.epoch import PLAN_VERSION, OrderSettings, Planner
from wds_load.order.limits import Limits
from wds_load.order.pools import Pool
from wds_load.read.fetch import fetch_pools
from wds_load.read.stream import stream
from wds_load.storage import Transfers

# Every worker of every rank holds two pools.
_POOL_BYTES = 64 << 20
_PROBE = "Which of the 12 paths reaches the exit?\n左边的路径"


class Transform(Protocol):
    """Bagel's `ImageTransform`: an RGB picture to `[3, height, width]`."""

    stride: int

    def __call__(self, picture: Image.Image, /) -> Tensor: ...


class BagelDataset(IterableDataset[dict[str, Any]]):
    """With `vit_transform`, interleaved trajectories; without, the text-only student.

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
    ) -> None:
        chosen = Dataset(data_dir_list, split=split, tasks=tasks, storage_options=storage_options)
        self._catalog, self._rows = catalog, rows = chosen.catalog, chosen.rows
        self._items = items_of(catalog, rows, catalog.counts.column("tokens", rows))
        self._transform, self._vit_transform = transform, vit_transform
        self._rank, self._world_size = find_rank(local_rank, world_size)
        self._name, self._seed, self._shuffle = dataset_name, seed, shuffle
        # A state that went through JSON has its workers' numbers as strings.
        self._status = {int(worker): place for worker, place in (data_status or {}).items()}
        self._encode = catalog.vocabulary.encode
        if tokenizer is not None and tokenizer.encode(_PROBE) != self._encode(_PROBE):
            raise DatasetError(
                f"the dataset's tokenizer ({catalog.manifest.model}) gives other ids than the "
                "trainer's: for Bagel, build with a Qwen-VL checkpoint as --model"
            )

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

        def open_at(skipped: int, readers: Transfers) -> Iterator[dict[str, Any]]:
            start = place[0] + 1 + skipped
            fetches = fetch_pools(self._catalog, self._pools(share, shares, start), readers)
            samples = (sample for _, fetch in fetches for (sample,) in fetch.samples())
            for number, sample in enumerate(samples, start):
                indexes = {
                    "data_indexes": [number, order],
                    "worker_id": worker,
                    "dataset_name": self._name,
                    "pid": sample.source.get("pid", sample.sample_id),
                }
                yield self._convert(sample) | {"data_indexes": indexes}

        yield from stream([self._catalog], open_at)

    def _name_order(self, shares: int) -> str:
        decided_by = (self._catalog.fingerprint, PLAN_VERSION, self._seed, self._shuffle, shares)
        return hashlib.sha256(repr(decided_by).encode() + self._rows.tobytes()).hexdigest()[:12]

    def _pools(self, share: int, shares: int, start: int) -> Iterator[Pool]:
        settings = OrderSettings(Limits(1), self._seed, self._shuffle, pool_bytes=_POOL_BYTES)
        planner, total = Planner(self._items, settings), len(self._rows)
        first = share * total // shares
        # With more workers than samples, some share one: a worker with none would stall its rank.
        size = max(1, (share + 1) * total // shares - first)
        for epoch in count(start // size):
            places = np.arange(first + max(0, start - epoch * size), first + size)
            yield from planner.epoch(epoch).take(places).pools(self._rows)

    def _convert(self, sample: Sample) -> dict[str, Any]:
        if sample.kind not in ("trajectory", "pair", "text"):
            raise DatasetError(
                f"sample {sample.sample_id} is a {sample.kind} record, which only a Mixture's "
                "views make into an example: choose conversations with tasks="
            )
        plan, tensors, texts, tokens = [], [], [], 0
        labels, files = sample.labels, zip(sample.images, stored_images(sample), strict=True)
        # The student has no generation to guide, so nothing of it may be dropped.
        droppable = int(self._vit_transform is not None)
        for part in _in_bagel_order(sample.parts):
            if _is_image(part):
                image, (data, _) = next(files)
                for entry, tensor, stride in self._image(decode_picture(data), image.generated):
                    plan.append(entry)
                    tensors.append(tensor)
                    tokens += tensor.shape[1] * tensor.shape[2] // stride**2
            elif ids := self._encode(part.text.strip()):
                loss = (labels[part.span.start : part.span.end] != IGNORE_INDEX).any()
                plan.append(_entry("text", droppable, int(loss)))
                texts.append(ids)
                tokens += len(ids)
        return {
            "image_tensor_list": tensors,
            "text_ids_list": texts,
            "sequence_plan": plan,
            "num_tokens": tokens,
        }

    def _image(
        self, picture: Image.Image, generated: bool
    ) -> Iterator[tuple[dict[str, Any], Tensor, int]]:
        first, vit = self._transform, self._vit_transform
        tensor = first(picture)
        if vit is None:
            if generated:
                raise DatasetError(
                    f"{self._name} has generated images, which need both transform and "
                    "vit_transform; for the text-only student, build with --format thinkmorph-text"
                )
            yield _entry("vit_image", 0, 0), tensor, first.stride
            return
        if generated:
            yield _entry("vae_image", 0, 1), tensor.clone(), first.stride
        yield _entry("vae_image", 1, 0), tensor, first.stride
        yield _entry("vit_image", 1, 0), vit(picture), vit.stride


def _entry(kind: str, enable_cfg: int, loss: int) -> dict[str, Any]:
    return {
        "type": kind,
        "enable_cfg": enable_cfg,
        "loss": loss,
        "special_token_loss": 0,
        "special_token_label": None,
    }


def _is_image(part: Part) -> bool:
    return part.kind in ("image", "frame")


def _in_bagel_order(parts: tuple[Part, ...]) -> Iterator[Part]:
    """Bagel reads images before the question about them. Those inside a text stay in place."""
    for _, turn in groupby(parts, lambda part: part.turn):
        first, *rest = turn
        lifted = first.role == "user" and not _is_image(first) and all(map(_is_image, rest))
        yield from [*rest, first] if lifted else [first, *rest]
