"""Which rank this process is."""

import os

import torch.distributed

from wds_load.plan.limits import whole_number


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Arguments beat `torch.distributed`, which beats `RANK` and `WORLD_SIZE`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    world_size = whole_number("world_size", found[1] if world_size is None else world_size)
    if rank is None:
        rank = found[0] if world_size > 1 else 0
    if whole_number("rank", rank, 0) >= world_size:
        raise ValueError(f"rank is {rank}, and world_size only {world_size}")
    return int(rank), world_size
