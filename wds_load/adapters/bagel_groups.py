"""What a group of one of Bagel's YAML files asks for."""

import random
import warnings
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from wds_load.adapters.bagel_samples import CHAT, INTERLEAVED, STUDENT, TEXT_TO_IMAGE, Style
from wds_load.dataset import Dataset
from wds_load.errors import UsageError, whole_number
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog


def style_of(name: str, vit_transform: Any, frame_sampler: Any) -> Style:
    """A group's style, told by its class's own arguments or, for text-to-image, by its name."""
    if vit_transform is not None:
        return INTERLEAVED
    if frame_sampler is not None:
        return CHAT
    return TEXT_TO_IMAGE if name == "t2i_pretrain" else STUDENT


def used_rows(chosen: Dataset, style: Style, used: Sequence[int] | None, seed: int | None) -> Ints:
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
    for rows, count in zip(by_dataset, counts, strict=True):
        order = rows.tolist()
        if seed is not None:
            random.Random(seed).shuffle(order)
        kept += sorted(order[:count])
    if len(kept) < len(chosen):
        warnings.warn(
            f"num_used_data keeps {len(kept)} of {len(chosen)} samples: leave it out to use all",
            stacklevel=3,
        )
    return np.array(kept, np.int64)


def warn_of_caps(catalog: Catalog, transforms: Iterable[Any]) -> None:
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
