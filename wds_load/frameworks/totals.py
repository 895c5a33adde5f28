"""An update's targets for a `Mixture`, whose drawn captions are not in any index."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.format.sample import IGNORE_INDEX


def with_totals(loader: Any, device: torch.device | str = "cpu") -> Iterator[Batch]:
    """A loader's batches, each with `update_text_targets` and `update_visual_targets`.

    A `Loader`'s pass straight through. A mixture's are fetched an update at a time and summed in
    one collective call on `device`, so its own `state_dict()` is right only between updates.
    """
    update: list[Batch] = []
    for batch in loader:
        if not isinstance(batch, Batch):
            raise UsageError(
                f"the loader's transform returned a {type(batch).__name__}, and the totals of "
                "targets need a Batch: set your results as attributes of the batch, and return it"
            )
        if batch.update_text_targets is not None:
            yield batch
            continue
        update.append(batch)
        if batch.micro_step == loader.accumulate - 1:
            totals = sum_over_ranks(_targets(update), loader.world_size, device)
            state = loader.state_dict()
            for counted in update:
                counted.update_text_targets, counted.update_visual_targets = totals
                yield counted
                # A state was loaded, so the rest of this update no longer follows.
                if loader.state_dict() != state:
                    break
            update = []


def text_targets(batch: Batch) -> int:
    """The number of a batch's labels that have loss. Of pairs, it counts the chosen sides."""
    return int((batch.labels[:, 1:] != IGNORE_INDEX).sum())


def _targets(update: list[Batch]) -> list[int]:
    update = [batch for batch in update if not batch.repeated]
    return [
        sum(map(text_targets, update)),
        sum(int(batch.generated_flat_mask.sum()) for batch in update),
    ]


def sum_over_ranks(totals: list[int], world_size: int, device: torch.device | str) -> list[int]:
    """Each of this rank's counts, summed over the `world_size` data-parallel ranks."""
    if world_size == 1:
        return totals
    if not dist.is_initialized():
        raise UsageError(f"counting targets on {world_size} ranks needs a process group")
    shared = torch.tensor(totals, device=device)
    dist.all_reduce(shared)
    # Under tensor parallelism several processes hold each batch.
    return [total * world_size // dist.get_world_size() for total in shared.tolist()]
